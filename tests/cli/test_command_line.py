"""The commands, against the Python API on the same numbers."""

import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import dump_svmlight_file
from sklearn.feature_extraction.text import TfidfVectorizer

import regdsl as rd

RIDGE, LOGISTIC = "loss squared\npenalty 0.1 * l2\n", "loss logistic\npenalty 0.01 * l2\n"
FEATURES = ["a", "b", "c"]


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(40, 3)), columns=FEATURES)
    frame["y"] = frame.a - 2 * frame.b + 0.1 * rng.normal(size=40)
    frame.to_csv("data.csv", index=False)
    Path("ridge.reg").write_text(RIDGE)
    Path("logistic.reg").write_text(LOGISTIC)
    return frame


def parse_output(printed, **options):
    return pd.read_csv(io.StringIO(printed.out), **options)


@pytest.mark.parametrize("name", ["data.csv", "data.tsv", "data.parquet", "data.npz", "data.svm"])
def test_every_format_fits_and_predicts_as_python_does(run_regdsl, rows, name):
    X, y = rows[FEATURES].to_numpy(), rows.y.to_numpy()
    rows.to_csv("data.tsv", sep="\t", index=False)
    rows.to_parquet("data.parquet")
    np.savez("data.npz", X=X, y=y)
    dump_svmlight_file(X, y, "data.svm", zero_based=False)
    expected = rd.fit(rd.parse(RIDGE), X, y)
    result = json.loads(run_regdsl(f"fit ridge.reg {name} --target y --test {name} -o m --json").out)
    assert result["objective"] == pytest.approx(expected.objective)
    assert result["test_score"] == pytest.approx(expected.score(X, y))
    assert result["converged"] is True
    assert result["gap"] <= 1e-6
    np.testing.assert_allclose(parse_output(run_regdsl(f"predict m {name}")).prediction, expected.predict(X), atol=1e-5)
    np.testing.assert_allclose(
        parse_output(run_regdsl("predict m data.npz")).prediction, expected.predict(X), atol=1e-5
    )


def test_roles_are_no_features_and_the_model_remembers_them(run_regdsl, rows):
    rows = rows.assign(school=[10, 9] * 20, w=np.arange(40) % 3, base=0.5, junk="x", key=[f"{k:03}" for k in range(40)])
    rows.to_csv("data.csv", index=False)
    rows[["key", "c", "base", "school", "b", "a"]].to_csv("new.csv", index=False)
    options = "--task school --weight w --offset base --id key --drop junk"
    run_regdsl(f"fit ridge.reg data.csv --target y {options} -o m --coef coef.csv")
    expected = rd.fit(rd.parse(RIDGE), rows[FEATURES], rows.y, task=rows.school, sample_weight=rows.w, offset=rows.base)
    coef = pd.read_csv("coef.csv").pivot_table("coef", "feature", "output", sort=False)
    assert (list(coef.index), list(coef.columns)) == ([*FEATURES, "(intercept)"], [9, 10])
    np.testing.assert_allclose(coef.T, np.column_stack([expected.coef, expected.intercept]), atol=1e-6)
    actual = parse_output(run_regdsl("predict m new.csv"), dtype={"key": str})
    assert actual.key.tolist() == rows.key.tolist()
    np.testing.assert_allclose(actual.prediction, expected.predict(rows, rows.school, rows.base), atol=1e-6)


def test_classes_keep_their_names_and_stay_text(run_regdsl, rows):
    rows = rows.assign(y=np.where(rows.y > 0, "=high", "[bold]low"))
    rows.to_csv("data.csv", index=False)
    summary = run_regdsl("fit logistic.reg data.csv --target y --features a:b --test data.csv -o m").out
    expected = rd.fit(rd.parse(LOGISTIC), rows[["a", "b"]], rows.y)
    assert "[bold]low" in summary
    assert f"test accuracy: {np.mean(expected.predict(rows) == rows.y):.4f}" in summary
    assert set(parse_output(run_regdsl("predict m data.csv")).prediction) == {"'=high", "[bold]low"}
    run_regdsl("predict m data.csv --proba -o out.csv")
    probabilities = pd.read_csv("out.csv")
    assert list(probabilities.columns) == ["'=high", "[bold]low"]
    np.testing.assert_allclose(probabilities, expected.predict_proba(rows), atol=1e-6)


