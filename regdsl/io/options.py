"""What a reader is told about a file, and the column selections that say it."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from regdsl.common.errors import Error
from regdsl.data.frames.spelling import match_spellings
from regdsl.data.frames.table import FileFormat

_TOTAL_LABEL = re.compile(r"(grand )?totals?:?", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The three collections of columns hold names, lists `a,b` and ranges `a:z`, in any letter case."""

    # Columns that the caller will ask for. They identify the header, and give their spelling to the table.
    expected_columns: Collection[str] = ()
    # Columns that are not parsed as numbers, so that 007 stays 007.
    text_columns: Collection[str] = ()
    # Columns that are parsed as numbers and keep their text too, because they may hold classes.
    label_columns: Collection[str] = ()
    encoding: str = "utf-8"
    # None lets the file decide.
    decimal_mark: str | None = None
    has_header: bool | None = None
    index_base: int | None = None
    # Whether a first row of numbers is data, as in a matrix file, instead of ambiguous.
    may_lack_header: bool = False
    # Whether "Total" is a level of the model, and so does not mark a row of sums.
    keeps_total_row: bool = False
    # What a model stored about its training file.
    stored_format: FileFormat = field(default_factory=FileFormat)

    @property
    def mentioned_names(self) -> set[str]:
        return list_mentioned_names([*self.expected_columns, *self.text_columns, *self.label_columns])


def is_total_label(text: str) -> bool:
    return _TOTAL_LABEL.fullmatch(text) is not None


def list_mentioned_names(selections: Collection[str]) -> set[str]:
    """Return every possible column name in names, lists and ranges. A name may itself hold a comma or a colon."""
    compound = [text for text in selections if "," in text or ":" in text]
    parts = [part.strip() for text in compound for part in (*text.split(","), *re.split("[,:]", text))]
    return {*selections, *parts} - {""}


def expand_selections(names: Sequence[str], selections: Collection[str]) -> list[str]:
    """Return the columns that `selections` stand for. An absent name is kept, for the caller to report."""
    indices = {name: index for index, name in enumerate(names)}
    parts = [part for text in selections for part in ([text] if text in indices else map(str.strip, text.split(",")))]
    selected: list[str] = []
    for part in parts:
        if part in indices or ":" not in part:
            selected.append(part)
            continue
        first, _, last = part.partition(":")
        ends = [first or names[0], last or names[-1]]
        absent = [end for end in ends if end not in indices]
        if not absent and indices[ends[0]] > indices[ends[1]]:
            raise Error(f"in the range {part}, the column {ends[0]!r} comes after {ends[1]!r}")
        selected += absent or names[indices[ends[0]] : indices[ends[1]] + 1]
    return list(dict.fromkeys(selected))


def find_header_columns(header: Sequence[str], selections: Collection[str]) -> set[str]:
    """Return the names in `header` that `selections` stand for, in any letter case."""
    new_names = match_spellings(header, list_mentioned_names(selections))
    names = [new_names.get(name, name) for name in header]
    selected = set(expand_selections(names, selections))
    return {original for original, name in zip(header, names, strict=True) if name in selected}
