"""The results of a solver comparison, as records, a table, JSON and a plot."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from itertools import cycle
from math import isfinite
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from regdsl.reporting.names import format_choice
from regdsl_solvers.common.arrays import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# A log axis has no zero, so smaller errors are drawn at this value.
_MIN_PLOTTED_ERROR = 1e-16
# Each column's heading, attribute and format.
_TABLE_COLUMNS = (
    ("compile s", "compile_seconds", ".4f"),
    ("solve s", "solve_seconds", ".4f"),
    ("iter", "iterations", ","),
    ("objective", "objective", ".9g"),
    ("gap", "gap", ".0e"),
    ("error", "error", ".0e"),
    ("distance", "distance", ".0e"),
    ("nonzeros", "nonzeros", ","),
)


@dataclass(frozen=True)
class Trial:
    """One solve from a cold start at the tolerance `tol`. The other attributes are those of `Run`."""

    tol: float
    compile_seconds: float
    solve_seconds: float
    iterations: int
    objective: float
    error: float = 0.0

    @property
    def seconds(self) -> float:
        """The time to compile and solve."""
        return self.compile_seconds + self.solve_seconds


@dataclass(frozen=True, eq=False)
class Run:
    """One solver's result in a `Comparison`. The measurements are None if it returned no solution.

    Attributes
    ----------
    solver : str
        The solver's name.
    status : {"converged", "inaccurate", "timeout", "failed", "skipped"}
        "inaccurate" means a solution that misses `tol`. The last three have no solution.
    reason : str
        Why there is no solution. For "auto", "native" and "cvxpy", the solver that ran.
    compile_seconds : float or None
        The time to build and rewrite the problem.
    solve_seconds : float or None
        The time to solve and certify. For CVXPY it includes its compilation and the polishing of zeros.
    iterations : int or None
        The iteration count, in the solver's own unit.
    objective, gap : float or None
        The objective value and the relative duality gap, computed outside the solver in the same way for all.
    error : float or None
        The excess over the lowest objective of any solver, on the scale of the gap.
    distance : float or None
        The distance from the coefficients with the lowest objective, relative to their norm.
    nonzeros : int or None
        The number of nonzeros in P·w if the spec has a `compress`, otherwise in the coefficients.
    trials : tuple of Trial
        The solves behind the plot, from the loosest tolerance to `tol`.
    coef : ndarray or None
        The coefficients.
    """

    solver: str
    status: Literal["converged", "inaccurate", "timeout", "failed", "skipped"]
    reason: str = ""
    compile_seconds: float | None = None
    solve_seconds: float | None = None
    iterations: int | None = None
    objective: float | None = None
    gap: float | None = None
    error: float | None = None
    distance: float | None = None
    nonzeros: int | None = None
    trials: tuple[Trial, ...] = field(default=(), repr=False)
    coef: Array | None = field(default=None, repr=False)

    @property
    def seconds(self) -> float | None:
        """The time to compile and solve."""
        return self.trials[-1].seconds if self.trials else None


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The result of `compare`. Iterate over its runs, or index it by position or solver name.

    Attributes
    ----------
    runs : tuple of Run
        The converged runs, fastest first, and then the others.
    auto : str or None
        The solver that `fit` tries first.
    chosen : dict of str to float or str
        The tuned hyperparameter values at which the solvers were compared.
    learned : bool
        Whether the spec learns structure, in which case only its first convex step was compared.
    """

    runs: tuple[Run, ...]
    auto: str | None
    chosen: dict[str, float | str]
    learned: bool

    def __iter__(self) -> Iterator[Run]:
        return iter(self.runs)

    def __len__(self) -> int:
        return len(self.runs)

    def __getitem__(self, key: int | str) -> Run:
        return {run.solver: run for run in self.runs}[key] if isinstance(key, str) else self.runs[key]

    @property
    def fastest(self) -> Run | None:
        """The fastest converged run, or None."""
        return next((run for run in self.runs if run.status == "converged"), None)

    def table(self) -> str:
        """Return the text that `print` shows: a row per solver with a solution, then a note on each of the others."""
        rows = [["solver", *(heading for heading, _, _ in _TABLE_COLUMNS)]]
        for run in (run for run in self.runs if run.trials):
            cells = ((getattr(run, name), format_spec) for _, name, format_spec in _TABLE_COLUMNS)
            rows.append([run.solver, *("-" if value is None else format(value, spec) for value, spec in cells)])
        name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ["  ".join([row[0].ljust(name_width), *map(str.rjust, row[1:], widths, strict=True)]) for row in rows]
        return "\n".join([*lines, "", *self._iter_notes()] if len(rows) > 1 else self._iter_notes()).rstrip()

    def _iter_notes(self) -> Iterator[str]:
        for run in self.runs:
            if run.status == "inaccurate":
                yield f"{run.solver}: inaccurate, it stopped short of the tolerance"
            elif run.reason:
                yield f"{run.solver}: {run.status}, {run.reason}"
        if self.chosen:
            yield "tuned first: " + ", ".join(f"{name} = {format_choice(value)}" for name, value in self.chosen.items())
        if self.learned:
            yield "the spec learns structure; this is its first convex step"
        if self.auto:
            yield f"fit would choose {self.auto}"

    def __repr__(self) -> str:
        return self.table()

    def to_dict(self) -> dict[str, Any]:
        """Return all results except the coefficients as plain values. A non-finite number becomes None."""
        runs = [
            _convert_to_dict(run) | {"trials": [_convert_to_dict(trial) for trial in run.trials]} for run in self.runs
        ]
        return {"runs": runs, "auto": self.auto, "chosen": self.chosen, "learned": self.learned}

    def to_json(self) -> str:
        """Return `to_dict()` as JSON text."""
        return json.dumps(self.to_dict(), indent=2)

    def plot(self) -> Figure:
        """Return a matplotlib figure of each solver's lowest error against time, with one point per tolerance."""
        from matplotlib.figure import Figure

        from regdsl.reporting.canvas import set_x_scale

        figure = Figure(figsize=(7.5, 4.5), layout="constrained")
        axes = figure.subplots()
        solved_runs = [run for run in self.runs if run.trials]
        for run, marker in zip(solved_runs, cycle("os^vDPX")):
            seconds, errors = np.array(sorted((trial.seconds, trial.error) for trial in run.trials)).T
            lowest_errors = np.minimum.accumulate(np.maximum(errors, _MIN_PLOTTED_ERROR))
            axes.semilogy(seconds, lowest_errors, marker=marker, label=run.solver)
        axes.set(xlabel="seconds to compile and solve", ylabel="relative objective error")
        axes.grid(alpha=0.3)
        if solved_runs:
            times = [trial.seconds for run in solved_runs for trial in run.trials]
            set_x_scale(axes, min(times), max(times))
            figure.legend(loc="outside right upper", frameon=False)
        if failures := [f"{run.solver}: {run.status}" for run in self.runs if run.status in ("timeout", "failed")]:
            axes.set_title(", ".join(failures), fontsize="small", wrap=True)
        elif not solved_runs:
            axes.set_title("no solver returned a solution")
        return figure


def _convert_to_dict(row: Run | Trial) -> dict[str, Any]:
    values = {item.name: getattr(row, item.name) for item in fields(row) if item.repr} | {"seconds": row.seconds}
    return {name: None if isinstance(value, float) and not isfinite(value) else value for name, value in values.items()}
