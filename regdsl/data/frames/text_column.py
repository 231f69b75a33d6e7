"""Dictionary-encoded text, and the one spelling of a value of any type."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, time
from decimal import Decimal
from typing import Any

import numpy as np

from regdsl_solvers.common.arrays import Index, Mask


@dataclass(frozen=True, eq=False)
class TextColumn:
    """A column as its distinct strings, and each row's index among them, which is -1 where the value is missing."""

    values: list[str]
    codes: Index

    @classmethod
    def from_codes(cls, values: Iterable[object], codes: Index) -> TextColumn:
        """Spell `values` with `format_value`, and merge those that become equal. A code of -1 stays missing."""
        indices: dict[str, int] = {}
        texts = map(format_value, values)
        new_codes = [-1 if text is None else indices.setdefault(text, len(indices)) for text in texts]
        return cls(list(indices), np.array([*new_codes, -1], dtype=np.int32)[codes])

    @classmethod
    def from_array(cls, array: np.ndarray) -> TextColumn:
        if not array.dtype.hasobject:
            return cls.from_codes(*np.unique(array, return_inverse=True))
        indices: dict[object, int] = {}
        codes = [indices.setdefault(value, len(indices)) for value in array.tolist()]
        return cls.from_codes(indices, np.array(codes, dtype=np.intp))

    def count_values(self) -> Counter[str]:
        counts = np.bincount(self.codes + 1, minlength=len(self.values) + 1)[1:].tolist()
        return Counter({value: count for value, count in zip(self.values, counts, strict=True) if count})

    def find_first_row(self, value: str) -> int:
        return int(np.argmax(self.codes == self.values.index(value)))

    def to_array(self) -> np.ndarray:
        """Return one string per row, or None where it is missing."""
        return np.array([*self.values, None], dtype=object)[self.codes]


def format_value(value: Any) -> str | None:
    """Return the spelling that a value has in every format: 2.0 is "2", and midnight is a date. None if missing."""
    if isinstance(value, str):
        return str(value)
    if is_missing(value):
        return None
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]").item()
    if isinstance(value, datetime) and value.tzinfo is None and value.time() == time.min:
        return value.date().isoformat()
    if isinstance(value, float | np.floating | Decimal) and float(value).is_integer():
        return str(int(value))
    return str(value)


def is_missing(value: object) -> bool:
    # Comparing pandas' NA gives NA, which is not a Boolean.
    return value is None or not isinstance(is_equal := value == value, bool | np.bool_) or not is_equal


def is_unknown(values: np.ndarray) -> Mask:
    """Return which entries are None, NaN, NaT or pandas' NA."""
    if values.dtype.hasobject:
        return np.fromiter(map(is_missing, values.flat), bool, values.size).reshape(values.shape)
    return np.asarray(values != values)
