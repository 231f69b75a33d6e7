"""Adds tasks to a fitted multi-task model, from their rows alone."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from typing import Any

import numpy as np

from regdsl.common.errors import Error
from regdsl.common.predicates import check_in_memory
from regdsl.data.dataset import Dataset
from regdsl.data.frames import is_declared_categorical
from regdsl.data.frames.dataframes import check_index_alignment
from regdsl.data.frames.text_column import format_value
from regdsl.data.target import Target, learn_levels
from regdsl.language.nodes import is_number, unwrap_value
from regdsl.language.parser import parse
from regdsl.model.feature_statistics import FeatureStatistics
from regdsl.model.predictor import Predictor
from regdsl.model.records import FitRecord, broadcast_tasks
from regdsl.reporting.names import format_list
from regdsl.reporting.outline import Outline
from regdsl.training.binding import check_targets
from regdsl.training.new_task import fit_new_task
from regdsl_solvers.common.arrays import Array, Index
from regdsl_solvers.objective.losses import get_loss_type

# The entries of `Fit.structure` that have one row per output.
_PER_OUTPUT_STRUCTURE = ("task_covariance", "Pw", "reduction_coef")


def add_tasks[F: FitRecord](fit: F, X: Any, y: Any, task: Any, sample_weight: Any, offset: Any, strength: float) -> F:
    """Implement `Fit.add_task`."""
    check_in_memory(X, task)
    check_index_alignment(X=X, y=y, task=task, sample_weight=sample_weight, offset=offset)
    if not (is_number(unwrap_value(strength)) and 0 < strength < inf):
        raise Error(f"strength must be a number above 0, got {strength!r}")
    outline = Outline(fit.spec)
    _check_model(fit.predictor, outline)
    data = fit.bind_rows(X, y, None, sample_weight, offset)
    _check_rows(data, fit.predictor)
    names, task_of_row = _learn_new_tasks(fit.predictor, task, len(data.Y))
    class_weight = outline.options.get("class_weight", "none")
    spec = parse(f"loss {outline.loss_call}\noption intercept=false, class_weight={class_weight}")
    precision = strength * _estimate_dispersion(fit)
    added = []
    for index, name in enumerate(names.tolist()):
        if not len(rows := np.flatnonzero((task_of_row == index) & (data.row_weights > 0))):
            raise Error(f"the task {name!r} has no known value of y in a row of positive weight")
        added.append(fit_new_task(spec, fit.predictor, data.take(rows), precision))
    tasks, sources = _arrange_outputs(data.target, names)
    note = f"added after the fit, and not part of its objective or row count: the tasks {format_list(names.tolist())}"
    return replace(
        fit,
        predictor=_merge_predictors([fit.predictor, *added], tasks, sources),
        feature_statistics=_merge_statistics(fit, data, added, sources),
        structure={key: value for key, value in fit.structure.items() if not key.startswith(_PER_OUTPUT_STRUCTURE)},
        notes=(*fit.notes, note),
    )


def _check_model(predictor: Predictor, outline: Outline) -> None:
    if predictor.target.tasks is None:
        raise Error("this model was fitted without tasks, so none can be added; fit it with task= or --task")
    if predictor.trained_mask.sum(axis=1).max() < 2:
        raise Error("the prior of a new task takes at least two fitted tasks, but this model has one")
    if requirements := outline.format_directives("require"):
        raise Error(f"a new task cannot be held to 'require {requirements[0]}'; fit the spec again on all the rows")


def _check_rows(data: Dataset, predictor: Predictor) -> None:
    target = data.target
    if target.classes is None:
        if np.isinf(data.Y).any():
            raise Error(f"y is infinite in row {np.argwhere(np.isinf(data.Y))[0, 0]}")
        check_targets(data, get_loss_type(predictor.loss))
        return
    is_unseen = (data.Y < 0).all(axis=1) if target.kind == "multiclass" else (data.Y == 0).any(axis=1)
    if is_unseen.any():
        classes = format_list(target.classes.tolist())
        raise Error(f"y in row {np.argmax(is_unseen)} is none of the model's classes, which are {classes}")


def _learn_new_tasks(predictor: Predictor, task: Any, row_count: int) -> tuple[np.ndarray, Index]:
    """Return the distinct names in `task`, and each row's index among them."""
    names, task_of_row = learn_levels(
        broadcast_tasks(task, row_count), "task", is_declared=is_declared_categorical(task)
    )
    if not len(names):
        raise Error("X needs at least one row of the new task")
    indices = predictor.target.encode_tasks(names)
    if len(known := names[(indices >= 0) & predictor.trained_mask.any(axis=0)[indices]]):
        raise Error(f"the model already has the tasks {format_list(known.tolist())}; pass only the rows of new tasks")
    return names, task_of_row


