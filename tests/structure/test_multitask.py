import cvxpy as cp
import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import regdsl as rd
from regdsl.vocabulary.shared_subspace import solve_water_filling

LEARNED_TERMS = ["matrix_normal", "matrix_normal(sparse=true)", "shared(2)", "shared(2, convex=true)"]


def generate_tasks(W, rows, noise=0.3, seed=0):
    """Return X, y and task. `rows` is the row count of every task, or one count per task."""
    rng = np.random.default_rng(seed)
    task = np.repeat(np.arange(len(W)), rows)
    X = rng.standard_normal((len(task), W.shape[1]))
    return X, np.sum(X * W[task], axis=1) + noise * rng.standard_normal(len(task)), task


def generate_low_rank(tasks, features, seed=1):
    rng = np.random.default_rng(seed)
    directions = np.linalg.qr(rng.standard_normal((features, 2)))[0].T
    return 2 * rng.standard_normal((tasks, 2)) @ directions + 0.02 * rng.standard_normal((tasks, features)), directions


def create_ar1_covariance(size, rate):
    return scipy.linalg.toeplitz(rate ** np.arange(size))


def fit_spec(penalty, X, y, task=None, loss="squared", lines="", inputs=None, **options):
    return rd.fit(rd.parse(f"loss {loss}\npenalty {penalty}\n{lines}", **inputs or {}), X, y, task=task, **options)


def solve_gaussian_prior(X, y, task, precision):
    """Return the minimizer of the tasks' mean squared losses plus ½·vec(W)ᵀ·precision·vec(W)."""
    parts = [(X[task == t], y[task == t]) for t in np.unique(task)]
    hessian = scipy.linalg.block_diag(*(A.T @ A / len(b) for A, b in parts)) + precision
    return np.linalg.solve(hessian, np.concatenate([A.T @ b / len(b) for A, b in parts])).reshape(len(parts), -1)


@pytest.fixture(scope="module")
def small_data():
    return generate_tasks(generate_low_rank(5, 6)[0], [8, 12, 20, 9, 15])


@pytest.mark.parametrize(
    "settings",
    ["", "sparse=true", "tasks=T", "features=F", "tasks=identity, sparse=true", "features=identity, task_alpha=0.2",
     "tasks=T, features=F"],
)  # fmt: skip
def test_coefficients_are_optimal_for_the_reported_covariances(small_data, settings):
    given = {"T": create_ar1_covariance(5, 0.6), "F": create_ar1_covariance(6, 0.3)}
    inputs = {name: matrix for name, matrix in given.items() if name in settings}
    model = fit_spec(
        f"0.2 * matrix_normal({settings})", *small_data, lines="option intercept=false", inputs=inputs, tol=1e-10
    )
    tasks = model.structure.get("task_covariance", inputs.get("T", np.eye(5)))
    features = model.structure.get("feature_covariance", inputs.get("F", np.eye(6)))
    expected = solve_gaussian_prior(*small_data, 0.2 * np.linalg.inv(np.kron(tasks, features)))
    np.testing.assert_allclose(model.coef, expected, atol=1e-4)


@pytest.mark.parametrize("scale", [1, 3])
def test_intercepts_are_a_column_of_a_learned_prior(small_data, scale):
    X, y, task = small_data
    y = y - y.mean()
    features = 2 * create_ar1_covariance(6, 0.3)
    term = f"0.2 * matrix_normal(features=F, intercept_scale={scale})"
    model = fit_spec(term, X + 3, y, task, inputs={"F": features}, tol=1e-10)
    covariance = np.kron(model.structure["task_covariance"], scipy.linalg.block_diag(features, 2 * scale**2))
    expected = solve_gaussian_prior(
        np.c_[X - X.mean(axis=0), np.ones(len(y))], y, task, 0.2 * np.linalg.inv(covariance)
    )
    np.testing.assert_allclose(model.coef, expected[:, :-1], atol=1e-4)
    np.testing.assert_allclose(model.intercept + model.coef @ (X + 3).mean(axis=0), expected[:, -1], atol=1e-4)


