"""Damped Newton steps on a sum of smooth terms, with their linear solver and line search."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from regdsl_solvers.common.arrays import Array, dot
from regdsl_solvers.deadline import is_past_deadline
from regdsl_solvers.linalg.curvature import Curvature
from regdsl_solvers.linalg.factors import Preconditioner
from regdsl_solvers.linalg.operators import Operator
from regdsl_solvers.newton.hessian import Hessian
from regdsl_solvers.objective.atoms import Quadratic
from regdsl_solvers.objective.risk import LossHessian, Risk

_MAX_CG_ITERATIONS = 500
# A factorization that costs fewer CG iterations than this is computed without trying CG first.
_MIN_CG_ITERATIONS = 4
# After CG fails, this many consecutive systems are factorized.
_FACTORIZATIONS_AFTER_FAILURE = 4
# An inexact CG solution is accepted if a factorization would cost this many times as much.
_MAX_FACTORIZATION_COST_RATIO = 20
# After the deadline, only a factorization this short is started. It lets a certificate finish its repair.
_MAX_OVERTIME_SECONDS = 0.02
# Relative to the data's curvature. It keeps a step finite along directions of zero curvature.
MIN_DAMPING = 1e-15

# The line search. Slopes are relative to the slope of −1 at length 0.
_MAX_LINE_SEARCH_ITERATIONS = 60
# The length doubles while the slope is below the first value, and is accepted if it is then at most the second.
_EXPANSION_SLOPE = -0.25
_SLOPE_TOLERANCE = 1e-6
# The unit step may overshoot the minimum up to this slope.
_MAX_UNIT_STEP_SLOPE = 0.1
# Interpolation aims at the first slope, and accepts any from the second to 0.
_TARGET_SLOPE = -0.01
_MIN_ACCEPTED_SLOPE = -0.05
_MAX_BISECTION_RATIO = 30


class LinearSolver:
    """Preconditioned conjugate gradients (CG) for a sequence of Newton systems.

    Factorizes the Hessian once the iterations have cost as much as a factorization, and reuses the factor as the
    preconditioner of later systems.
    """

    def __init__(self) -> None:
        self._preconditioner: Preconditioner | None = None
        self._preconditioner_seconds = 0.0
        self._pending_factorizations = 0
        # Whether the latest solution reached its tolerance.
        self.converged = False

    def _iterate(
        self, hessian: Hessian, preconditioner: Preconditioner, rhs: Array, tolerance: float, limit: int
    ) -> Array:
        solution, self.converged = run_conjugate_gradients(hessian.apply, preconditioner, rhs, tolerance, limit)
        return solution

    def solve(self, hessian: Hessian, rhs: Array, tolerance: float) -> Array:
        plan = hessian.plan_factorization()
        iteration_seconds = hessian.product_seconds + self._preconditioner_seconds
        budget = int(min(plan.seconds / iteration_seconds, _MAX_CG_ITERATIONS)) if plan else _MAX_CG_ITERATIONS
        should_try_cg = budget >= _MIN_CG_ITERATIONS and self._pending_factorizations <= 0
        if plan is None or budget == _MAX_CG_ITERATIONS or should_try_cg:
            preconditioner = self._preconditioner or hessian.create_jacobi_preconditioner()
            solution = self._iterate(hessian, preconditioner, rhs, tolerance, budget)
            max_seconds = _MAX_FACTORIZATION_COST_RATIO * budget * iteration_seconds
            if self.converged or plan is None or plan.seconds > max_seconds:
                return solution
            self._pending_factorizations = _FACTORIZATIONS_AFTER_FAILURE
        if plan.seconds > _MAX_OVERTIME_SECONDS and is_past_deadline():
            return self._iterate(hessian, hessian.create_jacobi_preconditioner(), rhs, tolerance, 1)
        self._pending_factorizations -= 1
        self._preconditioner = plan.build()
        self._preconditioner_seconds = plan.solve_seconds
        return self._iterate(hessian, self._preconditioner, rhs, tolerance, _MAX_CG_ITERATIONS // 2)


def run_conjugate_gradients(
    product: Callable[[Array], Array], preconditioner: Preconditioner, rhs: Array, tolerance: float, max_iterations: int
) -> tuple[Array, bool]:
    """Solve product(x) = rhs to a relative preconditioned residual of `tolerance`. Return x and whether CG finished."""
    solution = np.zeros_like(rhs)
    residual = rhs.copy()
    direction = preconditioner(residual)
    squared_norm = dot(residual, direction)
    threshold = tolerance**2 * squared_norm
    for _ in range(max_iterations):
        image = product(direction)
        if not (curvature := dot(direction, image)) > 0:
            return solution, True
        solution += squared_norm / curvature * direction
        residual -= squared_norm / curvature * image
        preconditioned = preconditioner(residual)
        previous_squared_norm = squared_norm
        squared_norm = dot(residual, preconditioned)
        if squared_norm <= threshold:
            return solution, True
        if is_past_deadline():
            break
        direction = preconditioned + squared_norm / previous_squared_norm * direction
    return solution, False


class SmoothRisk(Protocol):
    def slopes(self, predictions: Array) -> Array: ...
    def compute_hessian(self, predictions: Array) -> LossHessian: ...


class SmoothTerm(Protocol):
    """A smooth function of an operator's image."""

    def gradient(self, image: Array) -> Array: ...
    def curvature(self, image: Array) -> Curvature: ...


