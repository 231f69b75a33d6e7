"""--exposure and Cox targets, against the Python API on the same numbers."""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import regdsl as rd

FEATURES = ["a", "b"]


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(60, 2)), columns=FEATURES)
    frame["time"] = rng.exponential(np.exp(-frame.a))
    frame["event"] = rng.random(60) < 0.7
    frame["claims"] = rng.poisson(frame.time * np.exp(frame.b))
    frame.to_csv("data.csv", index=False)
    for loss in "cox", "tweedie", "squared":
        Path(f"{loss}.reg").write_text(f"loss {loss}\npenalty 0.1 * l2\n")
    return frame


def test_exposure_is_an_offset_of_its_logarithm_and_the_model_remembers_it(run_regdsl, rows):
    offset = np.log(rows.time)
    expected = rd.fit(rd.read("tweedie.reg"), rows[FEATURES], rows.claims, offset=offset)
    command = "fit tweedie.reg data.csv --target claims --exposure time --drop event --test data.csv -o m --json"
    result = json.loads(run_regdsl(command).out)
    assert result["test_metric"] == "d2"
    assert result["test_score"] == pytest.approx(expected.score(rows[FEATURES], rows.claims, offset=offset))
    predictions = pd.read_csv(io.StringIO(run_regdsl("predict m data.csv").out)).prediction
    np.testing.assert_allclose(predictions, expected.predict(rows[FEATURES], offset=offset), rtol=1e-5)


def test_cox_model_is_fitted_scored_and_predicts_survival(run_regdsl, rows):
    y = rows[["time", "event"]]
    expected = rd.fit(rd.read("cox.reg"), rows[FEATURES], y)
    command = "fit cox.reg data.csv --target time,event --drop claims --test data.csv -o m --report r.html --json"
    result = json.loads(run_regdsl(command).out)
    assert result["test_metric"] == "concordance"
    assert result["test_score"] == pytest.approx(expected.score(rows[FEATURES], y))
    curves = pd.read_csv(io.StringIO(run_regdsl("predict m data.csv --times 0.5,2").out))
    assert list(curves) == ["survival_0.5", "survival_2"]
    np.testing.assert_allclose(curves, expected.predict_survival(rows[FEATURES], [0.5, 2]), atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("squared.reg data.csv --target claims --exposure time", "needs a loss with a log link"),
        ("tweedie.reg data.csv --target claims --exposure a", "which an exposure cannot be"),
        ("cox.reg data.csv --target time", "--target TIME,EVENT"),
        ("cox.reg data.csv --target event,time", "neither 1 (an event) nor 0"),
    ],
)
def test_invalid_input_gives_an_error_that_names_the_cause(run_regdsl, arguments, message):
    assert message in run_regdsl(f"fit {arguments}", code=2).err
