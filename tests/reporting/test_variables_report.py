"""The coefficient table, effect plots, the ranking of variables and held-out diagnostics."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics
from sklearn.calibration import calibration_curve
from sklearn.datasets import load_iris

import regdsl as rd
from regdsl.cli import run
from regdsl.model.held_out import HeldOut
from regdsl.reporting.contributions import label_merged_levels
from regdsl.reporting.diagnostics import collect_diagnostic_plotters, tabulate_classes
from regdsl.reporting.relations import draw_covariance

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "area": RNG.uniform(0, 300, 200),
        "grade": np.resize(["a", "b", "c", "=d"], 200),
        "rare": np.where(np.arange(200) == 7, "yes", "no"),
        "age": RNG.uniform(0, 1, 200),
    }
)
Y = np.sin(TABLE["area"] / 50) + 0.6 * (TABLE["grade"] > "a") + 3 * (TABLE["rare"] == "yes") + 0.1 * TABLE["age"]
SPEC = 'feature spline("area")\nloss poisson\npenalty 1e-4 * l2 + 0.02 * fused(columns="grade")'


def fit_spec(lines, X, y, **arguments):
    return rd.fit(rd.parse(lines.replace("; ", "\n")), X, y, solver="native", **arguments)


def predict_held_out(fit, X, y, sample_weight=None):
    return HeldOut.from_predictor(fit.predictor, fit.bind_rows(X, y, None, sample_weight, None))


@pytest.fixture(scope="module")
def fit():
    return fit_spec(SPEC, TABLE, np.exp(Y))


def compute_contributions(fit, name):
    """Return the change in each row's linear predictor from the first row's value of one variable to its own."""
    return fit.decision_function(TABLE) - fit.decision_function(TABLE.assign(**{name: TABLE[name][0]}))


def test_table_and_summary_rank_variables_by_contribution(fit):
    table = fit.coef_table().set_index("feature")
    assert_array_equal(table["coef"], [*fit.coef, fit.intercept])
    assert_allclose(table["exp_coef"], np.exp(table["coef"]))
    assert table["row_count"][["grade=a", "rare=yes", "age"]].tolist() == [50, 1, 200]
    expected = pd.Series({name: compute_contributions(fit, name).std() for name in TABLE})
    assert_allclose(table.groupby("variable")["importance"].first()[expected.index], expected, atol=1e-9)
    assert re.findall(r"(?m)^.{9} +(\w+) .*importance", fit.summary()) == list(
        expected.sort_values(ascending=False).index
    )
    assert fit.coef_table("polars").columns == list(fit.coef_table().columns)


def test_effects_are_centered_contributions_with_merged_levels_joined(fit):
    area, grade = fit.plot("effects", variables=["area", "grade"]).axes
    x, effects = area.lines[-1].get_data()
    assert (x[0], x[-1]) == (TABLE["area"].min(), TABLE["area"].max())
    contributions = compute_contributions(fit, "area")
    assert_allclose(np.interp(TABLE["area"], x, effects), contributions - contributions.mean(), atol=2e-3)
    assert grade.get_title() == "grade\n4 levels in 2 groups"
    assert [label.get_text() for label in grade.get_xticklabels()] == ["=d", "a", "b", "c"]
    assert_array_equal(grade.lines[1].get_xdata(), [0, 1, np.nan, 2, 3])
    assert len(fit.plot("effects").axes) == 4
    with pytest.raises(rd.Error, match="did you mean 'area'"):
        fit.plot("effects", variables="aera")


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(-1, 1), st.integers(-1, 1)), min_size=1, max_size=8))
def test_levels_are_merged_if_equal_in_every_output(levels):
    groups = label_merged_levels(np.transpose(levels) * (1 + 1e-12 * np.arange(len(levels))))
    assert_array_equal(groups[:, None] == groups, [[a == b for b in levels] for a in levels])


def test_model_without_statistics_still_has_table_summary_and_report(tmp_path):
    old = replace(fit_spec("loss squared; penalty 0.001 * l2", TABLE, Y), feature_statistics=None)
    assert old.coef_table()["importance"].isna().all()
    assert re.search(r"strongest +rare=", old.summary())
    old.report(tmp_path / "page.html")
    assert "rare=yes" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_command_writes_the_table_and_the_diagnostics(tmp_path, monkeypatch, fit):
    monkeypatch.chdir(tmp_path)
    Path("m.reg").write_text(SPEC)
    TABLE.rename(columns={"age": "=age"}).assign(**{"<b>": np.exp(Y)}).to_csv("d.csv", index=False)
    assert not run(["fit", "m.reg", "d.csv", "--target=<b>", "--test=d.csv", "--coef=c.csv", "--report=r.html"])
    written = pd.read_csv("c.csv")
    pd.testing.assert_frame_equal(written.replace("'=age", "age"), fit.coef_table(), atol=2e-3)
    page = Path("r.html").read_text(encoding="utf-8")
    assert re.findall(r"<h\d>(.*?)<", page)[1:6] == [
        "Held-out rows",
        "Residuals",
        "Importance",
        "Effects",
        "Coefficient table",
    ]
    assert "<b>" not in page


@pytest.mark.parametrize("class_count", [2, 3])
def test_class_diagnostics_equal_those_of_scikit_learn(class_count):
    X, y = load_iris(return_X_y=True)
    X, y, weights = X[y > 2 - class_count, :2], y[y > 2 - class_count], np.resize([1, 2.5], 50 * class_count)
    fit = fit_spec("loss multinomial; penalty 0.05 * l2", X, y)
    predicted, probabilities = fit.predict(X), fit.predict_proba(X)
    held_out = predict_held_out(fit, X, y, weights).to_binary()
    expected = metrics.precision_recall_fscore_support(y, predicted, average=None, sample_weight=weights)[:3]
    areas = [
        metrics.roc_auc_score(y == c, p, sample_weight=weights)
        for c, p in zip(fit.classes, probabilities.T, strict=True)
    ]
    assert_allclose(np.array(tabulate_classes(held_out).rows)[:, 2:].astype(float).T, [*expected, areas], atol=6e-4)
    assert fit.score(X, y, sample_weight=weights, metric="auc") == pytest.approx(np.mean(areas))
    (image,) = collect_diagnostic_plotters(held_out, "y")["Confusion matrix"]().axes[0].images
    assert_allclose(image.get_array(), metrics.confusion_matrix(y, predicted, sample_weight=weights, normalize="true"))


def test_calibration_equals_that_of_scikit_learn():
    fit = fit_spec("loss logistic; penalty 0.01 * l2", TABLE, Y > 0.5)
    plot = collect_diagnostic_plotters(predict_held_out(fit, TABLE, Y > 0.5), "y")["Calibration"]()
    expected = calibration_curve(Y > 0.5, fit.predict_proba(TABLE)[:, 1], n_bins=10, strategy="quantile")
    assert_allclose(plot.axes[0].containers[0].lines[0].get_xydata().T, expected[::-1])


def test_large_task_covariance_is_ordered_by_cluster():
    clusters = np.arange(12) % 3
    plot = draw_covariance(1.0 * (clusters[:, None] == clusters) + np.eye(12), list(map(str, range(12))), clusters=True)
    order = [int(label.get_text()) for label in plot.axes[0].get_yticklabels()]
    assert np.count_nonzero(np.diff(clusters[order])) == 2
    assert_array_equal(plot.axes[0].images[0].get_array() > 0, clusters[order][:, None] == clusters[order])


def test_differences_carry_the_names_of_the_operator_and_the_features():
    fit = fit_spec("steps = diff; loss squared; penalty 0.01 * compress(steps)", TABLE[["area", "age"]], Y)
    (panel,) = fit.plot("Pw").axes
    assert (panel.get_ylabel(), [label.get_text() for label in panel.get_xticklabels()]) == ("steps·w", ["age"])


@pytest.mark.parametrize(
    "option", ["standardize=false", "standardize=true", "class_weight=balanced", "intercept=false"]
)
def test_stored_moments_are_those_of_the_weighted_rows_with_a_known_target(option):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((200, 5)) * [1, 10, 0, 0.1, 1] + [0, 3, 7, 0, 500]
    y = np.where(np.arange(200) < 20, np.nan, X[:, 0] + rng.standard_normal(200) > 1)
    weights = rng.uniform(0.5, 2, 200)
    spec = rd.parse(f"loss logistic\npenalty 0.01 * l1\noption {option}")
    statistics = rd.fit(spec, X, y, sample_weight=weights, solver="native").feature_statistics
    means = np.average(X[20:], axis=0, weights=weights[20:])
    variances = np.average((X[20:] - means) ** 2, axis=0, weights=weights[20:])
    assert statistics.means == pytest.approx(means)
    assert statistics.deviations == pytest.approx(np.sqrt(variances), abs=1e-9)
