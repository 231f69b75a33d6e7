"""Learns the classes, the tasks and the schema of all blocks, by the in-memory rules applied to merged value counts.

Each takes one pass over its own columns only.
"""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from regdsl.common.errors import Error
from regdsl.common.predicates import is_distributed
from regdsl.data.frames import Columns, TableSummary, convert_frame, is_declared_categorical, split_labels
from regdsl.data.frames.levels import merge_variants
from regdsl.data.frames.summary import ColumnSummary
from regdsl.data.target import Target, factorize_levels, is_unknown
from regdsl.distributed.blocks import create_tasks, get_row_blocks, reduce_tasks
from regdsl.language.spec import Spec
from regdsl.training.binding import bind_data, get_loss_name
from regdsl_solvers.common.arrays import Array
from regdsl_solvers.objective.losses import get_loss_type

_MAX_LEVELS = 10_000

# The distinct known values in sort order, and the number of occurrences of each.
type ValueCounts = tuple[np.ndarray, Array]


def learn_target(spec: Spec, y: Any, task: Any) -> Target:
    """Return the target that `bind_data` gives for one row of each class, with the tasks of `task`."""
    shape = y.shape if is_distributed(y) else np.shape(y)
    if len(shape) not in (1, 2):
        raise Error(f"y must have one value or row for each of X's rows, got {len(shape)} axes")
    classifies = get_loss_type(get_loss_name(spec)).classifies
    levels = _learn_levels(y, "y") if classifies else np.ones(1)  # every loss accepts the target 1
    examples: Any = levels if len(shape) == 1 else np.repeat(levels[:, None], shape[1], axis=1)
    if classifies and _is_declared(y):
        import pandas as pd

        examples = (pd.Series if len(shape) == 1 else pd.DataFrame)(examples).astype("category")
    target = bind_data(replace(spec, rules=()), np.zeros((len(levels), 1)), examples).target
    if target.is_matrix and hasattr(y, "columns"):
        target = replace(target, columns=tuple(map(str, y.columns)))
    return replace(target, tasks=None if task is None else _learn_levels(task, "task"))


def _is_declared(values: Any) -> bool:
    return is_declared_categorical(values._meta if is_distributed(values) else values)


def _learn_levels(values: Any, name: str) -> np.ndarray:
    value_counts: ValueCounts | None
    if is_distributed(values):
        tasks = create_tasks(partial(_count_values, name), "levels", get_row_blocks(values))
        value_counts = reduce_tasks(tasks, partial(_merge_counts, name))
    else:
        value_counts = _count_values(name, 0, values)
    if value_counts is None:
        raise Error(f"{name} has no known value")
    levels, counts = value_counts
    if _is_declared(values) or not isinstance(levels[0], str):
        return levels
    spellings = merge_variants(dict(zip(levels.tolist(), counts.astype(int).tolist(), strict=True)), name)
    return levels[[spellings[level] == level for level in levels.tolist()]]


def _count_values(name: str, _block_index: int, block: Any) -> ValueCounts | None:
    values = split_labels(block)[0]
    known = values[~is_unknown(values)]
    return _merge_counts(name, (known, np.ones(len(known)))) if len(known) else None


def _merge_counts(name: str, *parts: ValueCounts) -> ValueCounts:
    values, counts = map(np.concatenate, zip(*parts, strict=True))
    levels, codes = factorize_levels(values, name)
    if len(levels) > _MAX_LEVELS:
        advice = "; for numbers use 'loss squared'" if name == "y" else ""
        raise Error(f"{name} has more than {_MAX_LEVELS:,} distinct values{advice}")
    return levels, np.bincount(codes, counts).astype(float)


def learn_columns(X: Any) -> Columns | None:
    """Return the schema of a Dask frame, or None for an array. Columns of plain numbers are not read."""
    if not hasattr(X, "columns"):
        return None
    numeric = X.select_dtypes(["number", "bool"])
    # Dask's sample rows suffice to tell which numeric columns have a summary, such as possible identifiers.
    summarized = TableSummary.from_table(convert_frame(numeric._meta_nonempty, "X")).columns
    examined = [column for column in X.columns if column not in numeric.columns or str(column) in summarized]
    summary = None
    if examined:
        summary = reduce_tasks(create_tasks(_summarize_block, "levels", get_row_blocks(X[examined])), _merge_summaries)
    return Columns.from_summary(TableSummary("X", tuple(map(str, X.columns)), summary.columns if summary else {}))


def _summarize_block(block_index: int, block: Any) -> TableSummary | None:
    if not len(block):
        return None
    return _limit_summary(TableSummary.from_table(convert_frame(block, f"block {block_index} of X")))


def _merge_summaries(left: TableSummary, right: TableSummary) -> TableSummary:
    return _limit_summary(left.merge(right))


def _limit_summary(summary: TableSummary) -> TableSummary:
    return replace(summary, columns={name: _limit_counts(name, column) for name, column in summary.columns.items()})


def _limit_counts(name: str, column: ColumnSummary) -> ColumnSummary:
    """Keep the value counts of a column from growing with the number of rows."""
    if len(column.counts) <= _MAX_LEVELS or column.find_exclusion_reason(name):
        return column
    if column.is_categorical:
        raise Error(f"column {name!r} has more than {_MAX_LEVELS:,} categories; if it holds ids or text, drop it")
    # One repeated value proves that a numeric column is not an identifier.
    return replace(column, counts=Counter(dict(column.counts.most_common(1))))
