"""Rewrite, route, solve, invert the rewrites and certify. If the gap exceeds the tolerance, try the next route."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from math import isfinite

import numpy as np

from regdsl_solvers.common.arrays import Array
from regdsl_solvers.common.counters import record_operation
from regdsl_solvers.common.errors import Error
from regdsl_solvers.common.termination import Termination
from regdsl_solvers.deadline import is_past_deadline
from regdsl_solvers.duality.certificate import Certificate, certify, certify_all
from regdsl_solvers.duality.feasibility import InfeasibleError, restore_feasibility
from regdsl_solvers.methods import Conic
from regdsl_solvers.methods.base import run_solver
from regdsl_solvers.methods.separable import is_separable
from regdsl_solvers.objective.atoms import Atom
from regdsl_solvers.problem import Problem, Solution
from regdsl_solvers.routing.rewrites import LeastSquaresCompression
from regdsl_solvers.routing.router import Route, Router

# A route that misses tol is run once more with tol divided by this.
_RETRY_TOLERANCE_RATIO = 1000
# An earlier route's solution is a warm start only below this gap.
_MAX_WARM_START_GAP = 0.5
# An approximate compression is solved to tol divided by this.
_DRAFT_TOLERANCE_RATIO = 100


@dataclass(frozen=True, eq=False)
class Result:
    solution: Solution
    objective: float
    gap: float | None
    termination: Termination
    solver: str
    # The routes that were tried first, and what went wrong with each.
    failed_attempts: tuple[str, ...] = ()

    @property
    def converged(self) -> bool:
        return self.termination is Termination.CONVERGED


@dataclass(frozen=True, eq=False)
class _Attempt:
    solution: Solution
    certificate: Certificate
    solver: str
    failed_attempts: tuple[str, ...] = ()

    @property
    def error(self) -> float:
        """The gap, or the solver's residual if there is no certificate."""
        if self.certificate.gap is not None:
            return self.certificate.gap
        return self.solution.residual if isfinite(self.certificate.value) else np.inf


