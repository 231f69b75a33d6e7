"""Answer sheets: CSV files with one question per line, in the columns row, label and answer."""

import csv
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from regdsl.common.errors import Error, warn
from regdsl.data.frames.numerals import is_missing_mark
from regdsl.data.frames.spelling import fold_spelling
from regdsl.data.frames.table import Table
from regdsl.io.content import translate_read_errors
from regdsl.io.dialect import detect_dialect
from regdsl.io.options import ReadOptions
from regdsl.io.spreadsheet import format_cell
from regdsl.io.tables import WORKBOOK_SUFFIXES, read_table
from regdsl_grammar import did_you_mean
from regdsl_solvers.common.arrays import Array

ROW = "row"
LABEL = "label"
ANSWER = "answer"
_ANSWER_VALUES = {
    **dict.fromkeys(("yes", "y", "true", "1"), True),
    **dict.fromkeys(("no", "n", "false", "0"), False),
    **dict.fromkeys(("skip", "s", "?", "n/a"), None),
}
_INTEGER = re.compile(r"0*(\d+)([.,]00?)?")
_SHEET_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)
# Editors and spreadsheets keep their locks and backups under such names.
_TEMPORARY_PREFIXES = (".", "~$")


class ClassQuestion(Protocol):
    """The question which class a row has. `ClassColumn` documents the members."""

    @property
    def name(self) -> str: ...
    @property
    def implied_values(self) -> Array: ...
    def find_label_index(self, value: object) -> int | None: ...
    def get_label_index(self, value: object) -> int: ...


@dataclass(frozen=True)
class Answer:
    """One line of a sheet. `value` is None if the question was skipped, or is still pending."""

    row: int
    # The label that was asked for or, if the row's class was, the one that the answer names, if any.
    label: int | None
    value: bool | None
    is_pending: bool
    # The file and line, for messages.
    location: str
    asks_class: bool = False


def parse_answer(text: str) -> bool | None:
    """Return True for yes, False for no, and None for a skip."""
    if (key := _normalize(text)) not in _ANSWER_VALUES:
        raise Error(f"{text!r} is not an answer; write yes or no, 1 or 0, or skip")
    return _ANSWER_VALUES[key]


def parse_class_answer(text: str, question: ClassQuestion) -> int | None:
    """Return the index of the label that `text` names, or None for a skip. A class may be spelled like a skip."""
    if question.find_label_index(text) is None and _ANSWER_VALUES.get(_normalize(text), True) is None:
        return None
    return question.get_label_index(text)


def is_yes_no_column(table: Table, name: str) -> bool:
    """Return whether a column holds answers and not classes. It does if it has yes or no, beside any typing error."""
    texts = [*table.to_text(name).values, *table.declared_levels.get(name, ())]
    keys = {_normalize(text) for text in texts if not is_missing_mark(text)}
    return keys <= _ANSWER_VALUES.keys() or not keys.isdisjoint(("yes", "no", "true", "false"))


def _normalize(text: str) -> str:
    """Remove what typing or a spreadsheet may change: letter case, and an integer's leading zeros and final .0."""
    return integer[1] if (integer := _INTEGER.fullmatch(text.strip())) else fold_spelling(text)


def parse_binary_labels(table: Table, names: Sequence[str]) -> Array:
    """Return columns of labels, which are spelled like answers, as 1, 0 and NaN."""
    Y = np.empty((len(table), len(names)))
    for index, name in enumerate(names):
        column = table.to_text(name)
        values = []
        for text in column.values:
            try:
                values.append(None if is_missing_mark(text) else parse_answer(text))
            except Error as error:
                raise Error(f"{table.describe_cell(column.find_first_row(text), name)}: {error}") from None
        Y[:, index] = np.array([*values, None], dtype=float)[column.codes]
    return Y


class _NameIndex:
    """Finds a row or a label by its exact name, or else by its normalized name."""

    def __init__(self, names: Sequence[str], kind: str) -> None:
        self._kind = kind
        self._exact_indices: dict[str, list[int]] = defaultdict(list)
        self._normalized_indices: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(names):
            self._exact_indices[name].append(index)
            self._normalized_indices[_normalize(name)].append(index)

    def get_index(self, name: str | None) -> int:
        if name is None:
            raise Error(f"the {self._kind} is missing")
        indices = self._exact_indices.get(name) or self._normalized_indices.get(_normalize(name))
        if not indices:
            hint = did_you_mean(name, self._exact_indices) if self._kind == LABEL else ""
            raise Error(f"there is no {self._kind} {name!r} in the data{hint}")
        if len(indices) > 1:
            raise Error(f"{name!r} matches {len(indices)} {self._kind}s of the data")
        return indices[0]


def list_sheets(paths: Iterable[Path]) -> list[Path]:
    """Return `paths` with each directory replaced by the sheets in it, in the order of their names."""
    sheets = []
    for path in paths:
        if not path.is_dir():
            sheets.append(path)
            continue
        with translate_read_errors(path):
            entries = [entry for entry in sorted(path.iterdir()) if not entry.name.startswith(_TEMPORARY_PREFIXES)]
        for entry in entries:
            if entry.suffix.lower() in _SHEET_SUFFIXES and not entry.is_dir():
                sheets.append(entry)
            else:
                warn(f"{entry} is left out: only the CSV, TSV and workbook files directly in {path} are answer sheets")
    return sheets


def has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _create_sheet_options(names: Iterable[str], encoding: str) -> ReadOptions:
    return ReadOptions(
        text_columns=list(names), encoding=encoding, decimal_mark=".", has_header=True, keeps_total_row=True
    )


