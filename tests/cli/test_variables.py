"""The `feature` statement on the command line."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import regdsl as rd

SPEC = """
feature drop("day"), text("note", ngrams=2), ordinal("grade", ["1", "2", "3+"]), categorical("code")
feature impute(all_numeric), spline(all_numeric)
loss squared
penalty 0.01 * fused + 0.01 * roughness + 0.01 * l2 + 0.1 * project(pca(2, on=U), columns="area")
"""


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "day": pd.date_range("2020-01-01", periods=50),
            "area": np.where(np.arange(50) % 7, rng.gamma(3, 20, 50), np.nan),
            "code": rng.choice([10, 2, 33], 50),
            "grade": rng.choice(["1", "2", "3+"], 50),
            "note": [" ".join(rng.choice(["dark", "quiet", "loft"], 3)) for _ in range(50)],
            "price": rng.standard_normal(50),
        }
    )
    table.to_csv("train.csv", index=False)
    table.drop(columns=["day", "price"]).to_csv("new.csv", index=False)
    return table


def test_commands_give_the_model_of_python(table, run_regdsl):
    Path("model.reg").write_text(SPEC)
    run_regdsl("fit model.reg train.csv --target price --set U=new.csv -o fit.model --test train.csv")
    run_regdsl("predict fit.model new.csv -o predictions.csv")
    X = table.drop(columns="price")
    expected = rd.fit(rd.parse(SPEC, U=X), X, table["price"]).predict(X)
    assert_allclose(pd.read_csv("predictions.csv")["prediction"], expected, atol=1e-4)
    assert_allclose(rd.load("fit.model").predict(X), expected, atol=1e-4)


def test_missing_number_is_an_error_that_names_impute(table, run_regdsl):
    Path("model.reg").write_text("loss squared\npenalty l2")
    error = run_regdsl("fit model.reg train.csv --target price --features area", code=2).err
    assert "line 2, column 'area'" in error
    assert "impute" in error


def test_query_shows_the_documents_of_a_text_encoder(table, run_regdsl):
    Path("model.reg").write_text('feature text("note")\nloss logistic\npenalty 0.01 * l2\n')
    table[["note"]].assign(liked=None).to_csv("pool.csv", index=False)
    run_regdsl("query model.reg pool.csv --target liked -n 3 -o sheet.csv")
    sheet = pd.read_csv("sheet.csv")
    assert sheet["note"].tolist() == table["note"][sheet["row"]].tolist()
