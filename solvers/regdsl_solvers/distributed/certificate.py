"""A lower bound on the optimum, from a dual θ of the risk that never leaves the workers.

θ holds the loss derivatives at an expansion's point, moved to first order by a step. A step of a few variables thus
determines all of θ, and repairing θ along the free directions is repairing the step. The in-memory
`compute_lower_bound` completes the duals and evaluates the bound.
"""

from dataclasses import dataclass

import numpy as np
import scipy.linalg

from regdsl_solvers.common.arrays import Array, divide_safely, to_dense
from regdsl_solvers.distributed.expansion import Expansion
from regdsl_solvers.distributed.risk import BlockRisk, DualSums
from regdsl_solvers.distributed.steps import Proposal
from regdsl_solvers.duality.certificate import compute_lower_bound
from regdsl_solvers.duality.free_subspace import FreeSubspace
from regdsl_solvers.duality.repair import ORTHOGONALITY_TOLERANCE
from regdsl_solvers.linalg.factors import factorize_cholesky
from regdsl_solvers.newton.hessian import compute_penalty_diagonal
from regdsl_solvers.problem import Problem

_MAX_REPAIR_PASSES = 6
# Relative to the mean squares of the columns.
_REPAIR_DAMPING = 1e-15
# Relative to the largest eigenvalue of a Hessian of unit columns. Below it, an eigenvalue is rounding error.
_MIN_RESOLVED_EIGENVALUE = 1e-13
# Relative to Σ|θ|. Along a null direction, rounding alone leaves a smaller residual.
_MAX_NULL_RESIDUAL = 2e-15
# The fraction of the tolerance that the bound may lose in order to save a pass.
_CHORD_TOLERANCE_FRACTION = 0.25


@dataclass(frozen=True, eq=False)
class DualBound:
    sums: DualSums
    # A lower bound on the optimum minus the saturated loss. It is 0 if the dual could not be repaired.
    bound: float
    # Whether the free columns are too nearly collinear for a positive bound.
    is_ill_conditioned: bool = False


def compute_dual_bound(risk: BlockRisk, problem: Problem, proposal: Proposal, tol: float) -> DualBound:
    """Return the bound that certifies `proposal.point`. It usually takes one pass."""
    expansion = proposal.expansion
    subspace = FreeSubspace.from_problem(problem)
    system = _FreeSystem(subspace, expansion, risk.mean_squares)

    def compute_residual(gradient: Array) -> tuple[Array, Array]:
        """Return Xᵀθ + Σ Aᵀu along the free directions, and the magnitude of its terms Aᵀu."""
        duals = proposal.compute_duals(gradient)
        terms = [pair.operator.adjoint(dual) for pair, dual in zip(problem.pairs, duals, strict=True)]
        magnitudes = [np.abs(subspace.lift.adjoint(term)).max(axis=0) for term in terms]
        return subspace.lift.adjoint(sum(terms, gradient)), sum(magnitudes, np.zeros(len(subspace.free_indices)))

    step = proposal.point - expansion.point
    if not np.delete(step, expansion.columns, axis=1).any():  # the Hessian predicts the residual, which saves a pass
        step = step - system.solve(compute_residual(expansion.gradient + expansion.apply_hessian(step))[0])
    for _ in range(_MAX_REPAIR_PASSES):
        sums = risk.evaluate_dual(expansion.point, step, proposal.point)
        residual, term_magnitudes = compute_residual(sums.gradient)
        if is_repaired := (
            np.abs(residual) <= ORTHOGONALITY_TOLERANCE * (system.column_norms * sums.l1_norm + term_magnitudes)
        ).all():
            break
        step = step - system.solve(residual)
    duals = proposal.compute_duals(sums.gradient)
    if system.has_unresolved_residual(residual, sums.l1_norm, term_magnitudes, duals):
        return DualBound(sums, 0.0, is_ill_conditioned=True)
    if not is_repaired:
        return DualBound(sums, 0.0)

    def bound_conjugate(scale: float) -> float:
        # The conjugate is convex and at most 0 at 0, so its chord bounds it without another pass.
        if 1 - scale <= _CHORD_TOLERANCE_FRACTION * tol:
            return scale * sums.conjugate
        return risk.evaluate_dual(expansion.point, step, proposal.point, scale).conjugate

    bound, _ = compute_lower_bound(problem, subspace, proposal.point, duals, sums.gradient.copy(), bound_conjugate)
    return DualBound(sums, bound)


