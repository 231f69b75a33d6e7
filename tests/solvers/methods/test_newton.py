"""Newton's special cases under a ridge penalty, against the normal equations and scikit-learn."""

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold

import regdsl as rd

STRENGTHS = (1.0, 0.1, 0.01, 0.001)
TUNED_RIDGE = f"penalty tune{STRENGTHS} * l2"


def generate_classes(row_count, width, class_count, density):
    rng = np.random.default_rng(0)
    X = rng.exponential(size=(row_count, width)) * (rng.random((row_count, width)) < density)
    scores = (X - X.mean(axis=0)) @ rng.standard_normal((width, class_count))
    scores += scores.std() * rng.standard_normal(scores.shape)
    return (sp.csr_array(X) if density < 1 else X), scores


def compute_log_loss(X, labels, strength, train, test):
    model = LogisticRegression(alpha=strength * len(train), tol=1e-9, max_iter=2000).fit(X[train], labels[train])
    return log_loss(labels[test], model.predict_proba(X[test]))


def get_scores_by_strength(fit):
    curve = fit.cv["l2"]
    return [curve.scores[list(curve.values).index(strength)] for strength in STRENGTHS]


@pytest.mark.parametrize("shape", [(40, 150), (300, 20), (50, 45)])
@pytest.mark.parametrize("output_count", [1, 3])
@pytest.mark.parametrize("intercept", [True, False])
def test_ridge_folds_and_final_fit_match_scikit_learn(shape, output_count, intercept):
    rng = np.random.default_rng(0)
    X = rng.standard_normal(shape) + 2
    Y = X @ rng.standard_normal((shape[1], output_count)) + rng.standard_normal((shape[0], output_count)) + 50
    weights = rng.uniform(0.5, 2, shape[0])
    splits = list(KFold(4).split(X))
    spec = rd.parse(f"loss squared\n{TUNED_RIDGE}\noption intercept={str(intercept).lower()}")
    fit = rd.fit(spec, X, Y, sample_weight=weights, cv=splits)

    def predict(strength, train, test):
        model = Ridge(strength * weights[train].sum(), fit_intercept=intercept).fit(X[train], Y[train], weights[train])
        return model.predict(X[test]).reshape(-1, output_count)

    def compute_loss(strength, train, test):
        return np.average((predict(strength, train, test) - Y[test]) ** 2, axis=0, weights=weights[test]).mean() / 2

    expected = [np.mean([compute_loss(strength, *split) for split in splits]) for strength in STRENGTHS]
    assert get_scores_by_strength(fit) == pytest.approx(expected, rel=1e-7)
    rows = np.arange(shape[0])
    assert fit.gap <= 1e-6
    assert fit.predict(X).reshape(Y.shape) == pytest.approx(predict(fit.chosen["l2"], rows, rows), rel=1e-6)


def test_ridge_path_reaches_a_strength_that_is_lost_in_the_kernel_matrix():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((30, 60))
    fit = rd.fit(rd.parse("loss squared\npenalty tune(1, 1e-3, 1e-13) * l2"), X, X[:, 0])
    assert fit.converged
    assert np.isfinite(fit.cv["l2"].scores).all()


def test_small_logistic_folds_match_scikit_learn():
    X, scores = generate_classes(60, 10, 1, 1.0)
    y = scores[:, 0] > 0
    splits = list(KFold(3).split(y))
    fit = rd.fit(rd.parse(f"loss logistic\n{TUNED_RIDGE}"), X, y, cv=splits)
    expected = [np.mean([compute_log_loss(X, y, strength, *split) for split in splits]) for strength in STRENGTHS]
    assert get_scores_by_strength(fit) == pytest.approx(expected, rel=3e-3)


@pytest.mark.parametrize(("width", "density"), [(30, 1.0), (400, 0.05)])
@pytest.mark.parametrize("loss", ["logistic", "multinomial"])
def test_batched_folds_match_scikit_learn(loss, width, density):
    X, scores = generate_classes(240, width, 5, density)
    y = scores.argmax(axis=1) if loss == "multinomial" else (scores > 0) * 1
    splits = list(KFold(3).split(y))
    fit = rd.fit(rd.parse(f"loss {loss}\n{TUNED_RIDGE}"), X, y, cv=splits)
    columns = y.reshape(len(y), -1).T
    expected = [
        np.mean([compute_log_loss(X, labels, strength, *split) for labels in columns for split in splits])
        for strength in STRENGTHS
    ]
    assert min(get_scores_by_strength(fit)) == pytest.approx(min(expected), rel=1e-3)
    # The held-out loss of an overfitted model is more sensitive to the error of its objective.
    assert get_scores_by_strength(fit) == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize("loss", ["logistic", "multinomial", "squared_hinge"])
def test_batched_fit_is_certified_without_a_factorization(loss):
    X, scores = generate_classes(3000, 3000, 12, 0.02)
    y = scores.argmax(axis=1)
    fit = rd.fit(rd.parse(f"loss {loss}\npenalty 0.01 * l2"), X, y)
    assert fit.gap <= 1e-6
    assert fit.stats.factorizations <= (loss == "multinomial")
    if loss == "multinomial":
        reference = LogisticRegression(alpha=0.01 * len(y), tol=1e-8).fit(X, y)
        assert fit.predict_proba(X) == pytest.approx(reference.predict_proba(X), abs=5e-3)


@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_fold_scores_and_counters_do_not_depend_on_n_jobs(loss):
    X, scores = generate_classes(80, 200, 4, 1.0)
    spec = rd.parse(f"loss {loss}\npenalty l2")
    serial, parallel = (rd.fit(spec, X, (scores > 0) * 1, n_jobs=n_jobs) for n_jobs in (1, 4))
    assert np.array_equal(serial.cv["l2"].scores, parallel.cv["l2"].scores)
    assert serial.stats == parallel.stats


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_columns_beyond_single_precision_give_the_same_scores(scale):
    X, scores = generate_classes(100, 10, 3, 1.0)
    spec = rd.parse("loss logistic\npenalty l2")
    expected, scaled = (rd.fit(spec, factor * X, (scores > 0) * 1).cv["l2"].scores for factor in (1, scale))
    assert scaled.min() == pytest.approx(expected.min(), rel=2e-3)
