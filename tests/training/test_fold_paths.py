"""Folds follow a path approximately, on a shared design. Their scores must match exact fits on copies of their rows."""

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_squared_error
from sklearn.model_selection import KFold
from sklearn.preprocessing import StandardScaler

import regdsl as rd
from regdsl.training.warm_starts import WarmStarts

LOSSES = {
    "squared": lambda f, y: (f - y) ** 2 / 2,
    "logistic": lambda f, y: np.logaddexp(0, f) - y * f,
    "huber(0.01)": lambda f, y: np.where(abs(f - y) < 0.01, (f - y) ** 2 / 2, 0.01 * (abs(f - y) - 0.005)),
}


def generate_rows(loss, row_count, column_count, scale=1.0, is_sparse=False):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, column_count)) + 0.5 * rng.standard_normal((row_count, 1)) + 1
    if is_sparse:
        X *= rng.random(X.shape) < 0.1
    y = X[:, :8] @ np.linspace(-1, 2, 8) + rng.standard_normal(row_count)
    return sp.csr_array(X) if is_sparse else scale * X, (y > np.median(y)) * 1 if loss == "logistic" else y


def compute_first_fold_scores(loss, statements, X, y, *, fold_count, steps_past_best):
    """Return the first fold's scores from tuning, and those of exact fits on a copy of its rows."""
    folds = list(KFold(fold_count).split(y))
    spec = rd.parse(f"loss {loss}\n{statements}")
    curve = next(iter(rd.fit(spec, X, y, cv=folds).cv.values()))
    training_rows, validation_rows = folds[0]
    strengths = curve.values[: np.argmin(curve.scores) + 1 + steps_past_best]
    path = rd.path(spec, X[training_rows], y[training_rows], strengths)
    margins = (X[validation_rows] @ path.coefs.T + path.intercepts).T
    return curve.fold_scores[0, : len(strengths)], LOSSES[loss](margins, y[validation_rows]).mean(axis=1)


@pytest.mark.parametrize(
    ("loss", "term", "shape", "options"),
    [
        ("squared", "l1", (120, 600), {}),
        ("squared", "l1", (1500, 40), {}),
        ("squared", "group(4)", (900, 80), {}),
        ("squared", "l1", (120, 600), {"scale": 1e-25}),
        ("logistic", "l1", (600, 100), {}),
        ("logistic", "l1", (600, 100), {"scale": 1e25}),
        ("logistic", "l1", (600, 300), {"is_sparse": True}),
        ("logistic", "group(4)", (600, 100), {}),
        ("logistic", "compress(dct, l1)", (1300, 800), {}),
        ("huber(0.01)", "l1", (600, 100), {}),
        ("squared", "l1", (300, 2500), {}),
    ],
)
def test_fold_scores_match_exact_fits(loss, term, shape, options):
    X, y = generate_rows(loss, *shape, **options)
    scores, expected = compute_first_fold_scores(loss, f"penalty {term}", X, y, fold_count=3, steps_past_best=0)
    # A nearly piecewise linear objective determines the coefficients less sharply.
    tolerance = 0.03 if loss.startswith("huber") else 0.01
    assert scores == pytest.approx(expected, rel=tolerance)


def add_outlier(X):
    X[3, 0] = 1e9
    return X


@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize(
    ("term", "option", "shape", "distort"),
    [
        ("group(3)", "standardize=false", (150, 12), lambda X: X * np.where(np.arange(12) == 7, 1e5, 1)),
        ("group(3)", "standardize=false", (60, 120), lambda X: X * np.where(np.arange(120) == 7, 1e5, 1)),
        ("l1", "standardize=true", (60, 120), add_outlier),
        ("l1", "intercept=false", (60, 120), lambda X: X + 1000),
        ("l1", "standardize=false", (100, 200), lambda X: X[:, -1:] + 1e-3 * X),
    ],
    ids=["tall mixed scales", "wide mixed scales", "held-out outlier", "uncentered", "collinear"],
)
def test_slow_progress_is_not_taken_for_convergence(loss, term, option, shape, distort):
    X, y = generate_rows(loss, *shape)
    statements = f"penalty {term}\noption {option}"
    scores, expected = compute_first_fold_scores(loss, statements, distort(X), y, fold_count=4, steps_past_best=3)
    assert scores == pytest.approx(expected, rel=0.02)


