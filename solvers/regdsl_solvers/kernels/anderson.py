"""Anderson extrapolation of a fixed-point iteration, from its last results and the steps that led to them."""

import numpy as np

from regdsl_solvers.common.arrays import Array
from regdsl_solvers.kernels.jit import compile_kernel, inline_kernel

_REGULARIZATION = 1e-7


@compile_kernel
def compute_weights(steps: Array, width: int) -> Array:
    """Return the weights, of sum 1, of the combination of the rows of steps[:, :width] that has the least norm."""
    count = len(steps)
    system = np.empty((count, count + 1))
    for i in range(count):
        for k in range(i + 1):
            total = 0.0
            for j in range(width):
                total += steps[i, j] * steps[k, j]
            system[i, k] = system[k, i] = total
        system[i, i] *= 1 + _REGULARIZATION
        system[i, count] = 1
    for i in range(count):  # Gauss-Jordan elimination
        for k in range(count):
            multiplier = 0.0 if k == i else system[k, i] / system[i, i]
            for j in range(count + 1):
                system[k, j] -= multiplier * system[i, j]
    weights = np.empty(count)
    total = 0.0
    for i in range(count):
        weights[i] = system[i, count] / system[i, i]
        total += weights[i]
    for i in range(count):
        weights[i] /= total
    return weights


@inline_kernel
def extrapolate(rows: Array, weights: Array, latest: int, result: Array) -> None:
    """Move `result` from rows[latest] to the weighted sum of the rows. An entry that is the same in all stays exact."""
    for k in range(len(weights)):
        weight = rows.dtype.type(weights[k])
        for i in range(len(result)):
            result[i] += weight * (rows[k, i] - rows[latest, i])


@inline_kernel
def copy_into(source: Array, target: Array) -> None:
    """Equals `target[:] = source`, which compiles slowly."""
    for i in range(len(source)):
        target[i] = source[i]
