import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import regdsl as rd
from regdsl.structure.task_prior import TaskPrior

RNG = np.random.default_rng(0)
W = 1 + RNG.standard_normal((13, 1)) @ RNG.standard_normal((1, 6))
TASK = np.repeat(np.arange(13), 40)
X = RNG.standard_normal((len(TASK), 6))
Y = np.sum(X * W[TASK], axis=1) + TASK % 3 + 0.3 * RNG.standard_normal(len(TASK))
NEW_TASK = 5
OLD = TASK != NEW_TASK
NEW, HELD_OUT = np.split(np.flatnonzero(~OLD), [5])


def fit_old_tasks(text="loss squared\npenalty 0.05 * nuclear", X=X, y=Y, task=TASK, **arguments):
    return rd.fit(rd.parse(text), X[OLD], y[OLD], task=task[OLD], solver="native", **arguments)


@pytest.fixture(scope="module")
def model():
    return fit_old_tasks()


@pytest.mark.parametrize("strength", [1, 7])
def test_a_new_task_is_the_gaussian_posterior_mean(model, strength):
    center = X[NEW].mean(axis=0)
    known = np.c_[model.coef, model.intercept + model.coef @ center]
    factor = TaskPrior.from_tasks(known[None], np.ones((1, 12), dtype=bool)).expand(np.eye(7))
    covariance = factor.T @ factor
    sample_covariance = np.cov(known.T)
    np.testing.assert_allclose(covariance.diagonal(), sample_covariance.diagonal())
    ratios = (covariance / sample_covariance)[np.triu_indices(7, 1)]
    assert 0 < ratios.min() == pytest.approx(ratios.max())
    A = np.c_[X[NEW] - center, np.ones(5)]
    noise = strength * 2 * model.objective / 12
    mean = known.mean(axis=0)
    expected = mean + covariance @ A.T @ np.linalg.solve(A @ covariance @ A.T + noise * np.eye(5), Y[NEW] - A @ mean)
    extended = model.add_task(X[NEW], Y[NEW], NEW_TASK, strength=strength)
    np.testing.assert_allclose(extended.predict(X, task=NEW_TASK), np.c_[X - center, np.ones(len(X))] @ expected, 1e-5)
    np.testing.assert_array_equal(np.delete(extended.coef, NEW_TASK, axis=0), model.coef)


@settings(max_examples=8, derandomize=True, deadline=None)
@given(st.integers(0, 999))
def test_the_prior_is_equivariant_to_the_features_units(seed):
    rng = np.random.default_rng(seed)
    known = rng.standard_normal((2, 4, 9)) * (np.arange(9) > 0)
    units = 10 ** rng.uniform(-4, 4, 9)
    plain, scaled = (TaskPrior.from_tasks(each, np.ones((2, 4), dtype=bool)) for each in (known, known * units))
    z = rng.standard_normal((3, 9))
    np.testing.assert_allclose(scaled.expand(z), plain.expand(z) * units, rtol=1e-6)
    assert not plain.expand(z)[:, 0].any()
    np.testing.assert_allclose(plain.transform_rows(z) @ z.T, z @ plain.expand(z).T, atol=1e-9)


