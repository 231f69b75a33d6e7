"""A directory of Parquet files as DATA, which Dask processes in blocks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from regdsl.api.results import Fit
from regdsl.cli.columns import require_target_names, select_variables
from regdsl.cli.edges import add_edge_rules
from regdsl.cli.options import DataOptions
from regdsl.cli.settings import parse_settings, read_spec
from regdsl.common.errors import Error
from regdsl.data.frames import Table
from regdsl.io.inputs import read_input
from regdsl.io.options import ReadOptions


def is_directory_input(options: DataOptions, scheduler: str | None) -> bool:
    if scheduler is not None and not options.data.is_dir():
        raise Error(f"--scheduler needs a directory of Parquet files, and {options.data} is not a directory")
    return options.data.is_dir()


def read_directory_header(directory: Path, options: ReadOptions) -> Table:
    """Return a table of the directory's columns, spelled as in `options`, with no rows."""
    from regdsl.cli.cluster import read_directory

    names = list(read_directory(directory).columns)
    return Table.from_matrix(str(directory), names, np.empty((0, len(names)))).match_names(options.mentioned_names)


def fit_directory(
    spec_path: Path, options: DataOptions, constraints: Path | None, arguments: Mapping[str, Any], scheduler: str | None
) -> tuple[Fit, tuple[str, ...]]:
    """Return the model and the names of its targets. `arguments` are passed to `regdsl.fit`."""
    from regdsl.cli.cluster import fit_on_cluster

    for name in ("text", "category"):
        if getattr(options, name):
            raise Error(f"--{name} does not work on a directory of Parquet files")
    table = read_directory_header(options.data, options.read_options)
    settings = parse_settings(options.settings or ())
    inputs = {
        name: read_input(value, options.input_read_options) if isinstance(value, Path) else value
        for name, value in settings.items()
    }
    target_names = require_target_names(table, options)
    spec = add_edge_rules(read_spec(spec_path, inputs, list(settings)), constraints, target_names, options.encoding)
    variable_names = select_variables(table, options, target_names)
    return fit_on_cluster(spec, options, variable_names, target_names, arguments, scheduler), target_names
