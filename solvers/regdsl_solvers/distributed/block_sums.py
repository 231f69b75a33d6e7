"""The jobs that run on a worker. Each maps one block's `Risk` to arrays that are summed over the blocks."""

from dataclasses import replace
from itertools import combinations

import numpy as np

from regdsl_solvers.common.arrays import Array, Index
from regdsl_solvers.objective.risk import LossHessian, Risk

type Sums = tuple[Array, ...]

# Along a separating direction, every Newton step changes some prediction by about 1.
_MIN_DIVERGING_CHANGE = 0.4


def sum_by_output(block: Risk, cell_values: Array) -> Array:
    return np.array([cell_values[cells].sum() for cells in block.output_slices])


def sum_losses(block: Risk, predictions: Array) -> Array:
    """Return each output's weighted loss above the saturated loss."""
    return sum_by_output(block, block.weights * block.loss.value(block.y, predictions + block.offset))


def sum_expansion(block: Risk, point: Array, columns: Index | None) -> Sums:
    """Return each output's loss, saturated loss and gradient at `point`, then the Hessians on `columns` unless None."""
    predictions = block.predict(point)
    losses = sum_losses(block, predictions)
    saturated_losses = sum_by_output(block, block.weights * block.loss.saturated_value(block.y))
    gradient = block.correlate(block.slopes(predictions))
    if columns is None:
        return losses, saturated_losses, gradient
    selected = block if len(columns) == block.shape[1] else block.select_columns(columns)
    return losses, saturated_losses, gradient, _sum_hessians(selected, block.compute_hessian(predictions))


def _sum_hessians(block: Risk, loss_hessian: LossHessian) -> Array:
    """Return one Hessian per output, or a single one if the outputs share it or the loss couples them."""
    curvatures = [loss_hessian.exact_diagonal[cells] for cells in block.output_slices]
    coupling = loss_hessian.coupling
    if block.row_spans is None and coupling is None and all(np.array_equal(c, curvatures[0]) for c in curvatures):
        return block.design.compute_gram(curvatures[0])[None]
    grams = np.array([design.compute_gram(c) for design, c in zip(block.output_designs, curvatures, strict=True)])
    if coupling is None:
        return grams
    class_count, width = block.shape
    joint = np.empty((class_count, width, class_count, width))
    np.einsum("kikj->kij", joint)[:] = grams
    for first, second in combinations(range(class_count), 2):
        cross_term = -block.design.compute_gram(coupling[first] * coupling[second])
        joint[first, :, second] = joint[second, :, first] = cross_term
    return joint.reshape(1, class_count * width, -1)


def sum_line_losses(block: Risk, output_weights: Array, point: Array, step: Array, lengths: Array) -> Sums:
    """Return the loss at point + length·step for each of `lengths`."""
    block = _scale_weights(block, output_weights)
    predictions, change = block.predict(np.array([point, step]))
    return (np.array([block.value(predictions + length * change) for length in lengths]),)


def sum_hessian_product(block: Risk, output_weights: Array, point: Array, step: Array) -> Sums:
    block = _scale_weights(block, output_weights)
    predictions, change = block.predict(np.array([point, step]))
    return (block.correlate(block.compute_hessian(predictions).apply(change)),)


def sum_dual(block: Risk, output_weights: Array, point: Array, step: Array, candidate: Array, scale: float) -> Sums:
    """Return the four scalars of a `DualSums` as one array, and its gradient."""
    block = _scale_weights(block, output_weights)
    predictions, change, candidate_predictions = block.predict(np.array([point, step, candidate]))
    dual = block.slopes(predictions) + block.compute_hessian(predictions).apply(change)
    dual = np.clip(dual, *block.slope_range)
    is_asymptotic = block.loss.asymptotic | block.loss.find_asymptotic_targets(block.y)
    is_diverging = is_asymptotic & (block.weights > 0) & (np.abs(change) > _MIN_DIVERGING_CHANGE)
    scalars = block.value(candidate_predictions), block.conjugate(scale * dual), np.abs(dual).sum(), is_diverging.sum()
    return np.array(scalars), block.correlate(dual)


def _scale_weights(block: Risk, output_weights: Array) -> Risk:
    cell_counts = [cells.stop - cells.start for cells in block.output_slices]
    return replace(block, weights=block.weights * np.repeat(output_weights, cell_counts))
