"""The rules for levels, identifiers and row alignment, which hold for every source of a table."""

from datetime import date
from functools import reduce

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

import regdsl as rd
from regdsl.data.frames import Columns, TableSummary, convert_frame, split_features
from regdsl.data.frames.levels import LevelIndex

RIDGE = rd.parse("loss squared\npenalty 1e-6 * l2")
LOGISTIC = rd.parse("loss logistic\npenalty 0.1 * l2")
GRADES = ["low", "medium", "high"]


def learn_columns(frame):
    return split_features(frame)[1]


def fit_model(X, y, spec=RIDGE, **per_row):
    return rd.fit(spec, X, y, solver="native", **per_row)


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        (pd.DataFrame({"v": pd.Categorical(["high", "low"], GRADES)}), GRADES),
        (pl.DataFrame({"v": pl.Series(["high", "low"], dtype=pl.Enum(GRADES))}), GRADES),
        (pa.table(pd.DataFrame({"v": pd.Categorical(["high", "low"], GRADES)})), GRADES),
        (pl.DataFrame({"v": pl.Series(["b", "a"], dtype=pl.Categorical)}), ["a", "b"]),
        (pa.table({"v": pa.array(["10", "9", "2.0"]).dictionary_encode()}), ["2", "9", "10"]),
        (pd.DataFrame({"v": pd.Categorical([10.0, 9.0, 2.5])}), ["2.5", "9", "10"]),
        (pd.DataFrame({"v": pd.Categorical(["a", "A", "b"])}), ["A", "a", "b"]),
        (pd.DataFrame({"v": ["AA", "Aa", "aa"]}), ["AA", "Aa", "aa"]),
    ],
)
def test_level_order(frame, expected):
    assert list(learn_columns(frame).levels["v"]) == expected


@pytest.mark.parametrize(
    ("text", "expected_index"),
    [("aa", 1), ("Aa", -1), (" new  YORK ", 2), ("2.0", 3), ("2,0", 3), ("1", -1), ("2026-01-01 00:00:00", 6)],
)
def test_a_value_matches_exactly_or_uniquely(text, expected_index):
    assert LevelIndex(["AA", "aa", "New York", "2", "01", "001", "2026-01-01"]).find_index(text) == expected_index


def test_variants_of_classes_and_tasks_merge_unless_declared():
    X = np.arange(8.0)[:, None]
    labels = pd.Series(["no", "no", "No ", "no", "yes", "YES", "yes", "yes"])
    with pytest.warns(rd.DataWarning, match="case or space"):
        assert fit_model(X, labels, LOGISTIC).classes.tolist() == ["no", "yes"]
    with pytest.warns(rd.DataWarning, match="case or space"):
        assert len(fit_model(X, X[:, 0], task=labels).coef) == 2
    assert len(fit_model(X, labels.astype("category"), LOGISTIC).classes) == 4


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("customer_id", range(20)),
        ("OrderID", range(20)),
        ("Unnamed: 0", range(20)),
        ("__index_level_0__", [0, 1] * 10),
        ("email", [f"user{index % 19}@example.org" for index in range(20)]),
    ],
)
def test_an_identifier_is_left_out_unless_required(name, values):
    frame = pd.DataFrame({name: values, "x": np.arange(20)})
    with pytest.warns(rd.DataWarning, match="left out"):
        assert learn_columns(frame) == Columns(("x",))
    assert Columns.learn(convert_frame(frame, "X"), required=[name]).names == (name, "x")


def test_measurements_and_repeated_keys_are_not_identifiers():
    frame = pd.DataFrame({"lipid": range(20), "pipe_id": np.arange(20) / 7, "store_id": [1, 2] * 10})
    assert learn_columns(frame).names == tuple(frame.columns)


