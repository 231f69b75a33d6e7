import logging
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse as sp
from sklearn.datasets import load_iris
from sklearn.linear_model import Lasso, LogisticRegression, PoissonRegressor, Ridge
from sklearn.metrics import mean_poisson_deviance, r2_score, roc_auc_score
from sklearn.model_selection import KFold, LeaveOneOut, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, normalize
from threadpoolctl import threadpool_info, threadpool_limits

import regdsl as rd
from regdsl.data.dataset import Dataset
from regdsl.data.folds import make_folds
from regdsl.training.validation import CrossValidator
from regdsl_solvers.deadline import SolverTimeoutError

RNG = np.random.default_rng(0)
X = RNG.standard_normal((80, 20)) * RNG.uniform(0.2, 5, 20)
y = X[:, 0] - X[:, 3] + RNG.standard_normal(80)


def test_scores_match_scikit_learns_with_scaling_learned_in_each_fold():
    cv = KFold(4, shuffle=True, random_state=0)
    fit = rd.fit(
        rd.parse("lam = tune(0.01, 0.1, 1)\nloss squared\npenalty lam * l1\noption standardize=true"), X, y, cv=cv
    )
    models = [make_pipeline(StandardScaler(), Lasso(alpha, tol=1e-10)) for alpha in fit.cv["lam"].values]
    errors = [-cross_val_score(model, X, y, cv=cv, scoring="neg_mean_squared_error").mean() / 2 for model in models]
    assert fit.cv["lam"].scores == pytest.approx(errors, rel=1e-3)
    assert fit.chosen == {"lam": fit.cv["lam"].values[np.argmin(errors)]}
    assert fit.coef == pytest.approx(rd.fit(rd.parse(fit.spec), X, y).coef, abs=1e-4)


@pytest.mark.parametrize("term", ["l1", "l2", "compress(diff, l1)", "project(pls(2))", "project(discriminant(1))"])
def test_held_out_scores_find_nothing_in_noise(term):
    noise, labels = np.random.default_rng(1).standard_normal((100, 300)), np.arange(100) % 2
    fit = rd.fit(rd.parse(f"loss logistic\npenalty {term}\noption metric=auc"), noise, labels)
    assert next(iter(fit.cv.values())).scores.max() < 0.66


@pytest.mark.parametrize("term", ["l1", "l2", "group(2)", "compress(grid(4, 5), l1)"])
@pytest.mark.parametrize("noise", [1e-3, 1])
def test_the_grid_follows_the_datas_scale_and_grows_past_its_edge(term, noise):
    target, spec = X[:, 0] + noise * (y - X[:, 0] + X[:, 3]), rd.parse(f"loss squared\npenalty {term}")
    fit, scaled = rd.fit(spec, X, target), rd.fit(spec, 1000 * X, target)
    assert 1000 * scaled.coef == pytest.approx(fit.coef, abs=1e-3)
    assert np.sqrt(np.mean((fit.predict(X) - X[:, 0]) ** 2)) < 2 * noise


def test_each_hyperparameter_has_a_curve_with_the_chosen_value_at_its_best():
    fit = rd.fit(rd.parse("loss huber(tune(0.5, 2))\npenalty l1 + compress(diff(order=tune(1, 2)), l2)"), X, y)
    assert set(fit.chosen) == set(fit.cv) == {"l1", "compress", "huber.delta", "diff.order"}
    assert {name: curve.values[curve.best_index] for name, curve in fit.cv.items()} == fit.chosen
    assert fit.score(X, y) > 0.8


def fit_text(text, X, y, **options):
    return rd.fit(rd.parse(text.replace("; ", "\n")), X, y, **options)


