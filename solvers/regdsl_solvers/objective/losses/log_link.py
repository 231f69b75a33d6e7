"""The likelihoods with the mean exp(f) and a variance proportional to a power of the mean."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from regdsl_solvers.common.arrays import Array, Mask, dot
from regdsl_solvers.objective.losses.base import PREDICTION_ROUNDING, PSEUDOCOUNT, Loss
from regdsl_solvers.objective.losses.numerics import MAX_EXPONENT, clipped_exp, clipped_log1p, compute_log_mean, xlogx

if TYPE_CHECKING:
    import cvxpy as cp

# The absolute rounding error of a prediction under a log link.
_LOG_PREDICTION_ROUNDING = 30 * PREDICTION_ROUNDING
_MAX_NEWTON_STEPS = 50
# The error of the Tweedie conjugate is of the order of this to the fourth power.
_NEWTON_STEP_TOLERANCE = 1e-6


def fit_log_mean(y: Array, weights: Array, offset: Array, power: float) -> float:
    """Return the optimal constant prediction if the variance is proportional to the mean to the `power`."""
    max_offset = float(offset.max())
    exposures = np.exp(np.maximum(offset - max_offset, -MAX_EXPONENT))
    unit = float(y.max()) or 1.0
    total = weights @ (y / unit * exposures ** (1 - power))
    return compute_log_mean(total, weights @ exposures ** (2 - power)) + float(np.log(unit)) - max_offset


def _replace_zeros(y: Array) -> Array:
    """Return `y` with 1 in place of each 0, so that its logarithm is finite."""
    return np.where(y > 0, y, 1.0)


class LogLink(Loss):
    """A negative log-likelihood of y ≥ 0 with the mean exp(f)."""

    classifies = False
    smooth = True
    asymptotic = False
    has_target_units = False
    has_log_link = True

    @staticmethod
    def inverse_link(f: Array) -> Array:
        return np.exp(f)

    @staticmethod
    def find_invalid_targets(y: Array) -> Mask:
        return y < 0

    def find_asymptotic_targets(self, y: Array) -> Mask:
        return np.equal(y, 0)

    @classmethod
    def has_unbounded_intercept(cls, has_positive: Mask, has_below_one: Mask) -> Mask:
        return ~has_positive

    def fit_smoothed_constant(self, count: float, is_positive: bool) -> float:
        return float(np.log(PSEUDOCOUNT / max(count, 1)))

    def compute_rounding_loss(self, y: Array, weights: Array) -> float:
        curvatures = (y > 0) * self.second_derivative(y, np.log(_replace_zeros(y)))
        return dot(weights, curvatures) * _LOG_PREDICTION_ROUNDING**2


@dataclass(frozen=True)
class Poisson(LogLink):
    name = "poisson"
    target_requirement = "the poisson loss takes counts of at least 0, but y is negative"

    def value(self, y: Array, f: Array) -> Array:
        log_ratio = np.minimum(f, MAX_EXPONENT) - np.log(_replace_zeros(y))
        return np.asarray(np.where(y > 0, y * (np.expm1(log_ratio) - log_ratio), np.exp(log_ratio)))

    def saturated_value(self, y: Array) -> Array:
        return y - xlogx(y)

    def derivative(self, y: Array, f: Array) -> Array:
        return self.second_derivative(y, f) - y

    def second_derivative(self, y: Array, f: Array) -> Array:
        return clipped_exp(f)

    def derivative_range(self, y: Array) -> tuple[Array, float]:
        return -y, np.inf

    def conjugate(self, y: Array, slope: Array) -> Array:
        counts = _replace_zeros(y)
        # This equals xlogx(y + slope) − xlogx(y), without cancellation at small slopes.
        difference = (y + slope) * clipped_log1p(slope / counts) + slope * np.log(counts)
        return np.where(y > 0, difference, xlogx(slope)) - slope

    def fit_constant(self, y: Array, weights: Array, offset: Array) -> float:
        return fit_log_mean(y, weights, offset, power=1.0)

    def to_cvxpy(self, y: Array, f: cp.Expression, weights: Array, unit: float) -> cp.Expression:
        import cvxpy as cp

        # Shift f by log y, so that the exponential cones hold values near 1 for any size of the counts.
        counts = np.maximum(y, 1)
        log_ratio = f - np.log(counts)
        return (weights * counts) @ cp.exp(log_ratio) - (weights * y) @ log_ratio - weights @ (y * np.log(counts))


@dataclass(frozen=True)
class Gamma(LogLink):
    name = "gamma"
    target_requirement = "the gamma loss takes y above 0 ('loss tweedie' allows zeros), but y is 0 or negative"
    score_metric = "d2"
    # Where y is far below the mean, the second derivative is near 0 while the derivative is near 1.
    min_curvature_fraction = 0.2

    def _compute_log_ratio(self, y: Array, f: Array) -> Array:
        """Return log(y / mean)."""
        return np.minimum(np.log(_replace_zeros(y)) - f, MAX_EXPONENT)

    def value(self, y: Array, f: Array) -> Array:
        log_ratio = self._compute_log_ratio(y, f)
        return np.expm1(log_ratio) - log_ratio

    def saturated_value(self, y: Array) -> Array:
        return 1 + np.log(_replace_zeros(y))

    def derivative(self, y: Array, f: Array) -> Array:
        return -np.expm1(self._compute_log_ratio(y, f))

    def second_derivative(self, y: Array, f: Array) -> Array:
        return np.exp(self._compute_log_ratio(y, f))

    def derivative_range(self, y: Array) -> tuple[float, float]:
        return -np.inf, 1.0

    def conjugate(self, y: Array, slope: Array) -> Array:
        return slope * self.saturated_value(y) + (1 - slope) * clipped_log1p(-slope)

    def fit_constant(self, y: Array, weights: Array, offset: Array) -> float:
        return fit_log_mean(y, weights, offset, power=2.0)

    def to_cvxpy(self, y: Array, f: cp.Expression, weights: Array, unit: float) -> cp.Expression:
        import cvxpy as cp

        return weights @ (cp.exp(np.log(_replace_zeros(y)) - f) + f)

    @staticmethod
    def find_invalid_targets(y: Array) -> Mask:
        return y <= 0


@dataclass(frozen=True)
class Tweedie(LogLink):
    """The compound Poisson-gamma likelihood, for 1 < `power` < 2."""

    power: float

    name = "tweedie"
    target_requirement = "the tweedie loss takes y of at least 0, but y is negative"
    score_metric = "d2"

    def _combine_terms(self, y: Array, f: Array, rising_factor: float, falling_factor: float) -> Array:
        """Return rising_factor·mean^(2 − power) + falling_factor·y·mean^(1 − power). Most of `y` is usually 0."""
        result = clipped_exp((2 - self.power) * f)
        result *= rising_factor
        positive: tuple[Any, ...] = (..., *np.nonzero(y > 0))
        result[positive] += falling_factor * y[positive] * clipped_exp((1 - self.power) * f[positive])
        return result

    def value(self, y: Array, f: Array) -> Array:
        rising = 2 - self.power
        falling = self.power - 1
        values = clipped_exp(rising * f) / rising
        positive = np.nonzero(y > 0)
        log_y = np.log(y[positive])
        log_ratio = f[positive] - log_y
        excess = np.expm1(np.minimum(rising * log_ratio, MAX_EXPONENT)) / rising
        excess += np.expm1(np.minimum(-falling * log_ratio, MAX_EXPONENT)) / falling
        values[positive] = np.exp(rising * log_y) * excess
        return values

    def saturated_value(self, y: Array) -> Array:
        return np.asarray(y ** (2 - self.power) / ((self.power - 1) * (2 - self.power)))

    def derivative(self, y: Array, f: Array) -> Array:
        return self._combine_terms(y, f, 1, -1)

    def second_derivative(self, y: Array, f: Array) -> Array:
        return self._combine_terms(y, f, 2 - self.power, self.power - 1)

    def derivative_range(self, y: Array) -> tuple[Array, float]:
        return np.where(y > 0, -np.inf, 0.0), np.inf

    def conjugate(self, y: Array, slope: Array) -> Array:
        conjugates = (xlogx(slope) - slope) / (2 - self.power)
        positive = y > 0
        f = self._invert_derivative(y[positive], slope[positive])
        conjugates[positive] = slope[positive] * f - self.value(y[positive], f)
        return conjugates

    def _invert_derivative(self, y: Array, slope: Array) -> Array:
        """Return the f at which the derivative is `slope`, for y > 0.

        With r = ±(f − log y) of the sign of `slope`, the equation is a·r = log(t + exp((a − 1)·r)) for some 0 < a < 1
        and t ≥ 0. The difference of its sides is concave and increasing, so Newton's method from 0 is monotone.
        """
        rates = np.where(slope < 0, self.power - 1, 2 - self.power)
        levels = np.abs(slope) / y ** (2 - self.power)
        distance = np.zeros(len(y))
        for _ in range(_MAX_NEWTON_STEPS):
            decay = np.exp((rates - 1) * distance)
            step = (np.log(levels + decay) - rates * distance) / (rates + (1 - rates) * decay / (levels + decay))
            distance += step
            if np.abs(step).max(initial=0) < _NEWTON_STEP_TOLERANCE:
                break
        return np.asarray(np.log(y) + np.sign(slope) * distance)

    def fit_constant(self, y: Array, weights: Array, offset: Array) -> float:
        return fit_log_mean(y, weights, offset, self.power)

    def to_cvxpy(self, y: Array, f: cp.Expression, weights: Array, unit: float) -> cp.Expression:
        import cvxpy as cp

        # Shift f by the logarithm of the mean of y, so that the exponential cones hold values near 1 in any unit.
        mean = float(weights @ y) / (float(weights.sum()) or 1.0) or 1.0
        log_ratio = f - np.log(mean)
        rising = 2 - self.power
        falling = self.power - 1
        cost = weights / rising @ cp.exp(rising * log_ratio)
        if len(positive := np.flatnonzero(y > 0)):
            cost += (weights * y)[positive] / (mean * falling) @ cp.exp(-falling * log_ratio[positive])
        return mean**rising * cost
