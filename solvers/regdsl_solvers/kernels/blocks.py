"""The variables of coordinate descent, in blocks that are updated together, and the minimization over one block.

A block is a group of the penalty, or else one variable. It consists of runs of variables that share an output.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from regdsl_solvers.common.arrays import Array, Index
from regdsl_solvers.kernels.jit import compile_kernel, inline_kernel

type Records = NDArray[Any]

_VARIABLE = np.dtype(
    [
        ("output", np.intp), ("column", np.intp),
        # The index of the variable's row of the Hessian within its run, in the array `grams`.
        ("gram_row", np.intp),
        # The variable's value at the model's origin, and the model's gradient there.
        ("origin", float), ("gradient", float),
        ("l1", float), ("ridge", float), ("low", float), ("high", float),
    ]
)  # fmt: skip
_BLOCK = np.dtype(
    [
        ("first", np.intp), ("last", np.intp), ("run_length", np.intp),
        # The weight of the block's norm, and an upper bound on the eigenvalues of its Hessian.
        ("weight", float), ("lipschitz", float),
    ]
)  # fmt: skip

# The rows of an array `scratch`, which has one column per variable.
GRADIENT, PREVIOUS, _STEP = range(3)

# A block takes up to this many proximal gradient steps, until its squared step has shrunk by this factor.
_MAX_BLOCK_STEPS = 8
_BLOCK_STEP_REDUCTION = 1e-2
# The fraction of a column's typical curvature that keeps the step of a constant column finite.
_MIN_CURVATURE_FRACTION = 1e-12


class Partition(NamedTuple):
    """Group g has the columns columns[starts[g]:starts[g + 1]]. It spans all outputs if `spans_outputs`."""

    columns: Index
    starts: Index
    # Where each group's Hessian starts in an output's part of the array `grams`. The last entry is that part's size.
    gram_starts: Index
    spans_outputs: bool


class Penalty(NamedTuple):
    """One entry per column, and one weight per group. The bounds, or the weights, are empty if there are none."""

    l1: Array
    ridge: Array
    low: Array
    high: Array
    group_weights: Array


@compile_kernel
def select_blocks(
    partition: Partition, penalty: Penalty, point: Array, gradient: Array, min_score: float
) -> tuple[Records, Records]:
    """Return the variables and the blocks. Leave out one at 0 whose gradient is below min_score·its threshold."""
    columns, starts, gram_starts, spans_outputs = partition
    l1, ridge, low, high, group_weights = penalty
    output_count = len(point)
    # Each selected block's group, first output and number of outputs.
    selected = np.empty((output_count * (len(starts) - 1), 3), np.intp)
    block_count = variable_count = 0
    is_plain = output_count == 1 and len(group_weights) == 0
    for group in range(len(starts) - 1):
        if is_plain and point[0, group] == 0 and abs(gradient[0, group]) < min_score * l1[group]:
            continue
        weight = group_weights[group] if len(group_weights) else 0.0
        run_count = output_count if spans_outputs and weight > 0 else 1
        first_output = 0
        while first_output < output_count and starts[group] < starts[group + 1]:
            squared_excess = 0.0
            is_selected = min_score == 0
            for output in range(first_output, first_output + run_count):
                for k in range(starts[group], starts[group + 1]):
                    j = columns[k]
                    squared_excess += max(abs(gradient[output, j]) - min_score * l1[j], 0.0) ** 2
                    is_selected |= point[output, j] != 0
            if is_selected or squared_excess > (min_score * weight) ** 2:
                selected[block_count, 0] = group
                selected[block_count, 1] = first_output
                selected[block_count, 2] = run_count
                block_count += 1
                variable_count += run_count * (starts[group + 1] - starts[group])
            first_output += run_count

    variables = np.empty(variable_count, _VARIABLE)
    blocks = np.empty(block_count, _BLOCK)
    v = 0
    for b in range(block_count):
        group, first_output, run_count = selected[b, 0], selected[b, 1], selected[b, 2]
        block = blocks[b]
        block.first = v
        block.run_length = starts[group + 1] - starts[group]
        block.weight = group_weights[group] if len(group_weights) else 0.0
        for output in range(first_output, first_output + run_count):
            for i in range(block.run_length):
                j = columns[starts[group] + i]
                variable = variables[v]
                variable.output = output
                variable.column = j
                variable.gram_row = output * gram_starts[-1] + gram_starts[group] + i * block.run_length
                variable.origin = point[output, j]
                variable.gradient = gradient[output, j]
                variable.l1 = l1[j]
                variable.ridge = ridge[j]
                variable.low = low[j] if len(low) else -np.inf
                variable.high = high[j] if len(high) else np.inf
                v += 1
        block.last = v
    return variables, blocks


@compile_kernel
def bound_eigenvalues(variables: Records, blocks: Records, grams: Array, curvature_scale: Array, factor: float) -> None:
    """Set the blocks' Lipschitz constants by Gershgorin's theorem, times `factor` for a block of several runs."""
    for block in blocks:
        block.lipschitz = 0.0
        for v in range(block.first, block.last):
            row_sum = _MIN_CURVATURE_FRACTION * curvature_scale[variables[v].column]
            for k in range(block.run_length):
                row_sum += abs(grams[variables[v].gram_row + k])
            block.lipschitz = max(block.lipschitz, row_sum)
        if block.last - block.first > block.run_length:
            block.lipschitz *= factor


@inline_kernel
def _minimize_variable(variable: Any, lipschitz: float, x: float, gradient: float) -> float:
    """Return the proximal gradient step under the variable's own terms."""
    value = lipschitz * x - gradient
    value -= min(max(value, -variable.l1), variable.l1)
    return float(min(max(value / (lipschitz + variable.ridge), variable.low), variable.high))


