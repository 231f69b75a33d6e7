"""Stratified folds over blocks of rows, from counts that the first pass collects.

As in memory, the units (rows, or groups of rows) are ordered by stratum, shuffled within it, and assigned to the folds
round-robin. A stratum is a class within a task. The only unit of a stratum is never held out.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from heapq import nsmallest

import numpy as np

from regdsl.common.errors import Error
from regdsl.data.dataset import Dataset
from regdsl.data.folds import compute_stratum_codes
from regdsl.data.target import factorize_levels
from regdsl_solvers.common.arrays import Index

# The stratum of a row without weight or known target, and the fold of a row that is never held out.
_NONE = -1
# This many groups of each stratum are assigned round-robin, and any others by their hash.
_MAX_LISTED_GROUPS = 200
# pandas' hash function takes a key of this many characters.
_HASH_KEY_LENGTH = 16


@dataclass(frozen=True, eq=False)
class RowUnits:
    """For each row of a block, its stratum and its unit."""

    strata: Index
    # The hash of the row's group, or else its rank in a random order of the block's rows of its stratum.
    units: Index
    is_grouped: bool

    @classmethod
    def from_block(cls, data: Dataset, groups: np.ndarray | None, seed: int, block_index: int) -> RowUnits:
        strata = np.where(data.row_weights > 0, compute_stratum_codes(data), _NONE)
        if groups is not None:
            return cls(strata, _hash_groups(groups, seed), is_grouped=True)
        order = np.lexsort((np.random.default_rng([seed, block_index]).random(len(strata)), strata))
        ranks = np.empty(len(strata), dtype=np.intp)
        ranks[order] = np.arange(len(strata)) - np.searchsorted(strata[order], strata[order])
        return cls(strata, ranks, is_grouped=False)


def _hash_groups(groups: np.ndarray, seed: int) -> Index:
    """Return a nonnegative hash of each value, which is the same for 1 and 1.0: blocks may differ in dtype."""
    from pandas.util import hash_array

    levels, codes = factorize_levels(groups, "groups")
    names = [str(int(level) if isinstance(level, float) and level.is_integer() else level) for level in levels.tolist()]
    hash_key = str(seed).zfill(_HASH_KEY_LENGTH)[-_HASH_KEY_LENGTH:]
    hashes = hash_array(np.array(names, dtype=object), hash_key=hash_key)
    return np.asarray(hashes >> np.uint64(1), dtype=np.intp)[codes]


@dataclass(frozen=True, eq=False)
class UnitCounts:
    """What fold assignment needs to know of some blocks. One of the fields is empty."""

    # By stratum and block index.
    row_counts: Counter[tuple[int, int]]
    # By stratum, the smallest group hashes.
    groups: dict[int, list[int]]

    @classmethod
    def from_units(cls, rows: RowUnits, block_index: int) -> UnitCounts:
        strata = [stratum for stratum in np.unique(rows.strata).tolist() if stratum != _NONE]
        if not rows.is_grouped:
            counts = np.bincount(rows.strata[rows.strata != _NONE])
            return cls(Counter({(stratum, block_index): int(counts[stratum]) for stratum in strata}), {})
        groups = {stratum: np.unique(rows.units[rows.strata == stratum]) for stratum in strata}
        return cls(Counter(), {stratum: hashes[:_MAX_LISTED_GROUPS].tolist() for stratum, hashes in groups.items()})

    def __add__(self, other: UnitCounts) -> UnitCounts:
        groups = {
            stratum: nsmallest(_MAX_LISTED_GROUPS, {*self.groups.get(stratum, ()), *other.groups.get(stratum, ())})
            for stratum in self.groups | other.groups
        }
        return UnitCounts(self.row_counts + other.row_counts, groups)


# Returns the index of the fold that holds out each row of one block, or -1.
type FoldFunction = Callable[[RowUnits], Index]


def assign_folds(counts: UnitCounts, block_count: int, fold_count: int) -> tuple[list[FoldFunction], int]:
    """Return a function for each block, and the number of folds: `fold_count`, or fewer so that none is empty."""
    if counts.groups:
        held_out = _order_held_out_groups(counts.groups)
        fold_count = _limit_fold_count(fold_count, len(held_out))
        folds = {group: _NONE for groups in counts.groups.values() for group in groups}
        folds |= {group: rank % fold_count for rank, group in enumerate(held_out)}
        hashes, fold_indices = np.array(sorted(folds.items())).T
        return [partial(_get_group_folds, hashes, fold_indices, fold_count)] * block_count, fold_count
    stratum_sizes = Counter[int]()
    for (stratum, _), count in counts.row_counts.items():
        stratum_sizes[stratum] += count
    # The position of each block's first row of each stratum in the round-robin order.
    offsets = np.full((block_count, max(stratum_sizes) + 1), _NONE)
    row_count = 0
    for (stratum, block_index), count in sorted(counts.row_counts.items()):
        if stratum_sizes[stratum] > 1:
            offsets[block_index, stratum] = row_count
            row_count += count
    fold_count = _limit_fold_count(fold_count, row_count)
    return [partial(_get_row_folds, block_offsets, fold_count) for block_offsets in offsets], fold_count


def _order_held_out_groups(groups_by_stratum: dict[int, list[int]]) -> list[int]:
    """Return the groups that may be held out, ordered by their rarest stratum."""
    may_hold_out: dict[int, bool] = {}
    for _, groups in sorted(groups_by_stratum.items(), key=lambda item: (len(item[1]), item[0])):
        for group in groups:
            may_hold_out.setdefault(group, len(groups) > 1)
    # If each group is a task or class of its own, all of them are held out.
    return [group for group, is_allowed in may_hold_out.items() if is_allowed] or list(may_hold_out)


def _limit_fold_count(fold_count: int, unit_count: int) -> int:
    if unit_count < 2:
        raise Error("there are too few rows, or groups of rows, to tune by cross-validation; give each term a strength")
    return min(fold_count, unit_count)


def _get_row_folds(offsets: Index, fold_count: int, rows: RowUnits) -> Index:
    row_offsets = np.where(rows.strata == _NONE, _NONE, offsets[rows.strata])
    return np.where(row_offsets == _NONE, _NONE, (row_offsets + rows.units) % fold_count)


def _get_group_folds(hashes: Index, fold_indices: Index, fold_count: int, rows: RowUnits) -> Index:
    """`hashes` is sorted, and `fold_indices` has the fold of each."""
    positions = np.minimum(np.searchsorted(hashes, rows.units), len(hashes) - 1)
    folds = np.where(hashes[positions] == rows.units, fold_indices[positions], rows.units % fold_count)
    return np.where(rows.strata == _NONE, _NONE, folds)
