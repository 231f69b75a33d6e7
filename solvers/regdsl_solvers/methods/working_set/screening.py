"""Follows a path approximately, by coordinate descent on a float32 copy of all columns."""

from collections.abc import Sequence

import numpy as np

from regdsl_solvers.common.arrays import Array
from regdsl_solvers.deadline import is_past_deadline
from regdsl_solvers.methods.separable import SeparablePenalty, is_separable
from regdsl_solvers.methods.working_set.coordinate_descent import create_partition
from regdsl_solvers.methods.working_set.history import PathHistory, iter_continuation_factors
from regdsl_solvers.methods.working_set.models import ModelBuilder
from regdsl_solvers.methods.working_set.proximal_newton import Objective, ProximalNewton
from regdsl_solvers.objective.packed_columns import PackedColumns
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.problem import Problem, Solution

# Beyond this many sweeps in one step, the columns are so collinear that a Gram matrix is faster.
_MAX_SWEEPS = 150
# The groups' Hessians may always have this many entries in all.
_MAX_GRAM_ENTRIES = 10_000_000


class ScreeningFollower:
    """Each Newton step makes one pass over all columns, which selects those that coordinate descent visits.

    No column is copied for a fold, and a step takes few calls, so that folds in threads rarely wait for each other.
    """

    def __init__(self, risk: Risk, penalty: SeparablePenalty) -> None:
        self._models = ModelBuilder(risk, penalty, sweep_limit=_MAX_SWEEPS)
        self._objective = Objective(risk, self._models.packed_columns, penalty)
        self._newton = ProximalNewton(risk, self._models)
        self._history = PathHistory()
        self._latest = self._objective.evaluate(risk.start(), risk.start_predictions)
        # None if `_latest` is not a solution.
        self._latest_strength: float | None = None
        self._move_to(penalty.clip(self._latest.point))

    @classmethod
    def find(cls, problem: Problem) -> ScreeningFollower | None:
        """Return the follower of the paths through `problem`, which is cached on its risk, unless it does not apply."""
        risk = problem.risk
        key = (cls, *(pair.operator for pair in problem.pairs))
        if key not in risk.cache:
            risk.cache[key] = cls(risk, SeparablePenalty.from_problem(problem)) if cls.accepts(problem) else None
        follower: ScreeningFollower | None = risk.cache[key]
        return follower

    @staticmethod
    def accepts(problem: Problem) -> bool:
        risk = problem.risk
        if not risk.loss.smooth or risk.loss.couples_rows or risk.is_cached("gram"):
            return False
        if not (all(map(is_separable, problem.pairs)) and PackedColumns.accepts(risk)):
            return False
        penalty = SeparablePenalty.from_problem(problem)
        # The stopping rule measures KKT violations against the penalty, so every feature must have one.
        is_unpenalized = (penalty.thresholds == 0) & (penalty.ridge == 0) & (np.arange(risk.shape[1]) != risk.intercept)
        gram_size = risk.output_count * create_partition(penalty).gram_starts[-1]
        is_compact = gram_size <= max(risk.product_cost, _MAX_GRAM_ENTRIES)
        return bool(is_compact and not is_unpenalized.any() and not risk.has_offset_column)

    def follow(self, problems: Sequence[Problem], tol: float, start: Solution | None) -> list[Solution]:
        """Return the solutions of the leading problems, up to the first on which coordinate descent stalls."""
        if start is not None and not self._models.has_stalled:
            self._move_to(self._objective.penalty.clip(start.coefficients))
        solutions = []
        for problem in problems:
            if self._models.has_stalled or not (solution := self._solve(problem, tol)).residual <= tol:
                break
            solutions.append(solution)
        return solutions

    def _move_to(self, point: Array) -> None:
        """Continue from `point`, unless that is the latest solution but for the rounding of a rewrite."""
        latest = self._latest
        if point is latest.point or np.abs(point - latest.point).max() <= 1e-9 * np.abs(latest.point).max():
            return
        self._latest = self._objective.move(latest, point)
        self._latest_strength = None
        self._history.clear()

    def _solve(self, problem: Problem, tol: float) -> Solution:
        penalty = SeparablePenalty.from_problem(problem)
        objective = self._objective._replace(penalty=penalty)
        self._run_continuation(objective)
        current = objective.update_penalty(self._latest)
        if (guess := self._history.extrapolate(penalty)) is not None:
            guessed = objective.move(current, guess)
            current = guessed if guessed.value <= current.value else current
        self._latest, error = self._newton.approximate(problem, objective, current, tol)
        self._latest_strength = penalty.strength
        point = self._latest.point
        self._history.append(penalty, point)
        duals = Solution.from_coefficients(problem, point).duals
        return Solution(point, duals, None, self._newton.step_count, error, self._latest.value)

    def _run_continuation(self, objective: Objective) -> None:
        """If the latest point is optimal for much higher thresholds, take one step at each of falling thresholds."""
        penalty = objective.penalty
        if not penalty.strength:
            return
        if self._latest_strength is None:
            factor = penalty.find_threshold_factor(self._latest.point, objective.get_gradient(self._latest))
        else:
            factor = self._latest_strength / penalty.strength
        for multiple in iter_continuation_factors(factor):
            if is_past_deadline():
                return
            intermediate = objective._replace(penalty=penalty.scale_thresholds(multiple))
            self._latest = self._newton.take_continuation_step(intermediate, intermediate.update_penalty(self._latest))
