"""The scikit-learn estimators."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from sklearn.base import clone
from sklearn.linear_model import Lasso, LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import regdsl as rd

rng = np.random.default_rng(0)
X = rng.standard_normal((60, 6))
y = X[:, 0] - 2 * X[:, 1] + rng.standard_normal(60)
LASSO = "lam = 0.5\nloss squared\npenalty lam * l1"


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning", "ignore::regdsl.DataWarning")
@pytest.mark.parametrize(
    "estimator",
    [
        rd.Classifier(rd.parse("loss multinomial\npenalty 0.01 * l2")),
        rd.Classifier(),
        rd.Regressor(rd.parse(LASSO), lam=0.01),
        rd.Regressor("loss poisson\npenalty lam * l2", lam=0.01),
    ],
    ids=["multinomial", "tuned", "lasso", "poisson"],
)
def test_scikit_learn_estimator_checks(estimator):
    check_estimator(estimator)


@pytest.mark.parametrize(
    ("spec", "name"),
    [(LASSO, "lam"), (rd.parse(LASSO), "lam"), (LASSO, "spec__lam"), ("loss squared\npenalty lam * l1", "lam")],
)
def test_grid_search_matches_scikit_learn_lasso(spec, name):
    strengths = np.array([0.01, 0.1, 1.0])
    pipeline = make_pipeline(StandardScaler(), rd.Regressor(spec, solver="native"))
    actual = GridSearchCV(pipeline, {f"regressor__{name}": strengths}, cv=3).fit(X, y)
    expected = GridSearchCV(make_pipeline(StandardScaler(), Lasso(tol=1e-10)), {"lasso__alpha": strengths}, cv=3).fit(
        X, y
    )
    np.testing.assert_allclose(
        actual.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"], atol=1e-5
    )
    np.testing.assert_allclose(actual.best_estimator_[-1].coef_, expected.best_estimator_[-1].coef_, atol=1e-5)


def test_named_numbers_are_parameters():
    model = rd.Regressor(LASSO)
    assert model.get_params()["lam"] == 0.5
    assert clone(model.set_params(lam=2)).get_params()["lam"] == 2
    assert model.spec == LASSO


def test_conflicting_spec_name_takes_prefix():
    model = rd.Regressor(LASSO.replace("lam", "tol"), solver="native").set_params(spec__tol=100, tol=1e-4)
    assert clone(model).tol == 1e-4
    assert not clone(model).fit(X, y).coef_.any()


def test_misspelled_name_raises():
    with pytest.raises(rd.Error, match="did you mean"):
        rd.Regressor(LASSO).set_params(lamb=1)
    with pytest.raises(rd.Error, match="lamb"):
        rd.Regressor(LASSO, lamb=1).fit(X, y)


def test_loss_must_match_estimator_type():
    with pytest.raises(rd.Error, match="use Regressor"):
        rd.Classifier(LASSO).fit(X, y > 0)


def test_classifier_matches_logistic_regression():
    classes = np.where(y > 0, "yes", "no")
    actual = rd.Classifier("loss logistic\npenalty 0.1 * l2", solver="native").fit(X, classes)
    expected = LogisticRegression(alpha=0.1 * len(X), tol=1e-10).fit(X, classes)
    np.testing.assert_array_equal(actual.classes_, expected.classes_)
    np.testing.assert_allclose(actual.coef_, expected.coef_, atol=1e-4)
    np.testing.assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=1e-4)


def test_hinge_has_no_predict_proba():
    assert not hasattr(rd.Classifier("loss hinge\npenalty l2"), "predict_proba")
    assert hasattr(rd.Classifier(), "predict_proba")


def test_tasks_and_weights_are_routed():
    task = np.arange(60) % 2
    weights = np.linspace(0.5, 2, 60)
    folds = KFold(3)
    signed = np.where(task, y, -y)
    spec = rd.parse("loss squared\npenalty 0.1 * l2")
    expected = [
        rd.fit(spec, X[a], signed[a], task[a], weights[a], solver="native").score(X[b], signed[b], task[b], weights[b])
        for a, b in folds.split(X)
    ]
    with sklearn.config_context(enable_metadata_routing=True):
        model = rd.Regressor(spec, solver="native")
        model.set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        metadata = {"task": task, "sample_weight": weights}
        scores = cross_val_score(make_pipeline(model), X, signed, cv=folds, params=metadata)
    np.testing.assert_allclose(scores, expected)


def test_pipeline_routes_tasks_to_predict_proba():
    task = np.arange(60) % 2
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler(), rd.Classifier("loss logistic\npenalty 0.1 * l2", solver="native"))
        pipeline.fit(X, (y > 0) ^ task, task=task)
        probabilities = pipeline.predict_proba(X, task=task)
        opposite = pipeline.predict_proba(X, task=1 - task)
    assert np.corrcoef(probabilities[:, 1], opposite[:, 1])[0, 1] < -0.5


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_frame_categories_appear_in_summary(frame):
    color = np.array(["red", "green", "blue"])[np.arange(60) % 3]
    rows = frame({"size": X[:, 0], "color": color})
    target = X[:, 0] + 3 * (color == "red")
    model = rd.Regressor(LASSO, lam=1e-3, solver="native").fit(rows, target)
    assert list(model.feature_names_in_) == ["size", "color"]
    assert "to 3 (red)" in model.fit_.summary()
    assert cross_val_score(model, rows, target, cv=3).min() > 0.999
