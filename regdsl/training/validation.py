"""Scores hyperparameter values on validation folds."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import batched, chain
from math import ceil
from operator import call
from threading import Event
from time import perf_counter
from typing import Any

import numpy as np

from regdsl.common.errors import Error
from regdsl.common.parallel import count_cluster_threads, map_parallel
from regdsl.data.folds import make_folds
from regdsl.data.metrics import METRICS, get_metric, pool_scores
from regdsl.language.spec import Assignment
from regdsl.model.curve import compute_standard_error
from regdsl.training.fold import FoldEvaluator, FoldOutcome, InMemoryFold
from regdsl.training.trainer import Settings, Trainer
from regdsl_solvers.common.arrays import Array
from regdsl_solvers.deadline import check_deadline
from regdsl_solvers.objective.losses import Loss
from regdsl_solvers.threads import limit_jobs, map_threads

# Up to this total size, the folds keep their compiled problems and warm starts between calls.
_MAX_CACHED_BYTES = 1e9
# Folds that share a design all exist at once, so their number is limited.
_MAX_SHARED_FOLDS = 200
# A quick solve on small data is mostly Python code, which is slower in threads that compete for the interpreter lock.
_MAX_SERIAL_ENTRIES = 600_000
_MAX_SERIAL_SOLVE_SECONDS = 4e-3


@dataclass(frozen=True, eq=False)
class Trial:
    """The cross-validated result of one assignment of the hyperparameters."""

    assignment: Assignment
    metric: str
    # NaN for a fold on which the metric is undefined.
    fold_scores: Array
    # The mean over the folds of the training objective, less the saturated loss.
    training_objective: float

    @property
    def higher_is_better(self) -> bool:
        return METRICS[self.metric].higher_is_better

    @cached_property
    def cost(self) -> float:
        """The distance of the mean score from a perfect one."""
        score = float(self._defined_scores.mean())
        return 1 - score if self.higher_is_better else score

    @property
    def standard_error(self) -> float:
        return float(compute_standard_error(self._defined_scores))

    @property
    def _defined_scores(self) -> Array:
        return self.fold_scores[~np.isnan(self.fold_scores)]


class CrossValidator:
    """Evaluates assignments on folds of rows in memory. `loss` scores all of them, even if the spec tunes its own."""

    def __init__(self, trainer: Trainer, cv: Any, settings: Settings, loss: Loss) -> None:
        self._trainer = trainer
        self._settings = settings
        self._loss = loss
        self._is_small = trainer.encoded_data.X.size <= _MAX_SERIAL_ENTRIES
        self._best: tuple[Trial, Array | None] | None = None
        self.folds = self.create_folds(trainer, cv, settings, loss)

    def create_folds(self, trainer: Trainer, cv: Any, settings: Settings, loss: Loss) -> Sequence[FoldEvaluator]:
        spec = trainer.spec
        data = trainer.data
        self._splits = make_folds(data, spec.options["folds"], spec.options["seed"], cv, spec.options["split"])
        self._shared_form: object = None
        may_cache = 8.0 * trainer.encoded_data.X.size * len(self._splits) < _MAX_CACHED_BYTES
        self._in_memory_folds = [InMemoryFold(spec, data, rows, settings, loss, may_cache) for rows in self._splits]
        return self._in_memory_folds

    def find_start(self, trial: Trial) -> Array | None:
        """Return a fold's variables for `trial`, if it is the best so far and they are kept."""
        return self._best[1] if self._best is not None and self._best[0] is trial else None

    def evaluate(self, assignments: Sequence[Assignment], metric: str) -> list[Trial]:
        """Return one trial per assignment. Raise `SolverTimeoutError` if the deadline cut a fold short."""
        outcomes_by_fold = list(self._run_folds(assignments, metric))
        check_deadline()
        trials = []
        for assignment, outcomes in zip(assignments, zip(*outcomes_by_fold, strict=True), strict=True):
            values: list[Any] = [outcome.value for outcome in outcomes]
            fold_scores = self._pool_scores(metric, values) if METRICS[metric].pooled else np.array(values)
            if np.isnan(fold_scores).all():
                raise Error(f"no fold has held-out rows on which the metric '{metric}' is defined")
            training_objective = sum(outcome.training_objective for outcome in outcomes) / len(outcomes)
            trials.append(Trial(assignment, metric, fold_scores, training_objective))
            if self._best is None or trials[-1].cost < self._best[0].cost:
                self._best = trials[-1], outcomes[0].coefficients
        return trials

    def _run_folds(self, assignments: Sequence[Assignment], metric: str) -> Iterable[list[FoldOutcome]]:
        if not (cluster_threads := count_cluster_threads()):
            self._share_design(assignments)
            return _run_locally(self.folds, assignments, metric, is_small=self._is_small)
        # A fold is split into several jobs where a cluster has more threads than there are folds.
        jobs_per_fold = ceil(cluster_threads / len(self.folds))
        segments = list(batched(assignments, ceil(len(assignments) / jobs_per_fold), strict=False))
        jobs = [partial(fold.evaluate, segment, metric) for fold in self.folds for segment in segments]
        return [list(chain(*parts)) for parts in batched(map_parallel(call, jobs), len(segments), strict=True)]

    def _share_design(self, assignments: Sequence[Assignment]) -> None:
        """Give the folds trainers on the design of all the rows, if the assignments differ only in their strengths."""
        trainer = self._trainer
        forms = [{name: each[name] for name in each.keys() - trainer.strength_names} for each in assignments]
        is_one_form = all(form == forms[0] for form in forms) and all(
            min(trainer.get_strengths(each), default=1) > 0 for each in assignments
        )
        form = forms[0] if is_one_form else None
        if form == self._shared_form:
            return
        self._shared_form = form
        row_count = len(trainer.data.Y)
        row_counts = [np.bincount(training_rows, minlength=row_count) for training_rows, _ in self._splits]
        trainers = None
        if is_one_form and len(self._splits) <= _MAX_SHARED_FOLDS and np.max(row_counts) == 1:
            trainers = trainer.create_folds(assignments[0], [counts > 0 for counts in row_counts], self._settings)
        for index, fold in enumerate(self._in_memory_folds):
            fold.shared_trainer = None if trainers is None else trainers[index]

    def _pool_scores(self, metric_name: str, predictions: Sequence[Array]) -> Array:
        metric = get_metric(metric_name, self._trainer.data.target).with_loss(self._loss)
        rows = np.concatenate([validation_rows for _, validation_rows in self._splits])
        return pool_scores(metric, self._trainer.data.Y[rows], predictions, self._trainer.data.weights[rows])


