"""Newton's method on many outputs at once, under a ridge penalty."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from regdsl_solvers.common.arrays import Array, divide_safely
from regdsl_solvers.deadline import is_past_deadline
from regdsl_solvers.duality.certificate import certify
from regdsl_solvers.linalg.single_precision import SinglePrecisionDesign
from regdsl_solvers.newton.ridge_penalty import find_ridge_strength
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.problem import Problem, Solution

_MAX_STEPS = 40
# Each Newton system is solved to within this fraction of its decrease, or this fraction of the tolerance.
_RELATIVE_SYSTEM_ERROR = 0.1
_ABSOLUTE_SYSTEM_ERROR = 0.5
# A unit step leaves at most about this fraction of its predicted decrease.
_CONTRACTION = 0.1
# A quadratic model is trusted up to a decrease of this fraction of the objective.
_MAX_RELATIVE_DECREASE = 0.3
_MAX_LINE_SEARCH_ITERATIONS = 20
# A length is accepted once the slope has shrunk to this fraction of that at 0.
_MAX_RELATIVE_SLOPE = 0.4
_MAX_EXPANSION = 4.0
# Interpolation stays this fraction of the bracket away from its ends.
_BRACKET_MARGIN = 0.1
# Beyond these column norms or strengths, and their reciprocals, products may leave the range of float32.
_MAX_COLUMN_NORM = 1e4
_MAX_STRENGTH = 1e12
_PREVIOUS_POINT_KEY = "batched previous point"
_FAILURE_KEY = "batched failure"


class BatchedNewton:
    """Truncated Newton's method in which the outputs share each pass over X, but have their own step lengths.

    Along a path, each solve begins with a line search along the secant through the last two solutions.

    Preconditions: `accepts` holds.

    Reference: Nash and Sofer (1990), Assessing a search direction within a truncated-Newton method.
    """

    def __init__(self, risk: Risk, point: Array, *, is_certified: bool) -> None:
        """Unless `is_certified`, it stops on the predicted decrease, and evaluates losses of classes in float32."""
        self._risk = risk
        self._is_certified = is_certified
        self._working_risk = risk if is_certified or not risk.loss.classifies else _convert_to_single_precision(risk)
        self._dtype = self._working_risk.y.dtype
        self._is_penalized = np.arange(risk.shape[1]) != risk.intercept
        self._point = point.astype(self._dtype, order="F")
        self._predictions = self._predict(self._point)
        self._slopes = self._compute_slopes(self._predictions)

    @staticmethod
    def accepts(problem: Problem) -> bool:
        """Return whether `problem` has a ridge penalty on several outputs with shared rows of a moderate scale."""
        risk = problem.risk
        strength = find_ridge_strength(problem)
        if risk.output_count == 1 or risk.row_spans is not None or strength is None or _FAILURE_KEY in risk.cache:
            return False
        if not risk.design.is_sparse and risk.design.entry_count > 2 * risk.design.product_cost:
            return False  # a dense copy would lose the structure of a view
        scales = np.array([risk.column_norms.max(), risk.target_scale])
        is_moderate = (np.maximum(scales, 1 / scales) <= _MAX_COLUMN_NORM).all()
        return bool(is_moderate and max(strength, 1 / strength) <= _MAX_STRENGTH)

    def _predict(self, point: Array) -> Array:
        return self._working_risk.predict(point).reshape(len(point), -1)

    def _compute_slopes(self, predictions: Array) -> Array:
        return self._working_risk.slopes(predictions.ravel()).reshape(predictions.shape)

    def _compute_value(self, penalty: Array) -> float:
        squares = np.einsum("kp,kp->p", self._point, self._point)
        return self._working_risk.value(self._predictions.ravel()) + float(squares @ penalty) / 2

    def _sum_products(self, left: Array, right: Array) -> Array:
        """Return the inner product for each output or, if the loss couples them, the total."""
        sums: Array = np.einsum("ki,ki->k", left, right).astype(float)
        return sums.sum(keepdims=True) if self._risk.loss.couples_outputs else sums

    def iter_path(self, problems: Iterable[Problem], tol: float) -> Iterator[Solution]:
        """Yield the solutions of the leading problems, up to one that needs more precision or a factorization."""
        cache = self._risk.cache
        for problem in problems:
            point = self._point.copy(order="F")
            with np.errstate(over="ignore", invalid="ignore"):
                solution = self._minimize(problem, tol, cache.get(_PREVIOUS_POINT_KEY))
            if solution is None:
                cache[_FAILURE_KEY] = True
                return
            cache[_PREVIOUS_POINT_KEY] = point
            yield solution

    def _minimize(self, problem: Problem, tol: float, previous: Array | None) -> Solution | None:
        """`previous` is the solution before the current point, if there is one."""
        from regdsl_solvers.newton.batched_system import BatchedSystem

        risk = self._working_risk
        strength = find_ridge_strength(problem) or 0.0
        penalty = (strength * self._is_penalized).astype(self._dtype)
        if previous is not None and not np.array_equal(previous, self._point):
            secant = self._point - previous.astype(self._dtype, order="F")
            self._search_line(secant, self._predict(secant), penalty, 0.0)
        value = self._compute_value(penalty)
        for step_count in range(_MAX_STEPS):
            scale = problem.get_error_scale(value) or 1.0
            gradient = risk.correlate(self._slopes.ravel()) + penalty * self._point
            # This multiple of the squared gradient is the duality gap, but for the intercepts.
            if self._is_certified and np.sum(gradient[:, self._is_penalized] ** 2) <= 2 * strength * tol * scale:
                solution = self._create_solution(problem, step_count)
                if (certify(problem, solution).gap or 0.0) <= tol:
                    return solution
            system = BatchedSystem(self._risk, risk.compute_hessian(self._predictions.ravel()), penalty)
            absolute_error = 0.0 if self._is_certified else _ABSOLUTE_SYSTEM_ERROR * tol * scale
            step = system.solve(-gradient, _RELATIVE_SYSTEM_ERROR, absolute_error, _MAX_RELATIVE_DECREASE * scale)
            if step is None:
                return None
            direction, change, decrease = step
            if self._dtype != direction.dtype:  # the predictions must follow the point to the working precision
                direction = direction.astype(self._dtype)
                change = self._predict(direction)
            is_unit_step = self._search_line(direction, np.ascontiguousarray(change), penalty, absolute_error)
            value = self._compute_value(penalty)
            if not np.isfinite(value + decrease):
                return None
            if is_past_deadline():
                return self._create_solution(problem, step_count + 1)
            residual = decrease / scale * (_CONTRACTION if is_unit_step else 1)
            if not self._is_certified and residual <= tol:
                return replace(self._create_solution(problem, step_count + 1), residual=residual, value=value)
        return None

    def _create_solution(self, problem: Problem, step_count: int) -> Solution:
        point = self._point.astype(float, order="C")
        return Solution(point, tuple(pair.compute_dual(point) for pair in problem.pairs), iterations=step_count)

    def _search_line(self, direction: Array, change: Array, penalty: Array, negligible_decrease: float) -> bool:
        """Move each output near its minimum along `direction`. Return whether every length is 1, or negligible.

        `change` is the predictions' direction. The search uses derivatives only, since differences of values cancel.
        """
        penalized = penalty * direction
        penalty_slopes = self._sum_products(penalized, self._point)
        penalty_curvatures = self._sum_products(penalized, direction)
        initial_slopes = self._sum_products(self._slopes, change) + penalty_slopes
        is_descent = initial_slopes < 0
        tolerances = np.maximum(-_MAX_RELATIVE_SLOPE * initial_slopes, negligible_decrease / len(initial_slopes))
        lengths = np.where(is_descent, 1.0, 0.0)
        lower = np.zeros(len(lengths))
        lower_slopes = initial_slopes
        upper = np.full(len(lengths), np.inf)
        upper_slopes = np.zeros(len(lengths))
        for iteration in range(_MAX_LINE_SEARCH_ITERATIONS + 1):
            factors = lengths.astype(self._dtype)[:, None]
            predictions = self._predictions + factors * change
            cell_slopes = self._compute_slopes(predictions)
            slopes = self._sum_products(cell_slopes, change) + penalty_slopes + lengths * penalty_curvatures
            is_pending = is_descent & ~(np.abs(slopes) <= tolerances)
            if not is_pending.any() or iteration == _MAX_LINE_SEARCH_ITERATIONS:
                break
            is_short = slopes < 0
            lower = np.where(is_short, lengths, lower)
            lower_slopes = np.where(is_short, slopes, lower_slopes)
            upper = np.where(is_short, upper, lengths)
            upper_slopes = np.where(is_short, upper_slopes, slopes)
            # Regula falsi within a bracket, or else the secant through the length 0.
            fractions = divide_safely(lower_slopes, lower_slopes - upper_slopes)
            interpolated = lower + np.fmin(np.fmax(fractions, _BRACKET_MARGIN), 1 - _BRACKET_MARGIN) * (upper - lower)
            expansions = np.clip(divide_safely(initial_slopes, initial_slopes - slopes, np.inf), 1, _MAX_EXPANSION)
            expansions[slopes <= initial_slopes] = _MAX_EXPANSION
            lengths = np.where(is_pending, np.where(upper < np.inf, interpolated, lengths * expansions), lengths)
        self._point += factors * direction
        self._predictions = predictions
        self._slopes = cell_slopes
        return iteration == 0


def _convert_to_single_precision(risk: Risk) -> Risk:
    y, weights, offset = (values.astype(np.float32) for values in (risk.y, risk.weights, risk.offset))
    return replace(risk, design=SinglePrecisionDesign.from_design(risk.design), y=y, weights=weights, offset=offset)
