"""Reads the rows of a delimited file into a polars frame, whose columns are named by their index."""

import csv
import io
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice

import polars as pl

from regdsl.common.errors import Error
from regdsl.io.content import Content, open_bytes, open_text
from regdsl.io.dialect import Dialect, create_csv_reader

# A file with no line feed in this many bytes may end its lines with carriage returns.
_LINE_ENDING_SAMPLE_SIZE = 1 << 16


def read_records(content: Content, dialect: Dialect, source: str, float_indices: Collection[int]) -> pl.DataFrame:
    """Return one row per record, blank ones included.

    The columns `float_indices` are Float64 if all their cells are standard floats. Otherwise every column is String.
    """
    if dialect.separator != " " and _has_line_feeds(content):
        for indices in (float_indices, ()) if float_indices else ((),):
            with suppress(pl.exceptions.PolarsError):
                frame = _read_csv(content, dialect, dialect.skipped_line_count, indices)
                if not _has_space_before_quote(frame):
                    return _check_merged_rows(frame, dialect, source)
    frame = _read_csv(_rewrite_as_rfc_4180(content, dialect, source), dialect, 0, ())
    return _check_merged_rows(frame, dialect, source)


def _read_csv(content: Content, dialect: Dialect, skipped_line_count: int, floats: Collection[int]) -> pl.DataFrame:
    schema = {str(index): pl.Float64 if index in floats else pl.String for index in range(len(dialect.header))}
    return pl.read_csv(
        content if isinstance(content, bytes) else content.absolute(),
        has_header=False,
        separator=dialect.separator,
        skip_lines=skipped_line_count,
        schema=schema,
        missing_columns="insert",
        glob=False,
    )


def _has_line_feeds(content: Content) -> bool:
    with open_bytes(content) as file:
        return b"\r" not in file.read(_LINE_ENDING_SAMPLE_SIZE).replace(b"\r\n", b"").removesuffix(b"\r")


def _has_space_before_quote(frame: pl.DataFrame) -> bool:
    """Return whether a cell such as ` "red"` kept its quotation marks, as RFC 4180 requires."""
    if pl.String not in frame.dtypes:
        return False
    return bool(frame.select(pl.any_horizontal(pl.col(pl.String).str.starts_with(' "').any())).item())


def _rewrite_as_rfc_4180(content: Content, dialect: Dialect, source: str) -> bytes:
    """Return the rows in the strict form that polars requires, each as wide as the header.

    People also write 5" nail, spaces before a quoted cell, and separators at the end of a line.
    """
    try:
        return _write_records(_iter_records(content, dialect, source, csv.QUOTE_MINIMAL), dialect)
    except _QuoteError:
        if dialect.separator != "\t":
            raise
    # Tab-separated text is often written with no quoting at all.
    return _write_records(_iter_records(content, dialect, source, csv.QUOTE_NONE), dialect)


class _QuoteError(Error):
    """A quoted cell does not end where a cell must."""


def _iter_records(content: Content, dialect: Dialect, source: str, quoting: int) -> Iterator[list[str]]:
    width = len(dialect.header)
    line = dialect.skipped_line_count + 1
    with open_text(content) as file:
        lines = islice(file, dialect.skipped_line_count, None)
        reader = create_csv_reader(lines, dialect.separator, strict=True, quoting=quoting)
        try:
            for cells in reader:
                if any(map(str.strip, cells[width:])):
                    raise Error(
                        f"{source}, line {line} has more cells than the {width:,} of the header; "
                        "a cell that holds the separator must be quoted"
                    )
                if quoting == csv.QUOTE_NONE and any(cells) and len(cells) < width:
                    raise csv.Error
                yield [*cells[:width], *[""] * (width - len(cells))] if cells else []
                line = dialect.skipped_line_count + reader.line_num + 1
        except csv.Error:
            raise _QuoteError(
                f"{source}, line {line}: a quotation mark opens a cell, but none ends it; "
                "put the whole cell in quotes, and double each mark inside it"
            ) from None


def _write_records(records: Iterator[list[str]], dialect: Dialect) -> bytes:
    text = io.StringIO()
    csv.writer(text, delimiter=dialect.separator, lineterminator="\n").writerows(records)
    return text.getvalue().encode()


def _check_merged_rows(frame: pl.DataFrame, dialect: Dialect, source: str) -> pl.DataFrame:
    """Reject a tab-separated cell that has one row's tabs for each of its line breaks: two stray quotes enclose it."""
    if dialect.separator != "\t" or frame.width == 1 or pl.String not in frame.dtypes:
        return frame
    cells = pl.col(pl.String)
    break_counts = cells.str.count_matches("\n", literal=True)
    is_merged = (break_counts > 0) & (cells.str.count_matches("\t", literal=True) == break_counts * (frame.width - 1))
    merged_rows = frame.select(pl.any_horizontal(is_merged)).to_series().arg_true()
    if len(merged_rows):
        raise Error(
            f"{source}, line {compute_line_numbers(frame, dialect)[merged_rows[0]]}: a quotation mark opens a cell "
            "that would swallow the following rows; put the whole cell in quotes, and double each mark inside it"
        )
    return frame


def compute_line_numbers(frame: pl.DataFrame, dialect: Dialect) -> pl.Series:
    """Return the line on which each record starts. `frame` needs only the String columns of `read_records`."""
    first_lines = pl.int_range(frame.height, eager=True) + dialect.skipped_line_count + 1
    if pl.String not in frame.dtypes:
        return first_lines
    break_counts = frame.select(pl.sum_horizontal(pl.col(pl.String).str.count_matches("\n", literal=True))).to_series()
    return first_lines + break_counts.cum_sum() - break_counts
