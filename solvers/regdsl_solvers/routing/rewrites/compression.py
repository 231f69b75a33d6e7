"""Compresses the rows of a least-squares problem."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from regdsl_solvers.common.arrays import Array
from regdsl_solvers.linalg.design import ExplicitDesign
from regdsl_solvers.linalg.moments import compress_moments
from regdsl_solvers.linalg.operators import is_coordinate_selection
from regdsl_solvers.problem import Problem, Solution
from regdsl_solvers.routing.rewrites.base import Rewrite

_MAX_COMPRESSED_WIDTH = 5000
# The multiplications in a pass from which an approximate compression pays.
_MIN_APPROXIMATE_COST = 2e6


class LeastSquaresCompression(Rewrite):
    """Replaces the rows of a least-squares problem by width + 1 rows with the same second moments.

    The variables and the objective at every point are unchanged, so a certificate holds for the original problem too.
    """

    description = "replace the rows by a few with the same moments"

    def __init__(self, problem: Problem, matrix: Array, targets: Array) -> None:
        weights = np.full(targets.size, 1 / len(matrix))
        offset = np.zeros(targets.size)
        self.risk = replace(
            problem.risk, design=ExplicitDesign(matrix), y=targets.ravel(), weights=weights, offset=offset
        )
        self.risk.set_cached(gram=problem.risk.gram)
        self.operators = [pair.operator for pair in problem.pairs]

    @classmethod
    def find(cls, problem: Problem, repeats: int, *, may_be_singular: bool = False) -> Self | None:
        """Applies to tall, well-conditioned data on which all outputs share their rows and weights."""
        risk = problem.risk
        rows, width = risk.design.shape
        if not risk.has_shared_gram or rows < 4 * width + 100:
            return None
        # Such problems need the Gram matrix anyway. A working set needs only a part of it.
        needs_gram = all(pair.smooth for pair in problem.pairs) or not all(
            is_coordinate_selection(pair.operator) for pair in problem.pairs
        )
        pass_budget = (2000 if needs_gram else 300) * min(repeats * risk.output_count, 20)
        if rows * width**2 > pass_budget * risk.design.product_cost or width > _MAX_COMPRESSED_WIDTH:
            return None
        weights = risk.weights.reshape(risk.output_count, rows)
        if not weights.any():
            return None
        has_intercept = risk.intercept is not None
        targets = (risk.y - risk.offset - risk.start_predictions).reshape(weights.shape)
        compressed = compress_moments(
            risk.gram,
            -risk.null_gradient,
            targets**2 @ weights[0],
            risk.intercept,
            may_be_singular=may_be_singular,
        )
        if compressed is None:
            return None
        return cls(problem, compressed.X, compressed.targets + risk.null_intercepts[:, None] * has_intercept)

    @classmethod
    def find_approximate(cls, problem: Problem, repeats: int) -> Self | None:
        """Applies to large data with dependent columns too, but a certificate need not hold for the original."""
        is_large = problem.risk.design.product_cost >= _MIN_APPROXIMATE_COST
        return cls.find(problem, repeats, may_be_singular=True) if is_large else None

    def transform_start(self, solution: Solution) -> Solution:
        return replace(solution, slopes=None)

    def invert(self, solutions: Sequence[Solution]) -> list[Solution]:
        return [replace(solution, slopes=None) for solution in solutions]
