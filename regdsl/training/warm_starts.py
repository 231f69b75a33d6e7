"""Remembers a fold's solutions, so that a search that jumps back can start from a close one."""

from collections import deque
from collections.abc import Collection
from math import dist, inf, log

from regdsl.language.spec import Assignment
from regdsl_solvers.common.arrays import Array

_MAX_SOLUTIONS = 24
_MAX_ENTRIES = 2_000_000
# A solver keeps more than the variables of its latest solution, so another must be closer by this factor.
_MIN_ADVANTAGE = 1.2


class WarmStarts:
    def __init__(self) -> None:
        self._solutions: deque[tuple[Assignment, Array]] = deque(maxlen=_MAX_SOLUTIONS)

    def add(self, assignment: Assignment, coefficients: Array) -> None:
        self._solutions.append((assignment, coefficients))
        if len(self._solutions) * coefficients.size > _MAX_ENTRIES:
            self._solutions.popleft()

    def find_closer(self, assignment: Assignment, strength_names: Collection[str]) -> Array | None:
        """Return the variables of the solution whose strengths are closest to `assignment`, unless it is the latest."""

        def measure(other: Assignment) -> float:
            if any(other[name] != assignment[name] for name in assignment.keys() - strength_names):
                return inf
            return dist(*([log(each[name] or 1e-300) for name in strength_names] for each in (assignment, other)))

        distances = [measure(other) for other, _ in self._solutions]
        if not distances or not _MIN_ADVANTAGE * min(distances) < distances[-1]:
            return None
        return self._solutions[distances.index(min(distances))][1]
