"""Inverses of positive definite matrices, through factorizations that tolerate rounding error."""

from collections.abc import Callable, Sequence

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from regdsl_solvers.common.arrays import Array, Index, Sparse, sum_by_label, to_dense
from regdsl_solvers.common.counters import record_operation
from regdsl_solvers.linalg.design import Design

type Preconditioner = Callable[[Array], Array]

# Added to each diagonal entry: a fraction of the entry, and an absolute amount for zero entries.
_RELATIVE_JITTER = 1e-13
_MIN_JITTER = 1e-300
# After a failed factorization, the jitter grows by this factor, plus the rounding error of the largest entry.
_JITTER_GROWTH = 100
_ROUNDING = 1e-16
# Minimum-degree ordering is slow on a row with this many nonzeros, such as the intercept's. COLAMD orders it last.
_DENSE_ROW_ENTRIES = 1000
# Up to this half bandwidth, a banded factorization is faster than a general sparse one.
_MAX_BANDWIDTH = 32
_MIN_SHERMAN_MORRISON_DENOMINATOR = 1e-14


def factorize_cholesky(matrix: Array, diagonal: Array) -> Array:
    """Return the upper triangular R with RᵀR = matrix + diag(diagonal + jitter). Overwrites `matrix`."""
    record_operation("factorizations")
    entries = np.einsum("ii->i", matrix)
    entries += diagonal
    jitter = _RELATIVE_JITTER * np.abs(entries) + _MIN_JITTER
    while True:
        entries += jitter
        try:
            return np.linalg.cholesky(matrix).T
        except np.linalg.LinAlgError:
            if not np.isfinite(entries).all():
                raise
            jitter = _JITTER_GROWTH * jitter + _ROUNDING * np.abs(entries).max()


def invert_dense(matrix: Array, diagonal: Array) -> Preconditioner:
    """Return a function that applies the inverse of matrix + diag(diagonal). Overwrites `matrix`."""
    if not len(diagonal):
        return lambda residual: residual
    upper = factorize_cholesky(matrix, diagonal)
    solve_triangular = scipy.linalg.blas.dtrsv
    return lambda residual: solve_triangular(upper, solve_triangular(upper, residual, trans=1))


def invert_by_woodbury(
    designs: Sequence[Design], weights: Array, penalty_inverse: Preconditioner, kernel: Array
) -> Preconditioner:
    """Return a function that applies the inverse of Xᵀ·diag(weights)·X + P, where X = block_diag(designs).

    `penalty_inverse` applies P⁻¹. `kernel` is X·P⁻¹·Xᵀ, and is overwritten.
    """
    roots = np.sqrt(weights)
    boundaries = np.cumsum([design.shape[0] for design in designs[:-1]], dtype=int)
    kernel *= roots
    kernel *= roots[:, None]
    solve_capacitance = invert_dense(kernel, np.ones(len(roots)))

    def solve(residual: Array) -> Array:
        images = [design.apply(row[None])[0] for design, row in zip(designs, penalty_inverse(residual), strict=True)]
        multipliers = np.split(roots * solve_capacitance(roots * np.concatenate(images)), boundaries)
        corrections = [design.adjoint(row[None]) for design, row in zip(designs, multipliers, strict=True)]
        return penalty_inverse(residual - np.vstack(corrections))

    return solve


class SparseInverse:
    """The inverse of P = matrix + diag(diagonal), by a banded or else a general sparse factorization."""

    def __init__(self, matrix: Sparse, diagonal: Array) -> None:
        record_operation("factorizations")
        diagonal = diagonal + _RELATIVE_JITTER * matrix.diagonal()
        self._factor = BandedFactor.try_factorize(matrix, diagonal) or _SparseFactor(matrix, diagonal)

    def __call__(self, residual: Array) -> Array:
        return self._factor.solve(residual)

    def compute_kernel(self, design: Design) -> Array:
        """Return X·P⁻¹·Xᵀ."""
        root = self._factor.apply_inverse_root(to_dense(design.matrix).T)
        return root.T @ root


