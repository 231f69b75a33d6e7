"""Ridge regression on many targets at once, to the accuracy that finding a subspace needs."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from regdsl.structure.reductions.weighted_design import MAX_DIRECT_SIZE, WeightedDesign
from regdsl_solvers.common.arrays import AnyMatrix, Array, divide_safely, to_dense

_CG_RELATIVE_RESIDUAL = 0.03
_MAX_CG_ITERATIONS = 200
# With this many right-hand sides at a time, the sparse products stay in the CPU cache.
_TARGETS_PER_BLOCK = 64


def solve_ridge(rows: WeightedDesign, targets: AnyMatrix, strength: float) -> Array:
    """Return one column of coefficients per column of `targets`. `strength` is a fraction of the total variance."""
    row_count, column_count = rows.shape
    penalty = float(strength * rows.variances.sum() or 1.0)
    if min(rows.shape) > MAX_DIRECT_SIZE:
        return _solve_iteratively(rows, targets, penalty)
    inverse = np.linalg.inv(rows.compute_smaller_gram() + penalty * np.eye(min(rows.shape)))
    if column_count <= row_count:
        return np.asarray(inverse @ _compute_cross_covariance(rows, targets))
    centered = to_dense(targets) - rows.weights @ targets
    return rows.adjoint((centered.T * rows.root_weights) @ inverse).T


def _compute_cross_covariance(rows: WeightedDesign, targets: AnyMatrix) -> Array:
    """Return designᵀ·diag(weights)·targets. Unlike `Design.adjoint`, this keeps sparse targets sparse."""
    products = to_dense(rows.design.core.matrix.T @ (sp.diags_array(rows.weights) @ targets))
    return np.asarray((products - np.outer(rows.design.shift, rows.weights @ targets)) * rows.design.scale[:, None])


def _solve_iteratively(rows: WeightedDesign, targets: AnyMatrix, penalty: float) -> Array:
    """Run CG in single precision, which `Design` does not offer, on the system scaled to a unit diagonal."""
    preconditioner = (rows.variances + penalty) ** -0.5
    root_weights = rows.root_weights.astype(np.float32)
    matrix = (rows.design.core.matrix @ sp.diags_array(rows.design.scale * preconditioner)).astype(np.float32)
    matrix = sp.diags_array(root_weights) @ matrix
    damping = (penalty * preconditioner**2).astype(np.float32)[:, None]

    def multiply(columns: Array) -> Array:
        scores = matrix @ columns
        scores -= np.outer(root_weights, root_weights @ scores)
        return np.asarray(matrix.T @ scores + damping * columns)

    coefficients = np.empty((rows.shape[1], targets.shape[1]), np.float32)
    for start in range(0, targets.shape[1], _TARGETS_PER_BLOCK):
        block = slice(start, start + _TARGETS_PER_BLOCK)
        right_side = preconditioner[:, None] * _compute_cross_covariance(rows, targets[:, block])
        coefficients[:, block] = preconditioner[:, None] * _solve_cg(multiply, right_side.astype(np.float32))
    return coefficients


def _solve_cg(multiply: Callable[[Array], Array], right_side: Array) -> Array:
    """Solve a positive definite system for every column of `right_side` by conjugate gradients."""
    residual = np.array(right_side, order="C")
    solution = np.zeros_like(residual)
    direction = residual.copy()
    squared_norms = np.einsum("ij,ij->j", residual, residual)
    tolerances = _CG_RELATIVE_RESIDUAL**2 * squared_norms
    for _ in range(_MAX_CG_ITERATIONS):
        if (squared_norms <= tolerances).all():
            break
        image = multiply(direction)
        step = divide_safely(squared_norms, np.einsum("ij,ij->j", direction, image)).astype(residual.dtype)
        solution += step * direction
        residual -= step * image
        previous_norms = squared_norms
        squared_norms = np.einsum("ij,ij->j", residual, residual)
        direction *= divide_safely(squared_norms, previous_norms).astype(residual.dtype)
        direction += residual
    return solution
