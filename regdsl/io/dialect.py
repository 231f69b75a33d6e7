"""Finds the separator and the header of a delimited file from its first records."""

import csv
import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from statistics import mode
from typing import Any

from regdsl.common.errors import Error, warn
from regdsl.data.frames.numerals import is_missing_mark, is_numeral, is_word
from regdsl.data.frames.spelling import match_spellings
from regdsl.data.frames.table import generate_names
from regdsl.io.content import Content, open_text
from regdsl.io.options import ReadOptions
from regdsl.io.spreadsheet import unescape_formula

# Of separators that split equally well, the first is chosen, so the rarest in running text comes first.
_SEPARATORS = "\t;,|"
_SAMPLE_RECORD_COUNT = 25
# A sample of very long lines ends at this size, once it has the minimum number of records.
_SAMPLE_CELL_COUNT = 20_000
_MIN_SAMPLE_RECORD_COUNT = 6
# A cell may be a whole document.
_MAX_CELL_SIZE = 2**31 - 1
# From this width, a monotone first row above rows that are not may be a header of wavelengths or times.
_MIN_AXIS_WIDTH = 8
_SEPARATOR_DECLARATION = re.compile(r'"?sep=.?"?\s*', re.IGNORECASE)


class EmptyFileError(Error):
    """A file has no header, or no rows."""


@dataclass(frozen=True)
class Record:
    cells: list[str]
    first_line: int
    last_line: int


@dataclass(frozen=True)
class Dialect:
    separator: str
    # "" stands for a column without a name.
    header: list[str]
    has_header: bool
    # The number of lines before the first row of data.
    skipped_line_count: int
    # The first rows of data.
    sample: list[list[str]]


def create_csv_reader(lines: Iterable[str], separator: str, **options: Any) -> Any:
    """Return a `csv.reader` that also accepts spaces before a quoted cell, and runs of spaces as one separator."""
    csv.field_size_limit(_MAX_CELL_SIZE)
    if separator == " ":
        lines = (line.strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, **options)


def detect_dialect(content: Content, source: str, options: ReadOptions, separator: str | None = None) -> Dialect:
    """Skip empty lines and titles above the header. The names that `options` mentions settle an ambiguity."""
    expected = options.mentioned_names
    if separator is None:
        separator, records = _detect_separator(content, expected)
    else:
        records = _read_sample(content, separator)
    if not records:
        raise EmptyFileError(f"{source} is empty")
    records = records[_find_header_index(records, expected) :]
    first, *body = records
    header = [_clean_name(cell) for cell in first.cells]
    header[0] = header[0].removeprefix("# ")  # NumPy writes a header as a comment
    if separator == " " and header[0] == "#" and body and len(header) > len(body[0].cells):
        del header[0]
    rows = [record.cells for record in body]
    dialect = Dialect(separator, header, True, first.last_line, rows)
    if _has_row_names(content, dialect):
        return replace(dialect, header=["", *header])
    if _is_header(dialect, source, options):
        return dialect
    width = len(header) if header[-1] or any(row[len(header) - 1 :] != [""] for row in rows) else len(header) - 1
    names = [*generate_names(width), *[""] * (len(header) - width)]
    return Dialect(separator, names, False, first.first_line - 1, [first.cells, *rows])


def _clean_name(cell: str) -> str:
    return unescape_formula(unicodedata.normalize("NFC", cell).strip())


def _read_sample(content: Content, separator: str) -> list[Record]:
    """Return the first records that are not blank."""
    records: list[Record] = []
    cell_count = 0
    previous_line = 0
    with open_text(content) as lines:
        reader = create_csv_reader(lines, separator)
        for cells in reader:
            is_declaration = reader.line_num == 1 and _SEPARATOR_DECLARATION.fullmatch(separator.join(cells))
            if any(map(str.strip, cells)) and not is_declaration:
                records.append(Record(cells, previous_line + 1, reader.line_num))
                cell_count += len(cells)
            previous_line = reader.line_num
            is_large = cell_count >= _SAMPLE_CELL_COUNT and len(records) >= _MIN_SAMPLE_RECORD_COUNT
            if is_large or len(records) == _SAMPLE_RECORD_COUNT:
                break
    return records


def _detect_separator(content: Content, expected: Collection[str]) -> tuple[str, list[Record]]:
    """Return the separator, and the sample that it gives."""
    comma_sample = _read_sample(content, ",")
    text = "".join("".join(record.cells) for record in comma_sample)
    samples = {
        separator: comma_sample if separator == "," else _read_sample(content, separator)
        for separator in _SEPARATORS
        if separator == "," or separator in text
    }
    separator = max(samples, key=lambda candidate: _count_agreeing(samples[candidate]))
    records = samples[separator]
    if _is_single_named_column(comma_sample, records, expected):
        if all(len(record.cells) == 1 for record in comma_sample):
            return ",", comma_sample
        return "\t", _read_sample(content, "\t")  # its commas are unquoted text or decimal marks
    if _count_agreeing(records):
        return separator, records
    if " " in text and _is_space_separated(records := _read_sample(content, " "), expected):
        return " ", records
    return ",", comma_sample


