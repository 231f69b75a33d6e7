"""The proximal method of multipliers, which accepts every loss, atom and operator."""

from dataclasses import dataclass, replace

import numpy as np

from regdsl_solvers.common.arrays import Array, divide_safely, dot, draw_signs
from regdsl_solvers.deadline import is_past_deadline
from regdsl_solvers.duality.active_face import project_onto_active_face
from regdsl_solvers.duality.certificate import certify
from regdsl_solvers.duality.feasibility import restore_feasibility
from regdsl_solvers.linalg.curvature import Curvature
from regdsl_solvers.methods.base import Estimate, Solver
from regdsl_solvers.newton.damped_newton import DampedNewton, QuadraticTerm, SmoothTerm
from regdsl_solvers.newton.hessian import Hessian
from regdsl_solvers.objective.atoms import Atom, Quadratic
from regdsl_solvers.objective.risk import LossHessian, Risk
from regdsl_solvers.problem import Pair, Problem, Solution

_MAX_OUTER_ITERATIONS = 80
_MAX_NEWTON_STEPS = 60
_MAX_PENALTY = 1e8
_WARM_START_PENALTY = 10.0
# The proximal term's weight at penalty parameter 1, relative to the risk's curvature.
_PROXIMAL_WEIGHT = 1e-3
# The tolerance of conjugate gradients. It tightens if the error grows at a penalty parameter above _LARGE_PENALTY.
_CG_TOLERANCE = 1e-2
_TIGHT_CG_TOLERANCE = 1e-5
_LARGE_PENALTY = 1e3
# An iteration stalls if its gap is above this fraction of the best one.
_STALL_RATIO = 0.7
_MAX_STALLS = 12
_MAX_STALLS_AT_MAX_PENALTY = 5
# The greatest step·multiplier² of a constraint at penalty parameter 1, relative to the null model's risk.
_MAX_MULTIPLIER_ENERGY = 1.0
_MAX_STEP_REDUCTION = 30.0
_MAX_UNIT_RATIO = 1e3
_MAX_RELATIVE_VIOLATION = 0.01
_PROBE_COUNT = 8


class AugmentedLagrangian(Solver):
    """The proximal method of multipliers, with semismooth Newton steps for its subproblems.

    Each outer iteration replaces every nonsmooth function by its Moreau envelope, shifted by its multiplier, and
    minimizes the result. The envelopes' gradients are the new multipliers, and the penalty parameter then increases.

    Preconditions: none.

    References: Rockafellar (1976), Augmented Lagrangians and applications of the proximal point algorithm in convex
    programming; Li, Sun and Toh (2018), A highly efficient semismooth Newton augmented Lagrangian method.
    """

    name = "multipliers"
    one_output_at_a_time = True

    def __init__(self, warm_start_penalty: float = _WARM_START_PENALTY) -> None:
        self._warm_start_penalty = warm_start_penalty

    def estimate(self, problem: Problem) -> Estimate | str:
        outputs, width = problem.shape
        return Estimate(bytes=200.0 * outputs * (width + sum(pair.operator.shape[0] for pair in problem.pairs)))

    def solve(self, problem: Problem, tol: float, start: Solution | None) -> Solution:
        return run_augmented_lagrangian(problem, tol, start, self._warm_start_penalty if start else 1.0)


@dataclass(frozen=True)
class _Envelope:
    """An atom's Moreau envelope, shifted by its multiplier."""

    atom: Atom
    multiplier: Array
    step: Array | float

    def _shift(self, image: Array) -> Array:
        return image + self.step * self.multiplier

    def gradient(self, image: Array) -> Array:
        return self.atom.compute_envelope_gradient(self._shift(image), self.step)

    def curvature(self, image: Array) -> Curvature:
        return self.atom.compute_envelope_hessian(self._shift(image), self.step)

    def prox(self, image: Array) -> Array:
        return self.atom.prox(self._shift(image), self.step)


