"""The linear system of an interior-point step, for banded operators."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from regdsl_solvers.common.arrays import Array, Index, Sparse, dot, to_dense
from regdsl_solvers.common.counters import record_operation
from regdsl_solvers.linalg.curvature import Curvature
from regdsl_solvers.linalg.factors import invert_dense
from regdsl_solvers.linalg.operators import Operator, Select
from regdsl_solvers.linalg.sparsity import find_column_ranges, has_diagonal_gram
from regdsl_solvers.methods.interior_point.newton_system import DAMPING, NewtonSystem
from regdsl_solvers.objective.risk import Risk

# Stands for the curvature 0 of a row, relative to the design's.
MIN_CURVATURE = 1e-100
# The Woodbury identity needs a definite H. This is relative to the data's curvature.
WOODBURY_DAMPING = 1e-8
# The intercept stays fixed if the other variables can replace it up to this fraction of its curvature.
_MIN_SCHUR_COMPLEMENT = 1e-9


def _find_row_centers(matrix: Sparse) -> Index:
    """Return the middle of each row's columns. An empty row gets that of the row before, for a narrow band."""
    first, last = find_column_ranges(matrix)
    rows = np.arange(len(first))
    return np.asarray(((first + last) // 2)[np.maximum.accumulate(rows * (np.diff(matrix.indptr) > 0))])


class _BandedSystem(NewtonSystem):
    """Factorizes [[H, Aᵀ], [A, −J⁻¹]] for one output, with each row of A ordered among the columns that it reads.

    H is diagonal and includes the selections of coordinates, and A stacks the other operators. The normal equations
    would square the condition number, which grows as a power of the distance between knots. Each J must be diagonal.
    Subclasses add the design.
    """

    def __init__(self, risk: Risk, operators: Sequence[Operator]) -> None:
        super().__init__(risk, operators)
        width = risk.shape[1]
        self._banded = [k for k, operator in enumerate(operators, 1) if not isinstance(operator, Select)]
        self._selections = [k for k, operator in enumerate(operators, 1) if isinstance(operator, Select)]
        matrices = [sp.csr_array(operators[k - 1].matrix) for k in self._banded]
        centers = [_find_row_centers(matrix) for matrix in matrices]
        order = np.argsort(np.concatenate([np.arange(width), *centers]), kind="stable")
        positions = np.empty(len(order), dtype=np.intp)
        positions[order] = np.arange(len(order))
        self._column_positions, *row_positions = np.split(positions, np.cumsum([width, *map(len, centers[:-1])]))
        self._rows = [
            (rows, matrix.indptr, self._column_positions[matrix.indices].astype(np.int32), matrix.data)
            for rows, matrix in zip(row_positions, matrices, strict=True)
        ]
        self._half_width = max(
            int(np.abs(np.repeat(rows, np.diff(starts)) - columns).max(initial=1))
            for rows, starts, columns, _ in self._rows
        )
        self._band = np.empty((len(order), 3 * self._half_width + 1))
        self._pivots = np.empty(len(order), dtype=np.int16)
        # Multiplies H and J, so that pivoting compares them with operator entries of size 1.
        self._scale = 1 / float(np.median(risk.curvature_scale))

    def _factorize_band(self, curvatures: Sequence[Curvature], diagonal: Array) -> None:
        """`diagonal` is H without the selections, which are added to it in place."""
        from regdsl_solvers.kernels.banded import factorize_band, scatter_symmetric

        record_operation("factorizations")
        self._curvatures = [curvature.diagonal for curvature in curvatures]
        for k in self._selections:
            diagonal += self.operators[k - 1].adjoint(self._curvatures[k])[0]
        band = self._band
        band.fill(0)
        diagonals = band[:, self._half_width]
        diagonals[self._column_positions] = self._scale * diagonal
        for k, rows in zip(self._banded, self._rows, strict=True):
            scatter_symmetric(band, *rows)
            diagonals[rows[0]] = -1 / np.maximum(self._scale * self._curvatures[k][0], MIN_CURVATURE)
        factorize_band(band, self._pivots)

    def _solve_band(self, column_rhs: Array, row_rhs: Sequence[Array | float]) -> Array:
        from regdsl_solvers.kernels.banded import solve_band

        rhs = np.zeros(len(self._band) + 2 * self._half_width)
        rhs[self._column_positions] = self._scale * column_rhs
        for rows, values in zip(self._rows, row_rhs, strict=True):
            rhs[rows[0]] = values
        solve_band(self._band, self._pivots, rhs)
        return rhs

    def _solve_penalties(self, gradient: Array, mismatches: Sequence[Array | float]) -> Array:
        """Return the band's unknowns, without the design's contribution."""
        rhs = -gradient
        for k in self._selections:
            rhs -= self.operators[k - 1].adjoint(self._curvatures[k] * mismatches[k])
        return self._solve_band(rhs[0], [-np.ravel(mismatches[k]) for k in self._banded])

    def _compute_dual_steps(self, solution: Array, step: Array, mismatches: Sequence[Array | float]) -> list[Array]:
        """Return Δuₖ for each k from 1."""
        dual_steps = {
            k: self._curvatures[k] * (self.operators[k - 1].apply(step) + mismatches[k]) for k in self._selections
        }
        for k, rows in zip(self._banded, self._rows, strict=True):
            dual_steps[k] = solution.take(rows[0])[None] / self._scale
        return [dual_steps[k] for k in sorted(dual_steps)]


class _DiagonalDesignSystem(_BandedSystem):
    """The design's Gram matrix is part of H. The intercept is eliminated by its Schur complement."""

    def __init__(self, risk: Risk, operators: Sequence[Operator]) -> None:
        super().__init__(risk, operators)
        self._squared_design = sp.csr_array(risk.design.matrix).power(2).T

    def factorize(self, curvatures: Sequence[Curvature]) -> None:
        risk = self.risk
        weights = curvatures[0].diagonal[0]
        diagonal = self._squared_design @ weights + DAMPING * risk.curvature_scale
        self._factorize_band(curvatures, diagonal)
        if risk.intercept is not None:
            self._border = risk.correlate(weights)[0]
            self._border[risk.intercept] = 0
            self._border_solution = self._solve_band(self._border, [0.0] * len(self._rows))
            complement = diagonal[risk.intercept] - dot(self._border, self._border_solution[self._column_positions])
            is_determined = complement > _MIN_SCHUR_COMPLEMENT * diagonal[risk.intercept]
            self._inverse_complement = 1 / complement if is_determined else 0.0

    def solve(self, gradient: Array, mismatches: Sequence[Array | float]) -> tuple[Array, list[Array]]:
        risk = self.risk
        weights = self._curvatures[0]
        if isinstance(mismatches[0], np.ndarray):
            gradient = gradient + risk.correlate(weights[0] * mismatches[0][0])
        solution = self._solve_penalties(gradient, mismatches)
        if risk.intercept is not None:
            residual = -gradient[0, risk.intercept] - dot(self._border, solution[self._column_positions])
            solution -= self._inverse_complement * residual * self._border_solution
            solution[self._column_positions[risk.intercept]] = self._inverse_complement * residual
        step = solution.take(self._column_positions)[None]
        slope_step = weights * (risk.predict(step) + mismatches[0])
        return step, [slope_step, *self._compute_dual_steps(solution, step, mismatches)]


class _WideDesignSystem(_BandedSystem):
    """The design's rows of positive weight are added by the Woodbury identity."""

    def __init__(self, risk: Risk, operators: Sequence[Operator]) -> None:
        super().__init__(risk, operators)
        self._cells = np.flatnonzero(risk.weights)
        self._matrix = to_dense(risk.design.select_rows(self._cells).matrix)
        self._design_rhs = np.zeros((len(self._band), len(self._cells)))
        self._design_rhs[self._column_positions] = self._scale * self._matrix.T
        self._design_solutions = np.empty(self._design_rhs.shape)

    def factorize(self, curvatures: Sequence[Curvature]) -> None:
        from regdsl_solvers.kernels.banded import solve_band_batch

        self._factorize_band(curvatures, WOODBURY_DAMPING * self.risk.curvature_scale)
        self._design_solutions[:] = self._design_rhs
        solve_band_batch(self._band, self._pivots, self._design_solutions)
        kernel = self._matrix @ self._design_solutions.take(self._column_positions, axis=0)
        weights = np.maximum(self._curvatures[0][0, self._cells], MIN_CURVATURE)
        self._capacitance_inverse = invert_dense(kernel, 1 / weights)

    def solve(self, gradient: Array, mismatches: Sequence[Array | float]) -> tuple[Array, list[Array]]:
        solution = self._solve_penalties(gradient, mismatches)[: len(self._band)]
        slope_step = np.zeros((1, len(self.risk.y)))
        offsets = (slope_step + mismatches[0])[0, self._cells]
        slopes = self._capacitance_inverse(self._matrix @ solution.take(self._column_positions) + offsets)
        slope_step[0, self._cells] = slopes
        solution -= self._design_solutions @ slopes
        step = solution.take(self._column_positions)[None]
        return step, [slope_step, *self._compute_dual_steps(solution, step, mismatches)]


def create_banded_system(risk: Risk, operators: Sequence[Operator]) -> NewtonSystem:
    return (_DiagonalDesignSystem if has_diagonal_gram(risk.design, risk.intercept) else _WideDesignSystem)(
        risk, operators
    )
