"""Elementary functions that stay finite at the limits of their domains."""

import numpy as np
from numpy.typing import ArrayLike

from regdsl_solvers.common.arrays import Array, divide_safely

# Exponents are clipped here, so that the square of an exponential is finite.
MAX_EXPONENT = 300.0
_MAX_SINGLE_EXPONENT = 40.0
# Bounds that keep the arguments of log and log1p inside their domains.
_MIN_LOG_ARGUMENT = 1e-300
_MIN_LOG1P_ARGUMENT = -1 + 1e-16
_MIN_MEAN = 1e-12


def sigmoid(f: Array) -> Array:
    """Equals `scipy.special.expit`, whose import would delay every logistic fit and prediction."""
    return np.asarray(1 / (1 + clipped_exp(-f)))


def softplus(f: Array) -> Array:
    return np.log1p(np.exp(-np.abs(f))) + np.maximum(f, 0)


def clipped_exp(f: Array) -> Array:
    return np.exp(np.minimum(f, _MAX_SINGLE_EXPONENT if np.result_type(f) == np.float32 else MAX_EXPONENT))


def clipped_log1p(x: Array) -> Array:
    return np.log1p(np.maximum(x, _MIN_LOG1P_ARGUMENT))


def xlogx(x: Array) -> Array:
    """Unlike `scipy.special.xlogy(x, x)`, this is finite where rounding makes x slightly negative."""
    return x * np.log(np.maximum(x, _MIN_LOG_ARGUMENT))


def compute_log_mean(total: ArrayLike, weight: ArrayLike) -> float:
    return float(np.log(max(float(divide_safely(total, weight)), _MIN_MEAN)))
