"""Converts pandas, polars and Arrow frames to tables, through narwhals."""

import sys
from functools import cache, partial
from itertools import combinations
from typing import Any

import numpy as np
import scipy.sparse as sp

from regdsl.common.errors import Error
from regdsl.data.frames.table import MAX_EXACT_INTEGER, Cells, Table, check_distinct
from regdsl.data.frames.text_column import TextColumn, format_value
from regdsl_solvers.common.arrays import AnyMatrix


def is_frame(value: object) -> bool:
    return hasattr(type(value), "columns")


def is_series(value: object) -> bool:
    if not hasattr(value, "to_numpy"):
        return False
    from narwhals.dependencies import is_into_series

    return is_into_series(value)


def get_series_name(values: object) -> str | None:
    name = getattr(values, "name", None) if is_series(values) else None
    return None if name in (None, "") else str(name)


def is_categorical_series(value: object) -> bool:
    if not is_series(value):
        return False
    import narwhals as nw

    return isinstance(nw.from_native(value, series_only=True).dtype, nw.Categorical | nw.Enum)  # type: ignore[call-overload]


def _is_pandas(value: object) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def check_index_alignment(**arguments: Any) -> None:
    """Reject pandas objects that hold the same rows in different orders, because rows are paired by position."""
    indexes = [(name, value.index) for name, value in arguments.items() if _is_pandas(value)]
    for (left_name, left), (right_name, right) in combinations(indexes, 2):
        if len(left) == len(right) and not left.equals(right) and left.isin(right).all() and right.isin(left).all():
            raise Error(
                f"the index of {right_name} is a permutation of the index of {left_name}, but rows are paired by "
                f"position; align them, as in {right_name}.loc[{left_name}.index], or pass {right_name}.to_numpy()"
            )


def convert_series(series: Any) -> np.ndarray:
    """Return the values, with NaN, NaT or None in place of each library's own missing value."""
    import narwhals as nw

    series = nw.from_native(series, series_only=True)
    missing_mask = series.is_null().to_numpy()
    if missing_mask.any() and not series.dtype.is_numeric() and not series.dtype.is_temporal():
        values = np.fromiter(series.to_list(), dtype=object, count=len(series))
        values[missing_mask] = None
        return values
    return np.asarray(series.to_numpy())


def convert_frame(native: Any, source: str) -> Table:
    """Return a frame as a table. `source` is its name in messages."""
    import narwhals as nw

    if hasattr(type(native), "collect"):
        raise Error(f"{source} is a lazy frame; collect it first")
    is_arrow = nw.dependencies.is_pyarrow_table(native)
    names = check_distinct(list(map(str, native.column_names if is_arrow else native.columns)), source)
    frame = nw.from_native(native, eager_only=True)
    dtypes = frame.schema.dtypes()
    sparse_indices = _find_sparse_columns(native)
    numeric_indices = [
        index
        for index, dtype in enumerate(dtypes)
        if dtype.is_numeric() or dtype == nw.Boolean or index in sparse_indices
    ]
    numbers = _convert_numbers(frame, numeric_indices, is_sparse=bool(sparse_indices))
    column_indices = {names[index]: position for position, index in enumerate(numeric_indices)}
    pandas_metadata = (native.schema.pandas_metadata or {}) if is_arrow else {}
    # Parquet has no categorical type for numbers, but pandas records it.
    pandas_categoricals = {
        column["field_name"] for column in pandas_metadata.get("columns", ()) if column["pandas_type"] == "categorical"
    }
    declared_levels: dict[str, tuple[str, ...]] = {name: () for name in names if name in pandas_categoricals}
    cells: dict[str, Cells] = {}
    for index, (name, dtype) in enumerate(zip(names, dtypes, strict=True)):
        if name not in column_indices:
            cells[name] = _convert_cells(frame[:, index], f"{source}, column {name!r}")
            if isinstance(dtype, nw.Categorical | nw.Enum):
                declared_levels[name] = _get_declared_levels(frame[:, index], name in pandas_categoricals)
        elif dtype.is_integer() and _has_inexact_integers(numbers, column_indices[name]):
            cells[name] = cache(partial(_factorize, frame[:, index]))  # a float64 would round these identifiers
    index_names = tuple(name for name in pandas_metadata.get("index_columns", ()) if name in names)
    return Table(source, names, numbers, column_indices, cells, declared_levels, index_names)