@pytest.mark.parametrize(
    ("text", "y"),
    [
        ("loss squared\npenalty 0.05 * matrix_normal", Y),
        ("loss squared\npenalty 0.05 * shared(2)\noption intercept=false", Y - TASK % 3),
        ("width = 0.5\nL = huber(width)\nloss L\npenalty 0.05 * pooled + 0.1 * pooled_intercept", Y),
        ("loss squared\nkernel rbf(gamma=0.01, nystrom=20)\npenalty 0.001 * l2", Y),
        ("loss squared\npenalty 0.05 * l21", np.c_[Y, -Y]),
        ("loss gamma\npenalty 0.01 * nuclear", np.exp(Y / 4)),
        ("loss logistic\npenalty 0.02 * nuclear\noption class_weight=balanced", np.where(Y > 1, "yes", "no")),
        ("loss multinomial\npenalty 0.02 * nuclear", np.digitize(Y, [0, 2])),
        ("loss cox\npenalty 0.02 * nuclear", np.c_[np.exp(-Y), np.ones(len(Y))]),
    ],
)
def test_a_saved_model_learns_a_task_from_a_few_rows(text, y, tmp_path):
    model = fit_old_tasks(text, y=y)
    model.save(tmp_path / "model")
    rows, held_out = np.split(np.flatnonzero(~OLD), [12])
    rd.load(tmp_path / "model").add_task(X[rows], y[rows], NEW_TASK).save(tmp_path / "model")
    extended = rd.load(tmp_path / "model")
    with pytest.warns(rd.DataWarning, match="mean model"):
        mean_score = model.score(X[held_out], y[held_out], task=NEW_TASK)
    assert extended.score(X[held_out], y[held_out], task=NEW_TASK) > mean_score
    np.testing.assert_allclose(*(each.decision_function(X[OLD], task=TASK[OLD]) for each in (extended, model)))
    assert "added after the fit" in extended.summary()
    assert model.intercept.any() or not extended.intercept.any()


def test_sparse_rows_offsets_and_weights(model):
    expected = model.add_task(X[NEW], Y[NEW], NEW_TASK).coef
    rows = np.r_[NEW, HELD_OUT[:3]]
    arguments = {"offset": rows, "sample_weight": np.isin(rows, NEW) * 2.0}
    extended = model.add_task(sp.csr_array(X[rows]), Y[rows] + rows, NEW_TASK, **arguments)
    np.testing.assert_allclose(extended.coef, expected, atol=1e-6)


def test_several_named_tasks_in_a_frame(tmp_path):
    frame = pd.DataFrame(X, columns=list("abcdef")).assign(kind=np.array(list("uv"))[np.arange(len(X)) % 2])
    names = np.array([f"site {task}" for task in TASK])
    y = np.where(TASK == 0, np.nan, Y)
    with pytest.warns(rd.DataWarning, match="no known value"):
        model = fit_old_tasks('feature spline("a")\nloss squared\npenalty 0.05 * matrix_normal', frame, y, names)
    rows = np.r_[NEW, :6]
    extended = model.add_task(frame.iloc[rows, ::-1], Y[rows], names[rows])
    assert extended.predictor.target.tasks.tolist() == sorted(set(names))
    assert not extended.predictor.empty_outputs
    alone = model.add_task(frame.iloc[NEW], Y[NEW], "site 5")
    np.testing.assert_allclose(extended.predict(frame, task="site 5"), alone.predict(frame, task="site 5"))
    assert extended.importances.shape == (13, 7)
    assert "feature_covariance" in extended.structure
    assert "task_covariance" not in extended.structure


def test_a_name_among_numbered_tasks(model):
    extended = model.add_task(X[NEW], Y[NEW], "new")
    np.testing.assert_allclose(extended.predict(X[OLD], task=TASK[OLD]), model.predict(X[OLD], task=TASK[OLD]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"task": 3}, "already has the tasks 3"),
        ({"y": np.full(5, np.nan)}, "no known value"),
        ({"y": np.full(5, np.inf)}, "infinite in row 0"),
        ({"X": X[NEW, :4]}, "X has 4 features"),
        ({"strength": 0}, "strength must be a number above 0"),
    ],
)
def test_invalid_rows_are_rejected(model, changes, message):
    with pytest.raises(rd.Error, match=message):
        model.add_task(**{"X": X[NEW], "y": Y[NEW], "task": NEW_TASK, **changes})


@pytest.mark.parametrize(
    ("text", "task", "message"),
    [
        ("loss logistic", None, "fitted without tasks"),
        ("loss logistic", 0 * TASK, "at least two fitted tasks"),
        ("loss logistic\nrequire nonneg", TASK % 2, "require nonneg"),
        ("loss logistic", TASK % 2, "none of the model's classes"),
    ],
)
def test_unsuitable_models_are_rejected(text, task, message):
    model = rd.fit(rd.parse(f"{text}\npenalty 0.1 * l2"), X, np.sign(Y), task=task, solver="native")
    with pytest.raises(rd.Error, match=message):
        model.add_task(X[NEW], np.zeros(5), NEW_TASK)
