"""ADMM as a solver: when it stops, and how it makes its solution exact."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from regdsl_solvers.common.costs import CALL_SECONDS, FLOP_SECONDS
from regdsl_solvers.deadline import is_past_deadline
from regdsl_solvers.duality.active_face import project_onto_active_face
from regdsl_solvers.duality.certificate import certify
from regdsl_solvers.linalg.operators import is_coordinate_selection
from regdsl_solvers.linalg.sparsity import estimate_dense_block_size, has_sparse_gram
from regdsl_solvers.methods.admm.iteration import AdmmIteration
from regdsl_solvers.methods.admm.warm_start import PathHistory
from regdsl_solvers.methods.augmented_lagrangian import AugmentedLagrangian, create_initial_hessian
from regdsl_solvers.methods.base import Estimate, Solver, run_solver
from regdsl_solvers.problem import Problem, Solution

_MAX_FACTOR_SIZE = 5000
_FACTOR_BYTES_PER_ENTRY = 40.0
# The state, its temporaries and the history of Anderson acceleration, per coefficient or entry of an image.
_STATE_BYTES_PER_ENTRY = 500.0
# The parameters adapt after this many steps, plus this fraction of the steps so far.
_ADAPTATION_INTERVAL = 10
_ADAPTATION_GROWTH = 0.4
# The first certificate is computed once the squared residual over the objective is below this multiple of tol.
_FIRST_CERTIFICATE_RATIO = 2e-4
# The least and the greatest factor by which the squared residual must then fall before the next certificate.
_MIN_RESIDUAL_REDUCTION = 4.0
_MAX_RESIDUAL_REDUCTION = 1e3
# The next certificate is also computed once the number of steps has grown by this factor.
_CERTIFICATE_GROWTH = 1.3
# The point has converged once its error is below this fraction of tol.
_PRIMAL_SHARE = 0.5
# A fold stops once the squared residual over the objective is below this multiple of tol.
_APPROXIMATION_RATIO = 0.03
# Checkpoints double the number of steps. ADMM is slow if the squared residual falls by less than _MIN_PROGRESS between
# two. It then hands over to Newton's method, once it has cost as much as _NEWTON_STEP_BUDGET Newton steps.
_FIRST_CHECKPOINT = 100
_MIN_PROGRESS = 20.0
_NEWTON_STEP_BUDGET = 15
# A smaller squared residual over the objective is rounding error.
_MIN_RESIDUAL = 1e-22
# The iteration diverges if that ratio rises above this.
_DIVERGED_RESIDUAL = 1e30
_MAX_ITERATIONS = 10_000
_CALLS_PER_ITERATION = 3
# A sparse factorization costs as much as this many flops times the cube of the size of its dense block.
_FILL_FLOPS = 300
_POLISH_PENALTY = 100.0
# Newton's method starts from ADMM's iterate only below this squared residual over the objective.
_MAX_POLISH_RESIDUAL = 1e-7
_MAX_PROJECTION_FLOPS = 1e9


class Admm(Solver):
    """The alternating direction method of multipliers, with a cached factor and Anderson acceleration.

    Each pair is split off, so an iteration costs two passes over the data and one prox a pair. The result is projected
    onto its active face, which makes zeros and bounds exact. If convergence is slow, the semismooth Newton steps of
    `AugmentedLagrangian` finish from the last iterate.

    Preconditions: a matrix of the size of the rows or of the columns can be factorized, or the design is nearly
    diagonal, and every atom has a conjugate.

    References: Boyd et al. (2011), Distributed optimization and statistical learning via the alternating direction
    method of multipliers; Condat (2013), A primal-dual splitting method for convex optimization.
    """

    name = "admm"

    def __init__(self) -> None:
        self.approximation = _ApproximateAdmm()

    def estimate(self, problem: Problem) -> Estimate | str:
        risk = problem.risk
        if not problem.pairs:
            return "there is no term or requirement"
        if not problem.certifiable:
            return "a term of your own has no conjugate"
        factor_sizes = [min(design.shape) for design in risk.output_designs[: None if risk.row_spans else 1]]
        if has_sparse_gram(risk.design):
            factor_sizes = [0]
        if max(factor_sizes) > _MAX_FACTOR_SIZE:
            return "its linear systems are too large to factor"
        entry_count = risk.output_count * (risk.shape[1] + sum(pair.operator.shape[0] for pair in problem.pairs))
        factor_entry_count = risk.shape[1] * sum(factor_sizes)
        return Estimate(bytes=_STATE_BYTES_PER_ENTRY * entry_count + _FACTOR_BYTES_PER_ENTRY * factor_entry_count)

    def solve(self, problem: Problem, tol: float, start: Solution | None) -> Solution:
        iteration, history = _start_iteration(problem, start)
        threshold = _FIRST_CERTIFICATE_RATIO * tol
        next_certificate = _MAX_ITERATIONS
        for residual in _iterate(problem, iteration):
            if residual > threshold and iteration.count < next_certificate:
                continue
            solution = iteration.get_solution()
            proxes = iteration.compute_proxes()
            point = project_onto_active_face(problem, solution.coefficients, proxes, _MAX_PROJECTION_FLOPS)
            solution = replace(solution, coefficients=point)
            certificate = certify(problem, solution)
            if (gap := certificate.gap or 0.0) <= tol:
                break
            primal_error = abs(certificate.value - iteration.estimate_optimum())
            iteration.favor_duals(primal_error <= _PRIMAL_SHARE * tol * problem.get_error_scale(certificate.value))
            # The gap is about proportional to the norm of the residual.
            threshold = residual / float(np.clip((gap / tol) ** 2, _MIN_RESIDUAL_REDUCTION, _MAX_RESIDUAL_REDUCTION))
            next_certificate = int(_CERTIFICATE_GROWTH * iteration.count) + _ADAPTATION_INTERVAL
        else:
            solution = _finish_by_newton(problem, tol, iteration, start)
        history.append(problem, solution)
        return solution


class _ApproximateAdmm(Admm):
    """Stops on the residual of the iteration, with no certificate."""

    def __init__(self) -> None:
        self.approximation = None

    def solve(self, problem: Problem, tol: float, start: Solution | None) -> Solution:
        iteration, history = _start_iteration(problem, start)
        if any(residual <= _APPROXIMATION_RATIO * tol for residual in _iterate(problem, iteration)):
            solution = replace(iteration.get_solution(), residual=tol, value=iteration.estimate_value())
            for pair, prox in zip(problem.pairs, iteration.compute_proxes(), strict=True):
                if is_coordinate_selection(pair.operator):
                    is_active = pair.atom.find_active_entries(prox)
                    image = np.where(is_active, prox, pair.operator.apply(solution.coefficients))
                    solution.coefficients[:, pair.operator.indexer] = image
        else:
            solution = _finish_by_newton(problem, tol, iteration, start)
            certificate = certify(problem, solution)
            solution = replace(solution, residual=certificate.gap or 0.0, value=certificate.value)
        history.append(problem, solution)
        return solution


def _start_iteration(problem: Problem, start: Solution | None) -> tuple[AdmmIteration, PathHistory]:
    """Start the iteration that the risk caches for the problem's operators."""
    risk = problem.risk
    operators = [pair.operator for pair in problem.pairs]
    if (cached := risk.cache.get(AdmmIteration)) is None or cached[0] != operators:
        cached = risk.cache[AdmmIteration] = operators, AdmmIteration(risk, operators), PathHistory()
    _, iteration, history = cached
    start = start or Solution.from_coefficients(problem, risk.start())
    iteration.start(problem, history.extrapolate(problem, start))
    return iteration, history


