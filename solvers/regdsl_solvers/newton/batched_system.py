"""The Newton systems of all outputs under a ridge penalty, solved together in single precision."""

import numpy as np

from regdsl_solvers.common.arrays import Array, divide_safely
from regdsl_solvers.deadline import is_past_deadline
from regdsl_solvers.kernels.batched import add_scaled_columns, advance_conjugate_gradients, precondition, sum_products
from regdsl_solvers.linalg.single_precision import SinglePrecisionDesign
from regdsl_solvers.objective.risk import LossHessian, Risk

_MAX_ITERATIONS = 100
_MIN_SQUARED_NORM = 1e-300
# The bound from the residuals assumes the least curvature everywhere, so this fraction of it is typical.
_RESIDUAL_BOUND_WEIGHT = 0.3
# Sparse data leaves many eigenvalues at the penalty, and its full diagonal would scatter them (Hsia et al. 2018).
_SPARSE_DIAGONAL_WEIGHT = 0.03


class BatchedSystem:
    """(Xᵀ·D·X + diag(penalty))·x = b for every output. Internally, arrays have one column per output.

    Each output has its own conjugate-gradient recurrence unless the loss couples them, and all share each pass over X.
    The preconditioner centers the columns under each output's D, and is otherwise diagonal.
    """

    def __init__(self, risk: Risk, hessian: LossHessian, penalty: Array) -> None:
        self._design = SinglePrecisionDesign.from_design(risk.design)
        self._penalty = penalty.astype(np.float32)
        self._intercept = -1 if risk.intercept is None else risk.intercept
        shape = risk.output_count, -1
        self._diagonal = _to_columns(hessian.diagonal.reshape(shape))
        self._coupling = None if hessian.coupling is None else _to_columns(hessian.coupling)
        curvatures = self._diagonal
        if self._coupling is not None:
            # A shift of all classes has no curvature. One preconditioner for all keeps the iterates out of it.
            curvatures = _to_columns(hessian.exact_diagonal.reshape(shape).mean(axis=0, keepdims=True))
        totals = np.ones(len(curvatures), np.float32) @ curvatures
        weight = _SPARSE_DIAGONAL_WEIGHT if risk.design.is_sparse else 1.0
        diagonal = np.outer((weight * risk.column_norms**2).astype(np.float32), totals)
        diagonal += self._penalty[:, None]
        if risk.intercept is None:
            means = np.zeros_like(diagonal)
        else:
            means = self._design.adjoint(curvatures.T).T
            means *= divide_safely(1, totals).astype(np.float32)
            means[risk.intercept] = 0
            # Without curvature, the intercept's step is that of a loss with unit second derivative.
            diagonal[risk.intercept] = np.where(totals > 0, totals, 1)
        copy_count = risk.output_count // len(totals)
        self._means = np.tile(means, copy_count)
        self._reciprocals = np.tile(1 / diagonal, copy_count)

    def _apply_loss_hessian(self, changes: Array) -> Array:
        result = changes * self._diagonal
        if self._coupling is not None:
            result -= self._coupling * np.einsum("nk,nk->n", self._coupling, changes)[:, None]
        return result

    def solve(
        self, rhs: Array, relative_error: float, absolute_error: float, max_decrease: float
    ) -> tuple[Array, Array, float] | None:
        """Return x, X·x and the decrease of the quadratic model, or None if the iterations do not converge.

        The estimated remaining decrease is within `absolute_error`, or `relative_error` of the decrease so far. The
        iterations also stop at `max_decrease`, beyond which the model is not trusted.
        """
        is_joint = self._coupling is not None
        preconditioner = self._means, self._reciprocals, self._intercept
        residual = np.array(rhs.T, np.float32, order="C")
        solution = np.zeros_like(residual)
        total_change = np.zeros_like(self._diagonal)
        direction = np.empty_like(residual)
        precondition(residual, *preconditioner, direction)
        squared_norms = sum_products(residual, direction, is_joint)
        output_slice = slice(1 if is_joint else None)
        total = 0.0
        reciprocal_sum = 1 / max(float(squared_norms[output_slice].sum()), _MIN_SQUARED_NORM)
        for iteration in range(1, _MAX_ITERATIONS + 1):
            changes = self._design.apply(direction.T).T
            image = self._design.adjoint(self._apply_loss_hessian(changes).T).T
            state = solution, residual, direction, squared_norms
            lengths, decrease = advance_conjugate_gradients(*state, image, self._penalty, *preconditioner, is_joint)
            add_scaled_columns(total_change, lengths, changes)
            total += decrease
            reciprocal_sum += 1 / max(float(squared_norms[output_slice].sum()), _MIN_SQUARED_NORM)
            # Nash and Sofer's estimate misses a plateau, which Meurant and Tichý's bound from the residuals detects.
            remainder = max(decrease * iteration, _RESIDUAL_BOUND_WEIGHT / reciprocal_sum / 2)
            if remainder <= max(relative_error * total, absolute_error) or total > max_decrease or is_past_deadline():
                return solution.T, total_change.T, total
        return None


def _to_columns(rows: Array) -> Array:
    return np.ascontiguousarray(rows.T, np.float32)
