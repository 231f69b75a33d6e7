"""The interface of an atom, and what atoms share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from regdsl_solvers.common.arrays import Array, Index, Mask, divide_safely
from regdsl_solvers.linalg.curvature import Curvature

if TYPE_CHECKING:
    import cvxpy as cp


@dataclass(frozen=True, eq=False)
class IntervalSupport:
    """Σ max of s·(u − offset) over low ≤ s ≤ high. Each array has the shape of the image."""

    offsets: Array
    low: Array
    high: Array


@dataclass(frozen=True, eq=False)
class BallSupport:
    """Σ radius·‖group‖₂. Each entry of the image has the label and the radius of its group."""

    labels: Index
    radii: Array


class Atom(ABC):
    """A convex function g of an image U = Z·Aᵀ. A prox step is a number, or an array if the atom is `entrywise`.

    Other modules read the facts below instead of testing an atom's class. A default claims no structure, so a new atom
    is correct with the abstract methods alone, and reaches more solvers with each fact that it overrides.
    """

    # Whether g is a sum of functions of single entries, and its prox takes one step an entry.
    entrywise: ClassVar[bool] = False
    # Whether the conjugate and the CVXPY form are known.
    certifiable: ClassVar[bool] = True
    # Whether g is a quadratic form, with `gradient` and `hessian`.
    smooth: ClassVar[bool] = False
    # Whether g is the indicator function of a set, so that its strength has no effect.
    is_constraint: ClassVar[bool] = False
    # Whether the CVXPY form needs only linear constraints and a quadratic cost.
    is_piecewise_quadratic: ClassVar[bool] = False
    # Whether the CVXPY form needs a semidefinite cone.
    needs_semidefinite_cone: ClassVar[bool] = False

    @property
    @abstractmethod
    def joins_outputs(self) -> bool:
        """Whether g is not a sum of functions of single rows."""

    @property
    def is_separable(self) -> bool:
        """Whether g is a sum over columns or disjoint groups of columns that `SeparablePenalty` can represent."""
        return False

    @property
    def is_rotation_invariant(self) -> bool:
        """Whether g(U·Q) = g(U) for every Q with orthonormal rows."""
        return False

    @property
    def dual_range(self) -> tuple[Array | float, Array | float]:
        """Bounds, by column, that hold for every subgradient."""
        return -np.inf, np.inf

    @property
    def is_interval_support(self) -> bool:
        """Whether g(U) = Σ max of s·u over s in `dual_range`. On differences, such an atom is a flow network."""
        return False

    def describe_cones(self, shape: tuple[int, int]) -> list[IntervalSupport | BallSupport] | None:
        """Return support functions that sum to the nonsmooth part of g, or None if there are none."""
        return None

    def repeat(self, count: int) -> Self | None:
        """Return the atom on one row that concatenates `count` outputs, or None if it has no such form."""
        return None

    @abstractmethod
    def value(self, image: Array) -> float: ...

    @abstractmethod
    def prox(self, image: Array, step: Array | float) -> Array:
        """Return the U that minimizes step·g(U) + ½‖U − image‖²."""

    @abstractmethod
    def conjugate(self, dual: Array) -> float:
        """Return g*(dual), given that `gauge(dual)` is at most 1."""

    @abstractmethod
    def gauge(self, dual: Array) -> float:
        """Return the least t for which dual / t is in the domain of g*, or 0 if scaling does not affect that."""

    @abstractmethod
    def with_strength(self, strength: float) -> Self:
        """Return strength·g."""

    @abstractmethod
    def to_cvxpy(self, image: cp.Expression, unit: float) -> tuple[cp.Expression | float, list[cp.Constraint]]:
        """Return g(unit·image) as a CVXPY cost and constraints."""

    def compute_envelope_gradient(self, image: Array, step: Array | float) -> Array:
        """Return the gradient of the Moreau envelope, which is a subgradient of g at `prox(image, step)`."""
        return (image - self.prox(image, step)) / step

    @abstractmethod
    def compute_envelope_hessian(self, image: Array, step: Array | float) -> Curvature:
        """Return a generalized Jacobian of `compute_envelope_gradient`."""

    @abstractmethod
    def get_penalized_mask(self, width: int) -> Mask:
        """Return the columns in which g* is finite in a neighborhood of 0."""

    def compute_dual_metric(self, dual: Array) -> Curvature:
        """Return the weights with which dual repair distributes a residual over the entries of `dual`."""
        return Curvature(np.broadcast_to(self.get_penalized_mask(dual.shape[1]).astype(float), dual.shape))

    def find_active_entries(self, image: Array) -> Mask:
        """Return entries of a prox result at which g is not differentiable. Solvers keep them exact."""
        return np.zeros(image.shape, dtype=bool)

    def select_columns(self, positions: Index) -> Self:
        """Return the atom on the columns `positions`, with the others at 0. Every `is_separable` atom has it."""
        raise NotImplementedError(f"{type(self).__name__} cannot be restricted to a subset of its columns")


@dataclass(frozen=True, eq=False)
class WeightedAtom(Atom):
    """An atom with one weight a column, or one for all columns."""

    weights: Array | float = 1.0

    def with_strength(self, strength: float) -> Self:
        return replace(self, weights=strength * self.weights)

    def get_penalized_mask(self, width: int) -> Mask:
        return np.broadcast_to(np.greater(self.weights, 0), width)

    def select_columns(self, positions: Index) -> Self:
        return replace(self, weights=self.weights[positions]) if isinstance(self.weights, np.ndarray) else self

    @property
    def is_separable(self) -> bool:
        return not self.joins_outputs

    def repeat(self, count: int) -> Self | None:
        if self.joins_outputs:
            return None
        return replace(self, weights=np.tile(self.weights, count)) if isinstance(self.weights, np.ndarray) else self


def compute_max_ratio(sizes: Array, limits: Array | float) -> float:
    if not isinstance(limits, np.ndarray) and limits > 0:
        return float(sizes.max(initial=0) / limits)
    return float(np.where(sizes > 0, divide_safely(sizes, limits, np.inf), 0).max(initial=0))


def find_interval_supports(atom: Atom, shape: tuple[int, int]) -> list[IntervalSupport] | None:
    """Return the interval supports that sum to the nonsmooth part of `atom`, or None if it has no such form."""
    if (supports := atom.describe_cones(shape)) is None:
        return None
    intervals = [support for support in supports if isinstance(support, IntervalSupport)]
    return intervals if len(intervals) == len(supports) else None
