"""The quadratic atom, which may couple the outputs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from regdsl_solvers.common.arrays import Array, Mask, divide_safely, dot
from regdsl_solvers.linalg.curvature import CoupledCurvature, Curvature
from regdsl_solvers.objective.atoms.base import BallSupport, IntervalSupport, WeightedAtom

if TYPE_CHECKING:
    import cvxpy as cp


# Eigenvalues of a coupling below this fraction of the largest are 0.
_EIGENVALUE_CUTOFF = 1e-13
# A dual's component in a quadratic's null space counts as rounding error up to this fraction of its largest entry.
_NULL_SPACE_TOLERANCE = 1e-11


@dataclass(frozen=True, eq=False)
class Coupling:
    """A positive semidefinite matrix over the outputs, as eigenvalues and orthonormal eigenvectors in columns."""

    eigenvalues: Array
    eigenvectors: Array

    @classmethod
    def from_precision(cls, precision: Array) -> Coupling:
        eigenvalues, eigenvectors = np.linalg.eigh(precision)
        return cls(np.where(eigenvalues > _EIGENVALUE_CUTOFF * eigenvalues.max(), eigenvalues, 0.0), eigenvectors)


@dataclass(frozen=True, eq=False)
class Quadratic(WeightedAtom):
    """½ Σ weights[j]·uⱼᵀ·K·uⱼ over the columns uⱼ, where K is the coupling or else the identity."""

    coupling: Coupling | None = None
    smooth = True
    is_piecewise_quadratic = True

    @property
    def is_rotation_invariant(self) -> bool:
        return bool(np.isscalar(self.weights))

    def describe_cones(self, shape: tuple[int, int]) -> list[IntervalSupport | BallSupport]:
        return []

    def gauge(self, dual: Array) -> float:
        return 0.0

    def _compute_spectrum(self, shape: tuple[int, ...]) -> Array:
        eigenvalues = 1.0 if self.coupling is None else self.coupling.eigenvalues[:, None]
        return np.broadcast_to(eigenvalues * self.weights, shape)

    def _create_curvature(self, spectrum: Array) -> Curvature:
        if self.coupling is None:
            return Curvature(spectrum)
        return CoupledCurvature(self.coupling.eigenvectors**2 @ spectrum, self.coupling.eigenvectors, spectrum)

    def hessian(self, shape: tuple[int, ...]) -> Curvature:
        return self._create_curvature(self._compute_spectrum(shape))

    def _rotate_to_eigenbasis(self, image: Array) -> Array:
        return image if self.coupling is None else self.coupling.eigenvectors.T @ image

    def gradient(self, image: Array) -> Array:
        if self.coupling is None:
            return self.weights * image
        return self.coupling.eigenvectors @ (self._compute_spectrum(image.shape) * self._rotate_to_eigenbasis(image))

    def value(self, image: Array) -> float:
        return dot(self._compute_spectrum(image.shape), self._rotate_to_eigenbasis(image) ** 2) / 2

    def prox(self, image: Array, step: Array | float) -> Array:
        return self._create_curvature(1 / (1 + step * self._compute_spectrum(image.shape))).apply(image)

    def compute_envelope_hessian(self, image: Array, step: Array | float) -> Curvature:
        spectrum = self._compute_spectrum(image.shape)
        return self._create_curvature(spectrum / (1 + step * spectrum))

    def conjugate(self, dual: Array) -> float:
        rotated = self._rotate_to_eigenbasis(dual)
        spectrum = self._compute_spectrum(dual.shape)
        if spectrum.all():
            return dot(rotated, rotated / spectrum) / 2
        if np.abs(rotated[spectrum == 0]).max() > _NULL_SPACE_TOLERANCE * np.abs(rotated).max():
            return np.inf
        return dot(rotated, divide_safely(rotated, spectrum)) / 2

    def get_penalized_mask(self, width: int) -> Mask:
        return super().get_penalized_mask(width) & (self.coupling is None or bool(self.coupling.eigenvalues.all()))

    def compute_dual_metric(self, dual: Array) -> Curvature:
        spectrum = self._compute_spectrum(dual.shape)
        return self._create_curvature(spectrum / (spectrum.max(initial=0) or 1.0))

    @property
    def joins_outputs(self) -> bool:
        return self.coupling is not None

    def to_cvxpy(self, image: cp.Expression, unit: float) -> tuple[cp.Expression, list[cp.Constraint]]:
        import cvxpy as cp

        rotated = image if self.coupling is None else self.coupling.eigenvectors.T @ image
        return unit**2 / 2 * cp.sum(cp.multiply(self._compute_spectrum(image.shape), cp.square(rotated))), []
