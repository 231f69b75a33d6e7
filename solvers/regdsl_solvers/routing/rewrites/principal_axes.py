"""Rotates the penalized columns onto their principal axes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from regdsl_solvers.common.arrays import Array, Index, create_unit_rows, find_index
from regdsl_solvers.common.counters import record_operation
from regdsl_solvers.linalg.design import Design, ExplicitDesign, ProductDesign
from regdsl_solvers.linalg.operators import Matrix, Select
from regdsl_solvers.newton.ridge_path import RidgePath
from regdsl_solvers.newton.ridge_penalty import find_common_selection
from regdsl_solvers.problem import Problem, Solution
from regdsl_solvers.routing.rewrites.base import Rewrite

# The most entries of a dense matrix that a rewrite may form.
_MAX_DENSE_ENTRIES = 16_000_000
# Above this size, a tall design is rotated in each product instead of copied.
_MAX_COPY_ENTRIES = 4_000_000
_MAX_EIGENPROBLEM_SIZE = 2500
_MAX_UNROTATED_COLUMNS = 500
# Eigenvalues of a kernel matrix below this fraction of the largest are 0.
_EIGENVALUE_CUTOFF = 1e-13
_MIN_EIGENVALUE = 1e-300
# One solve with nonsmooth terms costs about as much as this many with quadratic terms.
_NONSMOOTH_SOLVE_RATIO = 20


def decompose_kernel(kernel: Array) -> tuple[Array, Array]:
    """Return the left singular vectors, in columns, and the nonzero singular values of X, for `kernel` = X·Xᵀ."""
    record_operation("factorizations")
    values, vectors = np.linalg.eigh(kernel)
    is_kept = values >= min(_EIGENVALUE_CUTOFF * values[-1], values[-1])
    return vectors[:, is_kept], np.sqrt(np.maximum(values[is_kept], _MIN_EIGENVALUE))


class _RotatedDesign(ProductDesign):
    """A tall design times a rotation of its columns."""

    @property
    def product_cost(self) -> int:
        """The rotation is not counted: it saves more iterations than it costs, so this form must rank first."""
        return self.base.product_cost


class PrincipalAxes(Rewrite):
    """Rotates the penalized columns onto their principal axes, of which there are no more than rows.

    Rotation-invariant atoms keep their form, and orthogonal columns make a diagonal preconditioner effective.
    """

    description = "rotate the penalised columns onto their principal axes, once for all outputs and strengths"

    def __init__(self, problem: Problem, block: Select) -> None:
        risk = problem.risk
        self._block = block
        self._design = risk.design
        self._other_columns: Index = np.setdiff1d(np.arange(risk.shape[1]), block.indices, assume_unique=True)
        self._is_wide = block.shape[0] > risk.design.shape[0]
        # The axes ignore the rows' weights, so folds share them. Any rotation leaves a fold's optimum unchanged.
        self._axes, design = risk.design.get_cached((PrincipalAxes, block.indices.tobytes()), self._decompose)
        rank = self._axes.shape[1]
        intercept = find_index(risk.intercept, self._other_columns)
        self.risk = risk.with_design(design, None if intercept is None else rank + intercept)
        self.operators = [Select(np.arange(rank), design.shape[1])] * len(problem.pairs)

    def _decompose(self) -> tuple[Array, Design]:
        """Return the axes in columns, as combinations of the rows if the design is wide, and the rotated design."""
        design = self._design
        block = self._block
        row_count, width = design.shape
        if not self._is_wide:
            record_operation("factorizations")
            axes = np.linalg.eigh(block.apply(block.apply(design.compute_gram(np.ones(row_count))).T))[1]
            rotation = np.vstack([block.adjoint(axes.T), create_unit_rows(self._other_columns, width)])
            if row_count * width > _MAX_COPY_ENTRIES:
                return axes, _RotatedDesign(design, Matrix(rotation.T))
            return axes, ExplicitDesign(design.apply(rotation).T)
        vectors, roots = decompose_kernel(design.compute_kernel(block.adjoint(np.ones((1, block.shape[0])))[0]))
        rotated = np.hstack([vectors * roots, design.get_dense_columns(self._other_columns)])
        return vectors / roots, ExplicitDesign(rotated)

    @classmethod
    def find(cls, problem: Problem, repeats: int) -> Self | None:
        """Applies if all pairs select the same columns and have rotation-invariant atoms."""
        risk = problem.risk
        block = find_common_selection(problem)
        if block is None or not all(atom.is_rotation_invariant for atom in problem.atoms):
            return None
        if repeats > 1 and RidgePath.accepts(problem):  # its own reduction is cheaper
            return None
        rows = risk.design.shape[0]
        width = block.shape[0]
        if min(rows, width) > _MAX_EIGENPROBLEM_SIZE or risk.shape[1] - width > _MAX_UNROTATED_COLUMNS:
            return None
        solve_count = repeats * (risk.output_count if risk.row_spans is None else 1)
        solve_count *= 1 if problem.pairs[0].smooth else _NONSMOOTH_SOLVE_RATIO
        # The break-even points of the eigendecomposition are measured, not derived.
        if width > rows:
            is_faster = (solve_count >= 3 or width > 20 * rows) and rows**2 <= 12 * (
                risk.design.product_cost + 10 * width
            )
        else:
            is_faster = (
                solve_count >= 6 and width >= 30 and not risk.design.is_sparse and rows * width <= _MAX_DENSE_ENTRIES
            )
        return cls(problem, block) if is_faster else None

    def _rotate(self, rows: Array) -> Array:
        return np.asarray((self._design.apply(self._block.adjoint(rows)) if self._is_wide else rows) @ self._axes)

    def _unrotate(self, rows: Array) -> Array:
        rows = rows @ self._axes.T
        return self._block.apply(self._design.adjoint(rows)) if self._is_wide else rows

    def transform_start(self, solution: Solution) -> Solution:
        point = np.hstack(
            [self._rotate(self._block.apply(solution.coefficients)), solution.coefficients[:, self._other_columns]]
        )
        return replace(solution, coefficients=point, duals=tuple(map(self._rotate, solution.duals)))

    def invert(self, solutions: Sequence[Solution]) -> list[Solution]:
        rank = self._axes.shape[1]
        rotated = np.array([[solution.coefficients[:, :rank], *solution.duals] for solution in solutions])
        unrotated = self._unrotate(rotated.reshape(-1, rank)).reshape(*rotated.shape[:-1], -1)
        inverted = []
        for solution, (block, *duals) in zip(solutions, unrotated, strict=True):
            point = self._block.adjoint(block)
            point[:, self._other_columns] = solution.coefficients[:, rank:]
            inverted.append(replace(solution, coefficients=point, duals=tuple(duals)))
        return inverted
