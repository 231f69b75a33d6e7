"""Moment compression: p + 1 synthetic rows with the second moments of a least-squares problem on p columns.

The rows are the Cholesky factor of the Gram matrix of [X, y], so they have the same objective at every point.
"""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from regdsl_solvers.common.arrays import Array, Index
from regdsl_solvers.common.counters import record_operation
from regdsl_solvers.linalg.factors import factorize_cholesky

# A smaller diagonal entry of a Gram matrix has underflowed.
_MIN_SQUARED_NORM = 1e-290
# If the columns before it explain all but this fraction of a column or target, the moments lose significant digits.
_MIN_UNEXPLAINED_FRACTION = 1e-6


@dataclass(frozen=True, eq=False)
class SyntheticRows:
    """Rows of equal weight. The intercept's column of `X`, if there is one, holds ones."""

    X: Array
    # Shape (outputs, rows).
    targets: Array
    row_weight: float


def compress_moments(
    gram: Array, products: Array, squares: Array, intercept: int | None, *, may_be_singular: bool = False
) -> SyntheticRows | None:
    """Return rows with the given moments, or None if those have too few digits for a certificate.

    `gram` is XᵀWX. For each output, `products` has the row yᵀWX and `squares` the entry yᵀWy. `intercept` is the index
    of X's column of ones. If `may_be_singular`, columns may depend on others to rounding, as indicators do beside an
    intercept. The moments cannot tell whether that dependence is exact, so the rows then support no certificate.
    """
    nonzero = np.flatnonzero(gram.diagonal() > _MIN_SQUARED_NORM)
    if np.delete(products, nonzero, axis=1).any():
        return None
    block = gram[nonzero].take(nonzero, axis=1)
    try:
        if may_be_singular:
            factor = factorize_cholesky(block, np.zeros(len(nonzero)))
        else:
            record_operation("factorizations")
            factor = np.linalg.cholesky(block).T
    except np.linalg.LinAlgError:
        return None
    if not may_be_singular and (factor.diagonal() ** 2 < _MIN_UNEXPLAINED_FRACTION * gram.diagonal()[nonzero]).any():
        return None
    table = _extend_factor(factor, nonzero, products, squares)
    if (table[-1, len(gram) :] ** 2 < _MIN_UNEXPLAINED_FRACTION * squares).any():
        return None
    return _create_rows(table, intercept)


def compress_damped_moments(
    gram: Array, damping: Array, products: Array, squares: Array, intercept: int | None
) -> SyntheticRows:
    """Return rows as `compress_moments` does, for the Gram matrix gram + diag(damping), which may be singular."""
    nonzero = np.flatnonzero(gram.diagonal() + damping > 0)
    factor = factorize_cholesky(gram[np.ix_(nonzero, nonzero)], damping[nonzero])
    return _create_rows(_extend_factor(factor, nonzero, products, squares), intercept)


def _extend_factor(factor: Array, columns: Index, products: Array, squares: Array) -> Array:
    """Return [X, Y] from the upper Cholesky `factor` of the Gram matrix on `columns`. The other columns are 0."""
    output_count, width = products.shape
    table = np.zeros((width + 1, width + output_count))
    table[: len(columns), columns] = factor
    if len(columns):
        # One vector at a time: a matrix solve would start SciPy's BLAS threads beside NumPy's.
        for output, row in enumerate(products):
            table[: len(columns), width + output] = scipy.linalg.blas.dtrsv(factor, row[columns], trans=1)
    explained = np.sum(table[:, width:] ** 2, axis=0)
    table[width, width:] = np.sqrt(np.maximum(squares - explained, 0))
    return table


def _create_rows(table: Array, intercept: int | None) -> SyntheticRows:
    """Rotate and scale the rows of [X, Y] so that the intercept's column holds ones. Overwrites `table`."""
    row_count = len(table)
    width = row_count - 1
    total_weight = 1.0 if intercept is None else float(table[:, intercept] @ table[:, intercept])
    if not total_weight:
        return SyntheticRows(np.ones((row_count, width)), np.zeros_like(table[:, width:].T), 0.0)
    row_weight = total_weight / row_count
    table /= np.sqrt(row_weight)
    if intercept is not None:
        # A Householder reflection of the rows preserves the moments.
        normal = table[:, intercept] - 1
        table -= np.outer(normal, 2 * normal @ table / (normal @ normal))
    return SyntheticRows(np.ascontiguousarray(table[:, :width]), table[:, width:].T, row_weight)