@pytest.mark.parametrize("settings", ["", "sparse=true, ", "features=identity, "])
def test_intercept_scale_is_the_value_of_a_constant_feature(small_data, settings):
    X, y, task = small_data
    X, y = X - X.mean(axis=0), y - y.mean()
    model = fit_spec(f"0.2 * matrix_normal({settings}intercept_scale=3)", X, y, task, tol=1e-10)
    augmented = np.c_[X, np.full(len(y), 3)], y, task
    expected = fit_spec(f"0.2 * matrix_normal({settings})", *augmented, lines="option intercept=false", tol=1e-10).coef
    np.testing.assert_allclose(np.c_[model.coef, model.intercept / 3], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("matrix_normal", {"correlation", "intercept_scale"}),
        ("matrix_normal(tasks=identity)", {"intercept_scale"}),
        ("matrix_normal(correlation=0.2)", {"intercept_scale"}),
        ("matrix_normal(tasks=identity, features=identity)", set()),
        ("0.1 * matrix_normal", set()),
    ],
)
def test_only_arguments_with_an_effect_are_tuned(term, expected):
    assert len(rd.parse(f"loss logistic\npenalty {term}").with_implicit_tuning().hyperparameters) <= 1
    spec = rd.parse(f"loss squared\npenalty {term}").with_implicit_tuning()
    assert {
        each.name.removeprefix("matrix_normal.") for each in spec.hyperparameters if not each.is_strength
    } == expected


@pytest.mark.parametrize("solver", ["native", "cvxpy"])
def test_pooled_intercepts_match_their_closed_form(small_data, solver):
    X, y, task = small_data
    y = y + 50 + task
    model = fit_spec("0.5 * pooled + 0.2 * pooled_intercept", X + 3, y, task, solver=solver, tol=1e-9)
    precision = np.kron(np.eye(5) - 1 / 5, np.diag([0.5] * 6 + [0.2]))
    expected = solve_gaussian_prior(np.c_[X - X.mean(axis=0), np.ones(len(y))], y, task, precision)
    np.testing.assert_allclose(model.coef, expected[:, :-1], atol=1e-4)
    np.testing.assert_allclose(model.intercept + model.coef @ (X + 3).mean(axis=0), expected[:, -1], atol=1e-4)


@pytest.mark.parametrize("units", [1e-3, 1e3])
def test_pooled_intercepts_get_a_tuned_strength_of_their_own(units):
    X, y, task = generate_tasks(np.ones((60, 2)), 5, noise=1)
    intercepts = 0.4 * np.random.default_rng(3).standard_normal(60)
    y = units * (y + intercepts[task])
    free, pooled = (fit_spec(f"100 * pooled(intercept={flag})", X, y, task) for flag in ("false", "true"))
    assert list(pooled.chosen) == ["pooled_intercept"]
    errors = [np.linalg.norm(model.intercept / units - intercepts) for model in (free, pooled)]
    assert errors[1] < 0.8 * errors[0]
    np.testing.assert_allclose(rd.fit(rd.parse(pooled.spec), X, y, task=task).intercept, pooled.intercept, rtol=1e-3)


def test_pooled_intercepts_give_a_task_of_one_class_a_full_model(small_data):
    X, y, task = small_data
    model = fit_spec("pooled(intercept=true)", X, (y > 0) & (task > 0), task, "logistic")
    assert model.converged
    assert model.coef[0].all()
    with pytest.raises(rd.Error, match="no intercepts to pool"):
        fit_spec("pooled(intercept=true)", X, y, task, lines="option intercept=false")


