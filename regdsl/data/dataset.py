"""The user's rows, validated and in one form. X is never modified, and is copied only if its type requires it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from regdsl.common.errors import Error
from regdsl.data.encoding import Encoding
from regdsl.data.frames import Columns, is_declared_categorical, split_features, split_labels
from regdsl.data.frames.dataframes import check_index_alignment
from regdsl.data.moments import compute_column_moments
from regdsl.data.target import Target, convert_to_float, describe_target, factorize_levels, learn_levels
from regdsl.data.variables import Variable, Variables
from regdsl_solvers.common.arrays import AnyMatrix, Array, Index, Mask, to_dense
from regdsl_solvers.common.errors import require_memory

# Beyond this magnitude, sums of squares may overflow.
_MAX_MAGNITUDE = 1e140
# A fit holds about ten float64 arrays of the size of Y, and ten of the size of the coefficients.
_WORKING_BYTES_PER_ENTRY = 80.0
# Stands for NaN in the hash of a row.
_MISSING_HASH_VALUE = np.pi
IMPUTE_ADVICE = "to fill in missing numbers, add 'feature impute(all_numeric)' to the spec"


@dataclass(frozen=True, eq=False)
class Dataset:
    X: AnyMatrix
    # One column for each of the target's, with ±1 for classes and NaN where unknown.
    Y: Array
    target: Target
    weights: Array
    # Each row's index in the target's tasks.
    task: Index | None = None
    offset: Array | None = None
    groups: Index | None = None
    # The schema of the user's table. It describes X, unless there are `given_variables`.
    columns: Columns | None = None
    # The `feature` statements that gave X, and the variables of X after them or after a selection of its columns.
    encoding: Encoding | None = None
    given_variables: Variables | None = None
    # In a fold, X of all the rows. It decides which features exist, and never their values.
    all_inputs: AnyMatrix | None = None

    @classmethod
    def from_inputs(
        cls, X: Any, y: Any, *, classifies: bool, task: Any = None, sample_weight: Any = None, offset: Any = None,
        groups: Any = None, assume_classes: bool = False, allows_missing: bool = False,
    ) -> Dataset:  # fmt: skip
        """Validate the arguments of `fit`.

        Under `assume_classes`, a matrix of labels may hold only 1s or only 0s, because rules supply the others.
        Under `allows_missing`, X may hold NaN, because encoders will check it.
        """
        check_index_alignment(X=X, y=y, task=task, sample_weight=sample_weight, offset=offset, groups=groups)
        features, columns = split_features(X)
        X = validate_features(features, columns, optional=allows_missing)
        if 0 in X.shape:
            raise Error(f"X needs at least one row and one column, got the shape {X.shape}")
        row_count, feature_count = X.shape
        require_memory(_WORKING_BYTES_PER_ENTRY * feature_count, f"a fit of {feature_count:,} features")
        labels, names = validate_labels(y, row_count)
        tasks = None
        if task is not None:
            task_values = validate_per_row(task, row_count, "task")
            tasks, task = learn_levels(task_values, "task", is_declared=is_declared_categorical(task))
        is_declared = is_declared_categorical(y)
        target = describe_target(
            labels, names, tasks, classifies=classifies, assume_classes=assume_classes, is_declared=is_declared
        )
        column_count = len(target.columns)
        require_memory(
            _WORKING_BYTES_PER_ENTRY * row_count * column_count, f"a target of {column_count:,} classes or columns"
        )
        Y = target.encode(labels)
        weights = validate_weights(sample_weight, row_count)
        _check_entries(np.abs(Y) > _MAX_MAGNITUDE, "y is infinite or too large", target)
        if np.isnan(Y[weights > 0]).all():
            raise Error("y has no known value in a row of positive weight")
        if groups is not None:
            groups = factorize_levels(validate_per_row(groups, row_count, "groups"), "groups")[1]
        return cls(X, Y, target, weights, task, validate_offset(offset, Y.shape), groups, columns)

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        described = self.given_variables or self.columns
        return described.feature_names if described else None

    @cached_property
    def variables(self) -> Variables:
        return self.given_variables or Variables.from_columns(self.columns, self.X.shape[1])

    @property
    def compound_variables(self) -> list[Variable]:
        """The variables that are not one plain number. Finding none costs nothing per column."""
        has_encoded_columns = self.columns is not None and bool(self.columns.text_names or self.columns.array_widths)
        if self.given_variables is None and not has_encoded_columns:
            return []
        return [each for each in self.variables if each.kind != "numeric" or each.has_missing_indicator]

    @property
    def row_weights(self) -> Array:
        """Each row's weight, times the fraction of its values that are known."""
        return np.asarray(self.weights * np.mean(~np.isnan(self.Y), axis=1))

    @cached_property
    def column_moments(self) -> tuple[Array, Array]:
        """The means and standard deviations of X's columns, over the rows with a known target."""
        return compute_column_moments(self.X, self.row_weights)

    def take(self, rows: Index) -> Dataset:
        per_row = {name: getattr(self, name) for name in ("X", "Y", "weights", "task", "offset", "groups")}
        return replace(self, **{name: values[rows] for name, values in per_row.items() if values is not None})

    def take_training_rows(self, rows: Index) -> Dataset:
        """`take`, for rows on which encoders are to give the same features as on all rows."""
        return replace(self.take(rows), all_inputs=self.X if self.all_inputs is None else self.all_inputs)


