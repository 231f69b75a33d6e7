"""Follows a path of strengths with a working set."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat, takewhile

import numpy as np

from regdsl_solvers.common.arrays import Array, Mask
from regdsl_solvers.common.costs import CALL_SECONDS, FLOP_SECONDS
from regdsl_solvers.deadline import is_past_deadline
from regdsl_solvers.methods.separable import SeparablePenalty, is_separable
from regdsl_solvers.methods.working_set.history import PathHistory, iter_continuation_factors
from regdsl_solvers.methods.working_set.subproblem import Subproblem
from regdsl_solvers.problem import Problem, Solution

# Continuation goes on while the violators outside the working set exceed this fraction of the support.
_MAX_VIOLATOR_FRACTION = 0.25
_MAX_FINAL_STEPS = 25
# The working set may always gain this many columns, or with an exact model this fraction of all.
_MIN_NEW_COLUMNS = 60
_MIN_NEW_FRACTION = 1 / 80
# Bounds beside a ridge leave a large support, which may enter up to this many columns at a time.
_MAX_NEW_BOUNDED_COLUMNS = 2000
# A column enters above the first KKT score, and stays during the repairs of a batch above the second.
_ENTRY_SCORE = 0.9
_RETENTION_SCORE = 0.5
# The most problems that share one KKT check, and that share a working set of all columns.
_MAX_BATCH_SIZE = 16
_MAX_RUN_LENGTH = 200
# Every column is taken at once up to this width, if their Gram matrix costs fewer calls per problem than this.
_MAX_FULL_WIDTH = 1000
_FULL_GRAM_CALLS = 20
# A KKT check is worth sharing above this many multiplications, or at this ratio of all columns to the support.
_COSTLY_CHECK_PRODUCTS = 4e6
_COSTLY_CHECK_RATIO = 10
# The gradient is assumed to keep this fraction of its trend along the path, within this relative margin.
_TREND_FRACTION = 0.6
_TREND_MARGIN = 1.15
_GRADIENT_ROUNDING = 1e-13
_MAX_ROUNDS = 100


@dataclass(frozen=True)
class _Lookahead:
    # A batch extends down to this fraction of its first strength, and its working set grows by this multiple.
    reach: float
    growth: float


# Spare columns cost an exact model little, so it looks further ahead.
_EXACT_LOOKAHEAD = _Lookahead(reach=0.6, growth=1.0)
_NEWTON_LOOKAHEAD = _Lookahead(reach=0.72, growth=0.6)


@dataclass(eq=False)
class _Stage:
    """One problem of a path, with the best solution so far and the smooth part's gradient there over all columns."""

    problem: Problem
    penalty: SeparablePenalty
    solution: Solution = field(init=False)
    gradient: Array = field(init=False)

    @classmethod
    def from_problem(cls, problem: Problem) -> _Stage:
        return cls(problem, SeparablePenalty.from_problem(problem))

    def set_solution(self, solution: Solution, risk_gradient: Array) -> None:
        self.solution = solution
        self.gradient = risk_gradient
        for pair in self.problem.pairs:
            if pair.smooth and not is_separable(pair):
                self.gradient = self.gradient + pair.gradient(solution.coefficients)

    def compute_kkt_scores(self, penalty: SeparablePenalty) -> Array:
        gradient = self.gradient
        if penalty.box is not None and (slopes := self.solution.slopes) is not None:
            # A bound has no threshold below which rounding errors would count as 0.
            rounding = _GRADIENT_ROUNDING * self.problem.risk.column_norms * np.abs(slopes).sum()
            gradient = gradient * (np.abs(gradient) > rounding)
        return penalty.compute_kkt_scores(gradient)

    def get_risk_value(self) -> float:
        """Return the risk at the solution, if there are no other terms than `penalty`."""
        if self.solution.value is None:
            return self.problem.risk.value(self.problem.risk.predict(self.solution.coefficients))
        return self.solution.value - self.penalty.value(self.solution.coefficients)


