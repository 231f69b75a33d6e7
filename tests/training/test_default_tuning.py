"""A term without a strength tunes to a good model, whatever the term and the number of jobs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import KFold

import regdsl as rd

FEATURE_COUNT = 12
INPUTS = {
    "C": 0.7 ** np.abs(np.subtract.outer(np.arange(FEATURE_COUNT), np.arange(FEATURE_COUNT))),
    "P": np.eye(FEATURE_COUNT) + 0.1 * np.random.default_rng(0).standard_normal((FEATURE_COUNT, FEATURE_COUNT)),
    "R": np.kron(np.eye(3), np.ones(4)),
}
SINGLE_OUTPUT_TERMS = [
    "l1",
    "l2",
    "group(3)",
    "compress(diff, l1)",
    "compress(diff(order=2), l2)",
    "compress(grid(3, 4), l1)",
    "compress(dct, l1)",
    "compress(P, l1)",
    "prior(C)",
    "project(R, shrink=0.05)",
    "project(R, l1, shrink=0.05)",
]
MULTI_OUTPUT_TERMS = ["l21", "nuclear", "pooled", "matrix_normal", "shared(1)"]
LOSSES = ["squared", "logistic"]
FOLDS = KFold(3, shuffle=True, random_state=0)
MAX_EXCESS = 1.05


def generate_planted_data(loss, terms, seed):
    """Return rows of a random common scale, and targets from a sparse, piecewise constant coefficient vector."""
    rng = np.random.default_rng(seed)
    row_count = 120
    X = rng.standard_normal((row_count, FEATURE_COUNT)) + 0.5 * rng.standard_normal((row_count, 1))
    coefficients = np.repeat([1.0, 0.0, -0.7], 4)
    if set(terms) & set(MULTI_OUTPUT_TERMS):
        coefficients = coefficients[:, None] * rng.uniform(0.7, 1.3, (FEATURE_COUNT, 3))
    signal = X @ coefficients
    noise = rng.logistic(size=signal.shape)
    y = signal + 10 ** rng.uniform(-1.5, 0.3) * noise if loss == "squared" else (signal + 1.5 * noise > 0) * 1.0
    return X * 10 ** rng.uniform(-2, 2), y


def fit_terms(loss, terms, X, y, strengths=None, **options):
    factors = [""] * len(terms) if strengths is None else [f"tune({str(each.tolist())[1:-1]}) * " for each in strengths]
    penalty = " + ".join(factor + term for factor, term in zip(factors, terms, strict=True))
    return rd.fit(rd.parse(f"loss {loss}\npenalty {penalty}", **INPUTS), X, y, cv=FOLDS, **options)


def get_least_loss(fit):
    return min(curve.scores.min() for curve in fit.cv.values())


def assert_default_is_near_best(loss, terms, seed, exponents):
    X, y = generate_planted_data(loss, terms, seed)
    serial, parallel = (fit_terms(loss, terms, X, y, n_jobs=n_jobs) for n_jobs in (1, 2))
    assert serial.chosen == parallel.chosen
    for name, curve in serial.cv.items():
        assert np.array_equal(curve.values, parallel.cv[name].values)
        assert np.array_equal(curve.fold_scores, parallel.cv[name].fold_scores)

    # The reference grids depend on the scale of X alone. Every combination of two listed strengths is evaluated.
    is_quadratic = ["l1" not in term and term not in ("group(3)", "l21", "nuclear") for term in terms]
    grids = [X.std() ** (2 if quadratic else 1) * 10.0**exponents for quadratic in is_quadratic]
    assert get_least_loss(serial) <= MAX_EXCESS * get_least_loss(fit_terms(loss, terms, X, y, grids))


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("term", SINGLE_OUTPUT_TERMS + MULTI_OUTPUT_TERMS)
@settings(max_examples=1)
@given(seed=st.integers(0, 1000))
def test_default_fit_of_one_term_is_near_the_best_on_a_dense_grid(loss, term, seed):
    assert_default_is_near_best(loss, [term], [seed, len(term)], np.arange(-4.5, 1.6, 0.2))


@pytest.mark.parametrize("loss", LOSSES)
@settings(max_examples=3)
@given(
    terms=st.lists(st.sampled_from([*SINGLE_OUTPUT_TERMS, "pooled"]), min_size=2, max_size=2, unique=True),
    seed=st.integers(0, 1000),
)
def test_default_fit_of_two_terms_is_near_the_best_on_a_product_grid(loss, terms, seed):
    assert_default_is_near_best(loss, terms, seed, np.arange(-3.5, 0.8, 0.7))
