"""Sizes at which working sets, lazy designs and rewrites are used, against scikit-learn and closed forms."""

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from sklearn import linear_model, svm
from sklearn.isotonic import isotonic_regression

import regdsl as rd
from oracle import build_difference_matrix, solve_minimum


def generate_regression(rows, columns, outputs=(), seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((rows, columns))
    X[:, 1:] += 0.7 * X[:, :-1] + 2
    return X, X[:, :80:8] @ rng.standard_normal((10, *outputs)) + rng.standard_normal((rows, *outputs))


def generate_documents(rows, columns):
    X = sp.random_array((rows, columns), density=0.01, format="csr", rng=0)
    return X, X @ np.random.default_rng(0).standard_normal(columns) > 0


@pytest.mark.parametrize("shape", [(150, 3000), (3000, 100), (210, 20_000)])
def test_a_lasso_path_matches_scikit_learn(shape):
    X, y = generate_regression(*shape)
    path = rd.path(rd.parse("loss squared\npenalty l1"), X, y)
    assert path.gaps.max() <= 1e-6
    assert not path.coefs[0].any()
    assert path.coefs[1].any()
    for index in 10, 50:
        reference = linear_model.Lasso(path.strengths[index], tol=1e-9, max_iter=10**5).fit(X, y)
        assert path.coefs[index] == pytest.approx(reference.coef_, abs=1e-5)
        assert path.intercepts[index] == pytest.approx(reference.intercept_, abs=1e-4)


@pytest.mark.parametrize("term", ["group(4)", "compress(diff, l1)", "l2", "compress(grid(8, 12), l1)", "l1 + 0.1 * l2"])
@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_a_path_equals_single_fits_in_any_order(loss, term):
    X, y = generate_regression(50, 96)
    strengths = [0.05, 0.2, 0.01]
    y = y > np.median(y)
    path = rd.path(rd.parse(f"loss {loss}\npenalty {term}"), X, y, strengths)
    fits = [
        rd.fit(rd.parse(f"loss {loss}\npenalty {strength} * {term}"), X, y, solver="multipliers")
        for strength in strengths
    ]
    assert path.objectives == pytest.approx([fit.objective for fit in fits], rel=2e-6)


@pytest.mark.parametrize("shape", [(60, 2000), (500, 90)])
def test_ridge_matches_its_closed_form(shape):
    X, Y = generate_regression(*shape, outputs=(8,))
    centered = X - X.mean(axis=0)
    coef = np.linalg.solve(centered @ centered.T + 0.3 * len(X) * np.eye(len(X)), Y - Y.mean(axis=0)).T @ centered
    assert rd.fit(rd.parse("loss squared\npenalty 0.3 * l2"), X, Y, tol=1e-10).coef == pytest.approx(coef, abs=1e-5)


def test_l21_matches_scikit_learn():
    X, Y = generate_regression(100, 800, outputs=(6,))
    reference = linear_model.MultiTaskLasso(0.5, tol=1e-10).fit(X, Y)
    assert rd.fit(rd.parse("loss squared\npenalty 0.5 * l21"), X, Y).coef == pytest.approx(reference.coef_, abs=1e-4)


@pytest.mark.parametrize("term", ["3e-4 * l1", "1e-3 * l2"])
def test_sparse_logistic_regression_matches_scikit_learn(term):
    X, y = generate_documents(1500, 4000)
    strength = float(term.split()[0])
    settings = {"alpha": 1500 * strength, "l1_ratio": float("l1" in term), "tol": 1e-8, "fit_intercept": False}
    solver = "newton-cd" if "l1" in term else "newton-cg"
    reference = linear_model.LogisticRegression(solver=solver, **settings).fit(X, y)
    fit = rd.fit(rd.parse(f"loss logistic\npenalty {term}\noption intercept=false"), X, y)
    assert fit.decision_function(X) == pytest.approx(reference.decision_function(X), abs=5e-3)


def test_hinge_matches_libsvm():
    X, y = generate_regression(600, 100)
    reference = svm.SVC(kernel="linear", C=1 / (600 * 0.1), tol=1e-8).fit(X, y > np.median(y))
    fit = rd.fit(rd.parse("loss hinge\npenalty 0.1 * l2"), X, y > np.median(y))
    assert fit.coef == pytest.approx(reference.coef_[0], abs=1e-3)


def test_multinomial_matches_scikit_learn():
    X, Y = generate_regression(400, 90, outputs=(4,))
    y = np.argmax(Y - Y.mean(axis=0), axis=1)
    reference = linear_model.LogisticRegression(alpha=400 * 0.05, solver="newton-cg", tol=1e-10).fit(X, y)
    fit = rd.fit(rd.parse("loss multinomial\npenalty 0.05 * l2"), X, y)
    assert fit.predict_proba(X) == pytest.approx(reference.predict_proba(X), abs=1e-3)


def test_denoising_a_long_signal_meets_the_optimality_conditions():
    size = 30_000
    strength = 2e-4
    y = np.repeat(np.arange(30) % 4, 1000) + np.random.default_rng(0).standard_normal(size)
    fit = rd.fit(rd.parse(f"loss squared\npenalty {strength} * compress(diff, l1)"), sp.eye_array(size), y)
    flows = np.cumsum(fit.coef + fit.intercept - y)[:-1] / size
    jumps = np.diff(fit.coef)
    assert fit.solver == "fista"
    assert np.abs(flows).max() <= strength * 1.001
    assert flows[jumps != 0] == pytest.approx(strength * np.sign(jumps[jumps != 0]), rel=1e-3)


def test_an_increasing_signal_is_isotonic_regression():
    y = np.linspace(0, 3, 2000) + np.random.default_rng(0).standard_normal(2000)
    fit = rd.fit(rd.parse("loss squared\nrequire increasing\noption intercept=false"), sp.eye_array(2000), y)
    assert fit.coef == pytest.approx(isotonic_regression(y), abs=1e-4)


@pytest.mark.parametrize("extra", ["", "+ 0.01 * l1", "+ 0.1 * l2\nrequire nonneg"])
def test_cut_pursuit_agrees_with_multipliers_on_images(extra):
    rng = np.random.default_rng(0)
    image = np.zeros((20, 20))
    image[4:12, 6:15] = 1
    X = rng.standard_normal((120, 400))
    spec = rd.parse(f"loss logistic\npenalty 0.01 * compress(grid(20, 20), l1) {extra}")
    y = X @ image.ravel() > 0
    actual, expected = (rd.fit(spec, X, y, solver=solver) for solver in ("cut_pursuit", "multipliers"))
    assert actual.objective == pytest.approx(expected.objective, rel=2e-6)
    assert len(np.unique(actual.coef)) < 120


@pytest.mark.parametrize("term", ["0.01 * l2", "0.01 * l1"])
def test_a_fit_within_a_few_directions_is_one_on_the_reduced_features(term):
    X, y = generate_documents(60, 3000)
    R = sp.kron(sp.eye_array(10), np.ones((1, 300))).toarray()
    fit = rd.fit(rd.parse(f"loss logistic\npenalty 0.01 * {term}\nrequire within(R)", R=R), X, y)
    reduced = rd.fit(rd.parse(f"loss logistic\npenalty 3 * {term}"), X @ R.T, y, solver="cvxpy")
    assert fit.objective == pytest.approx(reduced.objective, rel=2e-6)


@pytest.mark.parametrize("term", ["l1", "group(5)", "l21"])
@pytest.mark.parametrize("loss", ["squared", "logistic"])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_path_over_uncentered_tasks_needs_no_second_solver(loss, term, sparse):
    X, y = generate_documents(900, 600) if sparse else generate_regression(240, 600)
    options = {"task": np.arange(len(y)) % 3, "sample_weight": 1 + np.arange(len(y)) % 4}
    y = 1.0 * (y if sparse else y > np.median(y))
    path = rd.path(rd.parse(f"loss {loss}\npenalty {term}"), X, y, solver="working_set", **options)
    spec = rd.parse(f"loss {loss}\npenalty {path.strengths[40]} * {term}")
    assert path.gaps.max() <= 1e-6
    assert path.objectives[40] == pytest.approx(rd.fit(spec, X, y, solver="multipliers", **options).objective, rel=2e-6)


@pytest.mark.parametrize("term", ["0.05 * l1", "0.05 * group(4)", "0.1 * l21", "0.05 * compress(grid(8, 12), l1)"])
def test_interior_point_agrees_with_cvxpy_on_more_features_than_rows(term):
    X, Y = generate_regression(30, 96, outputs=(2,))
    spec = rd.parse(f"loss quantile(0.7)\npenalty {term}")
    actual, expected = (rd.fit(spec, X, Y, solver=solver) for solver in ("interior_point", "cvxpy"))
    assert actual.gap <= 1e-6
    assert actual.objective == pytest.approx(expected.objective, rel=2e-6)


@pytest.mark.parametrize("penalty", ["0.05 * compress(diff, l1)", "0.1 * l2\nrequire increasing"])
def test_coupled_outputs_with_differences_go_to_cut_pursuit(penalty):
    X, Y = generate_regression(200, 600, outputs=(3,))
    spec = rd.parse(f"loss multinomial\npenalty {penalty}")
    y = np.argmax(Y - Y.mean(axis=0), axis=1)
    fit = rd.fit(spec, X, y)
    assert (fit.solver, fit.notes) == ("cut_pursuit", ())
    assert fit.objective == pytest.approx(rd.fit(spec, X, y, solver="working_set").objective, rel=2e-6)


@pytest.mark.parametrize("loss", ["squared", "quantile(0.5)"])
def test_a_wide_lasso_under_a_sum_matches_cvxpy(loss):
    X, y = generate_regression(40, 600)
    fit = rd.fit(rd.parse(f"loss {loss}\npenalty 0.05 * l1\nrequire sum_to(1)"), X, y, solver="native")
    w, b = cp.Variable(600), cp.Variable()
    losses = cp.square(X @ w + b - y) if loss == "squared" else cp.abs(X @ w + b - y)
    assert fit.converged
    assert fit.coef.sum() == pytest.approx(1)
    assert fit.objective == pytest.approx(
        solve_minimum(cp.mean(losses) / 2 + 0.05 * cp.norm1(w), [cp.sum(w) == 1]), rel=2e-6
    )


def test_a_multinomial_trend_filter_matches_cvxpy():
    X, scores = generate_regression(60, 300, (3,))
    y = (scores - scores.mean(axis=0)).argmax(axis=1)
    fit = rd.fit(rd.parse("loss multinomial\npenalty 0.5 * compress(diff(order=2), l1)"), X, y, solver="working_set")
    W, b = cp.Variable((300, 3)), cp.Variable((1, 3))
    margins = X @ W + np.ones((60, 1)) @ b
    losses = cp.log_sum_exp(margins, axis=1) - margins[np.arange(60), y]
    assert fit.converged
    assert fit.objective == pytest.approx(
        solve_minimum(cp.mean(losses) + 0.5 * cp.sum(cp.abs(build_difference_matrix(300, 2) @ W))), rel=2e-6
    )
