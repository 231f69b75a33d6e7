"""Design matrices: one interface over dense, sparse, centered, scaled and transformed data."""

import threading
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property, reduce
from operator import iadd
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import scipy.sparse as sp

from regdsl_solvers.common.arrays import (
    AnyMatrix,
    Array,
    Index,
    Sparse,
    create_unit_rows,
    draw_signs,
    iter_chunks,
    to_dense,
)
from regdsl_solvers.common.counters import record_operation
from regdsl_solvers.common.errors import describe_memory_shortfall, require_memory
from regdsl_solvers.linalg.operators import Matrix, Operator
from regdsl_solvers.threads import map_threads, split_work

# Up to this size a dense copy is cheap, and faster to multiply than a matrix-free view.
_MAX_COPY_ENTRIES = 1_000_000
# Up to this many nonzeros, a CSC copy is kept for fast column access.
_MAX_CSC_COPY_ENTRIES = 5_000_000
# A sparse design is densified only up to `_MAX_COPY_ENTRIES` divided by these: in a product, and when standardized.
_SPARSE_PRODUCT_DIVISOR = 5
_SPARSE_COPY_DIVISOR = 25
# Below this density, a Gram matrix is computed by a sparse product.
_MAX_SPARSE_GRAM_DENSITY = 0.03
# Wider matrices use the row chunks of this width, which keeps the matrix products efficient.
_MAX_GRAM_CHUNK_WIDTH = 1024
_PROBE_COUNT = 24

# The lock of each design's cache. It is not an attribute, because designs are pickled.
_cache_locks: WeakKeyDictionary[Design, threading.RLock] = WeakKeyDictionary()


