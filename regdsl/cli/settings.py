"""Reads a spec with the inputs that `--set NAME=VALUE` gives it."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from itertools import chain
from pathlib import Path

from regdsl.common.errors import Error
from regdsl.language.nodes import tune
from regdsl.language.parser import parse_syntax, read, read_text
from regdsl.language.spec import Spec
from regdsl_grammar import did_you_mean, tree


def parse_settings(settings: Sequence[str]) -> dict[str, object]:
    """Return each name's value. A file is returned as its `Path`, unread."""
    values: dict[str, object] = {}
    for setting in settings:
        name, equals, text = (part.strip() for part in setting.partition("="))
        if not (name and equals and text):
            raise Error(f"--set takes NAME=VALUE, got {setting!r}")
        if name in values:
            raise Error(f"--set gives '{name}' twice")
        values[name] = _parse_value(text)
    return values


def _parse_value(text: str) -> object:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if candidates := re.fullmatch(r"tune\((.*)\)", text):
        return tune(*(_parse_value(part.strip()) for part in candidates[1].split(",")))
    for parser in (int, float, json.loads):
        try:
            return _convert_lists_to_tuples(parser(text))
        except ValueError:
            continue
    return Path(text) if Path(text).suffix or Path(text).exists() else text


def _convert_lists_to_tuples(value: object) -> object:
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list) else value


def _parse_spec_syntax(path: Path) -> list[tree.Line]:
    if path.is_fifo():  # it is read more than once
        raise Error(f"{path} is a pipe; save the spec as a file")
    return parse_syntax(read_text(path), str(path))


def find_defined_files(spec_path: Path) -> dict[str, Path]:
    """Return the path in each of the spec's definitions `NAME = file("...")`."""
    paths = {}
    for line in _parse_spec_syntax(spec_path):
        match line.statement:
            case tree.Definition(name, value) if path := _find_file_path(value, spec_path):
                paths[name] = path
    return paths


def _find_file_path(node: object, spec_path: Path) -> Path | None:
    match node:
        case tree.Call(name, (tree.Literal(str(file)),)) if name.lower() == "file":
            return spec_path.parent / file
    return None


def list_spec_files(spec_path: Path, settings: Sequence[str] | None) -> list[Path]:
    """Return the spec's path, and every path that `--set` or a `file(...)` anywhere in the spec may read."""
    nodes = list(_walk_syntax(_parse_spec_syntax(spec_path)))
    values = parse_settings(settings or ()).values()
    paths = [spec_path, *(value for value in values if isinstance(value, Path))]
    if any(isinstance(node, tree.Call) and node.name.lower() == "file" for node in nodes):
        # The argument may be a name that stands for a string.
        strings = [node.value for node in nodes if isinstance(node, tree.Literal)] + list(values)
        paths += [spec_path.parent / text for text in strings if isinstance(text, str)]
    return paths


def find_used_names(spec_path: Path) -> set[str]:
    """Return every name that the spec reads. `Spec.names` lacks those inside lists, candidates and rules."""
    return {node.name for node in _walk_syntax(_parse_spec_syntax(spec_path)) if isinstance(node, tree.Name)}


def read_spec(path: Path, inputs: Mapping[str, object], set_names: Sequence[str]) -> Spec:
    """Return the spec, which must use each of `set_names`: a misspelled one would silently change nothing."""
    spec = read(path, **inputs)
    used_names = find_used_names(path) if set_names else set()
    for name in set_names:
        if name not in used_names:
            raise Error(f"--set {name}: {path} does not use that name{did_you_mean(name, used_names)}")
    return spec


def _walk_syntax(node: object) -> Iterator[object]:
    """Yield every node of a syntax tree."""
    if isinstance(node, list | tuple):
        yield from chain.from_iterable(map(_walk_syntax, node))
    elif is_dataclass(node):
        yield node
        yield from _walk_syntax([getattr(node, field.name) for field in fields(node)])
