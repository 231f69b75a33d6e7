"""Minimizes a quadratic plus l1 weights, ridge weights and bounds exactly, by an active-set method on its Hessian."""

import numpy as np

from regdsl_solvers.common.arrays import Array, Index
from regdsl_solvers.deadline import is_past_deadline
from regdsl_solvers.linalg.factors import factorize_cholesky
from regdsl_solvers.methods.separable import SeparablePenalty
from regdsl_solvers.methods.working_set.tolerance import Tolerance

# A variable's scale includes this fraction of its typical curvature, in case the Hessian has none.
_CURVATURE_FRACTION = 0.01
# Relative to a variable's scale: what is added to the Hessian's diagonal, and the rounding error of its gradient.
_ROUNDING = 1e-13
# A KKT violation below this fraction of the l1 weight counts as none.
_L1_TOLERANCE = 1e-10
_MAX_KERNEL_CALLS = 40
_ROUNDS_PER_CALL = 200


class ActiveSetQP:
    """The outputs' variables are concatenated. Correlated columns do not slow it, and its factor outlasts a solve."""

    def __init__(self, hessian: Array, curvature_scale: Array) -> None:
        self._hessian: Array = np.ascontiguousarray(hessian)
        self._factor: Array = np.empty((0, 0))
        # The first `_count` entries are the variables of the factor, and the ridge weights that it includes.
        self._order: Index = np.empty(0, dtype=np.intp)
        self._factored_ridge: Array = np.zeros(0)
        self._count = 0
        self._set_scales(curvature_scale)

    def _set_scales(self, curvature_scale: Array) -> None:
        diagonal = self._hessian.diagonal()[: len(curvature_scale)] + _CURVATURE_FRACTION * curvature_scale
        self._jitter = _ROUNDING * diagonal
        self._scales = np.sqrt(np.where(diagonal > 0, diagonal, diagonal.max() or 1.0))

    def replace_variables(self, indices: Index, rows: Array, curvature_scale: Array) -> None:
        """Give the variables `indices` new `rows` of the Hessian, whose length is the new number of variables."""
        from regdsl_solvers.kernels.active_set import set_rows_and_columns

        size = rows.shape[1]
        if size > len(self._hessian):
            self._hessian = _enlarge(self._hessian[: len(self._jitter), : len(self._jitter)], size)
        set_rows_and_columns(self._hessian, indices, np.ascontiguousarray(rows))
        self._set_scales(curvature_scale)
        is_unchanged = np.arange(len(self._hessian)) < size
        is_unchanged[indices] = False
        if not is_unchanged[self._order[: self._count]].all():
            self._count = 0

    def minimize(
        self, penalty: SeparablePenalty, point: Array, gradient: Array, tolerance: Tolerance | None = None
    ) -> tuple[Array, bool]:
        """Return the minimizer, and whether it was reached. `gradient` is the quadratic's, and is updated in place."""
        from regdsl_solvers.kernels.active_set import minimize

        x = point.flatten()
        flat_gradient = gradient.reshape(-1)
        parameters = np.empty((6, *point.shape))
        parameters[0], parameters[1], (parameters[2], parameters[3]) = penalty.l1, penalty.ridge, penalty.bounds
        parameters = parameters.reshape(6, -1)
        l1, ridge, low, high, slack, diagonal = parameters
        slack[:] = _L1_TOLERANCE * l1 + _ROUNDING * np.abs(flat_gradient / self._scales).max() * self._scales
        diagonal[:] = ridge + self._jitter
        is_active = (x != 0) | (l1 == 0)
        if penalty.box is not None:
            is_active &= (low < x) & (x < high)
        self._update_factor(is_active, ridge, diagonal)
        for _ in range(_MAX_KERNEL_CALLS):
            if self._count == len(self._factor):
                self._set_factor(self._factor, self._order[: self._count])
            state = self._factor, self._order, self._count
            self._count, is_optimal = minimize(self._hessian, flat_gradient, x, parameters, *state, _ROUNDS_PER_CALL)
            if is_optimal or is_past_deadline():
                break
        self._factored_ridge = ridge[self._order[: self._count]]
        return x.reshape(point.shape), is_optimal

    def _update_factor(self, is_active: np.ndarray, ridge: Array, diagonal: Array) -> None:
        """Factorize the Hessian among the active variables, unless the present factor is theirs."""
        factored = self._order[: self._count]
        has_same_support = np.count_nonzero(is_active) == self._count and is_active[factored].all()
        if not (has_same_support and (ridge[factored] == self._factored_ridge[: self._count]).all()):
            support = np.flatnonzero(is_active)
            self._set_factor(
                factorize_cholesky(self._hessian[support].take(support, axis=1), diagonal[support]), support
            )

    def _set_factor(self, factor: Array, order: Index) -> None:
        self._count = len(order)
        self._factor = _enlarge(factor, len(order))
        self._order = np.resize(order, len(self._factor))


def _enlarge(square: Array, size: int) -> Array:
    """Return a copy with capacity for `size` rows and columns, and a quarter more."""
    capacity = 5 * size // 4 + 50
    larger = np.empty((capacity, capacity))
    larger[: len(square), : len(square)] = square
    return larger
