"""pandas, polars and Arrow frames as features and labels."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

import regdsl as rd
from regdsl.data.frames import split_features, split_labels
from regdsl.data.frames.documents import Vocabulary

ROWS = {"size": [1.0, 2.0, 4.0, 3.0], "color": ["red", "blue", "red", "green"], "new": [True, False, False, True]}
ENCODED = [[1, 0, 0, 1, 1], [2, 1, 0, 0, 0], [4, 0, 0, 1, 0], [3, 0, 1, 0, 1]]
RIDGE = rd.parse("loss squared\npenalty 0.1 * l2")
for_each_library = pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])


@for_each_library
def test_categories_are_encoded_in_column_order(frame):
    X, columns = split_features(frame(ROWS))
    assert X.tolist() == ENCODED
    assert columns.feature_names == ("size", "color=blue", "color=green", "color=red", "new")


@for_each_library
def test_a_saved_model_matches_columns_by_name(frame, tmp_path):
    y = [1.0, 0.0, 2.0, 5.0]
    rd.fit(RIDGE, frame(ROWS), y, solver="native").save(tmp_path / "model")
    shuffled = frame({"unused": ["x"], "new": [False], "color": ["blue"], "size": [2.0]})
    expected = rd.fit(RIDGE, np.array(ENCODED), y, solver="native").predict([ENCODED[1]])
    assert rd.load(tmp_path / "model").predict(shuffled) == pytest.approx(expected)


def test_an_absent_column_is_named():
    with pytest.raises(rd.Error, match="no column 'color'; did you mean 'colour'"):
        split_features(pd.DataFrame(ROWS))[1].encode(pd.DataFrame(ROWS).rename(columns={"color": "colour"}))


def test_a_lazy_frame_is_rejected():
    with pytest.raises(rd.Error, match="collect it first"):
        split_features(pl.LazyFrame(ROWS))


def test_a_new_category_sets_no_level_and_warns():
    columns = split_features(pd.DataFrame(ROWS))[1]
    with pytest.warns(rd.DataWarning, match="did not see the category 'pink'"):
        assert columns.encode(pd.DataFrame({"size": [2], "color": ["pink"], "new": [1]})).tolist() == [[2, 0, 0, 0, 1]]


def test_declared_categories_may_be_numbers():
    columns = split_features(pd.DataFrame({"zone": pd.Categorical([3, 1, 3])}))[1]
    assert columns.encode(pl.DataFrame({"zone": [1.0, 3.0]})).tolist() == [[1, 0], [0, 1]]


def test_nullable_sparse_and_object_columns_are_numbers():
    frame = pd.DataFrame(
        {
            0: pd.array([1, None], dtype="Int64"),
            1: pd.array([True, None], dtype="boolean"),
            2: pd.Series([0.5, 2], dtype=object),
            3: pd.arrays.SparseArray([0.0, 7.0]),
        }
    )
    np.testing.assert_array_equal(split_features(frame)[0].toarray(), [[1, 1, 0.5, 0], [np.nan, np.nan, 2, 7]])


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["1.5", "2", "oops", "4", "5"], "row 2, column 'x': 'oops' is not a number"),
        (["1.5", "2", "1.2.3", "4", "5"], "row 2, column 'x': '1.2.3' is not a number"),
        ([[1, 2], [3]], "arrays of one length"),
        ([f"${k}.50" for k in range(30)], "'\\$0.50' is not a number"),
        (pd.date_range("2024-01-01", periods=3), "column 'x' holds datetime64"),
    ],
)
def test_what_is_neither_numbers_nor_categories_is_rejected(values, cause):
    with pytest.raises(rd.Error, match=cause):
        split_features(pd.DataFrame({"x": values}))


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["2", "4", "5more"] * 5, "both numbers and text"),
        (["red", "red", "Red", "blue"], "such as 'Red' and 'red'"),
        (["Oslo", "Oslo.", "Bern"], "both 'Oslo' and 'Oslo.'"),
        ([f"id{k % 30}" for k in range(40)], "30 categories in 40 rows"),
    ],
)
def test_ambiguous_categories_warn(values, cause):
    with pytest.warns(rd.DataWarning, match=cause):
        split_features(pd.DataFrame({"x": values}))


@pytest.mark.parametrize(
    "y", [pd.Series(["a", None, "b"]), pd.Series(["a", None, "b"], dtype="category"), pl.Series(["a", None, "b"])]
)
def test_missing_labels_become_none(y):
    assert split_labels(y)[0].tolist() == ["a", None, "b"]


@for_each_library
def test_a_frame_of_labels_keeps_its_names_and_nulls(frame):
    Y, names = split_labels(frame({"cat": [1, 0], "dog": [None, 1]}))
    assert names == ("cat", "dog")
    np.testing.assert_array_equal(Y, [[1, np.nan], [0, 1]])


def test_tf_idf_equals_scikit_learns():
    known = ["The cat sat; the CAT ran.", "a dog_house, 42 dogs", "", "Été très chaud", "the end"]
    new = ["cat and mouse, cat", "", "nothing known"]
    vocabulary, reference = Vocabulary.learn(np.array(known, dtype=object)), TfidfVectorizer().fit(known)
    assert list(vocabulary.words) == reference.get_feature_names_out().tolist()
    documents = np.array(known + new, dtype=object)
    np.testing.assert_allclose(vocabulary.encode(documents).toarray(), reference.transform(documents).toarray())
