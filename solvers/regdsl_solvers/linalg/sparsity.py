"""Measures of a sparse matrix's pattern that predict the cost of a factorization."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from regdsl_solvers.common.arrays import Index, Sparse
from regdsl_solvers.linalg.operators import Operator

# A matrix with at most this many nonzeros per row, on average, has a Gram matrix about as sparse as itself.
_MAX_MEAN_ROW_ENTRIES = 2.5
# A fill-reducing order puts a row or a column with more nonzeros last.
_MAX_SPARSE_LINE_ENTRIES = 100
# Up to this bandwidth, a better order is not searched for.
_SMALL_BANDWIDTH = 100


def has_sparse_gram(operator: Operator) -> bool:
    return operator.is_sparse and operator.entry_count <= _MAX_MEAN_ROW_ENTRIES * operator.shape[0]


def has_diagonal_gram(design: Operator, intercept: int | None) -> bool:
    """Return whether `design` is sparse, and each row has at most one nonzero beside the column `intercept`."""
    max_row_entries = 1 if intercept is None else 2
    if not design.is_sparse or design.entry_count > max_row_entries * design.shape[0]:
        return False
    return bool(np.diff(sp.csr_array(design.matrix).indptr).max(initial=0) <= max_row_entries)


def find_column_ranges(matrix: Sparse) -> tuple[Index, Index]:
    """Return the first and the last column of each row's nonzeros, or 0 for an empty row."""
    ranges = np.zeros((2, matrix.shape[0]), dtype=np.intp)
    rows = np.flatnonzero(np.diff(matrix.indptr))
    if len(rows):
        ranges[0, rows] = np.minimum.reduceat(matrix.indices, matrix.indptr[rows])
        ranges[1, rows] = np.maximum.reduceat(matrix.indices, matrix.indptr[rows])
    return ranges[0], ranges[1]


def compute_bandwidth(matrix: Sparse) -> int:
    """Return the half bandwidth of AᵀA, which is the greatest distance between two nonzeros in a row of A."""
    first, last = find_column_ranges(matrix)
    return int((last - first).max(initial=0))


def estimate_dense_block_size(matrices: Sequence[Sparse]) -> int:
    """Return about the size of the largest dense block in a sparse factor of [[I, Aᵀ], [A, I]], for the stacked A.

    That is the number of dense rows and columns, plus the bandwidth of the rest in the reverse Cuthill-McKee order.
    """
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    pattern = sp.vstack([sp.csr_array(matrix, dtype=bool) for matrix in matrices], format="csr")
    is_dense_row = np.diff(pattern.indptr) > _MAX_SPARSE_LINE_ENTRIES
    is_dense_column = np.bincount(pattern.indices, minlength=pattern.shape[1]) > _MAX_SPARSE_LINE_ENTRIES
    if dense_count := int(np.count_nonzero(is_dense_row) + np.count_nonzero(is_dense_column)):
        pattern = pattern[~is_dense_row][:, ~is_dense_column]
    if (bandwidth := compute_bandwidth(pattern)) > _SMALL_BANDWIDTH:
        order = reverse_cuthill_mckee(sp.csr_array(pattern.T @ pattern), symmetric_mode=True)
        bandwidth = min(bandwidth, compute_bandwidth(pattern[:, order]))
    return bandwidth + dense_count
