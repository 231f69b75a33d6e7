"""Chooses the rows that stay labeled at each point of a learning curve."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from regdsl.common.errors import Error
from regdsl.data.dataset import Dataset
from regdsl.data.folds import find_strata
from regdsl.language.nodes import unwrap_value
from regdsl.language.parameter_types import is_integer
from regdsl_solvers.common.arrays import Index

_MIN_DEFAULT_LABEL_COUNT = 10
_MAX_DEFAULT_POINT_COUNT = 6
# Tuning needs this many rows of a stratum: one to train on, and one to hold out.
_MIN_STRATUM_SIZE = 2


def select_label_counts(learning_curve: Any, data: Dataset, available_count: int) -> list[int]:
    """Return the increasing numbers of labels to try before all `available_count`. By default each doubles the last."""
    if not isinstance(learning_curve, Iterable) and isinstance(unwrap_value(learning_curve), bool):
        if not learning_curve:
            return []
        stratum_count = len(np.unique(find_strata(data)[data.row_weights > 0]))
        min_count = max(_MIN_DEFAULT_LABEL_COUNT, _MIN_STRATUM_SIZE * stratum_count)
        if available_count < 2 * min_count:
            raise Error(f"a learning curve needs {2 * min_count} labeled training rows a fold, got {available_count}")
        counts = available_count >> np.arange(_MAX_DEFAULT_POINT_COUNT - 1, 0, -1)
        return [int(count) for count in counts if count >= min_count]
    given: list[Any] = list(map(unwrap_value, learning_curve)) if isinstance(learning_curve, Iterable) else [None]
    if not all(is_integer(count, 2) and count < available_count for count in given):
        raise Error(
            f"learning_curve must be True, or a list of label counts from 2 to {available_count - 1} (a fold trains on "
            f"{available_count} labeled rows), got {learning_curve!r}"
        )
    return sorted(set(map(int, given)))


def order_labeled_rows(data: Dataset, rows: Index, rng: np.random.Generator) -> Index:
    """Return the labeled ones among `rows` in a random order, every prefix of which is a stratified sample."""
    rows = rng.permutation(rows[data.row_weights[rows] > 0])
    strata = find_strata(data)[rows]
    order = np.argsort(strata, kind="stable")
    ranks = np.empty(len(rows))
    ranks[order] = np.arange(len(rows)) - np.searchsorted(strata[order], strata[order])
    quantiles = (ranks + 0.5) / np.bincount(strata)[strata]
    return rows[np.lexsort((quantiles, np.minimum(ranks, _MIN_STRATUM_SIZE)))]


def hide_labels(data: Dataset, rows: Index) -> Dataset:
    """Return `data` with `rows` unlabeled. They stay, since an unsupervised reduction can still learn from them."""
    Y = data.Y.copy()
    Y[rows] = np.nan
    return replace(data, Y=Y)
