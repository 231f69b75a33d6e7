"""Dual coordinate ascent, for the hinge and quantile losses under a ridge penalty on sparse data."""

from functools import partial

import numpy as np
import scipy.sparse as sp

from regdsl_solvers.common.arrays import Array, Index, Sparse, dot
from regdsl_solvers.common.counters import record_operation
from regdsl_solvers.deadline import is_past_deadline
from regdsl_solvers.duality.certificate import certify
from regdsl_solvers.linalg.design import Design
from regdsl_solvers.methods.base import Estimate, Solver
from regdsl_solvers.newton.ridge_penalty import find_ridge_strength
from regdsl_solvers.problem import Problem, Solution

_MAX_ROUNDS = 300
# A round sweeps the active rows until it has visited this many times the number of rows, within a limit on sweeps.
_ROUND_PASSES = 2
_MAX_ROUND_SWEEPS = 20
# The squared value of the intercept's column, relative to the rows' mean squared norm.
_AUGMENTATION = 0.01
# The gap is of first order in the coefficients' error, so it overstates the error on held-out rows by this factor.
_GAP_OVERSTATEMENT = 30
# Margins have a fixed unit, so errors in a fold are relative to at least this fraction of the null loss.
_MIN_MARGIN_SCALE = 0.05
_BYTES_PER_ENTRY = 24.0


class DualCoordinateAscent(Solver):
    """Coordinate ascent over the rows' slopes, in random order, on the rows that are not settled at a bound.

    The intercept's constraint on the slopes is met by the method of multipliers, with one update per sweep.

    Preconditions: the loss is linear on either side of y, the penalty is a ridge on all but the intercept, and the
    design is sparse.

    Reference: Hsieh et al. (2008), A dual coordinate descent method for large-scale linear SVM.
    """

    name = "dual_coordinate"
    one_output_at_a_time = True

    def __init__(self, *, is_approximation: bool = False) -> None:
        self.approximation = None if is_approximation else DualCoordinateAscent(is_approximation=True)

    def estimate(self, problem: Problem) -> Estimate | str:
        risk = problem.risk
        if risk.loss.smooth or not risk.loss.is_piecewise_quadratic:
            return "the loss is not piecewise linear"
        if find_ridge_strength(problem) is None:
            return "the penalty is not l2 on every feature"
        if not risk.design.is_sparse:
            return "the design is not sparse"
        return Estimate(bytes=_BYTES_PER_ENTRY * risk.design.entry_count)

    def solve(self, problem: Problem, tol: float, start: Solution | None) -> Solution:
        dual = _Dual(problem, None if start is None else start.slopes)
        rng = np.random.default_rng(0)
        risk = problem.risk
        min_fold_scale = _MIN_MARGIN_SCALE * risk.null_loss if risk.loss.classifies else 0.0
        for round_count in range(_MAX_ROUNDS):
            value, gap = dual.evaluate()
            scale = problem.get_error_scale(value) or 1.0
            if self.approximation is None:
                residual = gap / max(scale, min_fold_scale) / _GAP_OVERSTATEMENT
                if residual <= tol:
                    return dual.create_solution(round_count, residual, value)
            elif gap <= tol * scale and (certify(problem, dual.create_solution(round_count)).gap or 0.0) <= tol:
                break
            if is_past_deadline():
                break
            dual.sweep(rng)
        return dual.create_solution(round_count)