def _run_locally(
    folds: Sequence[FoldEvaluator], assignments: Sequence[Assignment], metric: str, *, is_small: bool
) -> list[list[FoldOutcome]]:
    """Run one job per fold. The first fold runs in two halves, first and last, which evens out the threads' work."""
    first = _SplitJob(folds[0], assignments, metric)
    jobs: list[Callable[[], list[FoldOutcome]]] = [partial(fold.evaluate, assignments, metric) for fold in folds[1:]]
    jobs.append(first.finish)
    n_jobs = None
    if is_small:
        start_time = perf_counter()
        head_count = len(first.start())
        n_jobs = 1 if perf_counter() - start_time < _MAX_SERIAL_SOLVE_SECONDS * head_count else None
    else:
        jobs.insert(0, first.start)
    with limit_jobs(n_jobs):
        *outcomes, first_outcomes = map_threads(call, jobs)
    return [first_outcomes, *(outcomes if is_small else outcomes[1:])]


class _SplitJob:
    """Evaluates a fold in two halves. `finish` may be called from another thread, and waits for `start`."""

    def __init__(self, fold: FoldEvaluator, assignments: Sequence[Assignment], metric: str) -> None:
        self._evaluate = partial(fold.evaluate, metric=metric)
        self._head_assignments, *self._tails = batched(assignments, ceil(len(assignments) / 2), strict=False)
        self._head: list[FoldOutcome] = []
        self._head_finished = Event()

    def start(self) -> list[FoldOutcome]:
        try:
            self._head = self._evaluate(self._head_assignments)
        finally:
            self._head_finished.set()
        return self._head

    def finish(self) -> list[FoldOutcome]:
        self._head_finished.wait()
        return [*self._head, *chain.from_iterable(map(self._evaluate, self._tails))]
