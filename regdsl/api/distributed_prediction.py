"""A model's predictions and score on distributed rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np

from regdsl.common.errors import Error
from regdsl.distributed.alignment import align_blocks, get_known_row_counts
from regdsl.distributed.blocks import create_tasks, issue_warnings, map_blocks, record_warnings
from regdsl.model.records import FitRecord
from regdsl_solvers.common.arrays import Array, divide_safely

_SUMMARIZED_METRICS = ("accuracy", "r2")

# Targets, predictions and weights, as `Metric.measure` takes them.
type ScoredRows = tuple[Array, Array, Array]


def predict_lazily(fit: FitRecord, method: Callable[..., np.ndarray], X: Any, task: Any, offset: Any) -> Any:
    """Return `method(fit, X, task, offset)` of each block, as a Dask array."""
    if X.ndim != 2:
        raise Error(f"X must have rows and columns, got {X.ndim} axes")
    empty = _create_empty_result(fit, method, X, task, offset)
    aligned = align_blocks(X, task=task, offset=offset)
    blocks = map_blocks(aligned.bind(partial(_predict_block, partial(method, fit), empty)), "predict", *aligned.sources)
    row_counts = get_known_row_counts(X) or [np.nan] * len(blocks)
    shapes = [(row_count, *empty.shape[1:]) for row_count in row_counts]
    return da.concatenate([da.from_delayed(b, shape, empty.dtype) for b, shape in zip(blocks, shapes, strict=True)])


def _create_empty_result(
    fit: FitRecord, method: Callable[..., np.ndarray], X: Any, task: Any, offset: Any
) -> np.ndarray:
    """Return no rows, in the result's shape and dtype. Predicting a row of zeros raises now what every block would."""
    tasks = fit.predictor.target.tasks
    if task is not None:
        task = 0 if tasks is None else tasks[0]
    width = fit.input_count if hasattr(X, "columns") and fit.columns else X.shape[1]
    return method(fit, np.zeros((1, width)), task, None if offset is None else 0.0)[:0]


def _predict_block(method: Callable[..., np.ndarray], empty: np.ndarray, X: Any, task: Any, offset: Any) -> np.ndarray:
    return method(X, task, offset) if X.shape[0] else empty


def score(fit: FitRecord, X: Any, y: Any, task: Any, sample_weight: Any, offset: Any, metric_name: str) -> float:
    """Return a metric of all rows, in one pass. For one without a summary, the targets and predictions are gathered."""
    metric = fit.get_metric(metric_name)
    aligned = align_blocks(X, y=y, task=task, sample_weight=sample_weight, offset=offset)
    job = partial(record_warnings, aligned.bind(partial(_summarize_block, fit, metric_name)))
    results = dask.compute(*create_tasks(job, "score", *aligned.sources))
    issue_warnings(record for _, records in results for record in records)
    summaries = [summary for summary, _ in results if summary is not None]
    if not summaries:
        raise Error("X has no row of positive weight")
    return metric.measure(*(np.concatenate(parts) for parts in zip(*summaries, strict=True)))


def _summarize_block(
    fit: FitRecord, metric_name: str, X: Any, y: Any, task: Any, sample_weight: Any, offset: Any
) -> ScoredRows | None:
    """Return weighted rows that count in the metric as the block does: two, if it has sufficient statistics."""
    if not X.shape[0] or (sample_weight is not None and not np.any(sample_weight)):
        return None
    metric = fit.get_metric(metric_name)
    Y, predictions, row_weights = fit.predict_with_truth(X, y, task, sample_weight, offset, metric)
    weights = row_weights[:, None] * ~np.isnan(Y)
    Y = np.nan_to_num(Y)
    if metric_name not in _SUMMARIZED_METRICS:
        return Y, predictions, weights
    if fit.classes is not None:  # one correct row and one incorrect row
        accuracy = np.nan_to_num(metric.measure(Y, predictions, weights))
        total_weight = weights.max(axis=1).sum()
        return np.ones((2, 1)), np.array([[1.0], [-1.0]]), total_weight * np.array([[accuracy], [1 - accuracy]])
    total_weights = weights.sum(axis=0)

    def compute_mean(values: Array) -> Array:
        return divide_safely(np.sum(weights * values, axis=0), total_weights)

    means = compute_mean(Y)
    deviations = np.sqrt(compute_mean((Y - means) ** 2))
    errors = np.sqrt(compute_mean((Y - predictions) ** 2))
    targets = np.array([means + deviations, means - deviations])
    return targets, targets + errors, np.array([total_weights, total_weights]) / 2
