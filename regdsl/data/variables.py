"""Variables, which are the columns of the user's data, and the selection of their features by name, number or kind."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Literal

import numpy as np

from regdsl.common.errors import Error
from regdsl.common.records import stored
from regdsl.data.frames import Columns
from regdsl.data.frames.table import generate_names
from regdsl_grammar import did_you_mean
from regdsl_solvers.common.arrays import Index

# A "document" holds word counts, which `text` has yet to weight.
Kind = Literal["numeric", "spline", "categorical", "ordinal", "document", "text", "array", "interaction"]
LEVEL_KINDS: tuple[Kind, ...] = ("categorical", "ordinal")

_MAX_LISTED_NAMES = 8


@stored("variable")
@dataclass(frozen=True)
class Variable:
    """A column of the user's data, or an interaction of two, with its consecutive features."""

    name: str
    kind: Kind
    feature_names: tuple[str, ...]
    # The index of the first feature.
    start: int = 0
    levels: tuple[str, ...] = ()
    # Whether the last feature indicates an imputed value.
    has_missing_indicator: bool = False
    # Whether the features are in the column's own units, unlike indicators, basis functions and tf-idf.
    has_units: bool = False
    # Whether `spline` selected the variable. With few distinct values, it is still of the kind "numeric".
    is_smooth: bool = False
    # For an interaction, the user's columns that it is computed from.
    factor_names: tuple[str, ...] = ()

    @property
    def source_names(self) -> tuple[str, ...]:
        """The user's columns that the features are computed from."""
        return self.factor_names or (self.name,)

    @property
    def features(self) -> slice:
        return slice(self.start, self.start + len(self.feature_names))

    @property
    def value_features(self) -> slice:
        """The features without the missing-value indicator."""
        return slice(self.start, self.features.stop - 1) if self.has_missing_indicator else self.features

    @property
    def value_indices(self) -> Index:
        return np.arange(self.start, self.value_features.stop)

    def take_features(self, offsets: Sequence[int], start: int) -> Variable:
        """Return the variable with only the features at `offsets`, the first of which gets the index `start`."""
        return replace(
            self,
            start=start,
            feature_names=tuple(self.feature_names[offset] for offset in offsets),
            levels=tuple(self.levels[offset] for offset in offsets if offset < len(self.levels)),
            has_missing_indicator=self.has_missing_indicator and offsets[-1] == len(self.feature_names) - 1,
        )


@stored("variables")
@dataclass(frozen=True, eq=False)
class Variables:
    """The variables of a matrix, in the order of their features."""

    items: tuple[Variable, ...]
    # The user's columns, which numbers refer to. They include those that were left out.
    column_names: tuple[str, ...]

    @classmethod
    def from_columns(cls, columns: Columns | None, width: int) -> Variables:
        """Describe a matrix that `columns` encoded or, without them, `width` unnamed numbers."""
        columns = columns or Columns(tuple(generate_names(width)))
        kinds: dict[str, Kind] = dict.fromkeys(columns.levels, "categorical")
        kinds |= dict.fromkeys(columns.array_widths, "array")
        for name, vocabulary in columns.vocabularies.items():
            kinds[name] = "document" if vocabulary.idf is None else "text"
        items = tuple(
            Variable(
                name,
                kinds.get(name, "numeric"),
                columns.feature_names[features],
                features.start,
                columns.levels.get(name, ()),
                has_units=name not in columns.text_names,
            )
            for name, features in columns.feature_slices.items()
        )
        return cls(items, columns.source_names or columns.names)

    def __iter__(self) -> Iterator[Variable]:
        return iter(self.items)

    @cached_property
    def by_name(self) -> dict[str, Variable]:
        return {variable.name: variable for variable in self.items}

    @cached_property
    def feature_names(self) -> tuple[str, ...]:
        return tuple(name for variable in self.items for name in variable.feature_names)

    @cached_property
    def _feature_indices(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.feature_names)}

    def find_features(self, name: str) -> Sequence[int]:
        """Return the indices of all of a variable's features, or else the index of the feature called `name`."""
        if name in self.by_name:
            return range(len(self.feature_names))[self.by_name[name].features]
        if name in self._feature_indices:
            return [self._feature_indices[name]]
        if name in self.column_names:
            raise Error(f"the column {name!r} is dropped or left out, so it has no features")
        raise create_unknown_column_error(name, [*self.by_name, *self.feature_names])

    def select_features(self, selection: Selection) -> Index:
        """Return the indices of the selected features, in the order in which `selection` lists them."""
        names = selection.get_names(self.column_names)
        names += [variable.name for variable in self.items if variable.kind in selection.kinds]
        if selection.is_inverted:  # a column that has no features is excluded already
            names = [name for name in names if name in self.by_name or name not in self.column_names]
        indices = np.array(list(dict.fromkeys(index for name in names for index in self.find_features(name))), np.intp)
        return np.delete(np.arange(len(self.feature_names)), indices) if selection.is_inverted else indices

    def take_features(self, indices: Index) -> Variables:
        """Return the variables of the matrix that has only the columns `indices`."""
        owners = [variable for variable in self.items for _ in variable.feature_names]
        items = []
        start = 0
        for variable, run in groupby(indices.tolist(), owners.__getitem__):
            items.append(variable.take_features([index - variable.start for index in run], start))
            start = items[-1].features.stop
        return replace(self, items=tuple(items))


@dataclass(frozen=True)
class Selection:
    """The value of a `columns` argument: names and column numbers, or kinds of variables, or all but those."""

    items: tuple[str | int, ...] = ()
    kinds: tuple[Kind, ...] = ()
    is_inverted: bool = False

    @property
    def is_explicit(self) -> bool:
        """Whether it names each variable that it selects."""
        return not self.kinds and not self.is_inverted

    def get_names(self, column_names: Sequence[str]) -> list[str]:
        """Return `items`, with each number replaced by the name of that column."""
        for item in self.items:
            if isinstance(item, int) and not 0 <= item < len(column_names):
                hint = f'; for the column of that name, write "{item}"' if str(item) in column_names else ""
                raise Error(f"{item} is not a column number from 0 to {len(column_names) - 1}{hint}")
        return [item if isinstance(item, str) else column_names[item] for item in self.items]

    def select_names(self, kinds: dict[str, Kind], column_names: Sequence[str]) -> list[str]:
        """Return the selected keys of `kinds`, which has each variable's kind. Other names are ignored."""
        names = self.get_names(column_names) + [name for name, kind in kinds.items() if kind in self.kinds]
        selected = dict.fromkeys(name for name in names if name in kinds)
        return [name for name in kinds if name not in selected] if self.is_inverted else list(selected)


def create_unknown_column_error(name: str, known_names: Sequence[str]) -> Error:
    names = list(dict.fromkeys(known_names))
    listed = ", ".join(map(repr, names[:_MAX_LISTED_NAMES])) + (", ..." if names[_MAX_LISTED_NAMES:] else "")
    return Error(f"there is no column {name!r}{did_you_mean(name, names) or f'; the data has {listed}'}")
