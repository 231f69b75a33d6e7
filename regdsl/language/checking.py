"""Checks the arguments of a spec against their parameter types, and normalizes them."""

import re
from collections.abc import Collection
from dataclasses import replace
from math import inf
from typing import Any

import numpy as np

from regdsl.common.errors import create_spec_error
from regdsl.common.predicates import check_in_memory
from regdsl.language.nodes import Call, Named, Node, Tune, unwrap_value
from regdsl.language.registry import ParameterType, get_function_names
from regdsl_grammar import MAX_DEPTH, Span, did_you_mean

MAX_ITEMS = 5_000_000
# As in the grammar, an integer of more than 18 digits becomes a float, since it may overflow int64.
_MIN_INTEGER_AS_FLOAT = 10**18
# Larger integers overflow a float anyway, and `str` may refuse them.
_MAX_CONVERTED_BITS = 2000
_MAX_REPR_LENGTH = 60
# The names that other libraries give to functions of the language.
_SYNONYMS = {"lasso": "l1", "ridge": "l2", "group_lasso": "group", "fused_lasso": "fused", "factor": "categorical"}


def to_snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def match_spelling(name: str, known_names: Collection[str]) -> str:
    """Return the known name that equals `name` up to letter case or camel case, or else `name`."""
    if name in known_names:
        return name
    by_lowercase = {candidate.lower(): candidate for candidate in known_names}
    return by_lowercase.get(name.lower()) or by_lowercase.get(to_snake_case(name), name)


def check_value(
    value: Any, parameter_type: ParameterType, location: str, span: Span | None = None, depth: int = 0
) -> Any:
    """Return `value` in normal form, or raise a `SpecError` if it is not of `parameter_type`.

    `location` names the parameter in error messages, and `depth` is the number of enclosing brackets.
    """
    if isinstance(value, Named):
        return replace(value, value=check_value(value.value, parameter_type, location, span))
    check_in_memory(value)
    value = freeze_value(unwrap_value(value), span, depth)
    if depth >= MAX_DEPTH and (isinstance(value, Tune) or (isinstance(value, Call) and value.get_children())):
        raise create_spec_error(f"brackets may be nested {MAX_DEPTH} deep at most", span)
    if isinstance(value, Call):
        return _check_call(value, parameter_type, location, depth)
    if isinstance(value, str) and value.lower() in parameter_type.choices:
        return value.lower()
    candidates = value.candidates if isinstance(value, Tune) else (value,)
    if not candidates:
        raise create_spec_error(f"{location} has no grid of its own; list the candidates, as in tune(1, 2, 5)", span)
    for candidate in candidates:
        if isinstance(candidate, Node) or not parameter_type.accepts(candidate):
            hint = did_you_mean(candidate, parameter_type.choices) if isinstance(candidate, str) else ""
            raise create_spec_error(
                f"{location} must be {parameter_type.description}, got {_describe_value(candidate)}{hint}", span
            )
    return value


def freeze_value(value: Any, span: Span | None, depth: int = 0) -> Any:
    """Convert lists to tuples recursively, so that the spec is immutable."""
    if isinstance(value, int) and abs(value) >= _MIN_INTEGER_AS_FLOAT:
        if value.bit_length() < _MAX_CONVERTED_BITS:
            return float(str(value))
        return inf if value > 0 else -inf
    if not isinstance(value, list | tuple | range):
        return unwrap_value(value)
    if depth >= MAX_DEPTH or len(value) > MAX_ITEMS:
        raise create_spec_error(f"a list may be nested {MAX_DEPTH} deep and have {MAX_ITEMS:,} items at most", span)
    return tuple(
        freeze_value(item.tolist() if isinstance(item, np.ndarray) else item, span, depth + 1) for item in value
    )


def _describe_value(value: object) -> str:
    if hasattr(value, "shape"):
        return f"an array of shape {value.shape}"
    if isinstance(value, int | float | str | tuple | Node | None):
        return repr(value)[:_MAX_REPR_LENGTH]
    return f"a {type(value).__name__}"


def _describe_unknown_function(call: Call, parameter_type: ParameterType, location: str) -> str:
    """Return the error message for a call of a function that `parameter_type` does not accept."""
    definitions = parameter_type.functions
    expectation = f"{location} must be {parameter_type.description}"
    hint = did_you_mean(call.name, [*definitions, *parameter_type.choices, *call.known_names])
    if (synonym := _SYNONYMS.get(to_snake_case(call.name))) in definitions:
        hint = f"; did you mean '{synonym}'?"
    elif parameter_type.category == "selector" and not hint and not call.get_children():
        hint = f'; for a column, write "{call.name}"'
    if call.name.lower() in get_function_names():
        return f"{expectation}, got '{call.name}'{hint}"
    may_be_input = not call.get_children() and parameter_type.category not in ("loss", "term", "requirement", "encoder")
    if not hint and may_be_input and call.span:
        hint = f"; define it in the spec, or pass it in (--set {call.name}=... or parse(text, {call.name}=...))"
    options = f"; choose from {', '.join(definitions)}" if definitions else ""
    return f"unknown name '{call.name}': {expectation}{hint or options}"


def _check_call(call: Call, parameter_type: ParameterType, location: str, depth: int) -> Any:
    definitions = parameter_type.functions
    name = match_spelling(call.name, [*definitions, *parameter_type.choices])
    if name in parameter_type.choices and not call.get_children():
        return name
    if name not in definitions:
        raise create_spec_error(_describe_unknown_function(call, parameter_type, location), call.span)
    definition = definitions[name]
    keywords = {key: match_spelling(key, definition.signature.parameters) for key in call.settings}
    if len(set(keywords.values())) < len(keywords):
        raise create_spec_error(f"{definition.usage} got an argument twice", call.span)

    def check_argument(key: int | str, value: object) -> object:
        parameter = definition.get_parameter_name(key) if isinstance(key, int) else keywords[key]
        span = call.argument_spans.get(key, call.span)
        if parameter not in definition.signature.parameters:
            problem = f"has no argument '{key}'" if isinstance(key, str) else "got too many arguments"
            hint = did_you_mean(key, definition.signature.parameters) if isinstance(key, str) else ""
            raise create_spec_error(f"{definition.usage} {problem}{hint}", span)
        assert parameter is not None
        if parameter == "columns" and definition.takes_columns and not parameter_type.allows_columns:
            raise create_spec_error(f"{location} takes no 'columns'; give them to the enclosing term", span)
        if value is None and definition.signature.parameters[parameter].default is None:
            return None
        return check_value(value, definition.get_parameter_type(parameter), f"'{parameter}' of {name}", span, depth + 1)

    arguments = tuple(check_argument(index, value) for index, value in enumerate(call.arguments))
    settings = {keywords[key]: check_argument(key, value) for key, value in call.settings.items()}
    try:
        definition.signature.bind(*arguments, **settings)
    except TypeError as error:
        raise create_spec_error(f"{definition.usage}: {error}", call.span) from None
    if any(argument is None for argument in arguments):  # the grammar has no None, so pass the others by keyword
        settings = dict(zip(definition.signature.parameters, arguments, strict=False)) | settings
        arguments = ()
    settings = {key: value for key, value in settings.items() if value is not None}
    return replace(call, name=name, arguments=arguments, settings=settings)
