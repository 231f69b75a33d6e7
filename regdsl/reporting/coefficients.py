"""Draws a coefficient matrix by its layout: as named features, signals, channels or images."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from regdsl.reporting import canvas
from regdsl.reporting.canvas import MAX_LABEL_LENGTH, MAX_TICK_LABELS, PLAIN_TEXT, Plot, draw_heatmap, set_tick_labels
from regdsl.reporting.names import find_largest_indices, format_feature_label, format_label
from regdsl.reporting.outline import Layout
from regdsl_solvers.common.arrays import Array

_MAX_LINES = 10
_MAX_PANELS = 30
_MAX_SIGNAL_TICKS = 12

type Names = Sequence[str]


class AxisLabels(NamedTuple):
    """What the entries of a matrix are, and what its columns are."""

    value: str = "coefficient"
    column: str = "feature"


_COEFFICIENT_LABELS = AxisLabels()


def draw_coefficients(
    W: Array, row_names: Names, feature_names: Names | None, layout: Layout | None,
    labels: AxisLabels = _COEFFICIENT_LABELS,
) -> Plot:  # fmt: skip
    """Draw each row of `W` in `layout`. If that is None, draw the largest coefficients by name."""
    if layout is None:
        return _draw_largest(W, row_names, feature_names)
    labels = AxisLabels(*(format_label(label, 2 * MAX_LABEL_LENGTH) for label in labels))
    if layout.mask is not None:
        W = layout.arrange(W).reshape(len(W), -1)
        feature_names = None
    if len(layout.shape) == 1:
        return _draw_signals(W, row_names, feature_names, labels)
    return _draw_images(W, row_names, feature_names, layout, labels)


def _draw_largest(W: Array, row_names: Names, feature_names: Names | None) -> Plot:
    feature_count = W.shape[1]
    indices = find_largest_indices(np.abs(W).max(axis=0), MAX_TICK_LABELS)
    indices = indices or list(range(min(feature_count, MAX_TICK_LABELS)))
    plot = Plot(height=1.4 + 0.22 * len(indices))
    (panel,) = plot.add_panels()
    if len(W) == 1:
        colors = [canvas.POSITIVE_COLOR if w > 0 else canvas.NEGATIVE_COLOR for w in W[0, indices]]
        panel.barh(range(len(indices)), W[0, indices], color=colors)
        panel.axvline(0, color="black", linewidth=0.6)
        panel.set(xlabel="coefficient", ylim=(len(indices) - 0.4, -0.6))
    else:
        plot.colorbar(draw_heatmap(panel, W[:, indices].T, square=False), label="coefficient")
        canvas.set_tick_labels(panel, "x", row_names)
    set_tick_labels(panel, "y", [format_feature_label(feature_names, j) for j in indices])
    if len(indices) < feature_count and W.any():
        panel.set_title(f"the strongest {len(indices)} of {feature_count:,} features", fontsize="medium")
    return plot


def _draw_signals(W: Array, row_names: Names, feature_names: Names | None, labels: AxisLabels) -> Plot:
    plot = Plot(height=3.5 if len(W) <= _MAX_LINES else 6)
    (panel,) = plot.add_panels()
    if len(W) > _MAX_LINES:
        plot.colorbar(draw_heatmap(panel, W, square=False)).set_label(labels.value, **PLAIN_TEXT)
        canvas.set_tick_labels(panel, "y", row_names)
    else:
        style = "steps-mid" if (np.diff(W) == 0).any() else "default"
        lines = panel.plot(W.T, drawstyle=style, marker="." if W.shape[1] <= MAX_TICK_LABELS else "")
        panel.axhline(0, color="black", linewidth=0.6, zorder=1)
        panel.set_ylabel(labels.value, **PLAIN_TEXT)
        if len(W) > 1:
            canvas.add_legend(panel, lines, row_names)
    _label_features(panel, feature_names)
    panel.set_xlabel(labels.column, **PLAIN_TEXT)
    return plot


def _label_features(panel: Axes, names: Names | None, max_count: int = _MAX_SIGNAL_TICKS) -> None:
    set_tick_labels(panel, "x", None)
    if names is not None:
        ticks = range(0, len(names), ceil(len(names) / max_count))
        labels = [format_label(names[j], MAX_LABEL_LENGTH) for j in ticks]
        panel.set_xticks(ticks, labels, rotation=45, ha="right", **PLAIN_TEXT)


def _draw_images(W: Array, row_names: Names, feature_names: Names | None, layout: Layout, labels: AxisLabels) -> Plot:
    """Draw one panel per row of `W` and per index of the axes before the last two."""
    *leading, height, width = layout.shape
    images = W.reshape(len(W), *leading, height, width)
    indices = _select_images(images, layout)
    count = len(indices)
    by_channel = layout.has_channels and not leading
    column_count = ceil(count / ceil(count / (2 if by_channel else 5)))
    panel_width = min(canvas.DEFAULT_WIDTH_INCHES / column_count, 4.0)
    panel_height = panel_width * (0.8 if by_channel else np.clip(height / width, 0.3, 1.5))
    plot_width = canvas.DEFAULT_WIDTH_INCHES if by_channel else panel_width * column_count + 1
    plot = Plot(plot_width, (panel_height + 0.25) * ceil(count / column_count) + 0.3)
    panels = plot.add_panels(count, column_count)
    for panel, index in zip(panels, indices, strict=True):
        title = f"{row_names[index[0]]} {list(index[1:]) or ''}".strip()
        heatmap = draw_heatmap(panel, images[index], square=not by_channel, color_reference=W)
        panel.set_title(format_label(title, MAX_LABEL_LENGTH), fontsize="medium", **PLAIN_TEXT)
        set_tick_labels(panel, "x", None)
        set_tick_labels(panel, "y", None)
        if by_channel:
            panel.set_xlabel(f"{labels.column} within a block", **PLAIN_TEXT)
            panel.set_ylabel("block")
            if feature_names is not None:  # each row and each column is named after its first feature
                _label_features(panel, feature_names[:width], _MAX_SIGNAL_TICKS // column_count)
                canvas.set_tick_labels(panel, "y", feature_names[::width])
        elif count > 1:
            panel.set(xticks=[], yticks=[])
    plot.colorbar(heatmap, ax=panels).set_label(labels.value, **PLAIN_TEXT)
    if count < (image_count := W.size // (height * width)):
        plot.suptitle(f"{count} of {image_count:,} images", fontsize="medium")
    return plot


def _select_images(images: Array, layout: Layout) -> list[tuple[int, ...]]:
    """Return the indices of the images to draw: the first ones, or evenly spaced slices of a single volume."""
    indices = [index for index in np.ndindex(images.shape[:-2]) if not np.isnan(images[index]).all()]
    is_volume = len(images) == 1 and not layout.has_channels
    if not is_volume or len(indices) <= _MAX_PANELS:
        return indices[:_MAX_PANELS]
    return [indices[position] for position in np.linspace(0, len(indices) - 1, _MAX_PANELS).round().astype(int)]
