"""Block coordinate descent on a quadratic model plus a separable penalty, with Anderson extrapolation.

The model's Hessian is given by the design's columns, or else as a Gram matrix over the variables. An iterate consists
of a *state* and its *products*, which are affine in the variables, so that extrapolating both keeps them consistent:

- With columns, the state holds the variables and then the intercepts' shifts. For the change d of the predictions since
  the origin, the products are curvatures·d for each cell, then couplingᵀ·d for each row.
- With a Gram matrix, the state holds the variables, and the products are the change of the gradient.
"""

from typing import Any

import numpy as np

from regdsl_solvers.common.arrays import Array
from regdsl_solvers.kernels.anderson import compute_weights, copy_into, extrapolate
from regdsl_solvers.kernels.blocks import GRADIENT, PREVIOUS, Records, minimize_block, move_nonzero_first, swap_blocks
from regdsl_solvers.kernels.column_model import ColumnModel, get_span
from regdsl_solvers.kernels.columns import add_weighted_column, correlate_column, correlate_coupled
from regdsl_solvers.kernels.jit import compile_kernel, inline_kernel

# The sweeps from which each extrapolation is formed.
_HISTORY_LENGTH = 5
# The blocks at 0 are visited in these sweeps, and whenever the others have nearly converged.
_FIRST_FULL_SWEEP = 3
_FULL_SWEEP_PERIOD = 8


@inline_kernel
def _compute_slope(model: ColumnModel | None, variables: Records, v: int, state: Array, products: Array) -> float:
    """Return the model's gradient along the variable v."""
    if model is None:
        return float(variables[v].gradient + products[v])
    column = model.columns[v]
    if len(model.coupling):
        total = correlate_coupled(
            model.data, model.rows, get_span(column), products, model.coupling, column.sums_offset
        )
    else:
        total = correlate_column(model.data, model.rows, get_span(column), products)
    intercept_shift = state[len(variables) + variables[v].output]
    return float(
        variables[v].gradient + model.scale * column.scale * total - column.intercept_coupling * intercept_shift
    )


@inline_kernel
def _move_variable(
    model: ColumnModel | None, gram: Array | None, variables: Records, v: int, change: float, state: Array,
    products: Array,
) -> None:  # fmt: skip
    """Update the products and the intercept's shift for a `change` of the variable v."""
    if gram is not None:
        for i in range(len(products)):
            products[i] += change * gram[v, i]
    if model is not None:
        column = model.columns[v]
        span = get_span(column)
        state[len(variables) + variables[v].output] += column.intercept_coupling * change
        change *= column.scale
        add_weighted_column(model.data, model.rows, span, change, model.curvatures, products, column.offset)
        if len(model.coupling):
            add_weighted_column(model.data, model.rows, span, change, model.coupling, products, column.sums_offset)


@inline_kernel
def _update_block(
    model: ColumnModel | None, gram: Array | None, variables: Records, block: Any, grams: Array, state: Array,
    products: Array, scratch: Array,
) -> tuple[float, float, float]:  # fmt: skip
    """Minimize over one block.

    lipschitz·|change| is about a variable's KKT residual r. Return the progress Σ r·|change|, which is about twice the
    decrease, the gap, which is r·|x| under a norm and r²/ridge under a ridge alone, and the largest r
    relative to the slope of the penalty.
    """
    for v in range(block.first, block.last):
        scratch[PREVIOUS, v] = state[v]
        scratch[GRADIENT, v] = _compute_slope(model, variables, v, state, products)
    minimize_block(variables, block, grams, state, scratch)
    progress = gap = violation = 0.0
    for v in range(block.first, block.last):
        change = state[v] - scratch[PREVIOUS, v]
        if change != 0:
            progress += change**2
            threshold = block.weight + variables[v].l1
            if threshold > 0:
                gap += abs(change * state[v])
                violation = max(violation, abs(change) / (threshold + variables[v].ridge * abs(state[v])))
            elif variables[v].ridge > 0:
                gap += block.lipschitz * change**2 / variables[v].ridge
            _move_variable(model, gram, variables, v, change, state, products)
    return block.lipschitz * progress, block.lipschitz * gap, block.lipschitz * violation


@inline_kernel
def _sweep(
    model: ColumnModel | None, gram: Array | None, variables: Records, blocks: Records, grams: Array, state: Array,
    products: Array, scratch: Array, active_count: int, block_count: int,
) -> tuple[float, float, float, int]:  # fmt: skip
    """Update the leading `block_count` blocks. One that leaves 0 joins the leading `active_count`.

    Return the progress, gap and violation over all of them, and the new `active_count`.
    """
    total_progress = total_gap = max_violation = 0.0
    for b in range(block_count):
        progress, gap, violation = _update_block(model, gram, variables, blocks[b], grams, state, products, scratch)
        total_progress += progress
        total_gap += gap
        max_violation = max(max_violation, violation)
        if b >= active_count and progress > 0:
            swap_blocks(blocks, b, active_count)
            active_count += 1
    return total_progress, total_gap, max_violation, active_count


