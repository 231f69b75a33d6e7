"""Tuned Gaussian priors on few rows, against the closed form of kernel ridge regression."""

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
from sklearn.model_selection import KFold

import regdsl as rd


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_tuned_prior_matches_kernel_ridge_regression(convert):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((15, 80)) + 1
    y = X[:, :10].sum(axis=1) + rng.standard_normal(len(X))
    covariance = scipy.linalg.toeplitz(0.8 ** np.arange(X.shape[1]))
    splits = list(KFold(3).split(X))
    spec = rd.parse("loss squared\npenalty tune(10, 1, 0.1) * prior(C)", C=covariance)
    fit = rd.fit(spec, convert(X), y, cv=splits)

    def predict(strength, train):
        centered = X - X[train].mean(axis=0)
        kernel = centered @ covariance @ centered[train].T
        system = kernel[train] + strength * len(train) * np.eye(len(train))
        return y[train].mean() + kernel @ np.linalg.solve(system, y[train] - y[train].mean())

    def compute_loss(strength):
        return np.mean([np.mean((predict(strength, train) - y)[test] ** 2) / 2 for train, test in splits])

    curve = fit.cv["prior"]
    assert curve.scores == pytest.approx([compute_loss(strength) for strength in curve.values], rel=1e-6)
    assert fit.gap <= 1e-6
    assert fit.predict(X) == pytest.approx(predict(fit.chosen["prior"], np.arange(len(X))), rel=1e-6)