def test_recovers_a_planted_task_graph():
    chain = nx.path_graph(8)
    precision = np.eye(8) - 0.45 * nx.to_numpy_array(chain)
    W = np.random.default_rng(0).multivariate_normal(np.zeros(8), np.linalg.inv(precision), 150).T
    X, y, task = generate_tasks(W, 300)
    graph = fit_spec("0.01 * matrix_normal(sparse=true)", X, y, task).structure["task_graph"]
    strongest = sorted(graph.edges(data="weight"), key=lambda edge: -edge[2])[:7]
    assert {(a, b) for a, b, _ in strongest} == set(chain.edges)


def test_recovers_a_planted_feature_graph():
    W = np.random.default_rng(0).multivariate_normal(np.zeros(40), create_ar1_covariance(40, 0.7), 60)
    graph = fit_spec("0.01 * matrix_normal(sparse=true)", *generate_tasks(W, 80)).structure["feature_graph"]
    strongest = sorted(graph.edges(data="weight"), key=lambda edge: -edge[2])[:39]
    assert sum(b - a == 1 for a, b, _ in strongest) >= 36


def test_shifting_y_shifts_only_the_intercepts(small_data):
    X, y, task = small_data
    plain, shifted = (fit_spec("0.1 * matrix_normal", X, y + shift, task) for shift in (0, 1000))
    np.testing.assert_allclose(shifted.predict(X, task=task), plain.predict(X, task=task) + 1000, atol=1e-3)


def test_graphs_are_the_named_inverses_after_save_and_load(small_data, tmp_path):
    X, y, task = small_data
    frame = pd.DataFrame(X, columns=list("abcdef"))
    task_names = np.array(list("vwxyz"))[task]
    fit_spec("0.1 * matrix_normal(sparse=true)", frame, y, task_names).save(tmp_path / "model")
    structure = rd.load(tmp_path / "model").structure
    for side, names in ("task", "vwxyz"), ("feature", "abcdef"):
        precision = np.linalg.inv(structure[f"{side}_covariance"])
        partial = np.eye(len(names)) - precision / np.sqrt(np.outer(precision.diagonal(), precision.diagonal()))
        assert list(structure[f"{side}_graph"]) == list(names)
        np.testing.assert_allclose(nx.to_numpy_array(structure[f"{side}_graph"]), partial, atol=1e-9)


def test_a_wide_covariance_stays_factored(tmp_path):
    rng = np.random.default_rng(0)
    X = sp.random_array((60, 30_000), density=1e-3, rng=rng, format="csr")
    fit_spec("0.01 * matrix_normal", X, rng.standard_normal((60, 3))).save(tmp_path / "model")
    covariance = rd.load(tmp_path / "model").structure["feature_covariance"]
    assert covariance.shape == (30_000, 30_000)
    assert covariance.factors.shape == (3, 30_000)
    np.testing.assert_allclose(covariance.among([5, 9]).diagonal(), covariance.diagonal()[[5, 9]])
    with pytest.raises(rd.Error, match="at most 5,000 features"):
        fit_spec("0.01 * matrix_normal(sparse=true)", X, rng.standard_normal((60, 3)))


@pytest.mark.parametrize("convex", ["false", "true"])
def test_recovers_a_planted_subspace(convex):
    W, directions = generate_low_rank(30, 15)
    model = fit_spec(f"0.1 * shared(2, convex={convex})", *generate_tasks(W, 12))
    assert scipy.linalg.subspace_angles(model.structure["shared_directions"].T, directions.T).max() < 0.2
    leading = np.argmax(np.abs(model.structure["shared_directions"]), axis=1)
    assert [names[0] for names in model.structure["strongest_features"]] == leading.tolist()


@pytest.mark.parametrize("weights", [np.ones(5), np.array([1, 4, 0.5, 2, 1])])
def test_alternation_converges_to_a_fixed_point(small_data, weights):
    model = fit_spec("0.3 * shared(2, weights=c)", *small_data, lines="option intercept=false", inputs={"c": weights})
    directions = model.structure["shared_directions"]
    precision = np.kron(np.diag(0.3 * weights), np.eye(6) - directions.T @ directions / 1.05)
    np.testing.assert_allclose(model.coef, solve_gaussian_prior(*small_data, precision), atol=1e-3)
    best = np.linalg.svd(np.sqrt(weights)[:, None] * model.coef)[2][:2]
    assert scipy.linalg.subspace_angles(directions.T, best.T).max() < 1e-3


