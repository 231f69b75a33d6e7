"""Dual coordinate ascent against CVXPY and scikit-learn."""

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.metrics import hinge_loss
from sklearn.model_selection import KFold
from sklearn.svm import SVC

import regdsl as rd


def generate_sparse_rows(row_count, width):
    """Return X, whose first row is empty, and noisy scores."""
    rng = np.random.default_rng(0)
    X = rng.exponential(size=(row_count, width)) * (rng.random((row_count, width)) < 0.03)
    X[0] = 0
    return sp.csr_array(X), X @ rng.standard_normal(width) + rng.standard_normal(row_count)


@pytest.mark.parametrize("loss", ["hinge", "quantile(0.3)"])
@pytest.mark.parametrize("intercept", ["true", "false"])
@pytest.mark.parametrize("strength", [1, 0.003])
def test_objective_matches_cvxpy(loss, intercept, strength):
    X, scores = generate_sparse_rows(150, 400)
    y = np.digitize(scores, [-1, 3]) if loss == "hinge" else scores
    weights = np.arange(len(y)) % 4
    spec = rd.parse(f"loss {loss}\npenalty {strength} * l2\noption intercept={intercept}")
    fit, expected = (rd.fit(spec, X, y, sample_weight=weights, solver=name) for name in ("dual_coordinate", "cvxpy"))
    assert fit.gap <= 1e-6
    assert fit.objective == pytest.approx(expected.objective, rel=2e-6)


def test_tuned_hinge_on_sparse_rows_matches_scikit_learn():
    X, scores = generate_sparse_rows(600, 800)
    y = np.where(scores > 0, 1, -1)
    splits = list(KFold(3).split(y))
    fit = rd.fit(rd.parse("loss hinge\npenalty tune(0.1, 0.01, 0.001) * l2"), X, y, cv=splits)

    def compute_loss(strength, train, test):
        model = SVC(kernel="linear", C=1 / (strength * len(train)), tol=1e-7).fit(X[train].toarray(), y[train])
        return hinge_loss(y[test], model.decision_function(X[test].toarray()))

    curve = fit.cv["l2"]
    expected = [np.mean([compute_loss(strength, *split) for split in splits]) for strength in curve.values]
    assert fit.solver == "dual_coordinate"
    assert fit.gap <= 1e-6
    assert curve.scores == pytest.approx(expected, rel=2e-3)


def test_dense_rows_are_rejected():
    X, scores = generate_sparse_rows(30, 40)
    with pytest.raises(rd.Error, match="not sparse"):
        rd.fit(rd.parse("loss hinge\npenalty 0.1 * l2"), X.toarray(), scores > 0, solver="dual_coordinate")
