"""Prepares a quadratic model on a design's columns for `sweeps.descend`, and reads its result."""

from typing import Any, NamedTuple

import numpy as np

from regdsl_solvers.common.arrays import Array, Index
from regdsl_solvers.kernels.blocks import Partition, Penalty, Records, bound_eigenvalues, select_blocks
from regdsl_solvers.kernels.columns import (
    PADDING,
    Columns,
    Span,
    add_weighted_column,
    clear_column,
    correlate_column,
    locate_column,
    sum_powers,
)
from regdsl_solvers.kernels.jit import compile_kernel, inline_kernel

# A block at 0 is left out if its gradient is below this fraction of the threshold at which it would leave 0.
_ENTRY_SCORE = 0.8
# Relative to the largest curvature. It keeps single precision from underflowing.
_MIN_CURVATURE = 1e-12
_MIN_SCALE = 1e-300
# Eliminating the intercept leaves a constant column this fraction of its curvature.
_INTERCEPT_DAMPING = 1e-3

_COLUMN = np.dtype(
    [
        ("start", np.uint64), ("length", np.uint64), ("offset", np.uint64),
        # Where the sums of the column's rows start in the products.
        ("sums_offset", np.uint64),
        ("scale", float), ("intercept_coupling", float),
    ]
)  # fmt: skip


class CellHessian(NamedTuple):
    """The Hessian H = scale·(diag(curvatures) − c·cᵀ) over padded cells, for each row's part c of `coupling`.

    Uncentered columns are all correlated through a free intercept, unless it follows each update. Eliminating it
    subtracts l·lᵀ from XᵀHX, where l = intercept_gains·XᵀH·1 for each output.
    """

    scale: float
    curvatures: Array
    # Empty if the outputs are independent.
    coupling: Array
    # The diagonal of H / scale.
    diagonal: Array
    # The column of the intercept, or -1 if it is not eliminated.
    intercept: int
    intercept_gains: Array
    # The caches: l for each variable, NaN until it is measured, and the Hessian within each run of variables.
    intercept_couplings: Array
    grams: Array


class ColumnModel(NamedTuple):
    data: Array
    rows: Index | None
    # One record per variable.
    columns: Records
    scale: float
    curvatures: Array
    coupling: Array


@inline_kernel
def get_span(column: Any) -> Span:
    return column.start, column.length, column.offset


@compile_kernel
def create_hessian(
    columns: Columns, diagonal: Array, coupling: Array, intercept: int, gram_size: int, prototype: Array
) -> CellHessian:
    """Return a `LossHessian` in the precision of `prototype`, with empty caches."""
    largest = _MIN_SCALE
    for curvature in diagonal:
        largest = max(largest, curvature)
    curvatures = np.full(len(diagonal) + PADDING, _MIN_CURVATURE, prototype.dtype)
    for i in range(len(diagonal)):
        curvatures[i] = max(diagonal[i] * (1 / largest), _MIN_CURVATURE)
    scaled_coupling = np.full(len(curvatures) if len(coupling) else 0, _MIN_CURVATURE, prototype.dtype)
    exact_diagonal = np.full(len(curvatures), _MIN_CURVATURE, prototype.dtype) if len(coupling) else curvatures
    for i in range(len(coupling)):
        scaled_coupling[i] = max(coupling[i] * (1 / np.sqrt(largest)), _MIN_CURVATURE)
        exact_diagonal[i] = max((diagonal[i] - coupling[i] ** 2) * (1 / largest), _MIN_CURVATURE)
    offsets = columns.offsets
    gains = np.zeros(len(offsets))
    for output in range(len(offsets) if intercept >= 0 else 0):
        total = 0.0
        for curvature in diagonal[
            offsets[output] : offsets[output + 1] if output + 1 < len(offsets) else len(diagonal)
        ]:
            total += curvature
        gains[output] = (1 - _INTERCEPT_DAMPING) / np.sqrt(total) if total > 0 else 0.0
    couplings = np.full((len(offsets), len(columns.scales)), np.nan)
    grams = np.empty(len(offsets) * gram_size)
    scale = largest * columns.unit**2
    return CellHessian(scale, curvatures, scaled_coupling, exact_diagonal, intercept, gains, couplings, grams)


