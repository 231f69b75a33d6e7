"""Source spans in the text of a spec, and error messages that locate them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches

_EXCERPT_WIDTH = 100
_MAX_COMPARED_LENGTH = 100
_MIN_SIMILARITY = 0.65
_SHORT_NAME_LENGTH = 2
_SHORT_NAME_MIN_SIMILARITY = 0.5


@dataclass(frozen=True)
class Span:
    """The characters `text[start:end]` of the file `filename`."""

    filename: str
    text: str = field(repr=False)
    start: int
    end: int

    @property
    def source(self) -> str:
        return self.text[self.start : self.end]

    @property
    def line(self) -> int:
        return self.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.text.rfind("\n", 0, self.start)

    def annotate(self, cause: str) -> str:
        """Return `cause` prefixed with the file, line and column, and followed by the source line with carets."""
        line = self.text[self.start - self.column + 1 :].partition("\n")[0]
        skipped = max(0, self.column - _EXCERPT_WIDTH)
        excerpt = line[skipped : skipped + 2 * _EXCERPT_WIDTH]
        indent = self.column - 1 - skipped
        # Tabs would misalign the carets, and a terminal would interpret control characters.
        excerpt = "".join(character if character.isprintable() else " " for character in excerpt)
        carets = "^" * max(1, min(self.end - self.start, len(excerpt) - indent))
        return f"{self.filename}:{self.line}:{self.column}: {cause}\n    {excerpt}\n    {' ' * indent}{carets}"


class ParseError(ValueError):
    """A syntax error in a spec."""

    def __init__(self, cause: str, span: Span) -> None:
        super().__init__(cause, span)
        self.cause = cause
        self.span = span

    def __str__(self) -> str:
        return self.span.annotate(self.cause)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a message suffix that suggests the known name most similar to `name`, or "" if none is similar."""
    spellings = {candidate.lower(): candidate for candidate in known}
    cutoff = _SHORT_NAME_MIN_SIMILARITY if len(name) <= _SHORT_NAME_LENGTH else _MIN_SIMILARITY
    nearest = get_close_matches(name.lower()[:_MAX_COMPARED_LENGTH], spellings, n=1, cutoff=cutoff)
    return f"; did you mean '{spellings[nearest[0]]}'?" if nearest else ""