@pytest.mark.parametrize(
    "text",
    [
        "loss squared; penalty l1",
        "lam = tune; loss squared; penalty lam * (l1 + l2)",
        "lam = tune; loss squared; penalty lam * (l1 + group(4))",
        "loss squared; penalty l1; require nonneg",
        "loss squared; penalty compress(grid(4, 5), l1)",
        "loss logistic; penalty compress(grid(4, 5), l1)",
        "loss logistic; penalty compress(diff(order=2), l1)",
    ],
)
def test_path_starts_at_the_least_strength_that_gives_the_null_model(text):
    spec = rd.parse(text.replace("; ", "\n"))
    target = y > 0 if "logistic" in text else y
    path = rd.path(spec, X, target)
    null_coef = rd.path(spec, X, target, strengths=[10 * path.strengths[0]]).coefs[0]
    assert path.coefs[0] == pytest.approx(null_coef, abs=5e-4)
    assert np.abs(path.coefs[2] - null_coef).max() > 1e-3


@pytest.mark.parametrize("term", ["l1", "l2", "group(1)"])
@pytest.mark.parametrize("option", ["auto", "false"])
def test_grid_crosses_the_flat_stretch_between_columns_in_different_units(term, option):
    columns = np.random.default_rng(2).standard_normal((300, 3))
    features = columns[:, :2] * [1e4, 1e-2]
    target = columns @ [1, 2, 0.05]
    assert (
        fit_text(f"loss squared; penalty {term}; option standardize={option}", features, target).score(features, target)
        > 0.999
    )


def test_fold_that_an_unpenalized_direction_separates_is_left_out():
    labels = X.sum(axis=1) > 0
    labels[np.argmax(X.sum(axis=1))] = False
    fit = fit_text("loss logistic; penalty compress(diff, l1)", X, labels)
    assert fit.converged
    assert len(fit.cv["compress"].fold_scores) == 4


def test_summary_reports_a_null_model():
    # In this orthogonal design, what a column explains in the training rows it contradicts in the others.
    design = scipy.linalg.hadamard(32)
    fit = fit_text("loss squared; penalty l1", design[:, 2:6], design[:, 1] + design[:, 9] + 1e-2 * design[:, 2])
    assert not fit.coef.any()
    assert "null model for what l1 penalizes" in fit.summary()
    assert "null model" not in fit_text("loss squared; penalty l1", X, y).summary()


def generate_mixed_table():
    rng = np.random.default_rng(4)
    numbers = rng.standard_normal((120, 30))
    table = pd.DataFrame(numbers * np.geomspace(1e-3, 1e3, 30)).add_prefix("x")
    table["flag"] = rng.random(120) < 0.1
    table["color"] = rng.choice(["red", "green", "blue"], 120)
    return table, numbers[:, 0] + table["flag"] + (table["color"] == "red") + 0.3 * rng.standard_normal(120)


def test_numeric_standardization_leaves_indicators_unscaled():
    table, target = generate_mixed_table()
    encoded = pd.get_dummies(table).to_numpy(float)
    scales = np.r_[encoded[:, :30].std(axis=0), np.ones(4)]
    expected = Ridge(alpha=0.1 * len(target)).fit(encoded / scales, target).coef_ / scales
    for features in table, encoded, sp.csr_array(encoded):
        fit = fit_text("loss squared; penalty 0.1 * l2; option standardize=numeric", features, target)
        assert fit.coef == pytest.approx(expected, rel=1e-4)


def test_automatic_standardization_is_reported_and_saved(tmp_path):
    table, target = generate_mixed_table()
    fit = fit_text("loss squared; penalty l1", table, target)
    fit.save(tmp_path / "model")
    loaded = rd.load(tmp_path / "model")
    assert loaded.chosen["standardize"] == "numeric"
    assert loaded.cv["standardize"].values.tolist() == ["false", "numeric"]
    assert "standardize = numeric" in loaded.summary()
    assert len(loaded.plot("cv").axes) == 2
    assert fit_text(fit.spec, table, target).predict(table) == pytest.approx(fit.predict(table), abs=1e-3)


@pytest.mark.parametrize(
    "penalty", ["0.1 * l1", "tune(0.1, 1) * l1", "compress(diff, l2)", "l1; option standardize=false"]
)
def test_standardization_is_not_chosen_where_the_spec_settles_it(penalty):
    assert "standardize" not in fit_text(f"loss squared; penalty {penalty}", *generate_mixed_table()).chosen


