"""Typed tables, and the schema that encodes them: numbers as they are, categories one-hot, documents as tf-idf."""

from collections.abc import Callable
from typing import Any

import numpy as np

from regdsl.data.frames.columns import Columns, Encoded
from regdsl.data.frames.dataframes import convert_frame, convert_series, is_categorical_series, is_frame, is_series
from regdsl.data.frames.records import convert_records, is_records, list_records
from regdsl.data.frames.summary import TableSummary
from regdsl.data.frames.table import Table, cast_to_integers_if_exact
from regdsl_solvers.common.arrays import to_dense

__all__ = [
    "Columns",
    "Encoded",
    "Table",
    "TableSummary",
    "convert_frame",
    "find_table",
    "is_declared_categorical",
    "split_features",
    "split_labels",
]


def find_table(X: Any) -> Table | None:
    """Return a frame or records as a table, and None for anything else."""
    if is_records(X):
        return convert_records(list_records(X), "X")
    return convert_frame(X, "X") if is_frame(X) and not isinstance(X, Encoded) else None


def split_features(X: Any, learn_columns: Callable[[Table], Columns] = Columns.learn) -> tuple[Any, Columns | None]:
    """Return the features of X and, for a frame or records, the schema learned from it."""
    if isinstance(X, Encoded):
        return X.matrix, X.columns
    if (table := find_table(X)) is None:
        return X, None
    columns = learn_columns(table)
    return columns.encode(table), columns


def split_labels(y: Any) -> tuple[np.ndarray, tuple[str, ...] | None]:
    """Return the values of a series, frame or array, with NaN or None where unknown, and a frame's column names."""
    if isinstance(y, Encoded):
        return y.matrix, y.columns.names if y.columns else None
    if is_frame(y):
        table = convert_frame(y, "y")
        if not table.cells:
            return cast_to_integers_if_exact(to_dense(table.numbers)), table.names
        return np.column_stack([convert_series(series) for series in _split_frame(y)]), table.names
    if is_series(y):
        return convert_series(y), None
    values = np.asarray(y)
    # Among strings, NumPy converts a list's NaN to "nan", which would be a class.
    has_converted_nan = values.dtype.kind == "U" and not isinstance(y, np.ndarray) and (values == "nan").any()
    return np.asarray(y, dtype=object) if has_converted_nan else values, None


def is_declared_categorical(values: Any) -> bool:
    """Return whether classes or tasks come with a categorical type, so that no two of their spellings are merged."""
    if isinstance(values, Encoded):
        return values.columns is not None and bool(values.columns.levels)
    return any(map(is_categorical_series, _split_frame(values) if is_frame(values) else [values]))


def _split_frame(frame: Any) -> list[Any]:
    import narwhals as nw

    return [series.to_native() for series in nw.from_native(frame, eager_only=True).iter_columns()]
