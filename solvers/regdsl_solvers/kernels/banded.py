"""LU factorization of a band matrix with partial pivoting. For narrow bands it is several times faster than LAPACK's.

With the half bandwidth b, `band` has 3·b + 1 columns, and `band[i, j − i + b]` is the entry (i, j). The last b columns
receive the fill that row exchanges cause.
"""

import numpy as np

from regdsl_solvers.common.arrays import Array, Index
from regdsl_solvers.kernels.jit import compile_kernel


@compile_kernel
def scatter_symmetric(band: Array, rows: Index, starts: Index, columns: Index, entries: Array) -> None:
    """Write a CSR matrix, whose k-th row is the row `rows[k]`, and its transpose into `band`."""
    half_width = band.shape[1] // 3
    for k in range(len(rows)):
        i = rows[k]
        for entry in range(starts[k], starts[k + 1]):
            j = columns[entry]
            band[i, j - i + half_width] = entries[entry]
            band[j, i - j + half_width] = entries[entry]


@compile_kernel
def factorize_band(band: Array, pivots: Index) -> None:
    """Overwrite `band` with its factors, with U's diagonal inverted. Row k is exchanged with row k + pivots[k]."""
    size = len(band)
    width = np.uint64(band.shape[1])
    half_width = np.uint64(band.shape[1] // 3)
    one = np.uint64(1)  # unsigned indices need no check for negative values
    entries = band.reshape(-1)
    for k in range(size):
        diagonal = np.uint64(k) * width + half_width
        below_count = np.uint64(min(band.shape[1] // 3, size - 1 - k))
        pivot = np.uint64(0)
        largest = abs(entries[diagonal])
        for i in range(one, below_count + one):
            if abs(entries[diagonal + i * (width - one)]) > largest:
                pivot = np.uint64(i)
                largest = abs(entries[diagonal + i * (width - one)])
        pivots[k] = pivot
        if pivot:
            other = diagonal + pivot * (width - one)
            for j in range(width - half_width):
                entries[diagonal + j], entries[other + j] = entries[other + j], entries[diagonal + j]
        entries[diagonal] = 1 / entries[diagonal]
        for i in range(one, below_count + one):
            other = diagonal + i * (width - one)
            if entries[other] != 0:
                factor = entries[other] * entries[diagonal]
                entries[other] = factor
                for j in range(one, width - half_width):
                    entries[other + j] -= factor * entries[diagonal + j]


@compile_kernel
def solve_band(band: Array, pivots: Index, rhs: Array) -> None:
    """Overwrite `rhs` with the solution, given the factors. `rhs` is padded with 2·b zeros."""
    size = np.uint64(len(band))
    width = np.uint64(band.shape[1])
    half_width = np.uint64(band.shape[1] // 3)
    one = np.uint64(1)
    entries = band.reshape(-1)
    for k in range(size):
        other = k + np.uint64(pivots[k])
        known = rhs[other]
        rhs[other] = rhs[k]
        rhs[k] = known
        for i in range(one, min(half_width + one, size - k)):
            rhs[k + i] -= entries[k * width + half_width + i * (width - one)] * known
    for reversed_index in range(size):
        row = size - one - np.uint64(reversed_index)
        total = rhs[row]
        for j in range(width - half_width - one):
            distance = width - half_width - one - j
            total -= entries[row * width + half_width + distance] * rhs[row + distance]
        rhs[row] = total * entries[row * width + half_width]


@compile_kernel
def solve_band_batch(band: Array, pivots: Index, rhs: Array) -> None:
    """Do as `solve_band` for each column of `rhs`, which has no padding. The loops over the columns vectorize."""
    size, count = rhs.shape
    half_width = band.shape[1] // 3
    for k in range(size):
        known = rhs[k]
        if pivots[k]:
            other = rhs[k + pivots[k]]
            for column in range(count):
                known[column], other[column] = other[column], known[column]
        for i in range(1, min(half_width + 1, size - k)):
            factor = band[k + i, half_width - i]
            if factor != 0:
                other = rhs[k + i]
                for column in range(count):
                    other[column] -= factor * known[column]
    for k in range(size - 1, -1, -1):
        unknown = rhs[k]
        for j in range(1, min(2 * half_width + 1, size - k)):
            factor = band[k, half_width + j]
            if factor != 0:
                known = rhs[k + j]
                for column in range(count):
                    unknown[column] -= factor * known[column]
        reciprocal = band[k, half_width]
        for column in range(count):
            unknown[column] *= reciprocal


@compile_kernel
def add_weighted_rows(factor: Array, first_columns: Index, rows: Array, weights: Array) -> None:
    """Add Σ weight·a·aᵀ to L·D·Lᵀ by Givens rotations without square roots (Gentleman 1973).

    `factor[j]` holds D's entry j, then column j of L below its diagonal. L must be the identity at the start. Row k of
    `rows` holds a's entries from `first_columns[k]` on, which must not decrease. Overwrites `rows`.
    """
    width = factor.shape[1]
    for k in range(len(rows)):
        weight = weights[k]
        for i in range(width):
            entry = rows[k, i]
            if entry != 0 and weight != 0:
                j = first_columns[k] + i
                pivot = factor[j, 0] + weight * entry**2
                cosine = factor[j, 0] / pivot
                sine = weight * entry / pivot
                weight *= cosine
                factor[j, 0] = pivot
                for distance in range(1, width - i):
                    old = rows[k, i + distance]
                    rows[k, i + distance] = old - entry * factor[j, distance]
                    factor[j, distance] = cosine * factor[j, distance] + sine * old
