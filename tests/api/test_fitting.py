"""`fit`: outputs, tasks, solver routing and predictions."""

import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.datasets import load_digits, load_iris

import regdsl as rd
from regdsl_solvers.methods import SOLVERS

RNG = np.random.default_rng(0)
X = RNG.standard_normal((50, 6))
Y = X @ RNG.standard_normal((6, 3)) + RNG.standard_normal((50, 3))


def parse_lines(*lines):
    return rd.parse("\n".join(lines))


def test_import_loads_no_slow_library():
    slow_libraries = {"cvxpy", "sklearn", "numba", "pandas", "polars", "matplotlib", "networkx", "dask"}
    loaded = subprocess.check_output([sys.executable, "-c", "import regdsl, sys; print(*sys.modules)"], text=True)
    assert not slow_libraries & set(loaded.split())


@pytest.mark.parametrize("term", ["l21", "nuclear", "pooled", "compress(diff, l1)"])
@pytest.mark.parametrize("option", ["standardize=true", "task_weight=rows"])
@pytest.mark.parametrize("convert", [np.array, sp.csr_array])
def test_matrix_with_missing_values_equals_stacked_tasks(term, option, convert):
    Y_missing = np.where(np.random.default_rng(1).random(Y.shape) < [0.1, 0.3, 0.6], np.nan, Y)
    rows, task = np.nonzero(~np.isnan(Y_missing))
    spec = parse_lines("loss huber(1)", f"penalty 0.1 * {term}", f"option {option}")
    matrix = rd.fit(spec, X, Y_missing)
    stacked = rd.fit(spec, convert(X[rows]), Y_missing[rows, task], task=task, solver="native")
    assert matrix.objective == pytest.approx(stacked.objective, rel=2e-6)
    assert matrix.predict(X)[rows, task] == pytest.approx(stacked.predict(X[rows], task=task), abs=1e-2)


def test_unseen_task_gets_mean_model():
    fit = rd.fit(
        parse_lines("loss squared", "penalty 0.1 * l2"), X, Y[:, 0], task=np.array(["b", "a"])[np.arange(50) % 2]
    )
    with pytest.warns(rd.DataWarning, match="'c'"):
        predicted = fit.predict(X, task=["c"] * 50)
    assert predicted == pytest.approx(X @ fit.coef.mean(axis=0) + fit.intercept.mean())
    with pytest.raises(rd.Error, match="task"):
        fit.predict(X)


def test_single_class_label_gets_smoothed_constant():
    labels = np.column_stack([Y[:, 0] > 0, np.zeros(50)])
    with pytest.warns(rd.DataWarning, match="one class"):
        fit = rd.fit(parse_lines("loss logistic", "penalty 0.1 * l2"), X, labels)
    assert fit.predict_proba(X)[:, 1] == pytest.approx(0.5 / 51)


def test_binary_loss_fits_one_vs_rest():
    iris = load_iris()
    lasso = parse_lines("loss logistic", "penalty 0.02 * l1")
    names = iris.target_names[::-1][iris.target]
    fit = rd.fit(lasso, iris.data, names, solver="native")
    for row, name in zip(fit.coef, sorted(iris.target_names), strict=True):
        assert row == pytest.approx(rd.fit(lasso, iris.data, names == name).coef, abs=1e-3)
    assert np.mean(fit.predict(iris.data) == names) == fit.score(iris.data, names) > 0.85
    assert fit.predict_proba(iris.data).sum(axis=1) == pytest.approx(1)


def test_offset_acts_as_exposure():
    exposure = np.arange(1.0, 51)
    fit = rd.fit(parse_lines("loss poisson", "penalty 10 * l1"), X, 3 * exposure, offset=np.log(exposure))
    assert fit.predict(X, offset=np.log(exposure)) == pytest.approx(3 * exposure, rel=1e-4)


def test_small_fits_use_cvxpy_and_large_fits_use_native_solvers():
    images, digit = load_digits(return_X_y=True)
    dct_spec = parse_lines("loss logistic", "penalty 0.01 * compress(dct(8, 8), l1)")
    assert rd.fit(dct_spec, images[:30], digit[:30] > 4).solver.startswith("cvxpy")
    assert rd.fit(dct_spec, images, digit > 4).solver == "working_set"
    explanation = rd.explain(dct_spec, images, digit > 4)
    assert explanation.solver == "working_set"
    assert "change variables" in explanation


def test_auto_falls_back_and_named_solver_raises(monkeypatch):
    def raise_error(*arguments):
        raise rd.Error("simulated failure")

    monkeypatch.setattr(SOLVERS["cvxpy_clarabel"], "solve", raise_error)
    lasso = parse_lines("loss squared", "penalty 0.1 * l1")
    fit = rd.fit(lasso, X, Y[:, 0])
    assert fit.solver == "working_set"
    assert "simulated failure" in fit.notes[0]
    with pytest.raises(rd.Error, match="simulated failure"):
        rd.fit(lasso, X, Y[:, 0], solver="cvxpy")
    with pytest.raises(rd.Error, match="not quadratic"):
        rd.fit(lasso, X, Y[:, 0], solver="newton")


def test_unconverged_fit_warns(monkeypatch):
    monkeypatch.setattr("regdsl_solvers.methods.fista._MAX_ITERATIONS", 1)
    with pytest.warns(rd.ConvergenceWarning, match="gap"):
        fit = rd.fit(parse_lines("loss squared", "penalty 0.01 * l1"), X, Y[:, 0], solver="fista")
    assert not fit.converged
    assert fit.gap > 1e-6


def test_shape_mismatch_reports_spec_position():
    with pytest.raises(rd.Error, match=r"<spec>:2:24: smooth: .* 7 wide, but the data has 6 features"):
        rd.fit(parse_lines("loss squared", "penalty 0.1 * compress(smooth(7), l1)"), X, Y)


def test_model_fitted_with_offset_requires_offset(tmp_path):
    rng = np.random.default_rng(0)
    features = rng.standard_normal((50, 2))
    counts = np.r_[rng.poisson(2, 37), np.full(13, np.nan)]
    offset = rng.random(50)
    rd.fit(rd.parse("loss poisson\npenalty 0.1 * l2"), features, counts, offset=offset).save(tmp_path / "model")
    fit = rd.load(tmp_path / "model")
    with pytest.raises(rd.Error, match="offset"):
        fit.predict(features)
    assert fit.predict(features, offset=offset) == pytest.approx(fit.predict(features, offset=0) * np.exp(offset))
    assert "37 labeled rows of 50" in fit.summary()
    assert "+ offset" in fit.summary()
