"""The graphical lasso: a sparse inverse of a covariance matrix."""

import warnings
from collections.abc import Iterator
from math import inf
from numbers import Real
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from regdsl_solvers.common.arrays import Array, Index, dot
from regdsl_solvers.common.counters import record_operation
from regdsl_solvers.common.errors import ConvergenceWarning, Error, require_memory
from regdsl_solvers.deadline import is_past_deadline
from regdsl_solvers.kernels.covariance_sweeps import compute_primal_and_dual, sweep_covariance

_EPSILON = float(np.finfo(float).eps)
# The tolerated error of a correlation. It admits a matrix that was computed or stored in single precision.
_ROUNDING = 1e-6
_MAX_SWEEPS = 2000
# The tightest lasso tolerance at which sweeps run in single precision.
_MIN_FLOAT32_TOLERANCE = 1e-7
# The lassos' tolerance, relative to the last sweep's changes. The next value is tried if definiteness is lost.
_LASSO_TOLERANCE_RATIOS = (0.3, 1e-3, 1e-7)


def graphical_lasso(S: Any, alpha: float, tol: float = 1e-6) -> Array:
    """Estimate a sparse precision matrix: the K that minimizes −log det K + tr(SK) + alpha·Σ|Kᵢⱼ|.

    The method is block coordinate ascent on the dual (Friedman, Hastie and Tibshirani 2008).

    Parameters
    ----------
    S : array_like or sparse matrix of shape (p, p)
        A positive semidefinite covariance matrix. It may be singular.
    alpha : float
        The strength of the penalty, at least 0. The diagonal is penalized too.
    tol : float, default 1e-6
        The bound on the duality gap, beyond its rounding error. A `ConvergenceWarning` reports a larger gap.

    Returns
    -------
    ndarray of shape (p, p)
        The positive definite K. At the deadline, the current iterate.
    """
    if not isinstance(alpha, Real) or not 0 <= alpha < inf:
        raise Error(f"alpha must be a finite number of at least 0, got {alpha!r}")
    if not isinstance(tol, Real) or not 0 < tol < inf:
        raise Error(f"tol must be a finite number above 0, got {tol!r}")
    S = _validate_covariance(S)
    variances = S.diagonal() + alpha
    if variances.min() < np.finfo(float).tiny:
        raise Error(_describe_singularity(alpha))
    K = np.diag(1 / variances)
    total_gap = 0.0
    for members in _iter_components(np.abs(S) > alpha):
        block: Any = np.ix_(members, members) if len(members) < len(S) else ...
        # In units where the optimal covariance has a unit diagonal, the method is invariant to scaling.
        scales = variances[members] ** -0.5
        units = np.outer(scales, scales)
        block_tol = tol * len(members) / len(S)
        precision, gap = _solve_component(S[block] * units, np.sqrt(alpha) * scales, block_tol, alpha)
        K[block] = np.multiply(precision, units, out=precision)
        total_gap += gap
    if total_gap > tol and not is_past_deadline():  # the fit reports its own time limit
        message = f"the graphical lasso did not reach the tolerance {tol:g}: the gap is {total_gap:.1e}"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return K


def _validate_covariance(matrix: Any) -> Array:
    array: Any = matrix if sp.issparse(matrix) else _convert_to_array(matrix)
    if array.dtype.kind not in "biuf" or array.ndim != 2 or not array.shape[0] == array.shape[1] > 0:
        raise Error(f"S must be a square matrix of real numbers, got the shape {array.shape} and type {array.dtype}")
    require_memory(80.0 * array.shape[0] ** 2, f"the graphical lasso of {array.shape[0]:,} variables")
    S = np.ascontiguousarray(array.toarray() if sp.issparse(array) else array, dtype=float)
    if not np.isfinite(S).all():
        raise Error(f"S holds NaN or infinity at {np.argwhere(~np.isfinite(S))[0].tolist()}")
    variances = S.diagonal()
    deviations = np.sqrt(np.where(variances > 0, variances, _ROUNDING * np.abs(variances).max() or 1e-300))
    if not scipy.linalg.issymmetric(S):
        if (np.abs(S - S.T) > _ROUNDING * np.outer(deviations, deviations)).any():
            raise Error("S must be symmetric")
        S = (S + S.T) / 2
    regularized = S.copy()
    np.fill_diagonal(regularized, variances + _ROUNDING * np.sqrt(len(S)) * deviations**2)
    if _compute_log_det(regularized) == -inf:
        lowest = scipy.linalg.eigvalsh(S, subset_by_index=(0, 0))[0]
        raise Error(f"S must be positive semidefinite, but it is indefinite, with the eigenvalue {lowest:.3g}")
    return S


