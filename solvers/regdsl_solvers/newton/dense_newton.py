"""Newton's method on one small output under a ridge penalty, where Python's overhead outweighs the arithmetic."""

from collections.abc import Iterable, Iterator

import numpy as np
from scipy.linalg import lapack

from regdsl_solvers.common.arrays import Array, dot
from regdsl_solvers.common.counters import record_operation
from regdsl_solvers.linalg.design import ExplicitDesign
from regdsl_solvers.newton.ridge_penalty import find_ridge_strength
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.problem import Problem, Solution

# The multiplications in one Hessian.
_MAX_HESSIAN_COST = 1e6
_MAX_STEPS = 20
_MAX_HALVINGS = 10
# A length is accepted if it achieves this fraction of the decrease that the slope predicts.
_SUFFICIENT_DECREASE = 0.1
# A unit step leaves at most about this fraction of its predicted decrease.
_CONTRACTION = 0.05


class DenseNewton:
    """Newton's method with a dense Cholesky factorization and backtracking. Its solutions are not certified.

    Preconditions: `accepts` holds.

    Reference: Boyd and Vandenberghe (2004), Convex Optimization, algorithm 9.5.
    """

    def __init__(self, risk: Risk, point: Array) -> None:
        self._risk = risk
        self._is_penalized = np.arange(risk.shape[1]) != risk.intercept
        self._point = point
        self._predictions = risk.predict(point)
        self._loss = risk.value(self._predictions)

    @staticmethod
    def accepts(problem: Problem) -> bool:
        design = problem.risk.design
        is_small = design.shape[0] * design.shape[1] ** 2 <= _MAX_HESSIAN_COST
        is_dense = isinstance(design, ExplicitDesign) and not design.is_sparse
        is_single = problem.risk.output_count == 1 and problem.risk.row_spans is None
        return is_small and is_dense and is_single and find_ridge_strength(problem) is not None

    def iter_path(self, problems: Iterable[Problem], tol: float) -> Iterator[Solution]:
        """Yield the solutions of the leading problems, up to one that needs damping."""
        for problem in problems:
            if (solution := self._minimize(problem, tol)) is None:
                return
            yield solution

    def _minimize(self, problem: Problem, tol: float) -> Solution | None:
        risk = self._risk
        penalty = (find_ridge_strength(problem) or 0.0) * self._is_penalized
        value = self._loss + dot(penalty, self._point**2) / 2
        for step_count in range(1, _MAX_STEPS + 1):
            gradient = risk.design.adjoint(risk.slopes(self._predictions)[None]) + penalty * self._point
            hessian = risk.compute_hessian(self._predictions).compute_gram(risk.design, risk.output_slices[0])
            record_operation("factorizations")
            _, solved, status = lapack.dposv(hessian + np.diag(penalty), -gradient[0])
            if status:
                return None
            direction = solved[None]
            slope = dot(gradient, direction)
            relative_decrease = -slope / 2 / (problem.get_error_scale(value) or 1.0)
            length, value = self._backtrack(direction, penalty, value, slope)
            residual = relative_decrease * (_CONTRACTION if length == 1 else 1)
            if residual <= tol:
                duals = tuple(pair.compute_dual(self._point) for pair in problem.pairs)
                return Solution(self._point, duals, None, step_count, residual, value)
            if not length:
                return None
        return None

    def _backtrack(self, direction: Array, penalty: Array, value: float, slope: float) -> tuple[float, float]:
        """Move along `direction`. Return the length, which is 0 if none decreases `value`, and the new value."""
        change = self._risk.design.apply(direction)[0]
        length = 1.0
        for _ in range(_MAX_HALVINGS):
            point = self._point + length * direction
            predictions = self._predictions + length * change
            loss = self._risk.value(predictions)
            new_value = loss + dot(penalty, point**2) / 2
            if new_value <= value + _SUFFICIENT_DECREASE * length * slope:
                self._point = point
                self._predictions = predictions
                self._loss = loss
                return length, new_value
            length /= 2
        return 0.0, value
