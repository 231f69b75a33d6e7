"""The atoms that are piecewise linear in each entry: the l1 norm and bounds."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from regdsl_solvers.common.arrays import Array, Index, Mask, dot
from regdsl_solvers.linalg.curvature import Curvature
from regdsl_solvers.objective.atoms.base import Atom, BallSupport, IntervalSupport, WeightedAtom, compute_max_ratio

if TYPE_CHECKING:
    import cvxpy as cp


@dataclass(frozen=True, eq=False)
class L1(WeightedAtom):
    """Σ weights[j]·|U[t, j]|."""

    entrywise = True
    is_piecewise_quadratic = True
    is_interval_support = True
    joins_outputs = False

    @property
    def dual_range(self) -> tuple[Array | float, Array | float]:
        return -self.weights, self.weights

    def describe_cones(self, shape: tuple[int, int]) -> list[IntervalSupport | BallSupport]:
        zeros = np.zeros(shape)
        return [IntervalSupport(zeros, zeros - self.weights, zeros + self.weights)]

    def value(self, image: Array) -> float:
        return float(np.sum(self.weights * np.abs(image)))

    def prox(self, image: Array, step: Array | float) -> Array:
        return image - np.clip(image, -step * self.weights, step * self.weights)

    def compute_envelope_gradient(self, image: Array, step: Array | float) -> Array:
        return np.asarray(np.minimum(np.maximum(image / step, -self.weights), self.weights))

    def compute_envelope_hessian(self, image: Array, step: Array | float) -> Curvature:
        return Curvature((np.abs(image) < step * self.weights) / step)

    def conjugate(self, dual: Array) -> float:
        return 0.0

    def gauge(self, dual: Array) -> float:
        return compute_max_ratio(np.abs(dual).max(axis=0), self.weights)

    def find_active_entries(self, image: Array) -> Mask:
        return np.equal(image, 0) & self.get_penalized_mask(image.shape[1])

    def to_cvxpy(self, image: cp.Expression, unit: float) -> tuple[cp.Expression, list[cp.Constraint]]:
        import cvxpy as cp

        return unit * cp.sum(cp.abs(image) @ np.broadcast_to(self.weights, image.shape[1])), []


@dataclass(frozen=True, eq=False)
class Box(Atom):
    """Zero where low[j] ≤ U[t, j] ≤ high[j], and infinite elsewhere."""

    low: Array
    high: Array
    entrywise = True
    is_constraint = True
    is_piecewise_quadratic = True
    is_separable = True
    joins_outputs = False

    @property
    def is_interval_support(self) -> bool:
        return not any(np.any(np.isfinite(bound) & (bound != 0)) for bound in (self.low, self.high))

    def describe_cones(self, shape: tuple[int, int]) -> list[IntervalSupport | BallSupport]:
        zeros = np.zeros(shape)
        dual_low, dual_high = self.dual_range
        sides = (self.low, zeros + dual_low, zeros), (self.high, zeros, zeros + dual_high)
        return [
            IntervalSupport(np.where(np.isfinite(bound), bound, zeros), low, high)
            for bound, low, high in sides
            if np.isfinite(bound).any()
        ]

    def repeat(self, count: int) -> Self:
        return replace(self, low=np.tile(self.low, count), high=np.tile(self.high, count))

    def gauge(self, dual: Array) -> float:
        return 0.0

    def value(self, image: Array) -> float:
        return 0.0 if np.array_equal(image, self.prox(image, 1.0)) else np.inf

    def prox(self, image: Array, step: Array | float) -> Array:
        return np.minimum(np.maximum(image, self.low), self.high)

    def compute_envelope_hessian(self, image: Array, step: Array | float) -> Curvature:
        return Curvature(((image <= self.low) | (image >= self.high)) / step)

    def conjugate(self, dual: Array) -> float:
        return dot(dual, np.where(dual > 0, self.high, np.where(dual < 0, self.low, 0.0)))

    @cached_property
    def dual_range(self) -> tuple[Array, Array]:
        return np.where(np.isinf(self.low), 0.0, -np.inf), np.where(np.isinf(self.high), 0.0, np.inf)

    def get_penalized_mask(self, width: int) -> Mask:
        return np.asarray(self.low == self.high)

    def compute_dual_metric(self, dual: Array) -> Curvature:
        return Curvature(((dual != 0) | (self.low == self.high)).astype(float))

    def find_active_entries(self, image: Array) -> Mask:
        return np.equal(image, self.low) | np.equal(image, self.high)

    def with_strength(self, strength: float) -> Self:
        return self

    def select_columns(self, positions: Index) -> Self:
        return replace(self, low=self.low[positions], high=self.high[positions])

    def to_cvxpy(self, image: cp.Expression, unit: float) -> tuple[float, list[cp.Constraint]]:
        def subtract_bound(columns: Mask, bound: Array) -> cp.Expression:
            return image[:, np.flatnonzero(columns)] - np.tile(bound[columns] / unit, (image.shape[0], 1))

        is_fixed = self.low == self.high
        has_low, has_high = np.isfinite(self.low) & ~is_fixed, np.isfinite(self.high) & ~is_fixed
        constraints = [subtract_bound(is_fixed, self.low) == 0] if is_fixed.any() else []
        constraints += [subtract_bound(has_low, self.low) >= 0] if has_low.any() else []
        return 0.0, constraints + ([subtract_bound(has_high, self.high) <= 0] if has_high.any() else [])