class _SparseFactor:
    """P = L·D·Lᵀ in a fill-reducing order."""

    def __init__(self, matrix: Sparse, diagonal: Array) -> None:
        from scipy.sparse.linalg import splu

        shifted = sp.csc_array(matrix + sp.diags_array(diagonal))
        ordering = "MMD_AT_PLUS_A" if np.diff(shifted.indptr).max() < _DENSE_ROW_ENTRIES else "COLAMD"
        self._factor = splu(shifted, ordering, diag_pivot_thresh=0, options={"SymmetricMode": True})

    def solve(self, rhs: Array) -> Array:
        return np.asarray(self._factor.solve(rhs))

    def apply_inverse_root(self, columns: Array) -> Array:
        """Return F⁻¹·columns, for an F with F·Fᵀ = P."""
        from regdsl_solvers.kernels.triangular import solve_unit_lower

        lower = self._factor.L
        root = np.empty(columns.shape)
        root[self._factor.perm_r] = columns
        solve_unit_lower(lower.indptr, lower.indices, lower.data, root)
        root /= np.sqrt(np.abs(self._factor.U.diagonal()))[:, None]
        return root


class BandedFactor:
    """P = F·Fᵀ, where `band[k, j]` is the entry (j + k, j) of F."""

    def __init__(self, band: Array) -> None:
        self._band = band
        # LAPACK solves a tridiagonal L·D·Lᵀ several times faster.
        self._tridiagonal = (band[0] ** 2, band[1, :-1] / band[0, :-1]) if len(band) == 2 else None

    @classmethod
    def try_factorize(cls, matrix: Sparse, diagonal: Array) -> BandedFactor | None:
        """Return None if the band is wide, or if rounding makes the matrix indefinite."""
        entries = matrix.tocoo()
        distances = entries.row - entries.col
        if (bandwidth := int(distances.max(initial=0))) > _MAX_BANDWIDTH:
            return None
        is_lower = distances >= 0
        indices = entries.col[is_lower].astype(np.intp) * (bandwidth + 1) + distances[is_lower]
        band = (
            sum_by_label(indices, entries.data[is_lower], len(diagonal) * (bandwidth + 1)).reshape(len(diagonal), -1).T
        )
        band[0] += diagonal
        band, status = scipy.linalg.lapack.dpbtrf(band, lower=1, overwrite_ab=1)
        return None if status else cls(band)

    def solve(self, rhs: Array) -> Array:
        if self._tridiagonal is not None:
            return np.asarray(scipy.linalg.lapack.dpttrs(*self._tridiagonal, rhs)[0])
        return np.asarray(scipy.linalg.lapack.dpbtrs(self._band, rhs, lower=1)[0])

    def apply_inverse_root(self, columns: Array) -> Array:
        """Return F⁻¹·columns."""
        from regdsl_solvers.kernels.triangular import solve_unit_lower

        height, size = self._band.shape
        # The entries that lie below the matrix get the row 0, which the kernel skips.
        rows = np.add.outer(np.arange(size, dtype=np.int32), np.arange(height, dtype=np.int32))
        rows[rows >= size] = 0
        starts = height * np.arange(size + 1, dtype=np.int32)
        root = np.array(columns, order="C")
        solve_unit_lower(starts, rows.ravel(), (self._band / self._band[0]).T.ravel(), root)
        root /= self._band[0][:, None]
        return root


class GroupedInverse:
    """The inverse of P = diag(diagonal) − Σ v·vᵀ by Sherman-Morrison, where v is `radial` restricted to one label.

    The arrays have one row per output.
    """

    def __init__(self, diagonal: Array, radial: Array, labels: Index) -> None:
        active_labels = np.unique(labels[radial != 0])
        self._labels = np.searchsorted(active_labels[:-1], labels)
        self._group_count = max(len(active_labels), 1)
        self._reciprocals = 1 / diagonal
        scaled = radial / diagonal
        denominators = np.maximum(1 - self._sum_within_groups(radial * scaled), _MIN_SHERMAN_MORRISON_DENOMINATOR)
        self._update = scaled / np.sqrt(denominators)

    def _sum_within_groups(self, values: Array) -> Array:
        return sum_by_label(self._labels.ravel(), values.ravel())[self._labels]

    def __call__(self, residual: Array) -> Array:
        return residual * self._reciprocals + self._update * self._sum_within_groups(self._update * residual)

    def compute_kernel(self, designs: Sequence[Design]) -> Array:
        """Return X·P⁻¹·Xᵀ, where X = block_diag(designs)."""
        outputs = zip(designs, self._labels, self._update, strict=True)
        merged = np.vstack(
            [design.merge_columns(labels, self._group_count, update).matrix for design, labels, update in outputs]
        )
        kernel = merged @ merged.T
        start = 0
        for design, reciprocals in zip(designs, self._reciprocals, strict=True):
            block = slice(start, start + design.shape[0])
            kernel[block, block] += design.compute_kernel(reciprocals)
            start = block.stop
        return np.asarray(kernel)
