"""The solvers for sums of terms and requirements, against hand-written CVXPY."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.fft
import scipy.sparse as sp

import regdsl as rd
from oracle import LOSSES, solve_minimum
from regdsl_solvers.duality.certificate import certify
from regdsl_solvers.linalg.design import ExplicitDesign
from regdsl_solvers.linalg.operators import Differences, create_grid_differences
from regdsl_solvers.methods import SOLVERS
from regdsl_solvers.methods.admm.gram_bound import GramBound
from regdsl_solvers.objective.atoms import L1
from regdsl_solvers.objective.losses import Squared
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.problem import Pair, Problem, Solution

WIDTH = 24
DCT = scipy.fft.dct(np.eye(WIDTH), norm="ortho", axis=0)
INEQUALITIES = np.random.default_rng(1).standard_normal((3, WIDTH))
UPPER_BOUNDS = np.linspace(0.1, 0.5, WIDTH)


def create_target(loss, signal):
    if loss == "poisson":
        return np.random.default_rng(0).poisson(np.exp(signal / signal.std())).astype(float)
    return np.sign(signal) if loss in ("logistic", "hinge", "squared_hinge") else signal


def create_data(loss, row_count):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((row_count, WIDTH))
    signal = X @ np.repeat([0.0, 0.7, 0.0, -0.4], WIDTH // 4) + rng.standard_normal(row_count)
    return X, create_target(loss, signal)


def assert_optimal(fit, loss, X, y, describe_penalty, *, has_intercept=True):
    w = cp.Variable(X.shape[1])
    penalty, constraints = describe_penalty(w)
    predictions = X @ w + (cp.Variable() if has_intercept else 0)
    expected = solve_minimum(cp.sum(LOSSES[loss](y, predictions)) / len(y) + penalty, constraints)
    assert fit.converged
    assert fit.objective == pytest.approx(expected, rel=3e-6, abs=1e-7)


SUMS = {
    "0.05 * l1 + 0.05 * compress(dct, l1)": lambda w: (0.05 * cp.norm1(w) + 0.05 * cp.norm1(DCT @ w), []),
    "0.05 * compress(diff, l1) + 0.05 * group(6)": lambda w: (
        0.05 * cp.tv(w) + 0.05 * np.sqrt(6) * cp.sum(cp.norm(cp.reshape(w, (4, 6), order="C"), axis=1)),
        [],
    ),
    "2 * compress(diff(order=2), l2)\nrequire nonneg": lambda w: (cp.sum_squares(cp.diff(w, 2)), [w >= 0]),
    "0.05 * l1\nrequire sum_to(1)": lambda w: (0.05 * cp.norm1(w), [cp.sum(w) == 1]),
    "0.05 * l1\nrequire linear(A, -1)": lambda w: (0.05 * cp.norm1(w), [INEQUALITIES @ w <= -1]),
    "0.1 * l2\nrequire nonneg, sum_to(1)": lambda w: (0.05 * cp.sum_squares(w), [w >= 0, cp.sum(w) == 1]),
    "0.1 * compress(diff, l1) + 0.02 * l1\nrequire bounds(-0.2, 0.3)": lambda w: (
        0.1 * cp.tv(w) + 0.02 * cp.norm1(w),
        [w >= -0.2, w <= 0.3],
    ),
    "0.1 * compress(diff, l1)\nrequire bounds(0.05, upper)": lambda w: (0.1 * cp.tv(w), [w >= 0.05, w <= UPPER_BOUNDS]),
}
SUM_NAMES = list(SUMS)
CASES = [
    *(("admm", name) for name in SUM_NAMES[:4]),
    *(("linear_constraints", name) for name in SUM_NAMES[3:6]),
    *(("cut_pursuit", name) for name in SUM_NAMES[6:]),
]


def parse_sum(loss, penalty):
    return rd.parse(f"loss {loss}\npenalty {penalty}", A=INEQUALITIES, upper=UPPER_BOUNDS)


@pytest.mark.parametrize(("loss", "row_count"), [("squared", 16), ("logistic", 60), ("poisson", 16)])
@pytest.mark.parametrize(("solver", "penalty"), CASES)
def test_sum_reaches_the_optimum(solver, penalty, loss, row_count):
    X, y = create_data(loss, row_count)
    assert_optimal(rd.fit(parse_sum(loss, penalty), X, y, solver=solver), loss, X, y, SUMS[penalty])


@pytest.mark.parametrize("loss", ["hinge", "quantile(0.3)", "huber(0.7)", "squared_hinge"])
def test_admm_reaches_the_optimum_under_a_piecewise_loss(loss):
    X, y = create_data(loss, 40)
    assert_optimal(rd.fit(parse_sum(loss, SUM_NAMES[1]), X, y, solver="admm"), loss, X, y, SUMS[SUM_NAMES[1]])


def test_admm_makes_the_zeros_of_both_terms_exact():
    w = rd.fit(parse_sum("squared", SUM_NAMES[0]), *create_data("squared", 16), solver="admm").coef
    assert (w == 0).any()
    assert (np.abs(DCT @ w) < 1e-14).any()


def test_cut_pursuit_meets_bounds_exactly():
    w = rd.fit(parse_sum("squared", SUM_NAMES[6]), *create_data("squared", 60), solver="cut_pursuit").coef
    assert (w.min(), w.max()) == (-0.2, 0.3)


@pytest.mark.parametrize("is_stacked", [False, True])
def test_admm_couples_tasks(is_stacked):
    X, y = create_data("squared", 40)
    Y = np.column_stack([y, y[::-1] + X[:, 0]])
    spec = rd.parse("loss squared\npenalty 0.1 * compress(diff, l1) + 0.1 * l21")
    arguments = (np.vstack([X, X]), Y.T.ravel(), np.repeat([0, 1], len(X))) if is_stacked else (X, Y)
    expected = rd.fit(spec, *arguments, solver="cvxpy").objective
    assert rd.fit(spec, *arguments, solver="admm").objective == pytest.approx(expected, rel=2e-6)


@pytest.mark.parametrize(
    ("solver", "penalty"),
    [
        ("banded", "tune(0.3, 0.1, 0.03) * compress(diff(order=2), l1)\nrequire bounds(-0.2, 0.3)"),
        ("admm", "tune(0.3, 0.1, 0.03) * compress(diff, l1) + 0.05 * group(6)"),
        ("linear_constraints", "tune(0.3, 0.1, 0.03) * l1\nrequire sum_to(1)"),
        ("cut_pursuit", "tune(0.3, 0.1, 0.03) * compress(diff, l1)\nrequire bounds(-0.2, 0.3)"),
    ],
)
def test_folds_score_as_exact_solutions_do_for_any_n_jobs(solver, penalty):
    X, y = create_data("logistic", WIDTH if solver == "banded" else 60)
    spec = parse_sum("logistic", penalty)
    serial, parallel, exact = (
        next(iter(rd.fit(spec, X, y, solver=name, n_jobs=n_jobs).cv.values())).scores
        for name, n_jobs in [(solver, 1), (solver, 2), ("multipliers", 1)]
    )
    np.testing.assert_array_equal(serial, parallel)
    np.testing.assert_allclose(serial, exact, rtol=1e-2)


TREND_FILTERS = {
    "0.01 * compress(diff, l1)": lambda w: (0.01 * cp.tv(w), []),
    "0.05 * compress(diff(order=2), l1)": lambda w: (0.05 * cp.norm1(cp.diff(w, 2)), []),
    "0.5 * compress(diff(order=3), l1)": lambda w: (0.5 * cp.norm1(cp.diff(w, 3)), []),
    "0.05 * compress(diff(order=2), l1) + 0.002 * l1 + 0.02 * compress(diff, l2)\nrequire bounds(-1, 0.5)": lambda w: (
        0.05 * cp.norm1(cp.diff(w, 2)) + 0.002 * cp.norm1(w) + 0.01 * cp.sum_squares(cp.diff(w)),
        [w >= -1, w <= 0.5],
    ),
    "0.05 * compress(diff(order=2), l1)\nrequire increasing": lambda w: (
        0.05 * cp.norm1(cp.diff(w, 2)),
        [cp.diff(w) >= 0],
    ),
}
SIGNAL_LENGTH = 250


def create_signal(loss):
    noise = np.random.default_rng(0).standard_normal(SIGNAL_LENGTH)
    return create_target(loss, np.sin(np.linspace(-2, 4, SIGNAL_LENGTH)) + 0.3 * noise)


@pytest.mark.parametrize(
    ("loss", "has_intercept"), [("squared", False), ("squared", True), ("poisson", False), ("quantile(0.3)", False)]
)
@pytest.mark.parametrize("penalty", TREND_FILTERS)
def test_trend_filter_reaches_the_optimum(penalty, loss, has_intercept):
    is_observed = np.arange(SIGNAL_LENGTH) % 7 > 0
    X = sp.eye_array(SIGNAL_LENGTH, format="csr")[is_observed]
    y = create_signal(loss)[is_observed]
    spec = rd.parse(f"loss {loss}\noption intercept={str(has_intercept).lower()}\npenalty {penalty}")
    assert_optimal(rd.fit(spec, X, y, solver="banded"), loss, X, y, TREND_FILTERS[penalty], has_intercept=has_intercept)


def test_trend_filter_is_linear_between_its_knots():
    spec = rd.parse("loss squared\noption intercept=false\npenalty 0.05 * compress(diff(order=2), l1)")
    fit = rd.fit(spec, sp.eye_array(SIGNAL_LENGTH), create_signal("squared"), solver="banded")
    assert np.count_nonzero(np.abs(np.diff(fit.coef, 2)) > 1e-14) < 15


def create_denoising_problem(signal, pairs):
    size = len(signal)
    design = ExplicitDesign(sp.eye_array(size, format="csr"))
    return Problem(Risk(design, Squared(), signal, np.full(size, 1 / size), np.zeros(size)), pairs)


def test_cvxpy_memory_estimate_follows_the_sparsity():
    size = 100_000
    problem = create_denoising_problem(np.zeros(size), (Pair(L1(), Differences(size, 2)),))
    assert SOLVERS["cvxpy_clarabel"].estimate(problem).bytes < 2e9


def test_gram_bound_is_diagonal_for_a_large_volume():
    operator = create_grid_differences((24, 24, 24))
    bound = GramBound.from_operator(operator)
    probe = np.indices((24, 24, 24)).sum(axis=0).reshape(1, -1) % 2 - 0.5
    assert not bound.is_exact
    assert np.sum(bound.matrix.diagonal() * probe**2) >= np.sum(operator.apply(probe) ** 2)


@pytest.mark.parametrize("loss", ["squared", "logistic", "hinge"])
@pytest.mark.parametrize("penalty", [SUM_NAMES[2], SUM_NAMES[6]])
def test_banded_solver_takes_a_design_of_few_rows(penalty, loss):
    X, y = create_data(loss, 16)
    assert_optimal(rd.fit(parse_sum(loss, penalty), X, y, solver="banded"), loss, X, y, SUMS[penalty])


def test_admm_denoises_by_isotropic_total_variation():
    side = 16
    image = np.tri(side) + 0.3 * np.random.default_rng(0).standard_normal((side, side))
    fit = rd.denoise(
        rd.parse(f"loss squared\npenalty 0.001 * total_variation({side}, {side}, isotropic=true)"), image, solver="admm"
    )
    W = cp.Variable((side, side))
    vertical = cp.vstack([cp.diff(W, axis=0), np.zeros((1, side))])
    horizontal = cp.hstack([cp.diff(W, axis=1), np.zeros((side, 1))])
    norms = cp.norm(cp.vstack([cp.vec(vertical, order="C"), cp.vec(horizontal, order="C")]), axis=0)
    assert fit.converged
    assert fit.objective == pytest.approx(
        solve_minimum(cp.sum_squares(W - image) / (2 * side**2) + 0.001 * cp.sum(norms)), rel=3e-6
    )


def test_loss_absorbs_the_dual_residual_of_a_diagonal_design():
    signal = create_signal("squared")
    problem = create_denoising_problem(signal, (Pair(L1(1e3), Differences(SIGNAL_LENGTH)),))
    duals = np.cumsum(signal.mean() - signal)[None, :-1] / SIGNAL_LENGTH
    point = np.full((1, SIGNAL_LENGTH), signal.mean())
    wrong_slopes = np.zeros(SIGNAL_LENGTH)
    assert certify(problem, Solution(point, (duals,), wrong_slopes)).gap < 1e-10
