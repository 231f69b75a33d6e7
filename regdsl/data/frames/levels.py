"""What a level is, for categories, classes and tasks alike: its spelling, its order, and which values match it."""

import unicodedata
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from decimal import Decimal, InvalidOperation
from functools import cached_property

import numpy as np

from regdsl.common.errors import warn
from regdsl.data.frames.numerals import BOOLEAN_NUMERALS
from regdsl.data.frames.spelling import fold_spelling, group_spellings
from regdsl.data.frames.text_column import TextColumn
from regdsl_solvers.common.arrays import Index


class LevelIndex:
    """Finds a value among levels: the exact match, else the only match in any case, else the only equal value."""

    def __init__(self, levels: Sequence[str], *, is_exact: bool = False) -> None:
        self._indices = {level: index for index, level in enumerate(levels)}
        self._is_exact = is_exact

    @cached_property
    def _levels_by_spelling(self) -> Mapping[str, list[str]]:
        return group_spellings(self._indices, fold_spelling)

    @cached_property
    def _levels_by_value(self) -> Mapping[Hashable, list[str]]:
        return group_spellings(self._indices, _parse_value)

    def find_index(self, text: str) -> int:
        """Return the index of the level that `text` matches, or -1."""
        if text in self._indices or self._is_exact:
            return self._indices.get(text, -1)
        matches = self._levels_by_spelling.get(fold_spelling(text)) or self._levels_by_value.get(_parse_value(text), [])
        return self._indices[matches[0]] if len(matches) == 1 else -1

    def encode(self, column: TextColumn) -> Index:
        """Return the index of each row's level, or -1 where the value is missing or matches none."""
        return np.array([*map(self.find_index, column.values), -1], dtype=np.int32)[column.codes]


def _parse_number(text: str) -> Decimal | None:
    with suppress(InvalidOperation):
        number = Decimal(text)
        if number.is_finite() and "_" not in text:
            return number
    return None


def _parse_value(text: str) -> Hashable:
    """Return the number or time that `text` spells, or else its folded spelling."""
    folded = fold_spelling(text)
    if (number := _parse_number(BOOLEAN_NUMERALS.get(folded, folded).replace(",", "."))) is not None:
        return number
    with suppress(ValueError):
        return datetime.fromisoformat(text.strip())
    return folded


def sort_levels(levels: Iterable[str]) -> tuple[str, ...]:
    """Return the numbers by value, followed by other text in code point order."""

    def get_sort_key(level: str) -> tuple[bool, Decimal, str]:
        number = _parse_number(level.replace(",", "."))
        return number is None, number or Decimal(0), level

    return tuple(sorted(levels, key=get_sort_key))


def respell_numerals(levels: Sequence[str]) -> tuple[str, ...]:
    """Spell 1.0 as 1 and 2.50 as 2.5, as a numeric column does, unless two levels would become one."""
    respelled = tuple(level.rstrip("0").removesuffix(".") if _is_decimal_fraction(level) else level for level in levels)
    return respelled if len(set(respelled)) == len(levels) else tuple(levels)


def _is_decimal_fraction(text: str) -> bool:
    integer_part, _, fraction = text.removeprefix("-").partition(".")
    return integer_part.isdecimal() and fraction.isdecimal()


def merge_variants(counts: Mapping[str, int], description: str) -> dict[str, str]:
    """Map each value to the most common spelling that differs from it only by case or whitespace, with a warning.

    Nothing is merged if that would leave a single level, as with the genotypes AA, Aa and aa.
    """
    groups = group_spellings(sorted(counts), fold_spelling)
    _warn_of_similar_values([variants[0] for variants in groups.values()], description)
    if len(groups) in (1, len(counts)):
        return {value: value for value in counts}
    spellings: dict[str, str] = {}
    for variants in groups.values():
        spellings |= dict.fromkeys(variants, max(variants, key=counts.__getitem__))
    variant = next(value for value, spelling in spellings.items() if value != spelling)
    warn(
        f"{description} has values that differ only by case or space, such as {variant!r} and {spellings[variant]!r}; "
        "they are merged under the most common spelling. To keep them apart, use --category or a categorical dtype"
    )
    return spellings


def _warn_of_similar_values(values: Iterable[str], description: str) -> None:
    """Warn of values that stay apart although they differ only by a final period or by character width."""
    groups = group_spellings(values, lambda value: fold_spelling(unicodedata.normalize("NFKC", value)).rstrip("."))
    if similar := next((group for group in groups.values() if len(group) > 1), None):
        warn(f"{description} has both {similar[0]!r} and {similar[1]!r}; they count as different values")
