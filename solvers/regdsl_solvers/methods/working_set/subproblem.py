"""Solves problems on a working set of their columns."""

from collections.abc import Sequence

import numpy as np

from regdsl_solvers.common.arrays import Array, Index, dot
from regdsl_solvers.deadline import is_past_deadline
from regdsl_solvers.linalg.operators import Matrix, Operator, Select
from regdsl_solvers.methods.augmented_lagrangian import AugmentedLagrangian
from regdsl_solvers.methods.interior_point.solver import InteriorPoint
from regdsl_solvers.methods.separable import SeparablePenalty, is_separable
from regdsl_solvers.methods.working_set.column_cache import ColumnCache
from regdsl_solvers.methods.working_set.models import ModelBuilder
from regdsl_solvers.methods.working_set.proximal_newton import Objective, ProximalNewton
from regdsl_solvers.methods.working_set.tolerance import Tolerance
from regdsl_solvers.problem import Pair, Problem, Solution


class Subproblem:
    """Proximal Newton for a smooth loss, and a general solver otherwise or on a stall.

    Penalties, starts and solutions have all of the problem's columns.
    """

    def __init__(self, problem: Problem, penalty: SeparablePenalty, *, is_approximate: bool) -> None:
        self._is_approximate = is_approximate
        self._full_risk = risk = problem.risk
        self._cache = ColumnCache(risk)
        # The operators of the quadratic terms that do not separate, by pair, over all columns and over the working set.
        self._coupled_operators = {i: pair.operator for i, pair in enumerate(problem.pairs) if not is_separable(pair)}
        self._local_operators: dict[int, Operator] = {}
        self._models = ModelBuilder(risk, penalty, has_coupled_penalty=bool(self._coupled_operators))
        self._newton = ProximalNewton(risk, self._models)
        self._iteration_count = 0

    @property
    def has_stalled(self) -> bool:
        """Whether a solve has stopped early, after which another method takes over."""
        return self._models.has_stalled

    @property
    def columns(self) -> Index:
        return self._cache.columns

    @property
    def copied_entry_count(self) -> int:
        return 0 if self._cache.risk is self._full_risk else self._cache.risk.design.product_cost

    @property
    def may_be_exact(self) -> bool:
        return self._models.may_be_exact

    @property
    def is_exact(self) -> bool:
        """Whether `follow_path` applies."""
        return self._models.may_be_exact and self._models.uses_gram

    def load(self, columns: Index) -> None:
        changed_slots = self._cache.load(columns)
        self._models.set_risk(self._cache.risk, changed_slots)
        self._local_operators = {
            index: Matrix(A.matrix[:, self.columns] if A.is_sparse else A.get_dense_columns(self.columns))
            for index, A in self._coupled_operators.items()
        }

    def follow_path(
        self,
        problem: Problem,
        penalties: Sequence[SeparablePenalty],
        start: Solution,
        risk_value: float,
        gradient: Array,
        tol: float,
    ) -> tuple[list[Solution], Array]:
        """Solve for each penalty on the Gram matrix alone, from `start`, at which the risk has this value and gradient.

        Return the solutions, and their gradients on the working set.
        """
        assert self._newton.constant_hessian is not None
        origin = start.coefficients[:, self.columns]
        origin_gradient = gradient[:, self.columns]
        is_whole = self._cache.risk is self._full_risk
        local_penalties = [penalty if is_whole else penalty.select_columns(self.columns) for penalty in penalties]
        model, _ = self._models.get_model(local_penalties[0], [], self._newton.constant_hessian, 0.0)
        point = origin
        gradients = np.empty((len(penalties), *origin.shape))
        solutions = []
        value = risk_value + local_penalties[0].value(origin)
        for index, penalty in enumerate(local_penalties):
            gradients[index] = gradients[index - 1] if index else origin_gradient
            is_solved = False
            if not is_past_deadline():
                tolerance = Tolerance(tol / 10)
                if self._is_approximate:
                    tolerance = Tolerance.for_approximation(problem, value, tol, accuracy=0.0)
                point, is_solved = model.minimize(penalty, penalty.clip(point), gradients[index], tolerance)
            self._models.has_stalled |= not is_solved
            self._iteration_count += 1
            value = risk_value + dot(origin_gradient + gradients[index], point - origin) / 2 + penalty.value(point)
            solutions.append(self._expand(problem, point, None, value, 0.0 if is_solved else np.inf))
        return solutions, gradients

    def compute_slopes(self, solutions: Sequence[Solution]) -> Array:
        risk = self._cache.risk
        return risk.slopes(risk.predict(np.array([solution.coefficients[:, self.columns] for solution in solutions])))

    def solve(
        self,
        problem: Problem,
        penalty: SeparablePenalty,
        start: Solution,
        tol: float,
        *,
        guess: Array | None = None,
        is_continuation: bool = False,
    ) -> Solution:
        """Solve from `start`, or from the coefficients `guess` if their objective is below `start.value`.

        If `is_continuation`, take one Newton step only.
        """
        risk = self._cache.risk
        point = start.coefficients[:, self.columns]
        local_penalty = penalty.select_columns(self.columns)
        coupled_pairs = [Pair(problem.atoms[index], operator) for index, operator in self._local_operators.items()]
        objective = Objective(risk, risk, local_penalty, coupled_pairs)
        if risk.loss.smooth and (self._models.uses_gram or not (self._models.has_stalled or coupled_pairs)):
            if coupled_pairs:  # their strengths may have changed
                self._models.discard_model()
            current = None if guess is None else objective.evaluate(guess[:, self.columns])
            if current is None or not current.value <= (start.value or 0.0):
                current = objective.evaluate(local_penalty.clip(point))
            error = np.inf
            if is_continuation:
                current = self._newton.take_continuation_step(objective, current)
            else:
                # On collinear columns, a negligible error in the objective can hide KKT violations outside the set.
                may_approximate = self._is_approximate and not self._models.is_collinear
                solve = self._newton.approximate if may_approximate else self._newton.solve
                current, error = solve(problem, objective, current, tol)
            return self._expand(problem, current.point, current.expansion.slopes, current.value, error)
        slopes = risk.slopes(risk.predict(point)) if start.slopes is None else start.slopes
        if is_past_deadline():
            return self._expand(problem, point, slopes)
        every_column = Select.all(len(self.columns))
        local = Problem(risk, (*(Pair(atom, every_column) for atom in local_penalty.atoms), *coupled_pairs))
        gradient = objective.compute_gradient(point, slopes)
        solver = AugmentedLagrangian() if isinstance(InteriorPoint().estimate(local), str) else InteriorPoint()
        solution = solver.solve(
            local, tol / 2, Solution(point, local_penalty.compute_duals(local, point, gradient), slopes)
        )
        self._iteration_count += solution.iterations
        return self._expand(problem, solution.coefficients, solution.slopes)

    def _expand(
        self, problem: Problem, point: Array, slopes: Array | None, value: float | None = None, error: float = np.inf
    ) -> Solution:
        coefficients = np.zeros(problem.shape)
        coefficients[:, self.columns] = point
        return Solution(coefficients, (), slopes, self._iteration_count + self._newton.step_count, error, value)
