"""Fits and scores one cross-validation fold."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from regdsl.common.errors import Error
from regdsl.data.dataset import Dataset
from regdsl.data.folds import Fold
from regdsl.data.metrics import LOSS_MULTIPLES, METRICS
from regdsl.language.spec import RELAX, Assignment, Spec
from regdsl.training.scoring import Scorer
from regdsl.training.trainer import Settings, Trainer
from regdsl.training.warm_starts import WarmStarts
from regdsl_solvers.common.arrays import Array
from regdsl_solvers.common.counters import record_operation
from regdsl_solvers.deadline import check_deadline
from regdsl_solvers.duality.diagnosis import check_not_separable
from regdsl_solvers.newton.ridge_path import RidgePath
from regdsl_solvers.objective.folds import Holdout
from regdsl_solvers.objective.losses import Loss


@dataclass(frozen=True, eq=False)
class FoldOutcome:
    """One fold's result for one assignment."""

    # The validation score or, under a pooled metric, the predictions for the validation rows.
    value: Array | float
    # The training objective less the saturated loss.
    training_objective: float
    # The variables, if they have the same meaning on all the rows.
    coefficients: Array | None = None


class FoldEvaluator(Protocol):
    def evaluate(self, assignments: Sequence[Assignment], metric: str) -> list[FoldOutcome]: ...


class InMemoryFold:
    """Learns everything from its own training rows: on a copy of them, unless it is given a `shared_trainer`."""

    def __init__(self, spec: Spec, data: Dataset, rows: Fold, settings: Settings, loss: Loss, may_cache: bool) -> None:
        self.shared_trainer: Trainer | None = None
        self._spec = spec
        self._data = data
        self._training_rows, self._validation_rows = rows
        self._settings = settings
        self._loss = loss
        self._may_cache = may_cache
        self._own_trainer: Trainer | None = None
        self._scorer = Scorer(spec, data, self._validation_rows, settings, loss)
        self._is_separable: bool | None = None
        self._warm_starts = WarmStarts()

    def evaluate(self, assignments: Sequence[Assignment], metric: str) -> list[FoldOutcome]:
        check_deadline()
        trainer = self.shared_trainer or self._get_own_trainer()
        if self._is_separable is None:
            self._is_separable = _is_separable(trainer, assignments[0])
        if self._is_separable:
            shape = len(self._validation_rows), self._data.Y.shape[1]
            undefined = np.full(shape, np.nan) if METRICS[metric].pooled else np.nan
            return [FoldOutcome(undefined, 0.0)] * len(assignments)
        holdout = self._find_holdout(trainer, assignments[0], metric)
        if holdout is not None and (outcomes := _evaluate_ridge(trainer, holdout, assignments, LOSS_MULTIPLES[metric])):
            return outcomes
        trainer.start_from(self._warm_starts.find_closer(assignments[0], trainer.strength_names))
        models = trainer.fit_path(assignments)
        for assignment, model in zip(assignments, models, strict=True):
            if len(assignment) > 1:  # a search along one strength does not jump
                self._warm_starts.add(assignment, model.result.solution.coefficients)
        points = [model.result.solution.coefficients for model in models]
        losses = None if holdout is None else holdout.score_points(points)
        values = self._scorer.score(models, assignments, metric) if losses is None else LOSS_MULTIPLES[metric] * losses
        return [
            FoldOutcome(
                value,
                model.result.objective - trainer.saturated_loss,
                model.result.solution.coefficients if trainer is self.shared_trainer else None,
            )
            for model, value in zip(models, values, strict=True)
        ]

    def _find_holdout(self, trainer: Trainer, assignment: Assignment, metric: str) -> Holdout | None:
        """Return the rows that the shared trainer leaves out, if their loss is the validation score."""
        is_scored_by_loss = metric in LOSS_MULTIPLES and self._loss.is_quadratic
        return trainer.compile(assignment).holdout if is_scored_by_loss and self._is_partition else None

    @cached_property
    def _is_partition(self) -> bool:
        rows = np.concatenate([self._training_rows, self._validation_rows])
        return bool((np.bincount(rows, minlength=len(self._data.Y)) == 1).all())

    def _get_own_trainer(self) -> Trainer:
        trainer = self._own_trainer or Trainer(
            self._spec, self._data.take_training_rows(self._training_rows), self._settings
        )
        self._own_trainer = trainer if self._may_cache else None
        return trainer


def _evaluate_ridge(
    trainer: Trainer, holdout: Holdout, assignments: Sequence[Assignment], multiple: float
) -> list[FoldOutcome] | None:
    """Score ridge regression on wide data from its kernel matrix. Return None for any other problem."""
    if trainer.settings.solver not in ("auto", "native") or trainer.spec.options[RELAX]:
        return None
    if not RidgePath.accepts(problem := trainer.create_problem(assignments[0])):
        return None
    if (path := RidgePath.from_risk(problem.risk).predict(list(map(trainer.create_problem, assignments)))) is None:
        return None
    record_operation("solves", len(assignments))
    predictions, objectives = path
    return list(map(FoldOutcome, multiple * holdout.score_predictions(predictions), objectives, strict=True))


def _is_separable(trainer: Trainer, assignment: Assignment) -> bool:
    """Return whether an unpenalized direction separates the fold's classes. Such a fold cannot rank the strengths."""
    problem = trainer.create_problem(assignment)
    with suppress(Error):
        check_not_separable(problem)
        return False
    check_deadline()
    return True
