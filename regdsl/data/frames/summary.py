"""The statistics that a schema is learned from. Those of several row blocks merge into those of the whole table."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from regdsl.common.errors import Error, warn
from regdsl.data.frames.levels import merge_variants, respell_numerals, sort_levels
from regdsl.data.frames.numerals import is_numeral, is_word
from regdsl.data.frames.table import Table

# Text is an identifier if this fraction of its values is distinct, and it has at least the minimum number of them.
_IDENTIFIER_DISTINCT_FRACTION = 0.9
_MIN_TEXT_IDENTIFIER_COUNT = 12
_MIN_NAMED_IDENTIFIER_COUNT = 5
# A block keeps only this many values of an identifier, so that its summary stays small.
_MAX_IDENTIFIER_SAMPLE_SIZE = 20_000
_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uid|uuid|guid)$|^id[\W_]|^(pid|index|idx|row[\W_]?(id|names?|number|no)?|unnamed: \d+)$)"
    r"|[a-z]I[dD]$"
)
_PANDAS_INDEX_NAME = re.compile(r"__index_level_\d+__|__null_dask_index__")
# More distinct values than this suggest a measurement or an identifier.
_MAX_TYPICAL_LEVEL_COUNT = 20
# Among numbers, words up to this count or this fraction are typing errors.
_MAX_STRAY_WORD_COUNT = 2
_MAX_STRAY_WORD_FRACTION = 0.1
# Such as $1,200, 12.5% or 3 kg.
_NUMBER_WITH_UNIT = re.compile(r"\W{0,3}\d[\d.,'’\s]*(\W{0,3}| [^\W\d]{1,3})")


@dataclass(frozen=True)
class ColumnSummary:
    # The number of rows of each value. A numeric column has them only if it may be an identifier.
    counts: Counter[str] = field(default_factory=Counter)
    # The location of the first value that is not a number, and that value. None for a numeric column.
    first_word: str | None = None
    # As in `Table.declared_levels`; None unless the column is declared categorical.
    declared_levels: tuple[str, ...] | None = None
    array_width: int | None = None
    is_index: bool = False

    def merge(self, other: ColumnSummary) -> ColumnSummary:
        declared_levels = self.declared_levels
        if other.declared_levels is not None:
            declared_levels = _merge_declared_levels(declared_levels or (), other.declared_levels)
        return ColumnSummary(
            self.counts + other.counts,
            self.first_word or other.first_word,
            declared_levels,
            self.array_width or other.array_width,
            self.is_index or other.is_index,
        )

    @property
    def is_categorical(self) -> bool:
        return self.declared_levels is not None or self.first_word is not None

    def find_exclusion_reason(self, name: str) -> str | None:
        """Return why the column identifies rows instead of describing them, or None if it does not."""
        if self.is_index:
            return "is a stored pandas index"
        if self.declared_levels is not None:
            return None
        distinct_count = len(self.counts)
        row_count = self.counts.total()
        if distinct_count == row_count >= _MIN_NAMED_IDENTIFIER_COUNT and _IDENTIFIER_NAME.search(name):
            return "is named like an identifier and differs in every row"
        is_mostly_distinct = distinct_count >= max(
            _MIN_TEXT_IDENTIFIER_COUNT, _IDENTIFIER_DISTINCT_FRACTION * row_count
        )
        if self.first_word and is_mostly_distinct and not self._has_damaged_numbers():
            return "holds text that differs in nearly every row (for documents, use --text)"
        return None

    def check_damaged_numbers(self, advice: str) -> None:
        """Reject numbers with a few stray words or with units, which must not become categories."""
        if self.first_word and self._has_damaged_numbers():
            raise Error(f"{self.first_word} is not a number, in a column of numbers; {advice}")

    def _has_damaged_numbers(self) -> bool:
        numerals = set(filter(is_numeral, self.counts))
        numeral_count = sum(self.counts[value] for value in numerals)
        word_count = sum(count for value, count in self.counts.items() if is_word(value))
        max_word_count = max(_MAX_STRAY_WORD_COUNT, _MAX_STRAY_WORD_FRACTION * self.counts.total())
        if 0 < word_count < numeral_count and word_count <= max_word_count:
            return True
        measurement_count = sum(value in numerals or bool(_NUMBER_WITH_UNIT.fullmatch(value)) for value in self.counts)
        return word_count > 0 and measurement_count > max(_MAX_TYPICAL_LEVEL_COUNT, len(self.counts) / 2)

    def learn_levels(self, description: str) -> tuple[str, ...]:
        """Return the levels of a categorical column in order. `description` names the column in messages."""
        if self.declared_levels:
            return self.declared_levels
        counts = {value: count for value, count in self.counts.items() if value.strip()}
        if self.declared_levels is not None:
            return respell_numerals(sort_levels(counts))
        self.check_damaged_numbers("correct it, or declare the column categorical (--category, or its dtype)")
        levels = respell_numerals(sort_levels(set(merge_variants(counts, description).values())))
        row_count = self.counts.total()
        if any(map(is_numeral, levels)):
            warn(f"{description} holds both numbers and text; each value is a category")
        elif len(levels) > max(_MAX_TYPICAL_LEVEL_COUNT, row_count / 2):
            warn(
                f"{description} has {len(levels):,} categories in {row_count:,} rows; "
                "if it holds identifiers, dates or documents, it should not be a category"
            )
        return levels


def _merge_declared_levels(left: tuple[str, ...], right: tuple[str, ...]) -> tuple[str, ...]:
    """Return the union. Blocks that each list their own values in sort order give the sort order of the union."""
    union = tuple(dict.fromkeys([*left, *right]))
    if left != right and all(levels == sort_levels(levels) for levels in (left, right)):
        return sort_levels(union)
    if left != right and all(list(levels) == sorted(levels) for levels in (left, right)):
        return tuple(sorted(union))
    return right if len(right) == len(union) > len(left) else union


@dataclass(frozen=True)
class TableSummary:
    """What `Columns.from_summary` needs to know of some rows.

    For distributed rows, summarize each block with `from_table(convert_frame(block, "X"))` and reduce with `merge`.
    """

    source: str
    names: tuple[str, ...]
    # Plain numeric columns have no entry.
    columns: dict[str, ColumnSummary]

    @classmethod
    def from_table(
        cls, table: Table, names: Iterable[str] | None = None, skipped: Collection[str] = ()
    ) -> TableSummary:
        """Summarize the columns `names`, by default all. Those in `skipped` are not examined."""
        names = table.names if names is None else tuple(names)
        summaries = {name: summarize_column(table, name) for name in names if name not in skipped}
        return cls(table.source, names, {name: summary for name, summary in summaries.items() if summary})

    def merge(self, other: TableSummary) -> TableSummary:
        """Return the summary of this block's rows followed by those of `other`."""
        columns = dict(self.columns)
        for name, summary in other.columns.items():
            columns[name] = _truncate_identifier(name, columns[name].merge(summary)) if name in columns else summary
        return replace(self, columns=columns)


