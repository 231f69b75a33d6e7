"""Dual repair: makes Xᵀθ + Σ Aₖᵀuₖ vanish along the directions that no penalty covers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from regdsl_solvers.common.arrays import Array, divide_safely
from regdsl_solvers.duality.free_subspace import FreeSubspace
from regdsl_solvers.linalg.curvature import CoupledCurvature, Curvature
from regdsl_solvers.linalg.operators import Operator
from regdsl_solvers.linalg.sparsity import has_diagonal_gram
from regdsl_solvers.newton.damped_newton import MIN_DAMPING, LinearSolver
from regdsl_solvers.newton.hessian import Hessian, compute_penalty_diagonal
from regdsl_solvers.objective.atoms import Atom
from regdsl_solvers.objective.risk import LossHessian, Risk
from regdsl_solvers.problem import Problem, Solution

# A residual counts as zero below this fraction of the terms that cancel in it.
ORTHOGONALITY_TOLERANCE = 3e-13
# Each entry of Aᵀu sums few terms, so those count with this weight.
_PENALTY_TERM_WEIGHT = 0.01
_MAX_ITERATIONS = 12
_LINEAR_SOLVE_TOLERANCE = 1e-7
# The relative metric of a slope at a bound of its range.
_MIN_SLOPE_METRIC = 1e-8
# A pair's metric is this many times the risk's, so that the pair absorbs as much of the residual as it can.
_PENALTY_METRIC_RATIO = 100


@dataclass(frozen=True, eq=False)
class DualPoint:
    slopes: Array
    duals: list[Array]
    # Maps a factor s in [0, 1] to an upper bound on the risk's conjugate at s·slopes.
    bound_conjugate: Callable[[float], float]


def repair_duals(
    problem: Problem, solution: Solution, predictions: Array, subspace: FreeSubspace | None = None
) -> tuple[Array, list[Array]]:
    """Return the slopes and duals of `find_dual_point`."""
    point = find_dual_point(problem, solution, predictions, subspace)
    return point.slopes, point.duals


def find_dual_point(
    problem: Problem, solution: Solution, predictions: Array, subspace: FreeSubspace | None = None
) -> DualPoint:
    """Return slopes θ and duals u near the solution's whose residual vanishes along every free direction.

    Each iteration takes the weighted least-norm correction, and clips it to the conjugates' domains. If that does not
    converge, the result is zero, which is always dual feasible.

    Without a known conjugate of the loss, the corrections are Newton steps on the predictions, and θ is the gradient.
    """
    risk = problem.risk
    subspace = subspace or FreeSubspace.from_problem(problem)
    moves_predictions = not risk.loss.has_conjugate
    if solution.slopes is None or moves_predictions:
        slopes = risk.slopes(predictions)
    else:
        slopes = np.clip(solution.slopes, *risk.slope_range)
    duals = [_clip_dual(atom, dual) for atom, dual in zip(problem.atoms, solution.duals, strict=True)]
    if not len(subspace.free_indices):
        return _create_dual_point(risk, slopes, duals, predictions)
    free_risk = subspace.free_risk
    operators = subspace.free_operators
    slope_metric = None
    linear_solver = LinearSolver()
    # The terms of Aᵀu may cancel too, as the large multipliers of a chain of constraints do.
    term_sizes = sum(np.sqrt(compute_penalty_diagonal(A, duals[k] ** 2).max(axis=0)) for k, A in operators.items())
    step: Array
    for _ in range(_MAX_ITERATIONS):
        residual = free_risk.correlate(slopes)
        magnitude = free_risk.column_norms * np.abs(slopes).sum() + _PENALTY_TERM_WEIGHT * term_sizes
        for k, operator in operators.items():
            contribution = operator.adjoint(duals[k])
            residual = residual + contribution
            magnitude = magnitude + np.abs(contribution).max(axis=0)
        if (np.abs(residual) <= ORTHOGONALITY_TOLERANCE * magnitude).all():
            return _create_dual_point(risk, slopes, duals, predictions)

        if slope_metric is None or moves_predictions:
            slope_metric = _compute_slope_metric(risk, slopes, predictions)
        risk_diagonal = free_risk.column_norms**2 * (slope_metric.exact_diagonal.sum() / risk.output_count or 1.0)
        terms = {
            k: (operator, _scale_metric(problem.atoms[k].compute_dual_metric(duals[k]), operator, risk_diagonal))
            for k, operator in operators.items()
        }
        hessian = Hessian(free_risk, slope_metric, list(terms.values()), MIN_DAMPING * risk_diagonal)
        if free_risk.shape[1] == 1 and not terms and slope_metric.coupling is None:  # the Hessian is diagonal
            step = -residual / hessian.apply(np.ones(free_risk.shape))
        else:
            step = linear_solver.solve(hessian, -residual, _LINEAR_SOLVE_TOLERANCE)

        if moves_predictions:
            predictions = predictions + free_risk.predict(step)
            slopes = risk.slopes(predictions)
            if not np.isfinite(slopes).all():
                break
        else:
            unclipped = slopes + slope_metric.apply(free_risk.predict(step))
            slopes = np.clip(unclipped, *risk.slope_range)
            if slope_metric.coupling is None:  # a clipped slope stays at its bound
                slope_metric = LossHessian(np.where(slopes == unclipped, slope_metric.diagonal, 0))
        for k, (operator, metric) in terms.items():
            duals[k] = _clip_dual(problem.atoms[k], duals[k] + metric.apply(operator.apply(step)))
    return DualPoint(np.zeros(len(slopes)), [0 * dual for dual in duals], lambda shrink: 0.0)


def _create_dual_point(risk: Risk, slopes: Array, duals: list[Array], predictions: Array) -> DualPoint:
    if risk.loss.has_conjugate:
        return DualPoint(slopes, duals, lambda shrink: risk.conjugate(shrink * slopes))
    return DualPoint(slopes, duals, partial(risk.bound_conjugate, predictions))


def match_slopes(problem: Problem, solution: Solution, predictions: Array) -> Array | None:
    """Return the slopes that cancel the residual of the solution's duals, or None unless the design is diagonal.

    A smooth loss absorbs a residual at a cost of its square. A norm's dual does so at a first-order cost.
    """
    risk = problem.risk
    is_separable = not (risk.loss.couples_outputs or risk.loss.couples_rows or risk.row_spans)
    if not (risk.loss.smooth and is_separable and has_diagonal_gram(risk.design, risk.intercept)):
        return None
    slopes = risk.slopes(predictions) if solution.slopes is None else solution.slopes
    residual = risk.correlate(slopes)
    for pair, dual in zip(problem.pairs, solution.duals, strict=True):
        residual += pair.operator.adjoint(_clip_dual(pair.atom, dual))
    if risk.intercept is not None:
        residual[:, risk.intercept] = 0
    diagonals = [risk.design.compute_gram_diagonal(risk.weights[cells]) for cells in risk.output_slices]
    return slopes - risk.weights * risk.predict(divide_safely(residual, diagonals))


def _clip_dual(atom: Atom, dual: Array) -> Array:
    """Clip a constraint's multipliers to their valid signs, which scaling by the gauge cannot correct."""
    return np.clip(dual, *atom.dual_range) if atom.is_constraint else dual


