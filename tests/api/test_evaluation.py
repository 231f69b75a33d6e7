"""`evaluate`, against scikit-learn's nested cross-validation and closed forms."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn import metrics
from sklearn.dummy import DummyRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold, LeaveOneOut, cross_val_predict, cross_val_score

import regdsl as rd
from regdsl.api.evaluation.subsets import order_labeled_rows
from regdsl.data.folds import make_folds
from regdsl.model.evaluation import LearningCurve
from regdsl.training.binding import bind_data

RNG = np.random.default_rng(0)
X = RNG.standard_normal((100, 20))
Y = X[:, 0] - X[:, 1] + RNG.standard_normal(100)


def create_spec(penalty, loss="squared", **inputs):
    return rd.parse(f"loss {loss}\npenalty {penalty}", **inputs)


class MeanLossRidge(Ridge):
    """Ridge regression whose `alpha` multiplies the mean loss, as a strength does."""

    def fit(self, X, y):
        fitted = Ridge(self.alpha * len(y)).fit(X, y)
        self.coef_, self.intercept_ = fitted.coef_, fitted.intercept_
        return self


def test_scores_equal_nested_cross_validation_of_scikit_learn():
    grid = [0.03, 0.1, 0.3, 1.0]
    spec = create_spec("s * l2", s=rd.tune(*grid))
    evaluation = rd.evaluate({"ridge": spec}, X, Y, cv=KFold(4))
    for fold, (train, test) in enumerate(KFold(4).split(X)):
        inner = make_folds(bind_data(spec, X[train], Y[train]), 5, 0)
        search = GridSearchCV(MeanLossRidge(), {"alpha": grid}, cv=inner, scoring="neg_mean_squared_error")
        search.fit(X[train], Y[train])
        assert evaluation.chosen["ridge"][fold] == {"s": search.best_params_["alpha"]}
        assert_allclose(evaluation.scores["ridge"][fold], search.best_estimator_.score(X[test], Y[test]), atol=1e-5)
    null_scores = cross_val_score(DummyRegressor(), X, Y, cv=KFold(4))
    assert_allclose(evaluation.baselines["null model"], null_scores, atol=1e-6)
    mean, error = evaluation.get_difference("ridge", "null model")
    assert_allclose(mean / error, stats.ttest_rel(evaluation.scores["ridge"], null_scores).statistic, rtol=1e-4)
    assert evaluation.ranking[-1] == "null model"


def test_tasks_groups_weights_and_offsets_reach_every_fold():
    task, groups = np.arange(100) % 2, np.arange(100) // 5
    weights, offset = np.linspace(0.5, 2, 100), X[:, 2]
    per_row = {"task": task, "groups": groups, "sample_weight": weights, "offset": offset}
    evaluation = rd.evaluate(create_spec("0 * l2"), X[:, :2], Y, "mae", baselines=False, **per_row)
    for score, (train, test) in zip(evaluation.scores["spec"], evaluation.folds, strict=True):
        assert not set(groups[train]) & set(groups[test])
        predicted = offset.copy()
        for rows in (train[task[train] == each] for each in (0, 1)):
            model = LinearRegression().fit(X[rows, :2], (Y - offset)[rows], weights[rows])
            predicted += np.where(task == task[rows[0]], model.predict(X[:, :2]), 0)
        assert_allclose(score, metrics.mean_absolute_error(Y[test], predicted[test], sample_weight=weights[test]), 1e-4)


@pytest.mark.parametrize(("metric", "scoring"), [("f1", "f1"), ("auc", "roc_auc"), ("accuracy", "accuracy")])
def test_two_class_multinomial_is_scored_like_logistic(metric, scoring):
    specs = {"a": create_spec("0.2 * l2", "multinomial"), "b": create_spec("0.1 * l2", "logistic")}
    evaluation = rd.evaluate(specs, X, Y > 0, metric, KFold(4), baselines=False)
    expected = cross_val_score(LogisticRegression(alpha=7.5, tol=1e-8), X, Y > 0, cv=KFold(4), scoring=scoring)
    assert_allclose(list(evaluation.scores.values()), [expected, expected])


def test_r2_is_pooled_over_single_rows():
    evaluation = rd.evaluate(create_spec("0.5 * l2"), X[:15], Y[:15], cv=LeaveOneOut(), baselines=False)
    predicted = cross_val_predict(MeanLossRidge(0.5), X[:15], Y[:15], cv=LeaveOneOut())
    assert_allclose(evaluation.get_score("spec").mean, metrics.r2_score(Y[:15], predicted), atol=1e-4)


def test_held_out_targets_affect_nothing_that_is_learned():
    spec = create_spec("project(pls(2), shrink=0.05)")
    folds = [(np.arange(70), np.arange(70, 100))]
    first, second = (rd.evaluate(spec, X, y, cv=folds, baselines=False) for y in (Y, np.r_[Y[:70], 50 * Y[:69:-1]]))
    assert first.chosen == second.chosen
    assert_array_equal(first.held_out["spec"].predictions, second.held_out["spec"].predictions)


def test_encoders_are_learned_in_each_fold_and_the_baseline_stays_linear(tmp_path):
    table = pd.DataFrame({"x": np.where(np.arange(100) == 3, np.nan, X[:, 0]), "leak": Y})
    y = pd.Series(X[:, 0] ** 2, name="<y>")
    plain = 'feature drop("leak"), impute("x")\nloss squared\npenalty '
    specs = {"<a>": rd.parse(f'{plain}0.001 * l2\nfeature spline("x")'), "b": rd.parse(f"{plain}l2")}
    evaluation = rd.evaluate(specs, table, y, cv=[(np.arange(60), np.arange(60, 100))])
    assert_allclose(evaluation.scores["<a>"], rd.fit(specs["<a>"], table[:60], y[:60]).score(table[60:], y[60:]))
    assert_allclose(evaluation.baselines["plain l2"], evaluation.scores["b"])
    evaluation.report(tmp_path / "page.html")
    assert "<h2>&lt;a&gt;: the held-out rows" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_learning_curve_shows_the_labels_that_knowledge_saves():
    specs = {"known": create_spec("0.001 * l2 + 9 * compress(P, l2)", P=np.eye(20)[2:]), "none": create_spec("99 * l2")}
    evaluation = rd.evaluate(specs, X, Y, cv=3, learning_curve=[12, 30], n_jobs=2)
    curve = evaluation.learning_curve
    assert curve.label_counts.tolist() == [12, 30, 67]
    assert_array_equal(curve.scores["known"][:, -1], evaluation.scores["known"])
    assert evaluation.labels_needed["known"] < 40
    assert evaluation.labels_needed["none"] is None
    assert json.loads(evaluation.to_json())["labels_needed"] == evaluation.labels_needed
    assert "over 67" in str(evaluation)
    lines = evaluation.plot().axes[0].lines
    assert_allclose(lines[0].get_ydata(), curve.scores[evaluation.ranking[0]].mean(axis=0))
    assert [label.get_text() for label in evaluation.plot("scores").axes[0].get_yticklabels()] == evaluation.ranking
    serial = rd.evaluate(specs, X, Y, cv=3, learning_curve=[12, 30], n_jobs=1, baselines=False)
    assert_array_equal(serial.learning_curve.scores["known"], curve.scores["known"])


def test_point_that_cannot_be_fitted_is_missing():
    spec = rd.parse("loss logistic")
    with pytest.warns(rd.DataWarning, match="no point at 3 labels"):
        evaluation = rd.evaluate(spec, X[:, :3], Y > 0, learning_curve=[3], baselines=False)
    assert json.loads(evaluation.to_json())["learning_curve"]["scores"]["spec"][0][0] is None


@pytest.mark.parametrize(
    ("means", "expected"),
    [([0, 0.4, 0.6], 200), ([0.6, 0.4, 0.6], 200), ([0.6] * 3, 25), ([np.nan, 0.6, 0.6], 100), ([0.6, 0.6, 0.4], None)],
)
def test_label_count_is_the_last_crossing(means, expected):
    curve = LearningCurve(np.array([25, 100, 400]), {"a": np.array([means])}, higher_is_better=True)
    assert curve.find_label_count("a", 0.5) == expected
    assert (
        replace(curve, scores={"a": -curve.scores["a"]}, higher_is_better=False).find_label_count("a", -0.5) == expected
    )


@settings(max_examples=25)
@given(st.lists(st.integers(2, 30), min_size=2, max_size=4), st.integers(0, 99))
def test_every_prefix_of_labeled_rows_is_stratified(sizes, seed):
    y = np.r_[np.repeat(np.arange(len(sizes)), sizes), np.nan]
    data = bind_data(create_spec("l2", "logistic"), np.zeros((len(y), 1)), y)
    order = order_labeled_rows(data, np.arange(len(y)), np.random.default_rng(seed))
    assert sorted(order) == list(range(len(y) - 1))
    for count in range(2 * len(sizes), len(order)):
        counts = np.bincount(y[order[:count]].astype(int))
        assert counts.min() >= 2
        assert (counts <= np.maximum(2, count * np.array(sizes) / sum(sizes) + len(sizes))).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"specs": [create_spec("l1")]}, "nonempty dict"),
        ({"specs": {"plain l2": create_spec("l1")}}, "name of a baseline"),
        ({"specs": {"a": create_spec("l1"), "b": create_spec("l1", "logistic")}}, "must all predict"),
        ({"specs": {"a": create_spec("l1"), "b": create_spec("l1", "poisson")}, "metric": "loss"}, "cannot score"),
        ({"specs": {"a": create_spec("compress(dct(3, 3), l1)")}}, "cannot fit 'a'"),
        ({"metric": "auc"}, "for classes only"),
        ({"cv": [(range(60), range(50, 100))]}, "row 50 in both parts"),
        ({"groups": np.zeros(100)}, "to evaluate"),
        ({"learning_curve": [10, 80]}, "from 2 to 79"),
        ({"learning_curve": 20}, "must be True"),
        ({"time_limit": -1}, "time_limit"),
    ],
)
def test_invalid_argument_is_rejected(arguments, message):
    with pytest.raises(rd.Error, match=message):
        rd.evaluate(**{"specs": create_spec("l1"), "X": X, "y": 1.0 * (Y > 0), **arguments})
