"""The cones of the interior-point method.

A nonsmooth function is the support function of a set of duals. Each constraint on a dual has a slack and a multiplier,
both in a cone. The multipliers determine the image, and the method drives multiplier·slack, the complementarity, to 0.
"""

from abc import ABC, abstractmethod

import numpy as np

from regdsl_solvers.common.arrays import Array, divide_safely, sum_by_label
from regdsl_solvers.linalg.curvature import Curvature, GroupCurvature
from regdsl_solvers.objective.atoms import BallSupport, IntervalSupport


class Cones(ABC):
    count: int
    duals: Array
    slacks: Array
    multipliers: Array

    @abstractmethod
    def initialize(self, image: Array, complementarity: float) -> None:
        """Choose a strictly feasible point where each multiplier times its slack is about `complementarity`."""

    @abstractmethod
    def linearize(self) -> Curvature:
        """Compute the scaling for a step. Return the Jacobian of the duals with respect to the image."""

    @abstractmethod
    def compute_centering_step(self, complementarity: float, slacks: Array, multipliers: Array) -> Array:
        """Return the multipliers' step to `complementarity` at fixed slacks, corrected for the predictor's steps."""

    @abstractmethod
    def compute_image(self, multipliers: Array) -> Array:
        """Return the image that `multipliers` represent."""

    @abstractmethod
    def compute_steps(self, change: Array) -> tuple[Array, Array]:
        """Return the steps of the slacks and multipliers for a `change` of the duals."""

    @abstractmethod
    def compute_max_step(self, values: Array, changes: Array) -> float:
        """Return the longest step, up to 1, along `changes` that keeps `values` in the cones."""


class NonnegativeOrthant(Cones):
    """The cones of an `IntervalSupport`. The first axis of slacks and multipliers is the bound: upper, then lower."""

    _SIDES = np.array([1.0, -1.0])[:, None, None]

    def __init__(self, support: IntervalSupport, image_sizes: Array | float) -> None:
        """`image_sizes` scale the starting point of duals with an infinite bound."""
        self._support = support
        self.offsets = support.offsets
        self._image_sizes = image_sizes
        self._is_constrained = np.isfinite([support.high, support.low]) & (support.low < support.high)
        self.count = int(np.count_nonzero(self._is_constrained))

    def initialize(self, image: Array, complementarity: float) -> None:
        low, high = self._support.low, self._support.high
        margin = divide_safely(complementarity, self._image_sizes)
        with np.errstate(invalid="ignore"):
            self.duals = np.where(np.isinf(high), margin, np.where(np.isinf(low), -margin, (low + high) / 2))
        self.slacks = np.where(self._is_constrained, [high - self.duals, self.duals - low], 1.0)
        self.multipliers = self._is_constrained * (
            np.maximum(self._SIDES * (image - self.offsets), 0) + complementarity / self.slacks
        )

    def linearize(self) -> Curvature:
        self._ratios = self.multipliers / self.slacks
        return Curvature(divide_safely(1.0, self._ratios[0] + self._ratios[1]))

    def compute_centering_step(self, complementarity: float, slacks: Array, multipliers: Array) -> Array:
        step = slacks * multipliers
        np.subtract(complementarity, step, out=step)
        step /= self.slacks
        step -= self.multipliers
        return self._mask_unconstrained(step)

    def compute_image(self, multipliers: Array) -> Array:
        return np.asarray(self.offsets + multipliers[0] - multipliers[1])

    def compute_steps(self, change: Array) -> tuple[Array, Array]:
        negated_slacks = self._mask_unconstrained(self._SIDES * change)
        multipliers = self._ratios * negated_slacks
        return np.negative(negated_slacks, out=negated_slacks), multipliers

    def compute_max_step(self, values: Array, changes: Array) -> float:
        with np.errstate(invalid="ignore"):  # an unconstrained multiplier is 0 and stays 0
            return -1 / float(np.fmin.reduce(changes / values, axis=None, initial=-1.0))

    def _mask_unconstrained(self, values: Array) -> Array:
        if self.count < values.size:
            values *= self._is_constrained
        return values


