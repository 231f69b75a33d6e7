"""Aligns frames and series in a spec's inputs with the data by label rather than by position."""

from collections.abc import Hashable, Sequence
from typing import Annotated, Any

import numpy as np

from regdsl.common.errors import Error
from regdsl.data.frames import Columns
from regdsl.data.frames.dataframes import convert_frame, is_frame, is_series
from regdsl.data.frames.spelling import match_spellings
from regdsl.language.parameter_types import is_array, to_finite_array
from regdsl.language.registry import ParameterType
from regdsl_solvers.common.arrays import AnyMatrix

UNLABELED = ParameterType(
    "a matrix or a frame",
    lambda value: len(value) > 0 if is_frame(value) and hasattr(value, "__len__") else is_array(value, 2),
    to_finite_array,
    symbol="U",
    labels="columns",
)
Unlabeled = Annotated[AnyMatrix, UNLABELED]


def get_labels(value: Any) -> tuple[str, ...]:
    """Return a frame's column names or a pandas series' index, or () for any other value."""
    if is_frame(value):
        return tuple(map(str, value.column_names if hasattr(type(value), "column_names") else value.columns))
    return tuple(map(str, getattr(value, "index", ()))) if is_series(value) else ()


def _find_indices(labels: Sequence[str], names: Sequence[str]) -> list[int] | None:
    """Return the index of each name in `labels`, or None if the input is to be matched by position."""
    new_labels = match_spellings(labels, names)
    indices = {new_labels.get(label, label): index for index, label in enumerate(labels)}
    is_default = all(label == str(index) for index, label in enumerate(labels))
    if is_default or len(labels) != len(names) or indices.keys().isdisjoint(names):
        return None
    for name in names:
        if name not in indices:
            raise Error(f"an input has some of the data's names, but not {name!r}; rename it, or pass an array")
    return [indices[name] for name in names]


def reorder_by_names(value: Any, names: Sequence[Hashable], *, square: bool = False) -> Any:
    """Return `value` with its last axis, or both axes if `square`, in the order of `names`."""
    expected_names = list(map(str, names))
    if (indices := _find_indices(get_labels(value), expected_names)) is None:
        return value
    array = np.asarray(value)[..., indices]
    if square and len(array) == len(indices):
        return array[_find_indices(list(map(str, getattr(value, "index", ()))), expected_names) or indices]
    return array


def encode_rows(frame: Any, columns: Columns | None) -> Any:
    """Encode `frame` like the training frame if it has all of `columns`; otherwise use its numbers as features."""
    table = convert_frame(frame, "the unlabelled frame")
    if columns is None:
        return table.to_matrix(table.names)
    table = table.match_names(columns.names)
    if all(name in table for name in columns.names):
        return columns.encode(table)
    indices = _find_indices(table.names, columns.feature_names) or range(len(table.names))
    return table.to_matrix([table.names[index] for index in indices])
