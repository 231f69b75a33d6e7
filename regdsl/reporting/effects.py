"""Draws each variable's importance, and its effect on the linear predictor."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from regdsl.common.errors import Error
from regdsl.data.variables import Variable, create_unknown_column_error
from regdsl.model.feature_statistics import MAX_EFFECT_COUNT, FeatureStatistics
from regdsl.model.records import FitRecord
from regdsl.reporting import canvas
from regdsl.reporting.canvas import MAX_LABEL_LENGTH, MAX_TICK_LABELS, MUTED_COLOR, NEGATIVE_COLOR, PLAIN_TEXT, Plot
from regdsl.reporting.contributions import IMPORTANCE_MEANING, describe_levels, label_merged_levels
from regdsl.reporting.names import find_largest_indices, format_label, format_output_labels
from regdsl_solvers.common.arrays import Array, Index

_COLUMN_COUNT = 3
_PANEL_WIDTH_INCHES = 3.1
_PANEL_HEIGHT_INCHES = 2.6
_MAX_LEGEND_ENTRIES = 10
_MAX_ITEMS = 14
_MAX_LEVEL_LABELS = 28
_MAX_LEVEL_LENGTH = 16
_CURVE_POINT_COUNT = 200
# The height of the data's distribution, as a fraction of a panel's.
_DISTRIBUTION_HEIGHT = 0.15


def draw_importances(fit: FitRecord) -> Plot:
    importances = _combine_importances(fit)
    indices = find_largest_indices(importances, MAX_TICK_LABELS)
    plot = Plot(height=1.4 + 0.22 * len(indices))
    (panel,) = plot.add_panels()
    panel.barh(range(len(indices)), importances[indices], color=NEGATIVE_COLOR)
    panel.set(xlabel=IMPORTANCE_MEANING, ylim=(len(indices) - 0.4, -0.6))
    canvas.set_tick_labels(panel, "y", [fit.variables[index].name for index in indices])
    if len(indices) < len(importances):
        panel.set_title(_describe_subset(len(indices), importances), fontsize="medium")
    return plot


def draw_effects(fit: FitRecord, names: str | Sequence[str] | None = None) -> Plot:
    """Draw one panel for each of the variables `names`, or else for the most important ones."""
    importances = _combine_importances(fit)
    variables = _select_variables(fit, importances, names)
    column_count = min(len(variables), _COLUMN_COUNT)
    height = _PANEL_HEIGHT_INCHES * ceil(len(variables) / column_count) + 0.6
    plot = Plot(max(_PANEL_WIDTH_INCHES * column_count, canvas.DEFAULT_WIDTH_INCHES), height)
    plot.set_layout_engine("constrained", h_pad=0.1)
    panels = plot.add_panels(len(variables), column_count)
    shared_panels = []
    for panel, variable in zip(panels, variables, strict=True):
        panel.axhline(0, color=MUTED_COLOR, linewidth=0.6, zorder=1)
        panel.tick_params(labelsize="small")
        is_curve = variable.kind in ("numeric", "spline")
        draw = _draw_curve if is_curve else _draw_levels if variable.levels else _draw_items
        lines, remark = draw(panel, fit, variable)
        title = format_label(variable.name, MAX_LABEL_LENGTH)
        panel.set_title(f"{title}\n{remark}" if remark else title, fontsize="medium", **PLAIN_TEXT)
        if draw is not _draw_items:
            shared_panels.append(panel)
    _share_y_limits(shared_panels)
    if 1 < len(lines) <= _MAX_LEGEND_ENTRIES:
        canvas.add_legend(panels[column_count - 1], lines, format_output_labels(fit.predictor.target))
    plot.supylabel("effect on the linear predictor", fontsize="medium")
    if names is None and len(variables) < len(importances):
        plot.suptitle(_describe_subset(len(variables), importances), fontsize="medium")
    return plot


def _get_statistics(fit: FitRecord) -> FeatureStatistics:
    assert fit.feature_statistics is not None
    return fit.feature_statistics


def _combine_importances(fit: FitRecord) -> Array:
    """Return each variable's root mean square importance over the outputs."""
    return np.asarray(
        np.sqrt(np.mean(_get_statistics(fit).compute_importances(fit.variables, fit.predictor.coef) ** 2, 0))
    )


def _describe_subset(count: int, importances: Array) -> str:
    if count >= (used_count := np.count_nonzero(importances)):
        return f"the model uses {used_count:,} of {len(importances):,} variables"
    return f"the most important {count} of {len(importances):,} variables"


def _select_variables(fit: FitRecord, importances: Array, names: str | Sequence[str] | None) -> list[Variable]:
    if names is None:
        count = (
            MAX_EFFECT_COUNT
            if len(importances) <= MAX_EFFECT_COUNT
            else np.clip(np.count_nonzero(importances), 1, MAX_EFFECT_COUNT)
        )
        return [fit.variables[index] for index in np.argsort(-importances, kind="stable")[:count]]
    by_name = {variable.name: variable for variable in fit.variables}
    if not (listed := list(map(str, np.atleast_1d(names)))):
        raise Error("variables must name at least one variable, got an empty list")
    if unknown := [name for name in listed if name not in by_name]:
        raise create_unknown_column_error(unknown[0], list(by_name))
    return [by_name[name] for name in listed]


