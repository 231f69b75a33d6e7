"""Times each solver on the route that `fit` would use for it, and evaluates all solutions on the same objective."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from math import inf
from time import perf_counter
from typing import Any

import numpy as np

from regdsl.api.comparison.outcome import Comparison, Run, Trial
from regdsl.api.fitting import fit
from regdsl.common.errors import Error
from regdsl.common.progress import Progress
from regdsl.data.dataset import Dataset
from regdsl.language.nodes import is_number, unwrap_value
from regdsl.language.spec import Spec
from regdsl.training.binding import bind_data
from regdsl.training.trainer import Settings, Trainer
from regdsl_grammar import did_you_mean
from regdsl_solvers import deadline
from regdsl_solvers.methods import SOLVERS, Conic
from regdsl_solvers.routing.pipeline import Result

_LOOSER_TOLERANCES = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-7, 1e-9)
# A fast solve is repeated within both of these limits, and the best time is reported.
_MAX_REPEATS = 5
_REPEAT_BUDGET_SECONDS = 0.2
# CVXPY has no kernels to compile, so a short warm-up loads all that it needs.
_CVXPY_WARM_UP_SECONDS = 0.2
# CVXPY cannot be interrupted while it builds its problem. It is skipped if its estimate is this many time limits.
_CVXPY_SKIP_FACTOR = 20


def compare(
    spec: Spec, X: Any, y: Any, solvers: str | Iterable[str] | None = None, time_limit: float | None = 30.0,
    task: Any = None, sample_weight: Any = None, offset: Any = None, groups: Any = None, cv: Any = None,
    tol: float = 1e-6, n_jobs: int | None = None,
) -> Comparison:  # fmt: skip
    """Solve one problem with each solver, and compare their times and solutions.

    Hyperparameters are tuned once, beforehand. A solver that fails or times out does not stop the others.

    Parameters
    ----------
    spec, X, y
        As in `fit`.
    solvers : str or iterable of str, optional
        Solver names, which may include "auto", "native", "cvxpy" and a CVXPY backend such as "clarabel". By default,
        all solvers.
    time_limit : float or None
        The limit in seconds for each solve. With the warm-up and the looser tolerances, one solver may take three times
        as long.
    task, sample_weight, offset, groups, cv, tol, n_jobs
        As in `fit`.

    Returns
    -------
    Comparison
    """
    names = _validate_solver_names(solvers)
    seconds = inf if time_limit is None else unwrap_value(time_limit)
    if not (is_number(seconds) and seconds > 0):
        raise Error(f"time_limit must be a number of seconds above 0, got {time_limit!r}")
    per_row = {"task": task, "sample_weight": sample_weight, "offset": offset, "groups": groups}
    data = bind_data(spec, X, y, **per_row)
    chosen = fit(spec, X, y, cv=cv, tol=tol, n_jobs=n_jobs, **per_row).chosen if spec.hyperparameters else {}
    benchmark = _SolverBenchmark(spec.with_implicit_tuning().with_chosen(chosen), data, tol, seconds)
    runs = []
    with Progress("comparing solvers", len(names)) as progress:
        for name in names:
            runs.append(benchmark.run_solver(name))
            progress.advance()
    return Comparison(benchmark.rank_runs(runs), benchmark.find_default_solver(), chosen, benchmark.is_learned)


def _validate_solver_names(solvers: str | Iterable[str] | None) -> list[str]:
    if solvers is None:
        return list(SOLVERS)
    known = [*SOLVERS, "auto", "native", "cvxpy"]
    requested = [solvers] if isinstance(solvers, str) or not isinstance(solvers, Iterable) else solvers
    names = [backend if (backend := f"cvxpy_{name}".lower()) in known else str(name) for name in requested]
    for name in names:
        if name not in known:
            raise Error(f"unknown solver {name!r}{did_you_mean(name, known) or '; use ' + ', '.join(known)}")
    if not names:
        raise Error("solvers is empty; omit it to compare all solvers")
    return list(dict.fromkeys(names))


class _SolverBenchmark:
    def __init__(self, spec: Spec, data: Dataset, tol: float, time_limit: float) -> None:
        self._spec = spec
        self._data = data
        self._tol = tol
        self._time_limit = time_limit
        trainer = Trainer(spec, data, Settings(tol=tol))
        trainer.check_solvable({})
        self._compiled = trainer.compile({})
        # The problem as it was stated, before any rewrite, scores every solver.
        self._problem = trainer.create_problem({})
        self._router = trainer.get_memory_pipeline({}).router
        self.is_learned = any(term.refine for term in self._compiled.terms)

    def find_default_solver(self) -> str | None:
        with suppress(Exception):  # the runs report why no solver has a route
            return next(self._router.iter_routes("auto")).solver.name
        return None

    def run_solver(self, name: str) -> Run:
        try:
            return Run(name, "skipped", reason) if (reason := self._find_skip_reason(name)) else self._time_solver(name)
        except deadline.SolverTimeoutError:
            return Run(name, "timeout", f"not done within {self._time_limit:g} s")
        except Exception as error:  # a custom solver may raise anything, and the others must still run
            cause = str(error).removeprefix(f"{name} failed: ")
            return Run(name, "failed", cause if isinstance(error, Error) else f"{type(error).__name__}: {cause}")

    def rank_runs(self, runs: list[Run]) -> tuple[Run, ...]:
        """Sort `runs` by time, and set their `error` and `distance` from the solution with the lowest objective."""
        solutions = [(run.objective, run.coef) for run in runs if run.objective is not None and run.coef is not None]
        if not (solutions := [(objective, coef) for objective, coef in solutions if objective < inf]):
            return tuple(runs)
        lowest, best_coef = min(solutions, key=lambda solution: solution[0])
        scale = self._problem.get_error_scale(lowest - self._problem.risk.saturated_loss) or 1.0

        def add_errors(run: Run) -> Run:
            if run.coef is None:
                return run
            trials = tuple(replace(trial, error=max(trial.objective - lowest, 0.0) / scale) for trial in run.trials)
            distance = float(np.linalg.norm(run.coef - best_coef) / (np.linalg.norm(best_coef) or 1.0))
            return replace(run, error=trials[-1].error, distance=distance, trials=trials)

        return tuple(sorted(map(add_errors, runs), key=lambda run: (run.status != "converged", run.seconds or inf)))

    def _find_skip_reason(self, name: str) -> str | None:
        if name not in SOLVERS:
            return None
        if isinstance(routes := self._router.find_routes(SOLVERS[name]), str):
            return routes
        seconds = routes[0].estimate.seconds
        is_too_slow = isinstance(SOLVERS[name], Conic) and seconds > _CVXPY_SKIP_FACTOR * max(self._time_limit, 1)
        return f"it would take about {seconds:,.0f} s, far beyond the time limit" if is_too_slow else None

    def _time_solver(self, name: str) -> Run:
        warm_up_seconds = _CVXPY_WARM_UP_SECONDS if name.startswith("cvxpy") else inf
        with suppress(deadline.SolverTimeoutError):  # the untimed warm-up covers imports and JIT compilation
            self._solve(name, self._tol, min(self._time_limit, warm_up_seconds))
        solves = [self._solve(name, self._tol, self._time_limit)]
        with suppress(deadline.SolverTimeoutError):
            while len(solves) < _MAX_REPEATS and sum(trial.seconds for trial, _ in solves) < _REPEAT_BUDGET_SECONDS:
                solves.append(self._solve(name, self._tol, self._time_limit))
        final_trial, result = min(solves, key=lambda solve: solve[0].seconds)
        coefficients = result.solution.coefficients
        coef = self._compiled.create_predictor(coefficients).coef
        sparse_coef = self._compiled.extract_structure(self._compiled.terms, coefficients).get("Pw", coef)
        return Run(
            solver=name,
            status="converged" if result.converged else "inaccurate",
            reason="" if name in SOLVERS else f"ran {result.solver}",
            compile_seconds=final_trial.compile_seconds,
            solve_seconds=final_trial.solve_seconds,
            iterations=result.solution.iterations,
            objective=final_trial.objective,
            gap=result.gap,
            nonzeros=int(np.count_nonzero(sparse_coef)),
            trials=(*self._run_looser_trials(name, final_trial), final_trial),
            coef=coef[0] if self._data.target.is_single else coef,
        )

    def _run_looser_trials(self, name: str, final_trial: Trial) -> list[Trial]:
        """Solve at the looser tolerances, within one more time limit in total, until that saves no iterations."""
        trials: list[Trial] = []
        with suppress(Error):
            for tol in (tol for tol in _LOOSER_TOLERANCES if tol > self._tol):
                trial = self._solve(name, tol, self._time_limit - sum(previous.seconds for previous in trials))[0]
                if trial.iterations >= final_trial.iterations:
                    break
                trials.append(trial)
        return trials

    def _solve(self, name: str, tol: float, time_limit: float) -> tuple[Trial, Result]:
        """Compile and solve from the data, so that no factorization is shared between solves."""
        with deadline.time_limit(time_limit):
            start_time = perf_counter()
            trainer = Trainer(self._spec, self._data, Settings(name, tol))
            pipeline = trainer.get_memory_pipeline({})
            pipeline.find_first_route()
            compile_seconds = perf_counter() - start_time
            result = pipeline.solve()
            solve_seconds = perf_counter() - start_time - compile_seconds
            deadline.check_deadline()
        objective = self._problem.value(result.solution.coefficients) + self._problem.risk.saturated_loss
        return Trial(tol, compile_seconds, solve_seconds, result.solution.iterations, objective), result
