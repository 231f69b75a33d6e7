"""Every metric against scikit-learn, with sample weights and unknown entries."""

import numpy as np
import pytest
from sklearn import metrics

from regdsl.data.metrics import METRICS, get_metric
from regdsl.data.target import Target
from regdsl_solvers.objective.losses import Gamma, Poisson, Tweedie


def pool_entries(function):
    """Returns a reference that applies `function` once, to the known entries of all columns."""

    def compute_score(Y, predicted, weights):
        known = ~np.isnan(Y)
        return function(Y[known], predicted[known], sample_weight=weights[np.nonzero(known)[0]])

    return compute_score


def average_columns(function):
    """Returns a reference that averages `function` over the columns that have a known entry."""

    def compute_score(Y, predicted, weights):
        columns = [index for index in range(Y.shape[1]) if not np.isnan(Y[:, index]).all()]
        return np.mean([pool_entries(function)(Y[:, [index]], predicted[:, [index]], weights) for index in columns])

    return compute_score


def compute_subset_accuracy(Y, predicted, weights):
    """An unknown entry counts as correct, and a row with no known entry is excluded."""
    rows = ~np.isnan(Y).all(axis=1)
    completed = np.where(np.isnan(Y), predicted, Y)
    return metrics.accuracy_score(completed[rows] > 0, predicted[rows] > 0, sample_weight=weights[rows])


REFERENCES = {
    "accuracy": compute_subset_accuracy,
    "balanced_accuracy": average_columns(metrics.balanced_accuracy_score),
    "average_precision": average_columns(metrics.average_precision_score),
    "auc": average_columns(metrics.roc_auc_score),
    "f1": pool_entries(metrics.f1_score),
    "hamming": pool_entries(metrics.hamming_loss),
    "mae": pool_entries(metrics.mean_absolute_error),
    "mse": pool_entries(metrics.mean_squared_error),
    "r2": average_columns(metrics.r2_score),
}


@pytest.mark.parametrize("has_unknowns", [False, True], ids=["complete", "unknowns"])
@pytest.mark.parametrize("weighted", [False, True], ids=["unweighted", "weighted"])
@pytest.mark.parametrize("column_count", [1, 3])
@pytest.mark.parametrize("name", REFERENCES)
def test_metric_matches_scikit_learn(name, column_count, weighted, has_unknowns):
    rng = np.random.default_rng(0)
    metric = METRICS[name]
    Y = rng.standard_normal((80, column_count))
    predicted = (Y + rng.standard_normal(Y.shape)).round(1)  # rounding creates tied scores
    if metric.family == "classes":
        Y = np.sign(Y)
        predicted = predicted if metric.takes_scores else np.where(predicted > 0, 1.0, -1.0)
    weights = rng.choice([0, 0.5, 1, 3], len(Y)) if weighted else np.ones(len(Y))
    if has_unknowns:
        Y[rng.random(Y.shape) < 0.3] = np.nan
        Y[:, 2:] = np.nan
    assert metric(Y, predicted, weights) == pytest.approx(REFERENCES[name](Y, predicted, weights), rel=1e-12)


@pytest.mark.parametrize("name", REFERENCES)
def test_higher_is_better_matches_the_score_of_exact_predictions(name):
    metric = METRICS[name]
    Y = np.array([[1.0], [-1.0], [1.0], [-1.0]])
    assert (metric(Y, Y, np.ones(4)) > metric(Y, -Y, np.ones(4))) == metric.higher_is_better


@pytest.mark.parametrize("error", [0.0, 0.5])
def test_r2_of_a_constant_target_matches_scikit_learn(error):
    Y = np.full((4, 1), 2.0)
    assert METRICS["r2"](Y, Y + error, np.ones(4)) == metrics.r2_score(Y, Y + error)


def test_multiclass_balanced_accuracy_matches_scikit_learn():
    y, predicted = np.random.default_rng(0).choice(3, (2, 60), p=[0.7, 0.2, 0.1])
    target = Target("multiclass", (0, 1, 2), classes=np.arange(3))
    actual = get_metric("balanced_accuracy", target)(target.encode(y), target.encode(predicted), np.ones(60))
    assert actual == pytest.approx(metrics.balanced_accuracy_score(y, predicted))


@pytest.mark.parametrize(("loss", "power"), [(Poisson(), 1), (Tweedie(1.3), 1.3), (Gamma(), 2)])
@pytest.mark.parametrize(
    ("name", "reference"), [("deviance", metrics.mean_tweedie_deviance), ("d2", metrics.d2_tweedie_score)]
)
def test_deviance_matches_scikit_learn(loss, power, name, reference):
    y, means, weights = np.random.default_rng(0).gamma(2, size=(3, 50))
    actual = METRICS[name].with_loss(loss)(y[:, None], np.log(means)[:, None], weights)
    assert actual == pytest.approx(reference(y, means, sample_weight=weights, power=power))


@pytest.mark.parametrize("seed", range(3))
def test_concordance_matches_a_count_of_all_pairs(seed):
    rng = np.random.default_rng(seed)
    times, scores, weights = rng.integers(1, 12, (3, 70))
    is_event = rng.random(70) < 0.6
    is_later = (times > times[:, None]) | ((times == times[:, None]) & ~is_event)
    pair_weights = np.outer(weights * is_event, weights) * is_later
    expected = np.average((1 + np.sign(scores[:, None] - scores)) / 2, weights=pair_weights)
    signed_times = np.where(is_event, times, -times)[:, None]
    assert METRICS["concordance"](signed_times, scores[:, None], weights) == pytest.approx(expected)
