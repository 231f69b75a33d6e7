"""The plots of a fit and of a regularization path."""

from collections.abc import Callable
from functools import partial
from math import ceil, prod
from typing import Any

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from regdsl.common.errors import Error
from regdsl.common.predicates import is_graph
from regdsl.language.parameter_types import is_integer
from regdsl.model.records import FitRecord, PathRecord
from regdsl.reporting import names
from regdsl.reporting.canvas import MUTED_COLOR, PLAIN_TEXT, POSITIVE_COLOR, Plot, add_legend, set_x_scale
from regdsl.reporting.coefficients import AxisLabels, draw_coefficients
from regdsl.reporting.effects import draw_effects, draw_importances
from regdsl.reporting.outline import Compression, Layout, Outline
from regdsl.reporting.predictions import draw_denoised, draw_survival
from regdsl.reporting.relations import draw_covariance, draw_graph, draw_matrix
from regdsl_grammar import did_you_mean
from regdsl_solvers.common.arrays import Array

_MAX_PATH_LINES = 1000
_MAX_LEGEND_ENTRIES = 10
# A path with fewer strengths than this gets a marker at each.
_MIN_UNMARKED_POINTS = 10
_DENOISE_KEYS = ("observed", "denoised")
VARIABLE_PLOTS = ("importance", "effects")
_UNAVAILABLE_REASONS = {
    "coef": "a kernel's features have no order or names",
    "cv": "nothing was tuned",
    **dict.fromkeys(VARIABLE_PLOTS, "a kernel model and a model file of format 1 have no statistics of the variables"),
}


def plot_fit(fit: FitRecord, what: str = "coef", shape: Any = None, variables: Any = None) -> Figure:
    if variables is not None and what != "effects":
        raise Error(f"variables applies to the plot 'effects' only, got {what!r}")
    if what in (plotters := collect_plotters(fit, shape)):
        return plotters[what]() if variables is None else draw_effects(fit, variables)
    hint = f": {_UNAVAILABLE_REASONS[what]}" if what in _UNAVAILABLE_REASONS else did_you_mean(str(what), plotters)
    raise Error(f"this fit has no plot {what!r}{hint}; available plots: {', '.join(plotters) or 'none'}")


def collect_plotters(fit: FitRecord, shape: Any = None) -> dict[str, Callable[[], Plot]]:
    """Return a function that draws each available plot, by the plot's name."""
    feature_count = fit.shape[1]
    layout = infer_layout(fit) if shape is None else _validate_shape(shape, feature_count)
    outputs = names.format_output_labels(fit.predictor.target)
    plotters: dict[str, Callable[[], Plot]] = {}
    if fit.feature_statistics is not None and "denoised" not in fit.structure:
        plotters |= {"importance": partial(draw_importances, fit), "effects": partial(draw_effects, fit)}
    if "denoised" in fit.structure and shape is None:
        plotters["coef"] = partial(draw_denoised, *(_arrange(fit.structure[name], layout) for name in _DENOISE_KEYS))
    elif fit.predictor.kernel is None:
        plotters["coef"] = partial(draw_coefficients, fit.predictor.coef, outputs, fit.feature_names, layout)
    if fit.cv:
        plotters["cv"] = partial(_draw_validation_curves, fit)
    if fit.predictor.baselines:
        plotters["survival"] = partial(draw_survival, fit.predictor.baselines, outputs)
    for name, value in fit.structure.items():
        if name.startswith(("mask", *_DENOISE_KEYS)):
            continue
        if is_graph(value):
            plotters[name] = partial(draw_graph, value)
        elif "covariance" in name and len(getattr(value, "shape", ())) == 2:
            features = fit.feature_names if value.shape[1] == feature_count else None
            is_of_tasks = name.startswith("task")
            plotters[name] = partial(draw_covariance, value, outputs if is_of_tasks else features, clusters=is_of_tasks)
        elif isinstance(value, np.ndarray) and value.size and (value.ndim == 2 or name.startswith("Pw")):
            plotters[name] = partial(_draw_structure_array, fit, name, np.atleast_2d(value), layout)
    return plotters


def infer_layout(fit: FitRecord) -> Layout | None:
    """Return the layout of the spec, unless it covers only some of the features."""
    feature_count = fit.shape[1]
    if (mask := fit.structure.get("mask")) is not None:
        return Layout(mask.shape, mask=mask) if np.count_nonzero(mask) == feature_count else None
    layout = Outline(fit.spec).infer_layout(feature_count)
    return layout if layout is not None and prod(layout.shape) == feature_count else None


def _arrange(values: Array, layout: Layout | None) -> Array:
    """Return `values` in the shape of `layout`, unless they have several axes already."""
    return values if layout is None or values.ndim > 1 else layout.arrange(values[None])[0]


