"""The specs that docs/migrating.md gives for scikit-learn's models yield the same coefficients."""

import numpy as np
import pytest
from sklearn import linear_model as lm
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import regdsl as rd

ROW_COUNT = 80
RNG = np.random.default_rng(0)
X = RNG.standard_normal((ROW_COUNT, 5)) * [1, 2, 0.5, 1, 3]
Y = X @ RNG.standard_normal((5, 3)) + 2 * RNG.standard_normal((ROW_COUNT, 3)) + 1
y = Y[:, 0]
TIGHT = {"tol": 1e-10, "max_iter": 100_000}

CASES = {
    "lasso": (lm.Lasso(alpha=0.2, **TIGHT), y, "squared", "0.2 * l1"),
    "ridge": (lm.Ridge(alpha=8), y, "squared", f"{8 / ROW_COUNT} * l2"),
    "elastic net": (lm.ElasticNet(alpha=0.4, l1_ratio=0.25, **TIGHT), y, "squared", "0.1 * l1 + 0.3 * l2"),
    "multi-task lasso": (lm.MultiTaskLasso(alpha=0.5, **TIGHT), Y, "squared", "0.5 * l21"),
    "logistic": (
        lm.LogisticRegression(alpha=4, l1_ratio=0.25, **TIGHT),
        y > 0,
        "logistic",
        f"{1 / ROW_COUNT} * l1 + {3 / ROW_COUNT} * l2",
    ),
    "multinomial": (lm.LogisticRegression(alpha=4, **TIGHT), Y.argmax(axis=1), "multinomial", f"{4 / ROW_COUNT} * l2"),
    "poisson": (lm.PoissonRegressor(alpha=0.3, **TIGHT), np.abs(y).round(), "poisson", "0.3 * l2"),
    "quantile": (lm.QuantileRegressor(quantile=0.7, alpha=0.05), y, "quantile(0.7)", "0.05 * l1"),
    "svm": (SVC(kernel="linear", C=0.5, tol=1e-8), y > 0, "hinge", f"{1 / (ROW_COUNT * 0.5)} * l2"),
    "no intercept": (lm.Lasso(0.2, fit_intercept=False, **TIGHT), y, "squared", "0.2 * l1\noption intercept=false"),
    "positive": (lm.Lasso(0.2, positive=True, **TIGHT), y, "squared", "0.2 * l1\nrequire nonneg"),
}


@pytest.mark.parametrize(("estimator", "target", "loss", "penalty"), CASES.values(), ids=CASES)
def test_spec_matches_estimator(estimator, target, loss, penalty):
    fit = rd.fit(rd.parse(f"loss {loss}\npenalty {penalty}"), X, target, tol=1e-8)
    np.testing.assert_allclose(fit.coef, np.squeeze(estimator.fit(X, target).coef_), atol=1e-3)


def test_standardize_matches_standard_scaler():
    scaler = StandardScaler().fit(X)
    expected = lm.Lasso(alpha=0.2, **TIGHT).fit(scaler.transform(X), y).coef_ / scaler.scale_
    fit = rd.fit(rd.parse("loss squared\npenalty 0.2 * l1\noption standardize=true"), X, y, tol=1e-8)
    np.testing.assert_allclose(fit.coef, expected, atol=1e-4)
