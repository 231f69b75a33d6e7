"""The fields of a fit and of a regularization path. `regdsl.Fit` and `regdsl.Path` extend and document these."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from regdsl.common.errors import Error, warn
from regdsl.common.predicates import check_in_memory
from regdsl.data.dataset import (
    Dataset,
    validate_features,
    validate_labels,
    validate_offset,
    validate_per_row,
    validate_weights,
)
from regdsl.data.frames import Columns, Encoded, find_table
from regdsl.data.frames.dataframes import check_index_alignment
from regdsl.data.frames.records import is_records
from regdsl.data.frames.table import generate_names
from regdsl.data.metrics import Metric, get_metric
from regdsl.data.survival import encode_survival, separate_strata
from regdsl.data.target import convert_to_float
from regdsl.data.variables import Variable, Variables, create_unknown_column_error
from regdsl.model.curve import Curve
from regdsl.model.feature_statistics import FeatureStatistics
from regdsl.model.predictor import Predictor
from regdsl.model.stats import Stats
from regdsl_solvers.common.arrays import AnyMatrix, Array, Index
from regdsl_solvers.objective.losses import get_loss_type

_MAX_REPORTED_TASKS = 5


def broadcast_tasks(task: Any, row_count: int) -> np.ndarray:
    """Return the name of each row's task, from one name or one per row."""
    is_scalar = not isinstance(task, Encoded) and np.ndim(task) == 0
    return validate_per_row(np.full(row_count, task) if is_scalar else task, row_count, "task")


