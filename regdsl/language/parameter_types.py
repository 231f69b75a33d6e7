"""The types of parameters that take plain values, as annotations."""

from dataclasses import replace
from math import inf
from typing import Annotated, Any

import numpy as np
import scipy.sparse as sp

from regdsl.common.errors import Error
from regdsl.data.variables import Selection
from regdsl.language.nodes import is_number
from regdsl.language.registry import COLUMNS, ParameterType, is_list
from regdsl_solvers.common.arrays import AnyMatrix, Array

# Keeps a size or index, and the sum of two, within int64.
_INTEGER_LIMIT = 2**62


def is_array(value: Any, ndim: int) -> bool:
    """Return whether `value` is a non-empty numeric array, frame or nested tuple with `ndim` axes."""
    if sp.issparse(value):
        return bool(ndim == 2 == value.ndim and value.dtype.kind in "biuf" and min(value.shape) > 0)
    if not (isinstance(value, tuple) or hasattr(value, "__array__")):
        return False
    try:
        array = np.asarray(value)
    except ValueError:  # rows of different lengths
        return False
    return array.ndim == ndim and array.dtype.kind in "biuf" and array.size > 0


def to_finite_array(value: Any) -> AnyMatrix:
    array = sp.csr_array(value, dtype=float, copy=True) if sp.issparse(value) else np.asarray(value, dtype=float)
    if not np.isfinite(array.data if sp.issparse(array) else array).all():
        entries = sp.coo_array(array)
        first_invalid = np.argmin(np.isfinite(entries.data))
        raise Error(f"the array contains NaN or infinity at {[int(axis[first_invalid]) for axis in entries.coords]}")
    return array


def is_integer(value: Any, minimum: int) -> bool:
    return is_number(value) and minimum <= value < _INTEGER_LIMIT and value == int(value)


def is_feature_list(value: Any) -> bool:
    return is_list(value) and all(isinstance(item, str | int | np.integer | np.bool_) for item in value)


def create_choice_type(*choices: str) -> ParameterType:
    return ParameterType(" or ".join(choices), choices=choices)


STRENGTH = ParameterType("a number of at least 0", lambda value: is_number(value) and 0 <= value < inf)
POSITIVE = ParameterType("a number above 0", lambda value: is_number(value) and 0 < value < inf)
COUNT = ParameterType("an integer of at least 1", lambda value: is_integer(value, 1), int)
FLAG = ParameterType("true or false", lambda value: isinstance(value, bool))
_VECTOR = ParameterType("a list of numbers", lambda value: is_array(value, 1), to_finite_array, symbol="c")

ColumnList = Annotated[Selection, COLUMNS]
Count = Annotated[int, COUNT]
Flag = Annotated[bool, FLAG]
Text = Annotated[str, ParameterType("a string in quotes", lambda value: isinstance(value, str))]
Real = Annotated[float, ParameterType("a finite number", lambda value: is_number(value) and abs(value) < inf)]
NonNegative = Annotated[float, STRENGTH]
Positive = Annotated[float, POSITIVE]
Fraction = Annotated[float, ParameterType("a number between 0 and 1", lambda value: is_number(value) and 0 < value < 1)]
Proportion = Annotated[float, ParameterType("a number from 0 to 1", lambda value: is_number(value) and 0 <= value <= 1)]
FeatureWeights = Annotated[Array, replace(_VECTOR, labels="features")]
GroupWeights = Annotated[Array, replace(_VECTOR, labels="variables")]
OutputWeights = Annotated[Array, replace(_VECTOR, labels="outputs")]
Matrix = Annotated[
    AnyMatrix,
    ParameterType("a matrix", lambda value: is_array(value, 2), to_finite_array, symbol="A", labels="features"),
]
Features = Annotated[
    Any, ParameterType("a list of column numbers or names", is_feature_list, symbol="features", labels="features")
]
