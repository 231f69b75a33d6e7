"""The losses that consist of quadratic and linear pieces."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from regdsl_solvers.common.arrays import Array, Mask
from regdsl_solvers.objective.losses.base import Loss
from regdsl_solvers.objective.losses.numerics import sigmoid

if TYPE_CHECKING:
    import cvxpy as cp

# The weight of a sigmoid in a clipped probability, which keeps it strictly increasing in the margin.
_TIE_BREAK_WEIGHT = 1e-9


def _compute_weighted_quantile(values: Array, weights: Array, probability: float) -> float:
    return float(np.quantile(values, probability, weights=weights, method="inverted_cdf"))


class Piecewise(Loss):
    """The maximum of s·(f − y) − smoothing·s²/2 over s in `derivative_range`: quadratic between two linear pieces."""

    smoothing: ClassVar[float]

    asymptotic = False
    target_requirement = "y must be finite"
    is_piecewise_quadratic = True
    has_probabilities = True

    def value(self, y: Array, f: Array) -> Array:
        slope = self.derivative(y, f)
        return slope * (f - y - self.smoothing / 2 * slope)

    def saturated_value(self, y: Array) -> float:
        return 0.0

    def derivative(self, y: Array, f: Array) -> Array:
        lower, upper = self.derivative_range(y)
        if self.smoothing == 0:
            return np.where(f > y, upper, np.where(f < y, lower, 0.0))
        return np.minimum(np.maximum((f - y) / self.smoothing, lower), upper)

    def second_derivative(self, y: Array, f: Array) -> Array:
        lower, upper = self.derivative_range(y)
        unclipped = (f - y) / self.smoothing
        return ((lower < unclipped) & (unclipped < upper)) / self.smoothing

    def conjugate(self, y: Array, slope: Array) -> Array:
        return slope * (y + self.smoothing / 2 * slope)

    @staticmethod
    def inverse_link(f: Array) -> Array:
        return f

    @staticmethod
    def find_invalid_targets(y: Array) -> Mask:
        return np.isinf(y)

    @classmethod
    def has_unbounded_intercept(cls, has_positive: Mask, has_below_one: Mask) -> Mask:
        return ~(has_positive & has_below_one) & cls.classifies

    @classmethod
    def compute_probabilities(cls, margins: Array) -> Array:
        """For labels ±1, the expected squared loss is minimal at the margin 2p − 1."""
        clipped = (np.clip(margins, -1, 1) + 1) / 2
        return np.asarray((1 - _TIE_BREAK_WEIGHT) * clipped + _TIE_BREAK_WEIGHT * sigmoid(margins))


@dataclass(frozen=True)
class Squared(Piecewise):
    name = "squared"
    classifies = False
    smooth = True
    has_target_units = True
    is_quadratic = True
    smoothing = 1.0

    def derivative_range(self, y: Array) -> tuple[float, float]:
        return -np.inf, np.inf

    def derivative(self, y: Array, f: Array) -> Array:
        return f - y

    def fit_constant(self, y: Array, weights: Array, offset: Array) -> float:
        return float(weights @ (y - offset) / weights.sum())

    def to_cvxpy(self, y: Array, f: cp.Expression, weights: Array, unit: float) -> cp.Expression:
        import cvxpy as cp

        return unit**2 / 2 * weights @ cp.square(f - y / unit)


@dataclass(frozen=True)
class Huber(Piecewise):
    delta: float

    name = "huber"
    classifies = False
    smooth = True
    has_target_units = True
    smoothing = 1.0

    def derivative_range(self, y: Array) -> tuple[float, float]:
        return -self.delta, self.delta

    def fit_constant(self, y: Array, weights: Array, offset: Array) -> float:
        return _compute_weighted_quantile(y - offset, weights, 0.5)

    def to_cvxpy(self, y: Array, f: cp.Expression, weights: Array, unit: float) -> cp.Expression:
        import cvxpy as cp

        return unit**2 / 2 * weights @ cp.huber(f - y / unit, self.delta / unit)


@dataclass(frozen=True)
class Quantile(Piecewise):
    tau: float

    name = "quantile"
    classifies = False
    smooth = False
    has_target_units = True
    smooth_alternative = "huber"
    smoothing = 0.0

    def derivative_range(self, y: Array) -> tuple[float, float]:
        return -self.tau, 1 - self.tau

    def fit_constant(self, y: Array, weights: Array, offset: Array) -> float:
        return _compute_weighted_quantile(y - offset, weights, self.tau)

    def to_cvxpy(self, y: Array, f: cp.Expression, weights: Array, unit: float) -> cp.Expression:
        import cvxpy as cp

        return unit * weights @ cp.maximum(self.tau * (y / unit - f), (self.tau - 1) * (y / unit - f))


class Margin(Piecewise):
    """A loss of the margin y·f that is 0 from a margin of 1, with |derivative| at most `max_slope`."""

    max_slope: ClassVar[float]

    classifies = True
    has_target_units = False

    def derivative_range(self, y: Array) -> tuple[Array, Array]:
        steepest = np.copysign(self.max_slope, -y)
        return np.minimum(steepest, 0.0), np.maximum(steepest, 0.0)

    def fit_constant(self, y: Array, weights: Array, offset: Array) -> float:
        mean_label = float(weights @ y / weights.sum())
        return mean_label if self.smooth else float(np.sign(mean_label))

    def to_cvxpy(self, y: Array, f: cp.Expression, weights: Array, unit: float) -> cp.Expression:
        import cvxpy as cp

        slack = cp.pos(1 - cp.multiply(y, f))
        if not self.smooth:
            return weights @ slack
        return weights @ (cp.huber(slack, self.max_slope / 2) if self.max_slope < np.inf else cp.square(slack))


@dataclass(frozen=True)
class Hinge(Margin):
    name = "hinge"
    smooth = False
    has_probabilities = False
    smooth_alternative = "squared_hinge"
    smoothing = 0.0
    max_slope = 1.0


@dataclass(frozen=True)
class SquaredHinge(Margin):
    name = "squared_hinge"
    smooth = True
    smoothing = 0.5
    max_slope = np.inf


@dataclass(frozen=True)
class ModifiedHuber(Margin):
    name = "modified_huber"
    smooth = True
    smoothing = 0.5
    max_slope = 4.0