class _Dual:
    """The slopes of one output, and the coefficients that they imply."""

    def __init__(self, problem: Problem, slopes: Array | None) -> None:
        risk = problem.risk
        self._problem = problem
        self._strength = find_ridge_strength(problem) or 0.0
        self._columns = np.flatnonzero(np.arange(risk.shape[1]) != risk.intercept)
        extract = partial(_extract_rows, risk.design, self._columns)
        self._matrix, self._squared_norms = risk.design.get_cached((_Dual, risk.intercept), extract)
        self._targets = risk.y - risk.offset
        self._lower, self._upper = risk.slope_range
        self._slopes = np.zeros(len(risk.y)) if slopes is None else np.clip(slopes, self._lower, self._upper)
        record_operation("passes")
        self._coefficients = -(self._slopes @ self._matrix) / self._strength
        # Shrink the slopes of a greater strength to the maximum of the dual along their ray.
        if (curvature := self._strength * dot(self._coefficients, self._coefficients)) > 0:
            factor = np.clip(-dot(self._slopes, self._targets) / curvature, 0, 1)
            self._slopes *= factor
            self._coefficients *= factor
        self._intercept = 0.0
        self._augmentation = 0.0
        if risk.intercept is not None:
            self._augmentation = _AUGMENTATION * float(self._squared_norms.mean()) or 1.0
        self._residuals: Array | None = None

    def _fit_intercept(self, residuals: Array) -> float:
        """Return the optimal intercept nearest to the current one: a weighted quantile of the negated residuals."""
        order = np.argsort(-residuals)
        derivatives = self._lower.sum() + np.cumsum((self._upper - self._lower)[order])
        ends = [min(int(np.searchsorted(derivatives, 0, side)), len(order) - 1) for side in ("left", "right")]
        return float(np.clip(self._intercept, *(-residuals[order[ends]])))

    def evaluate(self) -> tuple[float, float]:
        """Return the objective and an estimate of the duality gap, which is exact if the slopes sum to 0."""
        risk = self._problem.risk
        record_operation("passes")
        predictions = self._matrix @ self._coefficients
        if self._augmentation and self._residuals is None:
            self._intercept = self._fit_intercept(predictions - self._targets)
        predictions += self._intercept
        self._residuals = predictions - self._targets
        loss = risk.value(predictions)
        gap = loss - dot(self._slopes, self._residuals)
        if self._augmentation:
            gap += abs(float(self._slopes.sum())) * risk.target_scale
        return loss + self._strength * dot(self._coefficients, self._coefficients) / 2, gap

    def _find_active_rows(self, residuals: Array) -> Index:
        """Return the rows that are free, or within the typical violation of leaving their bound."""
        can_fall = self._slopes > self._lower
        can_rise = self._slopes < self._upper
        violations = np.maximum(residuals * can_rise, -residuals * can_fall)
        is_violated = violations > 0
        margin = np.sqrt(np.mean(violations[is_violated] ** 2)) if is_violated.any() else np.inf
        return np.flatnonzero((can_rise & (residuals > -margin)) | (can_fall & (residuals < margin)))

    def sweep(self, rng: np.random.Generator) -> None:
        """Sweep the rows that were active at the last call of `evaluate`."""
        from regdsl_solvers.kernels.dual_sweeps import sweep_dual_coordinates

        assert self._residuals is not None
        rows = self._find_active_rows(self._residuals)
        sweep_count = min(int(_ROUND_PASSES * len(self._slopes) / max(len(rows), 1)), _MAX_ROUND_SWEEPS)
        orders = rng.permuted(np.tile(rows, (sweep_count, 1)), axis=1)
        record_operation("passes", round(orders.size / len(self._slopes)))
        matrix = self._matrix
        indices = matrix.indices.view(f"u{matrix.indices.itemsize}")
        self._intercept = sweep_dual_coordinates(
            matrix.indptr, indices, matrix.data, self._squared_norms, self._targets, self._lower, self._upper,
            orders, self._strength, self._augmentation, self._slopes, self._coefficients, self._intercept,
        )  # fmt: skip

    def create_solution(self, round_count: int, residual: float = np.inf, value: float | None = None) -> Solution:
        point = np.full(self._problem.shape, self._intercept)
        point[0, self._columns] = self._coefficients
        duals = tuple(pair.compute_dual(point) for pair in self._problem.pairs)
        return Solution(point, duals, self._slopes.copy(), round_count, residual, value)


def _extract_rows(design: Design, columns: Index) -> tuple[Sparse, Array]:
    """Return the `columns` of a sparse design in CSR format, and the squared norm of each row."""
    matrix = sp.csr_array(design.get_sparse_columns(columns))
    return matrix, np.asarray((matrix**2).sum(axis=1))
