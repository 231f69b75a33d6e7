"""Learned encoders, as arrays: the steps that turn a matrix of inputs into features.

Each step reads some columns of a working matrix, which starts as the inputs, and appends its own. A step handles all
the variables of its statement at once, so that one row costs a few array operations, however many variables it has.
"""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import factorial

import numpy as np
import scipy.sparse as sp

from regdsl.common.errors import warn
from regdsl.common.records import stored
from regdsl.data.frames.documents import normalize_rows
from regdsl.data.frames.text_column import format_value
from regdsl.data.variables import Variables
from regdsl_solvers.common.arrays import AnyMatrix, Array, Index, Mask, iter_chunks, to_dense

# The number of cubic B-splines that are nonzero at a point.
SPLINE_ORDER = 4
# The working matrix is dense up to this width, or up to this number of entries.
_MAX_DENSE_WIDTH = 1000
_MAX_DENSE_ENTRIES = 100_000
# A wider working matrix is processed in chunks of as many rows as one of this width.
_SPARSE_CHUNK_WIDTH = 256


def _scatter(values: Array, indices: Index, width: int, *, is_sparse: bool) -> AnyMatrix:
    """Return the matrix with `values[i, k]` in row i and column `indices[i, k]`."""
    if is_sparse:
        row_starts = values.shape[1] * np.arange(len(values) + 1)
        return sp.csr_array((values.ravel(), indices.ravel(), row_starts), shape=(len(values), width))
    matrix = np.zeros((len(values), width))
    matrix[np.arange(len(values))[:, None], indices] = values
    return matrix


@stored("imputer")
@dataclass(frozen=True, eq=False)
class Imputer:
    """Appends each column with its median in place of NaN, and then the missing-value indicators."""

    columns: Index
    medians: Array
    has_indicator: Mask

    def __call__(self, X: AnyMatrix) -> AnyMatrix:
        values = to_dense(X[:, self.columns])
        is_missing = np.isnan(values)
        return np.hstack([np.where(is_missing, self.medians, values), is_missing[:, self.has_indicator]])


@stored("spline_basis")
@dataclass(frozen=True, eq=False)
class SplineBasis:
    """Appends the basis of scikit-learn's `SplineTransformer`, which is constant beyond the outer knots."""

    columns: Index
    # One increasing row for each column.
    knots: Array

    @cached_property
    def _polynomials(self) -> Array:
        """The coefficients by column and interval, power of the position in the interval, and nonzero B-spline."""
        from scipy.interpolate import BSpline

        intervals = np.arange(self.knots.shape[1] - 1)[:, None]
        padding = np.arange(1, SPLINE_ORDER)
        tables = []
        for knots in self.knots:
            knots = (knots - knots[0]) / np.ptp(knots)
            steps = np.diff(knots)
            padded = np.r_[-steps[0] * padding[::-1], knots, knots[-1] + steps[-1] * padding]
            basis = BSpline(padded, np.eye(len(padded) - SPLINE_ORDER), SPLINE_ORDER - 1)
            taylor = [basis(knots[:-1], nu) * steps[:, None] ** nu / factorial(nu) for nu in range(SPLINE_ORDER)]
            tables.append(np.stack([term[intervals, intervals + np.arange(SPLINE_ORDER)] for term in taylor], axis=1))
        return np.concatenate(tables)

    def __call__(self, X: AnyMatrix) -> AnyMatrix:
        column_count, knot_count = self.knots.shape
        values = np.clip(to_dense(X[:, self.columns]), self.knots[:, 0], self.knots[:, -1])
        intervals = (values >= self.knots.T[1:-1, None]).sum(axis=0)
        columns = np.arange(column_count)
        left = self.knots[columns, intervals]
        positions = (values - left) / (self.knots[columns, intervals + 1] - left)
        polynomials = self._polynomials.take(columns * (knot_count - 1) + intervals, axis=0)
        powers = np.vander(positions.ravel(), SPLINE_ORDER, increasing=True).reshape(*values.shape, SPLINE_ORDER)
        basis = np.maximum(np.einsum("ijk,ijkl->ijl", powers, polynomials), 0)
        size = knot_count + SPLINE_ORDER - 2
        indices = (columns * size + intervals)[..., None] + np.arange(SPLINE_ORDER)
        shape = len(values), column_count * SPLINE_ORDER
        return _scatter(basis.reshape(shape), indices.reshape(shape), column_count * size, is_sparse=sp.issparse(X))


@stored("discretizer")
@dataclass(frozen=True, eq=False)
class Discretizer:
    """Appends an indicator for each threshold: 1 from it up to the next or, if `is_exact`, only at it."""

    columns: Index
    thresholds: tuple[Array, ...]
    is_exact: bool

    def __call__(self, X: AnyMatrix) -> AnyMatrix:
        values = to_dense(X[:, self.columns])
        is_matched = np.ones(values.shape)
        indices = np.empty(values.shape, dtype=np.intp)
        width = 0
        for column, thresholds in enumerate(self.thresholds):
            levels = np.maximum(thresholds.searchsorted(values[:, column], "right") - 1, 0)
            if self.is_exact:
                is_matched[:, column] = thresholds[levels] == values[:, column]
            indices[:, column] = width + levels
            width += len(thresholds)
        return _scatter(is_matched, indices, width, is_sparse=sp.issparse(X))