@dataclass(frozen=True)
class _RiskEnvelope:
    """The shifted Moreau envelope of a piecewise linear loss with its breakpoint at y."""

    risk: Risk
    multiplier: Array
    curvatures: Array

    def _compute_unclipped_slopes(self, predictions: Array) -> Array:
        return self.multiplier + self.curvatures * (predictions + self.risk.offset - self.risk.y)

    def slopes(self, predictions: Array) -> Array:
        low, high = self.risk.slope_range
        return np.minimum(np.maximum(self._compute_unclipped_slopes(predictions), low), high)

    def compute_hessian(self, predictions: Array) -> LossHessian:
        low, high = self.risk.slope_range
        slopes = self._compute_unclipped_slopes(predictions)
        return LossHessian(self.curvatures * ((low < slopes) & (slopes < high)))


def run_augmented_lagrangian(
    problem: Problem, tol: float, start: Solution | None, penalty_parameter: float
) -> Solution:
    """Solve from `start`. The initial `penalty_parameter` may be larger the closer `start` is to the optimum."""
    risk = problem.risk
    if risk.null_value <= risk.rounding_loss and problem.penalty(risk.start()) == 0:
        return replace(Solution.from_coefficients(problem, risk.start()), slopes=np.zeros(len(risk.y)), residual=0.0)
    current = start or Solution.from_coefficients(problem, risk.start())
    newton = DampedNewton(risk, [pair.operator for pair in problem.pairs], [], current.coefficients)
    base_steps = [_compute_base_step(problem, pair) for pair in problem.pairs]
    best = current
    best_gap = np.inf
    total_steps = newton_steps = stall_count = 0
    slope_scale = 1.0
    cg_tolerance = _CG_TOLERANCE
    for _ in range(_MAX_OUTER_ITERATIONS):
        if newton_steps < _MAX_NEWTON_STEPS:  # the multipliers of an unsolved subproblem may be far too large
            base_steps = [
                _limit_step(risk, step, dual) if atom.is_constraint else step
                for atom, dual, step in zip(problem.atoms, current.duals, base_steps, strict=True)
            ]
        newton.terms = [
            _create_smooth_term(atom, dual, step / penalty_parameter)
            for atom, dual, step in zip(problem.atoms, current.duals, base_steps, strict=True)
        ]
        if not risk.loss.smooth:
            slopes = np.zeros(len(risk.y)) if current.slopes is None else current.slopes
            # Under a very weak penalty all slopes are tiny, and a larger curvature would lose them to rounding.
            slope_scale = max(
                min(1.0, 10 * float(divide_safely(np.abs(slopes), risk.weights).max())) or slope_scale,
                1e-4 / penalty_parameter,
            )
            newton.smooth_risk = _RiskEnvelope(
                risk, slopes, slope_scale * penalty_parameter * risk.weights / risk.target_scale
            )
        newton.proximal_center = newton.point
        newton.proximal_weight = _PROXIMAL_WEIGHT * slope_scale / penalty_parameter**1.5 * risk.curvature_scale
        last_error = current.residual
        newton_steps, error = _solve_subproblem(problem, newton, tol, cg_tolerance)
        total_steps += newton_steps
        if not problem.certifiable:  # without a gap, the error must include the subproblem's residual
            scale = problem.get_error_scale(problem.value(newton.point)) or 1.0
            error += dot(np.abs(newton.compute_gradient()), np.abs(newton.point)) / scale
        current = Solution(
            newton.point, newton.compute_duals(), newton.smooth_risk.slopes(newton.predictions), total_steps, error
        )
        is_timed_out = is_past_deadline()
        if error <= tol or penalty_parameter == _MAX_PENALTY or is_timed_out:
            candidate, gap = _build_candidate(problem, current, _compute_proxes(newton), tol)
            gap = error if gap is None else gap
            stall_count = stall_count + 1 if gap > _STALL_RATIO * best_gap else 0
            if gap <= best_gap:
                best, best_gap = candidate, gap
            max_stalls = _MAX_STALLS_AT_MAX_PENALTY if penalty_parameter == _MAX_PENALTY else _MAX_STALLS
            if best_gap <= tol or is_timed_out or stall_count >= max_stalls:
                break
            newton.move_to(newton.point)
            if error <= tol:  # the multipliers underestimate the cost of restoring feasibility
                base_steps = [
                    _tighten_violated_rows(pair, step, newton.point) if pair.atom.is_constraint else step
                    for pair, step in zip(problem.pairs, base_steps, strict=True)
                ]
        if error > max(last_error, tol) and penalty_parameter > _LARGE_PENALTY:
            cg_tolerance = _TIGHT_CG_TOLERANCE
        penalty_parameter = min(_MAX_PENALTY, penalty_parameter * _get_penalty_growth(newton_steps))
    return replace(best if best_gap < np.inf else current, iterations=total_steps)


