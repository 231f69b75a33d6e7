"""Draws the results of resampling: scores, learning curves and selection frequencies."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from regdsl.model.evaluation import NULL_MODEL, PLAIN_L2, Estimate, EvaluationRecord, LearningCurve
from regdsl.reporting.canvas import MAX_TICK_LABELS, MUTED_COLOR, NEGATIVE_COLOR, Plot, add_legend, set_tick_labels

_BASELINE_COLORS = {PLAIN_L2: "black", NULL_MODEL: "#8c8c8c"}


def collect_evaluation_plotters(evaluation: EvaluationRecord) -> dict[str, Callable[[], Plot]]:
    plotters: dict[str, Callable[[], Plot]] = {"scores": partial(_draw_scores, evaluation)}
    if evaluation.learning_curve is not None:
        plotters["learning_curve"] = partial(_draw_learning_curve, evaluation, evaluation.learning_curve)
    return plotters


def _draw_scores(evaluation: EvaluationRecord) -> Plot:
    """Draw each model's fold scores and, beside them, their paired differences from plain l2."""
    names = evaluation.ranking
    scores = evaluation.scores | evaluation.baselines
    plot = Plot(height=1.3 + 0.4 * len(names))
    panel_count = 2 if evaluation.baselines else 1
    panels = plot.add_panels(panel_count, panel_count)
    _draw_estimates(panels[0], {name: scores[name] for name in names})
    set_tick_labels(panels[0], "y", names)
    panels[0].set_xlabel(f"held-out {evaluation.metric}")
    if evaluation.baselines:
        # The distance to the null model would set the scale, and hide the differences between the specs.
        hidden = np.full(len(evaluation.folds), np.nan)
        differences = {name: scores[name] - scores[PLAIN_L2] if name in evaluation.scores else hidden for name in names}
        _draw_estimates(panels[1], differences)
        panels[1].axvline(0, color="black", linewidth=0.6)
        panels[1].set(xlabel=f"minus {PLAIN_L2}", yticks=[])
    plot.suptitle("each fold, and the mean ± one standard error", fontsize="medium")
    return plot


def _draw_estimates(panel: Axes, scores: dict[str, np.ndarray]) -> None:
    for position, (name, fold_scores) in enumerate(scores.items()):
        mean, error = Estimate.from_folds(fold_scores)
        panel.plot(fold_scores, np.full(len(fold_scores), position), "|", color=MUTED_COLOR, markersize=12)
        panel.errorbar(mean, position, xerr=error, fmt="o", color=_BASELINE_COLORS.get(name, NEGATIVE_COLOR))
    panel.set_ylim(len(scores) - 0.5, -0.5)
    panel.locator_params(axis="x", nbins=5)


def _draw_learning_curve(evaluation: EvaluationRecord, curve: LearningCurve) -> Plot:
    plot = Plot(height=4)
    (panel,) = plot.add_panels()
    lines = []
    for name in evaluation.ranking:
        means, errors = np.transpose([Estimate.from_folds(column) for column in curve.scores[name].T])
        lines += panel.plot(curve.label_counts, means, marker=".", color=_BASELINE_COLORS.get(name))
        color = lines[-1].get_color()
        panel.fill_between(curve.label_counts, means - errors, means + errors, color=color, alpha=0.15, linewidth=0)
        if count := evaluation.labels_needed.get(name):
            panel.plot(count, evaluation.get_score(PLAIN_L2).mean, "D", color=color, markerfacecolor="white", zorder=3)
    if evaluation.baselines:
        panel.axhline(evaluation.get_score(PLAIN_L2).mean, color="black", linestyle=":", linewidth=0.8)
        panel.set_title(f"◇ where a spec matches {PLAIN_L2} with all labels", fontsize="medium")
    add_legend(panel, lines, evaluation.ranking)
    panel.set(xscale="log", xlabel="labeled training rows", ylabel=f"held-out {evaluation.metric} ± one standard error")
    panel.set_xticks(curve.label_counts, [f"{count:,}" for count in curve.label_counts])
    panel.xaxis.set_minor_locator(NullLocator())
    return plot


def draw_frequencies(frequencies: Mapping[str, float], threshold: float) -> Plot:
    """Draw the first nonzero ones of the decreasing `frequencies`."""
    shown = {name: value for name, value in list(frequencies.items())[:MAX_TICK_LABELS] if value}
    plot = Plot(height=1.4 + 0.22 * len(shown))
    (panel,) = plot.add_panels()
    colors = [NEGATIVE_COLOR if value >= threshold else MUTED_COLOR for value in shown.values()]
    panel.barh(range(len(shown)), list(shown.values()), color=colors)
    panel.axvline(threshold, color="black", linestyle="--", linewidth=1)
    panel.set(xlabel="share of the half-samples that select the variable", xlim=(0, 1), ylim=(len(shown) - 0.4, -0.6))
    panel.set_title(f"the most frequent {len(shown)} of {len(frequencies):,} variables", fontsize="medium")
    set_tick_labels(panel, "y", list(shown))
    return plot
