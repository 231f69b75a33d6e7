"""Data files of every format, and CSV files as people save them."""

import csv

import numpy as np
import polars as pl
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import mmwrite
from sklearn.datasets import dump_svmlight_file

import regdsl as rd
from regdsl.common.atomic import open_atomic
from regdsl.io.inputs import read_input
from regdsl.io.options import ReadOptions
from regdsl.io.spreadsheet import write_csv
from regdsl.io.tables import read_table
from regdsl_solvers.common.arrays import to_dense

PLAIN = "size,mass,color\n1234.5,-2,red\n0.25,1500,dark blue\n"
NUMBERS = [[1234.5, -2], [0.25, 1500]]


@pytest.fixture
def save_file(tmp_path):
    def save(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


DIALECTS = {
    "plain": PLAIN,
    "byte-order mark": "\ufeff" + PLAIN,
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "no final newline": PLAIN.rstrip(),
    "tabs": PLAIN.replace(",", "\t"),
    "semicolons": PLAIN.replace(",", ";"),
    "decimal commas": PLAIN.replace(",", ";").replace(".", ","),
    "thousands points": "size;mass;color\n1.234,5;-2;red\n0,25;1.500;dark blue\n",
    "thousands commas": 'size,mass,color\n"1,234.5",−2,red\n0.25,"1,500",dark blue\n',
    "spaces": PLAIN.replace(",", " , "),
    "quoted": '"size","mass","color"\n"1234.5","-2","red"\n"0.25","1500","dark blue"\n',
    "space before quotes": 'size, mass, "color"\n1234.5, -2, "red"\n0.25, 1500, "dark blue"\n',
    "title": "Samples of March\n\n" + PLAIN,
    "padded title": "Samples of March,,\n,,\n" + PLAIN,
    "separator line": "sep=;\n" + PLAIN.replace(",", ";"),
    "empty rows": PLAIN.replace("red\n", "red\n\n  \n,,\n") + ",,\n\n",
    "trailing separator": PLAIN.replace("\n", ",\n"),
    "mixed line endings": PLAIN.replace("red\n", "red\r\n"),
    "runs of spaces": 'size   mass color\n 1234.5 -2   red\n0.25 1500 "dark blue"  \n',
    "separators after rows only": PLAIN.replace("red\n", "red,\n").replace("blue\n", "blue,,\n"),
    "numpy header": "# " + PLAIN,
}


@pytest.mark.parametrize("text", DIALECTS.values(), ids=DIALECTS)
def test_every_dialect_of_a_csv_file_gives_the_same_table(save_file, text):
    table = read_table(save_file(text))
    assert table.names == ("size", "mass", "color")
    assert table.to_matrix(["size", "mass"]).tolist() == NUMBERS
    assert table.to_text("color").to_array().tolist() == ["red", "dark blue"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("a,b\n\n,\n", "no rows"),
        ("a,b,a\n1,2,3\n", "more than one column named 'a'"),
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3 has more cells"),
        ("a,b\n1,2\n3,,,4\n6,7\n", "line 3 has more cells"),
        ('a,b\n"x,\ny,z",2\n3,,,4\n6,7\n', "line 4 has more cells"),
        ('a,b\n"x\ny",2\n3,4,5', "line 4 has more cells"),
        ("a;b\n7;2\n13.000;3\n", "line 3, column 'a'.*--decimal"),
        ("a;b\n1.5;1,5\n1.250;2,5\n", "line 3, column 'a'.*--decimal"),
        ('a,b\n1,"open\n2,x\n', "line 2: a quotation mark"),
        ("a;b\n1,234;2\n", "line 2, column 'a'.*--decimal"),
        ("1.5,oak\n2.5,elm\n3.5,oak\n", "line 1 looks like a row of data.*--no-header"),
        ('a\tb\n"opens\t1\nplain\t2\n12"\t3\n', "line 2: a quotation mark"),
        ("a,b\n1,é\n".encode("cp1252"), "--encoding"),
    ],
)
def test_a_ambiguous_csv_file_is_rejected_with_the_cause(save_file, content, cause):
    with pytest.raises(rd.Error, match=cause):
        read_table(save_file(content))


def test_options_settle_the_decimal_mark_and_the_encoding(save_file):
    path = save_file("a;é\n1,234;2\n".encode("cp1252"))
    assert read_table(path, ReadOptions(encoding="cp1252", decimal_mark=",")).to_matrix(["a", "é"]).tolist() == [
        [1.234, 2]
    ]
    assert read_table(path, ReadOptions(encoding="cp1252", decimal_mark=".")).to_matrix(["a", "é"]).tolist() == [
        [1234, 2]
    ]


