"""A model's predictions for rows that it was not fitted on, beside their true values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from regdsl.data.dataset import Dataset
from regdsl.data.metrics import Metric
from regdsl.data.survival import separate_strata
from regdsl.data.target import Target
from regdsl.model.predictor import Predictor
from regdsl_solvers.common.arrays import Array, Index

_PER_ROW_FIELDS = ("Y", "weights", "task", "scores", "predictions", "probabilities")


@dataclass(frozen=True, eq=False)
class HeldOut:
    """The first four fields are those of `Dataset`, and the others have the shape of `Y`."""

    target: Target
    Y: Array
    weights: Array
    task: Index | None
    scores: Array
    predictions: Array
    probabilities: Array | None

    @classmethod
    def from_predictor(cls, predictor: Predictor, data: Dataset) -> HeldOut:
        margins = predictor.compute_margins(data.X, data.task, data.offset)
        scores = predictor.compute_comparable_scores(data.X, margins)
        predictions = predictor.compute_predictions(data.X, margins)
        probabilities = predictor.compute_probabilities(data.X, margins) if predictor.has_probabilities else None
        return cls(data.target, data.Y, data.weights, data.task, scores, predictions, probabilities)

    @classmethod
    def concatenate(cls, parts: Sequence[HeldOut]) -> HeldOut:
        names = [name for name in _PER_ROW_FIELDS if getattr(parts[0], name) is not None]
        arrays: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
        return replace(parts[0], **arrays)

    def get_predicted(self, metric: Metric) -> Array:
        return self.scores if metric.takes_scores else self.predictions

    def compute_score(self, metric: Metric) -> float:
        return metric(*separate_strata(self.target, self.task, self.Y, self.get_predicted(metric)), self.weights)

    def to_binary(self) -> HeldOut:
        """Return two classes of a multinomial model in the single column of a two-class loss, and any other as is."""
        if self.target.kind != "multiclass" or len(self.target.columns) > 2:
            return self
        return replace(
            self,
            target=replace(self.target, kind="binary", columns=(0,)),
            Y=self.Y[:, 1:],
            scores=np.diff(self.scores),
            predictions=self.predictions[:, 1:],
            probabilities=None if self.probabilities is None else self.probabilities[:, 1:],
        )
