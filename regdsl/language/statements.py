"""The argument type of each statement, and the expansion of a `penalty` expression into terms."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import isfinite, prod
from typing import Any

from regdsl.common.errors import create_spec_error
from regdsl.data.metrics import METRICS
from regdsl.language.checking import check_value
from regdsl.language.nodes import Call, Named, Node, Product, Sum, Tune, is_number, unwrap_value
from regdsl.language.parameter_types import FLAG, STRENGTH, create_choice_type, is_integer
from regdsl.language.registry import ParameterType, get_definition
from regdsl_grammar import Span

ENCODER = ParameterType("an encoder", category="encoder")
LOSS = ParameterType("a loss", category="loss")
TERM = ParameterType("a term", category="term")
REQUIREMENT = ParameterType("a requirement", category="requirement")
KERNEL = ParameterType("a kernel", category="kernel")
CODE = ParameterType("an output code", category="output")

STANDARDIZE = "standardize"
RELAX = "relax"
# Under `relax=true`, cross-validation chooses the refit's share among these.
RELAX_CANDIDATES = (0.0, 0.25, 0.5, 0.75, 1.0)
_MAX_SEED = 2**32 - 1


def _is_relaxation(value: Any) -> bool:
    return isinstance(value, bool) or (is_number(value) and 0 <= value <= 1)


# The type and default of each option.
OPTIONS: dict[str, tuple[ParameterType, object]] = {
    "intercept": (FLAG, True),
    STANDARDIZE: (replace(FLAG, description="true, false, numeric or auto", choices=("numeric", "auto")), "auto"),
    "folds": (ParameterType("an integer of at least 2", lambda value: is_integer(value, 2)), 5),
    "split": (create_choice_type("shuffled", "forward"), "shuffled"),
    "metric": (create_choice_type(*METRICS), "loss"),
    "selection": (create_choice_type("best", "one_se"), "best"),
    RELAX: (ParameterType("true, false or a number from 0 to 1", _is_relaxation), False),
    "class_weight": (create_choice_type("none", "balanced"), "none"),
    "task_weight": (create_choice_type("equal", "rows"), "equal"),
    "seed": (
        ParameterType(f"an integer from 0 to {_MAX_SEED}", lambda value: is_integer(value, 0) and value <= _MAX_SEED),
        0,
    ),
}


@dataclass(frozen=True, eq=False)
class Penalty:
    """A term, and the factors of its strength."""

    factors: tuple[object, ...]
    term: Call | Named

    @property
    def call(self) -> Call:
        call: Call = unwrap_value(self.term)
        return call

    @property
    def strength(self) -> float:
        """The product of the factors. A hyperparameter counts as 1."""
        numbers: list[float] = [factor for factor in map(unwrap_value, self.factors) if not isinstance(factor, Tune)]
        return prod(numbers, start=1.0)

    def with_implicit_tuning(self, loss: str) -> Penalty:
        """Return the penalty with the implicit candidates of each omitted argument, if its strength is tuned."""
        if not any(isinstance(unwrap_value(factor), Tune) for factor in self.factors):
            return self
        return replace(self, term=_add_implicit_candidates(self.term, TERM, loss))


def _add_implicit_candidates(value: Any, parameter_type: ParameterType, loss: str) -> Any:
    """Return `value` with the omitted arguments of its calls tuned, or `value` itself if none has candidates."""
    if not isinstance(call := unwrap_value(value), Call):
        return value
    definition = get_definition(call, parameter_type)
    given = definition.get_given_arguments(call)
    expanded = [
        _add_implicit_candidates(argument, definition.get_parameter_type(name), loss) for name, argument in given
    ]
    names = dict(given).keys()
    omitted = {
        name: definition.get_parameter_type(name) for name in definition.signature.parameters if name not in names
    }
    tuned = {
        name: Tune(each.implicit_candidates, is_implicit=True)
        for name, each in omitted.items()
        if each.implicit_candidates and each.tries_candidates(names, loss)
    }
    if not tuned and all(new is old for new, (_, old) in zip(expanded, given, strict=True)):
        return value
    count = len(call.arguments)
    settings = dict(zip(call.settings, expanded[count:], strict=True))
    return replace(call, arguments=tuple(expanded[:count]), settings=settings | tuned)


def iter_penalties(value: object, span: Span | None, factors: tuple[object, ...] = ()) -> Iterator[Penalty]:
    """Expand `a * term + b * (term + term)` into penalties. A term without factors gets a tuned strength."""
    node = unwrap_value(value)
    span = node.span or span if isinstance(node, Node) else span
    if isinstance(node, Sum):
        for term in node.terms:
            yield from iter_penalties(term, span, factors)
    elif isinstance(node, Product):
        parts = list(_iter_factors(node))
        term = parts.pop(max(range(len(parts)), key=lambda k: (_rank_as_term(parts[k]), k)))
        yield from iter_penalties(term, span, (*factors, *(_check_strength(part, span) for part in parts)))
    else:
        penalty = Penalty(factors or (Tune(),), check_value(value, TERM, "a penalty", span))
        if not isfinite(penalty.strength):
            raise create_spec_error("the factors of this strength multiply to infinity", span)
        first, *others = get_definition(penalty.call, TERM).expand(penalty.call)
        yield replace(penalty, term=first) if others else penalty
        yield from (Penalty((Tune(),), term) for term in others)


def _rank_as_term(part: object) -> int:
    """Rank a factor as the term of its product: 2 for a known term or a sum, 1 for an unknown name, else 0."""
    part = unwrap_value(part)
    if isinstance(part, Call):
        return 2 if part.name.lower() in TERM.functions else 1
    return 2 if isinstance(part, Sum) else 0


def _iter_factors(product: Product) -> Iterator[object]:
    for factor in product.factors:
        yield from _iter_factors(unwrap_value(factor)) if isinstance(unwrap_value(factor), Product) else [factor]


def _check_strength(value: object, span: Span | None) -> object:
    has_automatic_grid = isinstance(tune := unwrap_value(value), Tune) and not tune.candidates
    return value if has_automatic_grid else check_value(value, STRENGTH, "a strength", span)
