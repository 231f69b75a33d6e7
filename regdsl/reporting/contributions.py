"""What each variable contributes to a fit's predictions: the coefficient table, and the ranking in the summary."""

from dataclasses import dataclass

import numpy as np

from regdsl.common.errors import Error
from regdsl.data.frames.table import generate_names
from regdsl.data.variables import Variable
from regdsl.model.records import FitRecord
from regdsl.reporting.names import find_largest_indices, format_feature_label, format_label, format_output_name
from regdsl.reporting.tables import TextTable, format_number
from regdsl_solvers.common.arrays import Array, Index
from regdsl_solvers.objective.losses import get_loss_type

INTERCEPT = "(intercept)"
IMPORTANCE_MEANING = "the standard deviation of a variable's contribution to the linear predictor"
# The kinds of variables whose features mean something one by one.
ITEMIZED_KINDS = ("text", "array")

# Levels count as merged if their coefficients differ by less than this fraction of the largest.
_MERGE_TOLERANCE = 1e-7
_MAX_TABLE_ROWS = 400


@dataclass(frozen=True)
class Contribution:
    """A variable, or one word of a text, in one output."""

    name: str
    # None for a model file of format 1.
    importance: float | None
    # The coefficient of a single feature, or else a description of the variable's features.
    effect: float | str


def rank_contributions(fit: FitRecord, output: int, max_count: int) -> list[Contribution]:
    """Return the most important contributions to one output. Without statistics, return the largest coefficients."""
    coef = fit.predictor.coef[output]
    statistics = fit.feature_statistics
    importances = np.abs(coef) if statistics is None else np.abs(coef) * statistics.deviations
    # By the index of their first feature, which stands for all.
    whole_variables = {}
    if statistics is not None and statistics.importances:
        for variable in fit.variables:
            if variable.feature_names[1:] and variable.kind not in ITEMIZED_KINDS:
                importances[variable.features] = 0
                importances[variable.start] = statistics.importances[variable.name][output]
                whole_variables[variable.start] = variable

    def describe(index: int) -> Contribution:
        importance = None if statistics is None else importances[index]
        if (variable := whole_variables.get(index)) is None:
            return Contribution(format_feature_label(fit.feature_names, index), importance, coef[index])
        return Contribution(format_label(variable.name), importance, _describe_effect(variable, coef))

    return list(map(describe, find_largest_indices(importances, max_count)))


def _describe_effect(variable: Variable, coef: Array) -> float | str:
    if variable.kind == "numeric":
        return float(coef[variable.start])
    if not variable.levels:
        return variable.kind
    values = coef[variable.value_features]
    low, high = (
        f"{format_number(float(values[index]), 3)} ({format_label(variable.levels[index])})"
        for index in (values.argmin(), values.argmax())
    )
    return f"{describe_levels(values[None])}, from {low} to {high}"


def label_merged_levels(coef: Array) -> Index:
    """Return a number for each column of `coef`, which the levels that are equal in every output share."""
    tolerance = _MERGE_TOLERANCE * np.abs(coef).max()
    order = np.argsort(coef, axis=1)
    ranks = np.zeros(coef.shape, dtype=np.intp)
    is_step = np.diff(np.take_along_axis(coef, order, axis=1)) > tolerance
    np.put_along_axis(ranks, order[:, 1:], np.cumsum(is_step, axis=1), axis=1)
    return np.unique(ranks, axis=1, return_inverse=True)[1].ravel()


def describe_levels(coef: Array) -> str:
    level_count: int = coef.shape[1]
    group_count = int(label_merged_levels(coef).max()) + 1
    return f"{level_count:,} levels" + f" in {group_count:,} group{'s' * (group_count > 1)}" * (
        group_count < level_count
    )