@inline_kernel
def _evaluate(model: ColumnModel | None, variables: Records, blocks: Records, state: Array, products: Array) -> float:
    """Return the model plus the penalty. The variables outside `blocks` must be 0, and must not have moved."""
    total = quadratic = 0.0
    for block in blocks:
        squared_norm = 0.0
        for v in range(block.first, block.last):
            variable = variables[v]
            change = state[v] - variable.origin
            total += variable.gradient * change + variable.l1 * abs(state[v]) + variable.ridge / 2 * state[v] ** 2
            squared_norm += state[v] ** 2
            if model is None:
                quadratic += products[v] * change
        if block.weight > 0:
            total += block.weight * np.sqrt(squared_norm)
    if model is not None:
        curvatures = model.curvatures
        for i in range(len(curvatures)):
            quadratic += np.float64(products[i]) * (products[i] / curvatures[i])
        for i in range(np.uint64(len(curvatures)), np.uint64(len(products))):
            quadratic -= np.float64(products[i]) ** 2
        quadratic *= model.scale
        for k in range(len(variables), len(state)):
            quadratic -= state[k] ** 2
    return total + quadratic / 2


@inline_kernel
def _record_steps(blocks: Records, state: Array, scratch: Array, steps: Array) -> int:
    """Write √lipschitz·change for the variables of `blocks` into `steps`, and return their number."""
    count = 0
    for block in blocks:
        root = np.sqrt(block.lipschitz)
        for v in range(block.first, block.last):
            steps[count] = root * (state[v] - scratch[PREVIOUS, v])
            count += 1
    return count


@inline_kernel
def _project(
    model: ColumnModel | None, gram: Array | None, variables: Records, blocks: Records, reference: Array, state: Array,
    products: Array,
) -> None:  # fmt: skip
    """Stop each variable at its bounds, and at a kink of the penalty between `reference` and `state`."""
    for block in blocks:
        for v in range(block.first, block.last):
            variable = variables[v]
            has_crossed = reference[v] == 0 or (variable.l1 > 0 and state[v] * reference[v] < 0)
            x = min(max(0.0 if has_crossed else state[v], variable.low), variable.high)
            if x != state[v]:
                _move_variable(model, gram, variables, v, x - state[v], state, products)
                state[v] = x


@compile_kernel
def descend(
    model: ColumnModel | None, gram: Array | None, variables: Records, blocks: Records, grams: Array, state: Array,
    products: Array, min_progress: float, accuracy: float, max_gap: float, max_violation: float, max_sweeps: int,
) -> tuple[int, float, bool]:  # fmt: skip
    """Sweep until the limits of a `Tolerance` are met. Update `state` and `products`, and reorder `blocks`.

    Return the number of sweeps, the `min_progress` with which to resume, and whether the limits were met.
    """
    past_states = np.empty((_HISTORY_LENGTH, len(state)))
    past_products = np.empty((_HISTORY_LENGTH, len(products)), products.dtype)
    past_steps = np.zeros((_HISTORY_LENGTH, len(variables)))
    scratch = np.empty((3, len(variables)))
    active_count = move_nonzero_first(variables, blocks, state)
    is_full = max_sweeps > 0
    for count in range(max_sweeps):
        block_count = len(blocks) if is_full else active_count
        progress, gap, violation, active_count = _sweep(
            model, gram, variables, blocks, grams, state, products, scratch, active_count, block_count
        )
        if count == 0:
            min_progress = max(min_progress, accuracy**2 * progress)
        if not (progress > min_progress or gap > max_gap or violation > max_violation) and block_count == len(blocks):
            return count + 1, min_progress, progress <= min_progress
        is_close = progress <= 2 * min_progress and gap <= 2 * max_gap and violation <= 2 * max_violation
        is_full = is_close or count % _FULL_SWEEP_PERIOD == _FIRST_FULL_SWEEP

        active = blocks[:active_count]
        latest = count % _HISTORY_LENGTH
        step_count = _record_steps(active, state, scratch, past_steps[latest])
        copy_into(state, past_states[latest])
        copy_into(products, past_products[latest])
        if count > 0 and progress > 0:
            value = _evaluate(model, variables, active, state, products)
            weights = compute_weights(past_steps[: count + 1], step_count)
            extrapolate(past_states, weights, latest, state)
            extrapolate(past_products, weights, latest, products)
            _project(model, gram, variables, active, past_states[latest], state, products)
            if not _evaluate(model, variables, active, state, products) < value:
                copy_into(past_states[latest], state)
                copy_into(past_products[latest], products)
    return max_sweeps, min_progress, False
