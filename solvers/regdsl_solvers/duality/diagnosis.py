"""Checks that a problem has an optimum, and computes λ_max for a term."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from regdsl_solvers.common.arrays import Array, Mask
from regdsl_solvers.common.errors import Error
from regdsl_solvers.deadline import is_past_deadline
from regdsl_solvers.duality.feasibility import restore_feasibility
from regdsl_solvers.duality.free_subspace import FreeSubspace, get_covered_rows
from regdsl_solvers.duality.repair import repair_duals
from regdsl_solvers.newton.damped_newton import DampedNewton, QuadraticTerm
from regdsl_solvers.objective.atoms import Quadratic
from regdsl_solvers.objective.losses import Logistic, Loss
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.problem import Problem, Solution

SEPARABLE_MESSAGE = (
    "the classes are separable along a direction that no term penalises, so the coefficients would grow without "
    "bound; add a term that covers every feature, such as 'penalty l2'"
)
_MAX_SEPARATION_STEPS = 25
# A full Newton step that changes no prediction by more than this proves that a minimizer exists.
_MAX_CONVERGED_CHANGE = 0.3
# A row counts as separated once its logistic derivative is below this.
_MAX_SEPARATED_DERIVATIVE = 1e-2
_LINEAR_SOLVE_TOLERANCE = 1e-6
# The fit of the free directions stops after this many steps, or at this decrease relative to the null loss.
_MAX_FREE_FIT_STEPS = 12
_FREE_FIT_TOLERANCE = 1e-14
# The null model is that fit if its slopes cancel to this fraction.
_INTERCEPT_TOLERANCE = 1e-11
# That fit counts as perfect if its slopes are below this fraction of the null model's.
_PERFECT_FIT_RATIO = 1e-3
# At λ_max, a quadratic term lets the risk fall by at most the null loss divided by this.
_QUADRATIC_DECREASE_DIVISOR = 10
# Keeps the solution at λ_max exactly zero in spite of rounding.
_LAMBDA_MAX_MARGIN = 1e-9


def describe_separation(loss: Loss) -> str:
    if loss.classifies:
        return SEPARABLE_MESSAGE
    return (
        f"{loss.separated_rows} are separable from the others along a direction that no term penalises, so the "
        "coefficients would grow without bound; add a term that covers every feature, such as 'penalty l2'"
    )


def check_feasible(problem: Problem) -> None:
    """Raise `InfeasibleError` if no coefficients satisfy the constraints."""
    restore_feasibility(problem, problem.risk.start())


def check_not_separable(problem: Problem) -> None:
    """Raise an `Error` if a free direction separates the classes.

    Newton's method on the logistic loss of the free directions decides it: a step that moves every margin by less than
    1 yields a dual point that rules separation out, and on separable classes there is no such step.
    """
    _check_targets_not_separable(problem)
    if not problem.risk.loss.classifies or (subspace := FreeSubspace.from_problem(problem)).is_intercept_only:
        return
    asymptotic = problem.risk.loss.asymptotic
    risk = subspace.free_risk if asymptotic else replace(subspace.free_risk, loss=Logistic())
    newton = _create_free_newton(problem, subspace, risk)
    is_observed = risk.weights > 0
    if not _is_diverging(newton, is_observed):
        return
    overlaps = np.abs(risk.slopes(newton.predictions)) > _MAX_SEPARATED_DERIVATIVE * risk.weights
    is_complete = any(is_observed[cells].any() and not overlaps[cells].any() for cells in risk.output_slices)
    if is_complete or asymptotic:  # an asymptotic loss diverges under quasi-complete separation too
        raise Error(SEPARABLE_MESSAGE)


def _check_targets_not_separable(problem: Problem) -> None:
    """Raise an `Error` if a free direction separates targets such as zero counts from the others, by the same test."""
    risk = problem.risk
    is_asymptotic = (risk.weights > 0) & risk.loss.find_asymptotic_targets(risk.y)
    if not is_asymptotic.any():
        return
    for cells in risk.output_slices:  # an output without a positive count is a constant, as a single class is
        is_asymptotic[cells] &= bool(risk.weights[cells] @ (risk.y[cells] > 0))
    if not is_asymptotic.any() or (subspace := FreeSubspace.from_problem(problem)).is_intercept_only:
        return
    if _is_diverging(_create_free_newton(problem, subspace, subspace.free_risk), is_asymptotic):
        raise Error(describe_separation(risk.loss))


def _is_diverging(newton: DampedNewton, cells: Mask) -> bool:
    """Take Newton steps, and return whether each changes a prediction in `cells` by more than the limit."""
    for _ in range(_MAX_SEPARATION_STEPS):
        previous = newton.predictions
        _, length = newton.step(_LINEAR_SOLVE_TOLERANCE, max_length=1.0)
        if is_past_deadline():  # a truncated step decides nothing
            return False
        if np.abs(newton.predictions - previous)[cells].max(initial=0) <= _MAX_CONVERGED_CHANGE * length:
            return False
    return True


def _create_free_newton(problem: Problem, subspace: FreeSubspace, risk: Risk) -> DampedNewton:
    """Return Newton's method over the free directions, with a strong quadratic in place of each nonsmooth atom."""
    terms = []
    for k in subspace.free_operators:
        atom = problem.atoms[k]
        if not isinstance(atom, Quadratic):
            atom = Quadratic(get_covered_rows(problem.pairs[k]) * float(np.median(risk.column_norms) ** 2))
        terms.append(QuadraticTerm(atom))
    return DampedNewton(risk, list(subspace.free_operators.values()), terms, risk.start())


