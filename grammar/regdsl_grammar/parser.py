"""Parses the text of a spec into a syntax tree."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from lark import Lark, Token, Transformer, UnexpectedCharacters, UnexpectedInput, UnexpectedToken, v_args
from lark.exceptions import VisitError
from lark.tree import Meta

from regdsl_grammar import tree
from regdsl_grammar.source import ParseError, Span, did_you_mean

MAX_DEPTH = 32
MAX_LENGTH = 1_000_000
KEYWORDS = ("loss", "penalty", "require", "kernel", "output", "constraint", "option")
_STATEMENT_WORDS = (*KEYWORDS, "feature")
CONSTANTS = ("true", "false", "inf")
NAME = r"[^\W\d]\w*"

# Longer literals may overflow int64, and are read as floats.
_MAX_INTEGER_DIGITS = 18
_MAX_QUOTED_LENGTH = 40

# Strings, comments, unmatched quotes, brackets and newlines: the tokens that determine where a statement ends.
_DELIMITERS = re.compile(r""""(?:\\["\\]|[^"\n])*+"|'(?:\\['\\]|[^'\n])*+'|#[^\n]*|["'()\[\]\n]""")
_OPENING_BRACKETS = {")": "(", "]": "["}
_TERMINAL_DESCRIPTIONS = {
    "NAME": "a name", "NUMBER": "a number", "STRING": "a string", "ARROW": "'->' or '<->'", "EQUAL": "'='",
    "COMMA": "','", "STAR": "'*'", "PLUS": "'+'", "RPAR": "')'", "RSQB": "']'", "$END": "the end of the line",
}  # fmt: skip
# Suggested replacements for characters that the grammar does not allow.
_CHARACTER_HINTS = {
    **dict.fromkeys("“”„‘’`", "; use plain quotes"),
    **dict.fromkeys("×·", "; multiply with '*'"),
    **dict.fromkeys("-−–/^", "; the only operators are '*' and '+', and a number is written like -0.5 or 1e-3"),
    ";": "; put each statement on its own line",
}


def parse(text: str, filename: str = "<spec>") -> list[tree.Line]:
    """Return the logical lines of a spec, or raise a `ParseError` at the first syntax error."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if len(text) > MAX_LENGTH:
        cause = f"a spec may have at most {MAX_LENGTH:,} characters; pass long lists as inputs"
        raise ParseError(cause, Span(filename, text, 0, 1))
    # Splitting the whole text first reports unbalanced or too deeply nested brackets before Lark runs.
    lines = list(_iter_logical_lines(text + "\n", filename))
    return [
        tree.Line(_parse_statement(span), comment, span.source if has_inner_comment else None)
        for span, comment, has_inner_comment in lines
    ]


def is_free_name(name: str) -> bool:
    """Return whether `name` is an identifier that is neither a keyword nor a constant."""
    return re.fullmatch(NAME, name) is not None and name.lower() not in (*KEYWORDS, *CONSTANTS)


def _iter_logical_lines(text: str, filename: str) -> Iterator[tuple[Span, str, bool]]:
    """Yield each statement's span, its trailing comment, and whether it has comments inside brackets."""
    start = 0
    comment = ""
    has_inner_comment = False
    brackets: list[Span] = []
    for match in _DELIMITERS.finditer(text):
        token = match.group()
        span = Span(filename, text, *match.span())
        if token in "([":
            brackets.append(span)
            if len(brackets) > MAX_DEPTH:
                raise ParseError(f"brackets are nested more than {MAX_DEPTH} deep", span)
        elif token in _OPENING_BRACKETS:
            if not brackets or text[brackets.pop().start] != _OPENING_BRACKETS[token]:
                raise ParseError(f"this '{token}' has no matching '{_OPENING_BRACKETS[token]}'", span)
        elif token in ("'", '"'):
            raise ParseError("this quote is never closed", span)
        elif token.startswith("#"):
            if brackets:
                has_inner_comment = True
            else:
                comment = token.rstrip()
        elif token == "\n" and not brackets:
            yield Span(filename, text, start, match.start()), comment, has_inner_comment
            start = match.end()
            comment = ""
            has_inner_comment = False
    if brackets:
        raise ParseError(f"this '{text[brackets[-1].start]}' is never closed", brackets[-1])


@cache
def _load_parser() -> Lark:
    return Lark.open("regdsl.lark", rel_to=__file__, parser="lalr", start="statement", propagate_positions=True)


def _parse_statement(span: Span) -> tree.Statement | None:
    text = span.source
    if text.lstrip()[:1] in ("", "#"):
        return None
    try:
        return _TreeBuilder(span).transform(_load_parser().parse(text))
    except UnexpectedInput as error:
        parse_error: Exception = _convert_lark_error(error, text, span)
    except VisitError as error:
        parse_error = error.orig_exc
    raise parse_error  # outside the handlers, so that its context does not reference the unpicklable parser


def _convert_lark_error(error: UnexpectedInput, text: str, line: Span) -> ParseError:
    def create_span(start: int, end: int) -> Span:
        return Span(line.filename, line.text, line.start + start, line.start + end)

    first_match = re.match(r"\s*(\w+|\S)(\s*=)?", text)
    assert first_match is not None
    first_token = first_match[1]
    is_keyword = first_token.lower() in KEYWORDS
    if first_token in "+*":
        cause = (
            f"a line cannot start with '{first_token}'; only open brackets continue a line, and 'penalty' lines add up"
        )
        return ParseError(cause, create_span(*first_match.span(1)))
    if first_token.lower() not in _STATEMENT_WORDS and not first_match[2]:
        choices = f"; a line starts with {', '.join(_STATEMENT_WORDS)} or 'NAME ='"
        hint = did_you_mean(first_token, _STATEMENT_WORDS) or choices
        return ParseError(
            f"unknown statement {first_token[:_MAX_QUOTED_LENGTH]!r}{hint}", create_span(*first_match.span(1))
        )
    if first_token.lower() in CONSTANTS:
        return ParseError(f"'{first_token}' is a constant and cannot be defined", create_span(*first_match.span(1)))
    if is_keyword and first_match[2]:
        return ParseError(
            f"'{first_token}' starts a statement and takes no '='",
            create_span(first_match.end() - 1, first_match.end()),
        )
    if isinstance(error, UnexpectedCharacters):
        cause = f"unexpected character {error.char!r}{_CHARACTER_HINTS.get(error.char, '')}"
        start = error.pos_in_stream or 0
        return ParseError(cause, create_span(start, start + 1))
    assert isinstance(error, UnexpectedToken)
    token = error.token
    expected = (
        " or ".join(description for name, description in _TERMINAL_DESCRIPTIONS.items() if name in error.accepts)
        or "'('"
    )
    start, end = token.start_pos or 0, token.end_pos or 0
    if token.type == "$END":
        return ParseError(f"the line ends too early; expected {expected}", create_span(end, end + 1))
    return ParseError(f"unexpected {token[:_MAX_QUOTED_LENGTH]!r}; expected {expected}", create_span(start, end))


def _parse_number(token: str) -> int | float:
    return int(token) if re.fullmatch(rf"[+-]?\d{{1,{_MAX_INTEGER_DIGITS}}}", token) else float(token)


def _parse_string(token: str) -> str:
    """Unquote a string literal. A backslash that starts no escape is literal, as in a Windows path."""
    escape = rf"\\([\\{token[0]}])|\\u\{{([0-9a-fA-F]{{1,5}})\}}"
    return re.sub(escape, lambda match: match[1] or chr(int(match[2], 16)), token[1:-1])


@v_args(meta=True)
class _TreeBuilder(Transformer[Token, tree.Statement]):
    """Converts Lark's parse tree of one statement. Lark requires each method to be named after its grammar rule."""

    def __init__(self, line: Span) -> None:
        super().__init__()
        self._line = line

    def _create_span(self, position: Meta | Token) -> Span:
        line = self._line
        return Span(
            line.filename, line.text, line.start + (position.start_pos or 0), line.start + (position.end_pos or 0)
        )

    def number(self, meta: Meta, children: list[Token]) -> tree.Literal:
        return tree.Literal(_parse_number(children[0]), span=self._create_span(children[0]))

    def string(self, meta: Meta, children: list[Token]) -> tree.Literal:
        return tree.Literal(_parse_string(children[0]), span=self._create_span(meta))

    def name(self, meta: Meta, children: list[Token]) -> tree.Literal | tree.Name:
        identifier = str(children[0])
        if identifier.lower() in ("true", "false"):
            return tree.Literal(identifier.lower() == "true", span=self._create_span(meta))
        return tree.Name(identifier, span=self._create_span(meta))

    def setting(self, meta: Meta, children: list[Any]) -> tree.Setting:
        return tree.Setting(str(children[0]), children[1], span=self._create_span(children[0]))

    def call(self, meta: Meta, children: list[Any]) -> tree.Call:
        name, *all_arguments = children
        settings: dict[str, tree.Setting] = {}
        for argument in all_arguments:
            if not isinstance(argument, tree.Setting):
                if settings:
                    raise ParseError("an unnamed argument cannot follow a named one", argument.span)
            elif settings.setdefault(argument.name, argument) is not argument:
                raise ParseError(f"'{argument.name}' is given twice", argument.span or self._line)
        arguments = tuple(all_arguments[: len(all_arguments) - len(settings)])
        return tree.Call(str(name), arguments, tuple(settings.values()), span=self._create_span(name))

    def items(self, meta: Meta, children: list[Any]) -> tree.Items:
        return tree.Items(tuple(children), span=self._create_span(meta))

    def product(self, meta: Meta, children: list[Any]) -> tree.Product:
        return tree.Product(tuple(children), span=self._create_span(meta))

    def sum(self, meta: Meta, children: list[Any]) -> tree.Sum:
        return tree.Sum(tuple(children), span=self._create_span(meta))

    def definition(self, meta: Meta, children: list[Any]) -> tree.Definition:
        if children[0].lower() in CONSTANTS:
            raise ParseError(f"'{children[0]}' is a constant and cannot be defined", self._create_span(children[0]))
        return tree.Definition(str(children[0]), children[1], span=self._create_span(children[0]))

    def directive(self, meta: Meta, children: list[Any]) -> tree.Directive:
        return tree.Directive(children[0].lower(), tuple(children[1:]), span=self._create_span(meta))

    def options(self, meta: Meta, children: list[Any]) -> tree.Options:
        return tree.Options(tuple(children), span=self._create_span(meta))

    def label(self, meta: Meta, children: list[Token]) -> str | int:
        token = children[0]
        if token.type == "NUMBER":
            if not token.isdigit() or len(token) > _MAX_INTEGER_DIGITS:
                raise ParseError("a label is a name, a column number or a string in quotes", self._create_span(meta))
            return int(token)
        return _parse_string(token) if token.type == "STRING" else str(token)

    def link(self, meta: Meta, children: list[Any]) -> tree.Constraint:
        source, arrow, target, probability = children
        return tree.Constraint(str(arrow), (source, target), probability, span=self._create_span(meta))

    def label_set(self, meta: Meta, children: list[Any]) -> tree.Constraint:
        name, *labels, probability = children
        return tree.Constraint(name.lower(), tuple(labels), probability, span=self._create_span(name))

    def constraint(self, meta: Meta, children: list[tree.Constraint]) -> tree.Constraint:
        return children[0]
