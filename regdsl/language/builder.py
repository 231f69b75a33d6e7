"""The objects behind `regdsl.l1`, `regdsl.compress` and the other functions of the Python builder."""

import inspect

from regdsl.language.nodes import Call
from regdsl.language.registry import find_definitions


def create_builder_function(name: str) -> Call:
    """Return a call of `name` without arguments, which `help` and `inspect.signature` describe as that function.

    If several categories share the name, the signature is the longest one and the docstring covers them all.
    """
    signature = find_definitions(name)[0].signature
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    call = Call(name)
    vars(call).update(__name__=name, __doc__=format_help(name), __signature__=inspect.Signature(parameters))
    return call


def format_help(name: str) -> str:
    """Return the usage, category and docstring of each function called `name`."""
    return "\n\n".join(
        f"{definition.usage}  [{definition.category}]\n\n{definition.docstring}"
        for definition in find_definitions(name)
    )
