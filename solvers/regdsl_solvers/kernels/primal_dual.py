"""The two halves of a reflected Halpern step of the primal-dual hybrid gradient method on a graph.

`iterates` has three rows: the anchor, the current iterate x, and its image T(x) under the plain step. Each kernel sets
T(x), replaces x by weight·(2·T(x) − x) + (1 − weight)·anchor, and returns the squared norm of T(x) − x in its metric.
"""

import numpy as np

from regdsl_solvers.common.arrays import Array, Index
from regdsl_solvers.kernels.jit import compile_kernel


@compile_kernel
def step_nodes(
    iterates: Array,
    weight: float,
    parameters: Array,
    gradient: Array,
    divergence: Array,
    reflected: Array,
    shift: Array,
) -> float:
    """Take a proximal step along `gradient` + `divergence`, and clear `divergence`.

    The rows of `parameters` are the step sizes, the slopes and curvatures of a separable quadratic, the l1 weights and
    the two bounds. `reflected` becomes 2·T(x) − x, and `shift` its difference from the anchor.
    """
    anchor, current, mapped = iterates[0], iterates[1], iterates[2]
    steps, slopes, curvatures = parameters[0], parameters[1], parameters[2]
    l1, low, high = parameters[3], parameters[4], parameters[5]
    residual = 0.0
    for j in range(len(current)):
        value = current[j] - steps[j] * (slopes[j] + gradient[j] + divergence[j])
        value -= min(max(value, -steps[j] * l1[j]), steps[j] * l1[j])
        mapped[j] = min(max(value / (1 + steps[j] * curvatures[j]), low[j]), high[j])
    for j in range(len(current)):
        change = mapped[j] - current[j]
        residual += change * change / steps[j]
        reflected[j] = mapped[j] + change
        shift[j] = reflected[j] - anchor[j]
    for j in range(len(current)):
        current[j] = anchor[j] + weight * (reflected[j] - anchor[j])
    divergence[:] = 0
    return residual


@compile_kernel
def step_edges(
    iterates: Array, weight: float, parameters: Array, indices: Index, radii: Array, nodes: Array, divergence: Array
) -> float:
    """Step the duals along the differences of `nodes`, project each group onto its ball, and add up `divergence`.

    The rows of `parameters` are the step sizes and the gains. Those of `indices` are the heads, tails and groups.
    """
    anchor, current, mapped = iterates[0], iterates[1], iterates[2]
    steps, gains = parameters[0], parameters[1]
    heads, tails, groups = indices[0], indices[1], indices[2]
    factors = np.zeros(len(radii))
    for e in range(len(current)):
        value = current[e] + steps[e] * gains[e] * (nodes[heads[e]] - nodes[tails[e]])
        mapped[e] = value
        factors[groups[e]] += value * value
    for group in range(len(radii)):
        factors[group] = radii[group] / max(np.sqrt(factors[group]), radii[group])
    for e in range(len(current)):
        mapped[e] *= factors[groups[e]]
    residual = 0.0
    for e in range(len(current)):
        change = mapped[e] - current[e]
        residual += change * change / steps[e]
        current[e] = anchor[e] + weight * (mapped[e] + change - anchor[e])
    for e in range(len(current)):
        flow = gains[e] * current[e]
        divergence[heads[e]] += flow
        divergence[tails[e]] -= flow
    return residual
