"""Scores a path of models on a fold's validation rows."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from regdsl.data.dataset import Dataset
from regdsl.data.encoding import Encoding
from regdsl.data.metrics import LOSS_MULTIPLES, get_metric
from regdsl.data.observations import Observations
from regdsl.data.survival import separate_strata
from regdsl.language.spec import Assignment, Spec
from regdsl.training.compiler import CompiledSpec, create_observations
from regdsl.training.trainer import Settings, TrainedModel
from regdsl_solvers.common.arrays import AnyMatrix, Array, Index, iter_chunks
from regdsl_solvers.objective.losses import Loss

# Up to this size, a fold keeps its copy of the validation rows between calls.
_MAX_CACHED_ENTRIES = 2_000_000
# A product reads only the columns in use if they are less than this fraction of all.
_MAX_GATHER_FRACTION = 0.1


class Scorer:
    """Scores on the `rows` of `data`, and copies them only if the models need more than a product."""

    def __init__(self, spec: Spec, data: Dataset, rows: Index, settings: Settings, loss: Loss) -> None:
        self._spec = spec
        self._data = data
        self._rows = rows
        self._settings = settings
        self._loss = loss
        self._inputs: AnyMatrix | None = None
        self._encoded: tuple[Encoding, AnyMatrix] | None = None

    @cached_property
    def _targets(self) -> tuple[Dataset, Observations]:
        """The validation rows, without the columns of X."""
        data = replace(self._data, X=np.zeros((len(self._data.Y), 0))).take(self._rows)
        return data, create_observations(self._spec, data, self._loss, free_intercepts=False)

    def _get_inputs(self) -> AnyMatrix:
        X = self._data.X[self._rows] if self._inputs is None else self._inputs
        self._inputs = X if X.size <= _MAX_CACHED_ENTRIES else None
        return X

    def score(
        self, models: Sequence[TrainedModel], assignments: Sequence[Assignment], metric_name: str
    ) -> list[Array | float]:
        """Return each model's score or, under a pooled metric, its predictions."""
        data, observations = self._targets
        all_margins = self._compute_margins(models, data.task)
        if metric_name in LOSS_MULTIPLES:
            return [LOSS_MULTIPLES[metric_name] * observations.compute_mean_loss(margins) for margins in all_margins]
        metric = get_metric(metric_name, data.target).with_loss(self._loss)
        X = self._get_inputs()
        values: list[Array | float] = []
        for model, assignment, margins in zip(models, assignments, all_margins, strict=True):
            predictor, _ = model.complete_predictor(self._spec.with_chosen(assignment), self._settings)
            predict = predictor.compute_comparable_scores if metric.takes_scores else predictor.compute_predictions
            predicted = predict(X, margins if data.offset is None else margins + data.offset)
            if metric.pooled:
                values.append(predicted)
            else:
                values.append(metric(*separate_strata(data.target, data.task, data.Y, predicted), data.weights))
        return values

    def _compute_margins(self, models: Sequence[TrainedModel], task: Index | None) -> Sequence[Array]:
        """Return each model's margins without the offset. A path of plain linear models takes one product."""
        compiled = models[0].compiled
        has_extra_features = any(term.features is not None for term in compiled.terms)
        if task is not None or has_extra_features or any(model.compiled is not compiled for model in models):
            X = self._get_inputs()
            return [model.linear_predictor.compute_margins(X, task) for model in models]
        coef, intercept = compiled.convert_to_user_units(
            np.array([model.result.solution.coefficients for model in models])
        )
        products = self._multiply_features(compiled, coef.reshape(-1, compiled.feature_count))
        return np.hsplit(products + intercept.ravel(), len(models))

    def _multiply_features(self, compiled: CompiledSpec, coef: Array) -> Array:
        """Return features·coefᵀ for the validation rows."""
        encoding = compiled.data.encoding
        kernel = compiled.context.kernel
        if encoding is not None and compiled.inputs is self._data:  # all the rows are encoded already
            return _multiply_rows(compiled.data.X, self._rows, coef)
        if encoding is None and kernel is None and isinstance(self._data.X, np.ndarray):
            return _multiply_rows(self._data.X, self._rows, coef)
        if self._encoded is not None and self._encoded[0] is encoding:
            X = self._encoded[1]
        elif encoding is not None:
            X = encoding(self._get_inputs())
            self._encoded = (encoding, X) if X.size <= _MAX_CACHED_ENTRIES else None
        else:
            X = self._get_inputs()
        return np.asarray((X if kernel is None else kernel(X)) @ coef.T)


def _multiply_rows(X: AnyMatrix, rows: Index, coef: Array) -> Array:
    """Return X[rows]·coefᵀ, without a copy of all those rows."""
    if not isinstance(X, np.ndarray):
        return np.vstack([X[rows[chunk]] @ coef.T for chunk in iter_chunks(len(rows), X.size // X.shape[0])])
    used = np.flatnonzero((coef != 0).any(axis=0))
    if len(used) < _MAX_GATHER_FRACTION * X.shape[1]:
        chunks = iter_chunks(len(rows), len(used), in_cache=True)
        return np.vstack([np.dot(X[rows[chunk, None], used], coef[:, used].T) for chunk in chunks])
    return np.vstack([np.dot(X[rows[chunk]], coef.T) for chunk in iter_chunks(len(rows), X.shape[1], in_cache=True)])