@pytest.mark.parametrize("name", ["other.csv", "other.parquet", "directory"])
def test_headers_match_in_any_case(run_regdsl, rows, name):
    rows = rows.assign(school=["x", "z"] * 20, key=[f"{k:03}" for k in range(40)])
    rows = rows.rename(columns={"a": "age", "b": "bmi", "c": "cost", "y": "risk"})
    rows.to_csv("data.csv", index=False)
    other = rows.rename(columns=lambda column: f" {column.upper()}")
    other.to_csv("other.csv", index=False)
    other.to_parquet("other.parquet")
    Path("directory").mkdir()
    other.to_parquet("directory/0.parquet")
    options = "--target risk --task school --id key --features age:cost --solver native --json"
    clean = json.loads(run_regdsl(f"fit ridge.reg data.csv --test data.csv -o m {options}").out)
    result = json.loads(run_regdsl(f"fit ridge.reg {name} --test data.csv {options}").out)
    assert result["test_score"] == pytest.approx(clean["test_score"])
    pd.testing.assert_frame_equal(
        *(parse_output(run_regdsl(f"predict m {data}"), dtype={"key": str}) for data in (name, "data.csv"))
    )


def test_held_out_classes_match_in_any_case_and_the_report_has_their_score(run_regdsl, rows):
    rows = rows.assign(y=np.where(rows.y > 0, "high", "low"))
    rows.to_csv("data.csv", index=False)
    rows.assign(y=rows.y.str.upper()).to_csv("upper.csv", index=False)
    rows.assign(y=rows.y.replace("low", "small")).to_csv("other.csv", index=False)
    line = "fit logistic.reg data.csv --target y --solver native --test"
    score = run_regdsl(f"{line} data.csv").out.splitlines()[-1]
    assert run_regdsl(f"{line} upper.csv --report page.html").out.splitlines()[-1] == score
    assert score.removeprefix("test ") in Path("page.html").read_text("utf-8")
    assert "'small' is none of the classes high, low" in run_regdsl(f"{line} other.csv").err


def test_answers_fill_in_unknown_labels(run_regdsl, rows):
    Y = pd.DataFrame({"p": rows.a > 0, "q": rows.b > 0}).astype(float)
    known = Y.copy()
    known.loc[:1, "q"] = np.nan
    rows[FEATURES].join(known).to_csv("data.csv", index=False)
    Path("done.csv").write_text(f"row,label,answer\n0,q,{Y.q[0]:g}\n1,q,{Y.q[1]:g}\n")
    result = json.loads(run_regdsl("fit logistic.reg data.csv --target p,q --answers done.csv --json -o m").out)
    assert result["objective"] == pytest.approx(rd.fit(rd.parse(LOGISTIC), rows[FEATURES], Y).objective)
    assert run_regdsl("predict m data.csv").out.splitlines()[:2] == ["p,q", f"{Y.p[0]:g},{Y.q[0]:g}"]


def test_a_category_that_looks_like_numbers_in_new_rows(run_regdsl, rows):
    rows.assign(zone=["01", "02"] * 20).to_csv("data.csv", index=False)
    run_regdsl("fit ridge.reg data.csv --target y --category zone -o m")
    assert rd.load("m").feature_names[-2:] == ("zone=01", "zone=02")
    assert run_regdsl("predict m data.csv").err == ""


