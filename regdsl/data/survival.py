"""Right-censored survival targets. `Dataset.Y` holds the time of an event, or minus the time of censoring."""

from typing import Any

import numpy as np

from regdsl.common.errors import Error
from regdsl.data.dataset import Dataset
from regdsl.data.frames import split_labels
from regdsl.data.target import Target, convert_to_float, is_unknown
from regdsl_solvers.common.arrays import Array, Index, divide_safely

# Stands for the time 0, which has no sign.
MIN_TIME = 1e-300
_EXPECTED_FORM = "a survival target has two columns, time and then event"


def encode_survival(y: Any) -> Array:
    """Return the signed times of `y`, with NaN where the time or the event is unknown.

    `y` is a matrix or frame with the columns time and event, a tuple of those columns, or a structured array with a
    Boolean field and a time field, as scikit-survival has.
    """
    times, events = (convert_to_float(np.where(is_unknown(part), np.nan, part), "y") for part in _split_columns(y))
    if (is_invalid := ~(np.isin(events, (0, 1)) | np.isnan(events))).any():
        row = np.argmax(is_invalid)
        raise Error(
            f"{_EXPECTED_FORM}, and the event is 1 or 0 (censored), but row {row} has the event {events[row]:g}"
        )
    if (is_invalid := (times < 0) | np.isinf(times)).any():
        row = np.argmax(is_invalid)
        raise Error(f"a survival time must be finite and at least 0, but row {row} has the time {times[row]:g}")
    return np.maximum(times, MIN_TIME) * (2 * events - 1)


def _split_columns(y: Any) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(y, np.ndarray) and len(fields := y.dtype.names or ()) == 2:
        time_field, event_field = sorted(fields, key=lambda field: y.dtype[field].kind == "b")
        return y[time_field], y[event_field]
    try:
        is_column_pair = isinstance(y, tuple) and len(y) == 2
        values = np.column_stack([split_labels(part)[0] for part in y]) if is_column_pair else split_labels(y)[0]
    except ValueError as error:
        raise Error(f"{_EXPECTED_FORM}: {error}") from None
    if values.ndim != 2 or values.shape[1] != 2:
        raise Error(f"{_EXPECTED_FORM}, but y has the shape {values.shape}")
    if values.dtype.kind not in "biufO":
        raise Error(f"{_EXPECTED_FORM}, which must be numbers, but y has the type {values.dtype}")
    return values[:, 0], values[:, 1]


def check_events(data: Dataset) -> None:
    if not (data.Y[data.weights > 0] > 0).any():
        raise Error("every row of positive weight is censored; a survival model needs at least one event")


def compute_numeric_targets(data: Dataset) -> Array:
    """Return `data.Y`, or for survival data the martingale residuals of the null model, which a regression can fit."""
    if data.target.kind != "survival":
        return data.Y
    y = data.Y[:, 0]
    weights = np.where(np.isnan(y), 0.0, data.weights)
    ranks = np.unique(np.abs(y), return_inverse=True)[1]
    weights_at_risk = np.cumsum(np.bincount(ranks, weights)[::-1])[::-1]
    cumulative_hazards = np.cumsum(divide_safely(np.bincount(ranks, weights * (y > 0)), weights_at_risk))
    return np.where(np.isnan(y), np.nan, (y > 0) - cumulative_hazards[ranks])[:, None]


def separate_strata(target: Target, task: Index | None, Y: Array, scores: Array) -> tuple[Array, Array]:
    """Return `Y` and `scores`. Survival data gets one column per task, since only a task's own rows are comparable."""
    if target.kind != "survival" or task is None:
        return Y, scores
    is_member = task[:, None] == np.arange(-1, target.task_count)
    return np.where(is_member, Y, np.nan), np.broadcast_to(scores, is_member.shape)
