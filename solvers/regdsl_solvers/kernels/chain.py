"""The prox of total variation along a chain, in linear time, by dynamic programming (Johnson 2013)."""

import numpy as np

from regdsl_solvers.common.arrays import Array
from regdsl_solvers.kernels.jit import compile_kernel


@compile_kernel
def denoise_chain(signal: Array, weights: Array, result: Array) -> None:
    """Minimize ½‖x − signal‖² + Σ weights[i]·|x[i + 1] − x[i]|. The last weight is 0.

    The derivative of the cost so far is piecewise linear. Its knots and their changes of slope are kept in order.
    """
    size = len(signal)
    workspace = np.zeros(5 * size + 4)
    knots = workspace[: 2 * size + 2]
    slope_changes = workspace[2 * size + 2 : 4 * size + 4]
    upper_bounds = workspace[4 * size + 4 :]
    first, last = size + 1, size
    previous_weight = 0.0
    for i in range(size):
        slope, offset = 1.0, -signal[i] - previous_weight
        while first <= last and slope * knots[first] + offset < -weights[i]:
            slope += slope_changes[first]
            offset -= slope_changes[first] * knots[first]
            first += 1
        first -= 1
        result[i] = (-weights[i] - offset) / slope
        knots[first], slope_changes[first] = result[i], slope
        slope, offset = 1.0, -signal[i] + previous_weight
        while first < last and slope * knots[last] + offset > weights[i]:
            slope -= slope_changes[last]
            offset += slope_changes[last] * knots[last]
            last -= 1
        last += 1
        upper_bounds[i] = (weights[i] - offset) / slope
        knots[last], slope_changes[last] = upper_bounds[i], -slope
        previous_weight = weights[i]
    for i in range(size - 2, -1, -1):
        result[i] = min(max(result[i + 1], result[i]), upper_bounds[i])
