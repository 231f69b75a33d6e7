"""Calibrates held-out scores to log-odds, by small logistic regressions over the known entries of Y."""

import numpy as np
import scipy.sparse as sp

from regdsl.data.dataset import Dataset
from regdsl.data.target import Target
from regdsl.language.nodes import Call
from regdsl.language.spec import Spec
from regdsl.structure.codes.decoder import compute_calibration_basis
from regdsl.training.trainer import Settings, Trainer
from regdsl_solvers.common.arrays import AnyMatrix, Array

# Keeps the calibration increasing where the scores are uninformative or negatively correlated with the labels.
_MIN_SLOPE = 1e-3
# The prior standard deviation of the coefficients common to all labels, relative to that of one label's.
_SHARED_PRIOR_SCALE = 10.0


def fit_platt_scaling(margins: Array, Y: Array, weights: Array) -> tuple[Array, Array]:
    """Return each label's slope and shift, shrunk toward common values so that rare labels are calibrated too."""
    rows, labels = np.nonzero(~np.isnan(Y))
    known_margins = margins[rows, labels]
    identity = sp.eye_array(Y.shape[1], format="csr")
    mixing = sp.hstack([np.full((Y.shape[1], 1), _SHARED_PRIOR_SCALE), identity], format="csr")
    features = sp.hstack([sp.diags_array(known_margins) @ mixing[labels], mixing[labels]], format="csr")
    slopes, shifts = np.split(_fit_logistic(Spec(), features, Y[rows, labels], weights[rows], known_margins), 2)
    return np.maximum(1 + mixing @ slopes, _MIN_SLOPE), mixing @ shifts


def fit_decoder_calibration(log_odds: Array, Y: Array, weights: Array) -> Array:
    """Return the coefficients of `compute_calibration_basis` that calibrate the decoded `log_odds`.

    The classifiers and the variates use the same features, so the product of their potentials is overconfident.
    """
    rows, labels = np.nonzero(~np.isnan(Y))
    basis = compute_calibration_basis(log_odds[rows, labels])
    coefficients = _fit_logistic(Spec().require(Call("nonneg")), basis, Y[rows, labels], weights[rows])
    return np.maximum(coefficients, [0, _MIN_SLOPE])


def _fit_logistic(spec: Spec, features: AnyMatrix, signs: Array, weights: Array, offset: Array | None = None) -> Array:
    """Return the MAP coefficients under a standard normal prior, with `weights` scaled to a mean of 1."""
    if not len(signs):
        return np.zeros(features.shape[1])
    spec = spec.loss(Call("logistic")).penalty(1 / len(signs) * Call("l2")).option(intercept=False)
    target = Target("binary", (0,), classes=np.array([-1, 1]))
    data = Dataset(features, signs[:, None], target, weights, offset=None if offset is None else offset[:, None])
    return np.asarray(Trainer(spec, data, Settings("native")).fit().linear_predictor.coef[0])
