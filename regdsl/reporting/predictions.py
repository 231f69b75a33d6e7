"""Draws what a model predicts: a denoised signal or image, and survival curves."""

from collections.abc import Sequence

import numpy as np

from regdsl.model.baseline import RISK_QUANTILES, BaselineHazard
from regdsl.reporting.canvas import MUTED_COLOR, PLAIN_TEXT, POSITIVE_COLOR, Plot, add_legend, set_tick_labels
from regdsl_solvers.common.arrays import Array

# A signal with more points than this gets smaller markers, which a vector format stores as an image.
_MAX_LARGE_MARKERS = 1000
_MAX_SURVIVAL_PANELS = 6
_UNKNOWN_COLOR = "#f4d6a0"


def draw_denoised(observed: Array, denoised: Array) -> Plot:
    """Draw a signal's data and fit in one panel, or an image's side by side. A volume shows its middle slice."""
    observed = np.atleast_1d(observed.squeeze())
    denoised = denoised.reshape(observed.shape)
    return _draw_signal(observed, denoised) if observed.ndim == 1 else _draw_image(observed, denoised)


def _draw_signal(observed: Array, denoised: Array) -> Plot:
    plot = Plot()
    (panel,) = plot.add_panels()
    is_crowded = len(observed) > _MAX_LARGE_MARKERS
    points = panel.plot(observed, ".", color=MUTED_COLOR, markersize=1.5 if is_crowded else 4, rasterized=is_crowded)
    style = "steps-mid" if np.mean(np.diff(denoised, prepend=np.nan) == 0) > 1 / 2 else "default"
    add_legend(panel, [*points, *panel.plot(denoised, color=POSITIVE_COLOR, drawstyle=style)], ["data", "fit"])
    panel.set(xlabel="position", ylabel="y")
    return plot


def _draw_image(observed: Array, denoised: Array) -> Plot:
    from matplotlib import colormaps

    index = tuple(size // 2 for size in observed.shape[:-2])
    height, width = observed.shape[-2:]
    plot = Plot(height=0.7 + 2.8 * float(np.clip(height / width, 0.3, 1.5)))
    panels = plot.add_panels(2, 2)
    colormap = colormaps["gray"].with_extremes(bad=_UNKNOWN_COLOR)
    values = np.stack([observed[index], denoised[index]])
    for panel, image, title in zip(panels, values, ("data", "fit"), strict=True):
        drawn = panel.imshow(image, colormap, vmin=np.nanmin(values), vmax=np.nanmax(values), interpolation="nearest")
        panel.set_title(f"{title} {list(index) or ''}".strip(), fontsize="medium")
        set_tick_labels(panel, "x", None)
        set_tick_labels(panel, "y", None)
    plot.colorbar(drawn, ax=panels, label="y")
    return plot


def draw_survival(baselines: Sequence[BaselineHazard], output_names: Sequence[str]) -> Plot:
    """Draw each output's survival curves at quantiles of the training rows' risk."""
    count = min(len(baselines), _MAX_SURVIVAL_PANELS)
    column_count = min(count, 2)
    plot = Plot(height=3.2 * np.ceil(count / column_count))
    panels = plot.add_panels(count, column_count)
    for panel, baseline, name in zip(panels, baselines, output_names, strict=False):
        times = np.r_[0.0, baseline.times]
        lines = panel.plot(times, baseline.compute_survival(baseline.margin_quantiles, times).T, drawstyle="steps-post")
        panel.set(xlabel="time", ylabel="probability of survival", ylim=(0, 1.02))
        if count > 1:
            panel.set_title(name, fontsize="medium", **PLAIN_TEXT)
        if panel is panels[column_count - 1]:
            add_legend(panel, lines, [f"risk percentile {100 * quantile:.0f}" for quantile in RISK_QUANTILES])
    if count < len(baselines):
        plot.suptitle(f"the first {count} of {len(baselines):,}", fontsize="medium")
    return plot