def test_among_semicolons_one_number_proves_the_decimal_point(save_file):
    assert read_table(save_file("a;b\n1.250;0.5\n")).to_matrix(["a", "b"]).tolist() == [[1.25, 0.5]]


@pytest.mark.parametrize("title", ["Samples, March, 2024", "Exported,Monday,\nBy,Ann,", "Mass", "Mass,,"])
def test_an_expected_name_finds_the_header_below_any_title(save_file, title):
    assert (
        read_table(save_file(f"{title}\n{PLAIN}"), ReadOptions(expected_columns=["mass"]))
        .to_matrix(["size", "mass"])
        .tolist()
        == NUMBERS
    )


def test_a_row_of_data_is_never_taken_for_the_header(save_file):
    assert read_table(save_file("a,b\n1,n\n2,y\n3,n\n"), ReadOptions(expected_columns=["y"])).names == ("a", "b")


@pytest.mark.parametrize(
    ("header", "expected", "names"),
    [
        ("AGE,Dose", ["age", "dose"], ("age", "dose")),
        ("AGE,Age", ["age"], ("AGE", "Age")),
        ("AGE,Age", ["age", "Age"], ("age", "Age")),
        ("age,dose", ["age", "AGE"], ("age", "dose")),
        ("age,dose", ["Age", "AGE"], ("age", "dose")),
    ],
)
def test_a_name_matches_in_any_case_unless_another_competes(save_file, header, expected, names):
    assert read_table(save_file(f"{header}\n1,2\n"), ReadOptions(expected_columns=expected)).names == names


def test_a_single_letter_in_the_other_case_warns(save_file):
    with pytest.warns(rd.DataWarning, match="no column 't', so its column 'T'"):
        assert read_table(save_file("T,x\n007,2\n"), ReadOptions(text_columns=["t"])).to_text(
            "t"
        ).to_array().tolist() == ["007"]


def test_missing_marks_and_truth_values_are_numbers(save_file):
    table = read_table(save_file("a,b\nNA,TRUE\n?,false\n2,\n"))
    np.testing.assert_array_equal(table.to_matrix(["a", "b"]), [[np.nan, 1], [np.nan, 0], [2, np.nan]])


def test_messages_count_the_lines_of_the_file(save_file):
    table = read_table(save_file('Title\n\nnote,x\n"two\nlines",1\n\nshort,oops\n'))
    with pytest.raises(rd.Error, match="line 7, column 'x': 'oops' is not a number"):
        table.to_matrix(["x"])


@pytest.mark.parametrize("gap", ["1", ""])
def test_a_quotation_mark_inside_a_cell_merges_no_rows(save_file, gap):
    table = read_table(save_file(f'part,x\n5" nail,{gap}\nscrew,2\n3" nail,3\nbolt,4\n'))
    assert table.to_text("part").to_array().tolist() == ['5" nail', "screw", '3" nail', "bolt"]


def test_a_single_column_of_documents_is_not_split(save_file):
    documents = ["one; two", "three; four", "five; six"]
    assert (
        read_table(save_file("\n".join(["body", *documents])), ReadOptions(text_columns=["body"]))
        .to_text("body")
        .to_array()
        .tolist()
        == documents
    )


@pytest.mark.parametrize(
    ("text", "cause"), [(",a,b\n0,1,2\n1,3,4\n", "column 1 has no name"), ("a,b\nx,1\ny,2\nTotal,3\n", "row of sums")]
)
def test_a_row_index_and_a_row_of_totals_warn(save_file, text, cause):
    with pytest.warns(rd.DataWarning, match=cause):
        assert read_table(save_file(text)).names == ("a", "b")


def test_formulas_are_written_as_text_and_numbers_are_not(tmp_path):
    write_csv(tmp_path / "out.csv", ["=name"], [["=1+1", "@a", "-2+3", "-2.5", "-", -1, None]])
    with (tmp_path / "out.csv").open(newline="") as file:
        assert [cell for (cell,) in csv.reader(file)] == ["'=name", "'=1+1", "'@a", "'-2+3", "-2.5", "-", "-1", ""]


@settings(max_examples=40)
@given(st.lists(st.tuples(st.text("=+-@',;\"\n0a ").map(str.strip), st.floats(allow_infinity=False)), min_size=1))
def test_written_cells_read_back(tmp_path, rows):
    texts, numbers = zip(*rows, strict=True)
    write_csv(tmp_path / "out.csv", ["n", "word", "x"], [range(len(rows)), texts, numbers])
    table = read_table(tmp_path / "out.csv", ReadOptions(text_columns=["word"]))
    assert table.to_text("word").to_array().tolist() == [word or None for word in texts]
    np.testing.assert_array_equal(table.to_matrix(["x"]).ravel(), numbers)


