"""The inverse of many small diagonal blocks, one per output, plus a penalty that couples the outputs at low rank."""

import numpy as np

from regdsl_solvers.common.arrays import Array, Index, Mask
from regdsl_solvers.common.counters import record_operation
from regdsl_solvers.linalg.curvature import CoupledCurvature
from regdsl_solvers.linalg.factors import Preconditioner, factorize_cholesky, invert_dense

# Added to each diagonal entry of a block: a fraction of the entry, and an absolute amount for zero entries.
_RELATIVE_JITTER = 1e-13
_MIN_JITTER = 1e-300
# The capacitance matrix is a difference of terms of order 1, so its smaller eigenvalues are rounding error.
_CAPACITANCE_JITTER = 1e-11
# Eigenvalues of a coupling within this fraction of the largest count as equal to it.
_EIGENVALUE_TOLERANCE = 1e-9


def find_lower_eigenvalues(coupling: CoupledCurvature) -> Mask:
    """Return the eigenvectors along which `coupling` is less than its maximum. Their number is its rank here."""
    spectrum = coupling.spectrum
    return np.asarray((spectrum < (1 - _EIGENVALUE_TOLERANCE) * spectrum.max(axis=0)).any(axis=1))


class BlockInverse:
    """The inverse of block_diag(blocks) + diag(diagonal), by batched Cholesky factorization."""

    def __init__(self, blocks: Array, diagonal: Array) -> None:
        record_operation("factorizations")
        shifted = blocks.copy()
        entries = np.einsum("tii->ti", shifted)
        entries += diagonal
        entries += _RELATIVE_JITTER * np.abs(entries) + _MIN_JITTER
        try:
            lower = np.linalg.cholesky(shifted)
        except np.linalg.LinAlgError:
            lower = np.array([factorize_cholesky(block, np.zeros(len(block))).T for block in shifted])
        self.inverse_factors = _invert_lower(lower)

    def __call__(self, residual: Array) -> Array:
        return np.asarray(np.vecmat(np.matvec(self.inverse_factors, residual), self.inverse_factors))


def _invert_lower(lower: Array) -> Array:
    """Invert a stack of lower triangular matrices by forward substitution, one row of all at a time."""
    inverse = np.zeros_like(lower)
    reciprocals = 1 / np.einsum("tii->ti", lower)
    for row in range(lower.shape[1]):
        inverse[:, row, :row] = np.vecmat(lower[:, row, :row], inverse[:, :row, :row]) * -reciprocals[:, [row]]
        inverse[:, row, row] = reciprocals[:, row]
    return inverse


def invert_coupled_blocks(blocks: Array, diagonal: Array, coupling: CoupledCurvature, columns: Index) -> Preconditioner:
    """Return a function that applies the inverse of block_diag(blocks) + diag(diagonal) + `coupling` on `columns`.

    The coupling is its largest eigenvalue, which joins the blocks, less a term Z·Zᵀ for the Woodbury identity.
    """
    largest = coupling.spectrum.max(axis=0)
    shifted = diagonal.copy()
    shifted[:, columns] += largest
    block_inverse = BlockInverse(blocks, shifted)
    is_lower = find_lower_eigenvalues(coupling)
    vectors = coupling.eigenvectors[:, is_lower]
    roots = np.sqrt(largest - coupling.spectrum[is_lower])
    rank, width = roots.shape
    factors = block_inverse.inverse_factors[:, :, columns]
    vector_products = (vectors[:, :, None] * vectors[:, None, :]).reshape(len(blocks), rank**2)
    sums = vector_products.T @ (factors.mT @ factors).reshape(len(blocks), width**2)
    capacitance = sums.reshape(rank, rank, width, width).swapaxes(1, 2).reshape(roots.size, roots.size)
    capacitance *= roots.ravel()
    capacitance *= -roots.reshape(-1, 1)
    solve_capacitance = invert_dense(capacitance, np.full(roots.size, 1 + _CAPACITANCE_JITTER))

    def solve(residual: Array) -> Array:
        projections = roots * (vectors.T @ block_inverse(residual)[:, columns])
        corrected = residual.copy()
        corrected[:, columns] += vectors @ (roots * solve_capacitance(projections.ravel()).reshape(roots.shape))
        return block_inverse(corrected)

    return solve
