"""`compare` and its results."""

import json
import time

import numpy as np
import pytest
from sklearn.linear_model import Lasso

import regdsl as rd
from regdsl import cli
from regdsl_solvers.deadline import check_deadline
from regdsl_solvers.methods import SOLVERS, Estimate, Solver
from regdsl_solvers.problem import Solution

rng = np.random.default_rng(0)
X = rng.standard_normal((30, 8))
y = X[:, 0] - 2 * X[:, 1] + 0.3 * rng.standard_normal(30)
LASSO = "loss squared\npenalty 0.2 * l1"


@pytest.fixture(scope="module")
def comparison():
    return rd.compare(rd.parse(LASSO), X, y, time_limit=None)


def test_every_solver_converges_or_is_skipped(comparison):
    oracle = Lasso(alpha=0.2, tol=1e-14).fit(X, y)
    optimum = np.mean((y - oracle.predict(X)) ** 2) / 2 + 0.2 * np.abs(oracle.coef_).sum()
    assert {run.solver for run in comparison} == set(SOLVERS)
    assert {run.status for run in comparison} == {"converged", "skipped"}
    assert comparison["newton"].reason
    assert comparison.fastest is comparison[0]
    for run in (run for run in comparison if run.status == "converged"):
        assert run.objective == pytest.approx(optimum, rel=1e-6)
        assert run.error <= run.gap + 1e-12 <= 1.1e-6
        assert run.distance < 1e-2
        assert run.nonzeros == np.count_nonzero(oracle.coef_)


def test_table_json_and_plot_include_every_run(comparison):
    assert all(name in str(comparison) for name in SOLVERS)
    document = json.loads(comparison.to_json(), parse_constant=pytest.fail)
    assert [(run["solver"], run["objective"]) for run in document["runs"]] == [
        (r.solver, r.objective) for r in comparison
    ]
    assert document["auto"] == rd.explain(rd.parse(LASSO), X, y).solver
    lines = comparison.plot().axes[0].lines
    assert [line.get_label() for line in lines] == [run.solver for run in comparison if run.trials]


class StubSolver(Solver):
    def __init__(self, name, solve):
        self.name = name
        self._solve = solve

    def estimate(self, problem):
        return Estimate(1e3)

    def solve(self, problem, tol, start):
        return self._solve(problem)


def run_until_timeout(problem):
    while True:
        check_deadline()
        time.sleep(0.01)


def test_failing_solvers_are_reported_and_others_run(monkeypatch):
    stubs = [
        StubSolver("raises", lambda problem: 1 / 0),
        StubSolver("returns_start", lambda p: Solution.from_coefficients(p, p.risk.start())),
    ]
    for stub in stubs:
        monkeypatch.setitem(SOLVERS, stub.name, stub)
    result = rd.compare(rd.parse(LASSO), X, y, ["raises", "returns_start", "clarabel"])
    assert [run.status for run in result] == ["converged", "inaccurate", "failed"]
    assert "ZeroDivisionError" in result["raises"].reason
    assert result["returns_start"].objective == pytest.approx(y.var() / 2)
    assert result["returns_start"].error == pytest.approx(y.var() / 2 / result[0].objective - 1)
    assert result["returns_start"].distance == pytest.approx(1)


def test_time_limit_stops_solver(monkeypatch):
    monkeypatch.setitem(SOLVERS, "endless", StubSolver("endless", run_until_timeout))
    result = rd.compare(rd.parse(LASSO), X, y, "endless", time_limit=0.05)
    assert (result[0].status, result[0].objective, result.fastest) == ("timeout", None, None)
    assert "endless: timeout" in str(result)
    assert not result.plot().axes[0].lines


def test_hyperparameters_are_tuned_as_in_fit():
    spec = rd.parse("loss poisson\npenalty l2")
    per_row = {"sample_weight": np.arange(1, 31), "task": np.arange(30) % 2}
    fit = rd.fit(spec, X, np.abs(y), **per_row)
    result = rd.compare(spec, X, np.abs(y), "native", **per_row)
    assert result.chosen == fit.chosen
    assert result["native"].objective == pytest.approx(fit.objective, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"solvers": ["newtn"]}, "did you mean 'newton'"), ({"solvers": []}, "empty"), ({"time_limit": 0}, "time_limit")],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(rd.Error, match=message):
        rd.compare(rd.parse(LASSO), X, y, **options)


def test_command_prints_json_and_writes_plot(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s.reg").write_text(LASSO)
    np.savez(tmp_path / "d.npz", X=X, y=y)
    arguments = ["compare", "s.reg", "d.npz", "--solver", "multipliers,newton", "--json", "--plot", "out.png"]
    assert cli.run(arguments) == 0
    assert [run["status"] for run in json.loads(capsys.readouterr().out)["runs"]] == ["converged", "skipped"]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