def _is_single_named_column(comma_sample: list[Record], best_sample: list[Record], expected: Collection[str]) -> bool:
    """Return whether the first line is one expected name, and no title above a header."""
    if not comma_sample or len(comma_sample[0].cells) > 1 or not _names_column(comma_sample[0].cells, expected):
        return False
    return _find_naming_index(best_sample[1:], expected) is None


def _is_space_separated(records: list[Record], expected: Collection[str]) -> bool:
    """Distinguish a table from a column of text: it names an expected column, or its rows hold numbers."""
    if not _count_agreeing(records):
        return False
    uncommented = [record.cells for record in records if not record.cells[0].startswith("#")]
    has_numbers = all(any(map(is_numeral, cells)) for cells in uncommented[1:] or uncommented)
    return has_numbers or _find_naming_index(records, expected) is not None


def _count_agreeing(records: list[Record]) -> int:
    """Count the records of the most common width, if the separator splits at least half of all records."""
    widths = [len(record.cells) for record in records if len(record.cells) > 1]
    return widths.count(mode(widths)) if widths and 2 * len(widths) >= len(records) else 0


def _find_header_index(records: list[Record], expected: Collection[str]) -> int:
    """Return the index of the first record below any titles."""
    usual_width = mode(len(record.cells) for record in reversed(records))
    usual_filled_count = mode(_count_filled(record.cells) for record in reversed(records))
    is_title = (_is_title(record.cells, usual_width, usual_filled_count) for record in records)
    index = next((index for index, title in enumerate(is_title) if not title), 0)
    if _names_column(records[index].cells, expected):
        return index
    if (naming_index := _find_naming_index(records, expected)) is not None:
        return naming_index
    # In a file without a header, a first row with gaps is not a title.
    return next((row for row in range(index) if _is_numeric_row(records[row].cells, usual_width)), index)


def _is_numeric_row(cells: list[str], width: int) -> bool:
    return len(cells) == width and not any(map(is_word, cells))


def _count_filled(cells: list[str]) -> int:
    return sum(map(bool, map(str.strip, cells)))


def _is_title(cells: list[str], usual_width: int, usual_filled_count: int) -> bool:
    is_alone = not _count_filled(cells[1:]) and usual_filled_count > 1
    is_short = len(cells) < usual_width and (2 * len(cells) <= usual_width or cells[0].startswith("#"))
    return is_alone or is_short or 2 * _count_filled(cells) < usual_filled_count


def _names_column(cells: list[str], expected: Collection[str]) -> bool:
    return not set(cells).isdisjoint(expected) or bool(match_spellings(cells, expected))


def _find_naming_index(records: list[Record], expected: Collection[str]) -> int | None:
    """Return the index of the only record that names an expected column, unless it holds a number."""
    indices = [index for index, record in enumerate(records) if _names_column(record.cells, expected)]
    return indices[0] if len(indices) == 1 and not any(map(is_numeral, records[indices[0]].cells)) else None


def _has_row_names(content: Content, dialect: Dialect) -> bool:
    """Return whether each row starts with a name that the header has no cell for, as R's `write.table` writes it."""
    rows = dialect.sample
    if not rows or any(len(row) != len(dialect.header) + 1 for row in rows) or not any(row[-1] for row in rows):
        return False
    if len({row[0] for row in rows}) < len(rows):
        return False
    with open_text(content) as lines:
        first_line = next(islice(lines, dialect.skipped_line_count, None))
    # Between commas, an extra cell may come from a decimal comma, but then it is not quoted.
    return dialect.separator != "," or first_line.startswith('"')


def _is_header(dialect: Dialect, source: str, options: ReadOptions) -> bool:
    """Return whether `dialect.header` holds names instead of the first row of data."""
    cells = dialect.header
    if options.has_header is not None:
        return options.has_header
    if not options.stored_format.has_header and not _names_column(cells, options.expected_columns):
        return False
    if not _resembles_data(cells, dialect.sample):
        return True
    if sum(map(options.mentioned_names.__contains__, filter(is_numeral, cells))) > len(cells) / 2:
        return True  # the model's own names are numbers
    names = cells if cells[0] else cells[1:]  # pandas gives its index no name
    if len(cells) > 2 and names == list(map(str, range(len(names)))):
        warn(f"{source}: the first row, 0, 1, 2, ..., is read as a header; if it is data, pass --no-header")
        return True
    may_be_axis = len(cells) >= _MIN_AXIS_WIDTH and _is_monotone(cells) and not all(map(_is_monotone, dialect.sample))
    if options.may_lack_header and not any(map(is_word, cells)) and not may_be_axis:
        return False
    raise Error(
        f"{source}, line {dialect.skipped_line_count} looks like a row of data, not a header; pass --header if it "
        "names the columns, or --no-header to call them x0, x1, ..."
    )


def _resembles_data(cells: list[str], rows: list[list[str]]) -> bool:
    """Return whether `cells` has a number, and each of its words occurs again in the same column of `rows`."""
    if all(is_word(cell) or is_missing_mark(cell) for cell in cells):
        return False
    return all(
        any(row[index].strip() == cell for row in rows if index < len(row))
        for index, cell in enumerate(cells)
        if is_word(cell)
    )


def _is_monotone(cells: list[str]) -> bool:
    try:
        steps = [float(right) - float(left) for left, right in pairwise(cells)]
    except ValueError:
        return False
    return all(step > 0 for step in steps) or all(step < 0 for step in steps)