def _validate_shape(shape: Any, feature_count: int) -> Layout:
    if isinstance(shape, np.ndarray) and shape.dtype == bool:
        if (pixel_count := np.count_nonzero(shape)) != feature_count:
            raise Error(f"the mask must have a true pixel for each of {feature_count:,} features, got {pixel_count:,}")
        return Layout(shape.shape, mask=shape)
    sizes = tuple(np.ravel(shape).tolist())
    if not sizes or not all(is_integer(size, 1) for size in sizes) or prod(sizes) != feature_count:
        raise Error(f"shape must be positive integers whose product is the {feature_count:,} features, got {shape!r}")
    return Layout(tuple(map(int, sizes)))


def _draw_structure_array(fit: FitRecord, name: str, values: Array, layout: Layout | None) -> Plot:
    """Draw `fit.structure[name]`. The prefix of `name` determines the meaning of the axes."""
    outputs = names.format_output_labels(fit.predictor.target)
    row_count, width = values.shape
    if name.startswith("Pw"):
        operator = Outline(fit.spec).compressions.get(name, Compression("P", is_local=False))
        keeps_layout = layout is not None and width == fit.shape[1]
        # A difference is named after the last of its features.
        features = fit.feature_names[-width:] if fit.feature_names and operator.is_local else None
        labels = AxisLabels(f"{operator.text}·w", "feature" if operator.is_local else f"row of {operator.text}")
        return draw_coefficients(values, outputs, features, layout if keeps_layout else Layout((width,)), labels)
    if name.startswith("reduction_coef"):
        return draw_coefficients(values, outputs, [f"ψ{k + 1}" for k in range(width)], None)
    columns_are_features = width == fit.shape[1] and fit.predictor.kernel is None
    if name.startswith(("reduction", "shared_directions")) and columns_are_features:
        return draw_coefficients(values, [f"direction {k + 1}" for k in range(row_count)], fit.feature_names, layout)
    return draw_matrix(values, None, outputs if name == "code" and width == len(outputs) else None)


def _draw_validation_curves(fit: FitRecord) -> Plot:
    column_count = min(len(fit.cv), 2)
    plot = Plot(height=3.2 * ceil(len(fit.cv) / column_count))
    for panel, (name, curve) in zip(plot.add_panels(len(fit.cv), column_count), fit.cv.items(), strict=True):
        order = np.argsort(curve.values)
        values, scores, errors = (array[order] for array in (curve.values, curve.scores, curve.errors))
        chosen = fit.chosen[name]
        if values.dtype.kind == "U":
            panel.errorbar(values, scores, errors, fmt="o", capsize=4)
            panel.margins(x=0.5)
            position = float(values.tolist().index(names.format_choice(chosen)))
        else:
            (line,) = panel.plot(values, scores, marker=".")
            color = line.get_color()
            panel.fill_between(values, scores - errors, scores + errors, color=color, alpha=0.15, linewidth=0)
            set_x_scale(panel, values[0], values[-1])
            position = float(chosen)
        panel.axvline(position, color=POSITIVE_COLOR, linestyle="--", linewidth=1)
        panel.set_xlabel(names.format_label(name), **PLAIN_TEXT)
        panel.set_ylabel(f"held-out {curve.metric} ± one standard error", fontsize="small")
        panel.set_title(f"chosen: {names.format_choice(chosen)}", fontsize="medium")
    return plot


def plot_path(path: PathRecord) -> Figure:
    """Draw one line per feature, and label the largest. With several outputs, a line is the 2-norm over them."""
    order = np.argsort(path.strengths)
    strengths = path.strengths[order]
    is_multioutput = path.coefs.ndim == 3
    values = (np.linalg.norm(path.coefs, axis=1) if is_multioutput else path.coefs)[order]
    indices = names.find_largest_indices(np.abs(values).max(axis=0), _MAX_PATH_LINES)
    plot = Plot(height=4)
    (panel,) = plot.add_panels()
    if strengths[0] > 0:
        set_x_scale(panel, strengths[0], strengths[-1])
    elif strengths[-1] > 0:
        panel.set_xscale("symlog", linthresh=strengths[strengths > 0][0])
    unlabeled_lines = [np.c_[strengths, values[:, j]] for j in indices[_MAX_LEGEND_ENTRIES:]]
    panel.add_collection(LineCollection(unlabeled_lines, colors=MUTED_COLOR, linewidths=0.5))
    if labeled := indices[:_MAX_LEGEND_ENTRIES]:
        lines = panel.plot(strengths, values[:, labeled], marker="." if len(strengths) < _MIN_UNMARKED_POINTS else "")
        add_legend(panel, lines, [names.format_feature_label(path.feature_names, j) for j in labeled])
    panel.axhline(0, color="black", linewidth=0.6)
    panel.set(xlabel="strength", ylabel="2-norm over the outputs" if is_multioutput else "coefficient")
    panel.invert_xaxis()
    return plot