def _has_inexact_integers(numbers: AnyMatrix, index: int) -> bool:
    return isinstance(numbers, np.ndarray) and bool((np.abs(numbers[:, index]) >= MAX_EXACT_INTEGER).any())


def _find_sparse_columns(native: Any) -> set[int]:
    if not _is_pandas(native):
        return set()
    sparse_dtype = sys.modules["pandas"].SparseDtype
    return {
        index for index, dtype in enumerate(native.dtypes) if isinstance(dtype, sparse_dtype) and dtype.kind in "biuf"
    }


def _convert_numbers(frame: Any, indices: list[int], *, is_sparse: bool) -> AnyMatrix:
    import narwhals as nw

    if not indices:
        return np.empty((len(frame), 0))
    block = frame if len(indices) == frame.shape[1] else frame[:, indices]
    native = block.to_native()
    if is_sparse:
        return _convert_sparse_numbers(native)
    if _is_pandas(native):
        return np.asarray(native.to_numpy(dtype=float, na_value=np.nan))
    if any(dtype in (nw.Boolean, nw.Decimal) for dtype in block.schema.dtypes()):
        block = block.select(nw.all().cast(nw.Float64))
    return np.asarray(block.to_numpy(), dtype=float)


def _convert_sparse_numbers(native: Any) -> sp.csr_array:
    """Convert a pandas frame of which some columns are sparse, without a dense copy."""
    row_indices = []
    values = []
    for _, series in native.items():  # noqa: PERF102  (a frame is not a dict)
        array = series.array
        if getattr(array, "fill_value", None) == 0:
            row_indices.append(array.sp_index.indices)
            values.append(array.sp_values)
        else:
            dense = series.to_numpy(dtype=float, na_value=np.nan)
            row_indices.append(np.flatnonzero(dense))
            values.append(dense[row_indices[-1]])
    indptr = np.cumsum([0, *map(len, values)])
    parts = (np.concatenate(values, dtype=float), np.concatenate(row_indices), indptr)
    return sp.csc_array(parts, shape=native.shape).tocsr()


def _convert_cells(series: Any, description: str) -> Cells:
    import narwhals as nw

    native = series.to_native()
    is_object = _is_pandas(native) and native.dtype == np.dtype(object)
    if isinstance(series.dtype, nw.String | nw.Categorical | nw.Enum) and not is_object:
        return cache(partial(_factorize, series))
    values = convert_series(series)
    if values.ndim == 1 and not (len(values) and isinstance(values[0], list | tuple | np.ndarray)):
        return values
    try:
        return np.array(list(values) if values.ndim == 1 else values, dtype=float).reshape(len(values), -1)
    except TypeError, ValueError:
        # Such a column is an error only if it is used.
        return partial(_raise_error, f"{description} must hold numeric arrays of one length; convert it, or drop it")


def _raise_error(message: str) -> TextColumn:
    raise Error(message)


def _factorize(series: Any) -> TextColumn:
    import narwhals as nw

    native = series.to_native()
    if _is_pandas(native):
        codes, values = native.factorize()
        return TextColumn.from_codes(values.tolist(), codes)
    if nw.dependencies.is_polars_series(native):
        return TextColumn.from_codes(*factorize_polars_series(native))
    encoded = native.cast(getattr(native.type, "value_type", native.type)).combine_chunks().dictionary_encode()
    return TextColumn.from_codes(encoded.dictionary.to_pylist(), encoded.indices.fill_null(-1).to_numpy())


def factorize_polars_series(series: Any) -> tuple[list[str], np.ndarray]:
    """Return the distinct values as strings, and each row's index among them, which is -1 for a null."""
    import polars as pl

    series = series.cast(pl.String)
    values = series.drop_nulls().unique(maintain_order=True)
    return values.to_list(), series.cast(pl.Enum(values)).to_physical().cast(pl.Int32).fill_null(-1).to_numpy()


def _get_declared_levels(series: Any, is_from_pandas: bool) -> tuple[str, ...]:
    """Return a categorical dtype's levels, or () if its dictionary is in order of appearance."""
    import narwhals as nw

    native = series.to_native()
    if _is_pandas(native):
        levels = native.cat.categories.tolist() if hasattr(native, "cat") else []
    elif isinstance(series.dtype, nw.Enum):
        levels = series.dtype.categories
    elif nw.dependencies.is_pyarrow_chunked_array(native) and (is_from_pandas or native.type.ordered):
        levels = native.combine_chunks().dictionary.to_pylist()
    else:
        levels = []
    return tuple(dict.fromkeys(str(format_value(level)) for level in levels))
