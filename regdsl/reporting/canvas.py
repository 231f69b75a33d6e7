"""Figures that are independent of pyplot, and helpers that label them with the user's names."""

from collections.abc import Sequence
from io import BytesIO
from math import ceil
from typing import Any, Literal

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from regdsl.reporting.names import format_label
from regdsl_solvers.common.arrays import Array

POSITIVE_COLOR = "#b2182b"
NEGATIVE_COLOR = "#2166ac"
MUTED_COLOR = "#b8b8b8"
# Text properties that stop matplotlib from parsing "$...$" in a user's name as mathematics.
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
MAX_TICK_LABELS = 30
MAX_LABEL_LENGTH = 28
DEFAULT_WIDTH_INCHES = 7.0
_MAX_SMALL_TICK_LABELS = 50
_MAX_DECADE_TICKS = 5
# Labels on the x axis are rotated if together they need more characters than this.
_MAX_HORIZONTAL_CHARACTERS = 40


class Plot(Figure):
    """A figure that a notebook displays without pyplot."""

    def __init__(self, width: float = DEFAULT_WIDTH_INCHES, height: float = 3.5) -> None:
        super().__init__(figsize=(width, height), layout="constrained")

    def _repr_png_(self) -> bytes:
        self.savefig(image := BytesIO(), format="png")
        return image.getvalue()

    def add_panels(self, count: int = 1, column_count: int = 1) -> list[Axes]:
        panels = [self.add_subplot(ceil(count / column_count), column_count, k + 1) for k in range(count)]
        for panel in panels:
            panel.spines[["top", "right"]].set_visible(False)
        return panels


def set_tick_labels(panel: Axes, axis_name: Literal["x", "y"], names: Sequence[str] | None) -> None:
    """Label a tick with each name or, of many, with evenly spaced ones. Use integer ticks if `names` is None."""
    axis = panel.xaxis if axis_name == "x" else panel.yaxis
    if names is None:
        axis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        return
    ticks = range(0, len(names), ceil(len(names) / _MAX_SMALL_TICK_LABELS) or 1)
    labels = [format_label(names[index], MAX_LABEL_LENGTH) for index in ticks]
    is_crowded = axis_name == "x" and len(labels) * max(map(len, labels), default=0) > _MAX_HORIZONTAL_CHARACTERS
    size = "xx-small" if len(labels) > MAX_TICK_LABELS else "medium"
    axis.set_ticks(ticks, labels, rotation=90 if is_crowded else 0, fontsize=size, **PLAIN_TEXT)


def set_x_scale(panel: Axes, low: float, high: float) -> None:
    """Use a log scale if `low` to `high` spans a decade. Minor ticks get no labels, because those would overlap."""
    if high >= 10 * low > 0:
        panel.set_xscale("log")
        panel.xaxis.set_major_locator(LogLocator(subs=(1, 3) if high < 100 * low else (1,), numticks=_MAX_DECADE_TICKS))
        panel.xaxis.set_major_formatter("{x:g}")
        panel.xaxis.set_minor_formatter(NullFormatter())


def add_legend(panel: Axes, artists: Sequence[Artist], names: Sequence[str]) -> None:
    # The texts are set afterwards, because `legend` skips a label that starts with an underscore.
    legend = panel.legend(artists, ["?"] * len(names), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=format_label(name, MAX_LABEL_LENGTH), **PLAIN_TEXT)


def draw_heatmap(panel: Axes, values: Array, *, square: bool, color_reference: Array | None = None) -> AxesImage:
    """Draw `values` on a diverging color scale centered on 0 that covers `color_reference`, by default `values`."""
    limit = np.nanmax(np.abs(values if color_reference is None else color_reference)) or 1.0
    panel.spines[:].set(visible=True, color=MUTED_COLOR)
    panel.set_facecolor(MUTED_COLOR)  # shows where a value is NaN
    aspect: Literal["equal", "auto"] = "equal" if square else "auto"
    return panel.imshow(values, "RdBu_r", vmin=-limit, vmax=limit, aspect=aspect, interpolation="nearest")