class Design(Operator):
    """A matrix X with one row per observation. The default methods use only `apply` and `adjoint`."""

    # In a result of `scale_columns`: the original design, and the scale.
    unscaled: tuple[Design, Array] | None = None

    @abstractmethod
    def select_rows(self, indices: Index | slice) -> Design: ...

    def select_columns(self, indices: Index) -> Design:
        """Return the columns at the increasing `indices`."""
        return ExplicitDesign(self.get_dense_columns(indices))

    def get_sparse_columns(self, indices: Index) -> Sparse:
        """Return the columns at the increasing `indices` in CSC format."""
        return sp.csc_array(self.select_columns(indices).matrix)

    def compute_gram(self, weights: Array) -> Array:
        """Return Xᵀ·diag(weights)·X, for nonnegative `weights`."""
        return _assemble_symmetric(
            self.shape[1], max(self.shape), lambda rows: self.adjoint(self.apply(rows) * weights)
        )

    def compute_kernel(self, weights: Array) -> Array:
        """Return X·diag(weights)·Xᵀ, for nonnegative `weights`."""
        return _assemble_symmetric(
            self.shape[0], max(self.shape), lambda rows: self.apply(self.adjoint(rows) * weights)
        )

    def compute_gram_diagonal(self, weights: Array) -> Array:
        """Return the diagonal of `compute_gram`. It only sets scales, so a matrix-free design may estimate it."""
        signs = draw_signs(_PROBE_COUNT, self.shape[0])
        return np.asarray(np.mean(self.adjoint(signs * np.sqrt(weights)) ** 2, axis=0))

    def merge_columns(self, labels: Index, count: int, weights: Array | None = None) -> ExplicitDesign:
        """Return a design with one column per label: the weighted sum of the columns with that label."""
        merge_matrix = _create_merge_matrix(labels, count, weights).T.tocsr()
        return ExplicitDesign(
            np.vstack([self.apply(to_dense(merge_matrix[chunk])) for chunk in iter_chunks(count, max(self.shape))]).T
        )

    def arrange_diagonally(self, row_spans: Sequence[slice]) -> Design:
        """Return the sparse block-diagonal design with one block per span of rows. It is cached."""

        def create_blocks() -> Design:
            rows = [np.arange(span.start, span.stop) for span in row_spans]
            matrix = _convert_to_csr(self.select_rows(np.concatenate(rows)).matrix)
            width = self.shape[1]
            row_offsets = np.repeat(width * np.arange(len(rows)), [len(part) for part in rows])
            indices = matrix.indices + np.repeat(row_offsets, np.diff(matrix.indptr))
            shape = matrix.shape[0], width * len(rows)
            return ExplicitDesign(sp.csr_array((matrix.data, indices, matrix.indptr), shape=shape))

        return self.get_cached(tuple(row_spans), create_blocks)

    def scale_columns(self, scale: Array) -> Design:
        """Return X·diag(scale) without copying X."""
        scaled = self._create_scaled_view(scale)
        scaled.unscaled = self, scale
        return scaled

    def _create_scaled_view(self, scale: Array) -> Design:
        return ProductDesign(self, Matrix(sp.diags_array(scale, format="csr")))

    @cached_property
    def cache(self) -> dict[Any, Any]:
        """Results that depend on X alone, shared by all risks on this design. They must not be modified."""
        return {}

    def get_cached[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return `cache[key]`. If it is missing, one thread computes it while the others wait."""
        with _cache_locks.setdefault(self, threading.RLock()):
            if key not in self.cache:
                self.cache[key] = compute()
            result: T = self.cache[key]
        return result

    def compose(self, operator: Operator) -> Design:
        """Return X·operator, explicitly if that is cheap, else matrix-free."""
        row_count = self.shape[0]
        width = max(operator.shape)
        is_small = row_count * width <= (
            _MAX_COPY_ENTRIES // _SPARSE_PRODUCT_DIVISOR if self.is_sparse else _MAX_COPY_ENTRIES
        )
        product = ProductDesign(self, operator)
        if not (is_small or product.has_dense_factors) or describe_memory_shortfall(8.0 * row_count * width):
            return product
        matrix = np.empty(product.shape)
        for chunk, rows in product.iter_row_chunks():
            matrix[chunk] = rows
        return ExplicitDesign(matrix)


def _convert_to_csr(matrix: AnyMatrix) -> Sparse:
    """A dense matrix keeps its zeros, since searching for them costs as much as ten products."""
    if sp.issparse(matrix):
        return sp.csr_array(matrix)
    height, width = matrix.shape
    indices = np.tile(np.arange(width), height)
    return sp.csr_array((matrix.ravel(), indices, width * np.arange(height + 1)), shape=matrix.shape)


def _create_merge_matrix(labels: Index, count: int, weights: Array | None) -> Sparse:
    entries = np.ones(len(labels)) if weights is None else weights
    return sp.csr_array((entries, labels, np.arange(len(labels) + 1)), shape=(len(labels), count))


def _assemble_symmetric(size: int, width: int, product: Callable[[Array], Array]) -> Array:
    result = np.empty((size, size))
    for chunk in iter_chunks(size, width):
        result[chunk] = product(create_unit_rows(np.arange(size)[chunk], size))
    return result


class ExplicitDesign(Matrix, Design):
    """A dense or sparse array. Every other design reads its data through one, so passes are counted here."""

    def apply(self, rows: Array) -> Array:
        record_operation("passes")
        return super().apply(rows)

    def adjoint(self, rows: Array) -> Array:
        record_operation("passes")
        return super().adjoint(rows)

    def select_rows(self, indices: Index | slice) -> ExplicitDesign:
        return ExplicitDesign(self.matrix[indices])

    def select_columns(self, indices: Index) -> ExplicitDesign:
        return ExplicitDesign(self.matrix[:, indices])

    def _create_scaled_view(self, scale: Array) -> Design:
        return StandardizedDesign(self, np.zeros(len(scale)), scale, np.zeros((self.shape[0], 0)))

    @cached_property
    def _csc_matrix(self) -> Sparse:
        return sp.csc_array(self.matrix)

    def get_sparse_columns(self, indices: Index) -> Sparse:
        is_small = self.entry_count <= _MAX_CSC_COPY_ENTRIES
        return self._csc_matrix[:, indices] if is_small else super().get_sparse_columns(indices)

    def compute_gram(self, weights: Array) -> Array:
        return _compute_weighted_gram(self.matrix, weights)

    def compute_kernel(self, weights: Array) -> Array:
        columns = np.flatnonzero(weights)
        if self.is_sparse or not len(columns):
            return _compute_weighted_gram(self.matrix.T, weights)
        # Without an intercept's weight of 0 the weights are often equal, and X need not be copied.
        span = slice(columns[0], columns[-1] + 1)
        transposed = self.matrix.T[span]
        is_small = self.shape[0] ** 2 <= _MAX_COPY_ENTRIES
        parts = split_work(*transposed.shape) if is_small else [slice(None)]
        return reduce(
            iadd, map_threads(lambda part: _compute_weighted_gram(transposed[part], weights[span][part]), parts)
        )

    def compute_gram_diagonal(self, weights: Array) -> Array:
        record_operation("passes")
        return sum_squares(self.matrix, weights)

    def merge_columns(self, labels: Index, count: int, weights: Array | None = None) -> ExplicitDesign:
        record_operation("passes")
        if self.is_sparse or not self.matrix.flags.c_contiguous:
            return ExplicitDesign(to_dense(self.matrix @ _create_merge_matrix(labels, count, weights)))
        from regdsl_solvers.kernels.graphs import sum_columns

        starts = np.r_[0, np.flatnonzero(np.diff(labels)) + 1, len(labels)]
        sums = np.zeros((self.shape[0], count))
        sum_columns(
            self.matrix, starts, labels[starts[:-1]], np.ones(len(labels)) if weights is None else weights, sums
        )
        return ExplicitDesign(sums)


def sum_squares(matrix: AnyMatrix, weights: Array) -> Array:
    """Return weights·matrix², squaring a large matrix in chunks. A leading axis of `weights` is a batch."""
    if isinstance(matrix, np.ndarray):
        if matrix.flags.f_contiguous:
            chunks = iter_chunks(matrix.shape[1], matrix.shape[0], in_cache=True)
            return np.concatenate([weights @ np.square(matrix[:, chunk]) for chunk in chunks], axis=-1)
        chunks = iter_chunks(*matrix.shape, in_cache=True)
        return np.asarray(sum(weights[..., chunk] @ np.square(matrix[chunk]) for chunk in chunks))
    if matrix.format != "csr" or matrix.nnz <= _MAX_CSC_COPY_ENTRIES:
        return np.asarray(weights @ type(matrix)((matrix.data**2, matrix.indices, matrix.indptr), matrix.shape))
    chunks = iter_chunks(matrix.shape[0], matrix.nnz // matrix.shape[0])
    return np.asarray(sum(weights[..., chunk] @ matrix[chunk].power(2) for chunk in chunks))


def _compute_weighted_gram(matrix: AnyMatrix, weights: Array) -> Array:
    record_operation("passes")
    height, width = matrix.shape
    if height and weights.min() == weights.max() and not sp.issparse(matrix):
        gram: Array = matrix.T @ matrix
        gram *= weights[0]
        return gram
    if sp.issparse(matrix) and matrix.size < _MAX_SPARSE_GRAM_DENSITY * height * width:
        return to_dense(matrix.T @ (sp.diags_array(weights) @ matrix))
    gram = np.zeros((width, width))
    for chunk in iter_chunks(height, min(width, _MAX_GRAM_CHUNK_WIDTH)):
        scaled = to_dense(matrix[chunk]) * np.sqrt(weights[chunk, None])
        gram += scaled.T @ scaled
    return gram


class StandardizedDesign(Design):
    """[(core − shift)·scale, border]: centered and scaled data beside a few dense columns, without a copy."""

    def __init__(self, core: ExplicitDesign, shift: Array, scale: Array, border: Array) -> None:
        self.core = core
        self.shift = shift
        self.scale = scale
        self.border = border
        self.shape = (core.shape[0], core.shape[1] + border.shape[1])
        self._core_width = core.shape[1]

    def apply(self, rows: Array) -> Array:
        inner = rows[:, : self._core_width] * self.scale
        result = self.core.apply(inner)
        result -= (inner @ self.shift)[:, None]
        if (outer := rows[:, self._core_width :]).any():
            result += outer * self.border.T if self.border.shape[1] == 1 else outer @ self.border.T
        return result

    def adjoint(self, rows: Array) -> Array:
        result = np.empty((len(rows), self.shape[1]))
        inner = result[:, : self._core_width]
        np.subtract(self.core.adjoint(rows), rows.sum(axis=1, keepdims=True) * self.shift, out=inner)
        inner *= self.scale
        result[:, self._core_width :] = rows @ self.border
        return result

    @property
    def product_cost(self) -> int:
        return self.core.entry_count + self.border.size

    @property
    def entry_count(self) -> int:
        return self.product_cost if self.is_sparse else self.shape[0] * self.shape[1]

    @cached_property
    def is_sparse(self) -> bool:
        return self.core.is_sparse and not self.shift.any()

    @cached_property
    def matrix(self) -> AnyMatrix:
        if self.is_sparse:
            return sp.hstack([self.core.matrix @ sp.diags_array(self.scale), sp.csr_array(self.border)], format="csr")
        require_memory(8.0 * self.entry_count, f"a dense copy of the {self.shape[0]:,} x {self.shape[1]:,} data")
        result = np.empty(self.shape)
        left = np.subtract(to_dense(self.core.matrix), self.shift, out=result[:, : self._core_width])
        if (self.scale != 1).any():
            left *= self.scale
        result[:, self._core_width :] = self.border
        return result

    def select_rows(self, indices: Index | slice) -> Design:
        view = StandardizedDesign(self.core.select_rows(indices), self.shift, self.scale, self.border[indices])
        copies_rows = not (isinstance(indices, slice) or self.core.is_sparse)
        return ExplicitDesign(view.matrix) if copies_rows and view.entry_count <= _MAX_COPY_ENTRIES else view

    def _create_scaled_view(self, scale: Array) -> Design:
        core_scale, border_scale = np.split(scale, [self._core_width])
        return StandardizedDesign(self.core, self.shift, self.scale * core_scale, self.border * border_scale)

    def _split_indices(self, indices: Index) -> tuple[Index, Index]:
        return indices[indices < self._core_width], indices[indices >= self._core_width] - self._core_width

    def select_columns(self, indices: Index) -> Design:
        inner, outer = self._split_indices(indices)
        if not len(inner):
            return ExplicitDesign(self.border[:, outer])
        if self.core.is_sparse:
            return StandardizedDesign(
                self.core.select_columns(inner), self.shift[inner], self.scale[inner], self.border[:, outer]
            )
        return ExplicitDesign(self.get_dense_columns(indices))

    def get_dense_columns(self, indices: Index) -> Array:
        inner = np.minimum(indices, self._core_width - 1)
        in_border = indices >= self._core_width
        columns = self.core.get_dense_columns(inner)
        columns -= self.shift[inner]
        columns *= self.scale[inner]
        columns[:, in_border] = self.border[:, indices[in_border] - self._core_width]
        return columns

    def get_sparse_columns(self, indices: Index) -> Sparse:
        if not self.is_sparse:
            return super().get_sparse_columns(indices)
        inner, outer = self._split_indices(indices)
        core = self.core.get_sparse_columns(inner)
        if (self.scale != 1).any():
            core.data *= np.repeat(self.scale[inner], np.diff(core.indptr))
        return sp.hstack([core, sp.csc_array(self.border[:, outer])], format="csc")

    def compute_gram(self, weights: Array) -> Array:
        inner = self.core.compute_gram(weights) * np.outer(self.scale, self.scale)
        sums = self.adjoint(np.vstack([weights, self.border.T * weights]))
        if (shift := self.shift * self.scale).any():
            cross_term = np.outer(sums[0, : self._core_width] + weights.sum() / 2 * shift, shift)
            inner -= cross_term + cross_term.T
        gram = np.empty((self.shape[1], self.shape[1]))
        gram[: self._core_width, : self._core_width] = inner
        gram[self._core_width :] = sums[1:]
        gram[:, self._core_width :] = gram[self._core_width :].T
        return gram

    def compute_kernel(self, weights: Array) -> Array:
        inner = weights[: self._core_width] * self.scale**2
        cross_term = self.core.apply((inner * self.shift)[None]) - inner @ self.shift**2 / 2
        kernel = self.core.compute_kernel(inner)
        kernel -= cross_term
        kernel -= cross_term.T
        if (outer := weights[self._core_width :]).any():
            kernel += (self.border * outer) @ self.border.T
        return kernel

    def compute_gram_diagonal(self, weights: Array) -> Array:
        inner = self.core.compute_gram_diagonal(weights)
        if self.shift.any():
            inner += self.shift * (weights.sum() * self.shift - 2 * self.core.adjoint(weights[None])[0])
        return np.hstack([np.maximum(inner, 0) * self.scale**2, weights @ self.border**2])

    def merge_columns(self, labels: Index, count: int, weights: Array | None = None) -> ExplicitDesign:
        core_labels, border_labels = np.split(labels, [self._core_width])
        core_weights, border_weights = np.split(
            np.ones(len(labels)) if weights is None else weights, [self._core_width]
        )
        core_weights = core_weights * self.scale
        sums = self.core.merge_columns(core_labels, count, core_weights).matrix
        shifts = np.bincount(core_labels, core_weights * self.shift, count)
        sums += self.border @ _create_merge_matrix(border_labels, count, border_weights) - shifts
        return ExplicitDesign(sums)


def create_standardized_design(core: AnyMatrix, shift: Array, scale: Array, border: Array) -> Design:
    """Return the design [(core − shift)·scale, border]: a copy if it is small, else a view."""
    view = StandardizedDesign(ExplicitDesign(core), shift, scale, border)
    is_small = view.shape[0] * view.shape[1] <= _MAX_COPY_ENTRIES // (_SPARSE_COPY_DIVISOR if sp.issparse(core) else 1)
    return ExplicitDesign(to_dense(view.matrix)) if is_small else view


class ProductDesign(Design):
    """The matrix-free product base·operator."""

    def __init__(self, base: Design, operator: Operator) -> None:
        self.base = base
        self.operator = operator
        self.shape = (base.shape[0], operator.shape[1])

    def apply(self, rows: Array) -> Array:
        return self.base.apply(self.operator.apply(rows))

    def adjoint(self, rows: Array) -> Array:
        return self.operator.adjoint(self.base.adjoint(rows))

    @property
    def product_cost(self) -> int:
        return self.base.product_cost + self.operator.product_cost

    @property
    def has_dense_base(self) -> bool:
        return 2 * self.base.product_cost >= self.shape[0] * max(self.operator.shape)

    @property
    def has_dense_factors(self) -> bool:
        return self.has_dense_base and 2 * self.operator.product_cost >= max(self.operator.shape) ** 2

    def iter_row_chunks(self) -> Iterator[tuple[slice, Array]]:
        """Yield the entries, a slice of rows at a time."""
        width = max(self.operator.shape)
        for chunk in iter_chunks(self.shape[0], width, in_cache=not self.has_dense_factors):
            yield chunk, self.operator.adjoint(to_dense(self.base.select_rows(chunk).matrix))

    def select_rows(self, indices: Index | slice) -> ProductDesign:
        return ProductDesign(self.base.select_rows(indices), self.operator)

    def compute_gram(self, weights: Array) -> Array:
        if self.base.shape[1] > 2 * self.shape[1]:
            return super().compute_gram(weights)
        return self.operator.adjoint(self.operator.adjoint(self.base.compute_gram(weights)).T)
