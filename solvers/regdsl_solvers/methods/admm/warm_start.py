"""Warm starts along a path of strengths."""

from collections import deque

import numpy as np

from regdsl_solvers.common.arrays import Array, dot
from regdsl_solvers.problem import Problem, Solution

# The fraction of a linear extrapolation in the logarithms of the strengths that is taken.
_EXTRAPOLATION_FRACTION = 0.8
# Three problems lie on one path if the second step differs from the first by at most this fraction.
_MAX_STEP_MISMATCH = 0.1


class PathHistory:
    """The last two solutions of problems that differ only in their strengths."""

    def __init__(self) -> None:
        self._entries: deque[tuple[Array, Solution]] = deque(maxlen=2)

    def append(self, problem: Problem, solution: Solution) -> None:
        self._entries.append((_measure_strengths(problem), solution))

    def extrapolate(self, problem: Problem, start: Solution) -> Solution:
        """If `start` is the last solution, scale its duals to `problem`, and extrapolate if the steps are equal."""
        if not self._entries or not np.array_equal(start.coefficients, self._entries[-1][1].coefficients):
            return start
        strengths = _measure_strengths(problem)
        first_strengths, first = self._entries[0]
        last_strengths, last = self._entries[-1]
        step = np.log(strengths / last_strengths)
        mismatch = step - np.log(last_strengths / first_strengths)
        is_even = dot(mismatch, mismatch) <= _MAX_STEP_MISMATCH**2 * dot(step, step)
        weight = _EXTRAPOLATION_FRACTION if is_even else 0.0
        duals = tuple(
            strengths[k]
            * ((1 + weight) * last.duals[k] / last_strengths[k] - weight * first.duals[k] / first_strengths[k])
            for k in range(len(strengths))
        )
        return Solution((1 + weight) * last.coefficients - weight * first.coefficients, duals, last.slopes)


def _measure_strengths(problem: Problem) -> Array:
    """Return a positive number for each pair that is proportional to its strength."""
    return np.array(
        [
            1.0 if atom.is_constraint else atom.value(np.ones((problem.shape[0], pair.operator.shape[0]))) or 1.0
            for atom, pair in zip(problem.atoms, problem.pairs, strict=True)
        ]
    )
