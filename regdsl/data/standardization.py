"""The option `standardize`: which columns it scales, and by what."""

import numpy as np
import scipy.sparse as sp

from regdsl.data.dataset import Dataset
from regdsl.data.moments import compute_column_moments
from regdsl_solvers.common.arrays import AnyMatrix, Array, Mask
from regdsl_solvers.linalg.design import sum_squares

_MAX_SCALE_RATIO = 10
_MOMENT_TOLERANCE = 1e-9


def compute_column_scales(data: Dataset, standardize: bool | str, masks: Mask | None = None) -> Array | None:
    """Return the divisor of each column under this value of the option, or None if the columns keep their units.

    With `masks`, return one row of divisors for each of these subsets of the rows.
    """
    if standardize in (False, "auto"):
        return None
    means, deviations = (
        data.column_moments if masks is None else compute_column_moments(data.X, data.row_weights * masks)
    )
    is_scaled = deviations > 0 if standardize is True else _find_numeric_columns(data, means, deviations)
    return np.where(is_scaled, deviations, 1.0)


def has_mixed_scales(data: Dataset) -> bool:
    """Return whether the numeric columns' standard deviations differ enough to be in different units."""
    means, deviations = data.column_moments
    numeric = deviations[_find_numeric_columns(data, means, deviations)]
    return bool(len(numeric) > 1 and numeric.max() > _MAX_SCALE_RATIO * numeric.min())


def _find_numeric_columns(data: Dataset, means: Array, deviations: Array) -> Mask:
    """Return the columns that vary and hold neither indicators nor tf-idf."""
    # A column of zeros and ones has the variance of a Bernoulli variable.
    is_indicator = np.abs(deviations**2 - means * (1 - means)) <= _MOMENT_TOLERANCE * means
    is_numeric = (deviations > 0) & ~is_indicator
    if data.given_variables is not None:
        has_units = [variable.has_units for variable in data.given_variables for _ in variable.feature_names]
        is_numeric &= np.array(has_units, dtype=bool)
    elif data.columns is not None:
        is_numeric &= ~data.columns.encoded_feature_mask
    return np.asarray(is_numeric & (data.columns is not None or not _is_tfidf(data.X)))


def _is_tfidf(X: AnyMatrix) -> bool:
    """Return whether X is sparse and nonnegative, with rows of unit or zero length."""
    if not isinstance(X, sp.sparray) or (X.data < 0).any():
        return False
    squared_norms = sum_squares(X.T, np.ones(X.shape[1]))
    return bool(np.allclose(squared_norms, squared_norms > 0))
