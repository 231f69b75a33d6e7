"""What is predicted: classes, labels or numbers, in one or several tasks."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from regdsl.common.errors import Error
from regdsl.common.records import stored
from regdsl.data.frames.levels import LevelIndex, merge_variants
from regdsl.data.frames.text_column import TextColumn, format_value, is_unknown
from regdsl_solvers.common.arrays import Array, Index

__all__ = ["Target", "convert_to_float", "describe_target", "factorize_levels", "is_unknown", "learn_levels"]

_MAX_LISTED_CLASSES = 6

type TargetFamily = Literal["classes", "numbers", "survival times"]


@stored("target", absent={"has_exact_levels": True})
@dataclass(frozen=True, eq=False)
class Target:
    """Y has one column for each of `columns`, and there is one output for each column and task, column by column.

    `kind` is "regression", "binary" (one ±1 column), "multiclass" (one per class) or "multilabel" (one per label),
    or "survival" (one column of signed times).
    """

    kind: str
    columns: tuple[Hashable, ...]
    # Whether y was a matrix.
    is_matrix: bool = False
    # In sort order. Under "multilabel", the negative and the positive value.
    classes: np.ndarray | None = None
    tasks: np.ndarray | None = None
    # Whether only a task's exact spelling matches it, as in model files of format 1.
    has_exact_levels: bool = False

    @property
    def family(self) -> TargetFamily:
        return "survival times" if self.kind == "survival" else "numbers" if self.classes is None else "classes"

    @property
    def task_count(self) -> int:
        return 1 if self.tasks is None else len(self.tasks)

    @property
    def outputs(self) -> list[Hashable]:
        """The name of each row of W."""
        if self.tasks is None:
            return list(self.columns)
        tasks = self.tasks.tolist()
        return tasks if len(self.columns) == 1 else [(column, task) for column in self.columns for task in tasks]

    @property
    def is_single(self) -> bool:
        return len(self.columns) == 1 and not self.is_matrix and self.tasks is None

    def encode(self, y: np.ndarray) -> Array:
        """Return y as columns of numbers, with NaN where unknown. A class that training did not see matches none."""
        shape = (len(y), len(self.columns))
        unknown_mask = is_unknown(y)
        if self.classes is None:
            return convert_to_float(np.where(unknown_mask, np.nan, y) if y.dtype.hasobject else y, "y").reshape(shape)
        codes = self.encode_classes(y.ravel())
        if self.kind == "multiclass":
            Y = np.where(codes[:, None] == np.arange(len(self.classes)), 1.0, -1.0)
        else:
            Y = np.array([-1.0, 1.0, 0.0])[codes]
        Y[unknown_mask.ravel()] = np.nan
        return Y.reshape(shape)

    def encode_classes(self, values: np.ndarray) -> Index:
        """Return each value's index in `classes`, or -1 if it is unknown or matches none."""
        assert self.classes is not None
        if values.dtype.kind in "biuf" and self.classes.dtype.kind in "biuf":
            indices = np.searchsorted(self.classes, values).clip(max=len(self.classes) - 1)
            return np.where(self.classes[indices] == values, indices, -1)
        return _create_level_index(self.classes).encode(TextColumn.from_array(values))

    def encode_tasks(self, task: np.ndarray) -> Index:
        """Return each row's index in `tasks`, or -1 for a task that training did not see."""
        _check_known(task, "task")
        return self._task_index.encode(TextColumn.from_array(task)).astype(np.intp)

    @cached_property
    def _task_index(self) -> LevelIndex:
        assert self.tasks is not None
        return _create_level_index(self.tasks, is_exact=self.has_exact_levels)


def _create_level_index(levels: np.ndarray, *, is_exact: bool = False) -> LevelIndex:
    return LevelIndex([str(format_value(level)) for level in levels], is_exact=is_exact)


def convert_to_float(values: Any, name: str, advice: str = "") -> Array:
    """Return `values` as float64, with NaN for masked entries. `name` and `advice` go into an error's message."""
    try:
        array = np.asarray(values)
        if array.dtype.kind not in "cMm":
            numbers = array.astype(float, copy=False)
            return np.where(values.mask, np.nan, numbers) if isinstance(values, np.ma.MaskedArray) else numbers
    except (ValueError, TypeError, OverflowError) as error:
        raise Error(f"{name} must hold numbers: {error!s:.100}{advice}") from None
    raise Error(f"{name} must hold real numbers, not {array.dtype}")


def _check_known(values: np.ndarray, name: str) -> None:
    if (unknown_mask := is_unknown(values)).any():
        raise Error(f"{name} is missing in row {np.argmax(unknown_mask)}")


def factorize_levels(values: np.ndarray, name: str) -> tuple[np.ndarray, Index]:
    """Return the distinct values in sort order, and each row's index among them."""
    _check_known(values, name)
    if values.dtype == np.dtype("datetime64[ns]"):
        values = values.astype("datetime64[us]")  # `tolist` would give nanoseconds as integers
    try:
        return np.unique(values, return_inverse=True)
    except TypeError:
        raise Error(f"{name} mixes values that cannot be sorted together, such as numbers and text") from None


def learn_levels(values: np.ndarray, name: str, *, is_declared: bool = False) -> tuple[np.ndarray, Index]:
    """`factorize_levels`, with strings that differ only by case or space merged unless they are declared."""
    levels, codes = factorize_levels(values, name)
    if is_declared or not len(levels) or not isinstance(levels[0], str):
        return levels, codes
    spellings = merge_variants(dict(zip(levels.tolist(), np.bincount(codes).tolist(), strict=True)), name)
    respelled = np.array([spellings[level] for level in levels.tolist()], dtype=levels.dtype)
    merged_levels, merged_codes = np.unique(respelled, return_inverse=True)
    return merged_levels, merged_codes[codes]


def describe_target(
    y: np.ndarray, names: tuple[str, ...] | None, tasks: np.ndarray | None, *, classifies: bool,
    assume_classes: bool = False, is_declared: bool = False,
) -> Target:  # fmt: skip
    """Return the target of y, whose column names are `names`. See `Dataset.from_inputs` and `learn_levels`."""
    is_matrix = y.ndim == 2
    columns: tuple[Hashable, ...] = (names or tuple(range(y.shape[1]))) if is_matrix else (0,)
    if not classifies:
        return Target("regression", columns, is_matrix, None, tasks)
    classes = learn_levels(y[~is_unknown(y)], "y", is_declared=is_declared)[0]
    if classes.dtype.kind == "f" and (np.isinf(classes).any() or (len(classes) > 2 and (classes % 1).any())):
        raise Error("y holds continuous values or infinity, but the loss needs classes; for numbers use 'loss squared'")
    if is_matrix and assume_classes and classes.tolist() in ([0], [1]):
        classes = np.array([0, 1], dtype=classes.dtype)
    if len(classes) < 2:
        found = f"only one class, {classes.tolist()[0]!r}" if len(classes) else "no known value"
        raise Error(f"y has {found}; a classifier needs two or more classes")
    if len(classes) == 2:
        return Target("multilabel" if is_matrix else "binary", columns, is_matrix, classes, tasks)
    if len(columns) > 1:
        listed = classes[:_MAX_LISTED_CLASSES].tolist()
        raise Error(f"a matrix of labels holds two values, such as 0 and 1, but y has {listed}")
    return Target("multiclass", tuple(classes.tolist()), False, classes, tasks)
