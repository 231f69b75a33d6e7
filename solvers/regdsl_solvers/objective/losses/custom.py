"""A user's own smooth loss, which is known only by its value and derivative."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import numpy as np

from regdsl_solvers.common.arrays import Array, Mask, dot
from regdsl_solvers.common.errors import Error
from regdsl_solvers.objective.losses.base import Cells, Loss, WeightedLoss
from regdsl_solvers.objective.losses.numerics import sigmoid

if TYPE_CHECKING:
    from collections.abc import Callable

    import cvxpy as cp

# The step of a central difference, relative to 1 + |f|.
_DIFFERENCE_STEP = 1e-6
# A bracket grows from [−1, 1] by this factor a step, up to about 1e38.
_BRACKET_GROWTH = 2.0
_MAX_EXPANSIONS = 127
_BISECTION_COUNT = 64
# The loss counts as unbounded below if |derivative·f| exceeds this at the end of the last bracket.
_MAX_ASYMPTOTIC_DECREASE = 1e-9
# The rounding error of a value, relative to the infimum that is subtracted from it.
_VALUE_ROUNDING = 1e-15
# The sample on which `check_derivatives` tests a loss.
_TEST_POINT_COUNT = 64
_TEST_EXPANSIONS = 30
_TEST_STEP = 1e-3
_TEST_TOLERANCE = 1e-4
_TEST_FLOOR = 1e-12
_TEST_DISTANCES = (0.01, 0.3, 3.0)


class UserLoss(Protocol):
    """An elementwise loss that is convex and differentiable in f. It may also have `second_derivative(y, f)`."""

    def value(self, y: Any, f: Any, /) -> Any: ...
    def derivative(self, y: Any, f: Any, /) -> Any: ...


def _find_roots(function: Callable[[Array], Array], size: int, max_expansions: int = _MAX_EXPANSIONS) -> Array:
    """Return a root of each entry of an elementwise nondecreasing function, or a far point toward its limit of 0."""
    lower = np.full(size, -1.0)
    upper = np.full(size, 1.0)
    for _ in range(max_expansions):
        is_below = function(lower) > 0
        is_above = function(upper) < 0
        if not (is_below | is_above).any():
            break
        next_lower = np.select([is_below, is_above], [_BRACKET_GROWTH * lower, upper], lower)
        upper = np.select([is_below, is_above], [lower, _BRACKET_GROWTH * upper], upper)
        lower = next_lower
    for _ in range(_BISECTION_COUNT):
        middle = (lower + upper) / 2
        values = function(middle)
        # A NaN comes from overflow, so the root is nearer to 0.
        is_above = np.where(np.isnan(values), middle < 0, values < 0)
        lower = np.where(is_above, middle, lower)
        upper = np.where(is_above, upper, middle)
    return np.asarray((lower + upper) / 2)


@dataclass(frozen=True, eq=False)
class CustomLoss(Loss):
    """Adapts a `UserLoss` whose predictions are f. A model file stores only the `name` of this class or a subclass."""

    function: UserLoss

    name = "user-defined"
    classifies = False
    smooth = True
    asymptotic = False
    has_target_units = False
    target_requirement = "y must be finite"
    has_conjugate = False
    has_cvxpy_form = False
    # The second derivative may vanish where the derivative does not.
    min_curvature_fraction = 0.2

    @property
    def parameters(self) -> dict[str, Any]:
        """None are stored, so that a model predicts without the user's class."""
        return {}

    def bind(self, cells: Cells) -> WeightedLoss:
        return _WeightedCustomLoss(self, cells)

    def evaluate(self, method: str, y: Array, f: Array) -> Array:
        """Call a method of the user's loss on copies, and check the form of its result."""
        y, f = (np.array(values) for values in np.broadcast_arrays(y, f))
        with np.errstate(all="ignore"):
            result = np.asarray(getattr(self.function, method)(y.ravel(), f.ravel()))
        if result.shape != (f.size,) or result.dtype.kind not in "biuf":
            raise Error(
                f"{type(self.function).__name__}.{method} must return one number for each entry of f, in the shape "
                f"{(f.size,)}; got the shape {result.shape}"
            )
        return result.astype(float, copy=False).reshape(f.shape)

    def check_derivatives(self, y: Array) -> None:
        """Raise an `Error` unless the loss is convex with these derivatives, at test points for some of `y`."""
        name = type(self.function).__name__
        if not (is_finite := np.isfinite(self.evaluate("value", y, np.zeros(len(y))))).all():
            raise Error(f"{name}.value is not finite at y={y[~is_finite][0]:g}, f=0")
        y = np.resize(y[:: len(y) // _TEST_POINT_COUNT + 1], _TEST_POINT_COUNT)
        f = _find_roots(lambda f: self.derivative(y, f), len(y), max_expansions=_TEST_EXPANSIONS)
        f[::2] = 0  # a minimizer may lie at infinity
        f += np.random.default_rng(0).standard_normal(len(y))
        for method, derivative in ("value", "derivative"), ("derivative", "second_derivative"):
            if not hasattr(self.function, derivative):
                continue
            ends = f - _TEST_STEP, f + _TEST_STEP
            left, right = (self.evaluate(method, y, end) for end in ends)
            slopes = np.array([self.evaluate(derivative, y, point) for point in (ends[0], f, ends[1])])
            margin = (
                _TEST_TOLERANCE * np.abs(slopes).max(axis=0)
                + _TEST_FLOOR
                + _VALUE_ROUNDING * np.abs(left) / _TEST_STEP**2
            )
            difference = (right - left) / (2 * _TEST_STEP)
            if (
                is_wrong := (difference < slopes.min(axis=0) - margin) | (difference > slopes.max(axis=0) + margin)
            ).any():
                index = np.argmax(is_wrong)
                raise Error(
                    f"{name}.{derivative} is not the derivative of {method}: at y={y[index]:g}, f={f[index]:g} it is "
                    f"{slopes[1, index]:.6g}, but a finite difference gives {difference[index]:.6g}"
                )
        for distance in _TEST_DISTANCES:
            left, right = self.derivative(y, f - distance), self.derivative(y, f + distance)
            if (is_wrong := right < left - _TEST_TOLERANCE * np.abs(left) - _TEST_FLOOR).any():
                index = np.argmax(is_wrong)
                raise Error(f"{name} is not convex: at y={y[index]:g} its derivative decreases around f={f[index]:g}")

    def value(self, y: Array, f: Array) -> Array:
        return self.evaluate("value", y, f) - self.saturated_value(y)

    def saturated_value(self, y: Array) -> Array:
        """Minimize numerically, and raise an `Error` that names a target without a finite infimum."""
        targets, inverse = np.unique(y, return_inverse=True)
        minimizers = _find_roots(lambda f: self.derivative(targets, f), len(targets))
        values = self.evaluate("value", targets, minimizers)
        is_distant = np.abs(minimizers) >= _BRACKET_GROWTH ** (_MAX_EXPANSIONS - 1)
        is_falling = np.abs(self.derivative(targets, minimizers) * minimizers) > _MAX_ASYMPTOTIC_DECREASE
        if (is_invalid := ~np.isfinite(values) | (is_distant & is_falling)).any():
            name = type(self.function).__name__
            raise Error(f"{name}.value has no finite lowest value over f at y={targets[is_invalid][0]:g}")
        return np.asarray(values[inverse])

    def derivative(self, y: Array, f: Array) -> Array:
        return self.evaluate("derivative", y, f)

    def second_derivative(self, y: Array, f: Array) -> Array:
        if hasattr(self.function, "second_derivative"):
            return self.evaluate("second_derivative", y, f)
        step = _DIFFERENCE_STEP * (1 + np.abs(f))
        difference = self.derivative(y, f + step) - self.derivative(y, f - step)
        return np.asarray(np.maximum(difference, 0) / (2 * step))

    def derivative_range(self, y: Array) -> tuple[float, float]:
        return -np.inf, np.inf

    def conjugate(self, y: Array, slope: Array) -> Array:
        """The conjugate is unknown, and infinity is the only upper bound."""
        return np.full(y.shape, np.inf)

    def fit_constant(self, y: Array, weights: Array, offset: Array) -> float:
        known = weights > 0

        def compute_slope(constant: Array) -> Array:
            return np.array([weights[known] @ self.derivative(y[known], offset[known] + constant)])

        return float(_find_roots(compute_slope, 1)[0])

    def to_cvxpy(self, y: Array, f: cp.Expression, weights: Array, unit: float) -> NoReturn:
        raise Error("a loss of your own has no CVXPY form")

    @staticmethod
    def inverse_link(f: Array) -> Array:
        return f

    @staticmethod
    def find_invalid_targets(y: Array) -> Mask:
        return np.isinf(y)

    @classmethod
    def has_unbounded_intercept(cls, has_positive: Mask, has_below_one: Mask) -> Mask:
        return ~(has_positive & has_below_one) & cls.classifies

    def compute_rounding_loss(self, y: Array, weights: Array) -> float:
        known = weights > 0
        return _VALUE_ROUNDING * dot(weights[known], np.abs(self.saturated_value(y[known])))


class CustomLogLoss(CustomLoss):
    name = "user-defined log-link"
    has_log_link = True

    @staticmethod
    def inverse_link(f: Array) -> Array:
        return np.exp(f)


class CustomLogitLoss(CustomLoss):
    name = "user-defined logit-link"

    @staticmethod
    def inverse_link(f: Array) -> Array:
        return sigmoid(f)


class CustomMarginLoss(CustomLoss):
    name = "user-defined margin"
    classifies = True


def get_custom_loss_type(function: object) -> type[CustomLoss]:
    """Return the adapter for the attributes `classifies` and `link` of a user's loss or its class."""
    if getattr(function, "classifies", False):
        return CustomMarginLoss
    types = {"identity": CustomLoss, "log": CustomLogLoss, "logit": CustomLogitLoss}
    if (link := getattr(function, "link", "identity")) not in tuple(types):
        raise Error(f"the link of a loss must be one of {', '.join(map(repr, types))}, got {link!r}")
    return types[link]


class _WeightedCustomLoss(WeightedLoss):
    """Computes the infima once. A cell of weight 0 gets a known target, since its own may be outside the domain."""

    loss: CustomLoss

    def __init__(self, loss: CustomLoss, cells: Cells) -> None:
        super().__init__(loss, cells)
        self.y = np.where(cells.weights > 0, cells.y, cells.y[np.argmax(cells.weights)])

    @cached_property
    def _infima(self) -> Array:
        return self.loss.saturated_value(self.y) if self.weights.any() else np.zeros(len(self.y))

    @cached_property
    def saturated_value(self) -> float:
        return dot(self.weights, self._infima)

    def value(self, f: Array) -> float:
        excess = np.where(self.weights > 0, self.loss.evaluate("value", self.y, f) - self._infima, 0.0)
        return dot(self.weights, excess) if np.isfinite(excess).all() else np.inf