@stored("recoder")
@dataclass(frozen=True, eq=False)
class Recoder:
    """Appends sums of indicators, which reorder or merge levels."""

    columns: Index
    # One row for each new level, with a 1 for each column that belongs to it.
    membership: sp.csr_array

    def __call__(self, X: AnyMatrix) -> AnyMatrix:
        recoded: AnyMatrix = (self.membership @ X[:, self.columns].T).T
        return recoded


@stored("tf_idf")
@dataclass(frozen=True, eq=False)
class TfIdf:
    """Appends the tf-idf of one variable's word counts, in rows of unit norm."""

    columns: Index
    idf: Array
    is_sublinear: bool

    def __call__(self, X: AnyMatrix) -> AnyMatrix:
        counts = sp.csr_array(X[:, self.columns])
        frequencies = 1 + np.log(counts.data) if self.is_sublinear else counts.data
        counts.data = frequencies * self.idf[counts.indices]
        return normalize_rows(counts)


@stored("products")
@dataclass(frozen=True, eq=False)
class Products:
    """Appends the product of each of `columns` with the corresponding one of `factors`."""

    columns: Index
    factors: Index

    def __call__(self, X: AnyMatrix) -> AnyMatrix:
        return X[:, self.columns] * X[:, self.factors]


Step = Imputer | SplineBasis | Discretizer | Recoder | TfIdf | Products


@stored("encoding")
@dataclass(frozen=True, eq=False)
class Encoding:
    """The `feature` statements of a spec, as learned from some rows."""

    steps: tuple[Step, ...]
    # The width of the working matrix after the last step, and its column for each feature.
    working_width: int
    columns: Index
    variables: Variables
    is_sparse: bool
    # Which inputs may be NaN.
    optional_mask: Mask
    # The input column of each variable that is encoded from one number.
    sources: dict[str, int]
    # For each such variable that is categorical, the values that are levels. They include NaN if it is imputed.
    known_values: dict[str, Array]

    @property
    def input_count(self) -> int:
        return len(self.optional_mask)

    def __call__(self, X: AnyMatrix) -> AnyMatrix:
        """Return the features of the inputs X."""
        row_count = X.shape[0]
        if row_count * self.working_width <= _MAX_DENSE_ENTRIES:
            return self._encode_chunk(to_dense(X))
        is_wide = self.working_width > _MAX_DENSE_WIDTH
        chunks = list(iter_chunks(row_count, _SPARSE_CHUNK_WIDTH if is_wide else self.working_width))
        blocks = (self._encode_chunk(sp.csr_array(X[chunk]) if is_wide else to_dense(X[chunk])) for chunk in chunks)
        if self.is_sparse:
            return _stack_sparse_rows(map(sp.csr_array, blocks), (row_count, len(self.columns)))
        features = np.empty((row_count, len(self.columns)))
        for chunk, block in zip(chunks, blocks, strict=True):
            features[chunk] = to_dense(block)
        return features

    def _encode_chunk(self, X: AnyMatrix) -> AnyMatrix:
        for step in self.steps:
            block = step(X)
            X = sp.hstack([X, sp.csr_array(block)], "csr") if sp.issparse(X) else np.hstack([X, to_dense(block)])
        return X.take(self.columns, axis=1) if isinstance(X, np.ndarray) else X[:, self.columns]

    def warn_of_unknown_levels(self, X: AnyMatrix) -> None:
        """Warn of numbers that are none of their variable's levels, as `Columns` does for text."""
        for name, known in self.known_values.items():
            values = to_dense(X[:, [self.sources[name]]]).ravel()
            nearest = known[np.minimum(known.searchsorted(values), len(known) - 1)]
            if (is_unknown := (nearest != values) & ~(np.isnan(nearest) & np.isnan(values))).any():
                row = int(np.argmax(is_unknown))
                value = format_value(values[row])
                cause = "the category is missing" if value is None else f"training did not see the category {value!r}"
                count = np.count_nonzero(is_unknown)
                warn(f"X, row {row}, column {name!r}: {cause}; such rows ({count:,}) are in none of its categories")


def _stack_sparse_rows(blocks: Iterable[sp.csr_array], shape: tuple[int, int]) -> sp.csr_array:
    """Stack blocks of rows. Unlike `sp.vstack`, it holds one block at a time, which halves the peak memory."""
    data = array("d")
    indices = array("i")
    row_lengths = [np.zeros(1, dtype=np.intp)]
    for block in blocks:
        block.eliminate_zeros()
        block.sort_indices()
        data.frombytes(block.data.tobytes())
        indices.frombytes(block.indices.astype(np.intc).tobytes())
        row_lengths.append(np.diff(block.indptr))
    row_starts = np.cumsum(np.concatenate(row_lengths), dtype=sp.get_index_dtype(maxval=len(data)))
    return sp.csr_array((np.frombuffer(data), np.frombuffer(indices, np.intc), row_starts), shape=shape)
