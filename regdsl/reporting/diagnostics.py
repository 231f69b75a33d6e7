"""Tables and plots of the errors that a model makes on held-out rows."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from regdsl.data.metrics import METRICS, get_metric
from regdsl.model.held_out import HeldOut
from regdsl.reporting import canvas
from regdsl.reporting.canvas import MAX_LABEL_LENGTH, MAX_TICK_LABELS, NEGATIVE_COLOR, PLAIN_TEXT, POSITIVE_COLOR, Plot
from regdsl.reporting.names import format_label
from regdsl.reporting.tables import TextTable, format_number
from regdsl_solvers.common.arrays import Array, Index, Mask, divide_safely, sum_by_label

_BIN_COUNT = 10
_MIN_BIN_SIZE = 10
_MAX_OUTPUTS = 4
_MAX_POINTS = 5000
_MAX_ANNOTATED_CLASSES = 20
_RISK_GROUPS = ("low risk", "medium risk", "high risk")


def tabulate_scores(held_out: HeldOut) -> TextTable:
    """Return every metric that suits the target, apart from those that depend on the loss."""
    names = [
        name for name, metric in METRICS.items() if metric.family == held_out.target.family and not metric.needs_loss
    ]
    scores = [format_number(held_out.compute_score(get_metric(name, held_out.target))) for name in names]
    row_count = format_number(int(np.count_nonzero(_find_scored_cells(held_out).any(axis=1))))
    return TextTable("", ["rows", *(name.replace("_", " ") for name in names)], [[row_count, *scores]], "", 0)


def tabulate_classes(held_out: HeldOut) -> TextTable:
    """Return the scores of each class against the rest, or of each label."""
    from sklearn.metrics import precision_recall_fscore_support

    rows = []
    for name, Y, predictions, scores in _iter_classes(held_out):
        is_scored = ~np.isnan(Y) & (held_out.weights > 0)
        values = [np.nan] * 3
        if is_scored.any():
            arguments = Y[is_scored] > 0, predictions[is_scored] > 0
            weights = held_out.weights[is_scored]
            *values, _ = precision_recall_fscore_support(
                *arguments, average="binary", sample_weight=weights, zero_division=np.nan
            )
        values.append(METRICS["auc"](Y[:, None], scores[:, None], held_out.weights))
        cells = ["–" if np.isnan(value) else f"{value:.3f}" for value in values]
        rows.append([format_label(name), f"{np.count_nonzero(Y[is_scored] > 0):,}", *cells])
    heading = "label" if held_out.target.kind == "multilabel" else "class"
    return TextTable("", [heading, "rows", "precision", "recall", "F1", "AUC"], rows)


def _iter_classes(held_out: HeldOut) -> Iterator[tuple[object, Array, Array, Array]]:
    """Yield each class or label with its columns of `Y`, of the predictions and of the scores."""
    target = held_out.target
    columns = held_out.Y.T, held_out.predictions.T, held_out.scores.T
    if target.kind != "binary":
        yield from zip(target.columns, *columns, strict=True)
        return
    assert target.classes is not None
    for name, sign in zip(target.classes.tolist(), (-1, 1), strict=True):
        yield name, sign * columns[0][0], sign * columns[1][0], sign * columns[2][0]


def _find_scored_cells(held_out: HeldOut) -> Mask:
    return np.asarray(~np.isnan(held_out.Y) & (held_out.weights > 0)[:, None])


def collect_diagnostic_plotters(held_out: HeldOut, target_name: str) -> dict[str, Callable[[], Plot]]:
    """Return a function that draws each plot that suits the target, by the plot's heading."""
    kind = held_out.target.kind
    if not _find_scored_cells(held_out).any():
        return {}
    if kind == "regression":
        return {"Residuals": partial(_draw_residuals, held_out, target_name)}
    if kind == "survival":
        return {"Observed survival by predicted risk": partial(_draw_risk_groups, held_out)}
    plotters: dict[str, Callable[[], Plot]] = {}
    if kind != "multilabel":
        plotters["Confusion matrix"] = partial(_draw_confusion_matrix, held_out)
    if held_out.probabilities is not None:
        plotters["Calibration"] = partial(_draw_calibration, held_out, held_out.probabilities)
    return plotters


def _assign_quantile_bins(values: Array, bin_count: int) -> Index:
    """Return consecutive bin numbers. Equal values share a bin."""
    edges = np.quantile(values, np.arange(1, bin_count) / bin_count)
    return np.unique(np.searchsorted(edges, values), return_inverse=True)[1]


