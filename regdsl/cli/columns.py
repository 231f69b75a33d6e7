"""Extracts from a table the columns that the options name. An error gives the cell's location in the file."""

from collections.abc import Sequence

import numpy as np

from regdsl.cli.options import DataOptions
from regdsl.common.errors import Error, warn
from regdsl.data.dataset import IMPUTE_ADVICE, find_invalid_entry
from regdsl.data.frames import Columns, Encoded, Table
from regdsl.data.frames.numerals import is_missing_mark, is_word
from regdsl.data.frames.summary import summarize_column
from regdsl.data.frames.table import cast_to_integers_if_exact
from regdsl.data.frames.text_column import TextColumn
from regdsl.io.options import expand_selections
from regdsl.language.spec import Spec
from regdsl.training.binding import get_loss_name
from regdsl_solvers.common.arrays import AnyMatrix, Array, Mask, to_dense
from regdsl_solvers.objective.losses import get_loss_type


def select_columns(table: Table, selections: Sequence[str] | None) -> list[str]:
    """Return the columns that names, lists `a,b` and ranges `a:z` stand for."""
    if not selections:
        return []
    names = expand_selections(table.all_names, selections)
    table.require_columns(names)
    return names


def find_target_names(table: Table, options: DataOptions) -> list[str]:
    if table.target_names and options.target in (None, ["y"], ["Y"]) and (options.target or [""])[0] not in table.names:
        return list(table.target_names)
    return select_columns(table, options.target)


def require_target_names(table: Table, options: DataOptions) -> tuple[str, ...]:
    if not (names := find_target_names(table, options)):
        raise Error(f"name the column to predict with --target; {table.source} has {table.format_names()}")
    return tuple(names)


def select_variables(table: Table, options: DataOptions, target_names: Sequence[str]) -> list[str]:
    """Return the columns of --features and --text, or else all, without those that have another role."""
    table.require_columns(options.role_names)
    excluded = {*target_names, *options.role_names, *select_columns(table, options.drop)}
    document_names = select_columns(table, options.text)
    if conflicts := excluded.intersection(document_names):
        raise Error(f"the column {min(conflicts)!r} is given to --text and to another option")
    if options.features:
        candidates = list(dict.fromkeys([*select_columns(table, options.features), *document_names]))
    else:
        candidates = list(table.names)
        excluded.update(table.target_names)
    if not (names := [name for name in candidates if name not in excluded]):
        raise Error(f"{table.source} has no column left to be a feature")
    return names


def encode_features(table: Table, columns: Columns, optional: Mask | bool = False) -> AnyMatrix:
    """Return the table's features, of which only the `optional` ones may be missing."""
    X = columns.encode(table)
    if (entry := find_invalid_entry(X, optional)) is not None:
        row, feature = entry
        cause = "missing (empty or NaN)" if np.isnan(X[row, feature]) else "infinite or too large"
        location = table.describe_cell(row, columns.feature_names[feature])
        advice = f"; {IMPUTE_ADVICE}" if np.isnan(X[row, feature]) else ""
        raise Error(f"{location}: the value is {cause}; correct it, or leave the column out with --drop{advice}")
    return X


def extract_numeric_targets(table: Table, names: Sequence[str]) -> Array:
    """Return one column per target, with NaN where unknown."""
    Y = to_dense(table.to_matrix(names))
    if Y.shape[1] != len(names):
        raise Error(f"{table.source}: a target column must hold one value per row, not an array")
    for name, values in zip(names, Y.T, strict=True):
        _check_cells(table, name, np.isinf(values), "infinite")
    return Y


def extract_class_targets(table: Table, names: Sequence[str]) -> np.ndarray:
    """Return one column per target, with NaN or None where unknown: numbers, unless that would change a class."""
    if all(_has_numeric_classes(table, name, keeps_booleans=len(names) == 1) for name in names):
        return cast_to_integers_if_exact(extract_numeric_targets(table, names))
    return np.column_stack([extract_class_names(table, name) for name in names])


