"""The gap bounds the true error on collinear and ill-scaled columns, and valid problems of any scale converge."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import regdsl as rd
from regdsl_solvers.common.termination import Termination
from regdsl_solvers.linalg.design import ExplicitDesign
from regdsl_solvers.objective.losses import Squared
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.problem import Problem
from regdsl_solvers.routing.pipeline import Pipeline

pytestmark = pytest.mark.filterwarnings("ignore::regdsl.ConvergenceWarning")

to_fractions = np.vectorize(Fraction, otypes=[object])
# Allows for the rounding of the coefficients that a fit reports.
GAP_TOLERANCE = 1e-9


def compute_exact_error(X, y, fit, ridge=0.0):
    """Return the relative objective error of a ridge fit with an intercept, in rational arithmetic."""
    design = to_fractions(np.column_stack([np.ones(len(y)), X]))
    target = to_fractions(y)
    penalties = to_fractions(np.r_[0.0, np.broadcast_to(ridge, X.shape[1])]) * len(y)
    system = np.column_stack([design.T @ design + np.diag(penalties), design.T @ target])
    for pivot in range(len(system)):
        row = system[pivot] / system[pivot, pivot]
        system -= np.outer(system[:, pivot], row)
        system[pivot] = row

    def compute_objective(coefficients):
        residuals = target - design @ coefficients
        return residuals @ residuals + penalties @ coefficients**2

    return float(1 - compute_objective(system[:, -1]) / compute_objective(to_fractions(np.r_[fit.intercept, fit.coef])))


def generate_powers(degree, seed=0):
    rng = np.random.default_rng(seed)
    years = rng.integers(1880, 2010, 80).astype(float)
    return years[:, None] ** np.arange(1, degree + 1), np.sin(years / 12) + 0.3 * rng.standard_normal(80)


@settings(max_examples=30, derandomize=True, deadline=None, phases=[Phase.explicit, Phase.generate])
@example(seed=1000, noise_exponent=-13, scale_exponents=[6, 7, 14, 14], ridge=1e-12, solver="cvxpy")
@given(
    seed=st.integers(0, 1000),
    noise_exponent=st.integers(-14, -3),
    scale_exponents=st.lists(st.integers(-15, 15), min_size=4, max_size=4),
    ridge=st.sampled_from([0.0, 1e-12, 1e-3]),
    solver=st.sampled_from(["auto", "newton", "cvxpy"]),
)
def test_gap_bounds_error_on_collinear_and_ill_scaled_columns(seed, noise_exponent, scale_exponents, ridge, solver):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((30, 4))
    y = X.sum(axis=1) + rng.standard_normal(30)
    X[:, 1] = X[:, 0] + 10.0**noise_exponent * X[:, 1]
    X *= 10.0 ** np.array(scale_exponents)
    fit = rd.fit(rd.parse("loss squared" + (f"\npenalty {ridge} * l2" if ridge else "")), X, y, solver=solver)
    assert compute_exact_error(X, y, fit, ridge) <= fit.gap + GAP_TOLERANCE


@pytest.mark.parametrize("degree", [3, 5, 6, 7, 10])
def test_gap_bounds_error_on_raw_powers(degree):
    X, y = generate_powers(degree)
    fit = rd.fit(rd.parse("loss squared"), X, y)
    assert compute_exact_error(X, y, fit) <= fit.gap + GAP_TOLERANCE
    assert fit.converged or degree > 5


@pytest.mark.parametrize("loss", ["logistic", "poisson", "huber(0.5)", "quantile(0.7)"])
def test_raw_powers_reach_the_objective_of_an_orthogonal_basis(loss):
    X, signal = generate_powers(4)
    y = {"logistic": signal > 0, "poisson": np.round(np.exp(signal))}.get(loss, signal)
    basis = np.polynomial.legendre.legvander((X[:, 0] - 1945) / 65, 4)[:, 1:]
    expected = rd.fit(rd.parse(f"loss {loss}"), basis, y)
    fit = rd.fit(rd.parse(f"loss {loss}"), X, y)
    assert fit.converged
    assert fit.objective == pytest.approx(expected.objective, rel=2e-6)


@pytest.mark.parametrize("X", [generate_powers(10)[0], 1e-170 * generate_powers(2)[0]])
def test_unprovable_gap_is_reported_as_ill_conditioning(X):
    y = generate_powers(1)[1]
    design = ExplicitDesign(np.column_stack([X - X.mean(axis=0), np.ones(len(y))]))
    risk = Risk(design, Squared(), y, np.full(len(y), 1 / len(y)), np.zeros(len(y)), intercept=X.shape[1])
    result = Pipeline(Problem(risk, ()), "newton").solve()
    assert result.termination is Termination.ILL_CONDITIONED
    assert result.gap > 0.1


@pytest.mark.parametrize(
    "penalty", ["", "penalty 0.02 * compress(diff, l1)", "penalty 2 * compress(diff(order=2), l2)"]
)
def test_indicators_beside_an_intercept_converge(penalty):
    rng = np.random.default_rng(0)
    levels = rng.integers(6, size=150)
    spec = rd.parse(f"loss squared\n{penalty}")
    assert rd.fit(spec, np.eye(6)[levels], levels // 2 + rng.standard_normal(150), solver="native").converged


@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("operator", ["diff", "dct(6)"])
def test_one_huge_column_converges_to_the_limit_of_large_ones(loss, operator):
    """Beyond a scale of 1e6, the column's coefficient is too small to change the penalty."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((80, 6))
    y = X.sum(axis=1) + 2 * rng.standard_normal(80) > 0
    spec = rd.parse(f"loss {loss}\npenalty 0.02 * compress({operator}, l1)")
    expected = rd.fit(spec, X * [1, 1, 1e6, 1, 1, 1], y * 1.0)
    fit = rd.fit(spec, X * [1, 1, 1e14, 1, 1, 1], y * 1.0)
    assert fit.converged
    assert fit.objective == pytest.approx(expected.objective, rel=1e-5)


