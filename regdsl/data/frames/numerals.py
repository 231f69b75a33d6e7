"""Parses numbers as people and spreadsheets write them, for every source of text."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from regdsl.common.errors import Error
from regdsl_solvers.common.arrays import Array, Mask

if TYPE_CHECKING:
    import polars as pl

# In lower case, what a cell may hold in place of a number.
MISSING_MARKS = ("", "?", "na", "n/a", "#n/a", "<na>", "nan", "null")
BOOLEAN_NUMERALS = {"true": "1", "false": "0"}
# A number whose mark is either a thousands separator or a decimal mark.
_AMBIGUOUS_PATTERN = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
# By decimal mark, a number in lower case.
_NUMBER_PATTERNS = {
    mark: rf"^[+-]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{separator}'’\s]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[+-]?\d+)?$"
    for mark, separator in {".": ",", ",": "."}.items()
}
_NUMERAL = re.compile("|".join([*_NUMBER_PATTERNS.values(), "[+-]?inf(?:inity)?"]))


@dataclass(frozen=True)
class DecimalRule:
    """How the decimal mark of a text is determined."""

    # The mark, if it is known. Otherwise the numbers must prove it.
    mark: str | None = None
    # The mark to use where the numbers prove none. Without it, ambiguous numbers are an error.
    fallback: str | None = None
    # Whether 1.234 is ambiguous even though no number has a comma.
    doubts_points: bool = False


@dataclass(frozen=True)
class ParsedNumbers:
    # NaN where a cell is missing or is not a number.
    values: Array
    # The cells that are neither a number nor a missing mark.
    word_mask: Mask
    # None if no cell depends on it.
    decimal_mark: str | None


def is_numeral(text: str) -> bool:
    """Return whether `text` is a number under some choice of decimal mark and thousands separator."""
    return _NUMERAL.fullmatch(text.strip().lower().replace("−", "-")) is not None


def is_missing_mark(text: str) -> bool:
    return text.strip().lower() in MISSING_MARKS


def is_word(text: str) -> bool:
    """Return whether `text` is neither a number, a Boolean nor a missing mark."""
    return not (is_numeral(text) or is_missing_mark(text) or text.strip().lower() in BOOLEAN_NUMERALS)


def parse_numbers(cells: pl.Series, rule: DecimalRule, describe_cell: Callable[[int], str]) -> ParsedNumbers:
    """Parse a series of strings. `describe_cell` gives the location of a cell for an error message."""
    import polars as pl

    standard = cells.cast(pl.Float64, strict=False)
    indices = (standard.is_null() & cells.is_not_null()).arg_true()
    mark = rule.mark or _infer_decimal_mark(cells, cells.gather(indices), rule, describe_cell)
    if mark == ",":
        indices = cells.is_not_null().arg_true()
    normalized = _normalize(cells.gather(indices))
    reparsed = _remove_grouping(normalized, mark or ".").replace(BOOLEAN_NUMERALS).cast(pl.Float64, strict=False)
    values = standard.to_numpy(writable=True)
    values[indices.to_numpy()] = reparsed.to_numpy()
    word_mask = np.zeros(len(cells), dtype=bool)
    word_mask[indices.to_numpy()] = (reparsed.is_null() & ~normalized.is_in(MISSING_MARKS)).to_numpy()
    return ParsedNumbers(values, word_mask, mark)


def _normalize(cells: pl.Series) -> pl.Series:
    return cells.str.strip_chars().str.to_lowercase().str.replace("−", "-", literal=True)


def _remove_grouping(cells: pl.Series, mark: str) -> pl.Series:
    """Rewrite the numbers among `cells` with a decimal point and no thousands separator."""
    rewritten = cells.str.replace_all(rf"[^\d{mark}e+-]", "").str.replace(",", ".", literal=True)
    return rewritten.zip_with(cells.str.contains(_NUMBER_PATTERNS[mark]), cells)


def _count_proofs(cells: pl.Series, mark: str) -> int:
    """Count the cells in which `mark` can only be a decimal mark."""
    marked = _normalize(cells.filter(cells.str.contains(mark, literal=True)))
    return int((marked.str.contains(_NUMBER_PATTERNS[mark]) & ~marked.str.contains(_AMBIGUOUS_PATTERN)).sum())


def _infer_decimal_mark(
    cells: pl.Series, nonstandard: pl.Series, rule: DecimalRule, describe_cell: Callable[[int], str]
) -> str | None:
    """Return the mark that the numbers prove. `nonstandard` holds the cells that are not standard floats."""
    comma_count = _count_proofs(nonstandard, ",")
    if not (comma_count or rule.doubts_points or _normalize(nonstandard).str.contains(_AMBIGUOUS_PATTERN).any()):
        return None
    point_count = _count_proofs(cells, ".")
    is_unproven = comma_count == point_count == 0
    if is_unproven and rule.fallback:
        return rule.fallback
    # Under decimal commas 1.5 still parses, so in a text that has both marks 1.250 is ambiguous.
    if is_unproven or comma_count > point_count > 0:
        ambiguous_indices = _normalize(cells).str.contains(_AMBIGUOUS_PATTERN).arg_true()
        if len(ambiguous_indices):
            index = ambiguous_indices[0]
            raise Error(
                f"{describe_cell(index)}: the mark in {cells[index]!r} may be a decimal mark or a thousands separator; "
                "name the decimal mark with --decimal , or --decimal ."
            )
    if is_unproven:
        return None
    return "," if comma_count > point_count else "."