def test_parquet_keeps_long_ids_and_categories(tmp_path):
    color = pl.Series(["1", "2"], dtype=pl.Categorical)
    pl.DataFrame({"id": [2**60 + 1, 2], "x": [0.5, None], "color": color}).write_parquet(tmp_path / "a.parquet")
    table = read_table(tmp_path / "a.parquet")
    assert table.to_text("id").to_array().tolist() == [str(2**60 + 1), "2"]
    assert table.declared_levels == {"color": ()}
    np.testing.assert_array_equal(table.to_matrix(["x"]), [[0.5], [np.nan]])


def test_npz_flattens_further_axes_row_major(tmp_path):
    X = np.arange(24).reshape(2, 3, 4)
    np.savez(tmp_path / "a.npz", X=X, y=np.eye(2), label_names=["cat", "dog"], school=[7, 8])
    table = read_table(tmp_path / "a.npz")
    assert table.to_matrix(table.names).tolist() == [list(range(12)), list(range(12, 24))]
    assert table.target_names == ("cat", "dog")
    assert table.to_numbers("school").tolist() == [7, 8]


@pytest.mark.parametrize("zero_based", [False, True])
def test_svmlight_files_match_whichever_indices_each_uses(tmp_path, zero_based):
    train, test = np.array([[1.0, 0, 2], [0, 3, 0]]), np.array([[0, 5.0, 0]])
    dump_svmlight_file(train, [1, -1], str(tmp_path / "train.svm"), zero_based=zero_based)
    dump_svmlight_file(test, [1], str(tmp_path / "test.txt"), zero_based=zero_based)
    table = read_table(tmp_path / "train.svm")
    assert to_dense(table.to_matrix(table.names)).tolist() == train.tolist()
    assert table.to_numbers("y").tolist() == [1, -1]
    assert to_dense(read_table(tmp_path / "test.txt").to_matrix(table.names)).tolist() == test.tolist()


def test_svmlight_with_several_labels_a_row(save_file):
    table = read_table(save_file("0,2 1:1\n1 2:1\n", "a.svm"))
    assert table.to_matrix(table.target_names).tolist() == [[1, 0, 1], [0, 1, 0]]


@pytest.mark.parametrize("rows", ["1.5,red,1,ab\n0,blue,0,?\n?,?,0,c\n", "{0 1.5,2 1,3 ab}\n{1 blue}\n{0 ?,1 ?,3 c}\n"])
def test_dense_and_sparse_arff(save_file, rows):
    kinds = {"x": "numeric", "color": "{red,blue}", "flag": "{0,1}", "note": "string"}
    head = "".join(f"@attribute {name} {kind}\n" for name, kind in kinds.items())
    table = read_table(save_file(f"@relation r\n{head}@data\n% a remark\n{rows}", "a.arff"))
    assert sp.issparse(table.numbers) == rows.startswith("{")
    np.testing.assert_array_equal(to_dense(table.to_matrix(["x", "flag"])), [[1.5, 1], [0, 0], [np.nan, 0]])
    assert table.to_text("color").to_array().tolist() == ["red", "blue", None]
    assert table.to_text("note").to_array().tolist() == ["ab", None, "c"]


@pytest.mark.parametrize("name", ["a.npz", "a.parquet", "a.svm", "a.arff", "a.xlsx", "a.csv.gz", "a.json"])
@pytest.mark.parametrize("content", [b"", b"not what it claims"])
def test_a_damaged_file_is_rejected_by_name(save_file, name, content):
    with pytest.raises(rd.Error, match=name):
        read_table(save_file(content, name))


def test_a_matrix_reads_from_every_kind_of_file(tmp_path):
    P = np.array([[1.0, -1, 0], [0, 1, -1]])
    np.save(tmp_path / "P.npy", P)
    np.savez(tmp_path / "dense.npz", P=P)
    sp.save_npz(tmp_path / "sparse.npz", sp.csr_array(P))
    mmwrite(tmp_path / "P.mtx", sp.coo_array(P))
    np.savetxt(tmp_path / "bare.csv", P, delimiter=",")
    np.savetxt(tmp_path / "spaced.txt", P)
    np.savetxt(tmp_path / "named.csv", P, delimiter=",", header="a,b,c")
    for path in tmp_path.iterdir():
        assert to_dense(read_input(path)).tolist() == P.tolist(), path.name


def test_an_interrupted_write_leaves_the_old_file_and_no_temporary_file(save_file):
    def write(path):
        with open_atomic(path) as file:
            file.write(b"half")
            raise KeyboardInterrupt

    path = save_file("old")
    with pytest.raises(KeyboardInterrupt):
        write(path)
    assert [(file.name, file.read_text()) for file in path.parent.iterdir()] == [("data.csv", "old")]
