"""The options selection, relax, class_weight and split, and feature selection in scikit-learn."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy.linalg import null_space
from sklearn.feature_selection import SelectFromModel
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import TimeSeriesSplit
from sklearn.utils.class_weight import compute_sample_weight

import regdsl as rd
from regdsl.data.dataset import Dataset
from regdsl.data.folds import make_folds

ROW_COUNT = 90
rng = np.random.default_rng(0)
X = rng.standard_normal((ROW_COUNT, 20))
y = X[:, :4] @ [2, 2, 2, -0.5] + rng.standard_normal(ROW_COUNT)
labels = np.digitize(y + 3 * rng.standard_normal(ROW_COUNT), [3, 6])


def parse_spec(text):
    return rd.parse("loss " + text.replace("; ", "\n"))


@pytest.mark.parametrize("penalty", ["l1", "l2", "tune(1, 0.01, 0.3, 0.1, 0.2) * l1"])
@pytest.mark.parametrize("metric", ["loss", "r2", "deviance"])
def test_one_se_selects_the_strongest_value_within_one_standard_error(penalty, metric):
    fit = rd.fit(parse_spec(f"squared; penalty {penalty}; option selection=one_se, metric={metric}"), X, y)
    ((name, curve),) = fit.cv.items()
    is_close = np.abs(curve.scores - curve.scores[curve.best_index]) <= curve.errors[curve.best_index]
    assert fit.chosen[name] == curve.values[is_close].max() > curve.values[curve.best_index]
    assert "within one standard error" in fit.summary()


@pytest.mark.parametrize("share", [0.25, 1])
@pytest.mark.parametrize("penalty", ["l1", "group(2)"])
def test_relaxed_fit_blends_in_least_squares_on_the_support(penalty, share):
    Y = np.column_stack([y, X[:, 9] + y / 9])
    penalized = rd.fit(parse_spec(f"squared; penalty 0.3 * {penalty}"), X, Y).coef
    refit = np.zeros(penalized.shape)
    for output, support in enumerate(penalized != 0):
        refit[output, support] = LinearRegression().fit(X[:, support], Y[:, output]).coef_
    fit = rd.fit(parse_spec(f"squared; penalty 0.3 * {penalty}; option relax={share}"), X, Y)
    np.testing.assert_allclose(fit.coef, share * refit + (1 - share) * penalized, atol=1e-4)


def test_relaxed_fit_keeps_fused_groups_and_requirements():
    text = "squared; penalty 0.5 * compress(diff) + 0.1 * l1; require nonneg"
    penalized = rd.fit(parse_spec(text), X, y).coef
    segments = np.r_[0, np.cumsum(np.diff(penalized) != 0)]
    basis = np.equal.outer(segments, np.unique(segments[penalized != 0]))
    expected = basis @ LinearRegression(positive=True).fit(X @ basis, y).coef_
    np.testing.assert_allclose(rd.fit(parse_spec(f"{text}; option relax=1"), X, y).coef, expected, atol=1e-4)


@pytest.mark.parametrize(("operator", "order"), [("diff", 1), ("diff(order=2)", 2)])
def test_relaxed_fit_keeps_the_zero_differences_and_the_quadratic_term(operator, order):
    text = f"squared; penalty 0.5 * compress({operator}) + 0.1 * l2"
    differences = np.diff(np.identity(20), order, axis=0)
    is_zero = np.abs(differences @ rd.fit(parse_spec(text), X, y).coef) < 1e-9
    basis = null_space(differences[is_zero])
    expected = basis @ Ridge(0.1 * ROW_COUNT).fit(X @ basis, y).coef_
    np.testing.assert_allclose(rd.fit(parse_spec(f"{text}; option relax=1"), X, y).coef, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("loss", "term"),
    [("quantile", "l1"), ("quantile", "compress(diff)"), ("squared", "total_variation(4, 5, isotropic=true)")],
)
def test_relaxed_fold_scores_the_refit_of_its_training_rows(loss, term):
    first, second = np.split(np.arange(ROW_COUNT), [60])
    spec = parse_spec(f"{loss}; penalty {0.1 if loss == 'quantile' else 0.3} * {term}; option relax=true")
    curve = rd.fit(spec, X, y, cv=[(first, second), (second, first)]).cv["relax"]
    expected = rd.fit(spec.option(relax=1), X[first], y[first]).score(X[second], y[second], metric="loss")
    assert curve.fold_scores[0, curve.values == 1] == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize("strength", ["", "0.8 * "])
def test_tuned_relaxation_is_reproduced_by_the_fitted_spec(strength, tmp_path):
    rd.fit(parse_spec(f"squared; penalty {strength}l1; option relax=true"), X, y).save(tmp_path / "m.model")
    fit = rd.load(tmp_path / "m.model")
    plain = rd.fit(parse_spec(f"squared; penalty {strength}l1"), X, y)
    assert fit.chosen["relax"] > 0
    assert np.count_nonzero(fit.coef) <= np.count_nonzero(plain.coef)
    np.testing.assert_allclose(rd.fit(rd.parse(fit.spec), X, y).coef, fit.coef, atol=1e-4)


def test_relaxation_keeps_the_penalized_fit_if_the_support_separates_the_classes():
    text = "logistic; penalty 0.05 * l1"
    fit = rd.fit(parse_spec(f"{text}; option relax=1"), X, X[:, 0] > 0)
    np.testing.assert_allclose(fit.coef, rd.fit(parse_spec(text), X, X[:, 0] > 0).coef, atol=1e-4)
    assert "relax has no effect" in fit.notes[-1]


@pytest.mark.parametrize(("loss", "target"), [("logistic", labels > 0), ("multinomial", labels)])
def test_balanced_class_weight_matches_scikit_learn(loss, target):
    weights = 1.0 + np.arange(ROW_COUNT) % 3
    expected = LogisticRegression(alpha=0.1 * weights.sum(), class_weight="balanced", tol=1e-10).fit(X, target, weights)
    fit = rd.fit(parse_spec(f"{loss}; penalty 0.1 * l2; option class_weight=balanced"), X, target, None, weights)
    np.testing.assert_allclose(fit.predict_proba(X), expected.predict_proba(X), atol=1e-4)


def test_each_label_and_task_is_balanced_separately():
    Y = np.column_stack([labels > 0, labels > 1])
    task = np.arange(ROW_COUNT) % 2
    text = "logistic; penalty 0.1 * l2"
    fit = rd.fit(parse_spec(f"{text}; option class_weight=balanced"), X, Y, task)
    for coef, (column, index) in zip(fit.coef, np.ndindex(2, 2), strict=True):
        target = Y[task == index, column]
        expected = rd.fit(parse_spec(text), X[task == index], target, None, compute_sample_weight("balanced", target))
        np.testing.assert_allclose(coef, expected.coef, atol=1e-4)


def test_forward_split_matches_scikit_learn():
    expected = rd.fit(parse_spec("squared; penalty l1"), X, y, cv=TimeSeriesSplit(3))
    fit = rd.fit(parse_spec("squared; penalty l1; option split=forward, folds=3"), X, y)
    np.testing.assert_allclose(fit.cv["l1"].fold_scores, expected.cv["l1"].fold_scores)


def test_forward_split_validates_on_later_rows_of_each_task_and_keeps_groups_together():
    task = np.arange(ROW_COUNT) // 45
    groups = np.arange(ROW_COUNT) // 3
    folds = make_folds(Dataset.from_inputs(X, y, classifies=False, task=task, groups=groups), 4, 0, split="forward")
    assert len(folds) == 4
    for training, validation in folds:
        assert not set(groups[training]) & set(groups[validation])
        for index in range(2):
            assert training[task[training] == index].max() < validation[task[validation] == index].min()


@pytest.mark.parametrize("metric", ["balanced_accuracy", "average_precision", "deviance"])
@pytest.mark.parametrize("target", [labels, labels > 0], ids=["multiclass", "binary"])
def test_classifier_is_tuned_on_the_metric(metric, target):
    fit = rd.fit(parse_spec(f"logistic; penalty l2; option metric={metric}"), X, target)
    assert fit.cv["l2"].metric == metric
    assert np.isfinite([*fit.cv["l2"].scores, fit.score(X, target, metric=metric)]).all()


@pytest.mark.parametrize(
    ("text", "features", "message"),
    [
        ("squared; penalty l2; option relax=true", X, "relax needs a term that selects"),
        ("squared; penalty l1; option relax=2", X, "number from 0 to 1"),
        ("squared; penalty l1; option class_weight=balanced", X, "needs a loss of classes"),
        ("squared; penalty l1; option metric=concordance", X, "for survival times only"),
        ("squared; penalty l1; option relax=true", da.from_array(X), "'relax' cannot run on distributed rows"),
        ("squared; penalty l1; option split=forward", da.from_array(X), "'split' cannot run on distributed rows"),
    ],
)
def test_invalid_option_raises_an_error_that_names_the_cause(text, features, message):
    with pytest.raises(rd.Error, match=message):
        rd.fit(parse_spec(text), features, y)


def test_select_from_model_keeps_the_nonzeros_of_a_lasso():
    selector = SelectFromModel(rd.Regressor("loss squared\npenalty 0.2 * l1")).fit(X, y)
    np.testing.assert_array_equal(selector.get_support(), selector.estimator_.coef_ != 0)


def test_select_from_model_keeps_whole_categorical_columns():
    frame = pd.DataFrame({"noise": np.resize(list("uvw"), ROW_COUNT), "x": X[:, 0], "z": X[:, 10]})
    frame["level"] = pd.Categorical(np.digitize(X[:, 1], [-1, 0, 1]))
    selector = SelectFromModel(rd.Regressor("loss squared\npenalty 0.2 * l1")).fit(frame, X[:, 0] + 2 * X[:, 1])
    assert selector.get_feature_names_out().tolist() == ["x", "level"]
    assert selector.transform(frame).shape == (ROW_COUNT, 2)


@pytest.mark.parametrize("as_frame", [False, True])
@pytest.mark.parametrize(
    ("encoders", "expected"),
    [
        ("spline(0), impute(3)", [False, True, True, False]),
        ("drop(0), impute(3)", [False, True, True, False]),  # as many features as columns
        ("impute(3), interaction(1, 2), drop([1, 2])", [False, True, True, False]),
    ],
)
def test_select_from_model_maps_encoded_features_to_columns(encoders, expected, as_frame):
    features = X[:, :4] + [0, 3, 3, 0]
    features[::9, 3] = np.nan
    target = features[:, 1] * features[:, 2]
    features = pd.DataFrame(features, columns=list("abcd")) if as_frame else features
    selector = SelectFromModel(rd.Regressor(f"feature {encoders}\nloss squared\npenalty 1 * l1")).fit(features, target)
    assert selector.get_support().tolist() == expected
    assert selector.transform(features).shape == (ROW_COUNT, 2)


def test_ridge_on_categories_has_a_coefficient_for_each_feature():
    frame = pd.DataFrame({"level": np.resize(list("uvw"), ROW_COUNT), "x": X[:, 0]})
    expected = Ridge(0.1 * ROW_COUNT).fit(pd.get_dummies(frame["level"]).assign(x=X[:, 0]), y).coef_
    np.testing.assert_allclose(rd.Regressor("loss squared\npenalty 0.1 * l2").fit(frame, y).coef_, expected, atol=1e-4)


@pytest.mark.parametrize("solver", ["native", "cvxpy"])
@pytest.mark.parametrize("penalty", ["10 * l1(columns=2)", "0.01 * l1(weights=[1, 1, 1000]); option relax=1"])
def test_unpenalized_multinomial_coefficients_sum_to_zero_over_the_classes(penalty, solver):
    fit = rd.fit(parse_spec(f"multinomial; penalty {penalty}"), X[:, :3], labels, solver=solver)
    expected = LogisticRegression(alpha=1e-8, tol=1e-10).fit(X[:, :2], labels).coef_
    np.testing.assert_allclose(fit.coef[:, :2], expected, atol=2e-3)