class PathFollower:
    """Solves a path in batches. Each batch shares a working set, and a pass over all columns that checks it."""

    def __init__(self, problem: Problem, start: Solution | None, *, is_approximate: bool) -> None:
        self._risk = risk = problem.risk
        self._is_approximate = is_approximate
        self._latest = first = _Stage.from_problem(problem)
        self._previous: _Stage | None = None
        self._history = PathHistory()
        self._subproblem = Subproblem(problem, first.penalty, is_approximate=is_approximate)
        point = first.penalty.clip(start.coefficients if start else risk.start())
        if start is not None and start.slopes is not None and not risk.loss.smooth:
            first.set_solution(Solution(point, (), start.slopes), risk.correlate(start.slopes))
        else:
            is_null = start is None and first.penalty.box is None
            predictions = risk.start_predictions if is_null else risk.predict(point)
            slopes = risk.slopes(predictions)
            solution = Solution(point, (), slopes, value=risk.value(predictions) + first.penalty.value(point))
            first.set_solution(solution, risk.null_gradient if is_null else risk.correlate(slopes))
        self._min_new_columns = _MIN_NEW_COLUMNS
        if self._subproblem.may_be_exact:
            self._min_new_columns = max(_MIN_NEW_COLUMNS, int(_MIN_NEW_FRACTION * risk.shape[1]))
        # A nonsmooth loss is solved in the dimension of the rows, unless a quadratic term couples the columns.
        self._solves_in_rows = not risk.loss.smooth and all(map(is_separable, problem.pairs))

    @property
    def copied_entry_count(self) -> int:
        return self._subproblem.copied_entry_count

    def is_at(self, start: Solution | None) -> bool:
        """Return whether `start` is the latest solution, but for the rounding of a rewrite and its inverse."""
        latest = self._latest.solution.coefficients
        return start is not None and bool(np.abs(start.coefficients - latest).max() <= 1e-9 * np.abs(latest).max())

    def advance(self, problems: Sequence[Problem], tol: float) -> list[Solution]:
        """Solve the first problem, and as many of the following as can share its working set."""
        stages = [_Stage.from_problem(problems[0])]
        if self._takes_all_columns(len(problems)):
            stages += map(_Stage.from_problem, problems[1:_MAX_RUN_LENGTH])
            self._load(np.ones(self._risk.shape[1], dtype=bool), stages[0].penalty)
        else:
            self._run_continuation(stages[0], tol)
            lookahead = _EXACT_LOOKAHEAD if self._subproblem.may_be_exact else _NEWTON_LOOKAHEAD
            stages += self._find_batch(problems[1:_MAX_BATCH_SIZE], stages[0].penalty.strength, lookahead.reach)
            scores = self._predict_kkt_scores(stages[-1].penalty)
            self._select_columns([self._latest], scores, stages[0].penalty, lookahead.growth)
        pending = stages
        for round_index in range(_MAX_ROUNDS):
            had_stalled = self._subproblem.has_stalled
            self._solve_stages(pending, tol, is_first_round=round_index == 0)
            needs_repeat = self._subproblem.has_stalled and not had_stalled
            is_outside = np.ones(self._risk.shape[1], dtype=bool)
            is_outside[self._subproblem.columns] = False
            if not (is_outside.any() or needs_repeat):
                break
            stage_scores = {stage: stage.compute_kkt_scores(stage.penalty) for stage in pending}
            if not needs_repeat:
                pending = [stage for stage in pending if (stage_scores[stage][is_outside] > 1 + tol / 10).any()]
            if not pending or is_past_deadline():
                break
            scores = np.array([stage_scores[stage] for stage in pending]).max(axis=0)
            self._select_columns(pending, scores, stages[0].penalty, 1.0, ~is_outside & (scores > _RETENTION_SCORE))
        self._previous = stages[-2] if len(stages) > 1 else None
        self._latest = stages[-1]
        return [self._finish(stage, tol) for stage in stages]

    def _finish(self, stage: _Stage, tol: float) -> Solution:
        solution = stage.solution
        if self._is_approximate and solution.residual <= tol:
            return replace(solution, duals=Solution.from_coefficients(stage.problem, solution.coefficients).duals)
        return replace(
            solution, duals=stage.penalty.compute_duals(stage.problem, solution.coefficients, stage.gradient)
        )

    def _solve_stages(self, stages: Sequence[_Stage], tol: float, *, is_first_round: bool) -> None:
        subproblem = self._subproblem
        if subproblem.is_exact and (self._is_approximate or len(stages) > 1):
            self._follow_exactly(stages, self._latest if is_first_round else stages[0], tol)
            return
        start = self._latest.solution
        for stage in stages:
            if is_first_round:
                guess = self._history.extrapolate(stage.penalty) if self._risk.loss.smooth else None
                start = stage.solution = subproblem.solve(stage.problem, stage.penalty, start, tol, guess=guess)
                self._history.append(stage.penalty, start.coefficients)
            else:
                stage.solution = subproblem.solve(stage.problem, stage.penalty, stage.solution, tol)
        gradients = self._risk.correlate(np.array([stage.solution.slopes for stage in stages]))
        for stage, gradient in zip(stages, gradients, strict=True):
            stage.set_solution(stage.solution, gradient)

    def _follow_exactly(self, stages: Sequence[_Stage], origin: _Stage, tol: float) -> None:
        subproblem = self._subproblem
        penalties = [stage.penalty for stage in stages]
        solutions, gradients = subproblem.follow_path(
            origin.problem, penalties, origin.solution, origin.get_risk_value(), origin.gradient, tol
        )
        all_slopes: Sequence[Array | None] = [None] * len(stages)
        if len(subproblem.columns) == self._risk.shape[1]:
            gradients = gradients[..., np.argsort(subproblem.columns)]
        else:
            slopes = subproblem.compute_slopes(solutions)
            gradients = self._risk.correlate(slopes)
            all_slopes = list(slopes)
        for stage, solution, own_slopes, gradient in zip(stages, solutions, all_slopes, gradients, strict=True):
            stage.set_solution(replace(solution, slopes=own_slopes), gradient)
        self._history.clear()

    def _predict_kkt_scores(self, penalty: SeparablePenalty) -> Array:
        latest = self._latest
        previous = self._previous
        if previous is None or previous.penalty.strength <= latest.penalty.strength:
            return latest.compute_kkt_scores(penalty)
        distance = (latest.penalty.strength - penalty.strength) / (previous.penalty.strength - latest.penalty.strength)
        gradient = latest.gradient + _TREND_FRACTION * distance * (latest.gradient - previous.gradient)
        return _TREND_MARGIN * penalty.compute_kkt_scores(gradient)

    def _takes_all_columns(self, problem_count: int) -> bool:
        """Return whether solving on all columns costs less than selecting among them for each problem."""
        row_count, width = self._risk.design.shape
        if not self._subproblem.may_be_exact:
            return width <= _MIN_NEW_COLUMNS and problem_count > 1 and self._risk.loss.smooth
        is_cheap = row_count * width**2 * FLOP_SECONDS <= _FULL_GRAM_CALLS * CALL_SECONDS * problem_count
        return self._risk.is_cached("gram") or (problem_count > 1 and width <= _MAX_FULL_WIDTH and is_cheap)

    def _find_batch(self, problems: Sequence[Problem], strength: float, reach: float) -> list[_Stage]:
        """Return the stages of the leading `problems` whose strengths lie between reach·strength and strength."""
        support_size = np.count_nonzero(self._latest.solution.coefficients.any(axis=0))
        is_check_costly = (
            self._risk.shape[1] > _COSTLY_CHECK_RATIO * (support_size + _MIN_NEW_COLUMNS)
            or self._risk.product_cost > _COSTLY_CHECK_PRODUCTS
        )
        if not (self._risk.loss.smooth and (is_check_costly or self._subproblem.may_be_exact)):
            return []
        stages = map(_Stage.from_problem, problems)
        return list(takewhile(lambda stage: reach * strength <= stage.penalty.strength <= strength, stages))

    def _run_continuation(self, stage: _Stage, tol: float) -> None:
        """If the latest point is far from optimal for `stage`, take one Newton step at each of falling thresholds."""
        is_penalized = (stage.penalty.thresholds > 0) & ~stage.penalty.unpenalized_mask
        factor = stage.penalty.find_threshold_factor(self._latest.solution.coefficients, self._latest.gradient)
        if not self._risk.loss.smooth or factor <= 2:
            return
        for multiple in chain(iter_continuation_factors(factor), repeat(1.0, _MAX_FINAL_STEPS)):
            if multiple == 1:
                is_violator = is_penalized & (self._latest.compute_kkt_scores(stage.penalty) > 1)
                is_violator[self._subproblem.columns] = False
                support_size = np.count_nonzero(self._latest.solution.coefficients.any(axis=0))
                if np.count_nonzero(is_violator) <= _MAX_VIOLATOR_FRACTION * (support_size + _MIN_NEW_COLUMNS):
                    return
            if is_past_deadline():
                return
            intermediate = _Stage(stage.problem, stage.penalty.scale_thresholds(multiple))
            self._select_columns(
                [self._latest], self._latest.compute_kkt_scores(intermediate.penalty), intermediate.penalty, 1.0
            )
            solution = self._subproblem.solve(
                intermediate.problem, intermediate.penalty, self._latest.solution, tol, is_continuation=True
            )
            assert solution.slopes is not None
            intermediate.set_solution(solution, self._risk.correlate(solution.slopes))
            self._latest = intermediate
            self._previous = None
            self._history.clear()

    def _select_columns(
        self, solved: Sequence[_Stage], scores: Array, penalty: SeparablePenalty, growth: float,
        is_retained: Mask | bool = False,
    ) -> None:  # fmt: skip
        """Load the supports of the `solved` stages, and up to `growth` times as many columns of high KKT score."""
        is_selected = np.any([stage.solution.coefficients for stage in solved], axis=(0, 1)) | penalty.unpenalized_mask
        capacity = max(self._min_new_columns, int(growth * np.count_nonzero(is_selected)))
        is_selected |= is_retained
        candidates = np.flatnonzero((scores > _ENTRY_SCORE) & ~is_selected)
        if not penalty.strength and penalty.ridge.any():
            capacity = max(capacity, min(len(candidates), _MAX_NEW_BOUNDED_COLUMNS))
        if self._solves_in_rows and len(is_selected) / 6 <= self._risk.design.shape[0] < len(candidates):
            is_selected[:] = True  # the support will be large, and each round would start cold
        if len(candidates) > capacity:
            candidates = candidates[np.argpartition(-scores[candidates], capacity)[:capacity]]
        is_selected[candidates] = True
        is_selected[0] |= not is_selected.any()
        self._load(is_selected, penalty)

    def _load(self, is_selected: Mask, penalty: SeparablePenalty) -> None:
        """Make the working set include the selected columns and their groups, and few others."""
        if (groups := penalty.groups) is not None:
            is_selected = np.bincount(groups.ids, is_selected)[groups.ids] > 0
        loaded = self._subproblem.columns
        count = np.count_nonzero(is_selected)
        if np.count_nonzero(is_selected[loaded]) < count or len(loaded) > 2 * count + self._min_new_columns:
            self._subproblem.load(np.flatnonzero(is_selected))
