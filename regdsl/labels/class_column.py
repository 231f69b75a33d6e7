"""A column of classes as a matrix of labels: one for each class, and one for each ancestor in a taxonomy."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from regdsl.common.errors import Error, create_spec_error
from regdsl.data.frames.levels import LevelIndex
from regdsl.data.frames.table import cast_to_integers_if_exact
from regdsl.data.frames.text_column import TextColumn, format_value, is_unknown
from regdsl.data.target import learn_levels
from regdsl.language.rules import Rule
from regdsl_grammar import did_you_mean
from regdsl_solvers.common.arrays import Array, Mask

_MAX_LISTED_CLASSES = 30


@dataclass(frozen=True, eq=False)
class ClassColumn:
    """Each row has exactly one class. An ancestor holds if, and only if, that class lies under it."""

    name: str
    # The classes in sort order, followed by their ancestors.
    labels: tuple[Hashable, ...]
    # Whether each class lies under each label, in the shape (classes, labels).
    membership: Mask

    @classmethod
    def learn(
        cls, name: str, values: np.ndarray, rules: Sequence[Rule] = (), classes: Iterable[Hashable] | None = None
    ) -> ClassColumn:
        """Return the column whose labels are those of `rules`, and `classes` or else the known `values`."""
        for rule in rules:
            if rule.relation == "<->" or not rule.is_hard:
                cause = f"a column of classes takes a taxonomy of hard rules 'class -> parent', but got {rule}"
                raise create_spec_error(cause, rule.span)
        named = list(dict.fromkeys(label for rule in rules for label in rule.labels))
        if name in named:
            raise Error(f"the rules relate {name!r} to other labels, but it is the only target; give each a column")
        is_observed = classes is None
        if classes is None:
            classes = cast_to_integers_if_exact(learn_levels(values[~is_unknown(values)], name)[0]).tolist()
        index = _create_index(named)
        listed = list(dict.fromkeys(classes))
        others = [label for label in listed if index.find_index(str(format_value(label))) < 0]
        if is_observed and named and others and len(others) == len(listed):
            raise Error(f"the rules must be a taxonomy of the column {name!r}, but they name none of its classes")
        if name in others:
            raise Error(f"the class {name!r} has the name of its column; rename one of them")
        named += others
        labels, membership = _close_taxonomy(named, [rule.labels for rule in rules if rule.relation == "->"])
        if len(membership) < 2:
            raise Error(
                f"the column {name!r} needs two or more classes, got {list(labels[: len(membership)])}; "
                "list them with classes= or --classes"
            )
        return cls(name, labels, membership)

    @property
    def classes(self) -> tuple[Hashable, ...]:
        return self.labels[: len(self.membership)]

    @cached_property
    def rules(self) -> tuple[Rule, ...]:
        """Rules that the labels satisfy if, and only if, they are those of one class."""
        rules = [Rule("one_of", self.classes)]
        for ancestor, is_under in list(zip(self.labels, self.membership.T, strict=True))[len(self.classes) :]:
            rules += [Rule("->", (self.labels[index], ancestor)) for index in np.flatnonzero(is_under)]
            rules.append(Rule("one_of", (ancestor, *(self.labels[index] for index in np.flatnonzero(~is_under)))))
        return tuple(rules)

    @cached_property
    def implied_values(self) -> Array:
        """Row k holds what label k implies for each label: 1, 0, or NaN for nothing."""
        shared_counts = self.membership.T.astype(float) @ self.membership
        return np.select([shared_counts == shared_counts.diagonal()[:, None], shared_counts == 0], [1.0, 0.0], np.nan)

    @cached_property
    def _index(self) -> LevelIndex:
        return _create_index(self.labels)

    def find_label_index(self, value: object) -> int | None:
        """Return the index of the class or ancestor that `value` names, in any case."""
        return None if (index := self._index.find_index(str(format_value(value)).strip())) < 0 else index

    def get_label_index(self, value: object) -> int:
        if (index := self.find_label_index(value)) is None:
            hint = did_you_mean(str(value), map(str, self.labels)) or f"; the classes are {self.format_classes()}"
            raise Error(f"{value!r} is not a class of {self.name!r}{hint}")
        return index

    def format_classes(self) -> str:
        return ", ".join(map(str, self.classes[:_MAX_LISTED_CLASSES])) + ", …" * (
            len(self.classes) > _MAX_LISTED_CLASSES
        )

    def encode(self, values: np.ndarray, describe_row: Callable[[int], str] = "row {}".format) -> Array:
        """Return the labels that each of `values` implies: 1, 0, or NaN for unknown."""
        column = TextColumn.from_array(values)
        rows = np.full((len(column.values) + 1, len(self.labels)), np.nan)
        for code, value in enumerate(column.values):
            try:
                rows[code] = self.implied_values[self.get_label_index(value)]
            except Error as error:
                raise Error(f"{describe_row(column.find_first_row(value))}: {error}") from None
        return np.asarray(rows[column.codes])

    def decode(self, Y: Array) -> np.ndarray:
        """Return each row's class, or None if the labels `Y` do not determine it."""
        is_class = Y[:, : len(self.classes)] == 1
        return np.array([*self.classes, None], dtype=object)[
            np.where(is_class.any(axis=1), is_class.argmax(axis=1), -1)
        ]


def _create_index(labels: Iterable[Hashable]) -> LevelIndex:
    return LevelIndex([str(format_value(label)) for label in labels])


def _close_taxonomy(
    labels: Sequence[Hashable], edges: Sequence[tuple[Hashable, ...]]
) -> tuple[tuple[Hashable, ...], Mask]:
    """Return the fields `labels` and `membership` from edges (child, parent). A root above every class is left out."""
    parents = {parent for _, parent in edges}
    labels = sorted(labels, key=lambda label: (label in parents, isinstance(label, str), label))
    indices = {label: index for index, label in enumerate(labels)}
    adjacency = sp.dok_array((len(labels), len(labels)))
    for child, parent in edges:
        adjacency[indices[child], indices[parent]] = 1
    class_count = len(labels) - len(parents)
    if not class_count:
        return (), np.zeros((0, 0), dtype=bool)
    membership = np.isfinite(sp.csgraph.dijkstra(adjacency.tocsr(), indices=np.arange(class_count)))
    if not (has_class := membership.any(axis=0)).all():
        raise Error(f"the taxonomy has a cycle, so no class lies under {labels[np.argmin(has_class)]!r}")
    kept = np.flatnonzero(~membership.all(axis=0) | (np.arange(len(labels)) < class_count))
    return tuple(labels[index] for index in kept), membership[:, kept]
