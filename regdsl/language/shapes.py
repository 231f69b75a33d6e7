"""Supplies the shape of an image to the functions whose sizes a spec leaves out."""

from dataclasses import replace

from regdsl.language.nodes import Call, unwrap_value
from regdsl.language.registry import ParameterType, get_definition
from regdsl.language.spec import TERM, Spec


def with_default_shape(spec: Spec, shape: tuple[int, ...]) -> Spec:
    """Return the spec with `shape` as the sizes of each term or operator on all coefficients that has none."""
    penalties = (replace(penalty, term=_add_sizes(penalty.term, TERM, shape)) for penalty in spec.penalties)
    return replace(spec, penalties=tuple(penalties))


def _add_sizes[T](value: T, parameter_type: ParameterType, shape: tuple[int, ...]) -> T | Call:
    call = unwrap_value(value)
    if not isinstance(call, Call):
        return value
    definition = get_definition(call, parameter_type)
    if definition.layout == "operands":

        def convert(name: str | None, argument: object) -> object:
            argument_type = definition.get_parameter_type(name or "")
            return _add_sizes(argument, argument_type, shape) if argument_type.category == "operator" else argument

        arguments = (convert(definition.get_parameter_name(index), each) for index, each in enumerate(call.arguments))
        settings = {name: convert(name, each) for name, each in call.settings.items()}
        return replace(call, arguments=tuple(arguments), settings=settings)
    if definition.layout != "axes":
        return value
    parameters = definition.signature.parameters.values()
    leading = [parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]
    if len(call.arguments) > len(leading):
        return value
    bound = definition.bind(call)
    settings = {name: each for name, each in call.settings.items() if name not in leading}
    return replace(call, arguments=(*(bound[name] for name in leading), *shape), settings=settings)
