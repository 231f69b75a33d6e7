"""Second derivatives of atoms, or of their Moreau envelopes, as maps from matrices to matrices."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from regdsl_solvers.common.arrays import AnyMatrix, Array, Index


@dataclass(frozen=True, eq=False)
class Curvature:
    """A diagonal map. In a subclass, `diagonal` is an approximation for preconditioners."""

    diagonal: Array

    def apply(self, direction: Array) -> Array:
        return self.diagonal * direction

    def to_matrix(self) -> AnyMatrix:
        """Return the matrix of the map on row-major flattened arguments."""
        return sp.diags_array(self.diagonal.ravel(), format="csr")


@dataclass(frozen=True, eq=False)
class GroupCurvature(Curvature):
    """diag(scale) − Σ v·vᵀ, where v is `radial` restricted to one group."""

    scale: Array
    radial: Array
    groups: Index

    def apply(self, direction: Array) -> Array:
        projections = np.bincount(self.groups.ravel(), (self.radial * direction).ravel())
        return self.scale * direction - self.radial * projections[self.groups]

    def to_matrix(self) -> AnyMatrix:
        entries = np.flatnonzero(self.radial)
        shape = (self.groups.max() + 1, self.radial.size)
        radial = sp.csr_array((self.radial.ravel()[entries], (self.groups.ravel()[entries], entries)), shape=shape)
        return sp.diags_array(self.scale.ravel(), format="csr") - radial.T @ radial


@dataclass(frozen=True, eq=False)
class CoupledCurvature(Curvature):
    """A map that is diag(spectrum) after the outputs are rotated into the basis `eigenvectors`."""

    eigenvectors: Array
    spectrum: Array

    def apply(self, direction: Array) -> Array:
        return self.eigenvectors @ (self.spectrum * (self.eigenvectors.T @ direction))

    def to_matrix(self) -> AnyMatrix:
        output_count, width = self.spectrum.shape
        blocks = (self.eigenvectors * self.spectrum.T[:, None, :]) @ self.eigenvectors.T
        column, left, right = np.indices(blocks.shape).reshape(3, -1)
        size = output_count * width
        return sp.csr_array((blocks.ravel(), (left * width + column, right * width + column)), shape=(size, size))


@dataclass(frozen=True, eq=False)
class ImplicitCurvature(Curvature):
    """A matrix-free map, defined by `product`."""

    product: Callable[[Array], Array]

    def apply(self, direction: Array) -> Array:
        return self.product(direction)

    def to_matrix(self) -> AnyMatrix:
        unit_matrices = np.eye(self.diagonal.size).reshape(-1, *self.diagonal.shape)
        columns = np.array([self.product(unit).ravel() for unit in unit_matrices])
        return (columns + columns.T) / 2