def hash_rows(X: AnyMatrix) -> Array:
    """Return a number for each row, which only equal rows share."""
    probe = np.random.default_rng(0).standard_normal(X.shape[1])
    if np.isnan(X.sum()):
        X = _fill_missing(X, _MISSING_HASH_VALUE)
    # BLAS may round equal rows differently.
    return np.asarray(X @ probe if sp.issparse(X) else np.einsum("ij,j->i", X, probe))


def _fill_missing(X: AnyMatrix, value: float, column_mask: Mask | bool = True) -> AnyMatrix:
    """Return a copy of X with `value` in place of NaN, in the columns of `column_mask`."""
    if isinstance(X, np.ndarray):
        return np.where(np.isnan(X) & column_mask, value, X)
    is_filled = np.isnan(X.data) & np.broadcast_to(column_mask, X.shape[1])[X.indices]
    return sp.csr_array((np.where(is_filled, value, X.data), X.indices, X.indptr), shape=X.shape)


def _check_entries(invalid_mask: Mask, cause: str, target: Target) -> None:
    if invalid_mask.any():
        row, column = np.argwhere(invalid_mask)[0]
        raise Error(f"{cause} in row {row}" + (f", column {target.columns[column]!r}" if target.is_matrix else ""))


def validate_features(
    X: Any, columns: Columns | Variables | None = None, name: str = "X", optional: Mask | bool = False
) -> AnyMatrix:
    """Return X as a contiguous float64 or canonical CSR array, finite apart from NaN in `optional` columns."""
    if sp.issparse(X) and X.ndim == 2:
        X = sp.csr_array(X)
        X.data = convert_to_float(X.data, name)
        if not X.has_canonical_format:
            X = X.copy()
            X.sum_duplicates()
    else:
        text_advice = "; for text or categories, pass a data frame or a dict of columns" if name == "X" else ""
        X = convert_to_float(to_dense(X) if sp.issparse(X) else X, name, text_advice)
        if X.ndim != 2:
            advice = "; for one feature, reshape it to (-1, 1)" if X.ndim == 1 else ""
            if X.ndim > 2:
                advice = f"; for one image or signal a row, reshape it to ({len(X)}, -1)"
            raise Error(f"{name} must have rows and columns, got the shape {X.shape}{advice}")
        X = X if X.flags.forc else np.ascontiguousarray(X)
    if (entry := find_invalid_entry(X, optional)) is not None:
        row, column = entry
        value = X[row, column]
        description = "NaN" if np.isnan(value) else "infinity" if np.isinf(value) else "too large a number"
        label = repr(columns.feature_names[column]) if columns else column
        advice = f"; {IMPUTE_ADVICE}" if np.isnan(value) and name == "X" else ""
        raise Error(f"{name} holds {description} in row {row}, column {label}{advice}")
    return X


