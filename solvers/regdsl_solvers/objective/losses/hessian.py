"""The Hessian of a weighted loss with respect to the predictions."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from regdsl_solvers.common.arrays import Array
from regdsl_solvers.linalg.design import Design


@dataclass(frozen=True, eq=False)
class LossHessian:
    """A Hessian over cells: diag(diagonal) − Σ v·vᵀ, with one column v of `coupling` per data row."""

    diagonal: Array
    coupling: Array | None = None

    # Whether a further positive semidefinite matrix over the rows is subtracted, which `diagonal` does not include.
    couples_rows: ClassVar[bool] = False

    def compute_gram(self, design: Design, cells: slice) -> Array:
        """Return Xᵀ·H·X, for the block H of one output's `cells` without `coupling`."""
        return design.compute_gram(self.diagonal[cells])

    def apply(self, direction: Array) -> Array:
        result = self.diagonal * direction
        if self.coupling is not None:
            projections = np.einsum("kn,kn->n", self.coupling, direction.reshape(self.coupling.shape))
            result -= (self.coupling * projections).ravel()
        return result

    def apply_each(self, directions: Array) -> Array:
        """Apply the Hessian to each row of `directions`."""
        if self.coupling is None and not self.couples_rows:
            return directions * self.diagonal
        return np.array([self.apply(direction) for direction in directions]).reshape(directions.shape)

    @cached_property
    def exact_diagonal(self) -> Array:
        """The diagonal including the coupling."""
        return self.diagonal if self.coupling is None else np.maximum(self.diagonal - self.coupling.ravel() ** 2, 0)
