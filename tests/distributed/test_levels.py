"""Categories, classes and tasks are those of the same frame in memory, however its rows are partitioned."""

import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import regdsl as rd

pytestmark = pytest.mark.usefixtures("synchronous_scheduler")

ROW_COUNT = 120
RIDGE = rd.parse("loss squared\npenalty 0.1 * l2")
# Each is sorted, so that no partition has every value.
COLUMNS = {
    "declared": pd.Categorical(np.repeat(["low", "mid", "high"], 40), ["low", "mid", "high", "unused"], ordered=True),
    "numbers": pd.Categorical(np.repeat([2, 10, 1], 40)),
    "text": np.repeat(["west", "east", "north"], 40),
    "variants": np.repeat(["North", "north", "south"], [35, 45, 40]),
    "declared_variants": pd.Categorical(np.repeat(["AA", "Aa", "b"], 40)),
    "email": [f"user{index}@example.org" for index in range(ROW_COUNT)],
    "row_id": np.arange(ROW_COUNT),
    "store_id": np.tile(np.arange(30), 4),
}


def fit_both(name, get_arguments, spec=RIDGE):
    """Return the fit on a Dask frame and the fit in memory, after checking that they issue the same warnings."""
    x, noise = np.random.default_rng(0).standard_normal((2, ROW_COUNT))
    table = pd.DataFrame({"x": x, name: COLUMNS[name], "y": x + noise})
    fits = []
    messages = []
    for frame in dd.from_pandas(table, npartitions=4), table:
        with warnings.catch_warnings(record=True, action="always", category=rd.DataWarning) as records:
            fits.append(rd.fit(spec, *get_arguments(frame), solver="native"))
        messages.append([str(record.message) for record in records])
    assert messages[0] == messages[1]
    assert fits[0].objective == pytest.approx(fits[1].objective, rel=1e-5)
    return fits


@pytest.mark.parametrize("name", COLUMNS)
def test_features_equal_those_in_memory(name):
    fit, expected = fit_both(name, lambda frame: (frame[["x", name]], frame["y"]))
    assert fit.feature_names == expected.feature_names


@pytest.mark.parametrize("name", ["declared", "numbers", "variants", "declared_variants"])
def test_classes_equal_those_in_memory(name):
    fit, expected = fit_both(name, lambda frame: (frame[["x"]], frame[name]), rd.parse("loss logistic\npenalty 1 * l2"))
    assert fit.classes.tolist() == expected.classes.tolist()


@pytest.mark.parametrize("name", ["declared", "variants", "declared_variants"])
def test_tasks_equal_those_in_memory(name):
    fit, expected = fit_both(name, lambda frame: (frame[["x"]], frame["y"], frame[name]))
    assert fit.predictor.target.tasks.tolist() == expected.predictor.target.tasks.tolist()


def test_too_many_categories_are_rejected_but_numbers_are_not(monkeypatch):
    monkeypatch.setattr("regdsl.distributed.levels._MAX_LEVELS", 2)
    fit_both("store_id", lambda frame: (frame[["store_id"]], frame["y"]))
    with pytest.raises(rd.Error, match="'text' has more than 2 categories"):
        fit_both("text", lambda frame: (frame[["text"]], frame["y"]))
