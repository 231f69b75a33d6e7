"""The Gaussian prior for a new task that the models of the known tasks imply."""

from dataclasses import dataclass

import numpy as np

from regdsl.structure.covariances import DenseEstimate, compute_oas_shrinkage
from regdsl_solvers.common.arrays import Array, Mask, divide_safely


@dataclass(frozen=True, eq=False)
class TaskPrior:
    """A target column's coefficients are its row of `means` plus `expand(z)`, for a standard normal z.

    The covariance has the variances of the known tasks' coefficients, and their correlations shrunk towards 0. So it
    does not depend on the features' units, and a coefficient on which all tasks agree, such as a 0, stays fixed.
    """

    means: Array
    deviations: Array
    correlation: DenseEstimate

    @classmethod
    def from_tasks(cls, W: Array, trained_mask: Mask) -> TaskPrior:
        """`W` has the shape (target columns, tasks, variables), and `trained_mask` its first two axes."""
        counts = trained_mask.sum(axis=1, keepdims=True)
        means = np.einsum("ct,ctp->cp", divide_safely(trained_mask, counts), W)
        samples = (W - means[:, None])[trained_mask]
        norms = np.linalg.norm(samples, axis=0)
        samples = divide_safely(samples, norms)
        shrinkage = compute_oas_shrinkage(samples[:, norms > 0]) if norms.any() else 1.0
        degrees_of_freedom = len(samples) - np.count_nonzero(counts)
        return cls(means, norms / np.sqrt(degrees_of_freedom), DenseEstimate(samples, shrinkage))

    def expand(self, Z: Array) -> Array:
        return np.asarray(self.correlation.whitener.solve(Z) * self.deviations)

    def transform_rows(self, X: Array) -> Array:
        """Return the features of z: `transform_rows(X) @ z` equals `X @ expand(z)`."""
        return self.correlation.whitener.solve_adjoint(X * self.deviations)