def _get_penalty_growth(newton_steps: int) -> float:
    """Return the factor for the penalty parameter: larger after a subproblem that took few `newton_steps`."""
    return 8 if newton_steps <= 3 else 4 if newton_steps <= 10 else 2 if newton_steps < 30 else 1.2


def _build_candidate(
    problem: Problem, current: Solution, proxes: list[Array], tol: float
) -> tuple[Solution, float | None]:
    """Return the iterate with exact zeros and bounds, and its gap."""
    projected = replace(current, coefficients=project_onto_active_face(problem, current.coefficients, proxes))
    gap = certify(problem, projected).gap
    if gap is None or gap <= tol or not problem.risk.is_ill_scaled or not np.isfinite(current.coefficients).all():
        return projected, gap
    # The prox may wrongly set the tiny coefficient of a column of huge norm to 0.
    feasible = replace(current, coefficients=restore_feasibility(problem, current.coefficients))
    feasible_gap = certify(problem, feasible).gap
    return (feasible, feasible_gap) if feasible_gap is not None and feasible_gap < gap else (projected, gap)


def _limit_step(risk: Risk, step: Array | float, dual: Array) -> Array:
    """Shorten the step of each constraint whose multiplier is far larger than the scales of its columns suggest.

    A chain of constraints passes the gradient of a huge column on to rows that read only small ones.
    """
    limit = divide_safely(_MAX_MULTIPLIER_ENERGY * (risk.null_value or 1.0), np.max(dual**2, axis=0), np.inf)
    return np.asarray(np.clip(limit, step / _MAX_STEP_REDUCTION, step))


def _tighten_violated_rows(pair: Pair, step: Array | float, point: Array) -> Array:
    """Shorten the step of each constraint whose violation is comparable to the coefficients that it reads."""
    image = pair.operator.apply(point)
    violations = np.abs(image - pair.atom.prox(image, 1.0)).max(axis=0)
    probes = np.abs(point).max(axis=0) * draw_signs(_PROBE_COUNT, point.shape[1])
    sizes = np.abs(pair.operator.apply(probes)).max(axis=0)
    return np.where(violations > _MAX_RELATIVE_VIOLATION * sizes, step / _MAX_STEP_REDUCTION, step)


def _create_smooth_term(atom: Atom, dual: Array, step: Array | float) -> SmoothTerm:
    return QuadraticTerm(atom) if isinstance(atom, Quadratic) else _Envelope(atom, dual, step)


def _compute_proxes(newton: DampedNewton) -> list[Array]:
    terms = zip(newton.terms, newton.images, strict=True)
    return [term.prox(image) if isinstance(term, _Envelope) else image for term, image in terms]


