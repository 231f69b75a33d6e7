"""Reads a sheet of an Excel or OpenDocument workbook, under the same rules as a CSV file."""

import csv
import io
from dataclasses import replace
from pathlib import Path

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from regdsl.common.errors import warn
from regdsl.data.frames.spelling import match_spellings
from regdsl.data.frames.table import FileFormat, Table
from regdsl.data.frames.text_column import format_value
from regdsl.io.delimited import read_delimited
from regdsl.io.options import ReadOptions

# The header is among this many first rows.
_MAX_HEADER_ROW = 25

type _Rows = list[list[str | None]]


def read_workbook(path: Path, options: ReadOptions) -> Table:
    """Return the first visible sheet that names an expected column, or else the first that is not empty."""
    try:
        sheets = _read_sheets(path)
    except CalamineError as error:
        raise ValueError(str(error)) from None
    expected = options.mentioned_names
    name = max(sheets, key=lambda name: _names_column(sheets[name], expected), default="")
    if len(sheets) > 1:
        warn(f"{path} has {len(sheets)} sheets with data; only {name!r} is read")
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(sheets.get(name, ()))
    # Numeric cells are written with a decimal point, whatever the spreadsheet's locale.
    decimal_mark = "." if options.decimal_mark == "." else None
    stored_format = FileFormat(has_header=options.stored_format.has_header)
    options = replace(options, decimal_mark=decimal_mark, stored_format=stored_format)
    return read_delimited(text.getvalue().encode(), str(path), options, separator=",")


def _read_sheets(path: Path) -> dict[str, _Rows]:
    sheets = {}
    with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
        for sheet in workbook.sheets_metadata:
            if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible:
                rows = workbook.get_sheet_by_name(sheet.name, load_merged_cells=False).to_python(skip_empty_area=False)
                sheets[sheet.name] = [list(map(format_value, row)) for row in rows]
    return {name: rows for name, rows in sheets.items() if any(map(any, rows))}


def _names_column(rows: _Rows, expected: set[str]) -> bool:
    cells = {cell for row in rows[:_MAX_HEADER_ROW] for cell in row if cell}
    return bool(cells & expected or match_spellings(cells, expected))
