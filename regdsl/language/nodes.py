"""The nodes of a spec. Its leaves are numbers, strings, tuples and the user's arrays and graphs."""

from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np

from regdsl.common.errors import Error, create_spec_error
from regdsl_grammar import MAX_DEPTH, Span, format_expression, tree

# Definitions can expand exponentially, so this limit counts nodes with every name expanded.
MAX_NODES = 10_000
# A named value adds one level to each level of brackets.
_MAX_NODE_DEPTH = 2 * MAX_DEPTH
# A longer list is printed as a named input.
_MAX_PRINTED_LIST_LENGTH = 2000


class Arithmetic:
    """Operator overloads for expressions such as `0.1 * l1 + l2`."""

    __array_ufunc__ = None  # so that a NumPy number on the left defers to __rmul__

    def __add__(self, other: object) -> Sum:
        return Sum((*_get_terms(self), *_get_terms(other)))

    def __radd__(self, other: object) -> Any:
        return self if is_number(other) and other == 0 else Sum((other, self))

    def __mul__(self, other: object) -> Product:
        return Product((*_get_factors(self), *_get_factors(other)))

    def __rmul__(self, other: object) -> Product:
        return Product((*_get_factors(other), *_get_factors(self)))


def _get_terms(value: object) -> tuple[object, ...]:
    return value.terms if isinstance(value, Sum) else (value,)


def _get_factors(value: object) -> tuple[object, ...]:
    return value.factors if isinstance(value, Product) else (value,)


@dataclass(frozen=True, eq=False, repr=False)
class Node(Arithmetic):
    """An immutable expression node. `depth` and `size` describe its subtree."""

    span: Span | None = field(default=None, kw_only=True)
    depth: int = field(init=False)
    size: int = field(init=False)

    def __post_init__(self) -> None:
        nodes = [child for child in self.get_children() if isinstance(child, Node)]
        object.__setattr__(self, "depth", 1 + max((node.depth for node in nodes), default=0))
        object.__setattr__(self, "size", 1 + sum(node.size for node in nodes))
        if self.depth > _MAX_NODE_DEPTH or self.size > MAX_NODES:
            raise create_spec_error(
                f"a value may be nested {_MAX_NODE_DEPTH} deep and have {MAX_NODES:,} parts at most", self.span
            )

    def get_children(self) -> tuple[object, ...]:
        return ()

    def __repr__(self) -> str:
        return format_expression(_to_syntax(self, {}))


@dataclass(frozen=True, eq=False, repr=False)
class Call(Node):
    """A call of a language function. The enclosing parameter's category selects among functions of one name."""

    name: str
    arguments: tuple[object, ...] = ()
    settings: Mapping[str, object] = field(default_factory=dict)
    # The source span of each argument, by position or keyword.
    argument_spans: Mapping[int | str, Span | None] = field(default_factory=dict)
    # The names in scope, for "did you mean" suggestions.
    known_names: tuple[str, ...] = ()

    def __call__(self, *arguments: object, **settings: object) -> Call:
        if self.arguments or self.settings:
            raise Error(f"{self!r} already has its arguments")
        return Call(self.name, arguments, settings)

    def get_children(self) -> tuple[object, ...]:
        return (*self.arguments, *self.settings.values())


@dataclass(frozen=True, eq=False, repr=False)
class Named(Node):
    """A value bound to a name by a definition or an input. `file` is the path that it was read from."""

    name: str
    value: object
    is_input: bool = False
    file: str | None = None

    def get_children(self) -> tuple[object, ...]:
        return (self.value,)


@dataclass(frozen=True, eq=False, repr=False)
class Tune(Node):
    """A hyperparameter. Without `candidates` it must be a strength, which gets an automatic grid."""

    candidates: tuple[float, ...] = ()
    # Whether the candidates are a default of the argument, not written in the spec.
    is_implicit: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Product(Node):
    factors: tuple[object, ...]

    def get_children(self) -> tuple[object, ...]:
        return self.factors


@dataclass(frozen=True, eq=False, repr=False)
class Sum(Node):
    terms: tuple[object, ...]

    def get_children(self) -> tuple[object, ...]:
        return self.terms


def tune(*candidates: Any) -> Tune:
    """Mark a number as a hyperparameter for cross-validation to choose.

    Parameters
    ----------
    *candidates : float or sequence of float
        The values to try. A strength may omit them, and then gets a grid that descends from λ_max.

    Returns
    -------
    Tune
        A value that may replace a number in a spec. Using one object twice ties the two numbers.
    """
    values = [unwrap_value(value) for value in candidates]
    if len(values) == 1 and (isinstance(values[0], list | tuple | range) or np.ndim(values[0]) == 1):
        values = [unwrap_value(value) for value in values[0]]
    if not all(is_number(value) for value in values):
        raise Error("tune takes numbers as its candidates")
    return Tune(tuple(values))


def unwrap_value(value: Any) -> Any:
    """Strip any `Named` wrappers from `value`, and convert a NumPy scalar to a Python scalar."""
    while isinstance(value, Named):
        value = value.value
    return value.item() if isinstance(value, np.generic) else value


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value == value


def is_unprintable(value: object) -> bool:
    """Return whether `value` has no literal form, so that the spec's text must refer to it as an input."""
    if isinstance(value, tuple):
        is_too_long = len(value) > _MAX_PRINTED_LIST_LENGTH
        return is_too_long or any(isinstance(item, Node) or is_unprintable(item) for item in value)
    return not isinstance(value, int | float | str | Node) or value != value


def _to_syntax(value: Any, input_names: dict[int, str]) -> tree.Expression:
    """Convert `value` for `repr`, naming unprintable inputs X, X_2, ... by their ids in `input_names`."""

    def convert_all(values: tuple[object, ...]) -> tuple[tree.Expression, ...]:
        return tuple(_to_syntax(item, input_names) for item in values)

    if is_unprintable(value):
        return tree.Name(input_names.setdefault(id(value), find_unused_name("X", input_names.values())))
    match value:
        case Call(name=name) if value.get_children():
            arguments = convert_all(value.arguments)
            settings = tuple(tree.Setting(key, _to_syntax(item, input_names)) for key, item in value.settings.items())
            return tree.Call(name, arguments, settings)
        case Call(name=name) | Named(name=name):
            return tree.Name(name)
        case Tune():
            return tree.Call("tune", convert_all(value.candidates))
        case Product():
            return tree.Product(convert_all(value.factors))
        case Sum():
            return tree.Sum(convert_all(value.terms))
        case tuple():
            return tree.Items(convert_all(value))
    return tree.Literal(value)


def find_unused_name(name: str, used_names: Container[str]) -> str:
    return next(candidate for k in count(1) if (candidate := name if k == 1 else f"{name}_{k}") not in used_names)


def walk_nodes(value: object) -> Iterator[object]:
    """Yield `value` and its descendants in pre-order."""
    yield value
    if isinstance(value, Node):
        for child in value.get_children():
            yield from walk_nodes(child)


def substitute(value: Any, transform: Callable[[Any], Any]) -> Any:
    """Return a copy of `value` with `transform` applied to each node in post-order."""
    match value:
        case Call(arguments=arguments, settings=settings):
            new_settings = {name: substitute(setting, transform) for name, setting in settings.items()}
            value = replace(
                value, arguments=tuple(substitute(part, transform) for part in arguments), settings=new_settings
            )
        case Named(value=inner):
            value = replace(value, value=substitute(inner, transform))
        case Product(factors=factors):
            value = replace(value, factors=tuple(substitute(factor, transform) for factor in factors))
    return transform(value)