@pytest.mark.parametrize(("definition", "setting"), [("", "--set U=more.csv"), ('U = file("more.csv")\n', "")])
def test_documents_share_one_vocabulary_with_unlabelled_ones(run_regdsl, definition, setting):
    labelled = ["goal match team", "team wins match", "vote law senate", "senate passes law"]
    unlabelled = ["striker goal match", "striker team goal", "ballot vote law", "ballot senate vote"]
    y, text = ["sport", "sport", "politics", "politics"], "loss logistic\npenalty 0.01 * project(pca(2, on=U))\n"
    pd.DataFrame({"body": labelled, "topic": y}).to_csv("posts.csv", index=False)
    pd.DataFrame({"source": "web", "body": unlabelled}).to_csv("more.csv", index=False)
    Path("new.csv").write_text("body\nstriker\nballot\n")
    Path("text.reg").write_text(definition + text)
    result = json.loads(run_regdsl(f"fit text.reg posts.csv --target topic --text body {setting} -o m --json").out)
    tfidf = TfidfVectorizer().fit(labelled + unlabelled)
    expected = rd.fit(rd.parse(text, U=tfidf.transform(unlabelled)), tfidf.transform(labelled), y)
    assert result["objective"] == pytest.approx(expected.objective, rel=1e-5)
    assert parse_output(run_regdsl("predict m new.csv")).prediction.tolist() == ["sport", "politics"]
    assert "ok" in run_regdsl(f"check text.reg {setting}").out


def test_set_gives_numbers_lists_and_matrices(run_regdsl, rows):
    text, P = "loss squared\npenalty lam * compress(P, l2) + 0.1 * l2(weights=c)\n", np.array([[1.0, -1, 0]])
    Path("inputs.reg").write_text(text)
    np.savetxt("P.csv", P, delimiter=",")
    printed = run_regdsl("fit inputs.reg data.csv --target y --set lam=0.5 --set P=P.csv --set c=[1,0,2] --json")
    expected = rd.fit(rd.parse(text, lam=0.5, P=P, c=[1, 0, 2]), rows[FEATURES], rows.y)
    assert json.loads(printed.out)["objective"] == pytest.approx(expected.objective)


def test_set_reaches_names_inside_lists_and_rules(run_regdsl):
    Path("inner.reg").write_text("loss logistic\npenalty tune(low, 1) * l2(weights=[k, 1])\nconstraint p -> q @ odds")
    assert "ok" in run_regdsl("check inner.reg --set low=0.1 --set k=2 --set odds=0.9").out


def test_a_warning_is_one_plain_line(run_regdsl, rows):
    rows.assign(y=rows.y.mask(rows.index == 3)).to_csv("data.csv", index=False)
    expected = "warning: data.csv, line 5, column 'y' has no value; such rows (1 of 40) count as unlabelled\n"
    assert run_regdsl("fit ridge.reg data.csv --target y --solver native").err.endswith(expected)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("typo.reg data.csv --target y", "did you mean 'squared'"),
        ("wide.reg data.csv --target y", "3 features"),
        ("absent.reg data.csv --target y", "cannot read absent.reg"),
        ("ridge.reg absent.csv --target y", "cannot read absent.csv"),
        ("ridge.reg data.csv", "--target"),
        ("ridge.reg data.csv --target z", "no column 'z'"),
        ("ridge.reg data.csv --target y --features c:a", "comes after"),
        ("ridge.reg data.csv --target y --drop a:c", "no column left"),
        ("ridge.reg data.csv --target y --set lam=1", "does not use that name"),
        ("ridge.reg data.csv --target y --set lam", "NAME=VALUE"),
        ("ridge.reg data.csv --target y --solver magic", "magic"),
        ("ridge.reg data.csv --target y --scheduler here", "needs a directory"),
        ("ridge.reg gap.csv --target y", "line 4, column 'b': the value is missing"),
        ("ridge.reg stray.csv --target y", "line 4, column 'b': 'oops' is not a number"),
        ("ridge.reg data.csv --target y --test gap.csv", "gap.csv, line 4"),
        ("ridge.reg data.csv --target y --coef nowhere/coef.csv", "directory does not exist"),
        ("ridge.reg data.csv --target y --coef data.csv", "also an input"),
        ("ridge.reg data.csv --target y --set P=gap.csv --coef gap.csv", "also an input"),
        ("ridge.reg data.csv --target y --weight a", "column 'a': the value is negative"),
        ("ridge.reg data.csv --target y --encoding morse", "--encoding takes"),
    ],
)
def test_a_mistake_exits_with_2_and_changes_no_file(run_regdsl, rows, line, cause):
    Path("typo.reg").write_text("loss sqared\n")
    Path("wide.reg").write_text("loss squared\npenalty 0.1 * compress(dct(5), l1)\n")
    rows.assign(b=rows.b.mask(rows.index == 2)).to_csv("gap.csv", index=False)
    rows.assign(b=rows.b.astype(object).mask(rows.index == 2, "oops")).to_csv("stray.csv", index=False)
    Path("m").write_text("an older model")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    printed = run_regdsl(f"fit {line} -o m", code=2)
    assert cause in printed.err
    assert printed.out == ""
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_terminal_codes_in_a_message_are_escaped(run_regdsl):
    assert "\x1b" not in run_regdsl("check \x1b[31m.reg", code=2).err