def create_coefficient_columns(fit: FitRecord) -> dict[str, np.ndarray]:
    """Return the columns of `Fit.coef_table`."""
    predictor = fit.predictor
    if predictor.kernel is not None:
        raise Error("a kernel model has no coefficient for each column")
    output_count, feature_count = predictor.coef.shape
    widths = [len(variable.feature_names) for variable in fit.variables]
    features = [*(fit.feature_names or generate_names(feature_count)), INTERCEPT]
    variables = np.array([*(variable.name for variable in fit.variables), INTERCEPT], dtype=object)
    row_counts = None if fit.feature_statistics is None else fit.feature_statistics.row_counts
    importances = np.full((output_count, len(widths)), np.nan) if fit.importances is None else fit.importances
    # Each broadcasts to (outputs, features and the intercept).
    grids = {
        "output": np.array([[format_output_name(name)] for name in predictor.target.outputs], dtype=object),
        "feature": np.array(features, dtype=object),
        "coef": np.column_stack([predictor.coef, predictor.intercept]),
        "variable": variables.repeat([*widths, 1]),
        "row_count": np.array(np.nan) if row_counts is None else np.r_[row_counts, fit.labeled_row_count],
        "importance": np.column_stack([importances.repeat(widths, axis=1), np.full(output_count, np.nan)]),
    }
    if predictor.target.is_single:
        del grids["output"]
    if get_loss_type(predictor.loss).has_log_link:
        with np.errstate(over="ignore"):
            grids["exp_coef"] = np.exp(grids["coef"])
    kept = slice(feature_count if predictor.target.kind == "survival" else None)
    return {name: np.broadcast_to(grid, grids["coef"].shape)[:, kept].flatten() for name, grid in grids.items()}


def tabulate_coefficients(fit: FitRecord) -> TextTable:
    """Return the coefficients of the variables that the model uses, with the most important variable first."""
    columns = create_coefficient_columns(fit)
    is_intercept = columns["variable"] == INTERCEPT
    output_count = len(fit.predictor.coef)
    ranks = np.where(is_intercept, 0, _compute_row_importances(fit, columns))
    rows = find_largest_indices(ranks, _MAX_TABLE_ROWS)
    omitted_count = np.count_nonzero(ranks) - len(rows)
    rows += np.flatnonzero(is_intercept)[:_MAX_TABLE_ROWS].tolist()
    rows.sort(key=lambda row: row * output_count // len(ranks))
    if (columns["variable"] == columns["feature"]).all():
        del columns["feature"]
    names = [name for name in ("output", "variable", "feature") if name in columns]
    cells = [[format_label(text) for text in columns[name][rows]] for name in names]
    numbers = [name for name in ("coef", "exp_coef", "row_count", "importance") if name in columns]
    cells += [[format_number(value) for value in columns[name][rows].tolist()] for name in numbers]
    notes = [
        f"Importance is {IMPORTANCE_MEANING}.",
        "Variables and words without an effect are left out." * bool((ranks[~is_intercept] == 0).any()),
        f"The {omitted_count:,} least important rows are left out." * bool(omitted_count),
    ]
    header = [name.replace("exp_coef", "exp(coef)").replace("row_count", "rows") for name in (*names, *numbers)]
    return TextTable("", header, list(zip(*cells, strict=True)), " ".join(filter(None, notes)), len(names))


def _compute_row_importances(fit: FitRecord, columns: dict[str, np.ndarray]) -> Array:
    """Return the importance of each row's variable or, for a word or an array's entry, its own."""
    sizes = np.abs(columns["coef"])
    if fit.feature_statistics is None:
        return np.asarray(sizes)
    deviations = np.r_[fit.feature_statistics.deviations, 0][: len(sizes) // len(fit.predictor.coef)]
    itemized_names = [variable.name for variable in fit.variables if variable.kind in ITEMIZED_KINDS]
    is_itemized = np.isin(columns["variable"], itemized_names)
    return np.where(is_itemized, sizes * np.resize(deviations, len(sizes)), columns["importance"])
