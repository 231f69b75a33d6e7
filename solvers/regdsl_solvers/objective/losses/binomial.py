"""The likelihoods of successes and failures in Bernoulli trials."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from regdsl_solvers.common.arrays import Array, Mask, divide_safely, dot
from regdsl_solvers.objective.losses.base import PSEUDOCOUNT, Loss
from regdsl_solvers.objective.losses.log_link import LogLink, fit_log_mean
from regdsl_solvers.objective.losses.numerics import compute_log_mean, sigmoid, softplus

if TYPE_CHECKING:
    import cvxpy as cp

# The rounding error of `value`, relative to the entropy that it subtracts.
_ENTROPY_ROUNDING = 1e-15
# A smaller count adds nothing to an entropy, and a division by it could overflow.
_MIN_COUNT = 1e-150


def _compute_entropy(successes: Array, failures: Array | float) -> Array:
    """Return the number of trials times the entropy of the proportion of successes."""
    successes = np.maximum(successes, _MIN_COUNT)
    failures = np.maximum(failures, _MIN_COUNT)
    return np.asarray(successes * np.log1p(failures / successes) + failures * np.log1p(successes / failures))


class BernoulliTrials(Loss):
    """y successes and `get_failures(y)` failures, with the log-odds f − `shift`."""

    score_metric = "d2"
    min_curvature_fraction = 0.2

    @property
    def shift(self) -> float:
        return 0.0

    @abstractmethod
    def get_failures(self, y: Array) -> Array | float: ...

    def value(self, y: Array, f: Array) -> Array:
        failures = self.get_failures(y)
        return y * softplus(self.shift - f) + failures * softplus(f - self.shift) - _compute_entropy(y, failures)

    def saturated_value(self, y: Array) -> Array:
        failures = self.get_failures(y)
        return _compute_entropy(y, failures) + failures * self.shift

    def derivative(self, y: Array, f: Array) -> Array:
        return self.get_failures(y) * sigmoid(f - self.shift) - y * sigmoid(self.shift - f)

    def second_derivative(self, y: Array, f: Array) -> Array:
        odds = np.exp(-np.abs(f - self.shift))
        return np.asarray((y + self.get_failures(y)) * odds / (1 + odds) ** 2)

    def derivative_range(self, y: Array) -> tuple[Array, Array | float]:
        return -y, self.get_failures(y)

    def conjugate(self, y: Array, slope: Array) -> Array:
        failures = self.get_failures(y)
        return slope * self.shift + _compute_entropy(y, failures) - _compute_entropy(y + slope, failures - slope)

    def to_cvxpy(self, y: Array, f: cp.Expression, weights: Array, unit: float) -> cp.Expression:
        import cvxpy as cp

        failures = self.get_failures(y)
        # log(1 + exp(x)) = x + log(1 + exp(−x)). Take the form whose linear part is smaller, to limit cancellation.
        signs = np.where(y > failures, -1.0, 1.0)
        signed_log_odds = cp.multiply(signs, f - self.shift)
        cost = (weights * (y + failures)) @ cp.logistic(signed_log_odds)
        return cost - (weights * np.minimum(y, failures)) @ signed_log_odds + np.sum(weights * failures) * self.shift

    def compute_rounding_loss(self, y: Array, weights: Array) -> float:
        return _ENTROPY_ROUNDING * dot(weights, _compute_entropy(y, self.get_failures(y)))


@dataclass(frozen=True)
class Binomial(BernoulliTrials):
    """y is a proportion, and the weight is the number of trials."""

    name = "binomial"
    classifies = False
    smooth = True
    asymptotic = False
    has_target_units = False
    target_requirement = (
        "the binomial loss takes proportions, with the numbers of trials as sample weights, but y is outside [0, 1]"
    )
    separated_rows = "rows whose proportions are all 0 or all 1"

    def get_failures(self, y: Array) -> Array:
        return 1 - y

    def fit_constant(self, y: Array, weights: Array, offset: Array) -> float:
        total = weights.sum()
        log_odds = compute_log_mean(weights @ y, total) - compute_log_mean(weights @ (1 - y), total)
        return log_odds - float(divide_safely(weights @ offset, total))

    @staticmethod
    def inverse_link(f: Array) -> Array:
        return sigmoid(f)

    @staticmethod
    def find_invalid_targets(y: Array) -> Mask:
        return (y < 0) | (y > 1)

    def find_asymptotic_targets(self, y: Array) -> Mask:
        return np.asarray((y == 0) | (y == 1))

    @classmethod
    def has_unbounded_intercept(cls, has_positive: Mask, has_below_one: Mask) -> Mask:
        return ~(has_positive & has_below_one)

    def fit_smoothed_constant(self, count: float, is_positive: bool) -> float:
        log_odds = float(np.log1p(count / PSEUDOCOUNT))
        return log_odds if is_positive else -log_odds


@dataclass(frozen=True)
class NegativeBinomial(BernoulliTrials, LogLink):
    """Counts with the variance mean + mean²/theta."""

    theta: float

    name = "negative_binomial"
    target_requirement = "the negative_binomial loss takes counts of at least 0, but y is negative"

    @property
    def shift(self) -> float:
        return float(np.log(self.theta))

    def get_failures(self, y: Array) -> float:
        return self.theta

    def fit_constant(self, y: Array, weights: Array, offset: Array) -> float:
        return fit_log_mean(y, weights, offset, power=1.0)
