"""Newton's method, for a smooth loss under quadratic terms."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from regdsl_solvers.common.arrays import Array
from regdsl_solvers.deadline import SolverTimeoutError, is_past_deadline
from regdsl_solvers.duality.certificate import certify
from regdsl_solvers.methods.base import Estimate, Solver, iterate_until_deadline
from regdsl_solvers.methods.batched_newton import BatchedNewton
from regdsl_solvers.newton.damped_newton import DampedNewton, QuadraticTerm
from regdsl_solvers.newton.dense_newton import DenseNewton
from regdsl_solvers.newton.gram_path import GramPath
from regdsl_solvers.newton.ridge_path import RidgePath
from regdsl_solvers.objective.atoms import Quadratic
from regdsl_solvers.problem import Problem, Solution

_MAX_ITERATIONS = 200
_MAX_STALLS = 3
# A predicted relative decrease below this is rounding error.
_MIN_DECREASE = 1e-15
# Below this step length, the damping increases.
_SHORT_STEP = 0.05
_MIN_DAMPING = 1e-8
# A unit step leaves at most about this fraction of its predicted decrease.
_CONTRACTION = 0.05
# Below this tol and this cost of a Hessian, extra steps make the coefficients accurate to rounding.
_MAX_REFINEMENT_TOL = 1e-5
_MAX_REFINEMENT_FLOPS = 3e6
_REFINEMENT_STEPS = 2
# Below this tol, the approximation certifies its solutions too.
_MIN_APPROXIMATE_TOL = 1e-5
# Forming the matrix of a ridge regression pays from this many strengths times outputs.
_MIN_RIDGE_SYSTEMS = 3
# A single fit loads the kernels of `BatchedNewton` only if a pass takes this many multiplications.
_MIN_BATCHED_COST = 2e6


class Newton(Solver):
    """Inexact damped Newton's method, with preconditioned conjugate gradients and a line search.

    Special cases come first: `GramPath` for a fold under the squared loss and, under a ridge penalty, `RidgePath` for
    the squared loss, `BatchedNewton` for several outputs, and `DenseNewton` for a small fold. Each solves the leading
    problems of a path that it can, and leaves the others to the next.

    Preconditions: the loss is smooth and every term is quadratic.

    Reference: Nocedal and Wright (2006), Numerical Optimization, section 7.1.
    """

    name = "newton"

    def __init__(self, *, is_approximation: bool = False) -> None:
        self.approximation = None if is_approximation else Newton(is_approximation=True)

    def estimate(self, problem: Problem) -> Estimate | str:
        if not problem.risk.loss.smooth:
            return "the loss is not smooth"
        if not all(pair.smooth for pair in problem.pairs):
            return "a term or requirement is not quadratic"
        return Estimate(bytes=100.0 * np.prod(problem.shape))

    def prepare(self, problem: Problem) -> None:
        if RidgePath.accepts(problem) and problem.risk.design.shape[0] < problem.shape[1]:
            _ = RidgePath.from_risk(problem.risk).kernel

    def solve(self, problem: Problem, tol: float, start: Solution | None) -> Solution:
        solutions = self.path([problem], tol, start)
        if not solutions:
            raise SolverTimeoutError("time_limit was reached")
        return solutions[0]

    def path(self, problems: Sequence[Problem], tol: float, start: Solution | None) -> list[Solution]:
        is_certified = self.approximation is not None or tol < _MIN_APPROXIMATE_TOL
        solutions: list[Solution] = []
        for solve_leading in _solve_ridge, _solve_gram, _solve_batched, _solve_dense, _solve_damped:
            if len(solutions) < len(problems) and not is_past_deadline():
                latest = solutions[-1] if solutions else start
                point = latest.coefficients if latest else problems[0].risk.start()
                solutions += solve_leading(problems[len(solutions) :], tol, point, is_certified)
        return solutions


def _solve_ridge(problems: Sequence[Problem], tol: float, point: Array, is_certified: bool) -> list[Solution]:
    risk = problems[0].risk
    is_repeated = not is_certified or len(problems) * risk.output_count >= _MIN_RIDGE_SYSTEMS
    if not ((is_repeated or RidgePath.has_cached_matrix(risk)) and RidgePath.accepts(problems[0])):
        return []
    return RidgePath.from_risk(risk).solve(problems)


def _solve_gram(problems: Sequence[Problem], tol: float, point: Array, is_certified: bool) -> list[Solution]:
    risk = problems[0].risk
    if is_certified or not GramPath.accepts(problems[0]):
        return []
    if GramPath not in risk.cache:
        risk.cache[GramPath] = GramPath(risk)
    return list(risk.cache[GramPath].iter_path(iterate_until_deadline(problems), tol))


def _solve_batched(problems: Sequence[Problem], tol: float, point: Array, is_certified: bool) -> list[Solution]:
    risk = problems[0].risk
    if (is_certified and risk.product_cost < _MIN_BATCHED_COST) or not BatchedNewton.accepts(problems[0]):
        return []
    newton = BatchedNewton(risk, point, is_certified=is_certified)
    return list(newton.iter_path(iterate_until_deadline(problems), tol))


def _solve_dense(problems: Sequence[Problem], tol: float, point: Array, is_certified: bool) -> list[Solution]:
    if is_certified or not DenseNewton.accepts(problems[0]):
        return []
    return list(DenseNewton(problems[0].risk, point).iter_path(iterate_until_deadline(problems), tol))


def _solve_damped(problems: Sequence[Problem], tol: float, point: Array, is_certified: bool) -> list[Solution]:
    newton = DampedNewton(problems[0].risk, [pair.operator for pair in problems[0].pairs], [], point)
    return [_minimize(problem, newton, tol, is_certified=is_certified) for problem in iterate_until_deadline(problems)]


def _minimize(problem: Problem, newton: DampedNewton, tol: float, *, is_certified: bool) -> Solution:
    newton.terms = [QuadraticTerm(atom) for atom in problem.atoms if isinstance(atom, Quadratic)]
    is_quadratic = problem.risk.loss.is_quadratic
    cg_tolerance = 1e-2 * tol**0.5 if is_quadratic else 0.1
    damping = 0.0
    stall_count = 0
    for iteration in range(1, _MAX_ITERATIONS):
        predicted_decrease, length = newton.step(cg_tolerance, damping)
        # A piecewise loss may have a singular Hessian, which makes the undamped step far too long.
        damping = max(10 * damping, _MIN_DAMPING) if length < _SHORT_STEP else damping / 10
        solution = Solution(newton.point, newton.compute_duals(), iterations=iteration)
        if is_past_deadline():
            return solution
        penalty = sum(atom.value(image) for atom, image in zip(problem.atoms, newton.images, strict=True))
        value = problem.risk.value(newton.predictions) + penalty
        relative_decrease = predicted_decrease / (problem.get_error_scale(value) or 1.0)
        if not is_certified:
            contraction = cg_tolerance if is_quadratic else _CONTRACTION
            is_full_step = length == 1 and newton.linear_solver.converged
            residual = relative_decrease * (contraction if is_full_step else 1)
            if residual <= tol:
                return replace(solution, residual=residual, value=value)
        elif is_quadratic or relative_decrease * max(cg_tolerance**2, relative_decrease) <= tol:
            if relative_decrease < _MIN_DECREASE:
                stall_count += 1
            if (certify(problem, solution).gap or 0.0) <= tol or stall_count == _MAX_STALLS:
                break
        cg_tolerance = min(cg_tolerance, max(relative_decrease**0.25, 1e-3))
    is_small = problem.risk.product_cost * problem.shape[1] <= _MAX_REFINEMENT_FLOPS
    if tol < _MAX_REFINEMENT_TOL and is_small and relative_decrease > _MIN_DECREASE:
        for _ in range(_REFINEMENT_STEPS):
            newton.step(1e-4, damping)
        return Solution(newton.point, newton.compute_duals(), iterations=iteration + _REFINEMENT_STEPS)
    return solution
