"""Folds over blocks are stratified, never empty, and keep groups together."""

import dask.array as da
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import regdsl as rd
from regdsl.distributed.folds import assign_folds
from regdsl.distributed.training import ClusterTrainer
from regdsl.training.trainer import Settings

pytestmark = pytest.mark.usefixtures("synchronous_scheduler")

TUNED = rd.parse("loss logistic\npenalty tune(0.1, 1) * l2")


def list_row_ids(block):
    return (block.data.X[:, 0].tolist(),)


def compute_folds(y, block_size, fold_count, **per_row):
    """Return the held-out row indices of each fold."""
    X = da.from_array(np.arange(len(y), dtype=float)[:, None], chunks=block_size)
    per_row = dict.fromkeys(["task", "sample_weight", "offset", "groups"]) | per_row
    trainer = ClusterTrainer.from_collections(TUNED, X, y, Settings(), **per_row)
    dataset = trainer.dataset
    functions, fold_count = assign_folds(trainer.statistics.unit_counts, dataset.block_count, fold_count)
    sides = [dataset.select_fold(functions, index, held_out=True) for index in range(fold_count)]
    return [np.rint(side.sum_blocks(list_row_ids)[0] + dataset.feature_shift).astype(int) for side in sides]


@settings(max_examples=15, deadline=None)
@given(st.lists(st.integers(2, 25), min_size=2, max_size=4), st.integers(3, 30), st.integers(2, 6), st.booleans())
def test_each_class_is_spread_evenly_over_the_folds(class_sizes, block_size, fold_count, is_sorted):
    y = np.repeat(np.arange(len(class_sizes)), class_sizes)
    y = y if is_sorted else np.random.default_rng(0).permutation(y)
    folds = compute_folds(y, block_size, fold_count)
    assert len(folds) == min(fold_count, len(y))
    assert sorted(np.concatenate(folds)) == list(range(len(y)))
    counts = np.array([np.bincount(y[rows], minlength=len(class_sizes)) for rows in folds])
    assert np.ptp(counts, axis=0).max() <= 1
    assert np.ptp(counts.sum(axis=1)) <= 1


def test_tasks_are_strata_too():
    task = np.repeat([0, 1], [54, 6])
    y = np.arange(60) % 2
    for rows in compute_folds(y, 7, 3, task=task):
        assert sorted(y[rows][task[rows] == 1]) == [0, 1]


def test_unusable_rows_and_single_members_of_a_class_are_not_held_out():
    y = np.r_[np.arange(20) % 2, 2, np.nan]
    weights = np.r_[0, np.ones(21)]
    assert sorted(np.concatenate(compute_folds(y, 5, 4, sample_weight=weights))) == list(range(1, 20))


@pytest.mark.parametrize("group_count", [2, 5, 6, 700])
def test_groups_stay_together_and_leave_no_fold_empty(group_count):
    groups = np.arange(1400) % group_count
    y = np.arange(1400) // 700
    folds = compute_folds(y, 300, 5, groups=groups)
    assert len(folds) == min(5, group_count)
    assert sorted(np.concatenate([np.unique(groups[rows]) for rows in folds])) == list(range(group_count))


def test_the_groups_of_a_rare_class_are_in_different_folds():
    groups = np.arange(2000) // 2
    y = groups % 200 == 0
    assert [y[rows].sum() for rows in compute_folds(y, 450, 5, groups=groups)] == [2] * 5


def test_one_group_cannot_be_split():
    with pytest.raises(rd.Error, match="too few rows, or groups"):
        compute_folds(np.arange(20) % 2, 5, 3, groups=np.zeros(20))


def test_held_out_losses_equal_those_of_the_same_folds_in_memory():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((300, 4)) * [1, 2, 5, 0.5]
    y = X[:, 0] + rng.logistic(size=300) > 0
    spec = rd.parse("loss logistic\npenalty tune(0.1, 0.003) * l1\noption standardize=true")
    splits = [(np.setdiff1d(np.arange(300), rows), rows) for rows in compute_folds(y, 70, 3)]
    expected = rd.fit(spec, X, y, cv=splits, solver="native")
    fit = rd.fit(spec, da.from_array(X, chunks=(70, -1)), y, cv=3, solver="native")
    np.testing.assert_allclose(fit.cv["l1"].fold_scores, expected.cv["l1"].fold_scores, atol=2e-3)
    assert fit.chosen == expected.chosen