class Pipeline:
    """Solves one problem, or many that differ from it only in their atoms, each warm-started from the last."""

    def __init__(
        self, problem: Problem, solver: str = "auto", tol: float = 1e-6, repeats: int = 1, *, provisional: bool = False
    ) -> None:
        """`provisional` results, such as a fold's, only rank strengths. They rest on the solver's `approximation` if it
        has one, and are otherwise certified in the solver's variables.
        """
        self.solver = solver
        self.tol = tol
        self._provisional = provisional
        may_compress = not (
            solver.startswith("cvxpy") or is_past_deadline() or (provisional and _is_solved_on_gram(problem))
        )
        # All routes share this rewrite. It keeps the variables and the objective, so it is never inverted.
        self.compression = LeastSquaresCompression.find(problem, repeats) if may_compress else None
        # Solves an approximate compression, whose solutions count only if they are certified on the real rows.
        self._draft: Pipeline | None = None
        if may_compress and self.compression is None:
            approximate = LeastSquaresCompression.find_approximate(problem, repeats)
            if provisional:
                self.compression = approximate
            elif approximate is not None:
                self._draft = Pipeline(approximate.apply(problem), solver, tol / _DRAFT_TOLERANCE_RATIO, repeats + 1)
        self.problem = self.compression.apply(problem) if self.compression else problem
        # A compressed problem only looks small, so it does not count as a single fit for CVXPY.
        self.router = Router(self.problem, repeats + 1 if self.compression else repeats)
        self._last_solution: Solution | None = None

    def find_first_route(self) -> Route:
        """Return the route that will be tried first, with its rewrites done."""
        return next(self.router.iter_routes(self.solver))

    def prepare(self) -> None:
        """Cache on the design what the first route needs, for other pipelines on it."""
        with suppress(Error):  # solving reports that there is no route
            route = self.find_first_route()
            route.solver.prepare(reduce(lambda problem, rewrite: rewrite.apply(problem), route.rewrites, self.problem))

    def start_from(self, coefficients: Array) -> None:
        self._last_solution = Solution.from_coefficients(self.problem, coefficients)

    def solve(self) -> Result:
        return self.path([self.problem.atoms])[0]

    def path(self, atom_sets: Sequence[Sequence[Atom]]) -> list[Result]:
        """Solve for each set of atoms. At the deadline, the problems that are left get the last point.

        Every result meets the requirements, and is no worse than the null model if that meets them too.
        """
        problems = [self.problem.with_atoms(atoms) for atoms in atom_sets]
        attempts = {} if is_past_deadline() else self._try_routes(problems)
        record_operation("solves", len(attempts))
        results = [self._build_result(problems[index], attempt) for index, attempt in sorted(attempts.items())]
        if results:
            self._last_solution = results[-1].solution
        if skipped := problems[len(results) :]:
            results += self._reuse_last_point(skipped, results[-1].solver if results else self.solver)
        return results

    def _try_routes(self, problems: Sequence[Problem]) -> dict[int, _Attempt]:
        """Return the best attempt by problem index. Trailing problems are missing only after the deadline."""
        best = self._certify_drafts(problems)
        if not (pending := [index for index in range(len(problems)) if index not in best]):
            return best
        failures: list[str] = []
        for route in self.router.iter_routes(self.solver):
            try:
                attempts = self._try_route(route, [problems[index] for index in pending], best.get(pending[0]))
            except InfeasibleError:
                raise
            except (Error, np.linalg.LinAlgError) as failure:
                failures.append(f"{route.solver.name} failed: {failure}")
            else:
                for index, attempt in zip(pending, attempts, strict=False):
                    latest = replace(attempt, failed_attempts=tuple(failures))
                    best[index] = self._select_better(problems[index], latest, best[index]) if index in best else latest
                if not (
                    pending := [index for index in pending if index not in best or not best[index].error <= self.tol]
                ):
                    break
                max_error = max((attempt.error for attempt in attempts), default=np.inf)
                failures.append(f"{route.solver.name} stopped at a gap of {max_error:.1e}")
            if is_past_deadline():
                return best
        if not best:
            raise Error("; ".join(failures))
        return best

    def _certify_drafts(self, problems: Sequence[Problem]) -> dict[int, _Attempt]:
        """Return the leading solutions of the approximate compression that reach `tol` on the real rows."""
        attempts: dict[int, _Attempt] = {}
        for index, result in enumerate(self._draft.path([each.atoms for each in problems]) if self._draft else ()):
            solution = replace(result.solution, slopes=None, value=None)
            attempt = _Attempt(solution, certify(problems[index], solution), result.solver)
            if not attempt.error <= self.tol:
                self._last_solution = solution
                break
            attempts[index] = attempt
        return attempts

    def _try_route(self, route: Route, problems: Sequence[Problem], best: _Attempt | None) -> list[_Attempt]:
        is_close = best is not None and (best.certificate.gap or 0.0) < _MAX_WARM_START_GAP
        attempts = self._solve_and_certify(
            route, problems, self.tol, best.solution if best and is_close else self._last_solution
        )
        # A solver measures its error in its own variables, which may underestimate the gap.
        for index, attempt in enumerate(attempts):
            if not (attempt.error <= self.tol or isinstance(route.solver, Conic) or is_past_deadline()):
                tol = self.tol / _RETRY_TOLERANCE_RATIO
                for retry in self._solve_and_certify(route, problems[index : index + 1], tol, attempt.solution):
                    attempts[index] = self._select_better(problems[index], retry, attempt)
        return attempts

    def _solve_and_certify(
        self, route: Route, problems: Sequence[Problem], tol: float, start: Solution | None
    ) -> list[_Attempt]:
        rewritten = problems
        for rewrite in route.rewrites:
            rewritten = [rewrite.apply(problem) for problem in rewritten]
            start = start and rewrite.transform_start(start)
        approximation = route.solver.approximation if self._provisional else None
        if not (solutions := run_solver(approximation or route.solver, rewritten, tol, start)):
            return []
        problems = problems[: len(solutions)]
        certificates = None
        if approximation is not None and all(each.residual <= tol and each.value is not None for each in solutions):
            certificates = [
                Certificate.from_estimate(problem, each) for problem, each in zip(problems, solutions, strict=True)
            ]
        elif self._provisional:
            certificates = certify_all(rewritten[: len(solutions)], solutions)
        for rewrite in reversed(route.rewrites):
            solutions = rewrite.invert(solutions)
        cases = zip(problems, solutions, certificates or certify_all(problems, solutions), strict=True)
        return [
            self._repair(problem, _Attempt(solution, certificate, route.solver.name))
            for problem, solution, certificate in cases
        ]

    def _repair(self, problem: Problem, attempt: _Attempt) -> _Attempt:
        """Make an attempt that missed tol meet the requirements."""
        if attempt.error <= self.tol:
            return attempt
        if not np.isfinite(attempt.solution.coefficients).all():
            raise Error("its coefficients are not finite")
        if not np.isfinite(attempt.certificate.value):
            point = restore_feasibility(problem, attempt.solution.coefficients)
            solution = replace(attempt.solution, coefficients=point, residual=np.inf)
            attempt = replace(attempt, solution=solution, certificate=certify(problem, solution))
        return attempt

    def _select_better(self, problem: Problem, new: _Attempt, old: _Attempt) -> _Attempt:
        """Return an attempt within tol, else the one of lower objective, with the higher of the two lower bounds."""
        if new.error <= self.tol:
            return new
        better, worse = (new, old) if new.certificate.value <= old.certificate.value else (old, new)
        return replace(better, certificate=better.certificate.merge_bound(problem, worse.certificate))

    def _build_result(self, problem: Problem, attempt: _Attempt) -> Result:
        if not attempt.error <= self.tol:
            null_point = problem.risk.start()
            certificate = Certificate.from_bound(problem, problem.risk.null_value + problem.penalty(null_point), 0.0)
            null_attempt = replace(
                attempt, solution=Solution.from_coefficients(problem, null_point), certificate=certificate
            )
            attempt = self._select_better(problem, null_attempt, attempt)
        certificate = attempt.certificate
        termination = find_termination(attempt.error, self.tol, is_ill_conditioned=certificate.is_ill_conditioned)
        return Result(
            attempt.solution,
            certificate.objective,
            certificate.gap,
            termination,
            attempt.solver,
            attempt.failed_attempts,
        )

    def _reuse_last_point(self, problems: Sequence[Problem], solver: str) -> list[Result]:
        """Return results for problems that the deadline left unsolved, at one pass over the data for all of them."""
        risk = self.problem.risk
        point = restore_feasibility(
            problems[0], risk.start() if self._last_solution is None else self._last_solution.coefficients
        )
        solution = Solution.from_coefficients(self.problem, point)
        risk_value = risk.value(risk.predict(point))
        certificates = [Certificate.from_bound(each, risk_value + each.penalty(point), 0.0) for each in problems]
        return [
            self._build_result(problem, _Attempt(solution, certificate, solver))
            for problem, certificate in zip(problems, certificates, strict=True)
        ]


def _is_solved_on_gram(problem: Problem) -> bool:
    """Return whether a solver will follow a path on the Gram matrix alone."""
    return problem.risk.is_cached("gram") and problem.risk.output_count == 1 and all(map(is_separable, problem.pairs))


def find_termination(error: float, tol: float, *, is_ill_conditioned: bool = False) -> Termination:
    """Return why a solve that has just ended at the relative `error` did so."""
    if error <= tol:
        return Termination.CONVERGED
    if is_past_deadline():
        return Termination.TIME_LIMIT
    return Termination.ILL_CONDITIONED if is_ill_conditioned else Termination.STALLED
