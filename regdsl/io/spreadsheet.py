"""Writes CSV in which text stays text: what a spreadsheet would run as a formula gets a leading apostrophe."""

import codecs
import csv
import io
import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from itertools import chain

import numpy as np

from regdsl.common.atomic import open_atomic
from regdsl.common.escaping import escape_lines

# A number or a lone sign is no formula. Apostrophes before a formula get one more, so that reading can undo it.
_FORMULA = re.compile(r"(?![+-](\d+\.?\d*([eE][+-]?\d+)?|\.\d+)?\Z)'*[=+\-@\t\r]")
_ESCAPED_FORMULA = re.compile(r"'+[=+\-@\t\r]")


def write_csv(
    path: str | os.PathLike[str] | None, header: Sequence[object], columns: Iterable[object], encoding: str = "utf-8"
) -> None:
    """Write one column under each name, to standard output if `path` is None. None and NaN are empty cells."""
    write_blocks(path, header, [format_rows(columns)], encoding)


def write_blocks(
    path: str | os.PathLike[str] | None, header: Sequence[object], blocks: Iterable[str], encoding: str = "utf-8"
) -> None:
    """Write the results of `format_rows` as they arrive."""
    with nullcontext(sys.stdout.buffer) if path is None else open_atomic(path) as file:
        texts: Iterable[str] = chain([format_rows([name] for name in header)], blocks)
        if file.isatty():
            texts = map(escape_lines, texts)
        file.writelines(codecs.iterencode(texts, encoding, "backslashreplace"))
        file.flush()


def format_rows(columns: Iterable[object]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(zip(*map(_format_column, columns), strict=True))
    return text.getvalue()


def _format_column(column: object) -> Iterable[object]:
    values = column if isinstance(column, np.ndarray) else np.array(column, dtype=object)
    cells: list[object] = values.tolist()
    return cells if values.dtype.kind in "biuf" and not np.isnan(values).any() else map(format_cell, cells)


def format_cell(value: object) -> object:
    if isinstance(value, str):
        return "'" + value if _FORMULA.match(value) else value
    return None if value != value else value


def unescape_formula(cell: str) -> str:
    """Undo `format_cell`."""
    return cell[1:] if _ESCAPED_FORMULA.match(cell) else cell
