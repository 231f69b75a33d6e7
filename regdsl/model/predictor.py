"""The part of a fit that prediction needs: feature maps, a linear model and a decoder."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from regdsl.common.errors import Error
from regdsl.common.records import stored
from regdsl.data.encoding import Encoding
from regdsl.data.target import Target
from regdsl.labels.enforcement import Enforcer
from regdsl.model.baseline import BaselineHazard
from regdsl.model.terms import FeatureMap
from regdsl_solvers.common.arrays import AnyMatrix, Array, Index, Mask, divide_safely, iter_chunks
from regdsl_solvers.objective.losses import Loss, get_loss_type, sigmoid

# Mapped rows are processed in chunks, which are sized as if there were at most this many features.
_MAX_CHUNK_WIDTH = 4096


class Decoder(Protocol):
    """Decodes the per-label margins jointly. It must be a `stored` dataclass for the model to be saved."""

    def compute_log_odds(self, X: AnyMatrix, margins: Array) -> Array:
        """Return each label's marginal log-odds."""

    def compute_decisions(self, X: AnyMatrix, margins: Array) -> Array:
        """Return scores that are positive for the labels in the most probable label set."""


def _has_landmarks(feature_map: object) -> bool:
    return hasattr(feature_map, "landmarks") or (
        hasattr(feature_map, "features") and _has_landmarks(feature_map.features)
    )