def _has_numeric_classes(table: Table, name: str, *, keeps_booleans: bool) -> bool:
    cells = table.cells.get(name)
    if cells is None or (isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf"):
        return True
    if name not in table.column_indices:
        return False
    values = [value for value in table.to_text(name).values if not is_missing_mark(value)]
    has_booleans = any(value.isalpha() for value in values)
    has_codes = any(_is_code(value) for value in values)
    return not has_codes and not (has_booleans and keeps_booleans)


def _is_code(text: str) -> bool:
    """Return whether a number would lose digits of `text`: leading zeros, or more than a float64 holds."""
    return text.isdecimal() and text != f"{float(text):.0f}"


def extract_class_names(table: Table, name: str) -> np.ndarray:
    """Return a column of classes as strings. Unless it is declared categorical, a mark such as NA is unknown."""
    column = table.to_text(name)
    if name in table.declared_levels:
        return column.to_array()
    if marks := list(filter(is_missing_mark, column.values)):
        warn(f"{table.source}, column {name!r}: {marks[0]!r} is an unknown label; if it is a class, pass --category")
    if any(map(is_word, column.values)) and (summary := summarize_column(table, name)):
        summary.check_damaged_numbers("correct it, or leave it empty if the label is unknown")
    classes = (None if value in marks else value for value in column.values)
    return TextColumn.from_codes(classes, column.codes).to_array()


def attach_declaration(table: Table, names: Sequence[str], values: np.ndarray) -> Encoded:
    """Return classes or tasks together with their column names, and whether those are declared categorical."""
    levels = {name: table.declared_levels[name] for name in names if name in table.declared_levels}
    return Encoded(values, Columns(tuple(names), levels))


def extract_finite_numbers(table: Table, name: str | None) -> Array | None:
    """Return a column of offsets or weights."""
    if name is None:
        return None
    values = table.to_numbers(name)
    _check_cells(table, name, np.isnan(values), "missing")
    _check_cells(table, name, np.isinf(values), "infinite")
    return values


def extract_weights(table: Table, name: str | None) -> Array | None:
    if (weights := extract_finite_numbers(table, name)) is not None:
        _check_cells(table, str(name), weights < 0, "negative, which a weight cannot be")
    return weights


def extract_offsets(table: Table, options: DataOptions) -> Array | None:
    """Return the column of --offset plus the logarithm of that of --exposure, or None if neither is given."""
    offsets = extract_finite_numbers(table, options.offset)
    if (exposures := extract_finite_numbers(table, options.exposure)) is None:
        return offsets
    _check_cells(table, str(options.exposure), exposures <= 0, "0 or negative, which an exposure cannot be")
    return np.log(exposures) if offsets is None else offsets + np.log(exposures)


def check_loss_options(spec: Spec, options: DataOptions, target_names: Sequence[str]) -> None:
    """Raise an `Error` if --exposure or --target does not suit the spec's loss."""
    loss_name = get_loss_name(spec)
    loss_type = get_loss_type(loss_name)
    if options.exposure and not loss_type.has_log_link:
        raise Error(f"--exposure needs a loss with a log link, such as poisson or tweedie, got the {loss_name} loss")
    if loss_type.is_survival and len(target_names) != 2:
        raise Error(f"the {loss_name} loss takes two columns, as in --target TIME,EVENT, got {','.join(target_names)}")


def extract_survival_targets(table: Table, names: Sequence[str]) -> Array:
    """Return the columns of times and events, with NaN where unknown."""
    Y = extract_numeric_targets(table, names)
    times, events = Y.T
    is_invalid = ~(np.isin(events, (0, 1)) | np.isnan(events))
    _check_cells(table, names[1], is_invalid, "neither 1 (an event) nor 0 (censored); the order is --target TIME,EVENT")
    _check_cells(table, names[0], times < 0, "negative, which a survival time cannot be")
    return Y


def extract_keys(table: Table, name: str | None) -> Encoded | None:
    """Return tasks or groups: integers if every cell spells one, so that they sort by value, and otherwise strings."""
    if name is None:
        return None
    column = table.to_text(name)
    _check_cells(table, name, column.codes < 0, "missing")
    values = np.array(column.values, dtype=object)
    integers = [text.removesuffix(".0") for text in column.values]
    if all(text.removeprefix("-").isdecimal() and text == str(int(text)) for text in integers):
        values = np.array(list(map(int, integers)))
    return attach_declaration(table, [name], values[column.codes])


def extract_row_ids(table: Table, name: str | None) -> list[str]:
    """Return each row's name in outputs: its cell under --id, or else its index."""
    if name is None:
        return list(map(str, range(len(table))))
    return [text or "" for text in table.to_text(name).to_array()]


def _check_cells(table: Table, name: str, invalid_mask: Mask, description: str) -> None:
    if invalid_mask.any():
        raise Error(f"{table.describe_cell(int(np.argmax(invalid_mask)), name)}: the value is {description}")
