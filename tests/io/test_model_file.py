"""A model file gives back what was saved, or is rejected. Run this file with a number of seconds to fuzz the loader."""

import io
import json
import random
import sys
import tempfile
import time
import traceback
import warnings
import zipfile
from collections import Counter
from dataclasses import replace
from functools import cache, reduce
from operator import getitem
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import regdsl as rd
from regdsl.io.model_file import read_model, write_model

rng = np.random.default_rng(0)
X = rng.poisson(2.0, (24, 4)).astype(float)
FRAME = pd.DataFrame(X, columns=list("abcd")).assign(colour=["red", "green", "blue"] * 8)
LABELS = np.c_[X[:, 0] > 2, X[:, 0] > 1, X[:, 1] > 1]
# The spec after its loss, X, y, and the arguments that go with each row.
CASES = {
    "frame": ("penalty tune(0.01, 0.1) * l1", FRAME, np.where(LABELS[:, 0], "yes", "no"), {}),
    "kernel": ("kernel rbf\npenalty 0.1 * project(pca(2))", X, np.arange(24) % 3, {}),
    "tasks": ("penalty 0.1 * matrix_normal(sparse=true)", X, LABELS[:, 1], {"task": np.array(["a", "b"] * 12)}),
    "topics": ("penalty 0.1 * project(topics(2))", X, LABELS[:, 2], {}),
    "labels": ("penalty 0.1 * l2\noutput ecoc(cca, 2, weight=1)\nconstraint 0 -> 1", X, LABELS, {}),
}


@cache
def fit_case(case):
    text, rows, y, per_row = CASES[case]
    return rd.fit(rd.parse(f"loss logistic\n{text}"), rows, y, solver="native", **per_row)


def read_members(case, path):
    """The saved model's JSON document, and its other members."""
    fit_case(case).save(path)
    with zipfile.ZipFile(path) as archive:
        arrays = {name: archive.read(name) for name in archive.namelist()}
    return json.loads(arrays.pop("model.json")), arrays