def _truncate_identifier(name: str, summary: ColumnSummary) -> ColumnSummary:
    if len(summary.counts) <= _MAX_IDENTIFIER_SAMPLE_SIZE or not summary.find_exclusion_reason(name):
        return summary
    return replace(summary, counts=Counter(dict(islice(summary.counts.items(), _MAX_IDENTIFIER_SAMPLE_SIZE))))


def _may_be_identifier(name: str) -> bool:
    """Return whether a numeric column of this name needs a summary. No other numeric column does."""
    return bool(_IDENTIFIER_NAME.search(name) or _PANDAS_INDEX_NAME.fullmatch(name))


def summarize_column(table: Table, name: str) -> ColumnSummary | None:
    """Return a column's summary, or None if it holds plain numbers."""
    is_index = name in table.index_names or bool(_PANDAS_INDEX_NAME.fullmatch(name))
    if name in table.declared_levels:
        return ColumnSummary(table.to_text(name).count_values(), None, table.declared_levels[name], is_index=is_index)
    if name in table.column_indices:
        if _may_be_identifier(name) and not np.any(table.to_numbers(name) % 1 > 0):
            return ColumnSummary(table.to_text(name).count_values(), is_index=is_index)
        return ColumnSummary(is_index=True) if is_index else None
    if (width := table.get_array_width(name)) is not None:
        return ColumnSummary(array_width=width)
    if not is_index:
        table.check_scalar_type(name)
    column = table.to_text(name)
    word = next(filter(is_word, column.values), None)
    first_word = word and f"{table.describe_cell(column.find_first_row(word), name)}: {word!r}"
    return ColumnSummary(column.count_values(), first_word, is_index=is_index)
