"""Duality gaps: upper bounds on the objective error of any point, whichever solver found it.

Every (θ, u) with Xᵀθ + Σ Aₖᵀuₖ = 0 gives the lower bound −risk*(θ) − Σ gₖ*(uₖ). A solver's duals satisfy that equation
only approximately, so they are corrected in three steps: `repair_duals` cancels the residual along the free directions,
the penalties' duals absorb the rest, and all are scaled into the conjugates' domains. If that fails, the bound is 0.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from regdsl_solvers.common.arrays import Array, divide_safely, dot
from regdsl_solvers.duality.conditioning import MAX_ANALYZED_COLUMNS, bound_dual_correction, bound_error
from regdsl_solvers.duality.free_subspace import FreeSubspace
from regdsl_solvers.duality.repair import DualPoint, find_dual_point, match_slopes
from regdsl_solvers.linalg.design import ProductDesign
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.problem import Problem, Solution

# Below this gap, a second certificate is not worth its factorization.
_NEGLIGIBLE_GAP = 1e-10
_BATCH_ENTRIES = 1_200_000
# A batch of at least this many points copies out its nonzero columns, if the design has this many times as many.
_MIN_POINTS_TO_SELECT = 8
_MIN_SELECTION_RATIO = 5


@dataclass(frozen=True)
class Certificate:
    """A point's objective and relative duality gap."""

    objective: float
    # None if an atom has no conjugate.
    gap: float | None
    # The objective and a lower bound on the optimum, both minus the risk's `saturated_loss`.
    value: float
    bound: float
    # Whether nearly collinear free columns lowered the bound.
    is_ill_conditioned: bool = False

    @classmethod
    def from_bound(
        cls, problem: Problem, value: float, bound: float, *, is_ill_conditioned: bool = False
    ) -> Certificate:
        excess = max(value - bound - problem.risk.rounding_loss, 0)
        gap = np.inf
        if np.isfinite(value):
            gap = float(divide_safely(excess, problem.get_error_scale(value), np.inf if excess else 0.0))
        objective = value + problem.risk.saturated_loss
        return cls(objective, gap if problem.certifiable else None, value, bound, is_ill_conditioned)

    @classmethod
    def from_estimate(cls, problem: Problem, solution: Solution) -> Certificate:
        """Return the solver's own value, with no gap and the trivial bound."""
        assert solution.value is not None
        return cls(solution.value + problem.risk.saturated_loss, None, solution.value, 0.0)

    def merge_bound(self, problem: Problem, other: Certificate) -> Certificate:
        """Return this point's certificate under the higher of two lower bounds on the same problem."""
        is_ill_conditioned = self.is_ill_conditioned or other.is_ill_conditioned
        # Under ill conditioning a lower objective may be rounding error, so it does not narrow the other's gap.
        rounding = max(other.value - self.value, 0) if is_ill_conditioned else 0.0
        return self.from_bound(
            problem, self.value, max(self.bound, other.bound - rounding), is_ill_conditioned=is_ill_conditioned
        )


def certify(problem: Problem, solution: Solution) -> Certificate:
    return certify_all([problem], [solution])[0]