@inline_kernel
def _measure_run(
    columns: Columns, hessian: CellHessian, variables: Records, records: Records, first: int, length: int,
    scratch: Array,
) -> None:  # fmt: skip
    """Fill the caches of `hessian` for one run of variables. `scratch` has a 0 for each cell."""
    data, rows = columns.data, columns.rows
    for i in range(length):
        variable = variables[first + i]
        record = records[first + i]
        total, squares = sum_powers(data, rows, get_span(record), hessian.diagonal)
        coupling = hessian.intercept_gains[variable.output] * hessian.scale * record.scale * total / columns.unit
        hessian.intercept_couplings[variable.output, variable.column] = coupling
        if i > 0:
            add_weighted_column(data, rows, get_span(record), 1.0, hessian.diagonal, scratch, record.offset)
        for k in range(i + 1):
            other = variables[first + k]
            entry = correlate_column(data, rows, get_span(records[first + k]), scratch) if k < i else squares
            entry *= hessian.scale * record.scale * records[first + k].scale
            entry -= coupling * hessian.intercept_couplings[other.output, other.column]
            hessian.grams[variable.gram_row + k] = hessian.grams[other.gram_row + i] = entry
        if i > 0:
            clear_column(rows, get_span(record), scratch)


@inline_kernel
def _measure_columns(
    columns: Columns, hessian: CellHessian, variables: Records, blocks: Records, records: Records, scratch: Array
) -> None:
    for v in range(len(variables)):
        record = records[v]
        record.start, record.length, record.offset = locate_column(columns, variables[v].output, variables[v].column)
        record.sums_offset = len(hessian.curvatures) + np.intp(record.offset) % columns.row_count
        record.scale = columns.scales[variables[v].column] / columns.unit
    for block in blocks:
        for first in range(block.first, block.last, block.run_length):
            if np.isnan(hessian.intercept_couplings[variables[first].output, variables[first].column]):
                _measure_run(columns, hessian, variables, records, first, block.run_length, scratch)
    for v in range(len(variables)):
        records[v].intercept_coupling = hessian.intercept_couplings[variables[v].output, variables[v].column]


@compile_kernel
def start_descent(
    columns: Columns, hessian: CellHessian, partition: Partition, penalty: Penalty, point: Array, gradient: Array,
    curvature_scale: Array,
) -> tuple[ColumnModel, Records, Records, Array, Array]:  # fmt: skip
    """Return the model, variables and blocks of the likely support, and the state and products at `point`."""
    variables, blocks = select_blocks(partition, penalty, point, gradient, _ENTRY_SCORE)
    records = np.empty(len(variables), _COLUMN)
    is_coupled = len(hessian.coupling) > 0
    products = np.zeros(
        len(hessian.curvatures) + (columns.row_count + PADDING if is_coupled else 0), hessian.curvatures.dtype
    )
    _measure_columns(columns, hessian, variables, blocks, records, products)
    # Across the classes of one row, twice the diagonal bounds the Hessian.
    bound_eigenvalues(variables, blocks, hessian.grams, curvature_scale, 2.0 if is_coupled else 1.0)
    state = np.empty(len(variables) + len(point))
    for v in range(len(variables)):
        state[v] = variables[v].origin
    for output in range(len(point)):
        state[len(variables) + output] = hessian.intercept_gains[output] * gradient[output, hessian.intercept]
    model = ColumnModel(columns.data, columns.rows, records, hessian.scale, hessian.curvatures, hessian.coupling)
    return model, variables, blocks, state, products


@compile_kernel
def read_point(hessian: CellHessian, variables: Records, state: Array) -> Array:
    point = np.zeros(hessian.intercept_couplings.shape)
    for v in range(len(variables)):
        point[variables[v].output, variables[v].column] = state[v]
    for output in range(len(point)):
        point[output, hessian.intercept] -= hessian.intercept_gains[output] * state[len(variables) + output]
    return point
