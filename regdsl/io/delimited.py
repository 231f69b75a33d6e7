"""Converts delimited text to a table: decides which records are rows, and which columns are numbers."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np
import polars as pl

from regdsl.common.errors import warn
from regdsl.data.frames.dataframes import factorize_polars_series
from regdsl.data.frames.numerals import BOOLEAN_NUMERALS, DecimalRule, is_word, parse_numbers
from regdsl.data.frames.table import Cells, FileFormat, Table, check_distinct
from regdsl.data.frames.text_column import TextColumn
from regdsl.io.content import Content
from regdsl.io.csv_records import compute_line_numbers, read_records
from regdsl.io.dialect import Dialect, detect_dialect
from regdsl.io.options import ReadOptions, find_header_columns, is_total_label
from regdsl.io.spreadsheet import unescape_formula
from regdsl_solvers.common.arrays import Array, Index

# Unlike "Total", these may also be ordinary levels, so their rows stay.
_AGGREGATE_LABEL = re.compile(r"(sum|average|mean):?", re.IGNORECASE)
_STANDARD_FLOAT = re.compile(r" *([-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?)?")


def read_delimited(content: Content, source: str, options: ReadOptions, separator: str | None = None) -> Table:
    """Return delimited text as a table, which may have no rows. By default `separator` is detected."""
    dialect = detect_dialect(content, source, options, separator)
    header = dialect.header
    names = check_distinct([name for name in header if name], source)
    rule = _create_decimal_rule(dialect, options)
    label_names = find_header_columns(header, options.label_columns)
    parsed_indices = _find_numeric_candidates(dialect, options, rule)
    float_indices = _find_float_columns(dialect, [k for k in parsed_indices if header[k] not in label_names], rule)
    records = read_records(content, dialect, source, float_indices)
    frame, get_line_numbers = _select_rows(records, dialect, source, options)
    series = dict(enumerate(frame.get_columns()))
    del records, frame  # so that each column is freed once it is copied
    for index, name in enumerate(header):
        if not name and (series[index].str.strip_chars() != "").any():
            warn(f"{source}, column {index + 1} has no name, like a row index, so it is left out")

    def describe_cell(row: int, index: int) -> str:
        return f"{source}, line {get_line_numbers()[row]}, column {header[index]!r}"

    text_series = {index: series[index] for index in parsed_indices if series[index].dtype == pl.String}
    parsed, decimal_mark = _parse_columns(text_series, rule, describe_cell)
    cells: dict[str, Cells] = {
        name: cache(partial(_decode_text, series[index]))
        for index, name in enumerate(header)
        if name and series[index].dtype == pl.String
        if index not in parsed or name in label_names or _starts_with_boolean(dialect, index)
    }
    numeric_indices = [index for index in parsed_indices if index in parsed or index not in text_series]
    numbers = np.empty((len(series[0]), len(numeric_indices)), order="F")
    for position, index in enumerate(numeric_indices):
        numbers[:, position] = parsed[index] if index in parsed else series.pop(index).to_numpy()
    is_informative = decimal_mark == "," or rule.doubts_points or rule.mark is not None
    return Table(
        source,
        names,
        numbers,
        {header[index]: position for position, index in enumerate(numeric_indices)},
        cells,
        get_line_numbers=get_line_numbers,
        file_format=FileFormat(decimal_mark if is_informative else None, dialect.has_header),
        has_names=dialect.has_header,
    )


def _create_decimal_rule(dialect: Dialect, options: ReadOptions) -> DecimalRule:
    stored_mark = options.stored_format.decimal_mark
    # Spreadsheets separate by semicolons where the comma is the decimal mark.
    doubts_points = dialect.separator == ";" or (stored_mark == "," and dialect.separator != ",")
    fallback = None if dialect.separator == "," and stored_mark == "," else stored_mark
    return DecimalRule(options.decimal_mark, fallback, doubts_points)


def _get_sample_cells(dialect: Dialect, index: int) -> list[str]:
    return [row[index] for row in dialect.sample if index < len(row)]


def _starts_with_boolean(dialect: Dialect, index: int) -> bool:
    """TRUE and FALSE are numbers as features, but keep their spelling as classes and in answer sheets."""
    return next(filter(None, _get_sample_cells(dialect, index)), "").strip().lower() in BOOLEAN_NUMERALS


def _find_numeric_candidates(dialect: Dialect, options: ReadOptions, rule: DecimalRule) -> list[int]:
    """Return the indices of the columns that may hold numbers, judging by the first row."""
    header = dialect.header
    candidates = set(filter(None, header)) - find_header_columns(header, options.text_columns)
    if rule.fallback is not None:  # a column that the model does not use must not overrule the model's decimal mark
        candidates &= find_header_columns(header, [*options.expected_columns, *options.label_columns])
    first_row = dialect.sample[0] if dialect.sample else []
    word_indices = {index for index, cell in enumerate(first_row) if is_word(cell)}
    return [index for index, name in enumerate(header) if name in candidates and index not in word_indices]


def _find_float_columns(dialect: Dialect, indices: Sequence[int], rule: DecimalRule) -> set[int]:
    """Return those of `indices` that polars may parse itself, because their sample holds standard floats only."""
    if rule.mark == "," or (rule.mark is None and rule.doubts_points):
        return set()
    if any("," in cell and not is_word(cell) for row in dialect.sample for cell in row):
        return set()  # every column is evidence of the decimal mark
    return {index for index in indices if all(map(_STANDARD_FLOAT.fullmatch, _get_sample_cells(dialect, index)))}


def _select_rows(
    records: pl.DataFrame, dialect: Dialect, source: str, options: ReadOptions
) -> tuple[pl.DataFrame, Callable[[], Index]]:
    """Return the records that are rows of data, and a function that computes their line numbers."""
    text = records.select(pl.col(pl.String)) if pl.String in records.dtypes else pl.DataFrame(height=records.height)
    rows = _find_filled_rows(records, keeps_gaps=records.width == 1 and not options.may_lack_header)
    frame = records if len(rows) == records.height else records[rows]

    def get_line_numbers(rows: Index) -> Index:
        return compute_line_numbers(text, dialect).to_numpy()[rows]

    label = _find_last_row_label(frame)
    if label is not None and not options.keeps_total_row:
        location = f"{source}, line {get_line_numbers(rows)[-1]} is labeled {label!r}"
        if is_total_label(label):
            warn(f"{location}, so it is left out as a row of sums")
            return frame.head(-1), cache(partial(get_line_numbers, rows[:-1]))
        warn(f"{location}; if it summarizes the other rows, delete it")
    return frame, cache(partial(get_line_numbers, rows))


def _find_filled_rows(records: pl.DataFrame, *, keeps_gaps: bool) -> Index:
    """Return the indices of the records that are not blank.

    With `keeps_gaps`, for a single column, a blank line between values and a quoted empty cell are missing values.
    """
    if any(column.dtype == pl.Float64 and not column.has_nulls() for column in records.iter_columns()):
        return np.arange(records.height)
    if keeps_gaps:
        filled_rows = records.to_series().is_not_null().arg_true()
        return np.arange(filled_rows[-1] + 1 if len(filled_rows) else 0)
    is_filled = pl.any_horizontal(pl.col(pl.Float64).is_not_null(), pl.col(pl.String).str.contains(r"\S"))
    return records.select(is_filled).to_series().arg_true().to_numpy()


def _find_last_row_label(frame: pl.DataFrame) -> str | None:
    """Return a word such as "Total" that is the first text of the last row, and occurs in no other row."""
    if frame.width == 1 or frame.height == 1 or frame.is_empty():
        return None
    for column in frame.iter_columns():
        if column.dtype == pl.String and is_word(label := (column[-1] or "").strip()):
            is_aggregate = is_total_label(label) or _AGGREGATE_LABEL.fullmatch(label)
            return label if is_aggregate and (column == column[-1]).sum() == 1 else None
    return None


def _parse_columns(
    columns: dict[int, pl.Series], rule: DecimalRule, describe_cell: Callable[[int, int], str]
) -> tuple[dict[int, Array], str | None]:
    """Return the numbers of each of `columns` that holds no word, and the decimal mark, which they all share."""
    if not columns:
        return {}, rule.mark
    indices = list(columns)
    row_count = len(columns[indices[0]])
    parsed = parse_numbers(
        pl.concat(columns.values(), rechunk=len(columns) > 1),
        rule,
        lambda cell: describe_cell(cell % row_count, indices[cell // row_count]),
    )
    values = parsed.values.reshape(len(indices), row_count)
    has_words = parsed.word_mask.reshape(values.shape).any(axis=1)
    return {index: values[k] for k, index in enumerate(indices) if not has_words[k]}, parsed.decimal_mark


def _decode_text(cells: pl.Series) -> TextColumn:
    values, codes = factorize_polars_series(cells)
    return TextColumn.from_codes(map(_clean_cell, values), codes)


def _clean_cell(cell: str) -> str | None:
    return unescape_formula(unicodedata.normalize("NFC", cell).replace("\r\n", "\n").strip()) or None
