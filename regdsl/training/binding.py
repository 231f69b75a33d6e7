"""Reads the user's rows as a spec's loss and rules require."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from regdsl.common.errors import Error
from regdsl.common.predicates import check_in_memory
from regdsl.data.dataset import Dataset
from regdsl.data.frames import Encoded, split_features
from regdsl.data.frames.dataframes import check_index_alignment
from regdsl.data.survival import check_events, encode_survival
from regdsl.labels.enforcement import fill_implied
from regdsl.language.nodes import unwrap_value
from regdsl.language.spec import Spec
from regdsl.training.encoding import learn_columns
from regdsl_solvers.objective.losses import Loss, get_loss_type


def get_loss_name(spec: Spec) -> str:
    if not isinstance(spec, Spec):
        raise Error(f"expected a Spec, got a {type(spec).__name__}; make one with parse, read or Spec()")
    if spec.loss_call is None:
        raise Error("the spec has no loss; add one, such as .loss(regdsl.squared)")
    return str(unwrap_value(spec.loss_call).name)


def bind_features(spec: Spec, X: Any) -> Encoded:
    """Return X as the inputs of the spec's encoders, with the schema of a frame."""
    return Encoded(*split_features(X, partial(learn_columns, spec.features)))


def bind_data(spec: Spec, X: Any, y: Any, **per_row: Any) -> Dataset:
    """Return the validated rows, with the labels that the spec's rules imply."""
    check_in_memory(X, y, *per_row.values())
    loss_type = get_loss_type(get_loss_name(spec))
    check_index_alignment(X=X, y=y, **per_row)
    if loss_type.is_survival:
        y = encode_survival(y)
    data = Dataset.from_inputs(
        bind_features(spec, X), y, classifies=loss_type.classifies, assume_classes=bool(spec.rules),
        allows_missing=bool(spec.features), **per_row,
    )  # fmt: skip
    if loss_type.is_survival:
        check_events(data)
        data = replace(data, target=replace(data.target, kind="survival"))
    check_targets(data, loss_type)
    if spec.options["class_weight"] != "none":
        _check_class_weight(spec, loss_type)
    if spec.rules:
        data = fill_implied(spec.rules, data)
    if data.target.classes is not None and (spec.rules or not data.weights.all()):
        _check_two_classes(data)
    return _expand_classes(data, loss_type) if loss_type.couples_outputs else data


def check_targets(data: Dataset, loss_type: type[Loss]) -> None:
    """Raise an `Error` that names the first value of Y outside the loss's domain."""
    if (is_invalid := loss_type.find_invalid_targets(data.Y)).any():
        row, column = np.argwhere(is_invalid)[0]
        location = f"row {row}, column {data.target.columns[column]!r}" if data.target.is_matrix else f"row {row}"
        raise Error(f"{loss_type.target_requirement} in {location}")


def _check_class_weight(spec: Spec, loss_type: type[Loss]) -> None:
    if not loss_type.classifies:
        raise Error(f"class_weight needs a loss of classes, such as logistic, got the {get_loss_name(spec)} loss")
    if spec.output_call is not None:
        raise Error("an output code calibrates its labels to their true frequencies, so it takes no class_weight")


def _check_two_classes(data: Dataset) -> None:
    weighted = data.Y[data.weights > 0]
    axis = None if data.target.kind == "multilabel" else 0
    if not np.any((weighted > 0).any(axis=axis) & (weighted < 0).any(axis=axis)):
        raise Error("the rows of positive weight hold only one class; a classifier needs two or more classes")


def _expand_classes(data: Dataset, loss_type: type[Loss]) -> Dataset:
    """Return the rows with one column of Y per class, even if there are only two classes."""
    target = data.target
    if target.kind == "multilabel":
        raise Error(f"the {loss_type.name} loss takes one class a row; for a matrix of labels use 'loss logistic'")
    if target.kind != "binary":
        return data
    assert target.classes is not None
    return replace(
        data,
        Y=np.hstack([-data.Y, data.Y]),
        target=replace(target, kind="multiclass", columns=tuple(target.classes.tolist())),
        offset=None if data.offset is None else np.hstack([np.zeros_like(data.offset), data.offset]),
    )
