"""The matrix Xᵀ·W·X + scale·P of ADMM's update of the coefficients, with a cached factor."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from regdsl_solvers.common.arrays import AnyMatrix, Array, to_dense
from regdsl_solvers.linalg.design import Design
from regdsl_solvers.linalg.factors import Preconditioner, SparseInverse, invert_dense
from regdsl_solvers.linalg.sparsity import has_sparse_gram

# The factor is over the rows if the columns are this many times as many.
_MIN_WOODBURY_ASPECT_RATIO = 1.2


class LinearSystem(ABC):
    """Solves (Xᵀ·diag(weights)·X + scale·P)·d = Xᵀθ + r for several outputs. P is positive definite."""

    @abstractmethod
    def factorize(self, weights: Array, scale: float) -> None:
        """`weights` must be positive."""

    @abstractmethod
    def solve(self, slopes: Array, gradient: Array) -> tuple[Array, Array]:
        """Return d and X·d, for θ = `slopes` and r = `gradient`."""


def create_linear_system(design: Design, penalty: AnyMatrix) -> LinearSystem:
    row_count, width = design.shape
    if not sp.issparse(penalty):
        return _DensePrimalSystem(design, penalty)
    if has_sparse_gram(design):
        return _SparsePrimalSystem(design, penalty)
    is_wide = width >= _MIN_WOODBURY_ASPECT_RATIO * row_count
    return _WoodburySystem(design, penalty) if is_wide else _DensePrimalSystem(design, to_dense(penalty))


def _apply_to_rows(inverse: Preconditioner, rows: Array) -> Array:
    return inverse(rows[0])[None] if len(rows) == 1 else np.array([inverse(row) for row in rows])


class _PrimalSystem(LinearSystem):
    """A factor over the columns."""

    _inverse: Preconditioner

    def __init__(self, design: Design, penalty: AnyMatrix) -> None:
        self._design = design
        self._penalty = penalty

    def solve(self, slopes: Array, gradient: Array) -> tuple[Array, Array]:
        step = _apply_to_rows(self._inverse, self._design.adjoint(slopes) + gradient)
        return step, self._design.apply(step)


class _DensePrimalSystem(_PrimalSystem):
    _weighted_gram: tuple[Array, Array] | None = None

    def factorize(self, weights: Array, scale: float) -> None:
        if self._weighted_gram is None or not np.array_equal(self._weighted_gram[0], weights):
            self._weighted_gram = weights, self._design.compute_gram(weights)
        self._inverse = invert_dense(self._weighted_gram[1] + scale * self._penalty, np.zeros(self._design.shape[1]))


class _SparsePrimalSystem(_PrimalSystem):
    def factorize(self, weights: Array, scale: float) -> None:
        matrix = self._design.matrix
        gram = matrix.T @ (sp.diags_array(weights) @ matrix)
        self._inverse = SparseInverse(gram + scale * self._penalty, np.zeros(self._design.shape[1]))


class _WoodburySystem(LinearSystem):
    """A factor over the rows. X·P⁻¹·Xᵀ does not depend on `weights` or `scale`, so it is formed once."""

    def __init__(self, design: Design, penalty: AnyMatrix) -> None:
        self._design = design
        self._penalty_inverse: Callable[[Array], Array]
        diagonal = penalty.diagonal()
        if penalty.size == len(diagonal):
            self._kernel = design.compute_kernel(1 / diagonal)
            self._penalty_inverse = lambda rows: rows / diagonal
        else:
            inverse = SparseInverse(penalty, np.zeros(len(diagonal)))
            self._kernel = inverse.compute_kernel(design)
            self._penalty_inverse = lambda rows: inverse(rows.T).T

    def factorize(self, weights: Array, scale: float) -> None:
        self._scale = scale
        capacitance = self._kernel / scale
        self._capacitance_inverse = invert_dense(capacitance, 1 / weights)
        # The factorization adds jitter to the diagonal. Unless the weights account for it, X·d has a bias.
        self._weights = 1 / (capacitance.diagonal() - self._kernel.diagonal() / scale)

    def solve(self, slopes: Array, gradient: Array) -> tuple[Array, Array]:
        rhs = slopes / self._weights - self._design.apply(self._penalty_inverse(gradient)) / self._scale
        new_slopes = _apply_to_rows(self._capacitance_inverse, rhs)
        step = self._penalty_inverse(gradient + self._design.adjoint(new_slopes)) / self._scale
        return step, (slopes - new_slopes) / self._weights


class LowRankUpdate(LinearSystem):
    """The system of `base` with scale·RᵀR added to its matrix, for a few dense `rows` R."""

    def __init__(self, base: LinearSystem, rows: Array) -> None:
        self._base = base
        self._rows = rows

    def factorize(self, weights: Array, scale: float) -> None:
        self._base.factorize(weights, scale)
        self._steps, self._prediction_steps = self._base.solve(np.zeros((len(self._rows), len(weights))), self._rows)
        capacitance = self._rows @ self._steps.T + np.eye(len(self._rows)) / scale
        self._projection = np.linalg.solve(capacitance, self._rows).T

    def solve(self, slopes: Array, gradient: Array) -> tuple[Array, Array]:
        step, prediction_step = self._base.solve(slopes, gradient)
        multipliers = step @ self._projection
        return step - multipliers @ self._steps, prediction_step - multipliers @ self._prediction_steps
