"""A returned model meets its requirements, and infeasible ones raise, at any scale."""

import numpy as np
import pytest

import regdsl as rd

RIDGE = "loss squared\npenalty 0.1 * l2\n"


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((50, 4))
    return X, X @ [-1.0, 2.0, 0.0, 1.0] + rng.standard_normal(50)


@pytest.mark.parametrize(
    "requirements",
    ["bounds(0, 1e12), sum_to(-1e-3)", "bounds(-1e15, 1e15), sum_to(1), sum_to(1.001)", "nonneg, sum_to(-1e-9)"],
)
def test_infeasible_requirements_raise_beside_large_bounds(data, requirements):
    with pytest.raises(rd.Error, match="no coefficients meet"):
        rd.fit(rd.parse(f"{RIDGE}require {requirements}"), *data)


def test_infeasible_requirements_raise_beside_a_large_active_bound(data):
    A = np.array([[-1.0, 0, 0, 0], [0, -1, -1, 0], [0, 1, 1, 0]])
    with pytest.raises(rd.Error, match="no coefficients meet"):
        rd.fit(rd.parse(f"{RIDGE}require linear(A, b)", A=A, b=np.array([-1e9, -1, 0.5])), *data)


@pytest.mark.parametrize("scales", [(1e-12, 1e-12), (1e15, 1e15), (1e-10, 1e10)])
def test_scaling_the_rows_of_a_requirement_keeps_the_fit(data, scales):
    A = np.array([[-1.0, 0, -1, 0], [0, 1, 0, 1]])
    b = np.array([-1.0, 1.0])
    text = f"{RIDGE}require linear(A, b)"
    expected = rd.fit(rd.parse(text, A=A, b=b), *data)
    fit = rd.fit(rd.parse(text, A=A * np.array(scales)[:, None], b=b * scales), *data)
    assert fit.converged
    assert (A @ fit.coef <= b + 1e-9).all()
    assert fit.objective == pytest.approx(expected.objective, rel=2e-6)


@pytest.mark.parametrize("term", ["0.01 * l1", "0.01 * group(4)", "0.001 * l1(weights=c)"])
@pytest.mark.parametrize("standardize", ["false", "true"])
def test_monotone_fit_converges_on_columns_of_mixed_scales(term, standardize):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((40, 32)) * rng.choice([0.1, 1e4], 32, p=[0.8, 0.2])
    y = X / X.std(axis=0) @ rng.standard_normal(32)
    inputs = {"c": np.arange(32.0) % 3} if "weights" in term else {}
    spec = rd.parse(f"loss squared\npenalty {term}\nrequire decreasing\noption standardize={standardize}", **inputs)
    fit = rd.fit(spec, X, y)
    assert fit.converged
    assert (np.diff(fit.coef) <= 0).all()
    assert fit.objective <= y.var() / 2


@pytest.mark.parametrize("term", ["group(2)", "compress(diff(order=2), l1)"])
@pytest.mark.parametrize("scale", [1e-12, 1e10])
def test_requirement_over_columns_of_extreme_scale_converges(data, term, scale):
    X, y = data
    fit = rd.fit(rd.parse(f"loss logistic\npenalty 0.02 * {term}\nrequire sum_to(1)"), X * [scale, scale, 1, 1], y > 0)
    assert fit.converged
    assert fit.coef.sum() == pytest.approx(1, rel=1e-9)
