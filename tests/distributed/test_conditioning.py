"""The gap stays a true bound on nearly collinear columns, and objectives without a minimizer are rejected."""

import dask.array as da
import numpy as np
import pytest

import regdsl as rd

pytestmark = pytest.mark.usefixtures("synchronous_scheduler")

ROW_COUNT = 600


def split_rows(X):
    return da.from_array(X, chunks=(250, -1))


@pytest.mark.filterwarnings("ignore::regdsl.ConvergenceWarning")
@pytest.mark.parametrize("distance", [1e-2, 1e-5, 1e-7, 1e-9, 1e-12])
@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("terms", ["", "penalty 0.01 * compress(A, l1)", "require linear(A, 0)"])
def test_gap_bounds_the_error_on_nearly_collinear_free_columns(distance, loss, terms):
    rng = np.random.default_rng(0)
    basis = rng.standard_normal((ROW_COUNT, 3))
    response = basis @ [1, 0.5, -0.5] + rng.logistic(size=ROW_COUNT)
    y = response > 0 if loss == "logistic" else response
    X = basis.copy()
    X[:, 1] = basis[:, 0] + distance * basis[:, 1]
    # The same column space, well conditioned.
    basis[:, 1] = (X[:, 1] - X[:, 0]) / distance
    spec = rd.parse(f"loss {loss}\n{terms}", A=np.array([[0.0, 0, 1]]))
    optimum = rd.fit(spec, basis, y, solver="native", tol=1e-10).objective
    # The fallback solvers cannot reach the smaller distances either, and take long to give up.
    fit = rd.fit(spec, split_rows(X), y, solver="multipliers" if "require" in terms and distance < 1e-5 else "native")
    assert (fit.objective - optimum) / fit.objective <= fit.gap + 1e-9
    assert fit.converged or distance < 1e-5


@pytest.mark.parametrize("terms", ["", "require nonneg", "penalty 0.01 * compress(diff, l1)"])
@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_exactly_collinear_columns_converge(loss, terms):
    rng = np.random.default_rng(0)
    indicators = np.eye(4)[rng.integers(4, size=ROW_COUNT)]
    X = np.c_[indicators, np.tile(rng.standard_normal((ROW_COUNT, 1)), 2)]
    y = (X @ np.arange(6) / 5 + rng.logistic(size=ROW_COUNT) > 0).astype(float)
    assert rd.fit(rd.parse(f"loss {loss}\n{terms}"), split_rows(X), y, solver="native").converged


@pytest.mark.parametrize("is_normalized", [False, True])
def test_only_a_doubtful_direction_costs_a_pass(is_normalized):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((ROW_COUNT, 8))
    X = (X - is_normalized * X.mean(axis=1, keepdims=True)).round(6)
    y = X[:, :4].sum(axis=1) + rng.standard_normal(ROW_COUNT)
    spec = rd.parse("loss squared\npenalty 0.01 * compress(diff, l1)")
    fit = rd.fit(spec, split_rows(X), y, solver="native")
    np.testing.assert_allclose(fit.coef, rd.fit(spec, X, y, solver="native").coef, atol=1e-3)
    assert (fit.iterations > 1) == is_normalized


@pytest.fixture
def separable_counts():
    rng = np.random.default_rng(0)
    X = np.c_[rng.standard_normal(ROW_COUNT), np.arange(ROW_COUNT) % 20 == 0]
    return X, rng.poisson(np.exp(1 + X[:, 0] / 2)) * (1 - X[:, 1])


def test_separable_zero_counts_are_rejected(separable_counts):
    X, y = separable_counts
    with pytest.raises(rd.Error, match="counts are all 0"):
        rd.fit(rd.parse("loss poisson"), split_rows(X), y, solver="native")


def test_a_penalty_bounds_separable_zero_counts(separable_counts):
    X, y = separable_counts
    assert rd.fit(rd.parse("loss poisson\npenalty 1e-4 * l2"), split_rows(X), y, solver="native").converged


def test_tuning_skips_a_separable_fold_and_rejects_separable_data(separable_counts):
    X, y = separable_counts
    spec = rd.parse("loss poisson\npenalty tune(0.01, 0.1) * compress(A)", A=np.array([[1.0, 0]]))
    with pytest.raises(rd.Error, match="counts are all 0"):
        rd.fit(spec, split_rows(X), y, cv=2, solver="native")
    y[0] = 1
    assert rd.fit(spec, split_rows(X), y, cv=2, solver="native").converged