@pytest.mark.filterwarnings("ignore::regdsl.DataWarning")
@pytest.mark.parametrize("block_size", [1, 7, 30])
def test_block_summaries_merge_to_the_schema_of_the_table(block_size):
    frame = pd.DataFrame(
        {
            "grade": pd.Categorical(["high", "low"] * 15, GRADES),
            "doors": ["10"] * 10 + ["2"] * 10 + ["many"] * 10,
            "color": ["Red"] * 5 + ["red"] * 15 + ["blue"] * 10,
            "digits": [str(index / 4) for index in range(30)],
            "row_id": range(30),
            "name": [f"person {index}" for index in range(30)],
        }
    )
    blocks = (convert_frame(frame[start : start + block_size], "X") for start in range(0, 30, block_size))
    columns = Columns.from_summary(reduce(TableSummary.merge, map(TableSummary.from_table, blocks)))
    assert columns == learn_columns(frame)
    assert columns.names == ("grade", "doors", "color", "digits")
    assert columns.levels == {"grade": tuple(GRADES), "doors": ("2", "10", "many"), "color": ("blue", "red")}


@pytest.mark.parametrize("argument", ["y", "task", "sample_weight", "offset", "groups"])
def test_a_permuted_index_is_rejected(argument):
    X = pd.DataFrame({"x": [1.0, 2, 3, 4]})
    arguments = {"y": np.arange(4.0), argument: X["x"][::-1]}
    with pytest.raises(rd.Error, match=f"index of {argument}"):
        fit_model(X, **arguments)


def test_a_permuted_index_is_rejected_by_score_but_an_unrelated_one_is_not():
    X = pd.DataFrame({"x": [1.0, 2, 3, 4]})
    model = fit_model(X, X["x"].set_axis([7, 8, 9, 10]))
    with pytest.raises(rd.Error, match="index of y"):
        model.score(X, X["x"][::-1])


def test_a_sparse_frame_stays_sparse():
    matrix = sp.random_array((30, 4), density=0.2, rng=0)
    X = split_features(pd.DataFrame.sparse.from_spmatrix(matrix).assign(dense=1.5, color="red"))[0]
    assert sp.issparse(X)
    assert_allclose(X.toarray(), np.c_[matrix.toarray(), np.full(30, 1.5), np.ones(30)])


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_an_array_column_gives_one_feature_per_entry(create_frame):
    X, columns = split_features(create_frame({"v": [[1.0, 2.0], [3.0, 4.0]], "x": [5, 6]}))
    assert columns.feature_names == ("v[0]", "v[1]", "x")
    assert X.tolist() == [[1, 2, 5], [3, 4, 6]]
    with pytest.raises(rd.Error, match="3 values per row"):
        columns.encode(create_frame({"v": [[1.0, 2.0, 3.0]], "x": [5]}))


@pytest.mark.parametrize("dtype", [object, "datetime64[ns]", "datetime64[D]"])
def test_date_tasks_are_saved_and_match_in_any_type(dtype, tmp_path):
    days = [date(2026, 1, 1), date(2026, 2, 1)]
    task = np.repeat(np.array(days, dtype=dtype), 3)
    fit_model(np.arange(6.0)[:, None], np.repeat([10.0, -10], 3), task=task).save(tmp_path / "model")
    for new_task in (days, ["2026-01-01", "2026-02-01"], pd.to_datetime(days).to_series()):
        assert_allclose(rd.load(tmp_path / "model").predict(np.zeros((2, 1)), task=new_task), [10, -10], atol=1e-3)


def test_an_unseen_task_does_not_change_other_rows():
    model = fit_model(np.arange(6.0)[:, None], np.repeat([10.0, -10], 3), task=np.repeat([1, 2], 3))
    with pytest.warns(rd.DataWarning, match="north"):
        assert_allclose(model.predict(np.zeros((3, 1)), task=[1, 2, "north"]), [10, -10, 0], atol=1e-3)


def test_an_oversize_sparse_width_is_rejected():
    with pytest.raises(rd.Error, match="features needs about"):
        fit_model(sp.csr_array((2, 10**13)), [0, 1])
