"""Minimizes a quadratic plus a group penalty, on its Hessian."""

from typing import TYPE_CHECKING

import numpy as np
import scipy.linalg

from regdsl_solvers.common.arrays import Array, divide_safely, dot
from regdsl_solvers.deadline import is_past_deadline
from regdsl_solvers.linalg.factors import factorize_cholesky
from regdsl_solvers.methods.separable import SeparablePenalty
from regdsl_solvers.methods.working_set.coordinate_descent import arrange_penalty, create_partition
from regdsl_solvers.methods.working_set.tolerance import Tolerance

if TYPE_CHECKING:
    from regdsl_solvers.kernels.blocks import Records

_MAX_ROUNDS = 50
# About the cost of a Newton step.
_SWEEPS_PER_ROUND = 30
_STEP_LENGTHS = 1.0, 0.5, 0.2, 0.05
# Relative to the typical curvature. The Hessian of collinear groups is singular.
_DAMPING = 1e-10
# A decrease below this fraction of the penalty is rounding error.
_ROUNDING = 1e-24


class GroupQP:
    """For one output. Sweeps of block coordinate descent find the active groups, and Newton steps solve on them."""

    def __init__(self, hessian: Array, curvature_scale: Array, penalty: SeparablePenalty) -> None:
        self._partition = partition = create_partition(penalty)
        order = partition.columns
        self._hessian = hessian[order].take(order, axis=1)
        self._curvature_scale = curvature_scale
        self._damping = _DAMPING * curvature_scale[order]
        sizes = np.diff(partition.starts)
        self._labels = np.repeat(np.arange(np.count_nonzero(sizes)), sizes[sizes > 0])
        self._grams = self._hessian[self._labels[:, None] == self._labels]

    def minimize(
        self, penalty: SeparablePenalty, point: Array, gradient: Array, tolerance: Tolerance
    ) -> tuple[Array, bool]:
        """Return the minimizer, and whether it was reached. `gradient` is the quadratic's, and is updated in place."""
        from regdsl_solvers.kernels.blocks import bound_eigenvalues, select_blocks
        from regdsl_solvers.kernels.sweeps import descend

        variables, blocks = select_blocks(self._partition, arrange_penalty(penalty), point, gradient, 0.0)
        bound_eigenvalues(variables, blocks, self._grams, self._curvature_scale, 1.0)
        x = variables["origin"].copy()
        group_weights = blocks["weight"].copy()
        products = np.zeros(len(x))
        accuracy, min_progress, max_gap, max_violation = tolerance
        min_progress = max(min_progress, _ROUNDING * penalty.value(point))
        for _ in range(_MAX_ROUNDS):
            _, min_progress, is_solved = descend(
                None, self._hessian, variables, blocks, self._grams, x, products, min_progress, accuracy, max_gap,
                max_violation, _SWEEPS_PER_ROUND,
            )  # fmt: skip
            if is_solved or is_past_deadline():
                break
            accuracy = 0.0
            self._take_newton_step(variables, group_weights, x, products)
        target = np.empty(point.shape)
        target[0, self._partition.columns] = x
        gradient[0, self._partition.columns] += products
        return target, is_solved

    def _take_newton_step(self, variables: Records, group_weights: Array, x: Array, products: Array) -> None:
        """Update the nonzero variables, on which the objective is smooth, and `products` with them."""
        gradient = variables["gradient"] + products
        active = np.flatnonzero(x)
        values = x[active]
        labels = self._labels[active]
        l1, ridge, low, high = (variables[name][active] for name in ("l1", "ridge", "low", "high"))

        def compute_norms(vector: Array) -> Array:
            return np.sqrt(np.bincount(labels, vector**2, len(group_weights)))

        def compute_penalty(vector: Array) -> float:
            return dot(group_weights, compute_norms(vector)) + dot(l1, np.abs(vector)) + dot(ridge, vector**2) / 2

        # The Hessian of weight·‖v‖ is weight / ‖v‖ · (I − u·uᵀ), for the unit vector u along v.
        norms = compute_norms(values)
        tangential = divide_safely(group_weights, norms)[labels]
        radial = np.sqrt(tangential) * divide_safely(values, norms[labels])
        rows = self._hessian[active]
        hessian = rows.take(active, axis=1)
        hessian -= (labels[:, None] == labels) * radial * radial[:, None]
        factor = factorize_cholesky(hessian, tangential + ridge + self._damping[active])
        residual = gradient[active] + (tangential + ridge) * values + np.copysign(l1, values)
        direction = (
            -scipy.linalg.blas.dtrsv(factor, scipy.linalg.blas.dtrsv(factor, residual, trans=1))
            if len(active)
            else values
        )

        for length in _STEP_LENGTHS:
            moved = np.clip(values + length * direction, low, high)
            # A variable or a group that passes through 0 stops there.
            moved[(l1 > 0) & (moved * values < 0)] = 0
            moved[((np.bincount(labels, moved * values, len(group_weights)) < 0) & (group_weights > 0))[labels]] = 0
            step = moved - values
            gradient_change = step @ rows
            change = dot(gradient[active] + gradient_change[active] / 2, step)
            if change + compute_penalty(moved) - compute_penalty(values) <= 1e-15 * compute_penalty(values):
                x[active] = moved
                products += gradient_change
                return
