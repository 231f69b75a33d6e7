"""Scores of predictions against known values. Y is as in `Dataset`: ±1 for classes, and NaN where unknown."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from regdsl.common.errors import Error
from regdsl.data.target import Target, TargetFamily
from regdsl_solvers.common.arrays import Array, Index, divide_safely, sum_by_label
from regdsl_solvers.objective.losses import Cells, Loss, WeightedLoss

# The metrics that are a multiple of the mean loss above its lowest value.
LOSS_MULTIPLES = {"loss": 1.0, "deviance": 2.0}


@dataclass(frozen=True)
class Metric:
    # Takes Y, the predictions in its form, and a weight for each entry that is 0 where it is unknown.
    measure: Callable[..., float]
    # The targets that it applies to, or None for all.
    family: TargetFamily | None
    higher_is_better: bool
    # Whether it takes decision scores in place of predictions.
    takes_scores: bool = False
    # Whether it is undefined on a small fold, so that tuning scores all out-of-fold predictions together.
    pooled: bool = False
    # Whether `measure` takes the keyword `loss`, which `with_loss` supplies.
    needs_loss: bool = False

    def __call__(self, Y: Array, predicted: Array, weights: Array) -> float:
        return self.measure(np.nan_to_num(Y), predicted, weights[:, None] * ~np.isnan(Y))

    def with_loss(self, loss: Loss) -> Metric:
        return replace(self, measure=partial(self.measure, loss=loss), needs_loss=False) if self.needs_loss else self


def _compute_mean(values: ArrayLike, weights: ArrayLike) -> float:
    return float(divide_safely(np.multiply(values, weights).sum(), np.asarray(weights).sum(), np.nan))


def _average_defined(values: list[float]) -> float:
    return _compute_mean(np.nan_to_num(values), ~np.isnan(values))


def _compute_accuracy(Y: Array, predicted: Array, weights: Array) -> float:
    return _compute_mean(np.all((predicted == Y) | (weights == 0), axis=1), weights.max(axis=1))


def _compute_balanced_accuracy(Y: Array, predicted: Array, weights: Array, signs: tuple[int, ...] = (1, -1)) -> float:
    """The mean recall of the classes that occur, where each column of Y has one class for each of `signs`."""
    class_weights = np.array([weights * np.equal(Y, sign) for sign in signs])
    totals = class_weights.sum(axis=1)
    return _compute_mean(divide_safely(np.sum(class_weights * (predicted == Y), axis=1), totals), totals > 0)


def _compute_hamming_loss(Y: Array, predicted: Array, weights: Array) -> float:
    return _compute_mean(np.not_equal(Y, predicted), weights)


def _compute_f1(Y: Array, predicted: Array, weights: Array) -> float:
    hits = np.sum(weights * ((Y > 0) & (predicted > 0)))
    return float(divide_safely(2 * hits, np.sum(weights * (Y > 0)) + np.sum(weights * (predicted > 0)), 1.0))


def _iter_class_histograms(Y: Array, scores: Array, weights: Array) -> Iterator[tuple[Array, Array]]:
    """Yield, for each column, the weights of its positive and negative rows by increasing distinct score."""
    for labels, column_scores, column_weights in zip(Y.T, scores.T, weights.T, strict=True):
        ranks = np.unique(column_scores, return_inverse=True)[1]
        yield sum_by_label(ranks, column_weights * (labels > 0)), sum_by_label(ranks, column_weights * (labels < 0))


def _compute_auc(Y: Array, scores: Array, weights: Array) -> float:
    areas = [
        _compute_mean(divide_safely(np.cumsum(negative) - negative / 2, negative.sum(), np.nan), positive)
        for positive, negative in _iter_class_histograms(Y, scores, weights)
    ]
    return _average_defined(areas)


def _compute_average_precision(Y: Array, scores: Array, weights: Array) -> float:
    areas = [
        _compute_mean(divide_safely(np.cumsum(positive[::-1]), np.cumsum((positive + negative)[::-1])), positive[::-1])
        for positive, negative in _iter_class_histograms(Y, scores, weights)
    ]
    return _average_defined(areas)


def _compute_mean_squared_error(Y: Array, predicted: Array, weights: Array) -> float:
    return _compute_mean((Y - predicted) ** 2, weights)


def _compute_mean_absolute_error(Y: Array, predicted: Array, weights: Array) -> float:
    return _compute_mean(np.abs(Y - predicted), weights)


def _compute_explained_fraction(errors: ArrayLike, null_errors: ArrayLike, weights: Array) -> float:
    fractions = np.where(np.greater(null_errors, 0), 1 - divide_safely(errors, null_errors), np.equal(errors, 0))
    return _compute_mean(fractions, weights.any(axis=0))


def _compute_r2(Y: Array, predicted: Array, weights: Array) -> float:
    means = divide_safely(np.sum(weights * Y, axis=0), weights.sum(axis=0))
    errors, null_errors = (np.sum(weights * (Y - each) ** 2, axis=0) for each in (predicted, means))
    return _compute_explained_fraction(errors, null_errors, weights)


def _bind_columns(loss: Loss, Y: Array, weights: Array) -> WeightedLoss:
    row_count = len(Y)
    output_slices = [slice(start, start + row_count) for start in range(0, Y.size, row_count)]
    return loss.bind(Cells(np.where(weights > 0, Y, 1.0).T.ravel(), weights.T.ravel(), output_slices))


def _compute_mean_loss(Y: Array, scores: Array, weights: Array, *, loss: Loss, multiple: float) -> float:
    total = _bind_columns(loss, Y, weights).value(scores.T.ravel())
    return float(divide_safely(multiple * loss.class_count * total, weights.sum(), np.nan))


def _compute_d2(Y: Array, scores: Array, weights: Array, *, loss: Loss) -> float:
    """The fraction of the loss of the best constant prediction that the model explains."""
    errors, null_errors = np.zeros((2, Y.shape[1]))
    for column in np.flatnonzero(weights.any(axis=0)):
        weighted_loss = _bind_columns(loss, Y[:, [column]], weights[:, [column]])
        constant = loss.fit_constant(weighted_loss.y, weighted_loss.weights, np.zeros(len(Y)))
        errors[column] = weighted_loss.value(scores[:, column])
        null_errors[column] = weighted_loss.value(np.full(len(Y), constant))
    return _compute_explained_fraction(errors, null_errors, weights)


def _compute_concordance(Y: Array, scores: Array, weights: Array) -> float:
    """Harrell's C: the share of comparable pairs in which the earlier event has the higher score. Ties count half."""
    counts = [_count_concordant_pairs(*column) for column in zip(Y.T, scores.T, weights.T, strict=True)]
    concordant, comparable = np.sum(counts, axis=0)
    return float(divide_safely(concordant, comparable, np.nan))


