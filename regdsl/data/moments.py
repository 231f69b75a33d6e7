"""The means and standard deviations of a matrix's columns."""

import numpy as np

from regdsl_solvers.common.arrays import AnyMatrix, Array, iter_chunks, to_dense
from regdsl_solvers.linalg.design import sum_squares

# Below this fraction of the second moment, a variance computed as a difference has lost digits.
_MIN_VARIANCE_FRACTION = 1e-3
# Relative to the mean. A smaller deviation is rounding error.
_MIN_DEVIATION = 1e-12


def compute_column_moments(X: AnyMatrix, weights: Array) -> tuple[Array, Array]:
    """Return the weighted means and standard deviations. A deviation that is only rounding error is 0.

    A leading axis of `weights` is a batch, which shares the passes over X.
    """
    fractions = weights / weights.sum(axis=-1, keepdims=True)
    means = np.asarray(fractions @ X)
    second_moments = sum_squares(X, fractions)
    variances = second_moments - means**2
    is_inexact = variances < _MIN_VARIANCE_FRACTION * second_moments
    inexact = np.flatnonzero(np.atleast_2d(is_inexact).any(axis=0))
    for chunk in iter_chunks(len(inexact), X.shape[0]):
        columns = inexact[chunk]
        values = to_dense(X[:, columns])
        for index in np.ndindex(weights.shape[:-1]):
            variances[*index, columns] = fractions[index] @ (values - means[*index, columns]) ** 2
    deviations = np.sqrt(variances)
    return means, np.where(deviations > _MIN_DEVIATION * np.abs(means), deviations, 0.0)