def _estimate_dispersion(fit: FitRecord) -> float:
    """Return the factor that the loss is a log-likelihood times: under the squared loss, the variance of the noise."""
    loss_type = get_loss_type(fit.predictor.loss)
    saturated_loss = 0.0 if loss_type.has_target_units else fit.saturated_loss
    if loss_type.classifies or loss_type.is_survival or saturated_loss is None:
        return 1.0
    # With the penalty included, this is the marginal likelihood estimate, which overfitting does not lower.
    return 2 * max(fit.objective - saturated_loss, 0.0) / np.count_nonzero(fit.predictor.trained_mask)


def _arrange_outputs(target: Target, names: np.ndarray) -> tuple[np.ndarray, Index]:
    """Return all tasks in sort order, and each output's index among the old outputs followed by each new task's."""
    assert target.tasks is not None
    # A task that had no known value is replaced.
    kept = np.setdiff1d(np.arange(target.task_count), target.encode_tasks(names))
    all_names = [*target.tasks[kept].tolist(), *names.tolist()]
    if any(isinstance(name, str) for name in all_names):
        all_names = [str(format_value(name)) for name in all_names]
    tasks = np.array(all_names)
    order = np.argsort(tasks)
    column_count = len(target.columns)
    output_count = column_count * target.task_count
    old_outputs = np.arange(output_count).reshape(column_count, -1)[:, kept]
    new_outputs = output_count + np.arange(len(names) * column_count).reshape(-1, column_count).T
    return tasks[order], np.hstack([old_outputs, new_outputs])[:, order].ravel()


def _merge_statistics(
    fit: FitRecord, data: Dataset, added: Sequence[Predictor], sources: Index
) -> FeatureStatistics | None:
    """Return the training statistics with the new outputs' importances, which only the new rows can give."""
    if (statistics := fit.feature_statistics) is None:
        return None
    X = fit.predictor.encode(data.X)
    coef = np.vstack([each.coef for each in added])
    features = {variable.name: variable.features for variable in fit.variables}
    importances = {
        name: np.r_[old, np.std(X[:, features[name]] @ coef[:, features[name]].T, axis=0)][sources]
        for name, old in statistics.importances.items()
    }
    return replace(statistics, importances=importances)


def _merge_predictors(parts: Sequence[Predictor], tasks: np.ndarray, sources: Index) -> Predictor:
    predictor = parts[0]

    def merge(arrays: Sequence[Array]) -> Array:
        return np.asarray(np.concatenate(arrays)[sources])

    baselines = [baseline for part in parts for baseline in part.baselines]
    return replace(
        predictor,
        target=replace(predictor.target, tasks=tasks),
        coef=merge([part.coef for part in parts]),
        intercept=merge([part.intercept for part in parts]),
        extras=tuple(
            (features, merge([part.extras[index][1] for part in parts]))
            for index, (features, _) in enumerate(predictor.extras)
        ),
        empty_outputs=tuple(np.flatnonzero(np.isin(sources, predictor.empty_outputs)).tolist()),
        baselines=tuple(baselines[source] for source in sources) if baselines else (),
    )
