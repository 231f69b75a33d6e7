"""The schema: what a model learns about its columns at fit time, stores, and replays on new rows."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from regdsl.common.errors import Error, warn
from regdsl.common.records import stored
from regdsl.data.frames.dataframes import convert_frame, is_frame
from regdsl.data.frames.documents import Tokenizer, Vocabulary
from regdsl.data.frames.levels import LevelIndex
from regdsl.data.frames.records import Record, convert_records, is_records, list_records
from regdsl.data.frames.summary import TableSummary
from regdsl.data.frames.table import FileFormat, Table
from regdsl.data.frames.text_column import format_value
from regdsl_solvers.common.arrays import AnyMatrix, Array, Index, Mask

# Features are sparse if a row has more zeros than this, and more zeros than nonzeros.
_MAX_DENSE_ZERO_COUNT = 200
# They are also sparse if that takes less memory, and a dense matrix would have more entries than this.
_MAX_DENSE_ENTRIES = 30_000_000
_SPARSE_BYTES_RATIO = 1.5
# Up to this number of entries, records are encoded one by one.
_MAX_RECORD_ENTRIES = 100_000


def prefers_sparse(row_count: int, feature_count: int, entry_count: float) -> bool:
    """Return whether to store rows that have `entry_count` nonzeros each as a sparse matrix."""
    is_large = row_count * feature_count > _MAX_DENSE_ENTRIES and _SPARSE_BYTES_RATIO * entry_count < feature_count
    return is_large or feature_count - entry_count > max(_MAX_DENSE_ZERO_COUNT, entry_count)


@stored("columns", absent={"has_exact_levels": True})
@dataclass(frozen=True)
class Columns:
    """How a table's variables become features. A variable's features are consecutive, in the order of `names`.

    A variable is categorical if it is in `levels`, a document if it is in `vocabularies`, an array of numbers if it is
    in `array_widths`, and otherwise a number.
    """

    names: tuple[str, ...]
    levels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    vocabularies: dict[str, Vocabulary] = field(default_factory=dict)
    # The columns that the command line was given as "task", "offset" and "id".
    roles: dict[str, str] = field(default_factory=dict)
    array_widths: dict[str, int] = field(default_factory=dict)
    file_format: FileFormat = field(default_factory=FileFormat)
    # False if the training table's names were generated, so that new columns may match by position.
    has_names: bool = True
    # Whether only a level's exact spelling matches it, as in model files of format 1.
    has_exact_levels: bool = False
    # All the candidate columns, which column numbers refer to, if some of them were left out.
    source_names: tuple[str, ...] = ()
    # Whether the training rows were so many that they were encoded as a sparse matrix.
    is_sparse: bool = False

    @classmethod
    def learn(
        cls, table: Table, names: Sequence[str] | None = None, *, required: Collection[str] = (),
        documents: Mapping[str, Tokenizer | None] | None = None, unlabeled: Sequence[Table] = (),
    ) -> Columns:  # fmt: skip
        """Learn the schema of a table.

        Parameters
        ----------
        table : Table
        names : sequence of str, optional
            The candidate variables; by default `table.names`.
        required : collection of str
            Variables that are kept even if they look like row identifiers.
        documents : mapping of str to Tokenizer or None
            Variables to encode as word counts with a tokenizer, or as tf-idf.
        unlabeled : sequence of Table
            Further rows whose documents count toward each vocabulary.
        """
        documents = documents or {}
        summary = TableSummary.from_table(table, names, skipped=documents)
        vocabularies = {name: _learn_vocabulary(name, [table, *unlabeled], each) for name, each in documents.items()}
        columns = cls.from_summary(
            summary, required, vocabularies=vocabularies, file_format=table.file_format, has_names=table.has_names
        )
        return replace(columns, is_sparse=True) if columns.levels and columns._prefers_sparse(len(table)) else columns

    @classmethod
    def from_summary(cls, summary: TableSummary, required: Collection[str] = (), **fields: Any) -> Columns:
        """Learn the schema from the summary of a table, or from the merged summaries of its row blocks."""
        excluded = set()
        levels = {}
        array_widths = {}
        for name, column in summary.columns.items():
            description = f"{summary.source}, column {name!r}"
            if name not in required and (reason := column.find_exclusion_reason(name)):
                warn(f"{description} {reason}, so it is left out; to keep it, name it in --features")
                excluded.add(name)
            elif column.is_categorical:
                levels[name] = column.learn_levels(description)
            elif column.array_width is not None:
                array_widths[name] = column.array_width
        names = tuple(name for name in summary.names if name not in excluded)
        if excluded and not names:
            raise Error(f"{summary.source} has no column left to be a feature")
        return cls(names, levels, array_widths=array_widths, **fields)

    @cached_property
    def feature_slices(self) -> dict[str, slice]:
        """The features of each variable."""
        widths = {name: len(levels) for name, levels in self.levels.items()}
        widths |= {name: len(vocabulary.words) for name, vocabulary in self.vocabularies.items()}
        widths |= self.array_widths
        slices = {}
        start = 0
        for name in self.names:
            slices[name] = slice(start, start + widths.get(name, 1))
            start = slices[name].stop
        return slices

    @property
    def feature_count(self) -> int:
        return self.feature_slices[self.names[-1]].stop if self.names else 0

    @cached_property
    def feature_names(self) -> tuple[str, ...]:
        """`color=red` for a level, `v[0]` for an array entry, and `title:word`, or `word` for the only variable."""
        expanded = {name: [f"{name}={level}" for level in levels] for name, levels in self.levels.items()}
        for name, vocabulary in self.vocabularies.items():
            expanded[name] = [f"{name}:{word}" if self.names[1:] else word for word in vocabulary.words]
        for name, width in self.array_widths.items():
            expanded[name] = [f"{name}[{index}]" for index in range(width)]
        return tuple(feature for name in self.names for feature in expanded.get(name, (name,)))

    @cached_property
    def text_names(self) -> frozenset[str]:
        """The variables that are read as text."""
        return frozenset([*self.levels, *self.vocabularies])

    @property
    def encoded_feature_mask(self) -> Mask:
        """The features that stand for a level or a word."""
        mask = np.zeros(self.feature_count, dtype=bool)
        for name in self.text_names:
            mask[self.feature_slices[name]] = True
        return mask

    @cached_property
    def level_indexes(self) -> dict[str, LevelIndex]:
        return {name: LevelIndex(levels, is_exact=self.has_exact_levels) for name, levels in self.levels.items()}

    def encode(self, X: Any) -> Any:
        """Return the features of a frame, records or a `Table`. An array is returned as it is."""
        if isinstance(X, Encoded):
            return X.matrix
        if is_records(X):
            records = list_records(X)
            if (matrix := self._try_encode_records(records)) is not None:
                return matrix
            X = convert_records(records, "X")
        table = convert_frame(X, "X") if is_frame(X) else X
        if not isinstance(table, Table):
            return X
        table = self.match_table(table)
        if not self.text_names and not self.array_widths:
            return self._get_numbers(table, self.names)
        table.require_columns(self.names)
        if self.vocabularies or self.is_sparse or self._prefers_sparse(1) or sp.issparse(table.numbers):
            return self._encode_sparse(table)
        return self._encode_dense(table)

    def _prefers_sparse(self, row_count: int) -> bool:
        return prefers_sparse(row_count, self.feature_count, len(self._numeric_features) + len(self.levels))

    def _try_encode_records(self, records: Sequence[Record]) -> Array | None:
        """Encode a few records without a table. Return None unless all values are plain numbers and exact levels."""
        if self.vocabularies or self.array_widths or not 0 < len(records) * self.feature_count <= _MAX_RECORD_ENTRIES:
            return None
        with suppress(LookupError, TypeError, ValueError):
            rows = [[record[name] for name in self._numeric_names] for record in records]
            numbers = np.array([[np.nan if value is None else value for value in row] for row in rows])
            indicators = [
                [features[format_value(record[name])] for name, features in self._level_features.items()]
                for record in records
            ]
            if numbers.dtype.kind in "biuf" and numbers.ndim == 2:
                X = np.zeros((len(records), self.feature_count))
                X[:, self._numeric_features] = numbers
                X[np.arange(len(records))[:, None], np.array(indicators, dtype=np.intp)] = 1
                return X
        return None

    @cached_property
    def _level_features(self) -> dict[str, dict[str | None, int]]:
        return {
            name: {level: index for index, level in enumerate(levels, self.feature_slices[name].start)}
            for name, levels in self.levels.items()
        }

    def match_table(self, table: Table) -> Table:
        """Return `table` under this schema's names: matched in any case, or by position if either side has no names."""
        table = table.match_names(self.names)
        if table.has_names and self.has_names:
            return table
        has_all_names = all(name in table for name in self.names)
        if len(table.names) == len(self.names) and not (table.has_names and has_all_names):
            return table.rename(dict(zip(table.names, self.names, strict=True)))
        if not has_all_names:
            raise Error(
                f"the model takes {len(self.names):,} columns, here by position, but {table.source} has "
                f"{len(table.names):,}"
            )
        return table

    def encode_levels(self, table: Table, name: str) -> Index:
        """Return each row's index in `levels[name]`. It is -1, with a warning, for a missing or unseen value."""
        column = table.to_text(name)
        codes = self.level_indexes[name].encode(column)
        if len(codes) and codes.min() < 0:
            row = int(np.argmin(codes))
            value = column.values[column.codes[row]] if column.codes[row] >= 0 else ""
            cause = f"training did not see the category {value!r}" if value.strip() else "the category is missing"
            count = np.count_nonzero(codes < 0)
            warn(f"{table.describe_cell(row, name)}: {cause}; such rows ({count:,}) are in none of its categories")
        return codes

    def _get_numbers(self, table: Table, names: Sequence[str]) -> AnyMatrix:
        for name in (name for name in names if name in table.cells or name in self.array_widths):
            width = table.get_array_width(name)
            expected_width = self.array_widths.get(name)
            if width != expected_width:
                raise Error(
                    f"{table.source}, column {name!r} has {width or 1:,} values per row, "
                    f"but the model expects {expected_width or 1:,}"
                )
        return table.to_matrix(names)

    @cached_property
    def _numeric_names(self) -> list[str]:
        return [name for name in self.names if name not in self.text_names]

    @cached_property
    def _numeric_features(self) -> Index:
        return np.flatnonzero(~self.encoded_feature_mask)

    def _find_indicators(self, table: Table) -> tuple[Index, Index]:
        """Return the row and the feature of each indicator that is 1."""
        codes = np.empty((len(self.levels), len(table)), dtype=np.int32)
        for index, name in enumerate(self.levels):
            codes[index] = self.encode_levels(table, name)
        starts = np.array([self.feature_slices[name].start for name in self.levels], dtype=np.int32)
        known_mask = codes >= 0
        rows = np.broadcast_to(np.arange(len(table), dtype=np.int32), codes.shape)
        return rows[known_mask], (codes + starts[:, None])[known_mask]

    def _encode_dense(self, table: Table) -> Array:
        X = np.zeros((len(table), self.feature_count))
        X[:, self._numeric_features] = self._get_numbers(table, self._numeric_names)
        X[self._find_indicators(table)] = 1
        return X

    def _encode_sparse(self, table: Table) -> sp.csr_array:
        rows, features = self._find_indicators(table)
        entries = [(np.ones(len(rows)), rows, features)]
        numbers = sp.coo_array(self._get_numbers(table, self._numeric_names))
        entries.append((numbers.data, numbers.row, self._numeric_features[numbers.col].astype(np.int32)))
        for name, vocabulary in self.vocabularies.items():
            words = vocabulary.encode(table.to_text(name).to_array()).tocoo()
            entries.append((words.data, words.row, words.col + self.feature_slices[name].start))
        values, rows, features = map(np.concatenate, zip(*entries, strict=True))
        return sp.csr_array((values, (rows, features)), shape=(len(table), self.feature_count))


def _learn_vocabulary(name: str, tables: Sequence[Table], tokenizer: Tokenizer | None) -> Vocabulary:
    vocabulary = Vocabulary.learn(np.concatenate([table.to_text(name).to_array() for table in tables]), tokenizer)
    if not vocabulary.words:
        min_count = vocabulary.tokenizer.min_count
        condition = f" that is in min_count={min_count} documents" if min_count > 1 else ""
        raise Error(f"{tables[0].source}, column {name!r} holds no word of two or more letters{condition}")
    return vocabulary


@dataclass(frozen=True, eq=False)
class Encoded:
    """An array with the schema that describes it. It is accepted wherever a frame is, as X, y or a per-row value."""

    matrix: AnyMatrix
    columns: Columns | None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.matrix.shape)