@stored("predictor")
@dataclass(frozen=True, eq=False)
class Predictor:
    target: Target
    loss: str
    # One row per output, over X's columns or the kernel's features.
    coef: Array
    intercept: Array
    kernel: FeatureMap | None = None
    # Extra feature maps of X, each with its coefficients.
    extras: tuple[tuple[FeatureMap, Array], ...] = ()
    decoder: Decoder | None = None
    rules: Enforcer | None = None
    # The indices of the outputs with no known training target.
    empty_outputs: tuple[int, ...] = ()
    # The arguments of the loss. Model files of format 1 lack them.
    loss_parameters: dict[str, Any] = field(default_factory=dict)
    # Under a survival loss, the baseline of each output.
    baselines: tuple[BaselineHazard, ...] = ()
    # The spec's `feature` statements, which apply before everything else.
    encoding: Encoding | None = None

    def encode(self, X: AnyMatrix) -> AnyMatrix:
        return X if self.encoding is None else self.encoding(X)

    @property
    def holds_training_rows(self) -> bool:
        """Whether a feature map, or one that it wraps, keeps rows of X as a kernel's landmarks."""
        feature_maps = [self.kernel, *(feature_map for feature_map, _ in self.extras)]
        return any(map(_has_landmarks, feature_maps))

    @property
    def trained_mask(self) -> Mask:
        """Whether each output had a known training target, in the shape (target columns, tasks)."""
        is_trained = np.ones(len(self.coef), dtype=bool)
        is_trained[list(self.empty_outputs)] = False
        return is_trained.reshape(len(self.target.columns), -1)

    def create_loss(self) -> Loss:
        try:
            return get_loss_type(self.loss)(**self.loss_parameters)
        except TypeError:
            raise Error(f"the model does not store its {self.loss} loss, so it cannot evaluate it") from None

    def compute_survival(self, margins: Array, task: Index | None, times: Array) -> Array:
        """Return each row's probability of no event up to each of `times`, under the baseline of its task."""
        outputs = np.zeros(len(margins), dtype=np.intp) if task is None else task
        if (outputs < 0).any():
            raise Error(f"the task of row {np.argmin(outputs)} has no baseline hazard, since training did not see it")
        survival = np.empty((len(margins), len(times)))
        for output in np.unique(outputs):
            rows = outputs == output
            survival[rows] = self.baselines[output].compute_survival(margins[rows, 0], times)
        return survival

    def get_task_coefficients(self, coef: Array, task: int) -> Array:
        """Return the rows of `coef` for `task`. An untrained task, such as −1, gets the mean of the trained ones."""
        is_trained = self.trained_mask
        by_task = coef.reshape(*is_trained.shape, -1)
        has_task = is_trained[:, task] & (task >= 0)
        if has_task.all():
            return by_task[:, task]
        mean = np.einsum("ct,ctp->cp", divide_safely(is_trained, is_trained.sum(axis=1, keepdims=True)), by_task)
        return np.where((has_task | ~is_trained.any(axis=1))[:, None], by_task[:, task], mean)

    def compute_margins(self, X: AnyMatrix, task: Index | None = None, offset: Array | None = None) -> Array:
        """Return the linear predictor, in the shape (rows, target columns)."""
        if task is None and self.target.tasks is not None:
            raise Error("this model was fitted with tasks; pass each row's task")
        margins = np.empty((X.shape[0], len(self.target.columns)))
        maps_rows = self.kernel is not None or self.encoding is not None or bool(self.extras)
        for chunk in iter_chunks(X.shape[0], min(self.coef.shape[1], _MAX_CHUNK_WIDTH)) if maps_rows else [slice(None)]:
            rows = self.encode(X[chunk]) if maps_rows else X
            tasks = None if task is None else task[chunk]
            margins[chunk] = self._multiply_by_task(
                rows if self.kernel is None else self.kernel(rows), self.coef, tasks
            )
            for features, coef in self.extras:
                margins[chunk] += self._multiply_by_task(features(rows), coef, tasks)
        margins += self._multiply_by_task(np.ones((len(margins), 1)), self.intercept[:, None], task)
        return margins if offset is None else margins + offset

    def _multiply_by_task(self, features: AnyMatrix, coef: Array, task: Index | None) -> Array:
        if task is None:
            return np.asarray(features @ coef.T)
        result = np.empty((len(task), len(self.target.columns)))
        order = np.argsort(task, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(task[order])) + 1) if len(task) else ():
            result[rows] = features[rows] @ self.get_task_coefficients(coef, task[rows[0]]).T
        return result

    def compute_scores(self, X: AnyMatrix, margins: Array) -> Array:
        """Return the decision scores: the margins, or the decoder's log-odds."""
        return margins if self.decoder is None else self.decoder.compute_log_odds(X, margins)

    def compute_comparable_scores(self, X: AnyMatrix, margins: Array) -> Array:
        """Return scores that rank the rows. Under a loss that couples the classes, they are log-probabilities."""
        scores = self.compute_scores(X, margins)
        if not get_loss_type(self.loss).couples_outputs:
            return scores
        return np.asarray(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))

    def compute_predictions(self, X: AnyMatrix, margins: Array) -> Array:
        """Return predictions in the encoding of `Dataset.Y`."""
        if self.target.classes is None:
            return get_loss_type(self.loss).inverse_link(margins)
        if self.target.kind == "multiclass":
            return np.where(margins.argmax(axis=1)[:, None] == np.arange(margins.shape[1]), 1.0, -1.0)
        scores = margins if self.decoder is None else self.decoder.compute_decisions(X, margins)
        return np.where(scores > 0 if self.rules is None else self.rules.decide(scores), 1.0, -1.0)

    @property
    def has_probabilities(self) -> bool:
        return self.target.classes is not None and (
            get_loss_type(self.loss).has_probabilities or self.decoder is not None
        )

    def compute_probabilities(self, X: AnyMatrix, margins: Array) -> Array:
        """Return the probability of +1 in each column of `Dataset.Y`."""
        if not self.has_probabilities:
            raise Error(f"the {self.loss} loss gives no probabilities; use decision_function, or 'loss logistic'")
        if self.decoder is None:
            probabilities = get_loss_type(self.loss).compute_probabilities(margins)
        else:
            probabilities = sigmoid(self.compute_scores(X, margins))
        if self.target.kind == "multiclass":
            return np.asarray(probabilities / probabilities.sum(axis=1, keepdims=True))
        return probabilities