def find_invalid_entry(X: AnyMatrix, optional: Mask | bool = False) -> tuple[int, int] | None:
    """Return the row and column of an entry that is infinite, too large, or NaN outside the `optional` columns."""
    values = X.ravel(order="K") if isinstance(X, np.ndarray) else X.data
    with np.errstate(over="ignore", invalid="ignore"):
        if values @ values < _MAX_MAGNITUDE**2:
            return None
    if np.any(optional) and np.shape(optional) in ((), X.shape[1:]):
        return find_invalid_entry(_fill_missing(X, 0.0, optional))
    index = int(np.argmax(np.nan_to_num(np.abs(X.data if sp.issparse(X) else X), nan=np.inf)))
    if isinstance(X, np.ndarray):
        return divmod(index, int(X.shape[1]))
    return int(np.searchsorted(X.indptr, index, "right")) - 1, int(X.indices[index])


def _convert_values(values: Any, name: str) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """`split_labels`, with the masked entries of a masked array as unknown."""
    if isinstance(values, np.ma.MaskedArray) and values.mask.any():
        values = np.where(values.mask, np.nan, values.data.astype(float if values.dtype.kind == "f" else object))
    try:
        return split_labels(values)
    except ValueError as error:
        raise Error(f"{name} is not an array: {error}") from None


def validate_labels(y: Any, row_count: int) -> tuple[np.ndarray, tuple[str, ...] | None]:
    if y is None:
        raise Error("fitting requires y to be passed, but the target y is None")
    values, names = _convert_values(to_dense(sp.csr_array(y)) if sp.issparse(y) else y, "y")
    if values.ndim not in (1, 2) or len(values) != row_count or 0 in values.shape[1:]:
        raise Error(f"y must have one value or row for each of X's {row_count} rows, got the shape {values.shape}")
    return values, names


def validate_per_row(values: Any, row_count: int, name: str) -> np.ndarray:
    array = _convert_values(values, name)[0]
    if array.shape != (row_count,):
        raise Error(f"{name} must have one value for each of X's {row_count} rows, got the shape {array.shape}")
    return array


def validate_weights(sample_weight: Any, row_count: int) -> Array:
    if sample_weight is None:
        return np.ones(row_count)
    weights = convert_to_float(validate_per_row(sample_weight, row_count, "sample_weight"), "sample_weight")
    valid_mask = (weights >= 0) & (weights < _MAX_MAGNITUDE)
    if not valid_mask.all():
        row = np.argmin(valid_mask)
        raise Error(f"sample_weight must not be negative, NaN, infinite or huge, but row {row} has {weights[row]}")
    if not weights.any():
        raise Error("every sample weight is zero")
    return weights


def validate_offset(offset: Any, shape: tuple[int, ...]) -> Array | None:
    if offset is None:
        return None
    values = convert_to_float(_convert_values(offset, "offset")[0], "offset")
    if values.shape not in ((), shape[:1], (shape[0], 1), shape):
        raise Error(f"offset must have one value for each of X's {shape[0]} rows, got the shape {values.shape}")
    values = np.broadcast_to(values[:, None] if values.ndim == 1 else values, shape)
    valid_mask = np.abs(values) < _MAX_MAGNITUDE
    if not valid_mask.all():
        raise Error(f"offset holds NaN, infinity or too large a number in row {np.argwhere(~valid_mask)[0, 0]}")
    return values