def _solve_subproblem(problem: Problem, newton: DampedNewton, tol: float, cg_tolerance: float) -> tuple[int, float]:
    """Minimize the augmented Lagrangian. Return the number of Newton steps and the estimated relative error."""
    value = sum(atom.value(image) for atom, image in zip(problem.atoms, _compute_proxes(newton), strict=True))
    scale = problem.get_error_scale(problem.risk.value(newton.predictions) + value) or 1.0
    for newton_steps in range(1, _MAX_NEWTON_STEPS):
        predicted_decrease, length = newton.step(cg_tolerance)
        update_norm, error = _measure_update(newton)
        is_close = error <= tol * scale
        threshold = min(0.01 * update_norm, tol**2 * scale) if is_close else 0.1 * update_norm
        # Convergence is superlinear after a full step, so the remaining decrease is far below the predicted one.
        if predicted_decrease * (1e-2 if abs(length - 1) < 1e-3 else 1) <= max(threshold, 1e-24 * scale) or length == 0:
            return newton_steps, error / scale
        if is_past_deadline():
            return newton_steps, error / scale
    return _MAX_NEWTON_STEPS, error / scale


def _measure_update(newton: DampedNewton) -> tuple[float, float]:
    """Return the squared weighted norm of the primal-dual update, and the resulting bound on the objective's error."""
    displacement = newton.point - newton.proximal_center
    update_norm = dot(newton.proximal_weight * displacement, displacement)
    error = dot(np.abs(newton.proximal_weight * displacement), np.abs(newton.point))
    updates: list[tuple[Array, Array, Array | float, Array | float]] = [
        (term.gradient(image), term.multiplier, term.step, 0.0)
        for term, image in zip(newton.terms, newton.images, strict=True)
        if isinstance(term, _Envelope)
    ]
    if isinstance(envelope := newton.smooth_risk, _RiskEnvelope):
        updates.append(
            (
                envelope.slopes(newton.predictions),
                envelope.multiplier,
                divide_safely(1.0, envelope.curvatures),
                envelope.risk.weights / 10,
            )
        )
    for new, old, step, min_magnitude in updates:
        mismatch = np.abs(new - old) * step
        update_norm += dot(mismatch, np.abs(new - old))
        error += dot(mismatch, np.abs(new) + np.abs(old) + min_magnitude)
    return update_norm, error


def create_initial_hessian(problem: Problem) -> Hessian:
    """Return a Newton system in which every row and every entry of an image has curvature, for estimates of cost."""
    output_count, width = problem.shape
    terms = [
        (pair.operator, pair.atom.compute_envelope_hessian(np.zeros((output_count, pair.operator.shape[0])), 1.0))
        for pair in problem.pairs
    ]
    return Hessian(problem.risk, LossHessian(problem.risk.weights), terms, np.zeros(width))


def estimate_image_sizes(problem: Problem, pair: Pair) -> Array:
    """Estimate the magnitude of each entry of the pair's image, from random coefficients of typical scale."""
    risk = problem.risk
    rng = np.random.default_rng(0)
    units = risk.target_scale / risk.column_norms / np.sqrt(min(risk.design.shape))
    # A term or requirement keeps the coefficient of a tiny column far below its least-squares value.
    units = np.minimum(units, _MAX_UNIT_RATIO * np.median(units))
    sizes = np.sqrt(np.mean(pair.operator.apply(units * rng.choice([-1.0, 1.0], (16, len(units)))) ** 2, axis=0))
    typical = float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0
    return np.where(sizes > 0, sizes, typical) if pair.atom.entrywise else np.full(len(sizes), typical)


def _compute_base_step(problem: Problem, pair: Pair) -> Array | float:
    """Return the magnitude of the pair's image over that of its dual, which makes the method scale invariant."""
    risk = problem.risk
    atom = pair.atom
    rng = np.random.default_rng(0)
    if pair.smooth:
        return 1.0
    sizes = estimate_image_sizes(problem, pair)
    duals = (risk.null_value or 1.0) / risk.output_count / sizes / np.sqrt(len(sizes) * min(risk.design.shape))
    if not atom.is_constraint:
        image = sizes * rng.choice([-1.0, 1.0], (risk.output_count, len(sizes)))
        subgradients = np.abs(atom.compute_envelope_gradient(image, 1e-6 * float(np.min(sizes / duals)))).mean(axis=0)
        duals = np.where(subgradients > 0, np.minimum(subgradients, 100 * duals), duals)
    return sizes / duals if atom.entrywise else float(np.median(sizes / duals))
