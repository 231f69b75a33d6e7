"""The weighted cross-entropy losses with their derivatives, from one exponential per cell. y is ±1."""

import numpy as np

from regdsl_solvers.common.arrays import Array
from regdsl_solvers.kernels.jit import compile_kernel


@compile_kernel
def expand_logistic(y: Array, weights: Array, f: Array) -> tuple[float, Array, Array]:
    """Return the value, the gradient and the Hessian's diagonal."""
    value = 0.0
    gradient = np.zeros(len(f))
    diagonal = np.zeros(len(f))
    for i in range(len(f)):
        if weights[i] > 0:
            margin = y[i] * f[i]
            odds = np.exp(-abs(margin))
            larger = 1 / (1 + odds)
            value += weights[i] * (np.log1p(odds) + max(-margin, 0.0))
            gradient[i] = -weights[i] * y[i] * larger * (odds if margin > 0 else 1.0)
            diagonal[i] = weights[i] * odds * larger**2
    return value, gradient, diagonal


@compile_kernel
def expand_multinomial(y: Array, weights: Array, f: Array, class_count: int) -> tuple[float, Array, Array, Array]:
    """Return the value, the gradient, and the `diagonal` and the flattened `coupling` of a `LossHessian`."""
    row_count = len(f) // class_count
    value = 0.0
    gradient = np.zeros(len(f))
    diagonal = np.zeros(len(f))
    coupling = np.zeros(len(f))
    for row in range(row_count):
        if weights[row] == 0:
            continue
        largest = -np.inf
        for i in range(row, len(f), row_count):
            largest = max(largest, f[i])
        total = 0.0
        for i in range(row, len(f), row_count):
            coupling[i] = np.exp(f[i] - largest)
            total += coupling[i]
        root = np.sqrt(weights[row])
        for i in range(row, len(f), row_count):
            probability = coupling[i] / total
            diagonal[i] = gradient[i] = weights[row] * probability
            coupling[i] = root * probability
            if y[i] > 0:
                gradient[i] -= weights[row]
                value += weights[row] * (np.log(total) - (f[i] - largest))
    return value, gradient, diagonal, coupling
