"""Warm starts along a path: extrapolation from the last solutions, and continuation from a distant one."""

from collections import deque
from collections.abc import Iterator
from itertools import pairwise, takewhile
from math import prod

from regdsl_solvers.common.arrays import Array
from regdsl_solvers.methods.separable import SeparablePenalty

_CONTINUATION_RATIO = 0.35
_MIN_CONTINUATION_FACTOR = 1.3
_MAX_CONTINUATION_STEPS = 30


class PathHistory:
    def __init__(self) -> None:
        self._strengths: deque[float] = deque(maxlen=3)
        self._points: deque[Array] = deque(maxlen=3)

    def append(self, penalty: SeparablePenalty, point: Array) -> None:
        self._strengths.append(penalty.strength)
        self._points.append(point)

    def clear(self) -> None:
        self._strengths.clear()
        self._points.clear()

    def extrapolate(self, penalty: SeparablePenalty) -> Array | None:
        """Return the polynomial through the last solutions at `penalty`, if their strengths lead evenly to it."""
        from regdsl_solvers.kernels.extrapolation import extrapolate_path

        strengths = self._strengths
        steps = [stronger - weaker for stronger, weaker in pairwise([*strengths, penalty.strength])]
        if len(steps) < 2 or min(steps) <= 0 or steps[-1] > 2 * min(steps):
            return None
        weights = [
            float(prod((penalty.strength - other) / (own - other) for other in strengths if other != own))
            for own in strengths
        ]
        return penalty.clip(extrapolate_path(tuple(self._points), tuple(weights), penalty.l1))


def iter_continuation_factors(factor: float) -> Iterator[float]:
    """Yield the multiples of the thresholds through which to reach 1 from `factor`. They keep every support small."""
    factors = (factor * _CONTINUATION_RATIO**count for count in range(1, _MAX_CONTINUATION_STEPS))
    return takewhile(lambda each: each > _MIN_CONTINUATION_FACTOR, factors)
