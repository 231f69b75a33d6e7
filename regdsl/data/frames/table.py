"""The typed table that every file and frame becomes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from itertools import groupby
from numbers import Real
from typing import Any

import numpy as np
import scipy.sparse as sp

from regdsl.common.errors import Error, warn
from regdsl.common.records import stored
from regdsl.data.frames.numerals import DecimalRule, parse_numbers
from regdsl.data.frames.spelling import match_spellings
from regdsl.data.frames.text_column import TextColumn, is_missing
from regdsl_grammar import did_you_mean
from regdsl_solvers.common.arrays import AnyMatrix, Array, Index, to_dense

# Every integer up to this magnitude is exact as a float64.
MAX_EXACT_INTEGER = 2**53
_MAX_LISTED_NAMES = 8
_NUMBER_TYPES = (Real, Decimal, np.bool_)

# An array of any dtype, with two axes for an array column; or a cached function that decodes text on first use.
type Cells = np.ndarray | Callable[[], TextColumn]


@stored("file_format")
@dataclass(frozen=True)
class FileFormat:
    """What was determined about a text file. A model stores it, and applies it where a later file is ambiguous."""

    decimal_mark: str | None = None
    has_header: bool = True
    # The index of the first feature of an svmlight file.
    index_base: int | None = None


@dataclass(frozen=True, eq=False)
class Table:
    """Named columns. The numeric ones share one matrix, so a wide table costs no work per column."""

    # The table's name in messages.
    source: str
    # The columns that may be variables, in order.
    names: tuple[str, ...]
    # NaN where a value is missing.
    numbers: AnyMatrix
    # The index in `numbers` of each numeric column.
    column_indices: Mapping[str, int]
    # The other columns, and the numeric ones whose spelling matters.
    cells: Mapping[str, Cells] = field(default_factory=dict)
    # The columns that the source declares categorical, with their levels in order, or () if it declares none.
    declared_levels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # The columns that hold a stored pandas index.
    index_names: tuple[str, ...] = ()
    # The columns that the source declares as targets.
    target_names: tuple[str, ...] = ()
    # Returns the line of the file on which each row starts.
    get_line_numbers: Callable[[], Index] | None = None
    file_format: FileFormat = field(default_factory=FileFormat)
    # False if the names are generated, so that columns match by position.
    has_names: bool = True

    @classmethod
    def from_matrix(cls, source: str, names: Sequence[str], numbers: AnyMatrix, **fields: Any) -> Table:
        column_indices = {name: index for index, name in enumerate(names)}
        return cls(source, check_distinct(names, source), numbers, column_indices, **fields)

    def __len__(self) -> int:
        return int(self.numbers.shape[0])

    def __contains__(self, name: object) -> bool:
        return name in self.column_indices or name in self.cells

    @property
    def omits_zeros(self) -> bool:
        """Whether names are svmlight indices, so that an absent one is a column of zeros."""
        return self.file_format.index_base is not None

    @property
    def all_names(self) -> list[str]:
        """`names`, followed by the columns that are never variables, such as an npz file's `y`."""
        return list(dict.fromkeys([*self.names, *self.cells]))

    def match_names(self, expected: Iterable[str]) -> Table:
        """Return the table with the `expected` names on the columns that differ from them only by case or space."""
        absent = {name for name in expected if name not in self}
        if not absent:
            return self
        new_names = match_spellings(set(self.all_names).difference(expected), absent)
        for old_name, name in new_names.items():
            if len(name) == 1 and name != old_name.strip():  # t and T are often two quantities
                warn(f"{self.source} has no column {name!r}, so its column {old_name!r} is used")
        return self.rename(new_names) if new_names else self

    def rename(self, new_names: Mapping[str, str]) -> Table:
        def rename_all(names: Iterable[str]) -> tuple[str, ...]:
            return tuple(new_names.get(name, name) for name in names)

        def rename_keys[T](mapping: Mapping[str, T]) -> dict[str, T]:
            return dict(zip(rename_all(mapping), mapping.values(), strict=True))

        return replace(
            self,
            names=rename_all(self.names),
            column_indices=rename_keys(self.column_indices),
            cells=rename_keys(self.cells),
            declared_levels=rename_keys(self.declared_levels),
            index_names=rename_all(self.index_names),
            target_names=rename_all(self.target_names),
        )

    def declare_categorical(self, names: Iterable[str]) -> Table:
        return replace(self, declared_levels={**dict.fromkeys(names, ()), **self.declared_levels})

    def require_columns(self, names: Iterable[str]) -> None:
        if absent := [name for name in names if name not in self]:
            others = f" (nor {len(absent) - 1:,} more that are needed)" if absent[1:] else ""
            hint = did_you_mean(absent[0], self.all_names) or f"; it has {self.format_names()}"
            raise Error(f"{self.source} has no column {absent[0]!r}{others}{hint}")

    def format_names(self) -> str:
        names = self.all_names
        return ", ".join(map(repr, names[:_MAX_LISTED_NAMES])) + (", ..." if names[_MAX_LISTED_NAMES:] else "")

    def describe_row(self, row: int) -> str:
        location = f"row {row}" if self.get_line_numbers is None else f"line {self.get_line_numbers()[row]}"
        return f"{self.source}, {location}"

    def describe_cell(self, row: int, name: str) -> str:
        return f"{self.describe_row(row)}, column {name!r}"

    def get_array_width(self, name: str) -> int | None:
        """Return the length of the arrays that a column holds, or None if it holds scalars."""
        cells = self.cells.get(name)
        return cells.shape[1] if isinstance(cells, np.ndarray) and cells.ndim > 1 else None

    def to_matrix(self, names: Sequence[str]) -> AnyMatrix:
        """Return columns that must hold numbers. Consecutive dense columns are not copied."""
        if self.omits_zeros and all(map(str.isdecimal, names)):
            padded = sp.hstack([self.numbers, sp.csr_array((len(self), 1))], format="csr")
            return padded[:, [self.column_indices.get(name, len(self.column_indices)) for name in names]]
        self.require_columns(names)
        if not all(name in self.column_indices for name in names):
            return self._stack_columns(names)
        indices = [self.column_indices[name] for name in names]
        start = indices[0] if indices else 0
        if indices != list(range(start, start + len(indices))):
            return self.numbers[:, indices]
        return self.numbers if len(indices) == self.numbers.shape[1] else self.numbers[:, start : start + len(indices)]

    def _stack_columns(self, names: Sequence[str]) -> AnyMatrix:
        blocks = []
        for is_numeric, run in groupby(names, self.column_indices.__contains__):
            if is_numeric:
                blocks.append(self.to_matrix(list(run)))
            else:
                blocks.append(np.column_stack([self.to_numbers(name) for name in run]))
        if any(map(sp.issparse, blocks)):
            return sp.hstack([sp.csr_array(block) for block in blocks], format="csr")
        return np.hstack(blocks)

    def to_numbers(self, name: str) -> Array:
        """Return a column that must hold numbers, or text that spells them."""
        self.require_columns([name])
        if name in self.column_indices:
            return to_dense(self.to_matrix([name])).ravel()
        cells = self.cells[name]
        if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf":
            return cells.astype(float, copy=False)
        column = self.to_text(name)
        values, words = self._parse_text(name, column)
        if words:
            row = min(map(column.find_first_row, words[:_MAX_LISTED_NAMES]))
            raise Error(f"{self.describe_cell(row, name)}: {column.values[column.codes[row]]!r} is not a number")
        return np.append(values, np.nan)[column.codes]

    def _parse_text(self, name: str, column: TextColumn) -> tuple[Array, list[str]]:
        """Return the number that each of `column.values` spells, and the values that spell none."""
        import polars as pl

        parsed = parse_numbers(
            pl.Series(column.values, dtype=pl.String),
            DecimalRule(fallback=self.file_format.decimal_mark, doubts_points=self.file_format.decimal_mark == ","),
            lambda index: self.describe_cell(column.find_first_row(column.values[index]), name),
        )
        return parsed.values, [column.values[index] for index in np.flatnonzero(parsed.word_mask)]

    def to_text(self, name: str) -> TextColumn:
        """Return a column of any scalar type as text."""
        self.require_columns([name])
        if self.get_array_width(name) is not None:
            raise Error(f"{self.source}, column {name!r} holds arrays, but one value per row is expected")
        cells = self.cells[name] if name in self.cells else self.to_numbers(name)
        return TextColumn.from_array(cells) if isinstance(cells, np.ndarray) else cells()

    def check_scalar_type(self, name: str) -> None:
        """Reject a column whose values are neither numbers nor text, such as dates."""
        cells = self.cells[name]
        if not isinstance(cells, np.ndarray):
            return
        types = {type(cell) for cell in cells if not is_missing(cell)} if cells.dtype.hasobject else {cells.dtype.type}
        for cell_type in types:
            if issubclass(cell_type, np.timedelta64) or not issubclass(cell_type, (str, *_NUMBER_TYPES)):
                raise Error(
                    f"{self.source}, column {name!r} holds {cell_type.__name__} values; "
                    "convert them to numbers, or drop the column"
                )


def cast_to_integers_if_exact(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f" and (np.abs(values) <= MAX_EXACT_INTEGER).all() and (values == np.rint(values)).all():
        return values.astype(np.int64)
    return values


def generate_names(count: int) -> list[str]:
    """Return the names of columns that have none."""
    return [f"x{index}" for index in range(count)]


def check_distinct(names: Sequence[str], source: str) -> tuple[str, ...]:
    last_indices = {name: index for index, name in enumerate(names)}
    if len(last_indices) < len(names):
        repeated = next(name for index, name in enumerate(names) if last_indices[name] != index)
        raise Error(f"{source} has more than one column named {repeated!r}")
    return tuple(names)
