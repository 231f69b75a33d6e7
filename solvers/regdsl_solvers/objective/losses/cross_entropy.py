"""The negative log-likelihoods of class labels."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from regdsl_solvers.common.arrays import Array, Mask
from regdsl_solvers.objective.losses.base import Cells, Expansion, Loss, WeightedLoss
from regdsl_solvers.objective.losses.hessian import LossHessian
from regdsl_solvers.objective.losses.numerics import clipped_log1p, compute_log_mean, sigmoid, softplus, xlogx

if TYPE_CHECKING:
    import cvxpy as cp

# The multinomial derivatives of a row must sum to 0 within this tolerance.
_SIMPLEX_TOLERANCE = 1e-12


class _WeightedCrossEntropy(WeightedLoss):
    def expand(self, f: Array) -> Expansion:
        """The parts share their exponentials, which are most of their cost."""
        from regdsl_solvers.kernels.cross_entropy import expand_logistic, expand_multinomial

        expansion = Expansion(self, f)
        if self.loss.couples_outputs:
            class_count = self.loss.class_count
            expansion.value, expansion.slopes, diagonal, coupling = expand_multinomial(
                self.y, self.weights, f, class_count
            )
            expansion.hessian = LossHessian(diagonal, coupling.reshape(class_count, -1))
        else:
            expansion.value, expansion.slopes, diagonal = expand_logistic(self.y, self.weights, f)
            expansion.hessian = LossHessian(diagonal)
        return expansion


class CrossEntropy(Loss):
    """The negative log-likelihood of class labels."""

    classifies = True
    smooth = True
    asymptotic = True
    has_target_units = False
    target_requirement = "y must be finite"
    has_probabilities = True

    def bind(self, cells: Cells) -> WeightedLoss:
        return _WeightedCrossEntropy(self, cells)

    def saturated_value(self, y: Array) -> float:
        return 0.0

    def derivative_range(self, y: Array) -> tuple[Array, Array]:
        return -(1 + y) / 2, (1 - y) / 2

    @staticmethod
    def find_invalid_targets(y: Array) -> Mask:
        return np.isinf(y)


@dataclass(frozen=True)
class Logistic(CrossEntropy):
    name = "logistic"
    # At large negative margins the second derivative is near 0 while |derivative| is near 1.
    min_curvature_fraction = 0.2

    def value(self, y: Array, f: Array) -> Array:
        return softplus(-y * f)

    def derivative(self, y: Array, f: Array) -> Array:
        return -y * sigmoid(-y * f)

    def second_derivative(self, y: Array, f: Array) -> Array:
        odds = np.exp(-np.abs(f))
        return np.asarray(odds / (1 + odds) ** 2)

    def conjugate(self, y: Array, slope: Array) -> Array:
        probability = -y * slope  # of the wrong class
        return xlogx(probability) + (1 - probability) * clipped_log1p(-probability)

    def fit_constant(self, y: Array, weights: Array, offset: Array) -> float:
        total = weights.sum()
        log_odds = compute_log_mean(weights @ (y > 0), total) - compute_log_mean(weights @ (y < 0), total)
        return float(log_odds - weights @ offset / total)

    def to_cvxpy(self, y: Array, f: cp.Expression, weights: Array, unit: float) -> cp.Expression:
        import cvxpy as cp

        return weights @ cp.logistic(-cp.multiply(y, f))

    @staticmethod
    def inverse_link(f: Array) -> Array:
        return sigmoid(f)

    @classmethod
    def has_unbounded_intercept(cls, has_positive: Mask, has_below_one: Mask) -> Mask:
        return ~(has_positive & has_below_one)

    @classmethod
    def compute_probabilities(cls, margins: Array) -> Array:
        return sigmoid(margins)


@dataclass(frozen=True)
class Multinomial(CrossEntropy):
    """Softmax cross-entropy. y and f are flat, class after class, and y is +1 at each row's own class."""

    classes: int

    name = "multinomial"
    couples_outputs = True

    @property
    def class_count(self) -> int:
        return self.classes

    def _shift_scores(self, f: Array) -> Array:
        """Return `f` in the shape (classes, rows), with each row's maximum at 0."""
        scores = f.reshape(self.classes, -1)
        return np.asarray(scores - scores.max(axis=0))

    def compute_coupling(self, f: Array) -> Array:
        probabilities = np.exp(self._shift_scores(f))
        probabilities /= probabilities.sum(axis=0)
        return np.asarray(probabilities)

    def value(self, y: Array, f: Array) -> Array:
        scores = self._shift_scores(f)
        return np.where(y > 0, np.ravel(np.log(np.exp(scores).sum(axis=0)) - scores), 0.0)

    def derivative(self, y: Array, f: Array) -> Array:
        return self.second_derivative(y, f) - (y > 0)

    def second_derivative(self, y: Array, f: Array) -> Array:
        return self.compute_coupling(f).ravel()

    def conjugate(self, y: Array, slope: Array) -> Array:
        max_row_sum = np.abs(slope.reshape(self.classes, -1).sum(axis=0)).max(initial=0)
        return xlogx(slope + (y > 0)) + (0.0 if max_row_sum < _SIMPLEX_TOLERANCE else np.inf)

    def fit_constant(self, y: Array, weights: Array, offset: Array) -> float:
        return compute_log_mean(weights @ (y > 0), weights.sum()) - float(weights @ offset / weights.sum())

    def to_cvxpy(self, y: Array, f: cp.Expression, weights: Array, unit: float) -> cp.Expression:
        import cvxpy as cp

        scores = cp.reshape(f, (self.classes, len(y) // self.classes), order="C")
        return weights[: scores.shape[1]] @ cp.log_sum_exp(scores, axis=0) - (weights * (y > 0)) @ f

    @staticmethod
    def inverse_link(f: Array) -> Array:
        """The softmax of `f`, of shape (rows, classes)."""
        odds = Multinomial.compute_probabilities(f)
        return np.asarray(odds / odds.sum(axis=1, keepdims=True))

    @classmethod
    def has_unbounded_intercept(cls, has_positive: Mask, has_below_one: Mask) -> Mask:
        """No output can be replaced by a constant on its own, since the outputs are coupled."""
        return np.zeros_like(has_positive)

    @classmethod
    def compute_probabilities(cls, margins: Array) -> Array:
        return np.asarray(np.exp(margins - margins.max(axis=1, keepdims=True)))
