"""Every per-row input stays with its row of X, however Dask orders or partitions the rows."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import regdsl as rd
from regdsl.distributed.alignment import align_blocks

pytestmark = pytest.mark.filterwarnings("error::regdsl.DataWarning")

ROW_COUNT = 600
RIDGE = rd.parse("loss squared\npenalty 1e-6 * l2")
OPERATIONS = {
    "merge": lambda frame, lookup: frame.merge(lookup, on="key", broadcast=False),
    "broadcast merge": lambda frame, lookup: frame.merge(lookup, on="key", broadcast=True),
    "sort_values": lambda frame, lookup: frame.sort_values("key"),
    "set_index": lambda frame, lookup: frame.set_index("key"),
    "shuffle": lambda frame, lookup: frame.shuffle("key"),
    "shuffle, repartition": lambda frame, lookup: frame.shuffle("key").repartition(npartitions=7),
    "merge, filter": lambda frame, lookup: frame.merge(lookup, on="key", broadcast=False).query("z > 3"),
    "drop_duplicates": lambda frame, lookup: frame.drop_duplicates(split_out=3),
}


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.standard_normal((ROW_COUNT, 3)), columns=["x", "offset", "noise"])
    table["key"] = rng.integers(20, size=ROW_COUNT)
    table["task"] = rng.integers(2, size=ROW_COUNT)
    table["weight"] = rng.uniform(0.1, 3, ROW_COUNT)
    return table.eval("y = (3 - 5 * task) * x + offset + 0.3 * noise")


def fit_columns(frame):
    return rd.fit(RIDGE, frame[["x"]], frame["y"], frame["task"], frame["weight"], frame["offset"], solver="native")


def score_columns(fit, frame):
    return fit.score(frame[["x"]], frame["y"], frame["task"], frame["weight"], frame["offset"])


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("method", ["disk", "tasks"])
def test_columns_of_a_shuffled_frame_stay_aligned(table, operation, method):
    lookup = dd.from_pandas(pd.DataFrame({"key": range(20), "z": np.arange(20.0)}), npartitions=3)
    with dask.config.set({"dataframe.shuffle.method": method}):
        frame = OPERATIONS[operation](dd.from_pandas(table, npartitions=4), lookup)
        fit = fit_columns(frame)
        rows = frame.compute()
        expected = fit_columns(rows)
        np.testing.assert_allclose(fit.coef, expected.coef, atol=1e-6)
        assert score_columns(fit, frame) == pytest.approx(score_columns(expected, rows))


def test_a_shuffle_runs_once_even_if_blocks_are_not_cached(table, monkeypatch):
    monkeypatch.setattr("regdsl.distributed.dataset.get_cache_budget", lambda: 0)
    reads = []

    def record_read(partition):
        reads.append(len(partition))
        return partition

    frame = dd.from_pandas(table, npartitions=4).map_partitions(record_read, meta=table[:0]).shuffle("key")
    rd.fit(rd.parse("loss huber(1)\npenalty 0.01 * l2"), frame[["x"]], frame["y"], solver="native")
    assert sum(reads) == ROW_COUNT


def test_a_merge_reads_only_the_columns_in_use(table):
    columns_read = set()

    def read_partition(start, columns=None):
        partition = table[columns or table.columns][start : start + ROW_COUNT // 2]
        columns_read.update(partition.columns)
        return partition

    lookup = dd.from_pandas(pd.DataFrame({"key": range(20)}), npartitions=2)
    frame = dd.from_map(read_partition, [0, ROW_COUNT // 2], meta=table[:0]).merge(lookup, on="key", broadcast=False)
    rd.fit(RIDGE, frame[["x"]], frame["y"], solver="native")
    assert columns_read == {"x", "y", "key"}


@pytest.mark.parametrize("boundaries", [[0, 100, 599, 600], [0, 200, 400, 600], [0, 0, 350, 600], [0, 600]])
def test_frames_with_other_partitions_are_matched_by_position(table, boundaries):
    X = dd.from_pandas(table[["x"]], npartitions=3)
    y = dd.from_map(lambda start, stop: table["y"][start:stop], boundaries[:-1], boundaries[1:], meta=table["y"][:0])
    expected = rd.fit(RIDGE, table[["x"]], table["y"], solver="native")
    np.testing.assert_allclose(rd.fit(RIDGE, X, y, solver="native").coef, expected.coef, atol=1e-8)


@pytest.mark.parametrize("source", ["array", "memory", "unshuffled"])
def test_an_input_from_another_shuffle_warns(table, source):
    unshuffled = dd.from_pandas(table, npartitions=4)
    frame = unshuffled.shuffle("key")
    y = {"array": frame["y"].to_dask_array(), "memory": table["y"], "unshuffled": unshuffled["y"]}[source]
    with pytest.warns(rd.DataWarning, match="X and y are matched by position"):
        align_blocks(frame[["x"]], y=y)


def test_differently_filtered_columns_are_rejected(table):
    frame = dd.from_pandas(table, npartitions=4)
    with pytest.raises(rd.Error, match="y must have one value or row for each of X's"):
        rd.fit(RIDGE, frame[frame["x"] > 0][["x"]], frame["y"])
