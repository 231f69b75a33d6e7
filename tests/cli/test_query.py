"""`regdsl query` and its answer sheets."""

import csv
import io
import sys
from pathlib import Path

import numpy as np
import pytest

import regdsl as rd
from regdsl.cli import run as run_command
from regdsl.io.answers import apply_answers, lock_sheet, read_answers

LABELS = ["cat", "pet", "=loud"]
DATA = ("pets.reg", "pets.csv", "--target", ",".join(LABELS), "--id", "name", "--drop", "note")
X = np.random.default_rng(0).standard_normal((30, 2))
TRUTH = np.column_stack([X[:, 0] > 0.5, X[:, 0] > 0, X[:, 1] > 0])


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("pets.reg").write_text("loss logistic\npenalty 0.05 * l2\nconstraint cat -> pet\n")
    lines = [f"{k:03},=note {k},{a},{b},,," for k, (a, b) in enumerate(X)]
    Path("pets.csv").write_text("\n".join(["name,note,a,b," + ",".join(LABELS), *lines]))

    def run(command, *arguments, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        return run_command([command, *DATA, *arguments]), *capsys.readouterr()

    return run


def read_lines(path, **dialect):
    return list(csv.DictReader(io.StringIO(Path(path).read_text("utf-8-sig")), **dialect))


def get_cell(line):
    return int(line["name"]), LABELS.index(line["label"].lstrip("'"))


def fill_answers(path, pending_count=0):
    lines = read_lines(path)
    for line in lines[pending_count:]:
        line["answer"] = "Yes" if TRUTH[get_cell(line)] else "0"
    with Path(path).open("w", newline="") as file:
        writer = csv.DictWriter(file, list(lines[0]))
        writer.writeheader()
        writer.writerows(lines)
    return [get_cell(line) for line in lines]


def test_successive_sheets_never_repeat_a_question_and_fit_takes_them(run):
    sheets, asked, known = [], [], np.full(TRUTH.shape, np.nan)
    for day in range(3):
        assert run("query", "-n", "15", "-o", f"{day}.csv", "--show", "note", *sheets)[0] == 0
        assert all(line["note"] == f"'=note {get_cell(line)[0]}" for line in read_lines(f"{day}.csv"))
        asked += (cells := fill_answers(f"{day}.csv", pending_count=2))
        known[*zip(*cells[2:], strict=True)] = TRUTH[*zip(*cells[2:], strict=True)]
        sheets += ["--answers", f"{day}.csv"]
    assert len(set(asked)) == 45
    assert run("fit", *sheets, "-o", "pets.model")[0] == 0
    expected = rd.fit(rd.parse("loss logistic\npenalty 0.05 * l2\nconstraint 0 -> 1"), X, known)
    np.testing.assert_allclose(rd.load("pets.model").coef, expected.coef, atol=1e-3)


def test_only_a_blank_sheet_is_replaced(run):
    assert run("query", "-o", "todo.csv")[0] == run("query", "-o", "todo.csv")[0] == 0
    assert run("query", "-o", "todo.csv", "--answers", "todo.csv")[0] == 2
    fill_answers("todo.csv", pending_count=19)
    Path("headless.csv").write_text("004,cat,yes\n")
    assert run("query", "--answers", "headless.csv")[0] == 2
    for path in Path("todo.csv"), Path("pets.csv"), Path("headless.csv"):
        before = path.read_bytes()
        assert run("query", "-o", path.name)[0] == 2
        assert path.read_bytes() == before


def test_an_empty_sheet_ends_the_loop(run):
    lines = [f"{k:03},{label},skip" for k in range(30) for label in LABELS]
    Path("done.csv").write_text("\n".join(["name,label,answer", *lines]))
    assert "No question is left" in run("query", "--answers", "done.csv", "-o", "last.csv")[2]
    assert run("query", "--answers", "done.csv", "--answers", "last.csv")[:2] == (0, "name,label,answer\n")


def test_edges_add_rules_and_a_violation_names_its_line(run):
    Path("done.csv").write_text("name,label,answer\n004,cat,yes\n004,=loud,yes\n")
    Path("edges.csv").write_text("Source;Target;kind;probability\npet;=loud;excludes;\ncat;pet;;0,9\n")
    assert run("query", "--answers", "done.csv")[0] == 0
    code, _, message = run("query", "--answers", "done.csv", "--constraints", "edges.csv")
    assert code == 2
    assert "done.csv, line 3" in message
    assert 'exclusive(pet, "=loud")' in message


def test_fit_takes_the_edges_too(run):
    Path("done.csv").write_text("name,label,answer\n000,cat,yes\n001,pet,no\n002,=loud,yes\n")
    Path("edges.csv").write_text("source,target,kind,Remarks\nPET,=loud,Excludes,by the rules of the house\n")
    code, _, message = run("fit", "--answers", "done.csv", "--constraints", "edges.csv", "-o", "pets.model")
    assert code == 0
    assert "'Remarks' is left out" in message
    spec = rd.parse("loss logistic\npenalty 0.05 * l2\nconstraint 0 -> 1\nconstraint exclusive(1, 2)")
    known = np.full(TRUTH.shape, np.nan)
    known[range(3), range(3)] = 1, 0, 1
    np.testing.assert_allclose(rd.load("pets.model").coef, rd.fit(spec, X, known).coef, atol=1e-3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("source,target,type\ncat,pet,excludes", "'type' holds kinds of edges"),
        ("source,target\ncats,pet", "line 2, column 'source': 'cats' is not among the targets; did you mean 'cat'"),
        ("source,target,kind\ncat,,implies", "line 2, column 'target': the label is missing"),
        ("source,target,probability\ncat,pet,often", "line 2, column 'probability': 'often' is not a number"),
    ],
)
def test_an_invalid_edge_is_rejected_with_its_location(run, text, cause):
    Path("edges.csv").write_text(text)
    code, _, message = run("query", "--constraints", "edges.csv")
    assert code == 2
    assert cause in message


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_sheet_reads_back_under_the_encoding_of_the_data(run, encoding):
    Path("pets.csv").write_text(Path("pets.csv").read_text().replace("\n0", "\né"), encoding=encoding)
    assert run("query", "--encoding", encoding, "-o", "todo.csv")[0] == 0
    assert run("query", "--encoding", encoding, "--answers", "todo.csv", "-o", "next.csv")[0] == 0