def test_standardization_is_not_chosen_for_similar_scales_or_tfidf():
    assert "standardize" not in fit_text("loss squared; penalty l2", X / X.std(axis=0), y).chosen
    tfidf = sp.csr_array(normalize(np.abs(X) * np.geomspace(1e-3, 1, 20)))
    assert "standardize" not in fit_text("loss squared; penalty l2", tfidf, y).chosen


@pytest.mark.parametrize("norm", ["l1", "l2"])
def test_tuned_projection_is_no_worse_than_its_plain_norm(norm):
    features = np.random.default_rng(5).standard_normal((40, 20))
    target = features[:, 0] + np.cos(np.arange(40))
    plain = fit_text(f"loss squared; penalty {norm}", features, target)
    projected = fit_text(f"loss squared; penalty project(select([5, 6, 7, 8, 9, 10]), {norm})", features, target)
    assert projected.cv["project"].scores.min() <= 1.01 * plain.cv[norm].scores.min()
    assert f"shrink={projected.chosen['project.shrink']:g}" in projected.spec.replace("1000000", "1e+06")


@pytest.mark.parametrize("penalty", ["0.1 * project(pca(2))", "project(pca(2), shrink=0.05)"])
def test_shrink_is_not_tuned_if_given_or_under_a_numeric_strength(penalty):
    assert "project.shrink" not in fit_text(f"loss squared; penalty {penalty}", X, y).chosen


def test_r2_and_auc_are_computed_on_pooled_predictions():
    features, target = X[:25, :5], y[:25]
    curve = fit_text("loss squared; penalty tune(1) * l2; option metric=r2", features, target, cv=LeaveOneOut()).cv[
        "l2"
    ]
    predictions = cross_val_predict(Ridge(alpha=24), features, target, cv=LeaveOneOut())
    assert curve.scores[0] == pytest.approx(r2_score(target, predictions), rel=1e-4)
    assert 0 < curve.errors[0] < 0.5

    fit = fit_text("loss logistic; penalty tune(1) * l2; option metric=auc", features, target > 0, cv=LeaveOneOut())
    reference = LogisticRegression(alpha=24, tol=1e-10)
    margins = cross_val_predict(reference, features, target > 0, cv=LeaveOneOut(), method="decision_function")
    assert fit.cv["l2"].scores[0] == pytest.approx(roc_auc_score(target > 0, margins), abs=0.01)


def test_poisson_scores_are_half_deviances():
    counts = np.random.default_rng(6).poisson(np.exp(2 + 0.1 * X[:, 0]))
    folds = list(KFold(4).split(X))
    curve = fit_text("loss poisson; penalty tune(0.5) * l2", X, counts, cv=folds).cv["l2"]
    reference = PoissonRegressor(alpha=0.5, tol=1e-10, max_iter=1000)
    expected = [
        mean_poisson_deviance(counts[test], reference.fit(X[train], counts[train]).predict(X[test])) / 2
        for train, test in folds
    ]
    assert curve.fold_scores[:, 0] == pytest.approx(expected, rel=1e-2)


def test_stats_count_the_work_of_every_fold_and_are_logged(caplog):
    with caplog.at_level(logging.INFO, "regdsl"):
        serial, parallel = (fit_text("loss logistic; penalty tune(0.1, 1) * l2", X, y > 0, n_jobs=n) for n in (1, 2))
    assert serial.stats == parallel.stats
    assert serial.stats.solves == 2 * 5 + 1
    assert serial.stats.passes > serial.stats.solves
    assert serial.stats.termination == "converged"
    assert str(serial.stats) in caplog.text


@pytest.mark.parametrize("function", [rd.fit, rd.path])
@pytest.mark.parametrize("text", ["loss logistic\npenalty l1", "loss hinge\npenalty compress(grid(4, 5), l1)"])
def test_expired_time_limit_gives_an_unconverged_model_and_a_warning(function, text):
    with pytest.warns(rd.ConvergenceWarning, match="time_limit"):
        result = function(rd.parse(text), X, y > 0, time_limit=1e-9)
    assert not result.converged
    assert result.stats.termination == "time_limit"


