"""Simulates active learning on labeled data, to compare query strategies."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from regdsl.api.active.learner import ActiveLearner, convert_to_signs
from regdsl.common.errors import Error, ignore_data_warnings
from regdsl.common.progress import Progress
from regdsl.data.frames import Columns, Encoded, split_labels
from regdsl.data.metrics import METRICS
from regdsl.language.nodes import unwrap_value
from regdsl.language.parameter_types import is_integer
from regdsl.language.spec import Spec
from regdsl.model.curve import compute_standard_error
from regdsl_solvers.common.arrays import Array

if TYPE_CHECKING:
    import networkx as nx
    from matplotlib.figure import Figure

_UNINFORMED_AUC = 0.5


@dataclass(frozen=True, eq=False)
class LearningCurves:
    """The result of `learning_curves`. It prints as a Markdown table of the means over the runs.

    Attributes
    ----------
    questions : ndarray of shape (n_points,)
        The number of queries made before each evaluation.
    auc : dict of str to ndarray of shape (n_runs, n_points)
        For each strategy, the test AUC averaged over the labels.
    """

    questions: Array
    auc: dict[str, Array]

    def __str__(self) -> str:
        rows = [["questions", *map(str, self.questions)], ["---"] * (len(self.questions) + 1)]
        rows += [[name, *(f"{value:.3f}" for value in runs.mean(axis=0))] for name, runs in self.auc.items()]
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)

    def plot(self) -> Figure:
        """Return a matplotlib figure of each strategy's mean AUC, with a band of one standard error."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6.4, 4), layout="constrained")
        axes = figure.subplots()
        for name, runs in self.auc.items():
            mean = runs.mean(axis=0)
            error = compute_standard_error(runs)
            (line,) = axes.plot(self.questions, mean, marker=".", label=name)
            axes.fill_between(self.questions, mean - error, mean + error, color=line.get_color(), alpha=0.15, lw=0)
        axes.set(xlabel="questions asked", ylabel="mean AUC on the test rows")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        return figure


def learning_curves(
    spec: Spec | Sequence[Spec], X: Any, Y: Any, X_test: Any, Y_test: Any, constraints: nx.DiGraph[Any] | None = None,
    *, strategies: Sequence[str] = ("auto", "voi", "entropy", "random"), questions: int = 200, batch: int = 10,
    points: int = 10, runs: int = 3, seed: int = 0,
) -> LearningCurves:  # fmt: skip
    """Simulate active learning with each strategy, and measure the test AUC as the queries accumulate.

    Within a run, all strategies start from the same fully labeled rows: one random positive row per label.

    Parameters
    ----------
    spec, X, constraints
        As in `ActiveLearner`.
    Y : array or data frame of shape (n_rows, n_labels)
        The true labels of `X`, which answer the queries.
    X_test, Y_test : array or data frame
        The test rows and their labels. Under co-testing the first view's model is scored, and `X_test` is that view.
    strategies : sequence of str
        The strategies to compare.
    questions : int
        The number of queries in one run.
    batch : int
        The number of queries between refits.
    points : int
        The maximum number of evaluations after the initial one.
    runs : int
        The number of repetitions, each from other initial rows.
    seed : int
        The seed that selects the initial rows.

    Returns
    -------
    LearningCurves
    """
    for name, value in {"questions": questions, "batch": batch, "points": points, "runs": runs}.items():
        if not is_integer(unwrap_value(value), 1):
            raise Error(f"{name} must be an integer of at least 1, got {value!r}")
    totals = np.r_[0:questions:batch, questions]
    evaluated_totals = totals[np.unique(np.linspace(0, len(totals) - 1, points + 1).round().astype(int))]
    signs, test_signs = (convert_to_signs(split_labels(labels)[0]) for labels in (Y, Y_test))
    if test_signs.shape[1] != signs.shape[1]:
        raise Error(f"Y has {signs.shape[1]} labels, but Y_test has {test_signs.shape[1]}")
    truth = np.where(signs, signs > 0, np.nan)
    rng = np.random.default_rng(seed)
    auc: dict[str, Array] = {strategy: np.empty((runs, len(evaluated_totals))) for strategy in strategies}
    with Progress("simulating", runs * len(auc) * len(totals)) as progress:
        for run in range(runs):
            initial_rows = [int(rng.choice(np.flatnonzero(column))) for column in signs.T > 0 if column.any()]
            for strategy, curves in auc.items():
                learner = ActiveLearner(spec, X, _hide_other_rows(Y, truth, initial_rows), constraints, strategy)
                for total, count in zip(totals, np.diff(totals, prepend=0).tolist(), strict=True):
                    for row, label in learner.ask(count) if count else ():
                        learner.tell(row, label, truth[row, learner.labels.index(label)])
                    if total in evaluated_totals:
                        curves[run, evaluated_totals == total] = _compute_test_auc(learner, X_test, test_signs)
                    progress.advance()
    return LearningCurves(evaluated_totals, auc)


def _hide_other_rows(Y: Any, truth: Array, rows: list[int]) -> Any:
    """Return labels that are known in `rows` only, with the column names of `Y` if it has any."""
    known = np.full(truth.shape, np.nan)
    known[rows] = truth[rows]
    names = split_labels(Y)[1]
    return known if names is None else Encoded(known, Columns(names))


def _compute_test_auc(learner: ActiveLearner, X: Any, signs: np.ndarray) -> float:
    if len(np.setdiff1d([0, 1], learner.Y)):  # no model exists until both classes are known
        return _UNINFORMED_AUC
    with ignore_data_warnings():  # early on, most labels have one class only
        fit = learner.fit()
    scores = (fit[0] if isinstance(fit, list) else fit).decision_function(X)
    return METRICS["auc"](np.where(signs, signs, np.nan), scores.reshape(signs.shape), np.ones(len(signs)))