def certify_all(problems: Sequence[Problem], solutions: Sequence[Solution]) -> list[Certificate]:
    """Return certificates for problems that differ only in their atoms, sharing each pass over the data."""
    risk = problems[0].risk
    batch_size = max(1, _BATCH_ENTRIES // (len(risk.y) + risk.output_count * risk.shape[1]))
    if len(problems) > batch_size:
        return certify_all(problems[:batch_size], solutions[:batch_size]) + certify_all(
            problems[batch_size:], solutions[batch_size:]
        )
    predictions = _predict_batch(risk, [solution.coefficients for solution in solutions])
    points = [_Point(*fields) for fields in zip(problems, solutions, predictions, strict=True)]
    if not problems[0].certifiable:
        return [Certificate.from_bound(point.problem, point.value, 0.0) for point in points]
    certificates = _certify_points(points, all_free=False)
    for index, (point, certificate) in enumerate(zip(points, certificates, strict=True)):
        is_loose = _NEGLIGIBLE_GAP < (certificate.gap or 0.0) < np.inf
        if is_loose and (slopes := match_slopes(point.problem, point.solution, point.predictions)) is not None:
            matched = _Point(point.problem, replace(point.solution, slopes=slopes), point.predictions)
            certificates[index] = certificate.merge_bound(point.problem, _certify_points([matched], all_free=False)[0])
        if is_loose and risk.shape[1] <= MAX_ANALYZED_COLUMNS and risk.is_ill_scaled:
            # No penalty can absorb the rounding error of a huge column, so repair the duals along every direction.
            (repaired,) = _certify_points([point], all_free=True)
            certificates[index] = certificates[index].merge_bound(point.problem, repaired)
    return certificates


class _Point:
    """A solution with its predictions and objective value."""

    def __init__(self, problem: Problem, solution: Solution, predictions: Array) -> None:
        self.problem = problem
        self.solution = solution
        self.predictions = predictions
        self.value = problem.risk.value(predictions) + problem.penalty(solution.coefficients)


def _certify_points(points: Sequence[_Point], *, all_free: bool) -> list[Certificate]:
    subspaces = [FreeSubspace.from_problem(point.problem, all_free=all_free) for point in points]
    repaired = [
        find_dual_point(point.problem, point.solution, point.predictions, subspace)
        for point, subspace in zip(points, subspaces, strict=True)
    ]
    gradients = points[0].problem.risk.correlate(np.array([dual_point.slopes for dual_point in repaired]))
    return list(map(_build_certificate, points, subspaces, repaired, gradients, strict=True))


def _build_certificate(point: _Point, subspace: FreeSubspace, dual_point: DualPoint, gradient: Array) -> Certificate:
    """Build a certificate from a repaired `dual_point`, with `gradient` = Xᵀ·slopes."""
    problem = point.problem
    bound, residual = compute_lower_bound(
        problem, subspace, point.solution.coefficients, dual_point.duals, gradient, dual_point.bound_conjugate
    )
    correction = bound_dual_correction(problem, subspace, dual_point.slopes, dual_point.duals, residual)
    if correction and np.isfinite(point.value):
        error = bound_error(problem.risk, point.predictions, max(point.value - bound, 0), correction)
        bound = max(point.value - error, 0.0)
    elif correction:
        bound = 0.0
    return Certificate.from_bound(problem, point.value, bound, is_ill_conditioned=correction > 0)


def _predict_batch(risk: Risk, points: Sequence[Array]) -> Array:
    """Return the predictions of each point, reading only the columns with a nonzero coefficient if those are few."""
    if len(points) >= _MIN_POINTS_TO_SELECT and not isinstance(risk.design, ProductDesign):
        used_columns = np.flatnonzero(reduce(np.logical_or, points).any(axis=0))
        if 0 < _MIN_SELECTION_RATIO * len(used_columns) < risk.shape[1]:
            return risk.select_columns(used_columns).predict(np.array([point[:, used_columns] for point in points]))
    return risk.predict(np.array(points))


def compute_lower_bound(
    problem: Problem, subspace: FreeSubspace, point: Array, duals: list[Array], gradient: Array,
    conjugate: Callable[[float], float],
) -> tuple[float, Array]:  # fmt: skip
    """Return a lower bound on the optimum, and the residual that rounding leaves on the free coordinates.

    `gradient` is Xᵀθ, `conjugate(s)` is at least risk*(s·θ), and Xᵀθ + Σ Aᵀ·duals must vanish along the free
    directions. Overwrites `gradient` and the entries of `duals`.
    """
    for pair, dual in zip(problem.pairs, duals, strict=True):
        gradient += pair.operator.adjoint(dual)
    variables = subspace.completion.apply(point) if subspace.transforms_free else point
    residual = subspace.assign_dual_residual(gradient, duals)
    rounding = dot(np.abs(residual), np.abs(variables[:, subspace.free_indices]))
    shrink = 1 / max([1.0, *(atom.gauge(dual) for atom, dual in zip(problem.atoms, duals, strict=True))])
    conjugates = sum(atom.conjugate(shrink * dual) for atom, dual in zip(problem.atoms, duals, strict=True))
    bound = -conjugate(shrink) - conjugates - rounding
    return bound if bound > 0 else 0.0, residual