SPLITS = {
    "partition": lambda rows: list(KFold(3).split(rows)),
    "unused rows": lambda rows: [(rows[20:], rows[:10]), (rows[:-20], rows[-10:])],
    "one fold": lambda rows: [(rows[15:], rows[:15])],
}


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("standardize", ["false", "true"])
@pytest.mark.parametrize("has_intercept", [True, False])
@pytest.mark.parametrize(
    ("shape", "output_count", "noise"), [((50, 120), 1, 1), ((50, 120), 2, 1), ((150, 9), 2, 1), ((150, 9), 1, 1e-7)]
)
def test_ridge_scores_from_moments_or_kernel_match_scikit_learn(
    shape, output_count, noise, has_intercept, standardize, split
):
    rng = np.random.default_rng(0)
    X = (rng.standard_normal(shape) + 2) * rng.uniform(0.5, 2, shape[1])
    offset = rng.standard_normal((len(X), output_count))
    Y = X @ rng.standard_normal((shape[1], output_count)) + noise * rng.standard_normal(offset.shape)
    Y += 100 * has_intercept
    weights = rng.uniform(0.2, 3, len(X))
    folds = SPLITS[split](np.arange(len(X)))
    options = f"option standardize={standardize}, intercept={str(has_intercept).lower()}"
    spec = rd.parse(f"loss squared\npenalty tune(3, 0.1, {1e-2 * noise}) * l2\n{options}")
    (curve,) = rd.fit(spec, X, Y + offset, sample_weight=weights, offset=offset, cv=folds).cv.values()
    for (training, validation), scores in zip(folds, curve.fold_scores, strict=True):
        scaler = StandardScaler(with_mean=False, with_std=standardize == "true")
        features = scaler.fit(X[training], sample_weight=weights[training]).transform(X)
        for strength, score in zip(curve.values, scores, strict=True):
            model = Ridge(strength * weights[training].sum(), fit_intercept=has_intercept, solver="svd")
            predictions = model.fit(features[training], Y[training], weights[training]).predict(features[validation])
            expected = mean_squared_error(Y[validation], predictions, sample_weight=weights[validation]) / 2
            assert score == pytest.approx(expected, rel=1e-4, abs=0)


@pytest.mark.parametrize(("loss", "term"), [("squared", "l1"), ("squared", "l2"), ("logistic", "l1")])
def test_threaded_folds_equal_serial_ones(loss, term):
    X, y = generate_rows(loss, 300, 2100)
    X[:, 0] *= 30
    serial, threaded = (rd.fit(rd.parse(f"loss {loss}\npenalty {term}"), X, y, n_jobs=count) for count in (1, 3))
    assert serial.chosen == threaded.chosen
    assert serial.stats == threaded.stats
    np.testing.assert_array_equal(serial.cv[term].fold_scores, threaded.cv[term].fold_scores)


@pytest.mark.parametrize("signal_width", [3, 400])
def test_tuned_elastic_net_is_as_good_as_the_better_of_lasso_and_ridge(signal_width):
    rng = np.random.default_rng(1)
    X = rng.standard_normal((150, 400))
    y = X[:, :signal_width].sum(axis=1) / np.sqrt(signal_width) + 0.3 * rng.standard_normal(150)
    losses = {
        penalty: min(
            curve.scores.min() for curve in rd.fit(rd.parse(f"loss squared\npenalty {penalty}"), X, y).cv.values()
        )
        for penalty in ("l1", "l2", "l1 + l2")
    }
    assert losses["l1 + l2"] <= 1.03 * min(losses["l1"], losses["l2"])


def test_warm_start_is_the_closest_solution_of_the_same_form():
    starts = WarmStarts()
    for index, (strength, standardize) in enumerate([(1.0, False), (0.1, False), (0.11, "numeric"), (0.001, False)]):
        starts.add({"l1": strength, "standardize": standardize}, np.array([index]))
    assert starts.find_closer({"l1": 0.12, "standardize": False}, {"l1"}) == [1]
    assert starts.find_closer({"l1": 0.0005, "standardize": False}, {"l1"}) is None
