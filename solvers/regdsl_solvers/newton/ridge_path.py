"""Ridge regression at many strengths, from the smaller of the Gram matrix and the kernel matrix."""

from collections.abc import Sequence
from functools import cached_property
from itertools import takewhile

import numpy as np

from regdsl_solvers.common.arrays import Array
from regdsl_solvers.linalg.factors import invert_dense
from regdsl_solvers.linalg.operators import Select
from regdsl_solvers.linalg.shifted import TridiagonalForm
from regdsl_solvers.newton.ridge_penalty import find_ridge_strength
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.problem import Problem, Solution

_MIN_SIZE = 2
_MAX_SIZE = 2500
# The matrix may have this many entries per multiplication in a pass. Sparser data is faster by conjugate gradients.
_MAX_ENTRY_RATIO = 12
# Below this fraction of the matrix's trace, a strength is lost to rounding.
_MIN_RELATIVE_STRENGTH = 1e-11
_KERNEL_KEY = "ridge kernel"


class RidgePath:
    """Solves (M + λ·I)·x = b, where M is the weighted, centered Gram matrix or kernel matrix.

    The kernel matrix is cached on the design, so cross-validation folds share it.

    Preconditions: `accepts` holds.
    """

    def __init__(self, risk: Risk) -> None:
        self._risk = risk
        row_count, width = risk.design.shape
        self._weights = risk.weights[:row_count]
        self._rows = np.flatnonzero(self._weights)
        self._block = _select_penalized(risk)
        self._is_wide = row_count < width
        self._start = risk.start()
        self._targets = (risk.y - risk.offset).reshape(-1, row_count)
        if risk.intercept is not None:
            self._targets -= self._start[:, [risk.intercept]]

    @staticmethod
    def accepts(problem: Problem) -> bool:
        """Return whether `problem` is ridge regression on shared rows, with a matrix that is cheap to reduce."""
        risk = problem.risk
        if not risk.has_shared_gram or find_ridge_strength(problem) is None:
            return False
        row_count, width = risk.design.shape
        size = min(row_count, width)
        is_cheap = size <= _MAX_SIZE and size**2 <= _MAX_ENTRY_RATIO * risk.design.product_cost
        rank = min(int(np.count_nonzero(risk.weights[:row_count])), problem.pairs[0].operator.shape[0])
        return bool(is_cheap and rank >= _MIN_SIZE and not risk.is_ill_scaled)

    @staticmethod
    def has_cached_matrix(risk: Risk) -> bool:
        return risk.is_cached("gram") or (_KERNEL_KEY, risk.intercept) in risk.design.cache

    @cached_property
    def kernel(self) -> Array:
        design = self._risk.design
        mask = self._block.adjoint(np.ones((1, self._block.shape[0])))[0]
        return design.get_cached((_KERNEL_KEY, self._risk.intercept), lambda: design.compute_kernel(mask))

    @cached_property
    def _means(self) -> Array:
        """The weighted means of the columns of the kernel matrix, or of the penalized columns of the design."""
        intercept = self._risk.intercept
        if intercept is None:
            return np.zeros(len(self._weights) if self._is_wide else self._block.shape[0])
        if self._is_wide:
            return np.asarray(self._weights @ self.kernel / self._weights.sum())
        return np.asarray(self._risk.gram[intercept, self._block.indices] / self._weights.sum())

    def _create_matrix(self) -> Array:
        total_weight = self._weights.sum()
        if not self._is_wide:
            gram = self._risk.gram[self._block.indexer][:, self._block.indexer]
            return np.ascontiguousarray(gram - np.outer(total_weight * self._means, self._means))
        matrix = self.kernel[self._rows].take(self._rows, axis=1)
        shifts = self._means[self._rows] - self._weights @ self._means / total_weight / 2
        matrix -= shifts
        matrix -= shifts[:, None]
        roots = np.sqrt(self._weights[self._rows])
        matrix *= roots
        matrix *= roots[:, None]
        return matrix

    @cached_property
    def _tridiagonal_form(self) -> TridiagonalForm:
        return TridiagonalForm(self._create_matrix(), self._rhs)

    @cached_property
    def _rhs(self) -> Array:
        if self._is_wide:
            return np.asarray(self._targets[:, self._rows] * np.sqrt(self._weights[self._rows]))
        return self._block.apply(-self._risk.null_gradient)

    @cached_property
    def _min_strength(self) -> float:
        if self._is_wide:
            return _MIN_RELATIVE_STRENGTH * float(self._weights @ self.kernel.diagonal())
        return _MIN_RELATIVE_STRENGTH * float(self._risk.gram.diagonal()[self._block.indices].sum())

    @classmethod
    def from_risk(cls, risk: Risk) -> RidgePath:
        """Return the path that is cached on `risk`."""
        if cls not in risk.cache:
            risk.cache[cls] = cls(risk)
        path: RidgePath = risk.cache[cls]
        return path

    def _find_strengths(self, problems: Sequence[Problem]) -> list[float]:
        """Return the strengths of the leading problems, up to the first that is lost to rounding."""
        strengths = (find_ridge_strength(problem) or 0.0 for problem in problems)
        return list(takewhile(lambda strength: strength > self._min_strength, strengths))

    def predict(self, problems: Sequence[Problem]) -> tuple[Array, Array] | None:
        """Return the optimal predictions and objectives, without the passes over X that the coefficients would take.

        Return None unless the data is wide and every strength is above rounding.
        """
        if not self._is_wide or len(strengths := self._find_strengths(problems)) < len(problems):
            return None
        shifts = np.array(strengths)
        unknowns = self._tridiagonal_form.solve(shifts)
        multipliers = self._compute_multipliers(unknowns)
        predictions = (multipliers.reshape(-1, len(self._weights)) @ self.kernel).reshape(multipliers.shape)
        if self._risk.intercept is not None:
            predictions += self._compute_intercepts(multipliers)[..., None]
        return predictions.reshape(len(shifts), -1), shifts * np.einsum("sok,ok->s", unknowns, self._rhs) / 2

    def solve(self, problems: Sequence[Problem]) -> list[Solution]:
        """Return the exact solutions of the leading problems, up to the first whose strength is lost to rounding."""
        strengths = self._find_strengths(problems)
        if not strengths:
            return []
        shifts = np.array(strengths)
        unknowns = self._solve_shifted(shifts)
        products = np.einsum("sok,ok->s", unknowns, self._rhs)
        if self._is_wide:
            values = shifts * products / 2
            unknowns = self._compute_multipliers(unknowns)
            points = self._risk.correlate(unknowns.reshape(len(unknowns), -1))
        else:
            values = np.maximum(self._risk.null_value - products / 2, 0)
            points = self._block.adjoint(unknowns.reshape(-1, unknowns.shape[2])).reshape(-1, *self._risk.shape)
        if self._risk.intercept is not None:
            points[..., self._risk.intercept] = self._compute_intercepts(unknowns)
        return [
            Solution(point, tuple(pair.compute_dual(point) for pair in problem.pairs), None, 1, 0.0, float(value))
            for problem, point, value in zip(problems, points, values, strict=False)
        ]

    def _solve_shifted(self, shifts: Array) -> Array:
        """A single system is solved by Cholesky factorization, which costs a fifth of the tridiagonal form."""
        if len(shifts) > 1 or len(self._rhs) > 1 or "_tridiagonal_form" in vars(self):
            return self._tridiagonal_form.solve(shifts)
        solve = invert_dense(self._create_matrix(), np.full(self._rhs.shape[1], shifts[0]))
        return solve(self._rhs[0])[None, None]

    def _compute_multipliers(self, unknowns: Array) -> Array:
        multipliers = np.zeros((*unknowns.shape[:2], len(self._weights)))
        multipliers[..., self._rows] = unknowns * np.sqrt(self._weights[self._rows])
        if self._risk.intercept is not None:  # they sum to 0, but for rounding errors that the means would amplify
            multipliers -= multipliers.sum(axis=2, keepdims=True) * (self._weights / self._weights.sum())
        return multipliers

    def _compute_intercepts(self, unknowns: Array) -> Array:
        return np.asarray(self._start[:, self._risk.intercept] - unknowns @ self._means)


def _select_penalized(risk: Risk) -> Select:
    width = risk.shape[1]
    return Select(np.flatnonzero(np.arange(width) != risk.intercept), width)
