"""Splits rows into training and held-out parts."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from regdsl.common.errors import Error
from regdsl.data.dataset import Dataset, hash_rows
from regdsl_solvers.common.arrays import Index, Mask
from regdsl_solvers.linalg.operators import label_components

Fold = tuple[Index, Index]


def make_folds(
    data: Dataset, count: int, seed: int, cv: Any = None, split: str = "shuffled",
    purpose: str = "to tune by cross-validation; give each term a strength",
) -> list[Fold]:  # fmt: skip
    """`cv` may be a number of folds, a scikit-learn splitter, or pairs of training and held-out rows.

    Unless `cv` gives the rows, `split` is "shuffled", for stratified folds, or "forward". `purpose` ends the error
    message for too few rows.
    """
    if cv is not None and not isinstance(cv, int | np.integer):
        return _convert_given_folds(data, cv)
    if (count := count if cv is None else int(cv)) < 2:
        raise Error(f"cv needs at least 2 folds, got {count}")
    usable = data.row_weights > 0
    create_folds = _create_forward_folds if split == "forward" else partial(_create_shuffled_folds, seed=seed)
    if not (folds := create_folds(data, usable, count)):
        raise Error(f"there are too few rows (n_samples = {len(data.Y)}), or groups of rows, {purpose}")
    return folds


def _create_forward_folds(data: Dataset, usable: Mask, count: int) -> list[Fold]:
    """Cut each task's rows into count + 1 consecutive chunks, and validate each but the first on the rows before it.

    A group belongs to the chunk of its first row.
    """
    chunks = np.full(len(usable), -1)
    for task in range(data.target.task_count):
        rows = np.flatnonzero(usable if data.task is None else usable & (data.task == task))
        first_rows = np.arange(len(rows)) if data.groups is None else _find_first_equal(data.groups[rows])
        distinct, positions = np.unique(first_rows, return_inverse=True)
        chunk_size = max(len(distinct) // (count + 1), 1)
        chunks[rows] = np.maximum(count - (len(distinct) - 1 - positions) // chunk_size, 0) * (positions > 0)
    task_of_row = np.zeros(len(usable), dtype=np.intp) if data.task is None else data.task
    folds: list[Fold] = []
    for chunk in range(1, count + 1):
        validation_rows = np.flatnonzero(chunks == chunk)
        is_training = chunks < chunk
        starts = np.full(data.target.task_count, len(usable))
        np.minimum.at(starts, task_of_row[validation_rows], validation_rows)
        is_training &= np.arange(len(usable)) < starts[task_of_row]
        if len(validation_rows):
            folds.append((np.flatnonzero(is_training), validation_rows))
    return folds


def _create_shuffled_folds(data: Dataset, usable: Mask, count: int, seed: int) -> list[Fold]:
    units = _find_units(data)
    strata = find_strata(data)
    # A unit goes with its rarest stratum, and stays in training if no other unit has that stratum.
    links = np.unique(strata[usable] * len(units) + units[usable])
    link_strata, link_units = np.divmod(links, len(units))
    unit_counts = np.bincount(link_strata)
    by_rarity = np.lexsort((unit_counts[link_strata], link_units))
    present, first = np.unique(link_units[by_rarity], return_index=True)
    stratum = link_strata[by_rarity][first]
    splittable = (unit_counts[stratum] > 1) | (data.target.classes is None and data.task is None)
    if not splittable.any() and len(present) > 1 and data.groups is not None:
        splittable[:] = True
    if np.count_nonzero(splittable) < 2:
        return []
    present = present[splittable]
    stratum = stratum[splittable]
    shuffled_units = present[np.lexsort((np.random.default_rng(seed).random(len(present)), stratum))]
    fold_by_unit = np.full(len(units), -1)
    fold_by_unit[shuffled_units] = np.arange(len(shuffled_units)) % count
    fold = np.where(usable, fold_by_unit[units], -1)
    return [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(min(count, len(shuffled_units)))]


def compute_stratum_codes(data: Dataset) -> Index:
    """Return a code for each row's class or event within its task. Of several labels, the rarest in `data` counts."""
    codes = np.zeros(len(data.Y), dtype=np.intp)
    if data.target.classes is not None:
        is_positive = data.Y > 0
        frequencies = np.where(is_positive, is_positive.sum(axis=0), len(codes) + 1)
        codes = np.where(is_positive.any(axis=1), frequencies.argmin(axis=1) + 1, 0)
    elif data.target.kind == "survival":
        codes[data.Y[:, 0] > 0] = 1
    return codes if data.task is None else codes * data.target.task_count + data.task


def find_strata(data: Dataset) -> Index:
    codes = compute_stratum_codes(data)
    return codes if data.task is None else np.unique(codes, return_inverse=True)[1]


def _find_units(data: Dataset) -> Index:
    """Return a label shared by the rows that must share a fold: a group, or copies of a row under several tasks."""
    rows = np.arange(len(data.Y))
    if data.task is None:
        return rows if data.groups is None else data.groups
    same = np.unique(hash_rows(data.X), return_inverse=True)[1]
    # Coarse features repeat by chance too, so the k-th occurrence in one task goes only with the k-th in the others.
    order = np.argsort(key := same * data.target.task_count + data.task, kind="stable")
    occurrence = np.empty(len(rows), dtype=np.intp)
    occurrence[order] = rows - np.searchsorted(key[order], key[order])
    partners = _find_first_equal(same * len(rows) + occurrence)
    if data.groups is None:
        return partners
    return label_components(np.r_[rows, rows], np.r_[partners, _find_first_equal(data.groups)], len(rows))


def _find_first_equal(keys: Index) -> Index:
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return np.asarray(first[inverse])


def _convert_given_folds(data: Dataset, cv: Any) -> list[Fold]:
    rows = np.arange(len(data.Y))
    try:
        if hasattr(cv, "split") and not isinstance(cv, str):
            labels = data.Y.argmax(axis=1) if data.target.kind == "multiclass" else np.nan_to_num(data.Y).squeeze()
            cv = cv.split(data.X, labels, *([] if data.groups is None else [data.groups]))
        if not isinstance(cv, Iterable):
            raise TypeError(f"got a {type(cv).__name__}")
        folds: list[Fold] = [(rows[np.asarray(train)], rows[np.asarray(test)]) for train, test in cv]
    except (TypeError, ValueError, IndexError) as error:
        raise Error(f"cv must be a number, a splitter, or pairs of training and held-out rows: {error}") from None
    if not folds or not all(data.weights[train].any() and len(test) for train, test in folds):
        raise Error("cv must give at least one split, each with training rows and held-out rows")
    return folds
