"""CVXPY and its solvers, followed by a polish that makes zeros and bounds exact."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.sparse as sp

from regdsl_solvers.common.errors import Error
from regdsl_solvers.deadline import check_deadline, get_remaining_seconds
from regdsl_solvers.linalg.sparsity import estimate_dense_block_size, has_sparse_gram
from regdsl_solvers.methods.augmented_lagrangian import run_augmented_lagrangian
from regdsl_solvers.methods.base import Estimate, Solver
from regdsl_solvers.problem import Problem, Solution

if TYPE_CHECKING:
    import cvxpy as cp

# CVXPY numbers its variables and constraints with an unsynchronized global counter. The backends run outside the lock.
_CVXPY_LOCK = threading.Lock()
# SCS reads a time limit of 0 as none, and OSQP rejects it.
_MIN_TIME_LIMIT_SECONDS = 1e-3
_TIME_LIMITS = {"CLARABEL": "time_limit", "SCS": "time_limit_secs", "OSQP": "time_limit"}
# The sparsity pattern is analyzed only if a dense block of the factor could be larger than this.
_MIN_ANALYZED_BLOCK_SIZE = 200
# The backend's solution is nearly optimal, so polishing starts with a large penalty parameter.
_POLISH_PENALTY = 1e3


class Conic(Solver):
    """A CVXPY backend, whose solution a few augmented Lagrangian iterations polish.

    Preconditions: every atom has a CVXPY form. For OSQP, the problem is a quadratic program.

    Reference: Diamond and Boyd (2016), CVXPY: a Python-embedded modeling language for convex optimization.
    """

    def __init__(self, backend: str) -> None:
        self.backend = backend
        self.name = f"cvxpy_{backend.lower()}"

    def estimate(self, problem: Problem) -> Estimate | str:
        """The coefficients are fitted to timings of CVXPY with Clarabel."""
        if not problem.certifiable:
            return "a term of your own has no CVXPY form"
        risk = problem.risk
        if not risk.loss.has_cvxpy_form:
            return "a loss of your own has no CVXPY form"
        outputs, width = problem.shape
        is_qp = risk.loss.is_piecewise_quadratic and all(atom.is_piecewise_quadratic for atom in problem.atoms)
        if self.backend == "OSQP" and not is_qp:
            return "OSQP takes quadratic programs only"
        observation_count = len(risk.y)
        image_size = outputs * sum(pair.operator.shape[0] for pair in problem.pairs)
        entry_count = risk.product_cost + outputs * sum(pair.operator.entry_count for pair in problem.pairs)
        # The factorization fills in a dense block of this size, once for each output unless they are coupled.
        block_size = float(min(observation_count / outputs, width))
        if any(not pair.operator.is_sparse for pair in problem.pairs):
            block_size = width
        elif block_size > _MIN_ANALYZED_BLOCK_SIZE and has_sparse_gram(risk.design):
            matrices = [risk.design.matrix, *(pair.operator.matrix for pair in problem.pairs)]
            block_size = min(block_size, estimate_dense_block_size(matrices))
        block_count = 1 if problem.joins_outputs else outputs
        block_size *= outputs / block_count
        if any(atom.needs_semidefinite_cone for atom in problem.atoms):
            block_size += (outputs + width) ** 2 / 2
        seconds = 0.012 + 6e-5 * observation_count * (1 if is_qp else 2) + 2e-5 * image_size + 1e-6 * entry_count
        seconds += (
            3e-9 * entry_count * block_size / (outputs if block_count == 1 else 1) + 5e-10 * block_count * block_size**3
        )
        return Estimate(
            seconds,
            500.0 * entry_count + 3000.0 * (observation_count + image_size) + 40.0 * block_count * block_size**2,
        )

    def solve(self, problem: Problem, tol: float, start: Solution | None) -> Solution:
        unpolished = self.solve_unpolished(problem, tol)
        return replace(
            run_augmented_lagrangian(problem, tol / 10, unpolished, _POLISH_PENALTY), iterations=unpolished.iterations
        )

    def solve_unpolished(self, problem: Problem, tol: float) -> Solution:
        """Return the backend's solution, even if it reports it as inaccurate: the certificate decides."""
        import cvxpy as cp

        from regdsl_solvers.methods.clarabel_thread import run_clarabel

        try:
            with _CVXPY_LOCK:
                check_deadline()
                lowered, read_solution = self._lower(problem)
                data, chain, inverse_data = lowered.get_problem_data(
                    self.backend, canon_backend="SCIPY", solver_opts=self._get_settings(tol)
                )
            check_deadline()
            # Unlike Problem.solve, these steps do not warn about an inaccurate solution.
            if self.backend == "CLARABEL":
                raw_result = run_clarabel(data, self._get_settings(tol))
            else:  # SCS and OSQP handle SIGINT themselves
                raw_result = chain.solve_via_data(lowered, data, solver_opts=self._get_settings(tol))
            with _CVXPY_LOCK:
                result = chain.invert(raw_result, inverse_data)
                if result.status not in cp.settings.SOLUTION_PRESENT:
                    raise Error(f"{self.backend} found no solution: its status is {result.status!r}")
                with np.errstate(all="ignore"):  # unpack evaluates the objective, which may overflow
                    lowered.unpack(result)
        except cp.SolverError:
            raise Error(f"{self.backend} stopped on a numerical problem") from None
        return replace(read_solution(), iterations=result.attr.get(cp.settings.NUM_ITERS) or 0)

    def _lower(self, problem: Problem) -> tuple[cp.Problem, Callable[[], Solution]]:
        """Return the CVXPY problem, and a function that reads its solution once it is solved.

        The backends' tolerances are absolute, so variables and objective are scaled to near 1.
        """
        import cvxpy as cp

        from regdsl_solvers.methods.lowering import lower_predictions

        risk = problem.risk
        constraints: list[cp.Constraint] = []
        units = risk.target_scale / risk.column_norms
        scale = risk.null_value or 1.0
        origin = risk.start()
        variables = cp.Variable(problem.shape)
        coefficients = variables @ sp.diags_array(units) + origin
        fitted = (lower_predictions(risk, coefficients, constraints) + risk.offset) / risk.target_scale
        if not risk.loss.smooth:
            variable = cp.Variable(len(risk.y))
            definition = fitted == variable
            constraints.append(definition)
            fitted = variable
        cost = risk.weighted_loss.to_cvxpy(fitted, risk.target_scale, constraints)
        links = []
        for pair in problem.pairs:
            unit = float(np.median(np.abs(pair.operator.matrix) @ units)) or 1.0
            image = cp.Variable((risk.output_count, pair.operator.shape[0]))
            links.append((coefficients @ (pair.operator.matrix.T / unit) == image, unit))
            term, atom_constraints = pair.atom.to_cvxpy(image, unit)
            cost = cost + term
            constraints += [*atom_constraints, links[-1][0]]

        def read_solution() -> Solution:
            duals = tuple(np.reshape(link.dual_value, link.shape) * scale / unit for link, unit in links)
            slopes = None if risk.loss.smooth else np.ravel(definition.dual_value) * scale / risk.target_scale
            return Solution(variables.value * units + origin, duals, slopes)

        return cp.Problem(cp.Minimize(cost / scale), constraints), read_solution

    def _get_settings(self, tol: float) -> dict[str, Any]:
        settings: dict[str, Any] = {"accept_unknown": True}
        if self.backend != "CLARABEL":
            settings = {"eps_abs": tol, "eps_rel": tol}
        if np.isfinite(remaining_seconds := get_remaining_seconds()):
            settings[_TIME_LIMITS[self.backend]] = max(remaining_seconds, _MIN_TIME_LIMIT_SECONDS)
        return settings