@dataclass(frozen=True, eq=False, repr=False)
class FitRecord:
    """A fitted model's fields, whose names are part of the model file format, and the validation of new rows."""

    predictor: Predictor
    spec: str
    solver: str
    objective: float
    gap: float | None
    converged: bool
    iterations: int
    shape: tuple[int, int]
    learned: bool = False
    chosen: dict[str, float | str] = field(default_factory=dict)
    cv: dict[str, Curve] = field(default_factory=dict)
    structure: dict[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    # How the columns of a data frame are encoded as features.
    columns: Columns | None = None
    # Model files of format 1 lack the remaining fields.
    stats: Stats | None = None
    labeled_row_count: int | None = None
    has_offset: bool = False
    # The least value that the loss can take on the training rows.
    saturated_loss: float | None = None
    # None under a kernel.
    feature_statistics: FeatureStatistics | None = None

    @property
    def coef(self) -> Array:
        """The coefficients: shape (n_features,), or (n_outputs, n_features) with classes and tasks in sort order."""
        return self.predictor.coef[0] if self.predictor.target.is_single else self.predictor.coef

    @property
    def intercept(self) -> float | Array:
        """The intercept: a float, or shape (n_outputs,)."""
        return float(self.predictor.intercept[0]) if self.predictor.target.is_single else self.predictor.intercept

    @property
    def classes(self) -> np.ndarray | None:
        """The class labels in sort order, or None for regression."""
        return self.predictor.target.classes

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """The name of each feature, or None if X had no column names and the spec has no `feature` statement."""
        described = self.predictor.encoding.variables if self.predictor.encoding else self.columns
        return described.feature_names if described else None

    @property
    def input_count(self) -> int:
        """The number of columns of an array to predict from: that of the features before any `feature` statement."""
        return self.predictor.encoding.input_count if self.predictor.encoding else self.shape[1]

    @cached_property
    def _all_variables(self) -> Variables:
        encoding = self.predictor.encoding
        return encoding.variables if encoding else Variables.from_columns(self.columns, self.shape[1])

    @property
    def variables(self) -> tuple[Variable, ...]:
        """Each variable's `name`, `kind`, `levels`, `feature_names`, and slice of the coefficients, `features`."""
        return self._all_variables.items

    @property
    def column_names(self) -> tuple[str, ...]:
        """The name of each column of the training X, including those that were dropped or left out."""
        return self._all_variables.column_names

    @property
    def importances(self) -> Array | None:
        """The standard deviation of each variable's contribution to each output, over the training rows.

        The shape is (n_outputs, n_variables). None under a kernel, and for a model file of format 1.
        """
        statistics = self.feature_statistics
        return None if statistics is None else statistics.compute_importances(self.variables, self.predictor.coef)

    def compute_effect(self, name: str, values: Any) -> Array:
        """Return what a numeric or spline variable adds to the linear predictor, in the shape (n_values, n_outputs).

        Parameters
        ----------
        name : str
            The variable.
        values : array-like of shape (n_values,)
            Its values, in the units of the training data.
        """
        variables = {variable.name: variable for variable in self.variables}
        if name not in variables:
            raise create_unknown_column_error(name, list(variables))
        if self.predictor.kernel is not None:
            raise Error("a kernel model is not a sum of effects of single variables")
        if (variable := variables[name]).kind not in ("numeric", "spline"):
            raise Error(f"the variable {name!r} is of the kind '{variable.kind}'; its coefficients are its effects")
        features: AnyMatrix = convert_to_float(values, "values").reshape(-1, 1)
        if (encoding := self.predictor.encoding) is not None:
            placement = sp.eye_array(1, encoding.input_count, k=encoding.sources[name], format="csr")
            features = encoding(sp.csr_array(features) @ placement)[:, variable.features]
        return np.asarray(features @ self.predictor.coef[:, variable.features].T)

    @property
    def metric_name(self) -> str:
        """The default metric of `score`."""
        return get_loss_type(self.predictor.loss).score_metric if self.classes is None else "accuracy"

    def get_metric(self, name: str | None = None) -> Metric:
        """Return the metric `name`, by default `metric_name`, under this model's loss."""
        metric = get_metric(self.metric_name if name is None else name, self.predictor.target)
        return metric.with_loss(self.predictor.create_loss()) if metric.needs_loss else metric

    def predict_with_truth(
        self, X: Any, y: Any, task: Any, sample_weight: Any, offset: Any, metric: Metric
    ) -> tuple[Array, Array, Array]:
        """Return the encoded `y`, the predictions for `X` and the row weights, as `metric` takes them."""
        data = self.bind_rows(X, y, task, sample_weight, offset)
        if metric.takes_scores:
            loss_type = get_loss_type(self.predictor.loss)
            if (is_invalid := loss_type.find_invalid_targets(data.Y)).any():
                raise Error(f"{loss_type.target_requirement} in row {np.argwhere(is_invalid)[0, 0]}")
        predict = (
            self.predictor.compute_comparable_scores if metric.takes_scores else self.predictor.compute_predictions
        )
        predictions = predict(data.X, self.predictor.compute_margins(data.X, data.task, data.offset))
        return *separate_strata(data.target, data.task, data.Y, predictions), data.weights

    def bind_rows(self, X: Any, y: Any, task: Any, sample_weight: Any, offset: Any) -> Dataset:
        """Return new rows with their true targets, validated and encoded like the training rows."""
        check_in_memory(y, sample_weight)
        check_index_alignment(X=X, y=y, task=task, sample_weight=sample_weight, offset=offset)
        target = self.predictor.target
        X, task_indices, offset = self._encode_rows(X, task, offset)
        y, names = validate_labels(encode_survival(y) if target.kind == "survival" else y, X.shape[0])
        if names is not None and set(names) == set(target.columns):
            y = y[:, [names.index(str(column)) for column in target.columns]]
        if y[:1].size != (column_count := len(target.columns) if target.is_matrix else 1):
            raise Error(f"y has the shape {y.shape}, but the model was fitted on a y of {column_count} column(s)")
        Y = target.encode(y if target.is_matrix else y.ravel())
        return Dataset(X, Y, target, validate_weights(sample_weight, len(y)), task_indices, offset)

    def _compute_margins(self, X: Any, task: Any, offset: Any) -> tuple[AnyMatrix, Array]:
        """Validate in-memory inputs, and return the encoded `X` and its linear predictor."""
        X, task_indices, offset = self._encode_rows(X, task, offset)
        return X, self.predictor.compute_margins(X, task_indices, offset)

    def _encode_rows(self, X: Any, task: Any, offset: Any) -> tuple[AnyMatrix, Index | None, Array | None]:
        check_in_memory(task, offset)
        check_index_alignment(X=X, task=task, offset=offset)
        if self.has_offset and offset is None:
            raise Error("this model was fitted with an offset; pass each row's offset, or offset=0 to leave it out")
        encoding = self.predictor.encoding
        X = validate_features(
            self._encode_features(X), self.columns, optional=encoding.optional_mask if encoding else False
        )
        if X.shape[1] != self.input_count:
            raise Error(f"X has {X.shape[1]} features, but the model is expecting {self.input_count} features as input")
        if encoding is not None:
            encoding.warn_of_unknown_levels(X)
        task_indices = None if task is None else self._encode_tasks(task, X.shape[0])
        return X, task_indices, validate_offset(offset, (X.shape[0], len(self.predictor.target.columns)))

    def _encode_features(self, X: Any) -> Any:
        if self.columns is not None:
            return self.columns.encode(X)
        if (table := find_table(X)) is None:
            return X.matrix if isinstance(X, Encoded) else X
        if is_records(X):  # the order of a dict's keys is too easily wrong
            return Columns(tuple(generate_names(self.input_count))).encode(table)
        # The model was fitted on an array, so no schema is learned from new rows.
        return table.to_matrix(table.names)

    def _encode_tasks(self, task: Any, row_count: int) -> Index:
        if self.predictor.target.tasks is None:
            raise Error("task was given, but this model was fitted without tasks")
        names = broadcast_tasks(task, row_count)
        indices = self.predictor.target.encode_tasks(names)
        is_unseen = (indices < 0) | ~np.take(self.predictor.trained_mask.any(axis=0), indices)
        if unseen := list(dict.fromkeys(names[is_unseen].tolist()))[:_MAX_REPORTED_TASKS]:
            warn(f"training saw no rows of the tasks {unseen}; they get the mean model")
        return indices


@dataclass(frozen=True, eq=False)
class PathRecord:
    """A regularization path's fields. The first axis of each array indexes the strengths."""

    strengths: Array
    coefs: Array
    intercepts: Array
    objectives: Array
    gaps: Array
    converged: bool
    solver: str
    stats: Stats
    feature_names: tuple[str, ...] | None = None