def read_sheet(path: Path, names: Sequence[str], encoding: str) -> Table:
    """Return a table in which the columns `names` stay text. It may have no rows."""
    return read_table(path, _create_sheet_options(names, encoding), allow_empty=True)


def read_answers(
    paths: Iterable[str | os.PathLike[str]], label_names: Sequence[str], row_ids: Sequence[str],
    id_column: str | None = None, encoding: str = "utf-8", question: ClassQuestion | None = None,
) -> list[Answer]:  # fmt: skip
    """Return every line of the sheets. They identify rows under `id_column`, or else under "row"."""
    rows = _NameIndex(row_ids, ROW)
    labels = _NameIndex(label_names, LABEL)
    names = [id_column or ROW, LABEL, ANSWER]

    def parse_line(row: str | None, label: str | None, text: str | None, location: str) -> Answer:
        row_index = rows.get_index(row)
        if question is not None and _normalize(label or "") == _normalize(question.name):
            index = None if text is None else parse_class_answer(text, question)
            return Answer(row_index, index, None if index is None else True, text is None, location, asks_class=True)
        try:
            value = None if text is None else parse_answer(text)
        except Error as error:
            raise Error(
                f"{error}{'; if it is a class, list them all with --classes' * (len(label_names) == 1)}"
            ) from None
        return Answer(row_index, labels.get_index(label), value, text is None, location)

    answers = []
    for path in paths:
        table = read_sheet(Path(path), names, encoding)
        if absent := [name for name in names if name not in table]:
            advice = "; give the same --id as when the questions were written" if absent == names[:1] else ""
            raise Error(f"{path} has no column {absent[0]!r}, but {table.format_names()}{advice}")
        lines = zip(*(table.to_text(name).to_array() for name in names), strict=True)
        for index, (row, label, text) in enumerate(lines):
            if row is None and label is None and text is None:
                continue  # a remark in some other column
            location = table.describe_row(index)
            try:
                answers.append(parse_line(row, label, text, location))
            except Error as error:
                raise Error(f"{location}: {error}") from None
    return answers


def apply_answers(
    Y: Array, answers: Iterable[Answer], label_names: Sequence[str], row_ids: Sequence[str],
    question: ClassQuestion | None = None,
) -> Array:  # fmt: skip
    """Return a copy of Y, which holds 1, 0 and NaN, with the answers in it. They must agree with each other and Y."""
    filled = np.array(Y, dtype=float)
    locations: dict[tuple[int, int], str] = {}
    for answer in answers:
        if answer.label is None or answer.value is None:
            continue
        values = {answer.label: float(answer.value)}
        if question is not None and answer.value:
            implied = question.implied_values[answer.label]
            values |= {label: implied[label] for label in np.flatnonzero(~np.isnan(implied)).tolist()}
        for label, value in values.items():
            cell = (answer.row, label)
            if np.isnan(filled[cell]):
                filled[cell] = value
                locations[cell] = answer.location
            elif filled[cell] != value:
                name = label_names[answer.label]
                row_id = row_ids[answer.row]
                other = locations.get(cell, "the data")
                if question is not None and answer.value:
                    raise Error(f"{answer.location} says that row {row_id} is {name!r}, which contradicts {other}")
                given, opposite = ("yes", "no") if answer.value else ("no", "yes")
                raise Error(f"{answer.location} says {given} to {name!r} of row {row_id}, but {other} says {opposite}")
    return filled


def check_replaceable(path: Path, header: Sequence[str], encoding: str) -> None:
    """Let new questions replace only a sheet that has the columns `header` and no answer."""
    if not has_content(path):
        return
    table = read_sheet(path, header, encoding)
    if table.names != tuple(header) or table.to_text(ANSWER).values:
        raise Error(
            f"{path} exists and is not a blank sheet of questions, so it is not replaced; "
            "write the new questions to another file, and pass answered sheets with --answers"
        )


@contextmanager
def lock_sheet(path: Path | None) -> Iterator[None]:
    """Keep other `query` processes from writing to `path`. The lock ends with the block, or with the process."""
    if path is None or (path.exists() and not path.is_file()):
        yield
        return
    from filelock import FileLock, Timeout

    lock_path = path.resolve().with_name(f".{path.resolve().name}.lock")
    try:
        lock = FileLock(lock_path).acquire(blocking=False)
    except Timeout:
        raise Error(f"another regdsl query is writing {path}; wait for it to end, or name another file") from None
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file
                lock_path.unlink()


def append_answer(path: Path, cells: Mapping[str, str], encoding: str) -> None:
    """Add a line in the sheet's own dialect, and sync it to disk. No earlier byte changes."""
    with translate_read_errors(path):
        text = path.read_bytes().decode(encoding) if has_content(path) else ""
    dialect = detect_dialect(text.encode(), str(path), _create_sheet_options(cells, encoding)) if text else None
    header = dialect.header if dialect else list(cells)
    line_ending = "\r\n" if "\r\n" in text else "\n"
    values = {fold_spelling(name): value for name, value in cells.items()}
    try:
        with path.open("a", encoding=encoding, errors="backslashreplace", newline="") as sheet:
            writer = csv.writer(sheet, delimiter=dialect.separator if dialect else ",", lineterminator=line_ending)
            if not text:
                writer.writerow(map(format_cell, header))
            elif not text.endswith(("\n", "\r")):
                sheet.write(line_ending)
            writer.writerow(format_cell(values.get(fold_spelling(name))) for name in header)
            sheet.flush()
            os.fsync(sheet.fileno())
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
