"""The proximal Newton method of Lee, Sun and Saunders (2014), for a smooth loss under a separable penalty."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from regdsl_solvers.common.arrays import Array, dot
from regdsl_solvers.deadline import is_past_deadline
from regdsl_solvers.methods.backtracking import Backtracking
from regdsl_solvers.methods.separable import SeparablePenalty
from regdsl_solvers.methods.working_set.models import ModelBuilder
from regdsl_solvers.methods.working_set.tolerance import Tolerance
from regdsl_solvers.objective.losses import Expansion
from regdsl_solvers.objective.packed_columns import PackedColumns
from regdsl_solvers.objective.risk import LossHessian, Risk
from regdsl_solvers.problem import Pair, Problem

_MAX_STEPS = 60
# The solver aims at this fraction of tol, since its error is only an estimate.
_GAP_SAFETY = 0.7
# Below the first error, a step that does not halve it has reached rounding. Above the second, a failed step is a stall.
_ROUNDING_ERROR = 1e-9
_STALL_ERROR = 1e-7
# How far the loss's Hessian may drift from the model's, and how far the steps of an iterative model must shrink.
_MAX_DRIFT = 0.03
_MAX_APPROXIMATE_DRIFT = 0.25
_MAX_ACCURACY = 0.4
_APPROXIMATE_ACCURACY = 0.1
_APPROXIMATE_QUADRATIC_ACCURACY = 0.02
_CONTINUATION_ACCURACY = 0.3
_QUADRATIC_ACCURACY = 1e-4
# At best, a Newton step leaves this fraction of the decrease that it predicted.
_MIN_CONTRACTION = 0.02
_MIN_QUADRATIC_CONTRACTION = 0.003


@dataclass(eq=False)
class Iterate:
    point: Array
    predictions: Array
    expansion: Expansion
    # The value of the quadratic terms that do not separate, and of the separable penalty.
    coupled_value: float
    penalty_value: float
    # The gradient of everything but the separable penalty, once it is known.
    gradient: Array | None = None

    @property
    def value(self) -> float:
        return self.expansion.value + self.coupled_value + self.penalty_value


class Objective(NamedTuple):
    """A risk plus a separable penalty and quadratic terms. `columns` computes the products with the design."""

    risk: Risk
    columns: Risk | PackedColumns
    penalty: SeparablePenalty
    coupled_pairs: Sequence[Pair] = ()

    def evaluate(self, point: Array, predictions: Array | None = None, penalty_value: float | None = None) -> Iterate:
        predictions = self.columns.predict(point) if predictions is None else predictions
        coupled_value = sum(pair.value(point, self.risk) for pair in self.coupled_pairs)
        penalty_value = self.penalty.value(point) if penalty_value is None else penalty_value
        return Iterate(point, predictions, self.risk.expand(predictions), coupled_value, penalty_value)

    def move(self, origin: Iterate, point: Array) -> Iterate:
        """Evaluate `point`, and round only the change of the predictions."""
        return self.evaluate(point, origin.predictions + self.columns.predict(point - origin.point))

    def update_penalty(self, iterate: Iterate) -> Iterate:
        """Return `iterate`, which was evaluated under another separable penalty, under this one."""
        return replace(iterate, penalty_value=self.penalty.value(iterate.point))

    def compute_gradient(self, point: Array, slopes: Array) -> Array:
        """Return the gradient of everything but the separable penalty."""
        gradient = self.columns.correlate(slopes)
        for pair in self.coupled_pairs:
            gradient += pair.gradient(point)
        return gradient

    def get_gradient(self, iterate: Iterate) -> Array:
        if iterate.gradient is None:
            iterate.gradient = self.compute_gradient(iterate.point, iterate.expansion.slopes)
        return iterate.gradient


class _Step(NamedTuple):
    iterate: Iterate
    # None if the line search failed.
    length: float | None
    predicted_decrease: float
    # The relative distance of the model's Hessian from the loss's.
    drift: float
    is_solved: bool


class ProximalNewton:
    """Each step minimizes a model from `models` plus the penalty, and searches the segment to that minimizer.

    If a step fails far from the optimum, it sets `models.has_stalled` and returns its best point.
    """

    def __init__(self, risk: Risk, models: ModelBuilder) -> None:
        self._models = models
        self._line_search = Backtracking(risk)
        self.constant_hessian = LossHessian(risk.weights) if risk.loss.is_quadratic else None
        self.step_count = 0

    def solve(self, problem: Problem, objective: Objective, current: Iterate, tol: float) -> tuple[Iterate, float]:
        """Return a point whose estimated relative gap is below `tol`, and that estimate."""
        risk = objective.risk
        self._line_search.restart()
        error = np.inf
        for _ in range(_MAX_STEPS):
            gradient = objective.get_gradient(current)
            last_error = error
            error_scale = problem.get_error_scale(current.value) or 1.0
            error = objective.penalty.estimate_gap(current.point, gradient, risk.curvature_scale, error_scale)
            if error <= _GAP_SAFETY * tol or last_error / 2 < error < _ROUNDING_ERROR or is_past_deadline():
                break
            accuracy = _QUADRATIC_ACCURACY if risk.loss.is_quadratic else min(0.2, error)
            tolerance = Tolerance(min(max(tol / error, accuracy), _MAX_ACCURACY))
            max_drift = _MAX_DRIFT if error < last_error / 10 else 0.0
            step = self._take_step(objective, current, error, tolerance, max_drift)
            current = step.iterate
            if self._handle_failure(step, error):
                break
        return current, error

    def approximate(
        self, problem: Problem, objective: Objective, current: Iterate, tol: float
    ) -> tuple[Iterate, float]:
        """Return a point whose estimated relative error is below `tol`, and that estimate.

        The estimate rests on the predicted decrease, which is small much sooner than the gap.
        """
        self._line_search.restart()
        is_quadratic = objective.risk.loss.is_quadratic
        accuracy = _APPROXIMATE_QUADRATIC_ACCURACY if is_quadratic else _APPROXIMATE_ACCURACY
        min_contraction = _MIN_QUADRATIC_CONTRACTION if is_quadratic else _MIN_CONTRACTION
        error = last_decrease = np.inf
        for index in range(_MAX_STEPS):
            if is_past_deadline():
                break
            error_scale = problem.get_error_scale(current.value) or 1.0
            tolerance = Tolerance.for_approximation(problem, current.value, tol, accuracy)
            # The solve starts close to its optimum, and knows its error only after a step.
            assumed_error = error if self._models.has_stalled else 0.0
            max_drift = _MAX_APPROXIMATE_DRIFT if index < 3 else _MAX_DRIFT
            step = self._take_step(objective, current, assumed_error, tolerance, max_drift)
            current = step.iterate
            decrease = abs(step.predicted_decrease)
            contraction = max(min_contraction, step.drift**2, decrease / last_decrease if last_decrease else 0.0)
            error = (min(contraction, 1.0) if step.length == 1 else 1.0) * decrease / error_scale
            last_decrease = decrease
            if not step.is_solved:
                error = np.inf
            if error <= tol or self._handle_failure(step, error):
                break
        return current, error

    def take_continuation_step(self, objective: Objective, current: Iterate) -> Iterate:
        """Take one step of a continuation."""
        self._line_search.restart()
        tolerance = Tolerance(_CONTINUATION_ACCURACY)
        step = self._take_step(objective, current, np.inf, tolerance, _MAX_APPROXIMATE_DRIFT)
        self._handle_failure(step, np.inf)
        return step.iterate

    def _take_step(
        self, objective: Objective, origin: Iterate, error: float, tolerance: Tolerance,
        max_drift: float,
    ) -> _Step:  # fmt: skip
        """Step from `origin`, which has about this relative `error`."""
        self.step_count += 1
        penalty = objective.penalty
        gradient = objective.get_gradient(origin)
        loss_hessian = self.constant_hessian or self._line_search.damp_hessian(
            origin.expansion.hessian, origin.predictions, error
        )
        model, drift = self._models.get_model(penalty, objective.coupled_pairs, loss_hessian, max_drift)
        target, is_solved = model.minimize(penalty, origin.point, gradient.copy(), tolerance)
        direction = target - origin.point
        target_penalty = penalty.value(target)
        decrease = origin.penalty_value - target_penalty - dot(gradient, direction)
        shift = objective.columns.predict(direction)
        trials = {0.0: origin}

        def try_length(length: float) -> float:
            if length == 1:
                trials[length] = objective.evaluate(target, origin.predictions + shift, target_penalty)
            else:
                trials[length] = objective.evaluate(
                    origin.point + length * direction, origin.predictions + length * shift
                )
            return trials[length].value

        found = self._line_search.search(try_length, origin.value, -decrease)
        length = None if found is None else found[0]
        return _Step(trials[length or 0.0], length, decrease, drift, is_solved)

    def _handle_failure(self, step: _Step, error: float) -> bool:
        """Return whether `step` failed. If so, discard its model, and record a stall unless `error` is rounding."""
        if step.length is not None and step.is_solved:
            return False
        self._models.has_stalled |= not error <= _STALL_ERROR
        self._models.discard_model()
        return True