@pytest.mark.parametrize(("h", "strength", "shrink"), [(1, 0.3, 0.05), (3, 1, 0.05), (2, 30, 0.01), (2, 0.01, 1)])
def test_convex_relaxation_matches_its_semidefinite_program(small_data, h, strength, shrink):
    X, y, task = small_data
    W, b, M = cp.Variable((5, 6)), cp.Variable(5), cp.Variable((6, 6), PSD=True)
    loss = sum(cp.sum_squares(X[task == t] @ W[t] + b[t] - y[task == t]) / (2 * sum(task == t)) for t in range(5))
    penalty = strength * shrink / 2 * cp.matrix_frac(W.T, shrink * np.eye(6) + M)
    best = cp.Problem(cp.Minimize(loss + penalty), [M << np.eye(6), cp.trace(M) == h]).solve("CLARABEL")
    model = fit_spec(f"{strength} * shared({h}, shrink={shrink}, convex=true)", *small_data)
    assert model.objective == pytest.approx(best, rel=1e-5)


@settings(max_examples=50)
@given(st.lists(st.floats(0, 100), min_size=3, max_size=8), st.integers(1, 3), st.floats(1e-3, 10))
def test_water_filling_satisfies_the_optimality_conditions(values, total, shrink):
    values = np.array(values)
    allocation = solve_water_filling(values, total, shrink)
    assert allocation.sum() == pytest.approx(total)
    gains = values / (shrink + allocation)
    assert gains[allocation < 1 - 1e-9].max(initial=0) <= gains[allocation > 1e-9].min() + 1e-6 * gains.max() + 1e-300


@pytest.mark.parametrize("term", LEARNED_TERMS)
def test_beats_separate_models(term):
    W, _ = generate_low_rank(25, 12)
    data = generate_tasks(W, 10)
    separate = min(np.linalg.norm(fit_spec(f"{strength} * l2", *data).coef - W) for strength in (0.01, 0.03, 0.1, 0.3))
    assert np.linalg.norm(fit_spec(f"0.05 * {term}", *data).coef - W) < 0.8 * separate


@pytest.mark.parametrize("term", ["matrix_normal(sparse=true)", "shared(2, convex=true)"])
@pytest.mark.parametrize(
    "loss",
    ["huber(1)", "quantile(0.3)", "poisson", "logistic", "hinge", "squared_hinge", "modified_huber", "multinomial"],
)
def test_converges_under_every_loss(small_data, term, loss):
    X, y, task = small_data
    if loss == "multinomial":
        y, task = np.digitize(y, [-1, 0, 1]), None
    elif loss == "poisson":
        y = np.round(np.abs(y) + 0.5)
    elif "(" not in loss:
        y = np.arange(len(y)) % 2
    model = fit_spec(f"0.1 * {term}", X, y, task, loss)
    assert model.gap <= 1e-6
    assert model.structure


@pytest.mark.parametrize("term", LEARNED_TERMS)
def test_combines_with_other_terms(small_data, term):
    model = fit_spec(f"0.1 * {term} + 0.1 * l1", *small_data, lines="require nonneg")
    assert model.converged
    assert model.coef.min() == 0 < model.coef.max()


@pytest.mark.parametrize("term", LEARNED_TERMS)
def test_a_matrix_with_missing_targets_matches_stacked_rows(term):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((30, 6))
    Y = np.where(rng.random((30, 4)) < 0.3, np.nan, X @ generate_low_rank(4, 6)[0].T + 1)
    rows, task = np.nonzero(~np.isnan(Y))
    np.testing.assert_allclose(
        fit_spec(f"0.1 * {term}", X, Y).coef, fit_spec(f"0.1 * {term}", X[rows], Y[rows, task], task).coef, atol=3e-3
    )


