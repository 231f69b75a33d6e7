"""A risk's columns in float32, stored by column. They halve the memory traffic of a pass, and give fast columns."""

from functools import partial
from typing import NamedTuple

import numpy as np

from regdsl_solvers.common.arrays import Array, Index, allocate_aligned, to_dense
from regdsl_solvers.common.counters import record_operation
from regdsl_solvers.common.errors import describe_memory_shortfall
from regdsl_solvers.linalg.design import Design, ProductDesign, StandardizedDesign
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.threads import map_threads, split_work

# A large sparse design is converted in chunks of columns, each of which takes a pass over it.
_SPARSE_CHUNK_ENTRIES = 3_000_000
_MAX_SPARSE_CHUNKS = 8


class _Storage(NamedTuple):
    """The fields of `kernels.columns.Columns` that depend on the design alone."""

    data: Array
    rows: Index | None
    starts: Index
    ends: Index
    scales: Array


class PackedColumns:
    """The products of `risk`, to about seven digits. The copy is cached on the design, so that folds share it."""

    def __init__(self, risk: Risk) -> None:
        from regdsl_solvers.kernels.columns import Columns

        design, scale = risk.design.unscaled or (risk.design, 1.0)
        pack = _pack_sparse if design.is_sparse else _pack_dense

        def create_storage() -> _Storage:
            # Powers of 2 divide without rounding, so the results do not depend on which fold comes first.
            return pack(design, np.exp2(np.round(np.log2(risk.column_norms / scale))), risk.row_spans)

        data, rows, starts, ends, scales = design.get_cached((PackedColumns, risk.row_spans), create_storage)
        offsets = np.array([cells.start for cells in risk.output_slices])
        self.columns = Columns(data, rows, starts, ends, scales * scale, offsets, design.shape[0], risk.target_scale)
        self._cell_count = len(risk.y)

    @staticmethod
    def accepts(risk: Risk) -> bool:
        """Return whether the copy would be no larger than the data, and fits in memory."""
        design, _ = risk.design.unscaled or (risk.design, 1.0)
        if isinstance(design, ProductDesign):
            is_compact = design.has_dense_base
        else:
            is_compact = design.is_sparse or 2 * design.product_cost >= design.entry_count
        return is_compact and not describe_memory_shortfall(8.0 * design.entry_count)

    @staticmethod
    def is_cached(risk: Risk) -> bool:
        return (PackedColumns, risk.row_spans) in risk.design.cache

    def predict(self, coefficients: Array) -> Array:
        from regdsl_solvers.kernels.columns import predict

        return predict(self.columns, coefficients, self._cell_count)

    def correlate(self, slopes: Array) -> Array:
        from regdsl_solvers.kernels.columns import correlate

        record_operation("passes")
        return correlate(self.columns, slopes)


def _pack_dense(design: Design, scales: Array, row_spans: tuple[slice, ...] | None) -> _Storage:
    from regdsl_solvers.kernels.columns import PADDING

    row_count, width = design.shape
    length = -(-row_count // PADDING) * PADDING
    data = allocate_aligned(width * length, np.float32).reshape(width, length)
    match design:
        case ProductDesign():
            list(map_threads(partial(_copy_product_rows, design, scales, data), split_work(row_count, width)))
        case StandardizedDesign(core=core):
            core_scales, border_scales = np.split(scales, [core.shape[1]])
            _copy_columns(to_dense(core.matrix), design.shift, design.scale / core_scales, data)
            data[core.shape[1] :, :row_count] = (design.border / border_scales).T
        case _:
            _copy_columns(to_dense(design.matrix), np.zeros(width), 1 / scales, data)
    bounds = np.array([(span.start, span.stop) for span in row_spans or [slice(0, length)]])
    starts = length * np.arange(width)
    return _Storage(data.ravel(), None, starts + bounds[:, :1], starts + bounds[:, 1:], scales)


def _copy_columns(matrix: Array, shifts: Array, multipliers: Array, data: Array) -> None:
    from regdsl_solvers.kernels.columns import transpose_rows

    def copy_span(span: slice) -> None:
        transpose_rows(matrix, shifts, multipliers, data, 0, span.start, span.stop)

    list(map_threads(copy_span, split_work(matrix.shape[1], len(matrix))))


def _copy_product_rows(design: ProductDesign, scales: Array, data: Array, span: slice) -> None:
    from regdsl_solvers.kernels.columns import transpose_rows

    for chunk, rows in design.select_rows(span).iter_row_chunks():
        transpose_rows(rows, np.zeros(len(scales)), 1 / scales, data, span.start + chunk.start, 0, len(scales))


def _pack_sparse(design: Design, scales: Array, row_spans: tuple[slice, ...] | None) -> _Storage:
    width = design.shape[1]
    chunk_count = min(design.entry_count // _SPARSE_CHUNK_ENTRIES + 1, _MAX_SPARSE_CHUNKS)
    data = []
    rows = []
    lengths = []
    for part in [design] if row_spans is None else map(design.select_rows, row_spans):
        for indices in np.array_split(np.arange(width), chunk_count if row_spans is None else 1):
            columns = part.get_sparse_columns(indices)
            lengths.append(np.diff(columns.indptr))
            data.append((columns.data / np.repeat(scales[indices], lengths[-1])).astype(np.float32))
            rows.append(columns.indices.astype(np.uint32))
    counts = np.concatenate(lengths, dtype=np.intp).reshape(-1, width)
    ends = counts.cumsum().reshape(counts.shape)
    return _Storage(np.concatenate(data), np.concatenate(rows), ends - counts, ends, scales)
