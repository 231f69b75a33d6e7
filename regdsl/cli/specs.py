"""The commands that read a spec alone."""

from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from regdsl.cli.options import Encoding, Settings, SpecPath, check_encoding
from regdsl.cli.settings import find_defined_files, parse_settings, read_spec
from regdsl.common.atomic import open_atomic
from regdsl.io.inputs import convert_to_input, is_array_file, read_input
from regdsl.io.options import ReadOptions
from regdsl.io.tables import read_table
from regdsl.language.parser import parse_syntax, read_text
from regdsl_grammar import format_lines


def check(spec: SpecPath, settings: Settings = None, encoding: Encoding = "utf-8") -> None:
    """Check a spec's syntax, names and arguments, without data."""
    check_encoding(encoding)
    values = parse_settings(settings or ())
    tables = {name: path for name, path in find_defined_files(spec).items() if not is_array_file(path)}
    inputs = {
        name: _read_placeholder(value, encoding) if isinstance(value, Path) else value
        for name, value in (tables | values).items()
    }
    names = [hyperparameter.name for hyperparameter in read_spec(spec, inputs, list(values)).hyperparameters]
    print(f"{spec}: ok" + (f"; cross-validation will choose {', '.join(names)}" if names else ""))


def _read_placeholder(path: Path, encoding: str) -> object:
    """Return a file's value. Encoding documents and categories needs the data, so they give only a shape."""
    if is_array_file(path):
        return read_input(path)
    table = read_table(path, ReadOptions(encoding=encoding, may_lack_header=True))
    is_numeric = all(name in table.column_indices for name in table.names)
    return convert_to_input(table) if is_numeric else np.ones((len(table), len(table.names)))


def fmt(
    spec: SpecPath,
    write: Annotated[bool, typer.Option("--write", "-w", help="Rewrite the file, and print nothing.")] = False,
    only_check: Annotated[bool, typer.Option("--check", help="Exit with 1 if the file would change.")] = False,
) -> None:
    """Print a spec in the standard layout, with its comments."""
    text = read_text(spec)
    formatted = format_lines(parse_syntax(text, str(spec)))
    if only_check:
        if formatted != text:
            typer.echo(f"{spec} is not in the standard layout", err=True)
            raise typer.Exit(1)
    elif not write:
        typer.echo(formatted.encode(), nl=False)
    elif formatted != text:
        with open_atomic(spec) as file:
            file.write(formatted.encode())