@pytest.mark.parametrize("mode", [(), ("--interactive",)])
def test_a_sheet_has_one_writer_under_any_name(run, mode):
    Path("link.csv").symlink_to("mine.csv")
    with lock_sheet(Path("link.csv")):
        code, _, message = run("query", *mode, "-o", "mine.csv", stdin="y\n")
    assert code == 2
    assert "another regdsl query" in message
    assert run("query", *mode, "-o", "mine.csv", stdin="y\n")[0] == 0
    assert not list(Path().glob(".*"))


def test_no_answer_is_taken_that_could_not_be_kept(run):
    assert run("query", "--interactive", "-o", "nowhere/mine.csv", stdin="y\n")[:2] == (2, "")


def test_interactive_mode_appends_each_answer_in_the_sheets_own_dialect(run):
    before = "\ufeffanswer;label;name\r\nno;pet;029".encode()
    Path("mine.csv").write_bytes(before)
    assert run("query", "--interactive", "-o", "mine.csv", stdin="y\nperhaps\ns\nN\n")[0] == 0
    assert run("query", "--interactive", "-o", "mine.csv", stdin="s\nq\ny\n")[0] == 0
    lines = read_lines("mine.csv", delimiter=";")
    assert [line["answer"] for line in lines] == ["no", "yes", "skip", "no", "skip"]
    assert len(set(map(get_cell, lines))) == 5
    assert Path("mine.csv").read_bytes().startswith(before)
    assert run("query", "--interactive", "-o", "new.csv", "-n", "1", stdin="n\nn\n")[0] == 0
    assert [line["answer"] for line in read_lines("new.csv")] == ["no"]


def apply_sheet(directory, text):
    (directory / "sheet.csv").write_bytes(text.encode())
    Y = np.array([[np.nan, np.nan], [np.nan, np.nan], [1, np.nan]])
    names = (["cat", "pet"], ["0", "1", "2"])
    return apply_answers(Y, read_answers([directory / "sheet.csv"], *names), *names)


@pytest.mark.parametrize(
    "text",
    [
        "row,label,answer\n0,cat,yes\n1,pet,no\n2,pet,\n",
        "\ufeffRow;Label;Answer\r\n0;cat;1,0\r\n;;\r\n1;pet;0,0\r\n2;pet;\r\n",
        "Monday's questions\n\nrow,label,answer,notes\n0, Cat , TRUE ,sure\n1.0,pet,n\n,,,a remark\n2,pet,?,\n",
        "answer\trow\tlabel\n1\t0\tcat\n0\t1\tpet\n\t1\tpet\n1\t2\tcat",
    ],
)
def test_sheets_as_people_save_them(tmp_path, text):
    np.testing.assert_array_equal(apply_sheet(tmp_path, text), [[1, np.nan], [np.nan, 0], [1, np.nan]])


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("0,cat,maybe", "line 2: 'maybe' is not an answer"),
        ("0,cat,1\n0,cat,no", "line 3 says no to 'cat' of row 0, but .*line 2 says yes"),
        ("2,cat,no", "the data says yes"),
        ("3,cat,no", "no row '3'"),
        ("0,cats,no", "no label 'cats'"),
        (",cat,no", "the row is missing"),
    ],
)
def test_an_invalid_line_is_rejected_with_its_location(tmp_path, lines, cause):
    with pytest.raises(rd.Error, match=cause):
        apply_sheet(tmp_path, f"row,label,answer\n{lines}\n")
