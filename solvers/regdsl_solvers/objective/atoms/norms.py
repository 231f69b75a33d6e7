"""The norms that couple entries: over groups, and over singular values."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from regdsl_solvers.common.arrays import Array, Index, Mask, divide_safely
from regdsl_solvers.linalg.curvature import Curvature, GroupCurvature, ImplicitCurvature
from regdsl_solvers.objective.atoms.base import Atom, BallSupport, IntervalSupport, compute_max_ratio

if TYPE_CHECKING:
    import cvxpy as cp


_MIN_DIVISOR = float(np.finfo(float).tiny)


@dataclass(frozen=True, eq=False)
class Groups(Atom):
    """Σ weights[k]·‖group k‖₂, where column j is in group ids[j]. A group spans all outputs if `spans_outputs`."""

    ids: Index
    weights: Array
    spans_outputs: bool = False
    is_separable = True

    def describe_cones(self, shape: tuple[int, int]) -> list[IntervalSupport | BallSupport]:
        return [BallSupport(self.get_entry_labels(shape[0]), np.zeros(shape) + self.weights[self.ids])]

    def repeat(self, count: int) -> Self:
        weights = self.weights if self.spans_outputs else np.tile(self.weights, count)
        return replace(self, ids=self.get_entry_labels(count).ravel(), weights=weights, spans_outputs=False)

    def compute_norms(self, image: Array) -> Array:
        """Return the norms with one column a group, and one row an output unless `spans_outputs`."""
        squares = (image**2).sum(axis=0, keepdims=True) if self.spans_outputs else image**2
        return np.sqrt([np.bincount(self.ids, row, len(self.weights)) for row in squares])

    def get_entry_labels(self, outputs: int) -> Index:
        """Return the group index of each entry of an image."""
        stride = 0 if self.spans_outputs else len(self.weights)
        return stride * np.arange(outputs)[:, None] + self.ids

    def _compute_shrinkage(self, image: Array, step: Array | float) -> Array:
        """Return the fraction of each entry that the prox removes."""
        thresholds = step * self.weights
        divisors = np.maximum(self.compute_norms(image), np.maximum(thresholds, _MIN_DIVISOR))
        return np.asarray(thresholds / divisors).take(self.ids, axis=1)

    def value(self, image: Array) -> float:
        return float(np.sum(self.compute_norms(image) @ self.weights))

    def prox(self, image: Array, step: Array | float) -> Array:
        return image * (1 - self._compute_shrinkage(image, step))

    def compute_envelope_gradient(self, image: Array, step: Array | float) -> Array:
        return image * self._compute_shrinkage(image, step) / step

    def compute_envelope_hessian(self, image: Array, step: Array | float) -> Curvature:
        shrinkage = np.broadcast_to(self._compute_shrinkage(image, step), image.shape)
        scale = shrinkage / step
        radial = (shrinkage < 1) * np.sqrt(scale) * divide_safely(image, self.compute_norms(image)[:, self.ids])
        return GroupCurvature(np.maximum(scale - radial**2, 0), scale, radial, self.get_entry_labels(len(image)))

    def conjugate(self, dual: Array) -> float:
        return 0.0

    def gauge(self, dual: Array) -> float:
        return compute_max_ratio(self.compute_norms(dual).max(axis=0), self.weights)

    def get_penalized_mask(self, width: int) -> Mask:
        return (self.weights > 0)[self.ids]

    def find_active_entries(self, image: Array) -> Mask:
        return np.broadcast_to(((self.compute_norms(image) == 0) & (self.weights > 0))[:, self.ids], image.shape)

    def with_strength(self, strength: float) -> Self:
        return replace(self, weights=strength * self.weights)

    def select_columns(self, positions: Index) -> Self:
        present, ids = np.unique(self.ids[positions], return_inverse=True)
        return replace(self, ids=ids, weights=self.weights[present])

    @property
    def joins_outputs(self) -> bool:
        return self.spans_outputs

    def to_cvxpy(self, image: cp.Expression, unit: float) -> tuple[cp.Expression, list[cp.Constraint]]:
        import cvxpy as cp

        outputs, width = image.shape
        flat = cp.vec(image, order="C")
        sizes = np.bincount(self.ids, minlength=len(self.weights))
        by_group = np.argsort(self.ids, kind="stable")
        cost = 0
        # Groups of one size share one cone expression, which keeps CVXPY's compilation short.
        for size in np.unique(sizes[sizes > 0]):
            columns = by_group[sizes[self.ids[by_group]] == size].reshape(-1, 1, size)
            entries = (columns + width * np.arange(outputs)[:, None]).reshape(
                -1, size * (outputs if self.spans_outputs else 1)
            )
            weights = np.repeat(self.weights[sizes == size], 1 if self.spans_outputs else outputs)
            cost += weights @ cp.norm(cp.reshape(flat[entries.ravel()], entries.shape, order="C"), axis=1)
        return unit * cost, []


@dataclass(frozen=True, eq=False)
class Nuclear(Atom):
    """weight·(the sum of the singular values)."""

    weight: float = 1.0
    needs_semidefinite_cone = True
    is_rotation_invariant = True
    joins_outputs = True

    def value(self, image: Array) -> float:
        return self.weight * float(np.linalg.svd(image.T, compute_uv=False).sum())

    def prox(self, image: Array, step: Array | float) -> Array:
        right, values, left = np.linalg.svd(image.T, full_matrices=False)
        return np.asarray((left.T * np.maximum(values - step * self.weight, 0)) @ right.T)

    def compute_envelope_gradient(self, image: Array, step: Array | float) -> Array:
        right, values, left = np.linalg.svd(image.T, full_matrices=False)
        return np.asarray((left.T * np.minimum(values / step, self.weight)) @ right.T)

    def compute_envelope_hessian(self, image: Array, step: Array | float) -> Curvature:
        left, values, right = np.linalg.svd(image, full_matrices=False)
        threshold = step * self.weight
        clipped = np.minimum(values, threshold)
        # The derivative of a function of singular values, by its divided differences.
        gaps = np.subtract.outer(values, values)
        symmetric = np.where(gaps != 0, divide_safely(np.subtract.outer(clipped, clipped), gaps), values < threshold)
        skew = divide_safely(np.add.outer(clipped, clipped), np.add.outer(values, values), 1.0)
        outside = divide_safely(clipped, values, 1.0)

        def apply_hessian(change: Array) -> Array:
            by_left, by_right = left.T @ change, change @ right.T
            core = by_left @ right.T
            mixed = (symmetric * (core + core.T) + skew * (core - core.T)) / 2
            result = left @ (mixed @ right + outside[:, None] * (by_left - core @ right))
            return np.asarray(np.asarray(result + ((by_right - left @ core) * outside) @ right) / step)

        return ImplicitCurvature(np.full(image.shape, outside.mean() / step), apply_hessian)

    def conjugate(self, dual: Array) -> float:
        return 0.0

    def gauge(self, dual: Array) -> float:
        return compute_max_ratio(np.linalg.svd(dual.T, compute_uv=False), self.weight)

    def get_penalized_mask(self, width: int) -> Mask:
        return np.full(width, self.weight > 0)

    def with_strength(self, strength: float) -> Self:
        return replace(self, weight=strength * self.weight)

    def to_cvxpy(self, image: cp.Expression, unit: float) -> tuple[cp.Expression, list[cp.Constraint]]:
        import cvxpy as cp

        return unit * self.weight * cp.normNuc(image), []
