"""Solves (A + shift·I)·x = b for many shifts from one reduction of A."""

import numpy as np
from scipy.linalg import lapack

from regdsl_solvers.common.arrays import Array
from regdsl_solvers.common.counters import record_operation

# LAPACK's blocked algorithms need a workspace of this many entries per row.
_BLOCK_SIZE = 32


class TridiagonalForm:
    """A·x = b in the basis Q of A = Q·T·Qᵀ, for a symmetric positive semidefinite A of at least two rows.

    It costs a quarter of an eigendecomposition, and each shift then costs O(size) in T.

    Reference: Eldén (1977), Algorithms for the regularization of ill-conditioned least squares problems.
    """

    def __init__(self, matrix: Array, rhs: Array) -> None:
        """`rhs` has one right-hand side per row. Overwrites `matrix`."""
        record_operation("factorizations")
        packed, self._diagonal, self._subdiagonal, self._scales, _ = lapack.dsytrd(
            matrix.T, lower=True, lwork=_BLOCK_SIZE * len(matrix), overwrite_a=True
        )
        self._reflectors = np.asfortranarray(packed[1:, :-1])
        self._rotated_rhs = self._rotate(rhs, transposed=True)

    def _rotate(self, rows: Array, *, transposed: bool) -> Array:
        """Return Q·r, or Qᵀ·r if `transposed`, for each row r."""
        rotated = rows.copy()
        # A minimal workspace selects the unblocked algorithm, which is faster for few rows.
        workspace_size = len(rows) if len(rows) < _BLOCK_SIZE else _BLOCK_SIZE * (len(rows) + 5 * _BLOCK_SIZE)
        operation = "T" if transposed else "N"
        rotated[:, 1:] = lapack.dormqr("L", operation, self._reflectors, self._scales, rows.T[1:], workspace_size)[0].T
        return rotated

    def solve(self, shifts: Array) -> Array:
        """Return (A + shift·I)⁻¹·b for each shift and right-hand side b, in the shape (shifts, *rhs.shape)."""
        rhs = self._rotated_rhs
        solutions = np.empty((len(shifts), *rhs.shape))
        for solution, shift in zip(solutions, shifts, strict=True):
            *_, columns, status = lapack.dptsv(self._diagonal + shift, self._subdiagonal, rhs.T)
            if status:
                raise np.linalg.LinAlgError(f"the matrix is not positive definite at shift={shift:g}")
            solution[:] = columns.T
        return self._rotate(solutions.reshape(-1, rhs.shape[1]), transposed=False).reshape(solutions.shape)
