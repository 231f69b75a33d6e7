"""The Cox model from targets to survival curves. test_random_specs.py compares its optimum with CVXPY's."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import cross_val_score

import regdsl as rd
from oracle import iter_cox_terms

ROW_COUNT = 120
rng = np.random.default_rng(0)
X = rng.standard_normal((ROW_COUNT, 5)) + 3
times = np.floor(4 * rng.exponential(np.exp(X[:, 1] - X[:, 0])))
events = rng.random(ROW_COUNT) < 0.7
y = np.column_stack([times, events])
weights = rng.integers(3, size=ROW_COUNT).astype(float)
offset = rng.normal(0, 0.3, ROW_COUNT)
task = rng.integers(2, size=ROW_COUNT)
RIDGE = rd.parse("loss cox\npenalty 0.05 * l2")


@pytest.mark.parametrize(
    "target",
    [
        (times, events),
        pd.DataFrame({"time": times, "event": events}),
        np.rec.fromarrays([events, times], names="event,time"),
        y.tolist(),
    ],
    ids=["tuple", "frame", "structured", "list"],
)
def test_every_form_of_the_target_gives_the_same_model(target):
    np.testing.assert_allclose(rd.fit(RIDGE, X, target).coef, rd.fit(RIDGE, X, y).coef)


def test_prediction_is_the_relative_hazard_without_an_intercept():
    fit = rd.fit(RIDGE, X, y, offset=offset)
    assert fit.intercept == 0
    np.testing.assert_allclose(fit.predict(X, offset=offset), np.exp(X @ fit.coef + offset))


def test_breslow_weights_equal_repeated_rows_and_unknown_rows_are_left_out():
    spec = rd.parse("loss cox(breslow)\npenalty 0.02 * l1")
    repeated = np.repeat(np.arange(ROW_COUNT), weights.astype(int))
    expected = rd.fit(spec, X[repeated], y[repeated])
    fit = rd.fit(spec, X, np.where(weights[:, None] > 0, y, np.nan), sample_weight=np.maximum(weights, 1))
    assert fit.objective == pytest.approx(expected.objective, rel=1e-6)


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_saved_survival_curves_match_the_definition(ties, tmp_path):
    rd.fit(rd.parse(f"loss cox({ties})\npenalty 0.05 * l2"), X, y, None, weights, offset).save(tmp_path / "m.model")
    fit = rd.load(tmp_path / "m.model")
    hazards = fit.predict(X, offset=offset)
    query_times = [-1, 0, 2.5, 4, 1000]
    baseline = np.zeros(len(query_times))
    for weight, inner_weights in iter_cox_terms(times, events, weights, ties == "efron"):
        baseline += weight / (inner_weights @ hazards) * (times[inner_weights > 0].min() <= query_times)
    np.testing.assert_allclose(
        fit.predict_survival(X, query_times, offset=offset), np.exp(-np.outer(hazards, baseline))
    )
    assert fit.baseline_hazards[0].survival[-1] == pytest.approx(np.exp(-baseline[-1]))


def test_each_task_has_its_own_risk_sets_and_baseline():
    fit = rd.fit(RIDGE, X, y, task=task)
    parts = [rd.fit(RIDGE, X[task == index], y[task == index]) for index in range(2)]
    assert fit.objective == pytest.approx(parts[0].objective + parts[1].objective, rel=1e-6)
    np.testing.assert_allclose(fit.predict_survival(X, [1, 3], task=1), parts[1].predict_survival(X, [1, 3]), atol=1e-4)
    assert fit.score(X, y, task=task, offset=100 * task) == fit.score(X, y, task=task)


@pytest.mark.parametrize(
    "statements", ["l1", "l2", "l1\noption metric=concordance", "compress(diff)", "project(pls(1))"]
)
def test_tuned_model_finds_the_effects(statements):
    fit = rd.fit(rd.parse(f"loss cox\npenalty {statements}"), X, y)
    assert fit.converged
    assert fit.coef[0] > 0 > fit.coef[1]
    assert fit.score(X, y) > 0.72
    assert not fit.notes


def test_unpenalized_indicators_of_every_level_are_certified():
    frame = pd.DataFrame({"x": X[:, 0], "level": np.array(list("abc"))[np.arange(ROW_COUNT) % 3]})
    fit = rd.fit(rd.parse("loss cox"), frame, y)
    expected = rd.fit(rd.parse("loss cox"), pd.get_dummies(frame, drop_first=True, dtype=float), y)
    assert fit.converged
    assert fit.objective == pytest.approx(expected.objective, rel=1e-7)


def test_learned_task_covariance_couples_no_intercept():
    assert rd.fit(rd.parse("loss cox\npenalty 0.1 * matrix_normal"), X, y, task=task).converged


def test_estimator_scores_by_concordance():
    model = rd.Regressor(RIDGE)
    assert cross_val_score(model, X, y).mean() > 0.7
    assert model.fit(X, y).predict_survival(X, [1, 2]).shape == (ROW_COUNT, 2)
    assert not hasattr(rd.Regressor(), "predict_survival")


@pytest.mark.parametrize(
    ("spec", "features", "target", "message"),
    [
        (RIDGE, X, times, "two columns, time and then event, but y has the shape"),
        (RIDGE, X, y[:, ::-1], "the event is 1 or 0"),
        (RIDGE, X, y * [-1, 1], "finite and at least 0"),
        (RIDGE, X, y * [1, 0], "at least one event"),
        (rd.parse("loss cox"), np.c_[X, events], y, "separable"),
        (rd.parse("loss cox\npenalty l2\noption metric=r2"), X, y, "is for numbers only"),
        (RIDGE, da.from_array(X), da.from_array(y), "cannot run on distributed rows"),
    ],
)
def test_invalid_input_raises_an_error_that_names_the_cause(spec, features, target, message):
    with pytest.raises(rd.Error, match=message):
        rd.fit(spec, features, target)
