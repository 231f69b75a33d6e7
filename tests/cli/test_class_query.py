"""`regdsl query` on a column of classes, with a directory of sheets."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_iris

import regdsl as rd

X, CODES = load_iris(return_X_y=True)
CLASSES = np.array(["cat", "=dog", "oak"])[CODES]
SPEC = "loss logistic\npenalty 0.01 * l2\n"
DATA = "m.reg pool.csv --target kind --answers sheets"


@pytest.fixture(autouse=True)
def _write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.reg").write_text(SPEC)
    Path("edges.csv").write_text("source,target\ncat,animal\n=dog,animal\noak,plant\n")
    Path("sheets").mkdir()
    pd.DataFrame(X, columns=list("abcd")).assign(kind=None).to_csv("pool.csv", index=False)


def test_rounds_fill_the_taxonomy_print_the_score_and_fit(run_regdsl):
    rows = []
    for day in range(3):
        output = run_regdsl(f"query {DATA} --constraints edges.csv -n 20 -o sheets/{day}.csv --labels known.csv")
        sheet = pd.read_csv(f"sheets/{day}.csv")
        sheet.assign(answer=CLASSES[sheet["row"]]).to_csv(f"sheets/{day}.csv", index=False)
        rows += sheet["row"].tolist()
    assert len(set(rows)) == 60
    scored = sorted(rows[:40])
    mean, error = rd.evaluate(rd.parse(SPEC), X[scored], CLASSES[scored], baselines=False).get_score("spec")
    assert f"accuracy on 40 labeled rows: {mean:.3f} ± {error:.3f}" in output.err
    known = pd.read_csv("known.csv").dropna()
    assert known["row"].tolist() == scored
    assert known["animal"].tolist() == (CODES[scored] < 2).tolist()
    assert set(known["kind"]) == {"cat", "'=dog", "oak"}
    run_regdsl(f"fit {DATA} --constraints edges.csv -o m.model")
    assert_allclose(rd.load("m.model").coef, rd.fit(rd.parse(SPEC), X[rows], CLASSES[rows]).coef, atol=2e-3)
    assert "accuracy of 60 rows" in run_regdsl(f"evaluate {DATA} --classes cat,=dog,oak --no-baselines").out


def test_interactive_answers_are_saved_and_resumed(run_regdsl, monkeypatch):
    command = f"query {DATA} --classes cat,=dog,skip --interactive -o sheets/mine.csv"
    monkeypatch.setattr("sys.stdin", io.StringIO("CAT\nbird\n=dog\ns\nskip\nq\n"))
    assert "'bird' is not a class" in run_regdsl(command).out
    monkeypatch.setattr("sys.stdin", io.StringIO("cat\n"))
    run_regdsl(f"{command} --labels known.csv")
    sheet = pd.read_csv("sheets/mine.csv")
    assert sheet["answer"].tolist() == ["cat", "'=dog", "?", "skip", "cat"]
    assert pd.read_csv("known.csv")["kind"][sheet["row"]].fillna("?").tolist() == sheet["answer"].tolist()


def test_directory_reads_workbooks_and_warns_of_other_files(run_regdsl):
    answers = {"row": [0, 60, 120], "label": "kind", "answer": ["cat", "animal", "oak"]}
    pd.DataFrame(answers).to_excel("sheets/a.xlsx", index=False)
    Path("sheets/~$a.xlsx").write_text("a lock")
    Path("sheets/notes.md").write_text("notes")
    output = run_regdsl(f"fit {DATA} --constraints edges.csv")
    assert "2 labeled rows" in output.out
    assert "notes.md is left out" in output.err
    assert "1 rows of 'kind' name an ancestor" in output.err
    assert "~$" not in output.err


@pytest.mark.parametrize(
    ("lines", "arguments", "message"),
    [
        ("0,kind,cta", "--classes cat,oak", "line 2: 'cta' is not a class of 'kind'"),
        ("0,kind,cat", "", "list them all with --classes"),
        ("0,kind,cat\n0,kind,plant", "--constraints edges.csv", "is 'plant', which contradicts sheets/a.csv, line 2"),
        ("0,animal,no\n0,kind,cat", "--constraints edges.csv", "is 'cat', which contradicts sheets/a.csv, line 2"),
        ("0,kind,cat", "--classes cat,oak -o sheets/a.csv", "not replaced"),
        ("0,kind,cat", "--classes cat,oak --labels sheets/a.csv", "also an input"),
        ("0,kind,cat", "--classes cat,oak --labels sheets/b.csv", "outside the --answers directory"),
        ("0,kind,cat", "--classes cat,oak --interactive", "name one with -o"),
    ],
)
def test_invalid_round_is_rejected_and_keeps_the_sheet(run_regdsl, lines, arguments, message):
    Path("sheets/a.csv").write_text(text := f"row,label,answer\n{lines}\n")
    assert message in run_regdsl(f"query {DATA} {arguments}", code=2).err
    assert Path("sheets/a.csv").read_text() == text
