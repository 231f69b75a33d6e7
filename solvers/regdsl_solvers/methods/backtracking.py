"""The line search and Hessian damping of the proximal Newton methods."""

from collections.abc import Callable

import numpy as np

from regdsl_solvers.common.arrays import Array, divide_safely
from regdsl_solvers.objective.risk import LossHessian, Risk

_ARMIJO_FRACTION = 0.01
_OBJECTIVE_ROUNDING = 1e-14
_MIN_STEP_LENGTH = 1e-6
# Below this step length, the damping increases.
_SHORT_STEP = 0.2
_MIN_DAMPING = 1e-3
_DAMPING_RATIO = 10
# Above this relative error, `Loss.min_curvature_fraction` applies.
_LARGE_ERROR = 0.01
# Estimates of the slopes keep this relative distance from the ends of their range. Each full step shrinks it.
_INITIAL_MARGIN = 0.3
_MARGIN_RATIO = 0.7


class _SecantCurvatures:
    """Curvatures for the cells on a linear piece of a loss of the residual, as in Chan, Golub and Mulet (1999).

    Each is the slope of the line from an estimate of the cell's optimal slope, at a residual of 0, to its present
    slope. That starts as the weight of iteratively reweighted least squares, and vanishes at the optimum.
    """

    def __init__(self, risk: Risk) -> None:
        self._risk = risk
        self.margin = _INITIAL_MARGIN
        self._step_length = 1.0
        # The predictions, slopes and curvatures of the last Newton model.
        self._model: tuple[Array, Array, Array] | None = None

    def add_to(self, curvatures: Array, predictions: Array) -> Array:
        risk = self._risk
        slopes = risk.slopes(predictions)
        estimates = np.zeros(len(slopes))
        if self._model is not None:
            last_predictions, last_slopes, last_curvatures = self._model
            estimates = last_slopes + last_curvatures * (predictions - last_predictions) / self._step_length
            lower, upper = risk.slope_range
            estimates = np.clip(estimates, (1 - self.margin) * lower, (1 - self.margin) * upper)
        secants = divide_safely(slopes - estimates, predictions + risk.offset - risk.y)
        curvatures = np.where(curvatures > 0, curvatures, secants)
        self._model = predictions, slopes, curvatures
        return curvatures

    def record_step(self, length: float) -> None:
        self._step_length = length or 1.0
        if length == 1:
            self.margin *= _MARGIN_RATIO
        elif length == 0:
            self.margin = 1.0


class Backtracking:
    """Armijo backtracking with Levenberg-Marquardt damping.

    On the linear pieces of a loss the Hessian is 0, and the Newton step is too long. A short step therefore adds
    damping to the loss's Hessian, and each full step reduces it.
    """

    def __init__(self, risk: Risk) -> None:
        self._risk = risk
        self._damping = 0.0
        self._has_linear_pieces = risk.loss.is_piecewise_quadratic and not risk.loss.is_quadratic
        self._secants = _SecantCurvatures(risk) if self._has_linear_pieces and risk.loss.has_target_units else None

    def restart(self) -> None:
        """Prepare for a problem with other strengths."""
        if self._secants is not None:
            self._secants.margin = max(self._secants.margin, _INITIAL_MARGIN)

    def damp_hessian(self, hessian: LossHessian, predictions: Array, error: float = 0.0) -> LossHessian:
        """Return the Newton model's version of the loss's `hessian`, at a point of about this relative `error`."""
        risk = self._risk
        if error > _LARGE_ERROR and (fraction := risk.loss.min_curvature_fraction):
            # At large negative margins the logistic Hessian is near 0 and the gradient near 1. A bound limits the step.
            return LossHessian(
                np.maximum(hessian.diagonal, fraction * min(error, 1) * np.abs(risk.slopes(predictions)))
            )
        if self._secants is not None:
            return LossHessian(self._secants.add_to(hessian.diagonal, predictions))
        return LossHessian(hessian.diagonal + self._damping * risk.weights) if self._damping else hessian

    def search(self, objective: Callable[[float], float], value: float, slope: float) -> tuple[float, float] | None:
        """Return a step length and the objective there, or None on failure. `value` and `slope` are at length 0."""
        length = 1.0
        rounding = _OBJECTIVE_ROUNDING * abs(value)
        while not (new_value := objective(length)) <= value + _ARMIJO_FRACTION * length * slope + rounding:
            if (length := length / 2) < _MIN_STEP_LENGTH:
                if not self._has_linear_pieces or self._damping >= 1:
                    return None
                length = 0.0
                new_value = value
                break
        if self._secants is not None:
            self._secants.record_step(length)
        if self._has_linear_pieces and length < _SHORT_STEP:
            self._damping = max(_DAMPING_RATIO * self._damping, _MIN_DAMPING)
        elif length == 1:
            self._damping /= _DAMPING_RATIO
        return length, new_value
