"""Semantic equality of specs, which ignores the names of values and how arguments are passed."""

from typing import Any

import numpy as np
import scipy.sparse as sp

from regdsl.common.predicates import is_graph
from regdsl.language.contents import SpecContents
from regdsl.language.labeled_inputs import get_labels
from regdsl.language.nodes import Call, Tune, unwrap_value
from regdsl.language.registry import ParameterType, get_definition


def are_equivalent(left: SpecContents, right: SpecContents) -> bool:
    return (left.rules, left.options) == (right.rules, right.options) and _are_values_equal(
        _normalize_spec(left), _normalize_spec(right)
    )


def _normalize_spec(spec: SpecContents) -> tuple[object, ...]:
    # Hyperparameters are compared by index, so one that is used twice differs from two with equal candidates.
    indices = {hyperparameter.tune: index for index, hyperparameter in enumerate(spec.hyperparameters)}

    def normalize_value(value: object, parameter_type: ParameterType) -> object:
        value = unwrap_value(value)
        if isinstance(value, Tune):
            return Tune, indices[value]
        if not isinstance(value, Call):
            return value
        definition = get_definition(value, parameter_type)
        arguments = []
        for name, argument in definition.bind(value).items():
            parameter = definition.signature.parameters[name]
            is_variadic = parameter.kind == parameter.VAR_POSITIONAL
            arguments.append(
                tuple(
                    normalize_value(item, definition.get_parameter_type(name))
                    for item in (argument if is_variadic else [argument])
                )
            )
        return parameter_type.category, value.name, tuple(arguments)

    return (
        tuple(penalty.strength for penalty in spec.penalties),
        tuple((hyperparameter.tune.candidates, hyperparameter.penalties) for hyperparameter in spec.hyperparameters),
        tuple(normalize_value(call, parameter_type) for call, parameter_type in spec.iter_calls()),
    )


def _are_values_equal(left: Any, right: Any) -> bool:
    if left is right:
        return True
    if isinstance(left, tuple | list) and isinstance(right, tuple | list):
        return len(left) == len(right) and all(map(_are_values_equal, left, right, strict=False))
    if sp.issparse(left) or sp.issparse(right):
        return sp.issparse(left) and sp.issparse(right) and left.shape == right.shape and not (left != right).nnz
    if is_graph(left) and is_graph(right):
        return bool(left.adj == right.adj)
    if hasattr(left, "get_params") and type(left) is type(right):  # scikit-learn's transformers
        return _are_values_equal(list(left.get_params(deep=False).items()), list(right.get_params(deep=False).items()))
    if hasattr(left, "__array__") or hasattr(right, "__array__"):
        labels = get_labels(left), get_labels(right)
        return (labels[0] == labels[1] or not all(labels)) and np.array_equal(left, right)
    return bool(left == right)