class _FreeSystem:
    """The risk's Hessians along the free directions, factorized."""

    def __init__(self, subspace: FreeSubspace, expansion: Expansion, mean_squares: Array) -> None:
        self._subspace = subspace
        self._expansion = expansion
        self.column_norms = np.zeros(0)
        if len(subspace.free_indices):
            self.column_norms = np.sqrt(compute_penalty_diagonal(subspace.lift, mean_squares[None])[0])
        lift = subspace.lift.matrix[expansion.columns]
        # The free coordinates along which the expansion has a Hessian.
        self._coordinates = np.flatnonzero((abs(lift).sum(axis=0) > 0) & (self.column_norms > 0))
        self._norms = self.column_norms[self._coordinates]
        self._lift = to_dense(lift[:, self._coordinates])
        self._hessians = [self._lift.T @ hessian @ self._lift for hessian in expansion.hessians]
        damping = _REPAIR_DAMPING * self._norms**2
        self._factors = [factorize_cholesky(hessian.copy(), damping) for hessian in self._hessians]

    def solve(self, residual: Array) -> Array:
        """Return the step within the free directions that changes the gradient along them by `residual`."""
        step = np.zeros(self._expansion.point.shape)
        for output, row in enumerate(residual[:, self._coordinates]):
            factor = self._factors[output % len(self._factors)]
            step[output, self._expansion.columns] = self._lift @ scipy.linalg.cho_solve((factor, False), row)
        return step

    def has_unresolved_residual(
        self, residual: Array, dual_norm: float, term_magnitudes: Array, duals: list[Array]
    ) -> bool:
        """Return whether `residual` exceeds rounding error along a direction whose curvature is rounding error.

        Such a direction is nearly but not exactly null, so the optimum may be arbitrarily far along it.
        """
        if len(self._coordinates) < 2:
            return False
        scaled_residual = residual[:, self._coordinates] / self._norms
        scaled_magnitudes = term_magnitudes[self._coordinates] / self._norms
        for index, hessian in enumerate(self._hessians):
            outputs = slice(index, None, len(self._hessians))
            eigenvalues, eigenvectors = np.linalg.eigh(hessian / np.outer(self._norms, self._norms))
            directions = eigenvectors[:, eigenvalues < _MIN_RESOLVED_EIGENVALUE * eigenvalues[-1]]
            directions = self._remove_active_directions(directions, [dual[outputs] for dual in duals])
            rounding = _MAX_NULL_RESIDUAL * (dual_norm + scaled_magnitudes @ np.abs(directions))
            if (np.abs(scaled_residual[outputs] @ directions) > rounding).any():
                return True
        return False

    def _remove_active_directions(self, directions: Array, duals: list[Array]) -> Array:
        """Return a basis of the combinations of `directions` that no operator row with a nonzero dual detects.

        Along the others, a change of that dual at rounding level cancels the residual.
        """
        if not directions.size or not self._subspace.free_operators:
            return directions
        matrices = [
            to_dense(operator.matrix[np.flatnonzero(duals[index].all(axis=0))])
            for index, operator in self._subspace.free_operators.items()
        ]
        rows = np.vstack(matrices)[:, self._coordinates] / self._norms
        images = divide_safely(rows, np.linalg.norm(rows, axis=1, keepdims=True)) @ directions
        eigenvalues, eigenvectors = np.linalg.eigh(images.T @ images)
        return np.asarray(directions @ eigenvectors[:, eigenvalues < _MIN_RESOLVED_EIGENVALUE])
