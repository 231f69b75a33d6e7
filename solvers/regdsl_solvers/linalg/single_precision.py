"""A float32 copy of a design, for products with many vectors at once."""

import numpy as np
import scipy.sparse as sp

from regdsl_solvers.common.arrays import AnyMatrix, Array, Index, iter_chunks, to_dense
from regdsl_solvers.common.counters import record_operation
from regdsl_solvers.linalg.design import Design

# Above this density, a dense product is faster than a sparse one.
_MAX_SPARSE_DENSITY = 0.25


class SinglePrecisionDesign(Design):
    """Its products return Fortran-ordered arrays, and are fastest on those."""

    def __init__(self, matrix: AnyMatrix) -> None:
        self.matrix = matrix.astype(np.float32, copy=False)
        self.shape = (matrix.shape[0], matrix.shape[1])
        self._transposed = sp.csr_array(self.matrix.T) if sp.issparse(matrix) else self.matrix.T

    @classmethod
    def from_design(cls, design: Design) -> SinglePrecisionDesign:
        """Return the copy of `design`, which all risks on it share."""
        return design.get_cached(cls, lambda: cls(_copy_entries(design)))

    def apply(self, rows: Array) -> Array:
        return _multiply(self.matrix, rows.T).T

    def adjoint(self, rows: Array) -> Array:
        return _multiply(self._transposed, rows.T).T

    def select_rows(self, indices: Index | slice) -> SinglePrecisionDesign:
        return SinglePrecisionDesign(self.matrix[indices])


def _copy_entries(design: Design) -> AnyMatrix:
    row_count, width = design.shape
    if design.is_sparse and design.entry_count <= _MAX_SPARSE_DENSITY * row_count * width:
        # The slice keeps the design from caching a float64 matrix.
        return sp.csr_array(design.select_rows(slice(None)).matrix, dtype=np.float32)
    matrix = np.empty(design.shape, np.float32)
    for chunk in iter_chunks(row_count, width):
        matrix[chunk] = to_dense(design.select_rows(chunk).matrix)
    return matrix


def _multiply(matrix: AnyMatrix, columns: Array) -> Array:
    record_operation("passes")
    columns = np.ascontiguousarray(columns, np.float32)
    if isinstance(matrix, np.ndarray) or columns.shape[1] == 1:
        return np.asarray(matrix @ columns)
    from regdsl_solvers.kernels.batched import multiply_sparse

    product = np.empty((matrix.shape[0], columns.shape[1]), np.float32)
    # Unsigned indices spare the kernel the test for negative ones.
    indices = matrix.indices.view(f"u{matrix.indices.itemsize}")
    multiply_sparse(matrix.indptr, indices, matrix.data, columns, product)
    return product
