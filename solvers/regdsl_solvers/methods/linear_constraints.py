"""The method of multipliers for a few linear constraints, around the working-set solver."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from regdsl_solvers.common.arrays import Array, to_dense
from regdsl_solvers.deadline import is_past_deadline
from regdsl_solvers.duality.active_face import project_onto_active_face
from regdsl_solvers.duality.certificate import certify
from regdsl_solvers.linalg.design import Design, ExplicitDesign, StandardizedDesign
from regdsl_solvers.linalg.operators import Matrix, Select, embed_operator, is_coordinate_selection
from regdsl_solvers.methods.base import Estimate, Solver
from regdsl_solvers.methods.working_set.solver import WorkingSet
from regdsl_solvers.objective.atoms import Box, Quadratic
from regdsl_solvers.problem import Pair, Problem, Solution

_MAX_CONSTRAINT_COUNT = 50
_MAX_OUTER_ITERATIONS = 12
# The curvature that a constraint's quadratic adds to a typical column, relative to the risk's.
_PENALTY_PARAMETER = 1e4
# The subproblems' tol, relative to the problem's.
_INNER_TOLERANCE_RATIO = 0.3


class LinearConstraints(Solver):
    """The method of multipliers for low ≤ A·z ≤ high, where A has few rows. `WorkingSet` solves each subproblem.

    With multipliers u, the subproblem has the term ½·Σ ρ·(A·z − t)², and slack variables t within low − u/ρ and
    high − u/ρ. An active-set method is insensitive to a large ρ, so one or two subproblems suffice.

    Preconditions: the loss is smooth, the outputs are independent, and `WorkingSet` accepts the other pairs.

    Reference: Bertsekas (1982), Constrained Optimization and Lagrange Multiplier Methods, section 3.1.
    """

    name = "linear_constraints"
    one_output_at_a_time = True

    def __init__(self, *, is_certified: bool = True) -> None:
        self._is_certified = is_certified
        self._inner: Solver = WorkingSet()
        if is_certified:
            self.approximation = LinearConstraints(is_certified=False)
        else:
            self._inner = self._inner.approximation or self._inner

    def estimate(self, problem: Problem) -> Estimate | str:
        constraint_count = sum(pair.operator.shape[0] for pair in filter(_is_linear_constraint, problem.pairs))
        if not 0 < constraint_count <= _MAX_CONSTRAINT_COUNT:
            return f"it takes 1 to {_MAX_CONSTRAINT_COUNT} linear constraints, got {constraint_count:,}"
        if not problem.risk.loss.smooth:
            return "the loss is not smooth"
        if problem.joins_outputs:
            return "the outputs are coupled"
        others = tuple(pair for pair in problem.pairs if not _is_linear_constraint(pair))
        if not all(pair.atom.entrywise or pair.smooth for pair in others):
            return "a term is not a sum over coefficients"
        return self._inner.estimate(Problem(problem.risk, others))

    def solve(self, problem: Problem, tol: float, start: Solution | None) -> Solution:
        return self.path([problem], tol, start)[0]

    def path(self, problems: Sequence[Problem], tol: float, start: Solution | None) -> list[Solution]:
        """The first subproblems of all `problems` form one path, with the multipliers of `start`."""
        relaxation = _Relaxation.from_problem(problems[0])
        start = start or Solution.from_coefficients(problems[0], problems[0].risk.start())
        multipliers = relaxation.get_multipliers(start)
        subproblems = [relaxation.create_subproblem(problem, multipliers) for problem in problems]
        inner_start = relaxation.create_start(subproblems[0], start.coefficients)
        inner_solutions = self._inner.path(subproblems, _INNER_TOLERANCE_RATIO * tol, inner_start)
        return [
            self._update_multipliers(problem, relaxation, inner_solution, multipliers, tol)
            for problem, inner_solution in zip(problems, inner_solutions, strict=False)
        ]

    def _update_multipliers(
        self, problem: Problem, relaxation: _Relaxation, inner_solution: Solution, multipliers: Array, tol: float
    ) -> Solution:
        """Repeat the subproblem with new multipliers until its solution solves `problem`."""
        for _ in range(_MAX_OUTER_ITERATIONS):
            solution, targets = relaxation.restore_solution(problem, inner_solution, multipliers)
            multipliers = relaxation.get_multipliers(solution)
            if self._is_certified:
                point = project_onto_active_face(problem, solution.coefficients, targets)
                solution = replace(solution, coefficients=point)
                error = certify(problem, solution).gap or 0.0
            else:
                solution = _estimate_error(problem, solution, targets)
                error = solution.residual
            if error <= tol or is_past_deadline():
                break
            subproblem = relaxation.create_subproblem(problem, multipliers)
            inner_start = relaxation.create_start(subproblem, inner_solution.coefficients[:, : problem.shape[1]])
            if not (inner_solutions := self._inner.path([subproblem], _INNER_TOLERANCE_RATIO * tol, inner_start)):
                break
            (inner_solution,) = inner_solutions
        return solution


def _is_linear_constraint(pair: Pair) -> bool:
    return isinstance(pair.atom, Box) and not is_coordinate_selection(pair.operator)


def _estimate_error(problem: Problem, solution: Solution, targets: Sequence[Array]) -> Solution:
    """Set the objective at the images `targets`, and the first-order cost of moving the images there."""
    risk = problem.risk
    value = risk.value(risk.predict(solution.coefficients))
    error = 0.0
    for pair, dual, target in zip(problem.pairs, solution.duals, targets, strict=True):
        value += pair.atom.value(target)
        if _is_linear_constraint(pair):
            error += float(np.abs(dual * (pair.operator.apply(solution.coefficients) - target)).sum())
    return replace(solution, residual=error / (problem.get_error_scale(value) or 1.0), value=value)


class _Relaxation:
    """Maps problems with given operators to their subproblems, whose variables are (z, t), and solutions back."""

    def __init__(self, problem: Problem) -> None:
        risk = problem.risk
        self._width = width = problem.shape[1]
        self._constraints = [k for k, pair in enumerate(problem.pairs) if _is_linear_constraint(pair)]
        self._bounds = [
            k for k, atom in enumerate(problem.atoms) if isinstance(atom, Box) and k not in self._constraints
        ]
        self._others = [k for k, atom in enumerate(problem.atoms) if not isinstance(atom, Box)]
        self._matrix = np.vstack([to_dense(problem.pairs[k].operator.matrix) for k in self._constraints])
        count = len(self._matrix)
        # Each slack is in units that give its column of A·z − t the size of a typical other column.
        squares = self._matrix**2
        self._slack_units = np.sqrt(squares.sum(axis=1) / np.maximum(np.count_nonzero(squares, axis=1), 1))
        self._slack_units[self._slack_units == 0] = 1
        self._penalty_parameters = _PENALTY_PARAMETER * np.median(risk.curvature_scale) / self._slack_units**2
        if (key := (_Relaxation, count)) not in risk.cache:
            risk.cache[key] = risk.with_design(
                _append_zero_columns(risk.design, count), risk.intercept, is_derived=risk.is_derived
            )
        self._risk = risk.cache[key]
        self._operators = [
            embed_operator(problem.pairs[k].operator, np.arange(width), width + count) for k in self._others
        ]
        self._residual_operator = Matrix(np.hstack([self._matrix, -np.diag(self._slack_units)]))
        self._all_variables = Select.all(width + count)

    @classmethod
    def from_problem(cls, problem: Problem) -> _Relaxation:
        """Return the relaxation that the risk caches for the problem's operators."""
        key = (cls, *(pair.operator for pair in problem.pairs))
        if key not in problem.risk.cache:
            problem.risk.cache[key] = cls(problem)
        relaxation: _Relaxation = problem.risk.cache[key]
        return relaxation

    def get_multipliers(self, solution: Solution) -> Array:
        return np.concatenate([solution.duals[k][0] for k in self._constraints])

    def create_subproblem(self, problem: Problem, multipliers: Array) -> Problem:
        """The pairs are the problem's terms, the quadratic, and one `Box` for the coefficients and the slacks."""
        limits = np.outer([-np.inf, np.inf], np.ones(self._risk.shape[1]))
        for k in self._bounds:
            operator = problem.pairs[k].operator
            assert isinstance(operator, Select)
            limits[:, operator.indexer] = _get_limits(problem.pairs[k])
        constraint_limits = np.hstack([_get_limits(problem.pairs[k]) for k in self._constraints])
        limits[:, self._width :] = (constraint_limits - multipliers / self._penalty_parameters) / self._slack_units
        terms = [Pair(problem.atoms[k], operator) for k, operator in zip(self._others, self._operators, strict=True)]
        quadratic = Pair(Quadratic(self._penalty_parameters), self._residual_operator)
        return Problem(self._risk, (*terms, quadratic, Pair(Box(*limits), self._all_variables)))

    def create_start(self, subproblem: Problem, coefficients: Array) -> Solution:
        point = np.hstack([coefficients, coefficients @ self._matrix.T / self._slack_units])
        return Solution.from_coefficients(subproblem, subproblem.atoms[-1].prox(point, 1.0))

    def restore_solution(self, problem: Problem, inner: Solution, multipliers: Array) -> tuple[Solution, list[Array]]:
        """Return the solution with the updated multipliers, and the image that each pair has at convergence."""
        point = inner.coefficients[:, : self._width]
        targets = [pair.operator.apply(point) for pair in problem.pairs]
        duals = dict(zip(self._others, inner.duals, strict=False))
        duals |= {k: problem.pairs[k].operator.apply(inner.duals[-1][:, : self._width]) for k in self._bounds}
        first_row = 0
        for k in self._constraints:
            rows = slice(first_row, first_row + targets[k].shape[1])
            first_row = rows.stop
            steps = 1 / self._penalty_parameters[rows]
            shifted = targets[k] + steps * multipliers[rows]
            duals[k] = problem.atoms[k].compute_envelope_gradient(shifted, steps)
            targets[k] = problem.atoms[k].prox(shifted, steps)
        return Solution(point, tuple(duals[k] for k in sorted(duals)), inner.slopes, inner.iterations), targets


def _get_limits(pair: Pair) -> Array:
    assert isinstance(pair.atom, Box)
    return np.array([pair.atom.low, pair.atom.high])


def _append_zero_columns(design: Design, count: int) -> Design:
    """Return [X, 0], without a copy of X if it is stored."""
    row_count, width = design.shape
    zeros = np.zeros((row_count, count))
    if isinstance(design, StandardizedDesign):
        return StandardizedDesign(design.core, design.shift, design.scale, np.hstack([design.border, zeros]))
    if isinstance(design, ExplicitDesign):
        return StandardizedDesign(design, np.zeros(width), np.ones(width), zeros)
    return design.compose(Select(np.arange(width), width + count))
