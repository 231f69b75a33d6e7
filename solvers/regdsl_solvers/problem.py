"""The one problem form, risk(Z) + Σ gₖ(Z·Aₖᵀ), and its solutions."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from regdsl_solvers.common.arrays import Array, draw_signs
from regdsl_solvers.linalg.operators import Operator, Product, Select
from regdsl_solvers.objective.atoms import Atom, Quadratic
from regdsl_solvers.objective.risk import Risk

# A gap is relative to the objective, but to no less than this fraction of the intercept-only model's loss.
SCALE_FLOOR = 1e-9
_CONSTRAINT_TOLERANCE = 1e-11
# A coefficient's rounding error counts as that of one at least this large, relative to the largest.
_MIN_RELATIVE_SIZE = 1e-3


@dataclass(frozen=True, eq=False)
class Pair:
    """The penalty atom(operator·z)."""

    atom: Atom
    operator: Operator

    @property
    def smooth(self) -> bool:
        return self.atom.smooth

    def compute_dual(self, coefficients: Array) -> Array:
        """Return the atom's gradient at the image of `coefficients`. The pair must be smooth."""
        assert isinstance(self.atom, Quadratic)
        return self.atom.gradient(self.operator.apply(coefficients))

    def gradient(self, coefficients: Array) -> Array:
        return self.operator.adjoint(self.compute_dual(coefficients))

    def value(self, coefficients: Array, risk: Risk) -> float:
        image = self.operator.apply(coefficients)
        if self.atom.is_constraint and not isinstance(self.operator, Select):
            violations = np.abs(image - self.atom.prox(image, 1.0))
            is_satisfied = not violations.any() or (violations <= self.compute_tolerance(coefficients, risk)).all()
            return 0.0 if is_satisfied else np.inf
        return self.atom.value(image)

    def compute_tolerance(self, coefficients: Array, risk: Risk) -> Array:
        """Return by how much each entry of the image may violate a bound through rounding error."""
        operator = self.operator
        shape = (len(coefficients), operator.shape[0])
        if isinstance(operator, Select):
            return np.zeros(shape)
        sizes = np.abs(coefficients)
        largest = np.delete(sizes, [] if risk.intercept is None else risk.intercept, axis=1).max(initial=0)
        sizes += _MIN_RELATIVE_SIZE * (largest + risk.target_scale / risk.column_norms.max())
        is_matrix_cheap = operator.product_cost >= operator.entry_count / 2 and not isinstance(operator, Product)
        if operator.is_sparse or is_matrix_cheap:
            return np.asarray(_CONSTRAINT_TOLERANCE * (abs(operator.matrix) @ sizes.T).T)
        probes = np.vstack([draw_signs(*sizes.shape) * sizes, sizes])
        return np.full(shape, _CONSTRAINT_TOLERANCE * np.abs(operator.apply(probes)).max())


@dataclass(frozen=True, eq=False)
class Problem:
    """Minimize `risk` plus the sum of `pairs` over coefficients with one row per output."""

    risk: Risk
    pairs: tuple[Pair, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return self.risk.shape

    @cached_property
    def atoms(self) -> tuple[Atom, ...]:
        return tuple(pair.atom for pair in self.pairs)

    @property
    def certifiable(self) -> bool:
        return all(atom.certifiable for atom in self.atoms)

    @property
    def joins_outputs(self) -> bool:
        """Whether the outputs must be solved together."""
        is_coupled = self.risk.loss.couples_outputs or any(atom.joins_outputs for atom in self.atoms)
        return self.risk.output_count > 1 and is_coupled

    def with_atoms(self, atoms: Iterable[Atom]) -> Problem:
        return Problem(self.risk, tuple(Pair(atom, old.operator) for atom, old in zip(atoms, self.pairs, strict=True)))

    def penalty(self, coefficients: Array) -> float:
        return sum(pair.value(coefficients, self.risk) for pair in self.pairs)

    def value(self, coefficients: Array) -> float:
        """Return the objective minus `risk.saturated_loss`."""
        return self.risk.value(self.risk.predict(coefficients)) + self.penalty(coefficients)

    def get_error_scale(self, value: float) -> float:
        """Return the denominator of the relative gap at a point with this `value`."""
        return max(value, SCALE_FLOOR * self.risk.null_loss)


@dataclass(frozen=True, eq=False)
class Solution:
    """A solver's result. Its duals may be approximate: the certificate repairs and checks them."""

    coefficients: Array
    # One dual for each pair, shaped like its image.
    duals: tuple[Array, ...]
    # The dual of the risk; None stands for its gradient.
    slopes: Array | None = None
    iterations: int = 0
    # The solver's own measure of its relative error. It is used only where there is no certificate.
    residual: float = np.inf
    # The objective less the saturated loss, if the solver knows it.
    value: float | None = None

    @classmethod
    def from_coefficients(cls, problem: Problem, coefficients: Array) -> Solution:
        """Return a solution with zero duals."""
        return cls(coefficients, tuple(np.zeros((len(coefficients), pair.operator.shape[0])) for pair in problem.pairs))