@dataclass(frozen=True)
class QuadraticTerm:
    atom: Quadratic

    def gradient(self, image: Array) -> Array:
        return self.atom.gradient(image)

    def curvature(self, image: Array) -> Curvature:
        return self.atom.hessian(image.shape)


class DampedNewton:
    """Minimizes smooth_risk(X·z) + Σ terms[k](Aₖ·z) + ½·Σ proximal_weight·(z − proximal_center)².

    The caller may replace these four attributes between steps.
    """

    def __init__(self, risk: Risk, operators: Sequence[Operator], terms: Sequence[SmoothTerm], point: Array) -> None:
        self.risk = risk
        self.operators = operators
        self.terms = terms
        self.smooth_risk: SmoothRisk = risk
        self.proximal_weight = 0 * risk.curvature_scale
        self.proximal_center = point
        self.linear_solver = LinearSolver()
        self.move_to(point)

    def move_to(self, point: Array) -> None:
        self.point = point
        self.predictions = self.risk.predict(point)
        self.images = [operator.apply(point) for operator in self.operators]

    def compute_duals(self) -> tuple[Array, ...]:
        """Return the gradient of each term at its image."""
        return tuple(term.gradient(image) for term, image in zip(self.terms, self.images, strict=True))

    def compute_gradient(self) -> Array:
        proximal_gradient = self.proximal_weight * (self.point - self.proximal_center)
        gradient = self.risk.correlate(self.smooth_risk.slopes(self.predictions)) + proximal_gradient
        for operator, dual in zip(self.operators, self.compute_duals(), strict=True):
            gradient += operator.adjoint(dual)
        return gradient

    def step(self, tolerance: float, damping: float = 0.0, max_length: float = 16.0) -> tuple[float, float]:
        """Take one step, solving the Newton system to `tolerance`. Return the predicted decrease and the length."""
        gradient = self.compute_gradient()
        curvatures = [term.curvature(image) for term, image in zip(self.terms, self.images, strict=True)]
        diagonal = self.proximal_weight + (damping + MIN_DAMPING) * self.risk.curvature_scale
        loss_hessian = self.smooth_risk.compute_hessian(self.predictions)
        hessian = Hessian(self.risk, loss_hessian, list(zip(self.operators, curvatures, strict=True)), diagonal)
        direction = self.linear_solver.solve(hessian, -gradient, tolerance)
        if not (initial_slope := dot(gradient, direction)) < 0:
            return 0.0, 0.0
        prediction_change = self.risk.predict(direction)
        image_changes = [operator.apply(direction) for operator in self.operators]
        proximal_slope = dot(self.proximal_weight * (self.point - self.proximal_center), direction)
        proximal_curvature = dot(self.proximal_weight * direction, direction)

        def compute_relative_slope(length: float) -> float:
            slopes = self.smooth_risk.slopes(self.predictions + length * prediction_change)
            total = proximal_slope + length * proximal_curvature + dot(slopes, prediction_change)
            for term, image, change in zip(self.terms, self.images, image_changes, strict=True):
                total += dot(term.gradient(image + length * change), change)
            return total / -initial_slope

        length = _search_line(compute_relative_slope, max_length)
        self.point = self.point + length * direction
        self.predictions = self.predictions + length * prediction_change
        self.images = [image + length * change for image, change in zip(self.images, image_changes, strict=True)]
        return -initial_slope / 2, length


def _search_line(derivative: Callable[[float], float], max_length: float) -> float:
    """Return a length near the minimizer of a convex function with derivative(0) = −1.

    The search uses derivatives only, since differences of values cancel near the optimum.
    """
    lower, lower_slope = 0.0, -1.0
    upper, upper_slope = 1.0, derivative(1.0)
    while upper_slope < _EXPANSION_SLOPE and upper < max_length:
        lower, lower_slope = upper, upper_slope
        upper *= 2
        upper_slope = derivative(upper)
    if upper_slope <= _SLOPE_TOLERANCE:
        return upper
    if upper == 1 and upper_slope < _MAX_UNIT_STEP_SLOPE and derivative(0.5) < -upper_slope:
        return upper
    for iteration in range(_MAX_LINE_SEARCH_ITERATIONS):
        if iteration % 3 < 2:  # two steps of regula falsi, then one of geometric bisection
            length = lower + (upper - lower) * (_TARGET_SLOPE - lower_slope) / (upper_slope - lower_slope)
        else:
            length = max(np.sqrt(lower * upper), upper / _MAX_BISECTION_RATIO)
        slope = derivative(length)
        if _MIN_ACCEPTED_SLOPE <= slope <= 0:
            return length
        if slope < 0:
            lower, lower_slope = length, slope
        else:
            upper, upper_slope = length, slope
    return lower
