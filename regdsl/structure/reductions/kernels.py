"""Kernels as finite feature maps, whose inner products are the kernel's values.

The representer theorem confines the model to the span of some rows. With the kernel matrix of those rows factored as
L·Lᵀ, the coordinates of x in that span are L⁻¹·k(rows, x). With only a sample of the rows, this is Nyström's method.
"""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from regdsl.common.errors import Error
from regdsl.common.records import stored
from regdsl_solvers.common.arrays import AnyMatrix, Array, iter_chunks, to_dense

# A pivot below this fraction of the largest diagonal entry marks a linearly dependent landmark.
_RANK_TOLERANCE = 1e-13


@stored("scaled_columns")
@dataclass(frozen=True, eq=False)
class ScaledColumns:
    """The linear kernel's feature map: divides each column by its entry of `spread`."""

    spread: Array

    def __call__(self, X: AnyMatrix) -> AnyMatrix:
        return X @ sp.diags_array(1 / self.spread, format="csr")


@stored("kernel")
@dataclass(frozen=True, eq=False)
class Kernel:
    """exp(−gamma·‖x − z‖²), or with a degree (gamma·x·z + coef0)^degree, of rows taken as (x − centre) / spread."""

    centre: Array
    spread: Array
    gamma: float
    degree: int | None = None
    coef0: float = 0.0

    def __call__(self, X: AnyMatrix, Z: AnyMatrix) -> Array:
        products, x_norms, z_norms = self._compute_products(X, Z)
        if self.degree is None:
            return np.asarray(np.exp(-self.gamma * np.maximum(x_norms[:, None] + z_norms - 2 * products, 0)))
        with np.errstate(over="ignore"):
            values = (self.gamma * products + self.coef0) ** self.degree
        if not np.isfinite(values).all():
            raise Error("the polynomial kernel overflows; lower its degree or gamma, or standardize")
        return values

    def _standardize(self, X: AnyMatrix) -> Array:
        rows = to_dense(X) - self.centre
        if (self.spread != 1).any():
            rows /= self.spread
        return rows

    def _compute_products(self, X: AnyMatrix, Z: AnyMatrix) -> tuple[Array, Array, Array]:
        """Return X·Zᵀ and the squared row norms of X and Z, after centering and scaling."""
        if not sp.issparse(Z):
            right = self._standardize(Z)
            left = right if X is Z else self._standardize(X)
            return left @ right.T, np.vecdot(left, left), np.vecdot(right, right)
        X, Z = map(ScaledColumns(self.spread), (X, Z))
        center = self.centre / self.spread
        x_shift, z_shift = (rows @ center - center @ center / 2 for rows in (X, Z))
        products = to_dense(X @ Z.T) - x_shift[:, None] - z_shift
        return products, (X**2).sum(axis=1) - 2 * x_shift, (Z**2).sum(axis=1) - 2 * z_shift


@stored("kernel_features")
@dataclass(frozen=True, eq=False)
class KernelFeatures:
    kernel: Kernel
    landmarks: AnyMatrix
    # The lower Cholesky factor of the landmarks' kernel matrix.
    factor: Array

    @classmethod
    def from_landmarks(cls, kernel: Kernel, rows: AnyMatrix) -> KernelFeatures:
        """Keep the rows that are linearly independent in feature space, found by pivoted Cholesky factorization."""
        from scipy.linalg.lapack import dpstrf

        gram = np.empty((rows.shape[0], rows.shape[0]))
        for chunk in iter_chunks(*gram.shape):
            gram[chunk] = kernel(rows if chunk.stop - chunk.start == len(gram) else rows[chunk], rows)
        factor, pivots, rank, _ = dpstrf(gram.T, _RANK_TOLERANCE * gram.diagonal().max(), lower=True, overwrite_a=True)
        if not rank:
            raise Error("the kernel is zero on every row")
        return cls(kernel, rows[pivots[:rank] - 1], np.tril(factor[:rank, :rank]))

    def __call__(self, X: AnyMatrix) -> Array:
        from scipy.linalg import solve_triangular

        values = np.empty((X.shape[0], len(self.factor)))
        for chunk in iter_chunks(len(values), len(self.factor) + (0 if sp.issparse(self.landmarks) else X.shape[1])):
            values[chunk] = self.kernel(X[chunk], self.landmarks)
        return np.asarray(solve_triangular(self.factor, values.T, lower=True, overwrite_b=True, check_finite=False).T)