def test_terminal_codes_in_a_cell_are_escaped_in_a_terminal_only(run_regdsl, rows, monkeypatch):
    rows.assign(key="\x1b[31m").to_csv("data.csv", index=False)
    run_regdsl("fit ridge.reg data.csv --target y --id key --solver native -o m")
    assert "\n\x1b[31m," in run_regdsl("predict m data.csv").out
    monkeypatch.setattr(sys.stdout.buffer, "isatty", lambda: True)
    assert "\n\\x1b[31m," in run_regdsl("predict m data.csv").out


@pytest.mark.skipif(os.name != "posix", reason="needs a named pipe")
def test_a_spec_in_a_pipe_is_rejected_as_such(run_regdsl):
    os.mkfifo("piped.reg")
    assert "is a pipe" in run_regdsl("fit piped.reg data.csv --target y", code=2).err


def test_explain_names_the_solver_that_fit_uses(run_regdsl):
    solver = json.loads(run_regdsl("fit ridge.reg data.csv --target y --json").out)["solver"]
    assert f"solver: {solver}" in run_regdsl("explain ridge.reg data.csv --target y").out


def test_fmt_rewrites_only_when_asked(run_regdsl):
    Path("ridge.reg").write_text(unformatted := "loss   squared # why\npenalty 0.1*l2")
    assert run_regdsl("fmt ridge.reg").out == (formatted := "loss squared  # why\npenalty 0.1 * l2\n")
    run_regdsl("fmt ridge.reg --check", code=1)
    assert Path("ridge.reg").read_text() == unformatted
    run_regdsl("fmt ridge.reg --write")
    assert Path("ridge.reg").read_text() == formatted


@pytest.mark.parametrize("name", ["data.csv", "data.npz"])
def test_fitting_a_plain_file_loads_no_slow_library(rows, name):
    np.savez("data.npz", X=rows[FEATURES].to_numpy(), y=rows.y.to_numpy())
    line = f"-X importtime -m regdsl fit ridge.reg {name} --target y --solver native"
    process = subprocess.run([sys.executable, *line.split()], capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "regdsl.api.fitting" in loaded
    assert loaded.isdisjoint({"sklearn", "pandas", "cvxpy", "matplotlib", "networkx", "rich"})
    assert ("polars" in loaded) == (name == "data.csv")


@pytest.mark.skipif(os.name != "posix", reason="needs a named pipe")
def test_ctrl_c_exits_with_130_and_writes_nothing():
    os.mkfifo("slow.csv")
    line = "-m regdsl fit ridge.reg slow.csv --target y -o m"
    with (
        subprocess.Popen([sys.executable, *line.split()], stderr=subprocess.PIPE) as process,
        Path("slow.csv").open("w"),
    ):
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 130
        assert b"Traceback" not in process.stderr.read()
    assert not Path("m").exists()