def test_time_limit_during_tuning_keeps_the_best_strength_so_far(monkeypatch, tmp_path):
    evaluate = CrossValidator.evaluate
    calls = []

    def evaluate_once(validator, assignments, metric):
        calls.append(assignments)
        if len(calls) > 1:
            raise SolverTimeoutError
        return evaluate(validator, assignments, metric)

    monkeypatch.setattr(CrossValidator, "evaluate", evaluate_once)
    with pytest.warns(rd.ConvergenceWarning, match="time_limit"):
        fit = fit_text("loss squared; penalty l1", X, y, time_limit=1000)
    assert not fit.converged
    assert fit.gap <= 1e-6
    assert fit.cv["l1"].values.tolist() == [assignment["l1"] for assignment in calls[0]]
    fit.save(tmp_path / "model")
    assert "time_limit" in rd.load(tmp_path / "model").summary()


@pytest.mark.parametrize("options", [{"n_jobs": 0}, {"n_jobs": 1.5}, {"time_limit": 0}, {"time_limit": "1"}])
def test_invalid_resource_limits_are_rejected(options):
    with pytest.raises(rd.Error, match=next(iter(options))):
        fit_text("loss squared; penalty l1", X, y, **options)


def test_overlapping_fits_leave_thread_limits_and_warning_filters_unchanged():
    fit_text("loss squared; penalty l1", X, y)
    with threadpool_limits(2), ThreadPoolExecutor(3) as pool:
        libraries, filters = threadpool_info(), list(warnings.filters)
        fits = list(pool.map(lambda _: fit_text("loss squared; penalty l1", X, y), range(6)))
        assert (threadpool_info(), warnings.filters) == (libraries, filters)
    assert all(fit.chosen == fits[0].chosen and fit.stats == fits[0].stats for fit in fits)


def held_out_fold(data):
    fold = np.full(len(data.Y), -1)
    for k, (train, test) in enumerate(make_folds(data, 5, 0)):
        assert sorted([*train, *test]) == list(range(len(fold)))
        fold[test] = k
    return fold


def test_folds_are_stratified_and_keep_a_lone_class_in_training():
    classes = np.r_[np.zeros(69), np.ones(10), 2]
    fold = held_out_fold(Dataset.from_inputs(X, classes, classifies=True))
    assert np.bincount(fold[classes == 1]).tolist() == [2] * 5
    assert fold[-1] == -1


def test_groups_and_copies_of_a_row_share_a_fold():
    grouped = held_out_fold(Dataset.from_inputs(X, y > 0, classifies=True, groups=np.arange(80) // 4)).reshape(20, 4)
    stacked = held_out_fold(
        Dataset.from_inputs(np.tile(X, (3, 1)), np.tile(y, 3), classifies=False, task=np.arange(240) // 80)
    )
    for folds in grouped, stacked.reshape(3, 80).T:
        assert (folds == folds[:, :1]).all()
        assert set(folds.ravel()) == set(range(5))


@pytest.mark.parametrize("penalty", ["l2", "l1"])
def test_classes_that_every_fold_separates_give_a_certified_fit(penalty):
    X, y = load_iris(return_X_y=True)
    rows = np.r_[0:12, 52:100:4, 102:150:4]
    fit = rd.fit(rd.parse(f"loss multinomial\npenalty {penalty}"), X[rows] + y[rows, None], y[rows])
    assert fit.converged
    assert fit.chosen[penalty] > 1e-10


def test_grid_crosses_a_rise_between_the_trend_and_the_season_of_a_signal():
    time = np.arange(480)
    y = (time / 100) ** 3 + 3 * np.sin(2 * np.pi * time / 12) + 0.3 * np.random.default_rng(0).standard_normal(480)
    fit = rd.denoise(rd.parse("loss squared\npenalty compress(diff(order=2), l1)"), y)
    assert fit.cv["compress"].scores.min() < 0.1 * 3**2 / 4
