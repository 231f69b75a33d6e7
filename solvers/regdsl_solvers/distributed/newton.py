"""Proximal Newton over blocks of rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from regdsl_solvers.common.arrays import Array, divide_safely, dot
from regdsl_solvers.common.counters import record_operation
from regdsl_solvers.common.errors import Error
from regdsl_solvers.common.termination import Termination
from regdsl_solvers.deadline import is_past_deadline
from regdsl_solvers.distributed.certificate import compute_dual_bound
from regdsl_solvers.distributed.expansion import Expansion, count_factorizations_only
from regdsl_solvers.distributed.risk import BlockRisk
from regdsl_solvers.distributed.stacking import stack_atoms, stack_problem
from regdsl_solvers.distributed.steps import Proposal, StepMethod, select_step_method
from regdsl_solvers.duality.diagnosis import (
    SEPARABLE_MESSAGE,
    compute_dual_strength,
    compute_lambda_max,
    describe_separation,
)
from regdsl_solvers.duality.feasibility import restore_feasibility
from regdsl_solvers.duality.free_subspace import FreeSubspace
from regdsl_solvers.objective.atoms import Atom
from regdsl_solvers.problem import SCALE_FLOOR, Problem, Solution
from regdsl_solvers.routing.pipeline import Pipeline, Result, find_termination

_MAX_ITERATIONS = 60
_MAX_CERTIFICATES = 12
# The relative predicted decrease at which the next certificate is computed shrinks by this factor after each one.
_THRESHOLD_DECAY = 10
# Relative to the objective.
_OBJECTIVE_ROUNDING = 1e-13
# A step with a smaller relative decrease that still diverges follows a separating direction.
_MAX_SEPARATING_DECREASE = 1e-10
# A full step is accepted if it achieves this fraction of the predicted decrease (the Armijo condition).
_SUFFICIENT_DECREASE = 0.01
_STEP_LENGTHS = np.r_[0.5 ** np.arange(1, 5), 0.2 ** np.arange(2, 18)]
# Relative to the mean squares of the columns.
_INITIAL_DAMPING = 1e-10
_MIN_DAMPING = 1e-14
_MAX_DAMPING = 1e3
_DAMPING_DECAY = 30
# At this multiple of an estimate of λ_max, a fit moves only the free directions.
_NULL_STRENGTH_RATIO = 100


class SeparationError(Error):
    """The objective has no minimizer, because an unpenalized direction separates the classes or the zero counts."""


class BlockNewton:
    """A path solver for a distributed risk: damped proximal Newton with a line search.

    One pass sums the loss, gradient and Hessian over the blocks. Moment compression turns those sums into a small
    least-squares subproblem, which a `Pipeline` solves with the problem's own pairs. If the full step decreases the
    objective too little, one pass evaluates a grid of shorter steps and the damping increases. Once the predicted
    decrease is small, one more pass yields the duality gap. A quadratic loss equals its expansion, so `null_expansion`
    serves a whole path without another pass, unless its moments have too few digits.

    The loss must be smooth. `select_step_method` gives the limits on the number of variables.

    Parameters
    ----------
    risk : BlockRisk
        The risk to minimize.
    null_expansion : Expansion
        The expansion of `risk` around the intercept-only model.
    problem : Problem
        The pairs. Its own risk only defines the shape and the intercept.
    solver, tol, repeats
        As for `Pipeline`. `solver` applies to the subproblems.

    References
    ----------
    Lee, Sun and Saunders (2014), "Proximal Newton-type methods for minimizing composite functions", SIAM Journal on
    Optimization 24(3).
    """

    def __init__(
        self, risk: BlockRisk, null_expansion: Expansion, problem: Problem, solver: str, tol: float, repeats: int
    ) -> None:
        self.problem = problem
        self._risk = risk
        self._null_expansion = null_expansion
        self._solver = solver
        self._tol = tol
        self._repeats = repeats
        self._stacked_problem = stack_problem(problem, risk.loss.class_count)
        # The latest expansion, and the point from which the next solve starts.
        self._expansion = null_expansion
        self._start = null_expansion.point

    def start_from(self, coefficients: Array) -> None:
        self._start = coefficients.reshape(self._null_expansion.point.shape)

    def solve(self) -> Result:
        return self.path([self.problem.atoms])[0]

    def path(self, atom_sets: Sequence[Sequence[Atom]]) -> list[Result]:
        """Solve for each set of atoms, each from the solution for the previous one."""
        if self._exact_pipeline is not None:
            with count_factorizations_only():
                results = self._exact_pipeline.path(atom_sets)
        else:
            results = [self._minimize(self._create_problem(atoms)) for atoms in atom_sets]
        record_operation("solves", len(results))
        return [self._unstack_result(result) for result in results]

    def compute_lambda_max(self) -> float:
        """As `diagnosis.compute_lambda_max`, for a problem with one term at strength 1."""
        if self._exact_pipeline is not None:
            return compute_lambda_max(self._exact_pipeline.problem, range(len(self.problem.pairs)))
        problem = self._create_problem(self.problem.atoms)
        null = self._null_expansion
        if not problem.certifiable:
            return float(np.abs(null.gradient).max()) or 1.0

        def compute_strength(expansion: Expansion) -> float:
            duals = list(Solution.from_coefficients(problem, null.point).duals)
            return compute_dual_strength(problem, expansion.gradient.copy(), duals, null.value)

        estimate = compute_strength(null)
        if any(atom.smooth for atom in problem.atoms):
            return estimate
        atoms = [atom.with_strength(_NULL_STRENGTH_RATIO * estimate) for atom in problem.atoms]
        free_fit = self._minimize(problem.with_atoms(atoms))
        return compute_strength(self._risk.expand(free_fit.solution.coefficients)) * (1 + self._tol)

    @cached_property
    def _exact_pipeline(self) -> Pipeline | None:
        """An in-memory pipeline for an equivalent problem, if the loss is quadratic and the full Hessian is known."""
        null = self._null_expansion
        if not self._risk.loss.is_quadratic or len(null.columns) < self.problem.shape[1]:
            return None
        if (risk := null.create_exact_risk(self.problem.risk.intercept)) is None:
            return None
        return Pipeline(replace(self.problem, risk=risk), self._solver, self._tol, self._repeats)

    def _create_problem(self, atoms: Sequence[Atom]) -> Problem:
        return self._stacked_problem.with_atoms(stack_atoms(atoms, self._risk.loss.class_count))

    def _unstack_result(self, result: Result) -> Result:
        point = result.solution.coefficients.reshape(self.problem.shape)
        solution = replace(Solution.from_coefficients(self.problem, point), iterations=self._risk.pass_count)
        return replace(result, solution=solution, solver=f"{result.solver} (distributed)")

    def _minimize(self, problem: Problem) -> Result:
        if is_past_deadline():
            return self._select_best(problem, [])
        method = select_step_method(self._risk, problem)(self._risk, problem, self._solver, self._tol)
        if self._start is not self._expansion.point or len(self._expansion.columns) < len(method.hessian_columns):
            self._expansion = self._risk.expand(self._start, method.hessian_columns)
        damping = _INITIAL_DAMPING
        # A full step squares the relative error, so a decrease below this threshold should end within the tolerance.
        threshold = np.sqrt(self._tol) / _THRESHOLD_DECAY
        results = []
        for _ in range(_MAX_ITERATIONS):
            proposal = method.propose_step(self._expansion, damping * self._risk.mean_squares)
            self._expansion = proposal.expansion
            if is_past_deadline():
                break
            value = _compute_objective(problem, self._expansion)
            if self._risk.loss.asymptotic and value < SCALE_FLOOR * self._null_expansion.value:
                raise SeparationError(SEPARABLE_MESSAGE)
            proposal_value = self._expansion.value + problem.penalty(proposal.point)
            predicted_decrease = value - (proposal_value + proposal.predicted_change)
            if abs(predicted_decrease) <= threshold * self._get_error_scale(proposal_value):
                result, is_diverging = self._certify(problem, proposal, predicted_decrease)
                results.append(result)
                relative_decrease = float(divide_safely(abs(predicted_decrease), self._get_error_scale(value)))
                if is_diverging and relative_decrease <= _MAX_SEPARATING_DECREASE:
                    raise SeparationError(describe_separation(self._risk.loss))
                if (result.converged and not is_diverging) or len(results) == _MAX_CERTIFICATES:
                    break
                threshold = max(min(threshold, relative_decrease) / _THRESHOLD_DECAY, _OBJECTIVE_ROUNDING)
            damping = self._take_step(problem, method, proposal, predicted_decrease, damping)
            if is_past_deadline():
                break
        else:
            results.append(self._certify(problem, proposal, predicted_decrease)[0])
        self._start = self._expansion.point
        return self._select_best(problem, results)

    def _take_step(
        self, problem: Problem, method: StepMethod, proposal: Proposal, predicted_decrease: float, damping: float
    ) -> float:
        """Move to the proposal, or to the best point on the way if it overshoots. Return the next step's damping."""
        current = proposal.expansion
        trial = self._risk.expand(proposal.point, method.hessian_columns)
        value = _compute_objective(problem, current)
        required_decrease = _SUFFICIENT_DECREASE * max(predicted_decrease, 0) - _OBJECTIVE_ROUNDING * value
        if not np.isfinite(value) or _compute_objective(problem, trial) <= value - required_decrease:
            self._expansion = trial
            return max(damping / _DAMPING_DECAY, _MIN_DAMPING)
        step = trial.point - current.point
        penalties = [problem.penalty(current.point + length * step) for length in _STEP_LENGTHS]
        values = self._risk.evaluate_line(current.point, step, _STEP_LENGTHS) + penalties
        length = float(_STEP_LENGTHS[np.argmin(values)])
        self._expansion = self._risk.expand(current.point + length * step, method.hessian_columns)
        # The next damping is the one under which the subproblem's step would have had this length.
        quadratic_term = max(2 * (proposal.predicted_change - dot(current.gradient, step)), 0)
        curvature = float(divide_safely(quadratic_term, dot(self._risk.mean_squares * step, step)))
        return min((curvature + damping) / length - curvature, _MAX_DAMPING)

    def _certify(self, problem: Problem, proposal: Proposal, predicted_decrease: float) -> tuple[Result, bool]:
        """Return the proposal with its gap, and whether it may be diverging along a free direction."""
        point = proposal.point
        gap = None
        is_diverging = False
        if problem.certifiable:
            dual = compute_dual_bound(self._risk, problem, proposal, self._tol)
            value = dual.sums.candidate_value + problem.penalty(point)
            gap = self._compute_gap(value, dual.bound)
            termination = find_termination(gap, self._tol, is_ill_conditioned=dual.is_ill_conditioned)
            is_diverging = dual.sums.is_diverging and not FreeSubspace.from_problem(self.problem).is_intercept_only
        else:
            value = self._risk.evaluate(point) + problem.penalty(point)
            termination = find_termination(abs(predicted_decrease), self._tol * self._get_error_scale(value))
        objective = value + proposal.expansion.saturated_loss
        return Result(Solution(point, ()), objective, gap, termination, proposal.solver), is_diverging

    def _select_best(self, problem: Problem, results: Sequence[Result]) -> Result:
        """Return a converged result, else the feasible point of lowest objective, the null model included."""
        if converged := [result for result in results if result.converged]:
            return min(converged, key=lambda result: result.gap or 0.0)
        if not np.isfinite(problem.penalty(self._expansion.point)):
            self._expansion = self._risk.expand(restore_feasibility(problem, self._expansion.point))
        uncertified = [self._create_uncertified_result(problem, e) for e in (self._expansion, self._null_expansion)]
        candidates = [*results, *uncertified]
        best = min(candidates, key=lambda result: result.objective)
        # A gap also holds for every point of lower objective.
        gap = min((result.gap for result in candidates if result.gap is not None), default=None)
        is_ill_conditioned = any(result.termination is Termination.ILL_CONDITIONED for result in results)
        termination = find_termination(np.inf if gap is None else gap, self._tol, is_ill_conditioned=is_ill_conditioned)
        return replace(best, gap=gap, termination=termination)

    def _create_uncertified_result(self, problem: Problem, expansion: Expansion) -> Result:
        value = _compute_objective(problem, expansion)
        gap = self._compute_gap(value, 0.0) if problem.certifiable else None
        objective = value + expansion.saturated_loss
        return Result(Solution(expansion.point, ()), objective, gap, Termination.STALLED, self._solver)

    def _compute_gap(self, value: float, bound: float) -> float:
        if not np.isfinite(value):
            return np.inf
        return float(divide_safely(max(value - bound, 0), self._get_error_scale(value)))

    def _get_error_scale(self, value: float) -> float:
        return max(value, SCALE_FLOOR * self._null_expansion.value)


def _compute_objective(problem: Problem, expansion: Expansion) -> float:
    """Return the objective at the expansion's point, minus the saturated loss."""
    return expansion.value + problem.penalty(expansion.point)
