"""The syntax tree. Nodes compare by content; their spans only serve error messages."""

from dataclasses import dataclass, field

from regdsl_grammar.source import Span


@dataclass(frozen=True)
class Node:
    span: Span | None = field(default=None, compare=False, repr=False, kw_only=True)


@dataclass(frozen=True)
class Literal(Node):
    value: bool | int | float | str


@dataclass(frozen=True)
class Name(Node):
    name: str


@dataclass(frozen=True)
class Setting(Node):
    name: str
    value: Expression


@dataclass(frozen=True)
class Call(Node):
    name: str
    arguments: tuple[Expression, ...] = ()
    settings: tuple[Setting, ...] = ()


@dataclass(frozen=True)
class Items(Node):
    items: tuple[Expression, ...]


@dataclass(frozen=True)
class Product(Node):
    factors: tuple[Expression, ...]


@dataclass(frozen=True)
class Sum(Node):
    terms: tuple[Expression, ...]


Expression = Literal | Name | Call | Items | Product | Sum


@dataclass(frozen=True)
class Definition(Node):
    name: str
    value: Expression


@dataclass(frozen=True)
class Directive(Node):
    """A `feature`, `loss`, `penalty`, `require`, `kernel` or `output` statement."""

    keyword: str
    values: tuple[Expression, ...]


@dataclass(frozen=True)
class Options(Node):
    settings: tuple[Setting, ...]


@dataclass(frozen=True)
class Constraint(Node):
    """`a -> b` and `a <-> b` have the arrow as their relation; `one_of(a, b)` has the name."""

    relation: str
    labels: tuple[str | int, ...]
    probability: Expression | None = None


Statement = Definition | Directive | Options | Constraint


@dataclass(frozen=True)
class Line:
    """A statement and the comment after it. A blank or comment line has no statement."""

    statement: Statement | None
    comment: str = ""
    # The original text, if there are comments inside the statement's brackets.
    verbatim: str | None = None
