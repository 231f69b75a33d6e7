"""The registry of the language's functions, which feeds the parser, the builder, the type stub and the reference.

A function is registered with `register_function`. Its first parameter is the `BuildContext`, and each other
parameter is annotated with a `ParameterType`.
"""

import inspect
import re
from annotationlib import Format
from collections import defaultdict
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal, TypedDict, Unpack, get_args

import numpy as np
import scipy.sparse as sp

from regdsl.data.variables import Selection
from regdsl.language.nodes import Call, unwrap_value

# How a function arranges the coefficients, for plots:
#   "sequence"  in one ordered axis
#   "axes"      in the axes that its numeric arguments give, or else in one
#   "blocks"    as `blocks` does: in copies of its last argument's layout, or else in one axis
#   "operands"  as the one of its operator arguments with the most axes
type CoefficientLayout = Literal["sequence", "axes", "blocks", "operands"]
type ColumnReading = Literal["numbers", "levels", "words", "nothing"]
type CallPredicate = Callable[[Call], bool]


@dataclass(frozen=True)
class ParameterType:
    """The values that a parameter accepts, and how they are converted."""

    description: str
    # Tests an argument that is not a call.
    accepts: Callable[[Any], bool] = lambda value: False
    # Converts such an argument for the function. The result is cached for the lifetime of the spec.
    convert: Callable[[Any], Any] | None = None
    # The category of the functions that may be called as this argument, optionally restricted to those in `only`.
    category: str | None = None
    only: tuple[str, ...] = ()
    # Strings that may be written without quotes.
    choices: tuple[str, ...] = ()
    # Whether the function receives a callable that builds the argument from a context, so as to choose its width.
    deferred: bool = False
    # The name that `str(spec)` gives an unnamed input of this type.
    symbol: str = "X"
    # What the labels of a frame or series refer to: "features", "variables" or "outputs", into whose order it is
    # permuted, or the "columns" of the training frame, like which it is encoded.
    labels: Literal["features", "variables", "outputs", "columns"] | None = None
    # Cross-validation chooses among these if the argument is left out of a term whose strength is tuned.
    implicit_candidates: tuple[float, ...] = ()
    # Whether they are tried, given the names of the call's arguments and the name of the spec's loss.
    tries_candidates: Callable[[Set[str], str], bool] = lambda given, loss: True
    # Whether a value states how features relate in their own units, which standardizing would distort.
    relates_features: bool = False
    # Whether a term that is called as this argument may have `columns`.
    allows_columns: bool = True

    @property
    def functions(self) -> dict[str, FunctionDefinition]:
        """The functions that may be called as this argument, by name."""
        definitions = REGISTRY.get(self.category or "", {})
        return {
            name: definition
            for name, definition in definitions.items()
            if not self.only or name in self.only or definition.is_plugin
        }


def is_list(value: Any) -> bool:
    """Return whether `value` is a non-empty tuple, or array or series with one axis."""
    return (isinstance(value, tuple) or (np.ndim(value) == 1 and not sp.issparse(value))) and len(value) > 0


def _list_columns(value: Any) -> tuple[Any, ...]:
    return tuple(map(unwrap_value, value)) if is_list(value) else (value,)


COLUMNS = ParameterType(
    "a column's name in quotes, its number, a list of those, or a selector",
    lambda value: all(isinstance(item, str | int) and not isinstance(item, bool) for item in _list_columns(value)),
    lambda value: Selection(_list_columns(value)),
    category="selector",
    symbol="names",
)
_COLUMNS_DOCUMENTATION = """\
columns : name, number, list or selector, optional
    The variables or features to apply it to; by default all."""
_COLUMNS_PARAMETER = inspect.Parameter(
    "columns", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[Selection, COLUMNS]
)