def _count_concordant_pairs(y: Array, scores: Array, weights: Array) -> tuple[float, float]:
    """Return the weights of the concordant and of the comparable pairs, in O(n·log² n).

    An event is comparable with each row of a higher time rank. The pairs are grouped by the highest bit in which
    their time ranks differ.
    """
    time_ranks: Index = 2 * np.unique(np.abs(y), return_inverse=True)[1] + (y < 0)
    score_ranks = np.unique(scores, return_inverse=True)[1]
    row_count = len(y)
    concordant = comparable = 0.0
    for bit in range(int(time_ranks.max()).bit_length()):
        is_later = (time_ranks >> bit) & 1 == 1
        group_starts = (time_ranks >> (bit + 1)) * row_count
        keys = group_starts + score_ranks
        order = np.argsort(keys[is_later])
        later_keys = keys[is_later][order]
        cumulative_weights = np.r_[0.0, np.cumsum(weights[is_later][order])]
        events = np.flatnonzero(~is_later & (y > 0))
        bounds = group_starts[events], keys[events], keys[events] + 1, group_starts[events] + row_count
        first, below, up_to, last = cumulative_weights[np.searchsorted(later_keys, bounds)]
        concordant += weights[events] @ ((below + up_to) / 2 - first)
        comparable += weights[events] @ (last - first)
    return concordant, comparable


METRICS = {
    **{
        name: Metric(
            partial(_compute_mean_loss, multiple=multiple),
            None,
            higher_is_better=False,
            takes_scores=True,
            needs_loss=True,
        )
        for name, multiple in LOSS_MULTIPLES.items()
    },
    "accuracy": Metric(_compute_accuracy, "classes", higher_is_better=True),
    "balanced_accuracy": Metric(_compute_balanced_accuracy, "classes", higher_is_better=True, pooled=True),
    "auc": Metric(_compute_auc, "classes", higher_is_better=True, takes_scores=True, pooled=True),
    "average_precision": Metric(
        _compute_average_precision, "classes", higher_is_better=True, takes_scores=True, pooled=True
    ),
    "f1": Metric(_compute_f1, "classes", higher_is_better=True),
    "hamming": Metric(_compute_hamming_loss, "classes", higher_is_better=False),
    "mse": Metric(_compute_mean_squared_error, "numbers", higher_is_better=False),
    "mae": Metric(_compute_mean_absolute_error, "numbers", higher_is_better=False),
    "r2": Metric(_compute_r2, "numbers", higher_is_better=True, pooled=True),
    "d2": Metric(_compute_d2, "numbers", higher_is_better=True, takes_scores=True, pooled=True, needs_loss=True),
    # Each fold's scores have an arbitrary shift, so they cannot be pooled.
    "concordance": Metric(_compute_concordance, "survival times", higher_is_better=True, takes_scores=True),
}


def get_metric(name: str, target: Target) -> Metric:
    """Return the metric `name` for `target`. Raise an `Error` if it is unknown or does not apply."""
    family = target.family
    names = [each for each, metric in METRICS.items() if metric.family in (family, None)]
    if name not in names:
        cause = f"is for {METRICS[name].family} only" if name in list(METRICS) else "is unknown"
        raise Error(f"the metric {name!r} {cause}; for {family} use one of {', '.join(names)}")
    metric = METRICS[name]
    if metric.measure is _compute_balanced_accuracy and target.kind == "multiclass":
        return replace(metric, measure=partial(metric.measure, signs=(1,)))
    return metric


def pool_scores(metric: Metric, Y: Array, predictions: Sequence[Array], weights: Array) -> Array:
    """Return one jackknife pseudo-value per fold. Their mean is the score of all out-of-fold predictions.

    `Y` and `weights` hold the rows of every fold's `predictions` in turn.
    """
    fold_of_row = np.repeat(np.arange(len(predictions)), [len(part) for part in predictions])
    pooled_predictions = np.concatenate(predictions)
    score_with = partial(metric, Y, np.nan_to_num(pooled_predictions))
    weights = weights * ~np.isnan(pooled_predictions).any(axis=1)
    pooled = score_with(weights)
    without_fold = np.array([score_with(weights * (fold_of_row != fold)) for fold in range(len(predictions))])
    without_fold[np.isnan(without_fold)] = pooled
    return np.asarray(pooled + (len(predictions) - 1) * (without_fold.mean() - without_fold))