def _iterate(problem: Problem, iteration: AdmmIteration) -> Iterator[float]:
    """Yield the squared residual of each step over the objective, until the iteration stalls or the deadline passes."""
    scale = problem.get_error_scale(iteration.estimate_value()) or 1.0
    next_adaptation = _ADAPTATION_INTERVAL
    next_checkpoint = _FIRST_CHECKPOINT
    least_residual = checkpoint_residual = np.inf
    while iteration.count < _MAX_ITERATIONS and not is_past_deadline():
        iteration.step()
        if iteration.residual / scale > _DIVERGED_RESIDUAL and least_residual < _DIVERGED_RESIDUAL:
            return
        yield iteration.residual / scale
        least_residual = min(least_residual, iteration.residual / scale)
        if iteration.count == next_adaptation:
            if least_residual < _MIN_RESIDUAL:
                return
            next_adaptation += _ADAPTATION_INTERVAL + int(_ADAPTATION_GROWTH * iteration.count)
            scale = problem.get_error_scale(iteration.estimate_value()) or 1.0
            iteration.adapt()
        if iteration.count == next_checkpoint:
            is_slow = _MIN_PROGRESS * least_residual > checkpoint_residual
            if is_slow and iteration.count >= _NEWTON_STEP_BUDGET * _estimate_newton_step_cost(problem):
                return
            next_checkpoint *= 2
            checkpoint_residual = least_residual


def _estimate_newton_step_cost(problem: Problem) -> float:
    """Return the time of one step of `AugmentedLagrangian`, in iterations of ADMM."""
    hessian = create_initial_hessian(problem)
    plan = hessian.plan_factorization()
    if plan is None or (problem.joins_outputs and not plan.is_joint):
        return np.inf
    matrices = [pair.operator.matrix for pair in problem.pairs if pair.operator.is_sparse]
    fill_seconds = _FILL_FLOPS * FLOP_SECONDS * estimate_dense_block_size(matrices) ** 3 if matrices else 0.0
    return (plan.seconds + fill_seconds) / (hessian.product_seconds + _CALLS_PER_ITERATION * CALL_SECONDS)


def _finish_by_newton(problem: Problem, tol: float, iteration: AdmmIteration, start: Solution | None) -> Solution:
    """Newton's method takes longer from a poor iterate than from ADMM's own `start`."""
    last = iteration.get_solution()
    if not np.isfinite(last.coefficients).all():
        raise np.linalg.LinAlgError("its iterates are not finite")
    solver = AugmentedLagrangian()
    if iteration.residual <= _MAX_POLISH_RESIDUAL * problem.get_error_scale(iteration.estimate_value()):
        solver = AugmentedLagrangian(_POLISH_PENALTY)
        start = last
    (solution,) = run_solver(solver, [problem], tol, start) or [last]
    if is_past_deadline() and not problem.value(solution.coefficients) < problem.value(last.coefficients):
        return last
    return replace(solution, iterations=last.iterations + solution.iterations)
