"""A centered design with row weights, and its principal components."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from regdsl_solvers.common.arrays import AnyMatrix, Array, Index, divide_safely
from regdsl_solvers.common.errors import require_memory
from regdsl_solvers.linalg.design import ExplicitDesign, StandardizedDesign

# Up to this many rows or columns, a Gram matrix is decomposed directly.
MAX_DIRECT_SIZE = 1500
# A variance below this fraction of the uncentered second moment is rounding error.
_VARIANCE_TOLERANCE = 1e-13
# A partial eigendecomposition is faster if the matrix is this many times larger than the number of eigenvectors.
_PARTIAL_SPECTRUM_RATIO = 4
_SVD_TOLERANCE = 1e-5


@dataclass(frozen=True, eq=False)
class WeightedDesign:
    """The matrix A = diag(√weights)·design, so that AᵀA is the weighted covariance of the rows."""

    design: StandardizedDesign
    # They sum to 1.
    weights: Array

    @classmethod
    def from_rows(cls, X: AnyMatrix, weights: Array | None = None, scales: Array | None = None) -> WeightedDesign:
        """Center X and divide its columns by `scales`. A sparse X is not copied."""
        row_count, column_count = X.shape
        weights = np.full(row_count, 1 / row_count) if weights is None else weights / weights.sum()
        if sp.issparse(X):
            shift = weights @ X
        else:  # explicit centering is more accurate
            X = X - X[np.argmax(weights)]  # makes a constant column exactly zero
            X -= weights @ X
            shift = np.zeros(column_count)
        scale = np.ones(column_count) if scales is None else 1 / scales
        return cls(StandardizedDesign(ExplicitDesign(X), shift, scale, np.empty((row_count, 0))), weights)

    @property
    def shape(self) -> tuple[int, int]:
        return self.design.shape

    @cached_property
    def root_weights(self) -> Array:
        return np.sqrt(self.weights)

    @cached_property
    def _second_moments(self) -> Array:
        return self.design.core.compute_gram_diagonal(self.weights) * self.design.scale**2

    @cached_property
    def variances(self) -> Array:
        variances = self._second_moments - (self.design.shift * self.design.scale) ** 2
        return np.where(variances > _VARIANCE_TOLERANCE * self._second_moments, variances, 0.0)

    def select_columns(self, indices: Index) -> WeightedDesign:
        design = self.design
        core = design.core.select_columns(indices)
        selected = StandardizedDesign(core, design.shift[indices], design.scale[indices], design.border)
        return WeightedDesign(selected, self.weights)

    def apply(self, directions: Array) -> Array:
        """Return A·v for each row v."""
        return self.design.apply(directions) * self.root_weights

    def adjoint(self, scores: Array) -> Array:
        """Return Aᵀ·u for each row u."""
        return self.design.adjoint(scores * self.root_weights)

    def compute_smaller_gram(self) -> Array:
        """Return AᵀA or AAᵀ, whichever is smaller."""
        require_memory(40.0 * min(self.shape) ** 2, f"decomposing {self.shape[0]:,} rows of {self.shape[1]:,} features")
        if self.shape[1] <= self.shape[0]:
            return self.design.compute_gram(self.weights)
        return self.design.compute_kernel(np.ones(self.shape[1])) * np.outer(self.root_weights, self.root_weights)

    def compute_principal_axes(self, count: int) -> tuple[Array, Array]:
        """Return up to `count` largest nonzero variances, and their axes as rows."""
        from scipy.sparse.linalg import LinearOperator, svds

        require_memory(32.0 * min(count, *self.shape) * sum(self.shape), f"finding {count:,} axes")
        if min(self.shape) > max(MAX_DIRECT_SIZE, _PARTIAL_SPECTRUM_RATIO * count) and self.variances.any():

            def multiply(columns: Array) -> Array:
                return self.apply(np.atleast_2d(columns.T)).T

            def multiply_adjoint(columns: Array) -> Array:
                return self.adjoint(np.atleast_2d(columns.T)).T

            operator = LinearOperator(self.shape, multiply, multiply_adjoint, multiply, float, multiply_adjoint)
            start = np.random.default_rng(0).normal(size=min(self.shape))
            _, singular_values, axes = svds(operator, count, tol=_SVD_TOLERANCE, v0=start)
            variances, axes = singular_values[::-1] ** 2, axes[::-1]
        else:
            variances, axes = compute_leading_eigenvectors(self.compute_smaller_gram(), count)
            if self.shape[1] > self.shape[0]:
                axes = normalize_rows(self.adjoint(axes))
        is_nonzero = variances > _VARIANCE_TOLERANCE * self._second_moments.sum()
        return variances[is_nonzero], axes[is_nonzero]


def compute_leading_eigenvectors(symmetric: Array, count: int) -> tuple[Array, Array]:
    """Return the `count` largest eigenvalues in decreasing order, and their eigenvectors as rows."""
    from scipy.linalg import eigh

    size = len(symmetric)
    if not size:
        return np.zeros(0), symmetric
    subset = (size - count, size - 1) if _PARTIAL_SPECTRUM_RATIO * count < size else None
    values, vectors = eigh(symmetric, subset_by_index=subset)
    return values[::-1][:count], vectors.T[::-1][:count]


def normalize_rows(rows: Array) -> Array:
    """Scale each nonzero row to unit norm."""
    return divide_safely(rows, np.linalg.norm(rows, axis=1, keepdims=True))
