"""Upper bounds on an operator's AᵀA that are cheap to factorize."""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from regdsl_solvers.common.arrays import AnyMatrix, Array, dot, draw_signs, to_dense
from regdsl_solvers.linalg.operators import Operator
from regdsl_solvers.linalg.sparsity import estimate_dense_block_size

# Up to this width, a dense AᵀA is cheap.
_MAX_SMALL_WIDTH = 300
# A sparse AᵀA is used if it takes at most this many products per column to form, and its factor fills in little.
_MAX_PRODUCTS_PER_COLUMN = 300
_MAX_DENSE_BLOCK_SIZE = 260
_POWER_ITERATIONS = 20
# The power method underestimates the norm.
_NORM_MARGIN = 1.1
_ISOMETRY_TOLERANCE = 1e-9


@dataclass(frozen=True, eq=False)
class GramBound:
    """A `matrix` that is at least AᵀA in the positive semidefinite order."""

    matrix: AnyMatrix
    is_exact: bool

    @classmethod
    def from_operator(cls, operator: Operator) -> GramBound:
        """Return AᵀA itself if it is diagonal, has a sparse factor, or is no costlier than A. Else it is diagonal."""
        width = operator.shape[1]
        probe = operator.adjoint(np.random.default_rng(0).standard_normal((1, operator.shape[0])))
        is_read = (probe[0] != 0).astype(float)
        signs = draw_signs(1, width) * is_read
        if np.abs(operator.adjoint(operator.apply(signs)) - signs).max() <= _ISOMETRY_TOLERANCE:
            return cls(sp.diags_array(is_read, format="csr"), is_exact=True)
        if operator.is_sparse:
            matrix = sp.csr_array(operator.matrix)
            product_count = np.sum(np.diff(matrix.indptr) ** 2.0)
            if (
                product_count <= _MAX_PRODUCTS_PER_COLUMN * width
                and estimate_dense_block_size([matrix]) <= _MAX_DENSE_BLOCK_SIZE
            ):
                return cls(sp.csr_array(matrix.T @ matrix), is_exact=True)
        if width <= _MAX_SMALL_WIDTH or 4 * operator.product_cost >= width**2:
            return cls(to_dense(operator.matrix.T @ operator.matrix), is_exact=True)
        if operator.is_sparse:  # Gershgorin's bound
            sizes = abs(operator.matrix)
            return cls(sp.diags_array(sizes.sum(axis=1) @ sizes, format="csr"), is_exact=False)
        squared_norm = _estimate_squared_norm(operator, probe)
        return cls(sp.diags_array(_NORM_MARGIN * squared_norm * is_read, format="csr"), is_exact=False)


def _estimate_squared_norm(operator: Operator, vector: Array) -> float:
    """Return the largest eigenvalue of AᵀA, by the power method from `vector`."""
    for _ in range(_POWER_ITERATIONS):
        vector = operator.adjoint(operator.apply(vector / np.sqrt(dot(vector, vector))))
    return float(np.sqrt(dot(vector, vector)))
