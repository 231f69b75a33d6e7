"""Extrapolates the solutions of a path."""

import numpy as np

from regdsl_solvers.common.arrays import Array
from regdsl_solvers.kernels.jit import compile_kernel


@compile_kernel
def extrapolate_path(points: tuple[Array, ...], weights: tuple[float, ...], l1: Array) -> Array:
    """Return the weighted sum of `points`, of which the last is the latest.

    The path is not smooth where a coefficient has just left 0, or is about to reach it under an l1 weight.
    """
    latest = points[-1]
    guess = np.zeros(latest.shape)
    for output, j in np.ndindex(latest.shape):
        if latest[output, j] == 0:
            continue
        total = 0.0
        is_smooth = True
        for k in range(len(points)):
            total += weights[k] * float(points[k][output, j])
            is_smooth &= points[k][output, j] != 0
        if not is_smooth:
            guess[output, j] = latest[output, j]
        elif l1[j] == 0 or total * latest[output, j] > 0:
            guess[output, j] = total
    return guess
