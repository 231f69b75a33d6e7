"""`regdsl evaluate`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import regdsl as rd

X = pd.DataFrame(np.random.default_rng(0).standard_normal((60, 3)), columns=list("abc"))
TABLE = X.assign(y=X["a"] + np.random.default_rng(1).standard_normal(60), site=np.arange(60) // 4)


@pytest.fixture(autouse=True)
def _write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lasso.reg").write_text("loss squared\npenalty s * l1\n")
    Path("ridge.reg").write_text("loss squared\npenalty 0.1 * l2\n")
    TABLE.to_csv("d.csv", index=False)


def test_json_equals_the_python_result(run_regdsl):
    line = "evaluate lasso.reg ridge.reg d.csv --target y --group site --set s=0.1 --metric mse --cv 3"
    printed = json.loads(run_regdsl(f"{line} --label-counts 20 --plot p.svg --json").out)
    specs = {"lasso": rd.read("lasso.reg", s=0.1), "ridge": rd.read("ridge.reg")}
    expected = rd.evaluate(specs, X, TABLE["y"], "mse", 3, groups=TABLE["site"])
    for key in "scores", "baselines":
        assert list(printed[key]) == list(getattr(expected, key))
        assert_allclose(list(printed[key].values()), list(getattr(expected, key).values()), rtol=1e-6)
    assert printed["learning_curve"]["label_counts"] == [20, 40]
    assert Path("p.svg").read_text().startswith("<?xml")
    assert run_regdsl(line).out == f"{expected}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lasso.reg ridge.reg", "the last argument must be the data"),
        ("ridge.reg ridge.reg d.csv", "given twice"),
        ("ridge.reg lasso.reg d.csv --set s=1 --set t=1", "--set t: ridge.reg does not use"),
        ("ridge.reg d.csv --label-counts ten", "takes integers"),
        ("ridge.reg d.csv --plot d.csv", "--plot takes"),
    ],
)
def test_invalid_command_is_rejected(run_regdsl, arguments, message):
    assert message in run_regdsl(f"evaluate {arguments} --target y", code=2).err
