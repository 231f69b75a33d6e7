"""The graphical lasso against CVXPY and its optimality conditions."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import regdsl as rd


def generate_covariance(size, samples, seed=0):
    rows = np.random.default_rng(seed).standard_normal((samples, size + 1))
    rows = rows[:, 1:] + 0.7 * rows[:, :-1]
    return rows.T @ rows / samples


def compute_objective(S, alpha, K):
    return np.vdot(S, K) + alpha * np.abs(K).sum() - 2 * np.log(np.linalg.cholesky(K).diagonal()).sum()


def assert_optimal(S, alpha, K):
    """Check the subgradient conditions, each relative to the standard deviations of its two variables."""
    np.testing.assert_array_equal(K, K.T)
    deviations = np.sqrt(S.diagonal() + alpha)
    units = np.outer(deviations, deviations)
    assert np.linalg.eigvalsh(K * units)[0] > 0
    residual = np.linalg.inv(K * units) * units - S
    violation = np.where(K == 0, np.abs(residual) - alpha, np.abs(residual - alpha * np.sign(K)))
    assert (violation <= 1e-2 * alpha + 1e-6 * units).all()


@pytest.mark.parametrize(("samples", "alpha"), [(50, 0.1), (4, 0.3), (4, 0.02)])
def test_matches_cvxpy(samples, alpha):
    S = generate_covariance(8, samples)
    K = cp.Variable((8, 8), symmetric=True)
    optimum = cp.Problem(cp.Minimize(cp.trace(S @ K) + alpha * cp.sum(cp.abs(K)) - cp.log_det(K))).solve("CLARABEL")
    actual = rd.graphical_lasso(S, alpha)
    assert compute_objective(S, alpha, actual) == pytest.approx(optimum, abs=2e-6)
    np.testing.assert_array_equal(actual != 0, np.abs(K.value) > 1e-4)


@settings(max_examples=60)
@given(st.integers(1, 30), st.integers(1, 40), st.floats(-4, 0.5), st.integers(0, 999), st.sampled_from([0, 1, 3]))
def test_is_optimal_at_any_rank_and_units(size, samples, exponent, seed, decades):
    units = 10 ** np.random.default_rng(seed).uniform(-decades, decades / 3, size)
    S = generate_covariance(size, samples, seed) * np.outer(units, units)
    alpha = 10**exponent
    assert_optimal(S, alpha, rd.graphical_lasso(S, alpha, tol=1e-9))


@pytest.mark.parametrize("scale", [1e-200, 1e-12, 1e12, 1e200])
def test_scale_does_not_matter(scale):
    S = generate_covariance(20, 5)
    np.testing.assert_allclose(
        rd.graphical_lasso(S * scale, 0.1 * scale) * scale, rd.graphical_lasso(S, 0.1), atol=1e-4
    )


@pytest.mark.parametrize("alpha", [1e-2, 1e-4, 1e-7])
@pytest.mark.parametrize(
    "S", [scipy.linalg.hilbert(25), np.ones((25, 25)), generate_covariance(25, 3), np.zeros((3, 3))]
)
def test_badly_conditioned(S, alpha):
    assert_optimal(S, alpha, rd.graphical_lasso(S, alpha, tol=1e-10))


def test_tol_bounds_the_objective():
    S = generate_covariance(120, 20)
    optimum = compute_objective(S, 0.1, rd.graphical_lasso(S, 0.1, tol=1e-12))
    for tol in 1, 1e-2, 1e-6:
        assert -1e-10 <= compute_objective(S, 0.1, rd.graphical_lasso(S, 0.1, tol=tol)) - optimum <= tol


def test_components_are_solved_independently():
    order = np.random.default_rng(0).permutation(16)
    blocks = [generate_covariance(9, 30), generate_covariance(6, 30, 1), np.array([[2.0]])]
    expected = scipy.linalg.block_diag(*(rd.graphical_lasso(block, 0.1) for block in blocks))
    actual = rd.graphical_lasso(sp.csr_array(scipy.linalg.block_diag(*blocks)[order][:, order]), 0.1)
    np.testing.assert_allclose(actual, expected[order][:, order], atol=1e-3)


def test_no_penalty_gives_the_inverse():
    S = generate_covariance(6, 40)
    np.testing.assert_allclose(rd.graphical_lasso(S, 0), np.linalg.inv(S), atol=1e-12)


def test_takes_single_precision_and_does_not_modify_its_input():
    S = generate_covariance(60, 5).astype(np.float32)
    assert_optimal(S.astype(float), 0.1, rd.graphical_lasso(S, 0.1))
    S = generate_covariance(10, 5)
    S.flags.writeable = False
    assert_optimal(S, 0.1, rd.graphical_lasso(S, 0.1))


def test_iteration_limit_warns_and_stays_definite(monkeypatch):
    monkeypatch.setattr("regdsl_solvers.methods.graphical_lasso._MAX_SWEEPS", 1)
    with pytest.warns(rd.ConvergenceWarning, match="did not reach"):
        K = rd.graphical_lasso(generate_covariance(30, 3), 0.01)
    assert np.linalg.eigvalsh(K)[0] > 0


@pytest.mark.parametrize(
    ("S", "alpha", "tol", "message"),
    [
        ([[1, 2], [2, 1]], 5, 1e-6, "indefinite"),
        ([[1e-20, 2e-20], [2e-20, 1e-20]], 0.1, 1e-6, "indefinite"),
        ([[-1]], 2, 1e-6, "indefinite"),
        ([[1, 0.5], [0, 1]], 0.1, 1e-6, "symmetric"),
        ([[1, 0, 0], [0, 1, 0]], 0.1, 1e-6, "square"),
        ([[1, 0], [0]], 0.1, 1e-6, "square"),
        ([["a"]], 0.1, 1e-6, "real numbers"),
        ([[1, np.nan], [np.nan, 1]], 0.1, 1e-6, "NaN"),
        ([[1, 1], [1, 1]], 0, 1e-6, "singular"),
        ([[1]], -1, 1e-6, "alpha"),
        ([[1]], 1, 0, "tol"),
    ],
)
def test_invalid_arguments_are_rejected(S, alpha, tol, message):
    with pytest.raises(rd.Error, match=message):
        rd.graphical_lasso(S, alpha, tol=tol)
