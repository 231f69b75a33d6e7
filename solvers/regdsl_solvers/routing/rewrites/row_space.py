"""Confines the coefficients under a quadratic penalty on an operator's image to the span of a few rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from regdsl_solvers.common.arrays import Array, Index, find_index, to_dense
from regdsl_solvers.linalg.design import Design, ExplicitDesign
from regdsl_solvers.linalg.operators import Basis, Select
from regdsl_solvers.problem import Problem, Solution
from regdsl_solvers.routing.rewrites.base import Rewrite
from regdsl_solvers.routing.rewrites.principal_axes import decompose_kernel

# The rewrite keeps two dense matrices of the design's size.
_MAX_DENSE_ENTRIES = 4_000_000
_MIN_COLUMNS_PER_ROW = 4


@dataclass(frozen=True, eq=False)
class _Axes:
    """The principal axes of X·A⁻¹, in rows."""

    # Their orthonormal images under A, and their coefficients.
    images: Array
    coefficients: Array
    # In columns, the combinations of the predictions that give a point's coordinates along the axes.
    row_weights: Array
    # The predictions along the axes, beside the unpenalized columns.
    design: ExplicitDesign


class RowSpace(Rewrite):
    """The representer theorem for ½‖A·z‖²: the optimal A·z is a combination of the rows of X·A⁻¹.

    It has the effect of `ChangeOfVariables` and then `PrincipalAxes`, but inverts a solution without applying A⁻¹.
    """

    description = "solve within the span of the rows, once for all outputs and strengths"

    def __init__(self, problem: Problem, basis: Basis, free_columns: Index) -> None:
        risk = problem.risk
        self._design = risk.design
        self._free_columns = free_columns
        compute_axes = partial(_compute_axes, risk.design, basis, free_columns)
        self._axes = risk.design.get_cached((RowSpace, problem.pairs[0].operator), compute_axes)
        self._rank = len(self._axes.images)
        intercept = find_index(risk.intercept, free_columns)
        self.risk = risk.with_design(self._axes.design, None if intercept is None else self._rank + intercept)
        self.operators = [Select(np.arange(self._rank), self._axes.design.shape[1])]

    @classmethod
    def find(cls, problem: Problem, repeats: int) -> Self | None:
        """Applies to repeated fits on few rows, if the only pair is a quadratic of an invertible operator's image."""
        risk = problem.risk
        row_count, width = risk.design.shape
        is_small = _MIN_COLUMNS_PER_ROW * row_count <= width and row_count * width <= _MAX_DENSE_ENTRIES
        if repeats == 1 or not is_small or len(problem.pairs) != 1:
            return None
        pair = problem.pairs[0]
        if isinstance(pair.operator, Select) or not (pair.smooth and pair.atom.is_rotation_invariant):
            return None
        height = pair.operator.shape[0]
        if height != width - (risk.intercept is not None) or risk.is_ill_scaled:
            return None
        if (basis := pair.operator.basis) is None or len(basis.rows) < height:
            return None
        free_columns = np.setdiff1d(np.arange(width), basis.columns, assume_unique=True)
        return None if basis.completion.transformed_mask[free_columns].any() else cls(problem, basis, free_columns)

    def transform_start(self, solution: Solution) -> Solution:
        free = solution.coefficients[:, self._free_columns]
        predictions = self._design.apply(solution.coefficients) - free @ self._axes.design.matrix[:, self._rank :].T
        point = np.hstack([predictions @ self._axes.row_weights, free])
        return replace(solution, coefficients=point, duals=(solution.duals[0] @ self._axes.images.T,))

    def invert(self, solutions: Sequence[Solution]) -> list[Solution]:
        rotated = np.vstack([solution.coefficients for solution in solutions])
        points = rotated[:, : self._rank] @ self._axes.coefficients
        points[:, self._free_columns] = rotated[:, self._rank :]
        duals = np.vstack([solution.duals[0] for solution in solutions]) @ self._axes.images
        parts = zip(solutions, np.vsplit(points, len(solutions)), np.vsplit(duals, len(solutions)), strict=True)
        return [replace(solution, coefficients=point, duals=(dual,)) for solution, point, dual in parts]


def _compute_axes(design: Design, basis: Basis, free_columns: Index) -> _Axes:
    block = Select(basis.columns[np.argsort(basis.rows)], design.shape[1])
    rows = basis.completion.solve_adjoint(to_dense(design.select_rows(slice(None)).matrix))
    penalized = block.apply(rows)
    vectors, roots = decompose_kernel(penalized @ penalized.T)
    row_weights = vectors / roots
    images = row_weights.T @ penalized
    rotated = ExplicitDesign(np.hstack([vectors * roots, rows[:, free_columns]]))
    return _Axes(images, basis.completion.solve(block.adjoint(images)), row_weights, rotated)
