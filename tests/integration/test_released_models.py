"""Model files that regdsl 0.1.0 wrote still load and predict the same. Only the public API is used."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.decomposition import PCA

import regdsl as rd

FIXTURE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "format-1"
CASE_NAMES = sorted(path.stem for path in FIXTURE_DIRECTORY.glob("*.json"))
FORMAT_1_RECORD_TYPES = {
    "code_decoder", "columns", "curve", "distinct_labels", "factored_covariance", "fit", "kernel", "kernel_features",
    "lda_topics", "nmf_topics", "predictor", "rescaled_features", "rules", "scaled_columns", "target", "transformer",
    "vocabulary", "word_correlation",
}  # fmt: skip
ROW_CONSTRUCTORS = {"dense": np.array, "sparse": lambda rows: sp.csr_array(np.array(rows)), "frame": pd.DataFrame}

with_and_without_resave = pytest.mark.parametrize("resave", [False, True], ids=["released", "resaved"])


def read_case(name):
    return json.loads((FIXTURE_DIRECTORY / f"{name}.json").read_text(encoding="utf-8"))


def prepare_model_file(name, resave, output_directory):
    """Returns the path of the released file, or with `resave` that of a copy which the current code wrote."""
    path = FIXTURE_DIRECTORY / f"{name}.model"
    if not resave:
        return path
    rd.load(path).save(output_directory / path.name)
    return output_directory / path.name


def read_record_types(path):
    record_types = set()

    def collect_record_type(node):
        if "record" in node:
            record_types.add(node["record"][0])
        return node

    with zipfile.ZipFile(path) as archive:
        document = json.loads(archive.read("model.json"), object_hook=collect_record_type)
    assert document["version"] == 1
    return record_types


def test_fixtures_contain_every_record_type_that_can_be_saved():
    paths = sorted(FIXTURE_DIRECTORY.glob("*.model"))
    assert {path.stem for path in paths} == {*CASE_NAMES, "command_line"}
    assert set().union(*map(read_record_types, paths)) == FORMAT_1_RECORD_TYPES - {"transformer"}


def test_transformer_record_cannot_be_saved(tmp_path):
    """The record holds a scikit-learn object, so no format 1 file contains it."""
    X = np.random.default_rng(0).standard_normal((20, 3))
    fit = rd.fit(rd.parse("loss squared\npenalty 0.1 * project(R)", R=PCA(2)), X, X[:, 0])
    with pytest.raises(rd.Error, match="PCA"):
        fit.save(tmp_path / "transformer.model")


@with_and_without_resave
@pytest.mark.parametrize("name", CASE_NAMES)
def test_predictions_match_release(name, resave, tmp_path):
    case = read_case(name)
    model = rd.load(prepare_model_file(name, resave, tmp_path))
    ((row_format, rows),) = case["rows"].items()
    for method, outputs in case["outputs"].items():
        actual = getattr(model, method)(ROW_CONSTRUCTORS[row_format](rows), **case["arguments"])
        expected = np.array(outputs)
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-11, err_msg=method, strict=True)
        else:
            assert actual.tolist() == outputs, method


@with_and_without_resave
@pytest.mark.parametrize("name", CASE_NAMES)
def test_metadata_and_summary_match_release(name, resave, tmp_path):
    case = read_case(name)
    model = rd.load(prepare_model_file(name, resave, tmp_path))
    assert model.spec == case["spec"]
    assert model.objective == case["objective"]
    assert model.chosen == case["chosen"]
    assert {key: list(curve.scores) for key, curve in model.cv.items()} == case["cv_scores"]
    assert sorted(model.structure) == case["structure_keys"]
    assert model.solver in model.summary()


@with_and_without_resave
def test_task_graph_matches_release(resave, tmp_path):
    graph = rd.load(prepare_model_file("task_graph", resave, tmp_path)).structure["task_graph"]
    expected_edges = read_case("task_graph")["task_graph_edges"]
    assert expected_edges
    assert [list(edge) for edge in graph.edges(data="weight")] == expected_edges


@with_and_without_resave
def test_levels_keep_their_released_order_and_match_exactly(resave, tmp_path):
    columns = rd.load(prepare_model_file("command_line", resave, tmp_path)).columns
    assert columns.levels["zone"] == ("1", "10", "2")
    with pytest.warns(rd.DataWarning, match="did not see the category 'RED'"):
        columns.encode(pd.DataFrame({"body": [""], "zone": [10], "color": ["RED"]}))


@pytest.mark.parametrize(("output", "resave"), [("predict", False), ("proba", False), ("proba", True)])
def test_command_line_predictions_match_release(output, resave, tmp_path):
    model_path = prepare_model_file("command_line", resave, tmp_path)
    model = rd.load(model_path)
    assert model.solver in model.summary()
    command = [sys.executable, "-m", "regdsl", "predict", model_path, FIXTURE_DIRECTORY / "command_line.rows.csv"]
    subprocess.run([*command, "-o", tmp_path / "actual.csv", *(["--proba"] if output == "proba" else [])], check=True)
    actual = pd.read_csv(tmp_path / "actual.csv", dtype={"id": str})
    expected = pd.read_csv(FIXTURE_DIRECTORY / f"command_line.{output}.csv", dtype={"id": str})
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-9, atol=1e-11)