@dataclass(frozen=True)
class FunctionDefinition:
    """A registered function of the language."""

    category: str
    name: str
    function: Callable[..., Any]
    # The mathematical form, for summaries. {name} is a placeholder for an argument.
    formula: str = ""
    # Whether a user registered it. Such a term is also accepted as a norm.
    is_plugin: bool = False
    # Whether a call of this term or requirement is valid on a kernel's features, which have no order or names.
    allowed_with_kernel: CallPredicate = lambda call: False
    # Whether a call of this reduction needs all training rows in one process, or one of this encoder depends on them.
    needs_training_rows: CallPredicate = lambda call: True
    # The name of the term that an omitted `norm` argument stands for.
    default_norm: str | None = None
    layout: CoefficientLayout | None = None
    # Whether this term relates features in their own units, whatever its arguments.
    relates_features: bool = False
    # For a shorthand: returns the term that it stands for, then further terms that each get a tuned strength.
    expand: Callable[[Call], tuple[Call, ...]] = lambda call: (call,)
    # Whether this term sets the coefficients of whole features to 0.
    selects_features: bool = False
    # Whether this loss is unchanged by a constant added to the predictions, so that the option `intercept` is false.
    is_shift_invariant: bool = False

    # Whether this term fits a model to the training rows.
    fits_rows: bool = False
    # How this encoder needs its columns to be read from a table, if it changes their kind.
    reads: ColumnReading | None = None
    # Whether this encoder lets the model depend on a variable nonlinearly.
    is_nonlinear: bool = False

    @cached_property
    def own_signature(self) -> inspect.Signature:
        """The function's parameters after the context."""
        signature = inspect.signature(self.function, annotation_format=Format.FORWARDREF)
        return signature.replace(parameters=list(signature.parameters.values())[1:])

    @property
    def takes_columns(self) -> bool:
        """Whether the language adds the parameter `columns`, which restricts the function to some features."""
        return self.category in ("term", "requirement") and "columns" not in self.own_signature.parameters

    @cached_property
    def signature(self) -> inspect.Signature:
        """The parameters that a call may give."""
        added = [_COLUMNS_PARAMETER] if self.takes_columns else []
        return self.own_signature.replace(parameters=[*self.own_signature.parameters.values(), *added])

    def get_parameter_type(self, parameter: str) -> ParameterType:
        """Return the first `ParameterType` in the annotation of `parameter`."""
        pending = [self.signature.parameters[parameter].annotation]
        while not isinstance(parameter_type := pending.pop(0), ParameterType):
            pending += get_args(parameter_type)
        return parameter_type

    def get_parameter_name(self, position: int) -> str | None:
        for index, parameter in enumerate(self.signature.parameters.values()):
            if parameter.kind == parameter.VAR_POSITIONAL or (
                index == position and parameter.kind != parameter.KEYWORD_ONLY
            ):
                return parameter.name
        return None

    def get_given_arguments(self, call: Call) -> list[tuple[str, object]]:
        """Return the (parameter name, value) pairs of the arguments in a checked call."""
        return [
            *((self.get_parameter_name(index) or "", argument) for index, argument in enumerate(call.arguments)),
            *call.settings.items(),
        ]

    def bind(self, call: Call) -> dict[str, Any]:
        """Return the value of every parameter, with defaults applied."""
        bound = self.signature.bind(*call.arguments, **call.settings)
        bound.apply_defaults()
        return bound.arguments

    @property
    def docstring(self) -> str:
        text = inspect.getdoc(self.function) or ""
        if not self.takes_columns or self.is_plugin:
            return text
        heading = "" if self.own_signature.parameters else "\n\nParameters\n----------"
        return f"{text}{heading}\n{_COLUMNS_DOCUMENTATION}"

    @property
    def summary(self) -> str:
        """The docstring up to its first NumPy-style section, on one line."""
        return " ".join(re.split(r"\n[\w ]+\n-{3,}\n", self.docstring)[0].split())

    @property
    def usage(self) -> str:
        """The signature in the syntax of a spec."""

        def format_parameter(parameter: inspect.Parameter) -> str:
            if parameter.kind == parameter.VAR_POSITIONAL:
                return f"{parameter.name}..."
            if parameter.default is parameter.empty:
                return parameter.name
            default = parameter.default
            if isinstance(default, str) and default not in self.get_parameter_type(parameter.name).choices:
                return f'{parameter.name}="{default}"'
            return f"{parameter.name}={'' if default is None else str(default).lower()}"

        parameters = ", ".join(map(format_parameter, self.own_signature.parameters.values()))
        return f"{self.name}({parameters})" if parameters else self.name


class FunctionFacts(TypedDict, total=False):
    """The optional fields of `FunctionDefinition` that `register_function` accepts."""

    allowed_with_kernel: CallPredicate
    needs_training_rows: CallPredicate
    default_norm: str
    layout: CoefficientLayout
    relates_features: bool
    fits_rows: bool
    reads: ColumnReading
    is_nonlinear: bool
    selects_features: bool
    expand: Callable[[Call], tuple[Call, ...]]
    is_shift_invariant: bool


REGISTRY: dict[str, dict[str, FunctionDefinition]] = defaultdict(dict)


def register_function[F: Callable[..., Any]](
    category: str, *, name: str | None = None, formula: str = "", **facts: Unpack[FunctionFacts]
) -> Callable[[F], F]:
    """Return a decorator that registers a function in `category`. See `FunctionDefinition` for the arguments."""

    def register(function: F) -> F:
        REGISTRY[category][name or function.__name__] = FunctionDefinition(
            category, name or function.__name__, function, formula, **facts
        )
        return function

    return register


def get_function_names() -> set[str]:
    return {name for definitions in REGISTRY.values() for name in definitions}


def find_definitions(name: str) -> list[FunctionDefinition]:
    """Return the functions called `name` in all categories, those with the most parameters first."""
    definitions = [by_name[name] for by_name in REGISTRY.values() if name in by_name]
    return sorted(definitions, key=lambda definition: -len(definition.signature.parameters))


def get_definition(call: Call, parameter_type: ParameterType) -> FunctionDefinition:
    return REGISTRY[parameter_type.category or ""][call.name]


def iter_arguments(value: object, parameter_type: ParameterType) -> Iterator[tuple[object, str, ParameterType]]:
    """Yield (value, "function.parameter", parameter type) for each argument of a call, recursively."""
    if isinstance(call := unwrap_value(value), Call):
        definition = get_definition(call, parameter_type)
        for parameter, argument in definition.get_given_arguments(call):
            yield argument, f"{call.name}.{parameter}", definition.get_parameter_type(parameter)
            yield from iter_arguments(argument, definition.get_parameter_type(parameter))
