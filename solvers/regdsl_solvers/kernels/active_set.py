"""An active-set method for a quadratic under l1 weights and bounds, with updates of a Cholesky factor.

The factor is the upper triangle R of `factor`, with RᵀR the Hessian among the active variables `order[:count]`.
"""

import numpy as np

from regdsl_solvers.common.arrays import Array, Index
from regdsl_solvers.kernels.jit import compile_kernel

# The rows of `parameters`, which has one column per variable: the penalty's weights and bounds, the KKT violation that
# counts as none, and what the factor adds to the Hessian's diagonal.
L1, RIDGE, LOW, HIGH, TOLERANCE, DIAGONAL = range(6)
_FIRST_BATCH_SIZE = 8


@compile_kernel
def add_multiple(target: Array, multiplier: float, source: Array) -> None:
    for i in range(len(target)):
        target[i] += multiplier * source[i]


@compile_kernel
def set_rows_and_columns(symmetric: Array, indices: Index, rows: Array) -> None:
    for j in range(rows.shape[1]):
        for k in range(len(indices)):
            symmetric[j, indices[k]] = rows[k, j]
    for k in range(len(indices)):
        for j in range(rows.shape[1]):
            symmetric[indices[k], j] = rows[k, j]


@compile_kernel
def _solve_transposed(factor: Array, vector: Array, count: int) -> None:
    for i in range(count):
        vector[i] /= factor[i, i]
        add_multiple(vector[i + 1 : count], -vector[i], factor[i, i + 1 : count])


@compile_kernel
def _solve(factor: Array, vector: Array, result: Array, count: int) -> None:
    for i in range(count - 1, -1, -1):
        row = factor[i, i + 1 : count]
        known = result[i + 1 : count]
        total = 0.0
        for k in range(len(row)):
            total += row[k] * known[k]
        result[i] = (vector[i] - total) / factor[i, i]


@compile_kernel
def _append_variable(factor: Array, order: Index, count: int, row: Array, diagonal: float, scratch: Array) -> None:
    """Extend the factor by the variable `order[count]`, whose row of the Hessian is `row`."""
    for i in range(count):
        scratch[i] = row[order[i]]
    _solve_transposed(factor, scratch, count)
    pivot = row[order[count]]
    for i in range(count):
        factor[i, count] = scratch[i]
        pivot -= scratch[i] ** 2
    factor[count, count] = np.sqrt(max(pivot, 0.0) + diagonal)


@compile_kernel
def _remove_variable(factor: Array, order: Index, count: int, index: int, vector: Array) -> None:
    """Delete one column of the factor and restore the triangle by Givens rotations, which also apply to `vector`."""
    for i in range(count):
        row = factor[i, max(index, i - 1) : count]
        for k in range(len(row) - 1):
            row[k] = row[k + 1]
    for i in range(index, count - 1):
        order[i] = order[i + 1]
        upper = factor[i, i : count - 1]
        lower = factor[i + 1, i : count - 1]
        radius = np.sqrt(upper[0] ** 2 + lower[0] ** 2)
        cosine = upper[0] / radius
        sine = lower[0] / radius
        for k in range(len(upper)):
            upper[k], lower[k] = cosine * upper[k] + sine * lower[k], cosine * lower[k] - sine * upper[k]
        vector[i], vector[i + 1] = cosine * vector[i] + sine * vector[i + 1], cosine * vector[i + 1] - sine * vector[i]


@compile_kernel
def _minimize_on_face(
    gradient: Array, x: Array, parameters: Array, factor: Array, order: Index, count: int, signs: Array
) -> tuple[int, int]:
    """Take Newton steps on the active variables, and remove each variable that reaches 0 or a bound.

    Return the new count, and how many variables were removed without having moved.
    """
    residual = np.empty(count)
    step = np.empty(count)
    for i in range(count):
        j = order[i]
        residual[i] = -(gradient[j] + parameters[RIDGE, j] * x[j] + parameters[L1, j] * signs[j])
    _solve_transposed(factor, residual, count)
    rejected_count = 0
    while count > 0:
        _solve(factor, residual, step, count)
        length = 1.0
        blocking = -1
        blocking_value = 0.0
        for i in range(count):
            j = order[i]
            limit = parameters[HIGH, j] if step[i] > 0 else parameters[LOW, j]
            if parameters[L1, j] > 0 and signs[j] * step[i] < 0 and signs[j] * limit < 0:
                limit = 0.0
            if step[i] != 0 and (limit - x[j]) / step[i] <= length:
                length = max((limit - x[j]) / step[i], 0.0)
                blocking = i
                blocking_value = limit
        for i in range(count):
            x[order[i]] += length * step[i]
            residual[i] *= 1 - length
        if blocking < 0:
            break
        x[order[blocking]] = blocking_value
        if length == 0:
            rejected_count += 1
        _remove_variable(factor, order, count, blocking, residual)
        count -= 1
    return count, rejected_count


@compile_kernel
def _score_violations(hessian: Array, gradient: Array, x: Array, parameters: Array, signs: Array, gains: Array) -> None:
    """For each variable whose gain is not negative, set the decrease that moving it alone achieves, and its sign."""
    for j in range(len(x)):
        if gains[j] < 0:
            continue
        slope = gradient[j] + parameters[RIDGE, j] * x[j]
        weight = parameters[L1, j]
        upward = -slope - (weight if x[j] >= 0 else -weight) if x[j] < parameters[HIGH, j] else 0.0
        downward = slope - (weight if x[j] <= 0 else -weight) if x[j] > parameters[LOW, j] else 0.0
        if max(upward, downward) > parameters[TOLERANCE, j]:
            gains[j] = max(upward, downward) ** 2 / (hessian[j, j] + parameters[DIAGONAL, j])
            signs[j] = np.sign(x[j]) if x[j] != 0 else (1.0 if upward > downward else -1.0)


@compile_kernel
def minimize(
    hessian: Array, gradient: Array, x: Array, parameters: Array, factor: Array, order: Index, count: int, rounds: int
) -> tuple[int, bool]:
    """Move `x` to the minimum and update `gradient`. Return the new count, and whether the minimum was reached.

    It stops early after `rounds` rounds, or if `factor` is full.
    """
    size = len(x)
    signs = np.sign(x)
    previous = np.empty(size)
    gains = np.empty(size)
    batch_size = _FIRST_BATCH_SIZE
    added_count = 0
    for _ in range(rounds):
        for j in range(size):
            previous[j] = x[j]
        count, rejected_count = _minimize_on_face(gradient, x, parameters, factor, order, count, signs)
        for j in range(size):
            gains[j] = 0.0
            if x[j] != previous[j]:
                add_multiple(gradient, x[j] - previous[j], hessian[j])
        for i in range(count):
            gains[order[i]] = -1.0
        _score_violations(hessian, gradient, x, parameters, signs, gains)

        # The worst violators enter. The batch grows for as long as all of them stay.
        if added_count > 0:
            batch_size = 2 * batch_size if rejected_count == 0 else max(1, added_count - rejected_count)
        added_count = 0
        while added_count < batch_size:
            best = 0
            for j in range(size):
                if gains[j] > gains[best]:
                    best = j
            if gains[best] <= 0:
                break
            if count == len(factor):
                if added_count == 0:
                    return count, False
                break
            order[count] = best
            gains[best] = 0.0
            _append_variable(factor, order, count, hessian[best], parameters[DIAGONAL, best], previous)
            count += 1
            added_count += 1
        if added_count == 0:
            return count, True
    return count - added_count, False
