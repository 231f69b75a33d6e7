"""Products with single columns of a design that is stored by column in float32.

Indices are unsigned, which spares each access the test for a negative index and lets the dense loops vectorize.
"""

from typing import NamedTuple

import numpy as np

from regdsl_solvers.common.arrays import Array, Index
from regdsl_solvers.kernels.jit import compile_kernel, inline_kernel

# Dense columns are padded with zeros to a multiple of this length, so that vectorized loops have no remainder. Arrays
# over cells have this many extra entries for the padding to meet.
PADDING = 32
# Transposing this many rows at a time writes whole cache lines.
_TRANSPOSE_ROWS = 16

type Span = tuple[np.uint64, np.uint64, np.uint64]


class Columns(NamedTuple):
    """For output k, column j is scales[j]·data[starts[k, j]:ends[k, j]], in the cells from offsets[k].

    `starts` and `ends` have a single row if all outputs share their rows.
    """

    data: Array
    # The row of each entry of `data`, or None if the columns are dense.
    rows: Index | None
    starts: Index
    ends: Index
    scales: Array
    offsets: Index
    row_count: int
    # The typical size of a prediction.
    unit: float


@compile_kernel
def transpose_rows(
    rows: Array, shifts: Array, multipliers: Array, columns: Array, first_row: int, first: int, last: int
) -> None:
    """Write the columns first:last of (rows − shifts)·multipliers as rows of `columns`, from the index `first_row`."""
    for start in range(0, len(rows), _TRANSPOSE_ROWS):
        count = np.uint64(min(_TRANSPOSE_ROWS, len(rows) - start))
        source = np.uint64(start)
        target = np.uint64(first_row + start)
        for j in range(np.uint64(first), np.uint64(last)):
            for i in range(count):
                columns[j, target + i] = (rows[source + i, j] - shifts[j]) * multipliers[j]


@inline_kernel
def locate_column(columns: Columns, output: int, column: int) -> Span:
    """Return the column's start and length in `columns.data`, and its first cell."""
    part = min(output, len(columns.starts) - 1)
    start = columns.starts[part, column]
    return np.uint64(start), np.uint64(columns.ends[part, column] - start), np.uint64(columns.offsets[output])


@inline_kernel
def _get_row(rows: Index | None, start: np.uint64, index: int) -> np.uint64:
    return np.uint64(index) if rows is None else np.uint64(rows[start + index])


@inline_kernel
def correlate_column(data: Array, rows: Index | None, span: Span, cells: Array) -> float:
    """Return Σ column·cells."""
    start, length, offset = span
    total = cells.dtype.type(0)
    for i in range(length):
        total += data[start + i] * cells[offset + _get_row(rows, start, i)]
    return np.float64(total)


@inline_kernel
def correlate_coupled(
    data: Array, rows: Index | None, span: Span, cells: Array, coupling: Array, first: np.uint64
) -> float:
    """Return Σ column·(cells − coupling·sums). The sums of the column's rows lie in `cells` from the index `first`."""
    start, length, offset = span
    total = cells.dtype.type(0)
    for i in range(length):
        row = _get_row(rows, start, i)
        total += data[start + i] * (cells[offset + row] - coupling[offset + row] * cells[first + row])
    return np.float64(total)


@inline_kernel
def sum_powers(data: Array, rows: Index | None, span: Span, weights: Array) -> tuple[float, float]:
    """Return Σ weights·column and Σ weights·column²."""
    start, length, offset = span
    total = squares = weights.dtype.type(0)
    for i in range(length):
        weighted = data[start + i] * weights[offset + _get_row(rows, start, i)]
        total += weighted
        squares += weighted * data[start + i]
    return np.float64(total), np.float64(squares)


@inline_kernel
def add_column(data: Array, rows: Index | None, span: Span, multiplier: float, cells: Array) -> None:
    """Add multiplier·column to `cells`."""
    start, length, offset = span
    factor = cells.dtype.type(multiplier)
    for i in range(length):
        cells[offset + _get_row(rows, start, i)] += factor * data[start + i]


@inline_kernel
def add_weighted_column(
    data: Array, rows: Index | None, span: Span, multiplier: float, weights: Array, target: Array, first: np.uint64
) -> None:
    """Add multiplier·weights·column to `target`, in which the column's first row has the index `first`."""
    start, length, offset = span
    factor = target.dtype.type(multiplier)
    for i in range(length):
        row = _get_row(rows, start, i)
        target[first + row] += factor * data[start + i] * weights[offset + row]


@inline_kernel
def clear_column(rows: Index | None, span: Span, cells: Array) -> None:
    start, length, offset = span
    for i in range(length):
        cells[offset + _get_row(rows, start, i)] = 0


@inline_kernel
def _add_columns(columns: Columns, coefficients: Array, cells: Array) -> None:
    for output in range(len(coefficients)):
        for j in range(coefficients.shape[1]):
            if coefficients[output, j] != 0:
                multiplier = coefficients[output, j] * columns.scales[j] / columns.unit
                add_column(columns.data, columns.rows, locate_column(columns, output, j), multiplier, cells)


@compile_kernel
def predict(columns: Columns, coefficients: Array, cell_count: int) -> Array:
    """Return the cells' predictions. Only the columns with a nonzero coefficient are read."""
    cells = np.zeros(cell_count + PADDING, np.float32)
    _add_columns(columns, coefficients, cells)
    predictions = np.empty(cell_count)
    for i in range(cell_count):
        predictions[i] = columns.unit * cells[i]
    return predictions


@inline_kernel
def _correlate_columns(columns: Columns, cells: Array, sums: Array) -> None:
    for j in range(sums.shape[1]):
        for output in range(len(sums)):
            sums[output, j] = correlate_column(columns.data, columns.rows, locate_column(columns, output, j), cells)


@inline_kernel
def _correlate_dense(data: Array, length: np.uint64, cells: Array, sums: Array) -> None:
    """Four streams from memory are faster than one. The last column is repeated to fill them."""
    last = len(sums) - 1
    for j in range(0, len(sums), 4):
        j1, j2, j3 = min(j + 1, last), min(j + 2, last), min(j + 3, last)
        total0 = total1 = total2 = total3 = np.float32(0)
        for i in range(length):
            total0 += data[np.uint64(j) * length + i] * cells[i]
            total1 += data[np.uint64(j1) * length + i] * cells[i]
            total2 += data[np.uint64(j2) * length + i] * cells[i]
            total3 += data[np.uint64(j3) * length + i] * cells[i]
        sums[j], sums[j1], sums[j2], sums[j3] = total0, total1, total2, total3


@compile_kernel
def correlate(columns: Columns, slopes: Array) -> Array:
    """Apply the adjoint of `predict`."""
    unit = np.finfo(np.float64).tiny
    for slope in slopes:
        unit = max(unit, abs(slope))
    cells = np.zeros(len(slopes) + PADDING, np.float32)
    for i in range(len(slopes)):
        cells[i] = slopes[i] / unit
    sums = np.empty((len(columns.offsets), len(columns.scales)))
    length = locate_column(columns, 0, 0)[1]
    if columns.rows is None and len(sums) == 1 and length * len(columns.scales) == len(columns.data):
        _correlate_dense(columns.data, length, cells, sums[0])
    else:
        _correlate_columns(columns, cells, sums)
    for output in range(len(sums)):
        for j in range(sums.shape[1]):
            sums[output, j] *= unit * columns.scales[j]
    return sums
