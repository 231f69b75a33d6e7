"""A model replays at prediction what it learned about its table, whichever format each table has."""

import io
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import regdsl as rd

RIDGE = "loss squared\npenalty 1e-6 * l2\n"
LEVELS = ["red", "Red ", "dark blue", "a,b", 'say "x"', "é", "10", "9", "semi;colon", "two\nlines"]


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ridge.reg").write_text(RIDGE)
    Path("logistic.reg").write_text("loss logistic\npenalty 0.01 * l2\n")


@pytest.fixture
def fit_and_predict(run_regdsl):
    """Return a function that fits on one text and returns the predictions for another, as strings."""

    def run(train, new, options="--target y", predict_options="", spec="ridge.reg", suffix="csv"):
        Path(f"train.{suffix}").write_text(train)
        Path(f"new.{suffix}").write_text(new)
        run_regdsl(f"fit {spec} train.{suffix} {options} --solver native -o model")
        output = run_regdsl(f"predict model new.{suffix} {predict_options}").out
        return pd.read_csv(io.StringIO(output), dtype=str, keep_default_na=False)["prediction"].tolist()

    return run


def assert_predictions(actual, expected):
    assert_allclose(np.array(actual, dtype=float), expected, atol=0.01)


@st.composite
def generate_tables(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    row_count = draw(st.integers(30, 60))
    levels = ["red", "red", "plain", *draw(st.lists(st.sampled_from(LEVELS), max_size=5, unique=True))]
    columns = {
        "row_id": rng.permutation(row_count),
        "email": [f"user{index}@example.org" for index in range(row_count)],
        "size": rng.normal(size=row_count) * draw(st.sampled_from([1e-3, 1, 30])),
        "count": rng.integers(-3, 9, row_count),
        "flag": rng.random(row_count) < 0.5,
        "color": rng.permutation(np.resize(levels, row_count)),
        "y": rng.normal(size=row_count),
    }
    return pd.DataFrame({name: columns[name] for name in draw(st.permutations(list(columns)))})


@pytest.mark.filterwarnings("ignore::regdsl.DataWarning")
@settings(max_examples=8)
@given(generate_tables())
def test_one_table_gives_one_model_in_every_format(run_regdsl, table):
    Path("ridge.reg").write_text(text := "loss squared\npenalty 0.1 * l2\n")
    table.to_csv("table.csv", index=False)
    table.to_csv("table.csv.gz", index=False, sep=";", decimal=",")
    table.to_parquet("table.parquet")
    table.to_excel("table.xlsx", index=False)
    models = {}
    for suffix in ("csv", "csv.gz", "parquet", "xlsx"):
        run_regdsl(f"fit ridge.reg table.{suffix} --target y --solver native --tol 1e-10 -o model")
        models[suffix] = rd.load("model")
    X = table.drop(columns="y")
    for name, frame in {"pandas": X, "polars": pl.from_pandas(X)}.items():
        models[name] = rd.fit(rd.parse(text), frame, table["y"], solver="native", tol=1e-10)
    partitioned = dd.from_pandas(table, npartitions=3)
    models["dask"] = rd.fit(rd.parse(text), partitioned.drop(columns="y"), partitioned["y"], tol=1e-10)
    for name, model in models.items():
        assert model.feature_names == models["pandas"].feature_names, name
        assert {"row_id", "email"}.isdisjoint(model.columns.names)
        assert_allclose(model.predict(X), models["pandas"].predict(X), atol=1e-4, err_msg=name)


@pytest.mark.parametrize("new", ["x;other\n2.000;0.5\n", "x\tother\n2.000\ta\n", "x,other\n2000.000,a\n"])
def test_the_decimal_mark_is_stored(fit_and_predict, new):
    assert_predictions(fit_and_predict("x;y\n1.000,5;10,005\n3.000,5;30,005\n", new), [20])


def test_the_absence_of_a_header_is_stored(fit_and_predict):
    train = "1,oak,11\n2,elm,2\n3,oak,13\n4,elm,4\n"
    assert_predictions(fit_and_predict(train, "5,oak\n6,elm\n", "--no-header --target x2"), [15, 6])


def test_a_range_of_categories_keeps_leading_zeros_and_sorts_by_value(fit_and_predict):
    fit_and_predict("a,b,c,y\n10,01,1.0,1\n9,02,2.0,2\n", "a,b,c\n9,2,2\n", "--target y --category a:c")
    assert rd.load("model").feature_names == ("a=9", "a=10", "b=01", "b=02", "c=1", "c=2")


@pytest.mark.parametrize(
    ("classes", "option"),
    [(["01", "1"], ""), (["NA", "EU"], "--category y"), (["TRUE", "FALSE"], ""), ([str(2**60), str(2**60 + 1)], "")],
)
def test_classes_keep_their_spelling(fit_and_predict, classes, option):
    train = "x,y\n" + "".join(f"{index},{name}\n" for index, name in enumerate(classes))
    assert fit_and_predict(train, train, f"--target y {option} --test new.csv", spec="logistic.reg") == classes


def test_a_level_named_total_keeps_its_row(fit_and_predict):
    train = "damage,x,y\nTotal,0,9\nPartial,0,1\nTotal,1,9\nPartial,1,1\n"
    assert_predictions(fit_and_predict(train, "damage,x\nPartial,0\nTotal,0\n"), [1, 9])


def test_features_keeps_an_identifier(fit_and_predict):
    train = "id,y\n" + "".join(f"{index},{2 * index}\n" for index in range(9))
    assert_predictions(fit_and_predict(train, "id\n10\n", "--target y --features id"), [20])


def test_the_svmlight_index_base_is_stored(fit_and_predict, run_regdsl):
    zero_based = "1 0:1\n10 1:1\n0 0:0\n"
    one_based = "1 1:1\n10 2:1\n0 1:0\n"
    assert_predictions(fit_and_predict(zero_based, "0 1:1\n", "", suffix="svm"), [10])
    assert_predictions(fit_and_predict(one_based, "0 0:1\n0 1:1\n", "", "--index-base 0", suffix="svm"), [1, 10])
    assert "--index-base" in run_regdsl("predict model new.svm", code=2).err


def test_a_model_without_names_needs_an_unambiguous_index_base(run_regdsl):
    rd.fit(rd.parse(RIDGE), np.eye(4)[:, :3], [1.0, 10, 100, 0], solver="native").save("model")
    Path("new.svm").write_text("0 1:1\n")
    assert "--index-base" in run_regdsl("predict model new.svm", code=2).err
    for base, expected in ((0, 10), (1, 1)):
        assert_predictions(run_regdsl(f"predict model new.svm --index-base {base}").out.split()[1:], [expected])


def test_roles_of_unnamed_columns_are_stored(run_regdsl):
    x = np.arange(4.0)
    np.savez("train.npz", X=x[:, None], y=2 * x + x**2, base=x**2)
    run_regdsl("fit ridge.reg train.npz --offset base --solver native -o model")
    Path("new.csv").write_text("base,dose\n100,1\n")
    assert_predictions(run_regdsl("predict model new.csv").out.split()[1:], [102])
