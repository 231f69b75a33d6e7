"""Takes an operator's image as the variables."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from regdsl_solvers.linalg.operators import Basis, Inverse, Product, Select, is_coordinate_selection
from regdsl_solvers.problem import Pair, Problem, Solution
from regdsl_solvers.routing.rewrites.base import Rewrite

# The rounding error of a change of variables and its inverse, relative to the largest variable.
_ROUND_TRIP_ERROR = 1e-11
# A change of variables does not pay for an operator with so few rows and so many columns.
_FEW_ROWS = 20
_MANY_COLUMNS = 200


class ChangeOfVariables(Rewrite):
    """Takes A·z as the variables, so that a penalty on it becomes one on coordinates and X becomes X·A⁻¹."""

    description = "change variables, so that the operator becomes the identity"

    def __init__(self, problem: Problem, chosen: Pair, basis: Basis) -> None:
        risk = problem.risk
        self._completion = basis.completion
        inverse = Inverse(basis.completion)
        transformed_mask = basis.completion.transformed_mask
        if basis.completion not in risk.design.cache:
            risk.design.cache[basis.completion] = risk.design.compose(inverse)
        self.risk = risk.with_design(risk.design.cache[basis.completion], risk.find_intercept_after(transformed_mask))
        self.needs_joint_gram = problem.joins_outputs and not chosen.smooth and chosen.operator.is_sparse
        self.loses_precision = not isinstance(chosen.operator, Select) and risk.is_ill_scaled
        self.operators = []
        for pair in problem.pairs:
            if pair is chosen:
                self.operators.append(Select(basis.columns[np.argsort(basis.rows)], len(transformed_mask)))
            elif isinstance(pair.operator, Select) and not transformed_mask[pair.operator.indexer].any():
                self.operators.append(pair.operator)
            else:
                self.operators.append(Product(pair.operator, inverse))

    @classmethod
    def find(cls, problem: Problem, repeats: int) -> Self | None:
        """Applies if the only nonsmooth pair, or else a quadratic one, has an operator of full row rank."""
        nonsmooth = [pair for pair in problem.pairs if not pair.smooth]
        if len(nonsmooth) > 1:
            return None
        if not nonsmooth and len(problem.pairs) > 1 and all(pair.operator.is_sparse for pair in problem.pairs):
            return None  # the other terms would become dense
        for pair in nonsmooth or problem.pairs:
            height, width = pair.operator.shape
            is_low_rank = width > _MANY_COLUMNS and height < _FEW_ROWS
            if is_coordinate_selection(pair.operator) or height > width or is_low_rank:
                continue
            if (basis := pair.operator.basis) is not None and len(basis.rows) == height:
                return cls(problem, pair, basis)
        return None

    def transform_start(self, solution: Solution) -> Solution:
        """Rounding errors of `invert` are set to 0, or a working set would start with every column."""
        point = self._completion.apply(solution.coefficients)
        sizes = np.abs(point) * self._completion.transformed_mask
        is_rounding = self._completion.transformed_mask & (sizes < _ROUND_TRIP_ERROR * sizes.max(axis=1, keepdims=True))
        return replace(solution, coefficients=np.where(is_rounding, 0.0, point))

    def invert(self, solutions: Sequence[Solution]) -> list[Solution]:
        points = self._completion.solve(np.vstack([solution.coefficients for solution in solutions]))
        return [
            replace(old, coefficients=point)
            for old, point in zip(solutions, np.vsplit(points, len(solutions)), strict=True)
        ]
