"""The interface between the router and a solver."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import ClassVar

import numpy as np

from regdsl_solvers.deadline import SolverTimeoutError, is_past_deadline
from regdsl_solvers.problem import Problem, Solution
from regdsl_solvers.threads import map_threads

# Below this many multiplications in a pass, an output's solve is mostly Python code, which threads do not speed up.
_MIN_THREADED_COST = 300_000


@dataclass(frozen=True)
class Estimate:
    """The resources that a solve needs. Only CVXPY and users' solvers give a time; the rule table ranks the others."""

    seconds: float = np.inf
    bytes: float = 0.0


class Solver(ABC):
    name: str
    # Whether independent outputs are solved separately.
    one_output_at_a_time: ClassVar[bool] = False
    # A variant for cross-validation folds, whose solutions are not certified. It stops once its own estimate of the
    # relative objective error, `Solution.residual`, is within tol, and it sets `Solution.value`.
    approximation: Solver | None = None

    @abstractmethod
    def estimate(self, problem: Problem) -> Estimate | str:
        """Return the resources that solving `problem` needs, or the reason that this solver rejects it."""

    def prepare(self, problem: Problem) -> None:  # noqa: B027
        """Cache on the design, using all cores, what the folds of `problem` would otherwise wait for."""

    @abstractmethod
    def solve(self, problem: Problem, tol: float, start: Solution | None) -> Solution:
        """Return a solution whose relative error should be at most `tol`. The pipeline certifies it."""

    def path(self, problems: Sequence[Problem], tol: float, start: Solution | None) -> list[Solution]:
        """Solve problems that differ only in their atoms, each warm-started from the previous solution.

        At the deadline it returns the solutions so far, of which the last may be unfinished.
        """
        solutions = []
        with suppress(SolverTimeoutError):
            for problem in iterate_until_deadline(problems):
                start = self.solve(problem, tol, start)
                solutions.append(start)
        return solutions


def iterate_until_deadline(problems: Sequence[Problem]) -> Iterator[Problem]:
    return takewhile(lambda _: not is_past_deadline(), problems)


def run_solver(solver: Solver, problems: Sequence[Problem], tol: float, start: Solution | None) -> list[Solution]:
    """Return the solutions of the leading problems: all of them, unless the deadline passes."""
    risk = problems[0].risk
    if risk.output_count == 1 or not solver.one_output_at_a_time or problems[0].joins_outputs:
        return solver.path(problems, tol, start)
    initial = start or Solution.from_coefficients(problems[0], risk.start())

    def solve_output(output: int) -> list[Solution]:
        output_start = Solution(
            initial.coefficients[output : output + 1],
            tuple(dual[output : output + 1] for dual in initial.duals),
            None if initial.slopes is None else initial.slopes[risk.output_slices[output]],
        )
        if is_past_deadline():
            return [output_start]
        output_risk = risk.select_output(output)
        output_problems = [Problem(output_risk, each.pairs) for each in problems]
        return solver.path(output_problems, tol, start and output_start) or [output_start]

    map_outputs = map_threads if risk.product_cost >= _MIN_THREADED_COST * risk.output_count else map
    by_output = list(map_outputs(solve_output, range(risk.output_count)))
    count = max(map(len, by_output))
    padded = [path + [replace(path[-1], residual=np.inf)] * (count - len(path)) for path in by_output]
    return [_stack_outputs(parts) for parts in zip(*padded, strict=True)]


def _stack_outputs(parts: Sequence[Solution]) -> Solution:
    slopes = [part.slopes for part in parts if part.slopes is not None]
    values = [part.value for part in parts if part.value is not None]
    return Solution(
        np.vstack([part.coefficients for part in parts]),
        tuple(np.vstack(duals) for duals in zip(*(part.duals for part in parts), strict=True)),
        np.concatenate(slopes) if len(slopes) == len(parts) else None,
        sum(part.iterations for part in parts),
        max(part.residual for part in parts),
        sum(values) if len(values) == len(parts) else None,
    )