def _compute_slope_metric(risk: Risk, slopes: Array, predictions: Array) -> LossHessian:
    """Return each slope's weight in a correction: its distance from the bounds of its range, if those are finite."""
    if risk.loss.couples_outputs or not risk.loss.has_conjugate:
        return risk.compute_hessian(predictions)
    lower, upper = risk.slope_range
    distance = np.minimum(slopes - lower, upper - slopes)
    if np.isinf(distance).any():
        return LossHessian(risk.weights)
    return LossHessian(distance + _MIN_SLOPE_METRIC * (distance.sum() or 1.0) * risk.weights)


def _scale_metric(metric: Curvature, operator: Operator, risk_diagonal: Array) -> Curvature:
    """Scale a pair's dual metric so that the diagonal of Aᵀ·metric·A dominates `risk_diagonal`."""
    diagonal = compute_penalty_diagonal(operator, metric.diagonal).max(axis=0)
    factor = 0.0
    if diagonal.any():
        factor = _PENALTY_METRIC_RATIO * float(np.median(risk_diagonal[diagonal > 0] / diagonal[diagonal > 0]))
    if isinstance(metric, CoupledCurvature):
        return CoupledCurvature(factor * metric.diagonal, metric.eigenvectors, factor * metric.spectrum)
    return Curvature(factor * metric.diagonal)