class SecondOrderCones(Cones):
    """The cones of a `BallSupport`, with the scaling of Nesterov and Todd (1997).

    Slacks and multipliers are flat: the scalar part (head) of each cone, and then the vector parts of all cones.
    """

    def __init__(self, support: BallSupport) -> None:
        self._labels = support.labels
        self._is_member = support.radii > 0
        _, first_indices, cones = np.unique(support.labels[self._is_member], return_index=True, return_inverse=True)
        self._radii = support.radii[self._is_member][first_indices]
        self.count = len(first_indices)
        self._cone_index = np.concatenate([np.arange(self.count), cones])
        self._is_head = 1.0 * (np.arange(len(self._cone_index)) < self.count)
        self._reflection = 2 * self._is_head - 1

    def initialize(self, image: Array, complementarity: float) -> None:
        self.duals = np.zeros(image.shape)
        entries = self._flatten(0.0, image)
        self.slacks = self._flatten(self._radii, self.duals)
        self.multipliers = self._flatten(
            np.sqrt(self._compute_inner(entries, entries)[: self.count]) + complementarity / self._radii, image
        )

    def _flatten(self, heads: Array | float, entries: Array) -> Array:
        return np.concatenate([np.broadcast_to(heads, self.count), entries[self._is_member]])

    def _compute_inner(self, left: Array, right: Array) -> Array:
        """Return each cone's inner product, repeated over its entries, as heads and determinants are too."""
        return sum_by_label(self._cone_index, left * right).take(self._cone_index)

    def _compute_determinant(self, values: Array) -> Array:
        return np.asarray(
            np.maximum(self._compute_inner(values, self._reflection * values), 1e-16 * values[self._cone_index] ** 2)
        )

    def _apply_nt_scaling(self, scaling_point: Array, values: Array) -> Array:
        """Apply the hyperbolic rotation that maps the cone's identity element to `scaling_point`."""
        halfway = scaling_point + self._is_head
        return np.asarray(
            halfway * self._compute_inner(halfway, values) / halfway[self._cone_index] - self._reflection * values
        )

    def linearize(self) -> Curvature:
        sizes = np.sqrt([self._compute_determinant(self.multipliers), self._compute_determinant(self.slacks)])
        multipliers, slacks = np.array([self.multipliers, self.slacks]) / sizes
        self._scaling_point = (multipliers + self._reflection * slacks) / np.sqrt(
            2 + 2 * self._compute_inner(multipliers, slacks)
        )
        self._ratio = sizes[0] / sizes[1]
        scale = self.compute_image(1 / self._ratio)
        radial = self.compute_image(
            self._scaling_point / np.sqrt(self._ratio * (self._scaling_point[self._cone_index] ** 2 - 0.5))
        )
        return GroupCurvature(np.maximum(scale - radial**2, 0), scale, radial, self._labels)

    def compute_centering_step(self, complementarity: float, slacks: Array, multipliers: Array) -> Array:
        slacks = self._apply_nt_scaling(self._scaling_point, slacks)
        multipliers = self._apply_nt_scaling(self._reflection * self._scaling_point, multipliers)
        jordan_product = slacks[self._cone_index] * multipliers + multipliers[self._cone_index] * slacks
        residual = np.where(self._is_head, complementarity - self._compute_inner(slacks, multipliers), -jordan_product)
        # Divide by the scaled slacks, in the cone's Jordan algebra.
        scaled_slacks = self._apply_nt_scaling(self._scaling_point, self.slacks)
        heads = self._compute_inner(self._reflection * scaled_slacks, residual) / self._compute_determinant(
            scaled_slacks
        )
        quotient = np.where(self._is_head, heads, (residual - heads * scaled_slacks) / scaled_slacks[self._cone_index])
        return self._apply_nt_scaling(self._scaling_point, quotient) - self.multipliers

    def compute_image(self, multipliers: Array) -> Array:
        image = np.zeros(self._is_member.shape)
        image[self._is_member] = multipliers[self.count :]
        return image

    def compute_steps(self, change: Array) -> tuple[Array, Array]:
        slacks = self._flatten(0.0, -change)
        return slacks, self._ratio * (
            self._reflection * slacks - 2 * self._scaling_point * self._compute_inner(self._scaling_point, slacks)
        )

    def compute_max_step(self, values: Array, changes: Array) -> float:
        reflected = self._reflection * changes
        determinant = self._compute_determinant(values)
        mixed = self._compute_inner(values, reflected)
        root = np.sqrt(np.maximum(mixed**2 - determinant * self._compute_inner(changes, reflected), 0))
        return 1 / float(((root - mixed) / determinant).max(initial=1.0))
