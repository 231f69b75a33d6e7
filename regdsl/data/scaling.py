"""Centers and scales the columns of X into the design that solvers see."""

import numpy as np
import scipy.sparse as sp

from regdsl_solvers.common.arrays import AnyMatrix, Array, Index, to_dense
from regdsl_solvers.linalg.design import Design, create_standardized_design

# Implicit centering loses the square of a column's ratio of mean to deviation in a Gram matrix. Beyond this ratio the
# column is centered explicitly.
_MAX_MEAN_RATIO = 100
_SAMPLE_SIZE = 16


def create_centered_design(
    X: AnyMatrix, weights: Array, means: Array, scale: Array, border: Array, *, center: bool, center_sparse: bool
) -> tuple[Design, Array]:
    """Return the design [(X − means) / scale, border], and the means that it subtracts.

    Centering only conditions the problem, so sparse columns are left as they are unless `center_sparse`.
    """
    width = X.shape[1]
    if not center:
        return create_standardized_design(X, np.zeros(width), 1 / scale, border), np.zeros(width)
    multipliers = 1 / scale
    explicit_shifts = np.zeros(width)
    weighted_rows = np.flatnonzero(weights)
    if len(candidates := _find_offset_columns(X, weighted_rows, means)):
        values = to_dense(X[:, candidates])[weighted_rows]
        is_constant = (values == values[0]).all(axis=0)
        # A centered constant column would hold rounding errors, which an unpenalized fit would follow.
        multipliers[candidates[is_constant]] = 0
        has_large_mean = _MAX_MEAN_RATIO * values.std(axis=0) < np.abs(means[candidates])
        shifted = candidates[has_large_mean & ~is_constant]
        explicit_shifts[shifted] = means[shifted]
    if explicit_shifts.any() and sp.issparse(X):
        X = X - sp.csr_array(np.ones((len(weights), 1))) @ sp.csr_array(explicit_shifts[None])
    elif explicit_shifts.any():
        X = X - explicit_shifts
    implicit_shifts = means - explicit_shifts if center_sparse or not sp.issparse(X) else np.zeros(width)
    design = create_standardized_design(X, implicit_shifts, multipliers, border)
    return design, np.where(multipliers == 0, means, implicit_shifts + explicit_shifts)


def _find_offset_columns(X: AnyMatrix, rows: Index, means: Array) -> Index:
    """Return the columns that, in a sample of `rows`, vary little compared with their mean."""
    sample = X[rows[:: max(1, len(rows) // _SAMPLE_SIZE)]]
    columns = np.arange(X.shape[1])
    if not isinstance(sample, np.ndarray):
        columns = np.flatnonzero(np.bincount(sample.indices, minlength=X.shape[1]) == sample.shape[0])
        sample = to_dense(sample[:, columns])
    deviations = np.abs(sample - means[columns]).max(axis=0)
    return np.asarray(columns[_MAX_MEAN_RATIO * deviations < np.abs(means[columns])])