def write_archive(path, document, arrays, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in {"model.json": json.dumps(document), **arrays}.items():
            archive.writestr(name, content)


def encode_npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.model"


@pytest.mark.parametrize("case", CASES)
def test_loaded_model_is_the_saved_one(case, path):
    (fit := fit_case(case)).save(path)
    loaded, (_, rows, _, per_row) = rd.load(path), CASES[case]
    np.testing.assert_array_equal(loaded.predict(rows, **per_row), fit.predict(rows, **per_row))
    np.testing.assert_array_equal(loaded.predict_proba(rows, **per_row), fit.predict_proba(rows, **per_row))
    assert loaded.summary() == fit.summary()


def test_file_of_format_1_still_loads():
    """Users keep such files, so this one is never written again: a change of format must go on reading it."""
    model = rd.load(Path(__file__).parents[1] / "fixtures" / "format-1.model")
    assert (model.spec, model.chosen) == ("loss logistic\npenalty 0.01 * l1\n", {"l1": 0.01})
    assert model.feature_names == ("a", "b", "c", "d", "colour=blue", "colour=green", "colour=red")
    margins, shuffled = 5.66946 * X[:, 0] + 0.49009 * X[:, 1] - 14.64920, FRAME[FRAME.columns[::-1]]
    np.testing.assert_allclose(model.decision_function(shuffled), margins, atol=1e-3)
    np.testing.assert_array_equal(model.predict(shuffled), np.where(margins > 0, "yes", "no"))


def test_containers_keep_their_types(path):
    graph = nx.DiGraph([("a", 1, {"weight": 0.5})], one_of=[["a", 1]])
    pairs = np.fromiter([(1, "a"), (2, "b")], dtype=object)
    write_model({(1, "a"): [np.inf, None], "graph": graph, "pairs": pairs, "sparse": sp.eye_array(3)}, path)
    loaded = read_model(path)
    assert loaded[1, "a"] == [np.inf, None]
    assert nx.utils.graphs_equal(loaded["graph"], graph)
    assert loaded["pairs"].tolist() == [(1, "a"), (2, "b")]
    np.testing.assert_array_equal(loaded["sparse"].toarray(), np.eye(3))


def test_what_cannot_be_saved_leaves_the_old_file(path):
    path.write_text("old")
    with pytest.raises(rd.Error, match="only arrays and JSON"):
        write_model([print], path)
    assert path.read_text() == "old"


def test_a_model_that_would_not_load_is_not_saved(path):
    with pytest.raises(rd.Error, match="would not load"):
        replace(fit_case("frame"), shape=(24, 3)).save(path)
    assert not path.exists()


def test_an_absolute_input_path_is_not_saved(path):
    np.save(path.with_name("P.npy"), np.eye(4))
    path.with_name("s.reg").write_text('loss squared\npenalty 0.1 * compress(file("P.npy"), l2)')
    rd.fit(rd.read(path.with_name("s.reg")), X, X[:, 0], solver="native").save(path)
    assert 'file("P.npy")' in rd.load(path).spec


def test_the_summary_says_what_the_file_holds():
    assert "holds training rows" in fit_case("kernel").summary()
    assert "holds 3 category levels" in fit_case("frame").summary()
    assert "holds" not in fit_case("topics").summary()


def test_truncated_foreign_and_missing_files_are_rejected(path):
    fit_case("frame").save(path)
    whole, foreign = path.read_bytes(), io.BytesIO()
    np.savez(foreign, X=X)
    flipped = whole.replace(fit_case("frame").coef.tobytes(), (2 * fit_case("frame").coef).tobytes())
    for content in b"", b"loss squared", whole[:-1], whole[: len(whole) // 2], foreign.getvalue(), flipped:
        path.write_bytes(content)
        with pytest.raises(rd.Error, match="not a regdsl model file, or it is damaged"):
            rd.load(path)
    with pytest.raises(rd.Error, match="cannot read"):
        rd.load(path.with_name("absent"))


def test_newer_format_and_compression_are_rejected(path):
    document, arrays = read_members("frame", path)
    write_archive(path, document | {"version": 3}, arrays)
    with pytest.raises(rd.Error, match="format 3, from a newer regdsl"):
        rd.load(path)
    write_archive(path, document, arrays, zipfile.ZIP_DEFLATED)
    with pytest.raises(rd.Error, match="compressed"):
        rd.load(path)


def test_a_pickle_inside_is_not_run(path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (path.with_name("ran"),)

    document, arrays = read_members("frame", path)
    write_archive(path, document, arrays | {"0.npy": encode_npy(np.array([Touch()]))})
    with pytest.raises(rd.Error):
        rd.load(path)
    assert not path.with_name("ran").exists()


@pytest.mark.parametrize(
    ("case", "field", "invalid"),
    [
        ("frame", "objective", "low"),
        ("frame", "shape", {"tuple": [24, 3]}),
        ("frame", "predictor", None),
        ("frame", "surprise", 1),
        ("frame", "spec", "x"),
        ("frame", "chosen", {"dict": []}),
        ("frame", "predictor.loss", "absent"),
        ("frame", "predictor.coef", np.ones(7)),
        ("frame", "predictor.coef", np.full((1, 7), np.nan)),
        ("frame", "predictor.coef", np.full((1, 7), "a")),
        ("frame", "predictor.target.kind", "multiclass"),
        ("frame", "predictor.target.classes", np.array(["yes"])),
        ("kernel", "predictor.intercept", np.ones(1)),
        ("kernel", "predictor.coef", np.ones((3, 1))),
        ("kernel", "predictor.kernel", "rbf"),
        ("tasks", "predictor.target.tasks", np.array(["a", "b", "c"])),
        ("labels", "predictor.decoder", {"record": ["os.system", {}]}),
    ],
    ids=lambda part: part if isinstance(part, str) else "",
)
def test_invalid_field_is_rejected_on_loading(case, field, invalid, path):
    document, arrays = read_members(case, path)
    if isinstance(invalid, np.ndarray):
        arrays["999.npy"], invalid = encode_npy(invalid), {"array": 999}
    *parents, name = field.split(".")
    reduce(lambda node, parent: node["record"][1][parent], parents, document["model"])["record"][1][name] = invalid
    write_archive(path, document, arrays)
    with pytest.raises(rd.Error, match="damaged"):
        rd.load(path)


def iter_paths(node, keys=()):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield (*keys, key)
        yield from iter_paths(child, (*keys, key))


def damage_and_use(seed, path):
    """Changes one array or one node in the document. Whatever still loads must be usable.

    Returns the outcome: "load_error", "predict_error" or "predicted".
    """
    generator = random.Random(seed)
    document, arrays = read_members(case := generator.choice(list(CASES)), path)
    if generator.random() < 0.4:
        array = np.load(io.BytesIO(arrays[name := generator.choice(list(arrays))]))
        changes = [array[..., :-1], array[:1], array[:0], array[None], array.T, array.ravel(), array.astype(str)]
        arrays[name] = encode_npy(
            generator.choice([*changes, np.full(array.shape, np.nan), np.full(array.shape, 99), np.array(1)])
        )
    else:
        (*keys, key), other = generator.choices(list(iter_paths(document)), k=2)
        invalid = [None, True, -1, 0, 7, 0.5, "x", [], {"tuple": []}, {"dict": []}, {"array": 0}]
        reduce(getitem, keys, document)[key] = generator.choice(
            [*invalid, json.loads(json.dumps(reduce(getitem, other, document)))]
        )
    write_archive(path, document, arrays)
    try:
        model = rd.load(path)
    except rd.Error:
        return "load_error"
    _, rows, _, per_row = CASES[case]
    with warnings.catch_warnings(action="ignore"):
        assert replace(model, structure={}).summary()
        try:
            assert len(model.predict(rows, **per_row)) == len(model.predict_proba(rows, **per_row)) == len(rows)
        except rd.Error:  # such as for a column that now has another name
            return "predict_error"
    return "predicted"


def test_random_damage_is_rejected_or_harmless(path):
    outcomes = Counter(damage_and_use(seed, path) for seed in range(150))
    assert min(outcomes["load_error"], outcomes["predicted"]) >= 10, outcomes


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        seed = 1000
        while time.process_time() < float(sys.argv[1]):
            try:
                damage_and_use(seed := seed + 1, Path(directory, "fit.model"))
            except Exception:
                print(repr(f"seed {seed}"), traceback.format_exc(limit=-2), sep="\n")
    print(f"tried {seed - 1000} files")
