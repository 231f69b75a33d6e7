"""The interface of a loss of a target y and a prediction f. Two-class labels are ±1.

`value` and `conjugate` refer to the loss minus its infimum, `saturated_value`, so that a small error is not lost to
rounding beside a large constant. Other modules read a loss's attributes and never test its class or name.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from regdsl_solvers.common.arrays import Array, Mask, dot
from regdsl_solvers.common.errors import Error
from regdsl_solvers.objective.losses.hessian import LossHessian

if TYPE_CHECKING:
    import cvxpy as cp

# The relative rounding error of a prediction.
PREDICTION_ROUNDING = 1e-14
# The Jeffreys prior: half an observation of each class, or half a count.
PSEUDOCOUNT = 0.5

_LOSS_TYPES: dict[str, type[Loss]] = {}


class Loss(ABC):
    """A convex loss. A subclass sets every attribute that has no default; the defaults claim no special structure."""

    # The loss's name in the spec language and in model files.
    name: ClassVar[str]
    # Whether y must be class labels.
    classifies: ClassVar[bool]
    smooth: ClassVar[bool]
    # Whether the loss approaches its infimum as a classification margin grows, without attaining it.
    asymptotic: ClassVar[bool]
    # Whether predictions are in the units of y.
    has_target_units: ClassVar[bool]
    # The error message for a target that `find_invalid_targets` rejects.
    target_requirement: ClassVar[str]

    # Whether the loss is (f − y)²/2.
    is_quadratic: ClassVar[bool] = False
    # Whether the loss consists of quadratic and linear pieces. True for the squared loss too.
    is_piecewise_quadratic: ClassVar[bool] = False
    # Whether the loss of a row depends on all its outputs jointly. See `class_count` and `compute_coupling`.
    couples_outputs: ClassVar[bool] = False
    # Whether the loss is not a sum over rows. Only the result of `bind` can then evaluate it.
    couples_rows: ClassVar[bool] = False
    # Whether y is (time, event). Such a loss ignores a constant added to all predictions, so it has no intercept.
    is_survival: ClassVar[bool] = False
    # Whether `conjugate` is known. Otherwise a dual point must be the gradient at known predictions.
    has_conjugate: ClassVar[bool] = True
    has_cvxpy_form: ClassVar[bool] = True
    # Whether `inverse_link` is exp, so that exp(coefficient) is a ratio of predictions.
    has_log_link: ClassVar[bool] = False
    # The name of the metric that scores a fit to numbers.
    score_metric: ClassVar[str] = "r2"
    # Whether `compute_probabilities` is defined for a fit to class labels.
    has_probabilities: ClassVar[bool] = False
    # In an error message, the rows of `find_asymptotic_targets` that a free direction separates from the others.
    separated_rows: ClassVar[str] = "rows whose counts are all 0"
    # The name of a smooth loss to suggest in place of a nonsmooth one.
    smooth_alternative: ClassVar[str | None] = None
    # Far from the optimum, a Newton model bounds the second derivative below by this fraction of |derivative|.
    min_curvature_fraction: ClassVar[float] = 0.0

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            _LOSS_TYPES[cls.name] = cls

    @property
    def class_count(self) -> int:
        """The number of outputs that share one loss term: 1 unless `couples_outputs`."""
        return 1

    @property
    def parameters(self) -> dict[str, Any]:
        """The arguments from which `get_loss_type(name)` recreates the loss."""
        return dict(vars(self))

    def bind(self, cells: Cells) -> WeightedLoss:
        """Return the loss of `cells` as a function of their predictions."""
        return WeightedLoss(self, cells)

    @abstractmethod
    def value(self, y: Array, f: Array) -> Array: ...

    @abstractmethod
    def saturated_value(self, y: Array) -> Array | float:
        """The infimum of the loss over f, which `value` omits."""

    @abstractmethod
    def derivative(self, y: Array, f: Array) -> Array: ...

    @abstractmethod
    def second_derivative(self, y: Array, f: Array) -> Array: ...

    @abstractmethod
    def derivative_range(self, y: Array) -> tuple[Array | float, Array | float]:
        """The lower and upper bounds of the conjugate's domain."""

    @abstractmethod
    def conjugate(self, y: Array, slope: Array) -> Array:
        """The convex conjugate of `value`, for `slope` within `derivative_range`."""

    @abstractmethod
    def fit_constant(self, y: Array, weights: Array, offset: Array) -> float:
        """Return the optimal constant prediction, or an approximation. `weights` must have a positive sum."""

    @abstractmethod
    def to_cvxpy(self, y: Array, f: cp.Expression, weights: Array, unit: float) -> cp.Expression:
        """Return Σ weights·(value + saturated_value) at the predictions unit·f.

        `unit` is 1 unless `has_target_units`.
        """

    @staticmethod
    @abstractmethod
    def inverse_link(f: Array) -> Array:
        """The prediction on the scale of the response: for a likelihood, its mean."""

    @staticmethod
    @abstractmethod
    def find_invalid_targets(y: Array) -> Mask:
        """Return which entries of `y` violate `target_requirement`. NaN means unknown, and is valid."""

    @classmethod
    @abstractmethod
    def has_unbounded_intercept(cls, has_positive: Mask, has_below_one: Mask) -> Mask:
        """Return which outputs have no unique finite intercept, given whether each has any y > 0 and any y < 1."""

    def find_asymptotic_targets(self, y: Array) -> Mask:
        """Return the numeric targets at which the loss approaches its infimum without attaining it."""
        return np.zeros(y.shape, dtype=bool)

    def fit_smoothed_constant(self, count: float, is_positive: bool) -> float:
        """Return a finite prediction for an output of `count` rows for which `has_unbounded_intercept` holds.

        This implementation adds a pseudocount to each class; a loss that does not classify must override it.
        """
        if not self.classifies:
            raise NotImplementedError(f"{type(self).__name__} does not implement fit_smoothed_constant")
        labels = np.array([1.0, -1.0] if is_positive else [-1.0, 1.0])
        return self.fit_constant(labels, np.array([count + PSEUDOCOUNT, PSEUDOCOUNT]), np.zeros(2))

    @classmethod
    def compute_probabilities(cls, margins: Array) -> Array:
        """Return P(y = +1) for `margins` of shape (rows, columns), up to a factor per row if there are many classes."""
        raise NotImplementedError(f"{cls.__name__} does not implement compute_probabilities")

    def compute_coupling(self, f: Array) -> Array | None:
        """If `couples_outputs`, return c of shape (classes, rows) in the Hessian diag(second_derivative) − c·cᵀ."""
        return None

    def compute_rounding_loss(self, y: Array, weights: Array) -> float:
        """Return the weighted loss that rounding leaves in a perfect fit. An underestimate only tightens the gap."""
        if not self.has_target_units:
            return 0.0
        zeros = np.zeros(len(y))
        error = np.full(len(y), PREDICTION_ROUNDING * np.abs(y).max(initial=0))
        return dot(weights, self.value(zeros, error) + self.value(error, zeros))