def _compute_mean_effects(fit: FitRecord, variable: Variable) -> Array:
    return fit.predictor.coef[:, variable.features] @ _get_statistics(fit).means[variable.features]


def _plot_outputs(panel: Axes, x: Array | Index, effects: Array, **style: Any) -> list[Line2D]:
    """Draw one line per column of `effects`. An output has the same color in every call."""
    panel.set_prop_cycle(None)
    if (output_count := effects.shape[1]) == 1:
        style["color"] = NEGATIVE_COLOR
    elif output_count > _MAX_LEGEND_ENTRIES:
        style |= {"color": NEGATIVE_COLOR, "alpha": 0.25, "linewidth": 0.8, "markersize": 2, "rasterized": True}
    return panel.plot(x, effects, **style)


def _draw_distribution(panel: Axes, counts: Array | Index, edges: Array) -> None:
    heights = _DISTRIBUTION_HEIGHT * counts / (counts.max() or 1)
    transform = panel.get_xaxis_transform()
    panel.fill_between(edges, np.r_[heights, 0], step="post", transform=transform, color="#dddddd", lw=0, zorder=0)


def _draw_curve(panel: Axes, fit: FitRecord, variable: Variable) -> tuple[list[Line2D], str]:
    statistics = _get_statistics(fit)
    if variable.name in statistics.histograms:
        counts, edges = statistics.histograms[variable.name]
        _draw_distribution(panel, counts, edges)
        values = np.linspace(edges[0], edges[-1], _CURVE_POINT_COUNT)
    else:
        values = statistics.means[variable.start] + np.array([-2, 2]) * statistics.deviations[variable.start]
        panel.set_xlabel("mean ± 2 standard deviations", fontsize="small")
    means = _compute_mean_effects(fit, variable)
    lines = _plot_outputs(panel, values, fit.compute_effect(variable.name, values) - means)
    panel.locator_params(axis="x", nbins=4)
    if not variable.has_missing_indicator:
        return lines, ""
    missing_effects = fit.compute_effect(variable.name, [np.nan]) - means
    _plot_outputs(panel, values[[0, -1]], missing_effects.repeat(2, axis=0), linestyle=":")
    return lines, "dotted: a missing value"


def _draw_levels(panel: Axes, fit: FitRecord, variable: Variable) -> tuple[list[Line2D], str]:
    """Draw a point for each level, and a segment across adjacent merged levels. Unordered levels sort by effect."""
    coef = fit.predictor.coef[:, variable.features]
    groups = label_merged_levels(coef)
    order = np.arange(len(groups)) if variable.kind == "ordinal" else np.argsort(groups, kind="stable")
    effects = coef.T[order] - _compute_mean_effects(fit, variable)
    positions = np.arange(len(order))
    _draw_distribution(panel, _get_statistics(fit).means[variable.features][order], np.arange(len(order) + 1) - 0.5)
    breaks = np.flatnonzero(np.diff(groups[order])) + 1
    segments = np.insert(np.c_[positions, effects], breaks, np.nan, axis=0)
    _plot_outputs(panel, segments[:, 0], segments[:, 1:], linewidth=3, solid_capstyle="round")
    lines = _plot_outputs(panel, positions, effects, linestyle="", marker="o", markersize=4)
    level_names = [*variable.levels, *["(missing)"] * variable.has_missing_indicator]
    _label_positions(panel, [level_names[index] for index in order])
    return lines, describe_levels(coef) if len(breaks) < len(order) - 1 else ""


def _draw_items(panel: Axes, fit: FitRecord, variable: Variable) -> tuple[list[Line2D], str]:
    """Draw the coefficients of the words, entries or products that contribute most."""
    coef = fit.predictor.coef[:, variable.features]
    importances = np.linalg.norm(coef, axis=0) * _get_statistics(fit).deviations[variable.features]
    indices = sorted(find_largest_indices(importances, _MAX_ITEMS) or [0], key=lambda index: coef[0, index])
    lines = _plot_outputs(panel, np.arange(len(indices)), coef.T[indices], linestyle="", marker="o", markersize=4)
    _label_positions(panel, [variable.feature_names[index].removeprefix(f"{variable.name}:") for index in indices])
    return lines, f"coefficients of {len(indices)} of {coef.shape[1]:,} features"


def _label_positions(panel: Axes, names: Sequence[str]) -> None:
    ticks = range(0, len(names), ceil(len(names) / _MAX_LEVEL_LABELS))
    labels = [format_label(names[index], _MAX_LEVEL_LENGTH) for index in ticks]
    is_crowded = len(labels) * (max(map(len, labels)) + 1) > 2 * _MAX_LEVEL_LENGTH
    size = "x-small" if len(labels) > _MAX_ITEMS else "small"
    panel.set_xticks(ticks, labels, rotation=90 * is_crowded, fontsize=size, **PLAIN_TEXT)
    panel.set_xlim(-0.5, len(names) - 0.5)


def _share_y_limits(panels: Sequence[Axes]) -> None:
    """Give the panels one scale, with room for the data's distribution below the lowest effect."""
    if panels:
        limits = np.array([panel.get_ylim() for panel in panels])
        for panel in panels:
            panel.set_ylim(limits.max() - np.ptp(limits) / (1 - _DISTRIBUTION_HEIGHT), limits.max())
