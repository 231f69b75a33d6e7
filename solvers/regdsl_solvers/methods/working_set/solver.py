"""The working-set solver, as the router sees it."""

from collections.abc import Sequence

import numpy as np

from regdsl_solvers.deadline import is_past_deadline
from regdsl_solvers.methods.base import Estimate, Solver
from regdsl_solvers.methods.separable import SeparablePenalty, is_separable
from regdsl_solvers.methods.working_set.path import PathFollower
from regdsl_solvers.methods.working_set.screening import ScreeningFollower
from regdsl_solvers.objective.atoms import Box, Groups
from regdsl_solvers.objective.packed_columns import PackedColumns
from regdsl_solvers.problem import Problem, Solution

_BYTES_PER_VARIABLE = 100.0
# The working set is assumed to hold this fraction of min(rows, columns), in three copies.
_SUPPORT_FRACTION = 0.1
# Each fold may keep this many entries of its columns between calls, or this fraction of the data.
_MAX_KEPT_ENTRIES = 2_000_000
_MAX_KEPT_FRACTION = 0.1
_PRESOLVE_TOLERANCE = 1e-5


class WorkingSet(Solver):
    """Solves on the columns that are likely to be nonzero, checks the KKT conditions of the others, and repeats.

    Every nonsmooth term must separate over coefficients or disjoint groups. Along a path, the previous gradients
    predict the next support, as in the strong rules of Tibshirani et al. (2012), and several strengths share one check.
    The approximation starts with `ScreeningFollower`, and takes over from it if the columns are too collinear.
    """

    name = "working_set"
    one_output_at_a_time = True

    def __init__(self, *, is_approximate: bool = False) -> None:
        self._is_approximate = is_approximate
        self.approximation = None if is_approximate else WorkingSet(is_approximate=True)

    def estimate(self, problem: Problem) -> Estimate | str:
        nonsmooth = [pair for pair in problem.pairs if not pair.smooth]
        if not nonsmooth:
            return "no term or requirement makes zeros"
        if not all(map(is_separable, nonsmooth)):
            return "a term or requirement does not separate over coefficients or disjoint groups"
        if any(sum(isinstance(pair.atom, atom_type) for pair in nonsmooth) > 1 for atom_type in (Groups, Box)):
            return "two terms have groups, or two requirements have bounds"
        penalty = SeparablePenalty.from_problem(problem)
        if penalty.groups is not None:
            if penalty.box is not None and not penalty.box.is_interval_support:
                return "groups do not combine with bounds other than zero"
            group_ridges = np.zeros(len(penalty.groups.weights))
            group_ridges[penalty.groups.ids] = penalty.ridge
            if (group_ridges[penalty.groups.ids] != penalty.ridge).any():
                return "the l2 weights differ within a group"
        design = problem.risk.design
        cached_entries = 0 if design.is_sparse else design.shape[0] * _SUPPORT_FRACTION * min(design.shape)
        return Estimate(bytes=_BYTES_PER_VARIABLE * np.prod(problem.shape) + 3 * 8 * cached_entries)

    def prepare(self, problem: Problem) -> None:
        if ScreeningFollower.accepts(problem):
            PackedColumns(problem.risk)

    def solve(self, problem: Problem, tol: float, start: Solution | None) -> Solution:
        return self._create_follower(problem, start).advance([problem], tol)[0]

    def path(self, problems: Sequence[Problem], tol: float, start: Solution | None) -> list[Solution]:
        solutions = []
        # After tuning, the folds' copy of the columns also finds the support of the final fit at a low cost.
        is_presolved = (
            not self._is_approximate and tol < _PRESOLVE_TOLERANCE and PackedColumns.is_cached(problems[0].risk)
        )
        if (self._is_approximate or is_presolved) and (screening := ScreeningFollower.find(problems[0])):
            if is_presolved:
                start = next(iter(screening.follow(problems[:1], _PRESOLVE_TOLERANCE, start)), start)
            else:
                solutions = screening.follow(problems, tol, start)
        if len(solutions) < len(problems) and not is_past_deadline():
            solutions += self._follow(problems[len(solutions) :], tol, solutions[-1] if solutions else start)
        return solutions

    def _follow(self, problems: Sequence[Problem], tol: float, start: Solution | None) -> list[Solution]:
        # An approximate path keeps its follower between calls, with its columns and factor, unless those are large.
        risk = problems[0].risk
        key = (PathFollower, *(pair.operator for pair in problems[0].pairs))
        follower: PathFollower | None = risk.cache.pop(key, None) if self._is_approximate else None
        if follower is None or not follower.is_at(start):
            follower = self._create_follower(problems[0], start)
        solutions: list[Solution] = []
        while len(solutions) < len(problems) and not is_past_deadline():
            solutions += follower.advance(problems[len(solutions) :], tol)
        max_entries = max(_MAX_KEPT_ENTRIES, _MAX_KEPT_FRACTION * risk.design.product_cost)
        if self._is_approximate and follower.copied_entry_count <= max_entries:
            risk.cache[key] = follower
        return solutions

    def _create_follower(self, problem: Problem, start: Solution | None) -> PathFollower:
        return PathFollower(problem, start, is_approximate=self._is_approximate)
