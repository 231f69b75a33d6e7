"""Three methods for a proximal Newton step, which differ in how much of the Hessian the workers send."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from regdsl_solvers.common.arrays import Array, Index, dot
from regdsl_solvers.common.errors import Error
from regdsl_solvers.distributed.expansion import Expansion, count_factorizations_only
from regdsl_solvers.distributed.risk import MAX_HESSIAN_WIDTH, SMALL_HESSIAN_WIDTH, BlockRisk
from regdsl_solvers.duality.free_subspace import FreeSubspace
from regdsl_solvers.duality.repair import repair_duals
from regdsl_solvers.linalg.operators import Select
from regdsl_solvers.methods.separable import SeparablePenalty, is_separable
from regdsl_solvers.newton.damped_newton import run_conjugate_gradients
from regdsl_solvers.newton.hessian import compute_penalty_diagonal
from regdsl_solvers.objective.atoms import Quadratic
from regdsl_solvers.problem import Pair, Problem
from regdsl_solvers.routing.pipeline import Pipeline, Result

# A subproblem is solved to the fit's tolerance divided by this.
_SUBPROBLEM_TOLERANCE_RATIO = 100
_MIN_SUBPROBLEM_TOLERANCE = 1e-13
_MIN_WORKING_SET_SIZE = 200
_CG_TOLERANCE = 0.03
_MAX_CG_ITERATIONS = 40
# The preconditioner takes the loss's curvature at y = 1 and this prediction as typical.
_TYPICAL_PREDICTION = 0.5


@dataclass(frozen=True, eq=False)
class Proposal:
    """The minimizer of an expansion plus the penalties."""

    expansion: Expansion
    point: Array
    # The expansion's value at `point` minus its value at its own point.
    predicted_change: float
    # Maps a gradient of the risk to the matching duals of the pairs.
    compute_duals: Callable[[Array], list[Array]]
    solver: str


class StepMethod(ABC):
    """Proposes steps for one problem, of which it reads the pairs and the shape."""

    def __init__(self, risk: BlockRisk, problem: Problem, solver: str, tol: float) -> None:
        self._risk = risk
        self._problem = problem
        self._solver = solver
        self._tol = max(tol / _SUBPROBLEM_TOLERANCE_RATIO, _MIN_SUBPROBLEM_TOLERANCE)
        self.hessian_columns = self._select_hessian_columns()

    @abstractmethod
    def _select_hessian_columns(self) -> Index:
        """Return the columns whose Hessian is computed in the same pass as each gradient."""

    @abstractmethod
    def propose_step(self, expansion: Expansion, damping: Array) -> Proposal:
        """Minimize the penalties plus `expansion`, with `damping` added to the diagonal of its Hessian."""

    def _solve_subproblem(self, subproblem: Problem, start: Array) -> Result:
        with count_factorizations_only():
            # The subproblem's gap is only one part of the problem's.
            pipeline = Pipeline(subproblem, self._solver, self._tol / 4, repeats=2)
            pipeline.start_from(start)
            return pipeline.solve()


def select_step_method(risk: BlockRisk, problem: Problem) -> type[StepMethod]:
    width = problem.shape[1]
    if width > SMALL_HESSIAN_WIDTH and risk.loss.class_count == 1 and problem.pairs:
        if width > MAX_HESSIAN_WIDTH and all(atom.smooth for atom in problem.atoms):
            return ConjugateGradientStep
        if all(map(is_separable, problem.pairs)):
            unpenalized_count = SeparablePenalty.from_problem(problem).unpenalized_mask.sum()
            if unpenalized_count <= SMALL_HESSIAN_WIDTH:
                return WorkingSetStep
    if width > MAX_HESSIAN_WIDTH:
        raise _create_width_error(width)
    return FullHessianStep


def _create_width_error(width: int) -> Error:
    return Error(
        f"on distributed rows this needs the Hessian of {width:,} variables, and the limit is {MAX_HESSIAN_WIDTH:,}. "
        "Beyond it, use quadratic terms alone, or l1, group or l21 strong enough to leave fewer features (not under "
        "the multinomial loss)"
    )


class FullHessianStep(StepMethod):
    """For any terms: solves the subproblem on all variables."""

    def _select_hessian_columns(self) -> Index:
        return np.arange(self._problem.shape[1])

    def propose_step(self, expansion: Expansion, damping: Array) -> Proposal:
        subproblem = replace(self._problem, risk=expansion.create_damped_risk(self._problem.risk.intercept, damping))
        result = self._solve_subproblem(subproblem, expansion.point)
        point = result.solution.coefficients

        def compute_duals(_gradient: Array) -> list[Array]:
            with count_factorizations_only():
                return repair_duals(subproblem, result.solution, subproblem.risk.predict(point))[1]

        return Proposal(expansion, point, expansion.predict_change(point), compute_duals, result.solver)


class WorkingSetStep(StepMethod):
    """For sparsity terms: a second pass gets the Hessian of the nonzero columns and of the worst KKT violators."""

    def _select_hessian_columns(self) -> Index:
        return np.arange(0)

    def propose_step(self, expansion: Expansion, damping: Array) -> Proposal:
        problem = self._problem
        penalty = SeparablePenalty.from_problem(problem)
        expansion = self._expand_on_working_set(penalty, expansion)
        columns = expansion.columns
        pairs = [_restrict_pair(pair, columns) for pair in problem.pairs]
        risk = expansion.create_damped_risk(problem.risk.intercept, damping)
        subproblem = Problem(risk, tuple(pair for pair in pairs if pair.operator.shape[0]))
        result = self._solve_subproblem(subproblem, expansion.point[:, columns])
        point = np.zeros(problem.shape)
        point[:, columns] = result.solution.coefficients

        def compute_duals(gradient: Array) -> list[Array]:
            return list(penalty.compute_duals(problem, point, gradient))

        return Proposal(expansion, point, expansion.predict_change(point), compute_duals, result.solver)

    def _expand_on_working_set(self, penalty: SeparablePenalty, expansion: Expansion) -> Expansion:
        """Return `expansion` if its Hessian covers the active and violating columns, else a new one."""
        is_active = penalty.unpenalized_mask | expansion.point.any(axis=0)
        active_count = int(np.count_nonzero(is_active))
        scores = np.where(is_active, np.inf, penalty.compute_kkt_scores(expansion.gradient))
        required_columns = np.flatnonzero(scores > 1)
        if active_count >= MAX_HESSIAN_WIDTH:
            raise _create_width_error(len(required_columns))
        if len(expansion.columns) and np.isin(required_columns, expansion.columns).all():
            return expansion
        size = min(max(_MIN_WORKING_SET_SIZE, 2 * active_count), MAX_HESSIAN_WIDTH)
        return self._risk.expand(expansion.point, np.sort(np.argsort(-scores, kind="stable")[:size]))


def _restrict_pair(pair: Pair, columns: Index) -> Pair:
    """Return a pair whose operator selects coordinates, on the increasing `columns` alone."""
    assert isinstance(pair.operator, Select)
    kept = np.flatnonzero(np.isin(pair.operator.indices, columns))
    operator = Select(np.searchsorted(columns, pair.operator.indices[kept]), len(columns))
    return Pair(pair.atom.select_columns(kept), operator)


class ConjugateGradientStep(StepMethod):
    """For quadratic terms on many columns: preconditioned CG, at one pass per Hessian-vector product."""

    def _select_hessian_columns(self) -> Index:
        """The certificate needs the Hessian along the unpenalized directions."""
        subspace = FreeSubspace.from_problem(self._problem)
        if len(subspace.free_indices) > MAX_HESSIAN_WIDTH:
            raise _create_width_error(len(subspace.free_indices))
        columns = np.flatnonzero(abs(subspace.lift.matrix).sum(axis=1))
        if len(columns) > MAX_HESSIAN_WIDTH:
            raise _create_width_error(len(columns))
        return columns

    def propose_step(self, expansion: Expansion, damping: Array) -> Proposal:
        problem = self._problem
        start = expansion.point

        def compute_penalty_gradient(point: Array) -> Array:
            return sum((pair.gradient(point) for pair in problem.pairs), np.zeros(point.shape))

        def apply_hessian(step: Array) -> Array:
            return self._risk.apply_hessian(start, step) + compute_penalty_gradient(step) + damping * step

        diagonal = self._estimate_diagonal(damping)
        gradient = expansion.gradient + compute_penalty_gradient(start)
        step = run_conjugate_gradients(
            apply_hessian, lambda residual: residual / diagonal, -gradient, _CG_TOLERANCE, _MAX_CG_ITERATIONS
        )[0]
        point = start + step
        predicted_change = dot(gradient, step) / 2 + problem.penalty(start) - problem.penalty(point)
        duals = [pair.compute_dual(point) for pair in problem.pairs]
        return Proposal(expansion, point, predicted_change, lambda _gradient: list(duals), "newton")

    def _estimate_diagonal(self, damping: Array) -> Array:
        """Return a positive estimate of the diagonal of the objective's Hessian."""
        curvature = float(np.mean(self._risk.loss.second_derivative(np.ones(1), np.full(1, _TYPICAL_PREDICTION))))
        diagonal = self._risk.mean_squares * curvature + damping
        for pair in self._problem.pairs:
            assert isinstance(pair.atom, Quadratic)
            image_shape = self._problem.shape[0], pair.operator.shape[0]
            diagonal = diagonal + compute_penalty_diagonal(pair.operator, pair.atom.hessian(image_shape).diagonal)
        return np.where(diagonal > 0, diagonal, 1.0)