@inline_kernel
def minimize_block(variables: Records, block: Any, grams: Array, x: Array, scratch: Array) -> None:
    """Take proximal gradient steps on the block's part of `x`. They cost little beside a pass over its columns."""
    if block.last - block.first == 1 and block.weight == 0:
        v = block.first
        x[v] = _minimize_variable(variables[v], block.lipschitz, x[v], scratch[GRADIENT, v])
        return
    gradient = scratch[GRADIENT]
    step = scratch[_STEP]
    first_length = 0.0
    for iteration in range(_MAX_BLOCK_STEPS):
        squared_norm = 0.0
        for v in range(block.first, block.last):
            step[v] = _minimize_variable(variables[v], block.lipschitz, x[v], gradient[v])
            squared_norm += step[v] ** 2
        threshold = block.weight / (block.lipschitz + variables[block.first].ridge)
        shrinkage = max(0.0, 1 - threshold / np.sqrt(squared_norm)) if squared_norm > 0 else 0.0
        length = 0.0
        for v in range(block.first, block.last):
            step[v], x[v] = shrinkage * step[v] - x[v], shrinkage * step[v]
            length += step[v] ** 2
        first_length = length if iteration == 0 else first_length
        if block.run_length == 1 or length <= _BLOCK_STEP_REDUCTION * first_length:
            break
        for first in range(block.first, block.last, block.run_length):
            for v in range(first, first + block.run_length):
                total = 0.0
                for k in range(np.uint64(block.run_length)):
                    total += grams[np.uint64(variables[v].gram_row) + k] * step[np.uint64(first) + k]
                gradient[v] += total


@inline_kernel
def swap_blocks(blocks: Records, first_index: int, second_index: int) -> None:
    left = blocks[first_index]
    right = blocks[second_index]
    left.first, right.first = right.first, left.first
    left.last, right.last = right.last, left.last
    left.run_length, right.run_length = right.run_length, left.run_length
    left.weight, right.weight = right.weight, left.weight
    left.lipschitz, right.lipschitz = right.lipschitz, left.lipschitz


@inline_kernel
def move_nonzero_first(variables: Records, blocks: Records, x: Array) -> int:
    """Move the blocks that are nonzero in `x` or at the origin to the front, and return their number."""
    count = 0
    for b in range(len(blocks)):
        is_nonzero = False
        for v in range(blocks[b].first, blocks[b].last):
            is_nonzero |= x[v] != 0 or variables[v].origin != 0
        if is_nonzero:
            swap_blocks(blocks, b, count)
            count += 1
    return count