def _draw_binned_means(
    panel: Axes, x: Array, y: Array, weights: Array, bins: Index | None = None, min_variances: Array | float = 0.0
) -> None:
    """Draw the weighted means of `x` and `y` in each bin, by default of quantiles of `x`, with two standard errors."""
    if bins is None:
        bins = _assign_quantile_bins(x, int(np.clip(len(x) // _MIN_BIN_SIZE, 1, _BIN_COUNT)))
    shares = weights / sum_by_label(bins, weights)[bins]
    means = sum_by_label(bins, shares * y)
    variances = [sum_by_label(bins, shares**2 * each) for each in ((y - means[bins]) ** 2, min_variances)]
    errors = np.sqrt(np.max(variances, axis=0))
    panel.errorbar(sum_by_label(bins, shares * x), means, 2 * errors, fmt="o-", markersize=4, color=POSITIVE_COLOR)


def _draw_residuals(held_out: HeldOut, target_name: str) -> Plot:
    target = held_out.target
    is_scored = _find_scored_cells(held_out)
    scored_columns = np.flatnonzero(is_scored.any(axis=0))
    columns = scored_columns[:_MAX_OUTPUTS]
    plot = Plot(8, 0.4 + 3.3 * len(columns))
    panels = plot.add_panels(2 * len(columns), 2)
    for column, left, right in zip(columns, panels[::2], panels[1::2], strict=True):
        rows = np.flatnonzero(is_scored[:, column])
        observed = held_out.Y[rows, column]
        predicted = held_out.predictions[rows, column]
        name = format_label(target.columns[column] if target.is_matrix else target_name, MAX_LABEL_LENGTH)
        shown = np.random.default_rng(0).permutation(len(rows))[:_MAX_POINTS]
        for panel, values, label in (left, observed, f"observed {name}"), (right, observed - predicted, "residual"):
            panel.plot(predicted[shown], values[shown], ".", color=NEGATIVE_COLOR, alpha=0.3, ms=3, rasterized=True)
            _draw_binned_means(panel, predicted, values, held_out.weights[rows])
            panel.set_xlabel(f"predicted {name}", **PLAIN_TEXT)
            panel.set_ylabel(label, **PLAIN_TEXT)
            panel.locator_params(axis="x", nbins=4)
        left.axline((predicted.mean(),) * 2, slope=1, color="black", linewidth=0.6)
        right.axhline(0, color="black", linewidth=0.6)
    subset = f"; the first {len(columns)} of {len(scored_columns):,} outputs" * (len(columns) < len(scored_columns))
    plot.suptitle(f"red: the mean of each bin ± two standard errors{subset}", fontsize="medium")
    return plot


def _draw_calibration(held_out: HeldOut, probabilities: Array) -> Plot:
    is_scored = _find_scored_cells(held_out)
    target = held_out.target
    assert target.classes is not None
    if target.kind == "multiclass":
        is_scored &= held_out.predictions > 0
    subjects = {"multiclass": "the predicted class", "multilabel": "a label"}
    subject = subjects.get(target.kind) or format_label(target.classes[1], MAX_LABEL_LENGTH)
    predicted = probabilities[is_scored]
    weights = np.broadcast_to(held_out.weights[:, None], is_scored.shape)[is_scored]
    # Most labels of most rows are improbable, so quantiles would all lie near 0.
    bins = np.unique((predicted * _BIN_COUNT).astype(int).clip(max=_BIN_COUNT - 1), return_inverse=True)[1]
    plot = Plot(5, 4.4)
    (panel,) = plot.add_panels()
    panel.axline((0, 0), slope=1, color="black", linewidth=0.6)
    observed = 1.0 * (held_out.Y[is_scored] > 0)
    # A bin of one class has no sample variance.
    _draw_binned_means(
        panel, predicted, observed, weights, bins if target.is_matrix else None, predicted * (1 - predicted)
    )
    limit = min(1.02, max(panel.get_xlim()[1], panel.get_ylim()[1]))
    panel.set(xlim=(0, limit), ylim=(-0.02 * limit, limit), ylabel="observed frequency ± two standard errors")
    panel.set_xlabel(f"predicted probability of {subject}", **PLAIN_TEXT)
    return plot


def _draw_confusion_matrix(held_out: HeldOut) -> Plot:
    """Color each cell by its share of the true class. A class that training did not see gets a row of its own."""
    class_names, Y, predictions, _ = zip(*_iter_classes(held_out), strict=True)
    names = list(map(str, class_names))
    weights = held_out.weights * _find_scored_cells(held_out).any(axis=1)
    is_member = np.array(Y) > 0
    counts = (np.vstack([is_member, ~is_member.any(axis=0)]) * weights) @ (np.transpose(predictions) > 0)
    counts = counts if counts[-1].any() else counts[:-1]
    shares = divide_safely(counts, counts.sum(axis=1, keepdims=True))
    side = float(np.clip(2.6 + 0.3 * len(names), 4, 8.5))
    plot = Plot(side + 1, side)
    (panel,) = plot.add_panels()
    image = panel.imshow(shares, "Blues", vmin=0, vmax=1, interpolation="nearest")
    plot.colorbar(image, label="share of the true class", shrink=0.7)
    if len(names) <= _MAX_ANNOTATED_CLASSES:
        size = "medium" if len(names) < MAX_TICK_LABELS // 4 else "x-small"
        for row, column in np.argwhere(counts):
            color = "white" if shares[row, column] > 1 / 2 else "black"
            panel.text(
                column, row, _format_weight(counts[row, column]), ha="center", va="center", color=color, size=size
            )
    canvas.set_tick_labels(panel, "x", names)
    canvas.set_tick_labels(panel, "y", [*names, "(other)"][: len(counts)])
    panel.set(xlabel="predicted", ylabel="true")
    return plot


def _format_weight(total: float) -> str:
    return format_number(int(total) if total.is_integer() else total, 3)


def _draw_risk_groups(held_out: HeldOut) -> Plot:
    """Draw the Kaplan–Meier curve of each third of the rows, by their predicted risk. Rows count equally."""
    from scipy.stats import CensoredData, ecdf

    is_scored = _find_scored_cells(held_out)
    y = held_out.Y[is_scored]
    groups = _assign_quantile_bins(held_out.scores[is_scored], len(_RISK_GROUPS))
    plot = Plot()
    (panel,) = plot.add_panels()
    lines = []
    for times in (y[groups == group] for group in range(groups.max() + 1)):
        survival = ecdf(CensoredData.right_censored(np.abs(times), times < 0)).sf
        lines += panel.plot(np.r_[0, survival.quantiles], np.r_[1, survival.probabilities], drawstyle="steps-post")
    names = {1: ["all rows"], 2: _RISK_GROUPS[::2]}.get(len(lines), _RISK_GROUPS)
    canvas.add_legend(panel, lines, names)
    panel.set(xlabel="time", ylabel="Kaplan–Meier estimate of survival", ylim=(0, 1.02))
    return plot
