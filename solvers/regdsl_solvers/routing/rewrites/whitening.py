"""Rescales and decorrelates badly conditioned columns."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Self

import numpy as np

from regdsl_solvers.common.arrays import Index, divide_safely, to_dense
from regdsl_solvers.common.counters import record_operation
from regdsl_solvers.duality.conditioning import compute_null_threshold, get_free_columns
from regdsl_solvers.duality.free_subspace import FreeSubspace
from regdsl_solvers.duality.repair import repair_duals
from regdsl_solvers.linalg.design import ExplicitDesign
from regdsl_solvers.linalg.operators import Select
from regdsl_solvers.problem import Problem, Solution
from regdsl_solvers.routing.rewrites.base import Rewrite

# The most entries of a dense matrix that a rewrite may form.
_MAX_DENSE_ENTRIES = 16_000_000


class Whitening(Rewrite):
    """Replaces nearly collinear or tiny unpenalized columns by an orthonormal basis of their span."""

    description = "orthonormalize the unpenalized columns"

    def __init__(self, problem: Problem, free: Index) -> None:
        risk = problem.risk
        self._free = free
        self._columns = columns = free[free != risk.intercept]
        weights = risk.weights.reshape(-1, risk.design.shape[0]).sum(axis=0)
        weights = weights / weights.sum()
        matrix = np.array(to_dense(risk.design.matrix))
        self._means = weights @ matrix[:, columns] if risk.intercept in free else np.zeros(len(columns))
        centered = matrix[:, columns] - self._means
        norms = risk.exact_column_norms[columns]
        norms = np.where(norms > 0, norms, 1.0)
        record_operation("factorizations")
        triangle = np.linalg.qr(np.sqrt(weights)[:, None] * centered / norms, mode="r")
        _, values, axes = np.linalg.svd(triangle)
        values = np.pad(values, (0, len(columns) - len(values)))
        is_kept = values > compute_null_threshold(len(free))
        self._forward = (axes * norms).T * values
        self._backward = axes / norms * divide_safely(is_kept, values)[:, None]
        matrix[:, columns] = centered @ self._backward.T
        self.risk = risk.with_design(ExplicitDesign(matrix), risk.intercept)
        self.operators = [pair.operator for pair in problem.pairs]

    @classmethod
    def find(cls, problem: Problem, repeats: int) -> Self | None:
        """Applies if the free directions are columns that no pair depends on."""
        risk = problem.risk
        if not problem.certifiable or prod(risk.design.shape) > _MAX_DENSE_ENTRIES:
            return None
        subspace = FreeSubspace.from_problem(problem)
        if subspace.is_intercept_only or subspace.transforms_free:
            return None
        for pair in (problem.pairs[k] for k in subspace.free_operators):
            # Such a pair leaves a column free only by giving it the weight 0.
            if pair.atom.is_constraint or pair.atom.joins_outputs or not isinstance(pair.operator, Select):
                return None
        norms = risk.exact_column_norms[subspace.free_indices]
        is_tiny = (norms > 0) & (norms < risk.column_norms[subspace.free_indices])
        is_collinear = any(len(output.weak_directions.vectors) for output in get_free_columns(risk, subspace))
        return cls(problem, subspace.free_indices) if is_collinear or is_tiny.any() else None

    def transform_start(self, solution: Solution) -> Solution:
        point = solution.coefficients.copy()
        if self.risk.intercept is not None:
            point[:, self.risk.intercept] += point[:, self._columns] @ self._means
        point[:, self._columns] = point[:, self._columns] @ self._forward
        return replace(solution, coefficients=point)

    def invert(self, solutions: Sequence[Solution]) -> list[Solution]:
        unpenalized = Problem(self.risk.select_columns(self._free), ())
        inverted = []
        for solution in solutions:
            # Only in these variables can the slopes be made orthogonal to the weak directions.
            predictions = self.risk.predict(solution.coefficients)
            slopes, _ = repair_duals(unpenalized, replace(solution, duals=()), predictions)
            point = solution.coefficients.copy()
            point[:, self._columns] = point[:, self._columns] @ self._backward
            if self.risk.intercept is not None:
                point[:, self.risk.intercept] -= point[:, self._columns] @ self._means
            inverted.append(replace(solution, coefficients=point, slopes=slopes))
        return inverted