@dataclass(frozen=True, eq=False)
class Cells:
    """The targets and weights of a risk, output after output."""

    y: Array
    weights: Array
    output_slices: Sequence[slice]
    # For each output, the sample weight that `weights` were divided by, or None for 1.
    weight_totals: Array | None = None


class WeightedLoss:
    """Σ weights·loss(y, f) as a function of f. A loss that is not such a sum, or that caches work, binds a subclass."""

    def __init__(self, loss: Loss, cells: Cells) -> None:
        self.loss = loss
        self.y = cells.y
        self.weights = cells.weights

    @property
    def is_informative(self) -> bool:
        """Whether `value` depends on f, given that some weight is positive."""
        return True

    @cached_property
    def saturated_value(self) -> float:
        """The infimum over f, which `value` omits."""
        return float(np.sum(self.weights * self.loss.saturated_value(self.y)))

    def value(self, f: Array) -> float:
        return dot(self.weights, self.loss.value(self.y, f))

    def gradient(self, f: Array) -> Array:
        """Leading axes of `f` are a batch."""
        return self.weights * self.loss.derivative(self.y, f)

    def compute_hessian(self, f: Array) -> LossHessian:
        if (coupling := self.loss.compute_coupling(f)) is None:
            return LossHessian(self.weights * self.loss.second_derivative(self.y, f))
        return LossHessian(self.weights * coupling.ravel(), coupling * np.sqrt(self.weights).reshape(coupling.shape))

    def expand(self, f: Array) -> Expansion:
        return Expansion(self, f)

    def to_cvxpy(self, f: cp.Expression, unit: float, constraints: list[cp.Constraint]) -> cp.Expression:
        """Return value + saturated_value at unit·f. Append the constraints on auxiliary variables to `constraints`."""
        return self.loss.to_cvxpy(self.y, f, self.weights, unit)


class Expansion:
    """A weighted loss to second order at f. Each part is computed when it is first read, unless it has been set."""

    def __init__(self, weighted_loss: WeightedLoss, f: Array) -> None:
        self._weighted_loss = weighted_loss
        self._f = f

    @cached_property
    def value(self) -> float:
        return self._weighted_loss.value(self._f)

    @cached_property
    def slopes(self) -> Array:
        return self._weighted_loss.gradient(self._f)

    @cached_property
    def hessian(self) -> LossHessian:
        return self._weighted_loss.compute_hessian(self._f)


def add_loss_alias(name: str, loss_type: type[Loss]) -> None:
    """Make `get_loss_type(name)` return `loss_type`."""
    _LOSS_TYPES[name] = loss_type


def get_loss_type(name: str) -> type[Loss]:
    """Return the loss class whose `name` attribute is `name`."""
    if name not in _LOSS_TYPES:
        raise Error(f"unknown loss {name!r}; expected one of {', '.join(sorted(_LOSS_TYPES))}")
    return _LOSS_TYPES[name]