def _convert_to_array(matrix: Any) -> np.ndarray:
    try:
        return np.asarray(matrix)
    except ValueError:
        raise Error("S must be a square matrix, but its rows differ in length") from None


def _describe_singularity(alpha: float) -> str:
    return f"S is singular to working precision, and alpha={alpha:g} is too small to make up for it; raise alpha"


def _iter_components(adjacency: np.ndarray) -> Iterator[Index]:
    """Yield the connected components of two or more variables. K is zero between them (Mazumder and Hastie 2012)."""
    np.fill_diagonal(adjacency, False)
    unvisited = np.asarray(adjacency.any(axis=1))
    while unvisited.any():
        frontiers = [np.argmax(unvisited, keepdims=True)]
        while len(frontiers[-1]):
            unvisited[frontiers[-1]] = False
            frontiers.append(np.flatnonzero(adjacency[frontiers[-1]].any(axis=0) & unvisited))
        yield np.sort(np.concatenate(frontiers))


def _compute_log_det(matrix: Array) -> float:
    """Return log det of a symmetric matrix, or −inf unless it is positive definite."""
    record_operation("factorizations")
    try:
        # SciPy's BLAS has a separate thread pool, which would compete with NumPy's busy-waiting threads.
        return 2 * float(np.log(np.linalg.cholesky(matrix.T).diagonal()).sum())
    except np.linalg.LinAlgError:
        return -inf


def _solve_component(S: Array, alpha_roots: Array, tol: float, alpha: float) -> tuple[Array, float]:
    """Return the precision and its gap. Entry (i, j) has the penalty alpha_roots[i]·alpha_roots[j]."""
    if alpha == 0:
        return _invert_covariance(S, alpha), 0.0
    for tolerance_ratio in _LASSO_TOLERANCE_RATIOS:
        if (result := _run_sweeps(S, alpha_roots, tol, tolerance_ratio, alpha)) is not None:
            return result
    raise Error(_describe_singularity(alpha))


def _invert_covariance(covariance: Array, alpha: float) -> Array:
    record_operation("factorizations")
    values, vectors = np.linalg.eigh(covariance)
    if values[0] <= 10 * _EPSILON * values[-1]:
        raise Error(_describe_singularity(alpha))
    root = vectors / np.sqrt(values)
    return np.asarray(root @ root.T)


def _run_sweeps(
    S: Array, alpha_roots: Array, tol: float, tolerance_ratio: float, alpha: float
) -> tuple[Array, float] | None:
    """Sweep until the gap is at most `tol`. Return None if the covariance loses its definiteness."""
    size = len(S)
    change = alpha_roots.min() ** 2
    last_squared_change = inf
    gap_per_change = 0.05
    # Sweeps are bound by memory traffic, so they run in single precision for as long as that is enough.
    W = S.astype(np.float32 if tolerance_ratio * change > 1000 * _MIN_FLOAT32_TOLERANCE else float)
    B = np.zeros((size, size))
    diagonal = np.empty(size)
    np.fill_diagonal(W, 1.0)
    K, V = np.empty((2, size, size))
    for remaining in reversed(range(_MAX_SWEEPS)):
        lasso_tol = max(float(tolerance_ratio * change), _EPSILON)
        if lasso_tol < _MIN_FLOAT32_TOLERANCE:
            W = W.astype(float, copy=False)
        squared_change = sweep_covariance(S, alpha_roots, W, B, diagonal, lasso_tol, V.ravel())
        if squared_change == inf:
            return None
        has_stalled = (
            not remaining or is_past_deadline() or (lasso_tol == _EPSILON and squared_change >= last_squared_change)
        )
        change = np.clip(np.sqrt(squared_change) / size, 0.05 * change, 0.9 * change)
        last_squared_change = squared_change
        # The gap costs two factorizations, so it is computed only when the changes predict that it is below tol.
        squared_change *= diagonal.mean() ** 2
        if max(change, gap_per_change * squared_change) > tol and not has_stalled:
            continue
        rounding = 10 * _EPSILON * compute_primal_and_dual(S, alpha_roots, W, B, diagonal, K, V)
        gap = dot(K, V) - size - rounding - _compute_log_det(V) - _compute_log_det(K)
        if gap <= tol or (has_stalled and gap < inf):
            return K + 0.0, gap  # without negative zeros
        if has_stalled:
            break
        gap_per_change = min(gap, 1e4 * tol) / (squared_change or 1.0)
    # The inverse of W is not sparse and has no certificate, but it is positive definite.
    return _invert_covariance(W.astype(float), alpha), inf
