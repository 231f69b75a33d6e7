"""Reads new rows under a model's schema."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from regdsl.api.results import Fit
from regdsl.cli.columns import (
    encode_features,
    extract_class_names,
    extract_keys,
    extract_numeric_targets,
    extract_offsets,
    extract_survival_targets,
    extract_weights,
    find_target_names,
    select_variables,
)
from regdsl.cli.options import DataOptions
from regdsl.common.errors import Error, warn
from regdsl.data.frames import Columns, Table
from regdsl.data.frames.text_column import is_unknown
from regdsl.io.answers import parse_binary_labels
from regdsl.io.options import ReadOptions, find_header_columns, is_total_label
from regdsl.io.tables import read_table
from regdsl.reporting.names import format_list
from regdsl_solvers.common.arrays import AnyMatrix
from regdsl_solvers.objective.losses import get_loss_type

_OFFSET_ROLES = ("offset", "exposure")


def create_read_options(model: Fit, options: DataOptions, target_names: Sequence[str] = ()) -> ReadOptions:
    """Return the options under which a file's columns get the types that they had in training."""
    columns = model.columns or Columns((), has_names=False)
    target = model.predictor.target
    key_names = [name for role, name in columns.roles.items() if role not in _OFFSET_ROLES]
    all_levels = [
        *columns.levels.values(),
        *(levels for levels in (target.classes, target.tasks) if levels is not None),
    ]
    given = options.read_options
    return replace(
        given,
        expected_columns=[*given.expected_columns, *columns.names, *columns.roles.values()],
        text_columns=[*given.text_columns, *columns.text_names, *key_names],
        label_columns=[*given.label_columns, *target_names],
        may_lack_header=model.columns is None,
        keeps_total_row=any(is_total_label(str(level)) for levels in all_levels for level in levels),
        stored_format=columns.file_format,
    )


def add_stored_roles(options: DataOptions, model: Fit, table: Table) -> DataOptions:
    """Complete `options` with the roles that the model was fitted with. New rows need not have identifiers."""
    if options.settings:
        raise Error("a fitted model takes no --set; its spec's inputs were fixed when it was fitted")
    roles: dict[str, Any] = model.columns.roles if model.columns else {}
    if len(stored := roles.keys() & _OFFSET_ROLES) == 1 and (options.offset or options.exposure):
        roles = {role: name for role, name in roles.items() if role not in stored}  # the given one replaces it
    defaults = {
        role: name for role, name in roles.items() if not getattr(options, role) and (role != "id" or name in table)
    }
    return replace(options, **defaults)


def extract_inputs(model: Fit, table: Table, options: DataOptions) -> tuple[AnyMatrix, dict[str, Any]]:
    """Return X, and the `task` and `offset` arguments of a prediction."""
    if model.predictor.target.tasks is not None and options.task is None:
        raise Error("this model was fitted with tasks; name their column with --task")
    if model.has_offset and options.offset is None and options.exposure is None:
        raise Error("this model was fitted with an offset; name its column with --offset or --exposure")
    if options.exposure and not get_loss_type(model.predictor.loss).has_log_link:
        raise Error(f"--exposure needs a loss with a log link, but this model has the {model.predictor.loss} loss")
    per_row = {"task": extract_keys(table, options.task), "offset": extract_offsets(table, options)}
    columns = model.columns
    if columns is None or (not columns.has_names and table.has_names and not set(columns.names) <= set(table.names)):
        names = tuple(_select_by_position(table, options, len(columns.names) if columns else model.input_count))
        table = replace(table, names=names)
        columns = columns or Columns(names)
    elif table.omits_zeros:
        table = _apply_index_base(table, columns.file_format.index_base, options)
    encoding = model.predictor.encoding
    return encode_features(table, columns, encoding.optional_mask if encoding else False), per_row


def _select_by_position(table: Table, options: DataOptions, width: int) -> list[str]:
    """Return the `width` columns that a model without column names takes."""
    names = select_variables(table, options, find_target_names(table, options))
    if table.omits_zeros and len(names) < width:
        if table.file_format.index_base == 1 and options.index_base is None:
            raise Error(
                f"{table.source} has neither index 0 nor index {width}, so it may be zero-based or one-based; "
                "pass --index-base 0 or --index-base 1"
            )
        return [str(int(names[0]) + index) for index in range(width)]
    if len(names) == width + 1 and "y" in names:
        names.remove("y")
    if len(names) != width:
        raise Error(
            f"the model takes {width:,} columns by position, as it has no names for them, but {table.source} has "
            f"{len(names):,}; choose them with --features or --drop"
        )
    return names


def _apply_index_base(table: Table, model_base: int | None, options: DataOptions) -> Table:
    """Return an svmlight table with the indices of the model's training file."""
    if model_base is None:
        return table
    if options.index_base is not None:
        return table.rename({name: str(int(name) - options.index_base + model_base) for name in table.names})
    if table.file_format.index_base == 0 and model_base == 1:
        raise Error(
            f"{table.source} has index 0, but the training file was read as one-based; if that was zero-based too, "
            "fit with --index-base 0, and otherwise predict with it"
        )
    return table


def read_test_rows(model: Fit, options: DataOptions, path: Path, target_names: tuple[str, ...]) -> dict[str, Any]:
    """Return the arguments of `Fit.score` for a file of held-out rows."""
    table = read_table(path, create_read_options(model, options, target_names))
    # Held-out rows may lack the columns that only training and outputs use.
    absent: dict[str, Any] = {role: None for role in ("group", "id", "weight") if getattr(options, role) not in table}
    return extract_labeled_rows(model, table, replace(options, **absent), target_names)


def extract_labeled_rows(model: Fit, table: Table, options: DataOptions, target_names: Sequence[str]) -> dict[str, Any]:
    """Return the arguments `X`, `y`, `task`, `offset` and `sample_weight`."""
    table = table.declare_categorical(find_header_columns(table.all_names, options.category or ()))
    X, per_row = extract_inputs(model, table, options)
    Y = _extract_test_targets(model, table, target_names)
    y = Y if target_names[1:] or model.predictor.target.is_matrix else Y[:, 0]
    return {"X": X, "y": y, "sample_weight": extract_weights(table, options.weight), **per_row}


def _extract_test_targets(model: Fit, table: Table, names: Sequence[str]) -> np.ndarray:
    if model.predictor.target.kind == "survival":
        return extract_survival_targets(table, names)
    classes = None if model.classes is None else model.classes.tolist()
    if classes == [0, 1]:
        return parse_binary_labels(table, names)  # as --answers reads the training labels
    if classes is None or not isinstance(classes[0], str):
        return extract_numeric_targets(table, names)
    Y = np.column_stack([extract_class_names(table, name) for name in names])
    for name, values in zip(names, Y.T, strict=True):
        unseen_mask = (model.predictor.target.encode_classes(values) < 0) & ~is_unknown(values)
        if unseen_mask.any():
            row = int(np.argmax(unseen_mask))
            location = table.describe_cell(row, name)
            warn(f"{location}: {values[row]!r} is none of the classes {format_list(classes)}, and counts as wrong")
    return Y
