"""Array types and small helpers shared by the whole package."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.sparse as sp
from numpy.typing import ArrayLike, NDArray

type Array = NDArray[np.floating[Any]]
type Index = NDArray[np.integer[Any]]
type Mask = NDArray[np.bool_]
type Sparse = sp.csr_array
type AnyMatrix = Array | Sparse

_CHUNK_ENTRIES = 1 << 21
_CACHE_CHUNK_ENTRIES = 1 << 16
_MIN_CHUNK_ROWS = 16
_CACHE_LINE_BYTES = 64


def to_dense(matrix: AnyMatrix) -> Array:
    return np.asarray(matrix.toarray() if isinstance(matrix, sp.sparray) else matrix)


def multiply(left: Array, right: Array) -> Array:
    """Return left·right. `@` holds the GIL if the result is small, and `dot` copies a matrix that is a slice."""
    return np.asarray(np.dot(left, right) if right.flags.forc else left @ right)


def iter_chunks(count: int, width: int, *, in_cache: bool = False) -> Iterator[slice]:
    """Split `count` rows of `width` entries into slices whose temporary copies are small, or fit in the CPU cache."""
    step = max(_MIN_CHUNK_ROWS, (_CACHE_CHUNK_ENTRIES if in_cache else _CHUNK_ENTRIES) // max(width, 1))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def create_unit_rows(indices: Index, width: int) -> Array:
    """Return the rows `indices` of the identity matrix."""
    rows = np.zeros((len(indices), width))
    rows[np.arange(len(indices)), indices] = 1
    return rows


def find_index(value: int | None, indices: Index) -> int | None:
    """Return the index of the first occurrence of `value` in `indices`, or None."""
    matches = np.flatnonzero(indices == value)
    return int(matches[0]) if len(matches) else None


def divide_safely(numerator: ArrayLike, denominator: ArrayLike, otherwise: float = 0.0) -> Array:
    """Return the quotient, or `otherwise` where the denominator is zero."""
    result = np.full(np.broadcast(numerator, denominator).shape, otherwise)
    np.divide(numerator, denominator, out=result, where=np.not_equal(denominator, 0))
    return result


def sum_by_label(labels: Index, values: Array, count: int = 0) -> Array:
    """Return the sum of `values` for each label, padded with zeros to `count` entries."""
    return np.asarray(np.bincount(labels, values, count), dtype=float)


def dot(left: Array, right: Array) -> float:
    return float(np.vdot(left, right))


def draw_signs(*shape: int) -> Array:
    """Return seeded Rademacher probes, for Hutchinson's estimate of a diagonal."""
    return 2.0 * np.random.default_rng(0).integers(2, size=shape) - 1


def allocate_aligned(size: int, dtype: type[np.floating]) -> Array:
    """Return a vector of zeros that starts on a cache line, so that no vector load straddles two."""
    buffer = np.zeros(size + _CACHE_LINE_BYTES, dtype)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES // buffer.itemsize
    return buffer[start : start + size]
