"""Loads a spec together with its data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from regdsl.cli.columns import (
    attach_declaration,
    check_loss_options,
    encode_features,
    extract_class_targets,
    extract_keys,
    extract_numeric_targets,
    extract_offsets,
    extract_row_ids,
    extract_survival_targets,
    extract_weights,
    require_target_names,
    select_columns,
    select_variables,
)
from regdsl.cli.edges import add_edge_rules
from regdsl.cli.options import DataOptions
from regdsl.cli.settings import find_defined_files, parse_settings, read_spec
from regdsl.common.errors import Error
from regdsl.data.frames import Columns, Encoded, Table
from regdsl.io.inputs import is_array_file, read_input
from regdsl.io.tables import read_table
from regdsl.language.spec import Spec
from regdsl.training.binding import get_loss_name
from regdsl.training.encoding import learn_columns
from regdsl_solvers.objective.losses import get_loss_type


@dataclass(frozen=True, eq=False)
class Job:
    """The arguments of `fit(job.spec, job.X, job.y, **job.per_row)`, and the table that they come from."""

    spec: Spec
    table: Table
    columns: Columns
    X: Encoded
    # One column for each of `target_names`, with NaN or None where unknown.
    Y: np.ndarray
    target_names: tuple[str, ...]
    # Those of `task`, `sample_weight`, `offset` and `groups` that were given.
    per_row: dict[str, Any]
    options: DataOptions

    @property
    def y(self) -> Encoded:
        return attach_declaration(self.table, self.target_names, self.Y if self.target_names[1:] else self.Y[:, 0])

    @property
    def row_ids(self) -> list[str]:
        return extract_row_ids(self.table, self.options.id)


def load_job(spec_path: Path, options: DataOptions, constraints: Path | None = None, table: Table | None = None) -> Job:
    """Read the spec, and the data unless `table` holds it.

    A spec's input that has the data's columns is unlabeled rows, and is encoded too.
    """
    settings = parse_settings(options.settings or ())
    inputs = find_defined_files(spec_path) | settings
    table = read_table(options.data, options.read_options) if table is None else table
    table = table.declare_categorical(select_columns(table, options.category))
    target_names = require_target_names(table, options)
    names = select_variables(table, options, target_names)
    paths = {name: value for name, value in inputs.items() if isinstance(value, Path)}
    candidates = {name: _find_unlabeled_rows(path, table, names, options) for name, path in paths.items()}
    unlabeled = {name: rows for name, rows in candidates.items() if rows is not None}
    values = dict(settings)
    for name in paths.keys() & settings.keys() - unlabeled.keys():
        values[name] = read_input(paths[name], options.input_read_options)
    # The encoders decide how the tables are read, so the spec is first parsed with a stand-in for unlabeled rows.
    spec = read_spec(spec_path, values | dict.fromkeys(unlabeled, np.ones((1, 1))), list(settings))
    columns = learn_columns(
        spec.features,
        table,
        names,
        required=set(names) if options.features else (),
        documents=select_columns(table, options.text),
        unlabeled=list(unlabeled.values()),
    )
    allows_missing = bool(spec.features)
    if unlabeled:
        values |= {name: encode_features(rows, columns, allows_missing) for name, rows in unlabeled.items()}
        spec = read_spec(spec_path, values, list(settings))
    spec = add_edge_rules(spec, constraints, target_names, options.encoding)
    has_schema = table.has_names or bool(columns.text_names or spec.features)
    X = Encoded(encode_features(table, columns, allows_missing), columns if has_schema else None)
    per_row = {
        "task": extract_keys(table, options.task),
        "groups": extract_keys(table, options.group),
        "sample_weight": extract_weights(table, options.weight),
        "offset": extract_offsets(table, options),
    }
    per_row = {name: values for name, values in per_row.items() if values is not None}
    check_loss_options(spec, options, target_names)
    return Job(spec, table, columns, X, _extract_targets(spec, table, target_names), target_names, per_row, options)


def _extract_targets(spec: Spec, table: Table, names: Sequence[str]) -> np.ndarray:
    loss_type = get_loss_type(get_loss_name(spec))
    if loss_type.is_survival:
        return extract_survival_targets(table, names)
    return extract_class_targets(table, names) if loss_type.classifies else extract_numeric_targets(table, names)


def _find_unlabeled_rows(path: Path, data: Table, names: Sequence[str], options: DataOptions) -> Table | None:
    """Return the table at `path` if its header has at least half of the variables `names`, and otherwise None."""
    if is_array_file(path):
        return None
    read_options = replace(
        options.read_options,
        expected_columns=names,
        text_columns=[name for name in names if name not in data.column_indices],
        stored_format=replace(data.file_format, has_header=True),
        has_header=options.header or None,
    )
    try:
        table = read_table(path, read_options)
    except Error:
        return None  # it may be a matrix with no header; if not, reading it as a matrix reports the cause
    shared_count = sum(name in table for name in names)
    return table if 2 * shared_count >= len(names) or (table.omits_zeros and data.omits_zeros) else None
