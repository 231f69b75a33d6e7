"""At the deadline every solver returns a feasible point that is no worse than the null model."""

import numpy as np
import pytest

from regdsl_solvers import deadline
from regdsl_solvers.common.counters import count_operations
from regdsl_solvers.common.termination import Termination
from regdsl_solvers.linalg.design import ExplicitDesign
from regdsl_solvers.linalg.operators import Differences, Matrix, Select
from regdsl_solvers.methods import SOLVERS, Estimate, Solver
from regdsl_solvers.methods.graphical_lasso import graphical_lasso
from regdsl_solvers.objective.atoms import L1, Box, Quadratic
from regdsl_solvers.objective.losses import Hinge, Logistic
from regdsl_solvers.objective.risk import Risk
from regdsl_solvers.problem import Pair, Problem
from regdsl_solvers.routing.pipeline import Pipeline

ROW_COUNT = 40
WIDTH = 12
STRENGTHS = [1.0, 0.3, 0.1, 0.03]
LASSO = Pair(L1(0.05), Select.all(WIDTH))
RIDGE = Pair(Quadratic(0.05), Select.all(WIDTH))
INCREASING = Pair(Box(np.zeros(WIDTH - 1), np.full(WIDTH - 1, np.inf)), Differences(WIDTH))
SUM_TO_ONE = Pair(Box(np.ones(1), np.ones(1)), Matrix(np.ones((1, WIDTH))))


def build_problem(loss, pairs, output_count=1):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((ROW_COUNT, WIDTH))
    y = np.sign(X @ np.linspace(-1, 1, WIDTH) + rng.standard_normal((output_count, ROW_COUNT))).ravel()
    risk = Risk(ExplicitDesign(X), loss, y, np.full(len(y), 1 / ROW_COUNT), np.zeros(len(y)), output_count)
    return Problem(risk, tuple(pairs))


@pytest.fixture
def expire_after(monkeypatch):
    """Make the deadline pass after a number of checks, so that no test depends on the clock."""

    def install(check_count):
        remaining = iter([np.inf] * check_count)
        monkeypatch.setattr(deadline, "get_remaining_seconds", lambda: next(remaining, 0.0))

    return install


@pytest.mark.parametrize("check_count", [0, 3, 6])
@pytest.mark.parametrize("output_count", [1, 2])
@pytest.mark.parametrize(
    ("solver", "loss", "pairs"),
    [
        ("newton", Logistic(), [RIDGE]),
        ("working_set", Logistic(), [LASSO]),
        ("working_set", Hinge(), [LASSO]),
        ("fista", Logistic(), [LASSO]),
        ("cut_pursuit", Logistic(), [LASSO, INCREASING]),
        ("interior_point", Hinge(), [LASSO, INCREASING]),
        ("multipliers", Logistic(), [LASSO, INCREASING, SUM_TO_ONE]),
        ("cvxpy", Logistic(), [LASSO, INCREASING, SUM_TO_ONE]),
    ],
)
def test_path_returns_feasible_points_with_true_gaps(expire_after, solver, loss, pairs, output_count, check_count):
    problem = build_problem(loss, pairs, output_count)
    atom_sets = [[atom.with_strength(strength) for atom in problem.atoms] for strength in STRENGTHS]
    optima = Pipeline(problem, solver).path(atom_sets)
    pipeline = Pipeline(problem, solver)
    expire_after(check_count)
    results = pipeline.path(atom_sets)
    assert results[-1].termination is Termination.TIME_LIMIT
    for atoms, result, optimum in zip(atom_sets, results, optima, strict=True):
        point = result.solution.coefficients
        assert result.objective == pytest.approx(problem.with_atoms(atoms).value(point))
        assert 1 - optimum.objective / result.objective <= result.gap + 1e-9
        if INCREASING in pairs:
            assert np.diff(point).min() >= -1e-10
        if SUM_TO_ONE in pairs:
            assert point.sum(axis=1) == pytest.approx(1, rel=1e-9)
        else:
            assert result.objective <= problem.value(0 * point) + 1e-12


def test_solver_that_raises_gets_the_warm_start(monkeypatch, expire_after):
    class Endless(Solver):
        name = "endless"

        def estimate(self, problem):
            return Estimate(1.0)

        def solve(self, problem, tol, start):
            while True:
                deadline.check_deadline()

    monkeypatch.setitem(SOLVERS, "endless", Endless())
    problem = build_problem(Logistic(), [RIDGE])
    start = Pipeline(problem).solve().solution.coefficients
    pipeline = Pipeline(problem, "endless")
    pipeline.start_from(start)
    expire_after(10)
    result = pipeline.solve()
    assert result.termination is Termination.TIME_LIMIT
    assert np.array_equal(result.solution.coefficients, start)


def test_graphical_lasso_returns_a_positive_definite_iterate(expire_after):
    covariance = np.cov(np.random.default_rng(0).standard_normal((WIDTH, 8)))
    expire_after(0)
    assert np.linalg.eigvalsh(graphical_lasso(covariance, 0.01)).min() > 0


def test_operations_are_counted():
    problem = build_problem(Logistic(), [RIDGE])
    with count_operations() as counts:
        Pipeline(problem, "newton").path([problem.atoms] * 3)
    assert counts["solves"] == 3
    assert counts["passes"] >= counts["factorizations"] > 0