def test_constant_target_without_intercept_is_fitted():
    X = 1 + 0.1 * np.random.default_rng(0).standard_normal((30, 10))
    spec = rd.parse("loss squared\npenalty 1e-6 * l1 + 1e-6 * compress(smooth, l1)\noption intercept=false")
    fit = rd.fit(spec, X, np.full(30, 2.0), solver="multipliers")
    least_squares = np.linalg.lstsq(X, np.full(30, 2.0))[1][0] / 60
    assert fit.converged
    assert fit.objective == pytest.approx(least_squares, abs=1e-5)


def test_separable_zero_counts_raise_an_error():
    rng = np.random.default_rng(0)
    is_flagged = np.arange(100) % 10 == 0
    X = np.column_stack([rng.standard_normal(100), is_flagged])
    y = np.where(is_flagged, 0, rng.poisson(3, 100))
    with pytest.raises(rd.Error, match="counts are all 0"):
        rd.fit(rd.parse("loss poisson"), X, y)
    y[0] = 1
    assert rd.fit(rd.parse("loss poisson"), X, y).converged


@pytest.mark.parametrize("seed", range(6))
def test_splines_and_fused_levels_that_share_a_constant_are_certified(seed):
    rng = np.random.default_rng(seed)
    rows = {f"x{index}": rng.lognormal(size=300) for index in range(6)} | {"level": rng.choice(list("abcde"), 300)}
    y = np.log(rows["x0"]) + (rows["level"] == "a") + rng.standard_normal(300)
    text = "feature spline(all_numeric)\nloss squared\npenalty 0.01 * fused + 0.1 * roughness"
    expected = rd.fit(rd.parse(text), rows, y, solver="native")
    fit = rd.fit(rd.parse(f"{text}\noption intercept=false"), rows, y, solver="native")
    assert fit.gap < 1e-6
    assert fit.objective == pytest.approx(expected.objective, rel=2e-6)