def compute_lambda_max(problem: Problem, term: Collection[int]) -> float:
    """Return λ_max for the pairs at the indices `term`, which are given at strength 1.

    For a norm on independent rows it is the least strength with an image of zero. Otherwise the image is near zero.
    """
    risk = problem.risk
    isolated = isolate_term(problem, term)
    if not isolated.certifiable:
        return float(np.abs(risk.correlate(risk.slopes(risk.predict(risk.start())))).max()) or 1.0
    slopes, duals = repair_duals(
        isolated, Solution.from_coefficients(isolated, risk.start()), _fit_free_directions(isolated)
    )
    # Where the free directions fit the data perfectly, only the null model's gradient has a meaningful scale.
    null_slopes = risk.slopes(risk.null_predictions)
    if np.abs(slopes).sum() < _PERFECT_FIT_RATIO * np.abs(null_slopes).sum():
        slopes = null_slopes
    return compute_dual_strength(isolated, risk.correlate(slopes), duals, risk.null_loss)


def isolate_term(problem: Problem, term: Collection[int]) -> Problem:
    """Return the problem with only the pairs at the indices `term`, and no quadratic's coupling between outputs."""
    isolated = Problem(problem.risk, tuple(problem.pairs[k] for k in term))
    return isolated.with_atoms(replace(a, coupling=None) if isinstance(a, Quadratic) else a for a in isolated.atoms)


def compute_dual_strength(isolated: Problem, gradient: Array, duals: list[Array], null_loss: float) -> float:
    """Return the strength at which norms cancel `gradient`, or quadratics limit the decrease of the risk."""
    FreeSubspace.from_problem(isolated).assign_dual_residual(gradient, duals)
    gauges = [atom.gauge(dual) for atom, dual in zip(isolated.atoms, duals, strict=True)]
    decrease = sum(atom.conjugate(dual) for atom, dual in zip(isolated.atoms, duals, strict=True))
    strength = max(gauges) or (_QUADRATIC_DECREASE_DIVISOR * decrease / null_loss if null_loss else 0.0)
    return strength * (1 + _LAMBDA_MAX_MARGIN) if 0 < strength < np.inf else 1.0


def _fit_free_directions(problem: Problem) -> Array:
    """Return the predictions of an approximate fit over the free directions."""
    risk = problem.risk
    subspace = FreeSubspace.from_problem(problem)
    if not len(subspace.free_indices):
        return np.zeros(len(risk.y))
    if not risk.loss.smooth:
        return risk.predict(risk.start())
    if subspace.is_intercept_only:
        slopes = risk.slopes(risk.null_predictions)
        if all(
            abs(slopes[cells].sum()) <= _INTERCEPT_TOLERANCE * np.abs(slopes[cells]).sum()
            for cells in risk.output_slices
        ):
            return risk.null_predictions
    newton = _create_free_newton(problem, subspace, subspace.free_risk)
    for _ in range(_MAX_FREE_FIT_STEPS):
        if newton.step(_LINEAR_SOLVE_TOLERANCE)[0] <= _FREE_FIT_TOLERANCE * risk.null_loss:
            break
    return newton.predictions
