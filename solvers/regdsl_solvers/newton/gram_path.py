"""Least squares under any sparse quadratic terms, by one Cholesky factorization for each set of strengths."""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy.linalg import lapack

from regdsl_solvers.common.arrays import Array, Sparse, dot
from regdsl_solvers.common.counters import record_operation
from regdsl_solvers.linalg.operators import Select
from regdsl_solvers.objective.atoms import Quadratic
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.problem import Pair, Problem, Solution

_MAX_WIDTH = 2000
# A factorization may cost as much as this many passes over the data.
_MAX_PASS_RATIO = 1000
# Bounds the relative rounding error of the Gram matrix and of its factorization.
_ROUNDING = 1e-13


class GramPath:
    """Solves the normal equations (XᵀWX + Σ AᵀDA)·z = XᵀWy without a pass over X. Its solutions are not certified.

    Preconditions: `accepts` holds.
    """

    def __init__(self, risk: Risk) -> None:
        self._risk = risk
        self._start = risk.start()
        self._start_value = risk.null_value
        self._rhs = -risk.null_gradient

    @staticmethod
    def accepts(problem: Problem) -> bool:
        risk = problem.risk
        row_count, width = risk.design.shape
        is_cheap = width <= min(row_count, _MAX_WIDTH) and width**3 / 3 <= _MAX_PASS_RATIO * risk.design.product_cost
        return is_cheap and risk.has_shared_gram and all(_is_supported(pair, risk) for pair in problem.pairs)

    def iter_path(self, problems: Iterable[Problem], tol: float) -> Iterator[Solution]:
        """Yield the solutions of the leading problems, up to one that is too badly conditioned."""
        for problem in problems:
            hessian = self._risk.gram.copy()
            for pair in problem.pairs:
                _add_hessian(hessian, pair)
            diagonal = np.einsum("ii->i", hessian)
            scales = np.sqrt(diagonal)
            diagonal[diagonal == 0] = 1  # an unpenalized column of zeros
            record_operation("factorizations")
            _, solved, status = lapack.dposv(hessian.T, self._rhs.T, lower=True, overwrite_a=True)
            step = solved.T
            value = self._start_value - dot(self._rhs, step) / 2
            error = _ROUNDING * (np.sum((np.abs(step) @ scales) ** 2) + self._start_value)
            if status or not error <= tol * value:
                return
            point = self._start + step
            yield Solution(point, tuple(pair.compute_dual(point) for pair in problem.pairs), None, 1, tol, value)


def _is_supported(pair: Pair, risk: Risk) -> bool:
    """Return whether the pair is a sparse quadratic on each output that is 0 at `risk.start()`."""
    is_quadratic = isinstance(pair.atom, Quadratic) and pair.atom.coupling is None and pair.operator.is_sparse
    return is_quadratic and not pair.operator.apply(risk.start()).any()


def _add_hessian(hessian: Array, pair: Pair) -> None:
    """Add AᵀDA to `hessian`, in place."""
    assert isinstance(pair.atom, Quadratic)
    if isinstance(pair.operator, Select):
        np.add.at(hessian, (pair.operator.indices, pair.operator.indices), pair.atom.weights)
        return
    matrix: Sparse = pair.operator.matrix
    weighted = matrix.copy()
    weighted.data *= np.repeat(np.broadcast_to(pair.atom.weights, matrix.shape[0]), np.diff(matrix.indptr))
    entries = (matrix.T @ weighted).tocoo()
    hessian[entries.coords] += entries.data
