"""When an iterative method may stop minimizing a quadratic model."""

from math import inf
from typing import NamedTuple

from regdsl_solvers.problem import Problem

# In an approximate solve: the decrease in the last sweep, and the estimated gap, as multiples of tol.
_LAST_DECREASE_MULTIPLE = 0.015
_GAP_MULTIPLE = 5
# Below this many rows or columns, sweeps cost less than the calls around them, so both limits shrink in proportion.
_SMALL_SIZE = 250
# Relative KKT violations up to this bound the error by about this fraction of the penalty, whatever the conditioning.
_MAX_VIOLATION = 0.05


class Tolerance(NamedTuple):
    """A method stops once its steps have shrunk by `accuracy`, or a sweep gains less than `min_progress`.

    On collinear or badly scaled columns, a sweep gains little even far from the optimum. The other two limits do not
    depend on the conditioning, and must hold as well.
    """

    accuracy: float
    min_progress: float = 0.0
    max_gap: float = inf
    # The largest KKT violation of a variable, relative to the slope of its penalty.
    max_violation: float = inf

    @classmethod
    def for_approximation(cls, problem: Problem, value: float, tol: float, accuracy: float) -> Tolerance:
        """Return the tolerance for a model of `problem` at a point of about this `value`."""
        size_factor = min(1, min(problem.risk.design.shape) / _SMALL_SIZE)
        max_error = size_factor * tol * (problem.get_error_scale(value) or 1.0)
        return cls(accuracy, _LAST_DECREASE_MULTIPLE * max_error, _GAP_MULTIPLE * max_error, _MAX_VIOLATION)
