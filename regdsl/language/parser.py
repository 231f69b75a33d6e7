"""Builds a `Spec` from text, through the same methods and checks as the Python builder."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

from regdsl.common.errors import Error, create_spec_error
from regdsl.language.resolver import NameResolver, parse_syntax
from regdsl.language.spec import Spec
from regdsl_grammar import Span, tree

__all__ = ["parse", "parse_syntax", "read", "read_text"]


def parse(text: str, /, **inputs: object) -> Spec:
    """Parse the text of a spec.

    Parameters
    ----------
    text : str
        The statements, one per line. `file(...)` paths are relative to the working directory.
    **inputs
        Values for the names that the spec does not define. An input also replaces a definition of the same name.

    Returns
    -------
    Spec

    Raises
    ------
    Error
        If the spec is invalid. The message gives the line and column.
    """
    if not isinstance(text, str):
        raise Error(f"parse takes a spec's text, got a {type(text).__name__}; use read for a file")
    return _build_spec(text, "<spec>", Path(), inputs)


def read(path: str | PathLike[str], /, **inputs: object) -> Spec:
    """Read a spec from a file.

    Parameters
    ----------
    path : str or path-like
        A UTF-8 file. `file(...)` paths are relative to its directory.
    **inputs
        Values for the names that the spec does not define. An input also replaces a definition of the same name.

    Returns
    -------
    Spec

    Raises
    ------
    Error
        If the file cannot be read or the spec is invalid.
    """
    return _build_spec(read_text(path), str(path), Path(path).parent, inputs)


def read_text(path: str | PathLike[str]) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except TypeError:
        raise Error(f"read takes a file's path, got a {type(path).__name__}") from None
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 text; save it as UTF-8") from None


def _build_spec(text: str, filename: str, base_directory: Path, inputs: Mapping[str, object]) -> Spec:
    statements = [line.statement for line in parse_syntax(text, filename) if line.statement is not None]
    resolver = NameResolver(statements, base_directory, inputs)
    spec = Spec()
    for statement in statements:
        match statement:
            case tree.Definition(name):
                resolver.resolve_name(name, statement)
            case tree.Directive(keyword, values):
                for node in values:
                    spec = getattr(spec, keyword)(resolver.resolve_value(node), span=node.span)
            case tree.Options(settings):
                for setting in settings:
                    spec = spec.option(setting.span, **{setting.name.lower(): resolver.resolve_value(setting.value)})
            case tree.Constraint():
                spec = spec.constraint(resolver.resolve_rule(statement))
    if spec.loss_call is None:
        cause = "the spec has no loss; add a line such as 'loss squared' or 'loss logistic'"
        raise create_spec_error(cause, Span(filename, text, 0, 1))
    return spec