@pytest.mark.parametrize("term", LEARNED_TERMS)
def test_standardized_structure_is_in_the_users_units(small_data, term):
    X, y, task = small_data
    units = np.geomspace(0.01, 100, 6)
    plain, scaled = (
        fit_spec(f"0.1 * {term}", A, y, task, lines="option standardize=true").structure for A in (X, X * units)
    )
    if "shared" in term:
        angles = scipy.linalg.subspace_angles(plain["shared_directions"].T, (scaled["shared_directions"] * units).T)
        assert angles.max() < 1e-3
    else:
        restored = scaled["feature_covariance"] * np.outer(units, units)
        np.testing.assert_allclose(restored, plain["feature_covariance"], atol=1e-3)


def test_a_task_of_one_class_borrows_from_the_others():
    X, y, task = generate_tasks(np.tile([2.0, -2, 0], (8, 1)), 25)
    keep = (task > 0) | (y < 1)
    model = fit_spec("0.03 * matrix_normal", X[keep], y[keep] > 1, task[keep], "logistic")
    assert np.corrcoef(model.decision_function(X, task=0 * task), y)[0, 1] > 0.8
    with pytest.warns(rd.DataWarning):
        unseen = model.decision_function(X, task=0 * task + 99)
    np.testing.assert_allclose(unseen, X @ model.coef.mean(axis=0) + model.intercept.mean())


@pytest.mark.parametrize("term", LEARNED_TERMS)
def test_a_constant_target_is_fitted(small_data, term):
    X, y, task = small_data
    np.testing.assert_allclose(fit_spec(f"0.1 * {term}", X, 0 * y, task).coef, 0, atol=1e-9)


@pytest.mark.parametrize("term", ["matrix_normal(task_alpha=tune(0.03, 0.3))", "0.3 * shared(tune(1, 2))"])
def test_tuned_terms_recover_the_coefficients(term):
    W, _ = generate_low_rank(8, 6)
    model = fit_spec(term, *generate_tasks(W, 15), lines="option folds=3")
    assert np.linalg.norm(model.coef - W) < 0.2 * np.linalg.norm(W)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("shared(5)", "below the number of tasks"),
        ("shared(2, weights=[1, 2])", "each of the 5 tasks"),
        ("shared(2, convex=true, shrink=0)", "shrink above 0"),
        ("matrix_normal(tasks=[[1, 0], [0, 1]])", "each of the 5 outputs"),
        ("matrix_normal(features=[[1, 0], [0, 1]])", "6 features"),
        ("matrix_normal(tasks=identity, task_alpha=0.1)", "learned covariance"),
    ],
)
def test_invalid_arguments_are_rejected(small_data, term, message):
    with pytest.raises(rd.Error, match=message):
        fit_spec(f"0.1 * {term}", *small_data)


def test_a_task_without_known_values_gets_the_mean_model(tmp_path):
    X = np.random.default_rng(0).normal(size=(60, 3))
    task = np.arange(60) % 3
    with pytest.warns(rd.DataWarning, match="no known value"):
        fit_spec("0.1 * l2", X, np.where(task == 2, np.nan, X[:, 0] + 10 + task), task).save(tmp_path / "m")
    model = rd.load(tmp_path / "m")
    for unseen in 2, 7:
        with pytest.warns(rd.DataWarning, match="mean model"):
            assert model.predict(X, unseen) == pytest.approx((model.predict(X, 0) + model.predict(X, 1)) / 2)


def test_held_out_tasks_are_scored_by_the_mean_model():
    X = np.random.default_rng(0).normal(size=(90, 3))
    task = np.arange(90) % 6
    assert fit_spec("l2", X, X[:, 0] + 10, task, groups=task).cv["l2"].scores.min() < 0.01
