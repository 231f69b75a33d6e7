"""Rows as plain Python: a list of dicts, a dict of one row's values, or a dict of columns."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from regdsl.common.errors import Error
from regdsl.data.frames.table import MAX_EXACT_INTEGER, Cells, Table, check_distinct
from regdsl.data.frames.text_column import is_missing

type Record = Mapping[Any, Any]

_SEQUENCE_TYPES = (list, tuple, range)


def is_records(value: object) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping)
    return isinstance(value, Mapping) and not hasattr(value, "shape")  # a DOK matrix is a dict


def _is_column(value: object) -> bool:
    return isinstance(value, _SEQUENCE_TYPES) or bool(getattr(value, "shape", ()))


def list_records(value: Any) -> Sequence[Record]:
    """Return the rows of a value that `is_records`. A dict holds columns if all its values are sequences."""
    if not isinstance(value, Mapping):
        return list(value)
    if not value or not all(map(_is_column, value.values())):
        return [value]
    if len(lengths := set(map(len, value.values()))) > 1:
        raise Error(f"the columns of X differ in length, from {min(lengths):,} to {max(lengths):,}")
    return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]


def convert_records(records: Sequence[Record], source: str) -> Table:
    """Return records as a table. A key that only some records have is a missing value in the others."""
    for row, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise Error(f"{source}, row {row} is a {type(record).__name__}, but the first row is a dict")
    keys = list(dict.fromkeys(key for record in records for key in record))
    names = check_distinct(list(map(str, keys)), source)
    numbers = {}
    cells: dict[str, Cells] = {}
    for key, name in zip(keys, names, strict=True):
        values = [record.get(key) for record in records]
        if any(map(_is_column, values)):
            cells[name] = _convert_arrays(values, f"{source}, column {name!r}")
            continue
        if is_numeric := all(isinstance(value, Real | np.bool_) or is_missing(value) for value in values):
            numbers[name] = np.array([np.nan if is_missing(value) else value for value in values], dtype=float)
        # Large integers may be levels, which are matched by their spelling.
        if not is_numeric or (np.abs(numbers[name]) >= MAX_EXACT_INTEGER).any():
            cells[name] = np.fromiter(values, dtype=object, count=len(values))
    matrix = np.array(list(numbers.values())).reshape(len(numbers), len(records)).T
    return Table(source, names, matrix, {name: index for index, name in enumerate(numbers)}, cells)


def _convert_arrays(values: list[Any], description: str) -> np.ndarray:
    try:
        return np.array(values, dtype=float).reshape(len(values), -1)
    except TypeError, ValueError:
        raise Error(f"{description} must hold one value in each row, or numeric arrays of one length") from None
