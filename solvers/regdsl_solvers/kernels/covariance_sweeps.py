"""The graphical lasso's block coordinate ascent on the covariance W, one lasso a variable (Friedman et al. 2008).

W has a unit diagonal, and W[i, j] may differ from S[i, j] by alpha_roots[i]·alpha_roots[j]. Row j of B regresses
variable j on the others. Each lasso works on a compact copy of its active set, so only one product an iteration has
the full length.
"""

from typing import Any

import numpy as np

from regdsl_solvers.common.arrays import Array, Index
from regdsl_solvers.kernels.active_set import minimize
from regdsl_solvers.kernels.jit import compile_kernel

_MAX_LASSO_ITERATIONS = 50
# A KKT violation of up to this multiple of tol gets a coordinate step instead of another iteration.
_SMALL_VIOLATION_RATIO = 10


@compile_kernel
def _run_coordinate_descent(gram: Array, gradient: Array, x: Array, weights: Array, tol: float) -> bool:
    """Run coordinate descent on a lasso for as long as an exact solve would take. Return whether it converged."""
    size = len(x)
    for _ in range(20 + size // 2):
        max_step = 0.0
        for k in range(size):
            unpenalized = x[k] - gradient[k]
            new = unpenalized - min(max(unpenalized, -weights[k]), weights[k])
            step = new - x[k]
            if step != 0:
                x[k] = new
                max_step = max(max_step, abs(step))
                for i in range(size):
                    gradient[i] += step * gram[k, i]
        if max_step <= tol:
            return True
    return False


@compile_kernel
def _solve_active_lasso(
    W: Array, s: Array, b: Array, active: Index, bounds: Array, tol: float, workspace: Array
) -> None:
    """Minimize ½·bᵀWb − sᵀb + Σ bounds·|b| over the active entries of b. The others are zero."""
    size = len(active)
    gram = workspace[: size * size].reshape(size, size)
    vectors = np.empty((3, size))
    x, gradient, weights = vectors[0], vectors[1], vectors[2]
    for k in range(size):
        x[k] = b[active[k]]
        weights[k] = bounds[active[k]]
    for k in range(size):
        source = active[k]
        total = 0.0
        for i in range(size):
            gram[k, i] = W[source, active[i]]
        for i in range(size):
            total += gram[k, i] * x[i]
        gradient[k] = total - s[active[k]]
    if not _run_coordinate_descent(gram, gradient, x, weights, tol):
        limits = np.zeros((6, size))
        for k in range(size):
            limits[0, k], limits[2, k], limits[3, k] = weights[k], -np.inf, np.inf
            limits[4, k], limits[5, k] = tol, 1e-15
        count: Any = np.intp(0)  # a literal 0 would compile the solver a second time
        minimize(gram, gradient, x, limits, np.empty((size, size)), np.empty(size, np.intp), count, 10 * size)
    for k in range(size):
        b[active[k]] = x[k]


@compile_kernel
def _add_rows(W: Array, rows: Index, factors: Array, result: Array) -> None:
    """result += Σ factors[k]·W[rows[k]], four rows at a time so that `result` is read and written less often."""
    unrolled_count = len(rows) - len(rows) % 4
    for k in range(0, unrolled_count, 4):
        f0, f1, f2, f3 = factors[k], factors[k + 1], factors[k + 2], factors[k + 3]
        r0, r1, r2, r3 = rows[k], rows[k + 1], rows[k + 2], rows[k + 3]
        for i in range(len(result)):
            result[i] += f0 * W[r0, i] + f1 * W[r1, i] + f2 * W[r2, i] + f3 * W[r3, i]
    for k in range(unrolled_count, len(rows)):
        f0, r0 = factors[k], rows[k]
        for i in range(len(result)):
            result[i] += f0 * W[r0, i]


@compile_kernel
def _count_above(values: Array, threshold: float) -> int:
    count = 0
    for i in range(len(values)):
        count += values[i] > threshold
    return count


@compile_kernel
def _find_active_set(b: Array, violations: Array, threshold: float, indices: Index) -> Index:
    """Return the indices where b ≠ 0 or `violations` exceeds `threshold`. The loop is branch-free for speed."""
    count = 0
    for i in range(len(b)):
        indices[count] = i
        count += (b[i] != 0) | (violations[i] > threshold)
    return indices[:count]


@compile_kernel
def _update_violators(
    W: Array, s: Array, b: Array, column: Array, violations: Array, bounds: Array, tol: float
) -> None:
    """Take one coordinate step for each violator. The next sweep optimizes them with the other active entries."""
    for k in range(len(b)):
        violation = abs(column[k] - s[k]) - bounds[k]
        if violations[k] > tol and violation > 0:
            b[k] = np.copysign(violation, s[k] - column[k])
            step = W.dtype.type(b[k])
            for i in range(len(column)):
                column[i] += step * W[k, i]


@compile_kernel
def sweep_covariance(
    S: Array, alpha_roots: Array, W: Array, B: Array, diagonal: Array, tol: float, workspace: Array
) -> float:
    """Update each row of W, B and the precision's `diagonal`, solving each lasso to within about `tol`.

    Return the sum of the squared changes of W, or infinity if W would not stay positive definite.
    """
    size = len(S)
    squared_change = 0.0
    indices = np.empty(size, np.uint32)
    bounds = np.empty(size)
    violations = np.empty(size)
    factors, column = np.empty(size, W.dtype), np.empty(size, W.dtype)
    for j in range(size):
        s, b, w = S[j], B[j], W[j]
        for i in range(size):
            bounds[i] = alpha_roots[j] * alpha_roots[i]
            violations[i] = 0.0
        threshold = tol
        for _ in range(_MAX_LASSO_ITERATIONS):
            active = _find_active_set(b, violations, threshold, indices)
            _solve_active_lasso(W, s, b, active, bounds, tol, workspace)
            count = 0
            for a in active:
                indices[count], factors[count] = a, b[a]
                count += b[a] != 0
            for i in range(size):
                column[i] = 0
            _add_rows(W, indices[:count], factors, column)
            for i in range(size):
                violations[i] = (abs(column[i] - s[i]) - bounds[i]) * (b[i] == 0)
            violations[j] = 0.0
            if not _count_above(violations, _SMALL_VIOLATION_RATIO * tol):
                if _count_above(violations, tol):
                    _update_violators(W, s, b, column, violations, bounds, tol)
                break
            # Only the worst violators enter: most of the others are explained by them.
            threshold = tol
            while _count_above(violations, 1.3 * threshold) > 8 + count:
                threshold *= 1.3
        column[j] = 1.0
        schur_complement = 1.0
        for i in range(size):
            schur_complement -= b[i] * column[i]
            squared_change += (column[i] - w[i]) ** 2
            w[i] = column[i]
        if not schur_complement > 0:
            return np.inf
        diagonal[j] = 1 / schur_complement
        for i in range(size):
            W[i, j] = column[i]
    return squared_change


@compile_kernel
def compute_primal_and_dual(
    S: Array, alpha_roots: Array, W: Array, B: Array, diagonal: Array, K: Array, V: Array
) -> float:
    """Fill K with the sparse precision, and V with a feasible covariance that sits on its bounds wherever K ≠ 0.

    Then tr(SK) + the penalty is tr(VK). Return Σ|K|, which bounds the rounding error of that trace.
    """
    size = len(S)
    total = 0.0
    for j in range(size):
        for i in range(size):
            one, other = B[j, i] * diagonal[j], B[i, j] * diagonal[i]
            K[j, i] = -(min(one, other) + max(one, other)) / 2  # a fused multiply-add would not be symmetric
        K[j, j] = diagonal[j]
        for i in range(size):
            bound = alpha_roots[j] * alpha_roots[i]
            inside = min(max(W[j, i] - S[j, i], -bound), bound)
            V[j, i] = S[j, i] + (bound if K[j, i] > 0 else -bound if K[j, i] < 0 else inside)
            total += abs(K[j, i])
    return total
