"""Workbooks, compressed files, R's tables, ARFF, svmlight and Parquet."""

import bz2
import gzip
import lzma

import numpy as np
import openpyxl
import pandas as pd
import pytest

import regdsl as rd
from regdsl.io.options import ReadOptions
from regdsl.io.tables import read_table
from regdsl_solvers.common.arrays import to_dense

ARFF_HEADER = "@relation r\n@attribute x numeric\n@attribute color {red,blue}\n@data\n"


@pytest.fixture
def read_text(tmp_path):
    def read(text, name="data.csv", **options):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return read_table(tmp_path / name, ReadOptions(**options))

    return read


def get_text(table, name):
    return table.to_text(name).to_array().tolist()


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
@pytest.mark.parametrize(
    ("name", "text"), [("a.csv", "x\n7\n"), ("a.svm", "0 1:7\n"), ("a.arff", ARFF_HEADER + "7,red")]
)
def test_compressed_text(tmp_path, suffix, module, name, text):
    path = tmp_path / f"{name}.{suffix}"
    path.write_bytes(module.compress(text.encode()))
    assert to_dense(read_table(path).numbers)[0, 0] == 7


@pytest.mark.parametrize("separator", [" ", "\t", ","])
def test_r_table_with_row_names(read_text, separator):
    text = '"x"|"y"\n"1"|0.5|"a b"\n"2"|NA|"c"\n"3"|2|"c"\n'.replace("|", separator)
    with pytest.warns(rd.DataWarning, match="column 1 has no name"):
        table = read_text(text)
    np.testing.assert_array_equal(table.to_numbers("x"), [0.5, np.nan, 2])
    assert get_text(table, "y") == ["a b", "c", "c"]


def test_decimal_commas_are_not_mistaken_for_row_names(read_text):
    assert read_text("x\n1,5\n2,5\n3,5\n", expected_columns=["x"]).to_numbers("x").tolist() == [1.5, 2.5, 3.5]
    with pytest.raises(rd.Error, match="line 2 has more cells"):
        read_text("n,x\n1,1,5\n2,2,5\n3,3,5\n")


@pytest.mark.parametrize("header", ["# x y", "# written by a script\nx y"])
def test_space_separated_table_below_a_comment(read_text, header):
    assert read_text(f"{header}\n1 2\n3 4\n5 6\n", label_columns=["y"]).to_numbers("y").tolist() == [2, 4, 6]


def test_the_default_header_of_pandas(read_text):
    with pytest.warns(rd.DataWarning, match="read as a header|has no name"):
        assert read_text(",0,1\n0,1.5,2\n1,3,4\n").names == ("0", "1")


def test_unquoted_tab_separated_text_keeps_its_quotation_marks(read_text):
    assert get_text(read_text('body\ty\n"Great" film\t1\n"dull\t0\n'), "body") == ['"Great" film', '"dull']


@pytest.mark.parametrize("empty", ['""', ""])
def test_an_empty_document_keeps_its_row(read_text, empty):
    assert get_text(read_text(f"body\none two\n{empty}\nthree\n\n"), "body") == ["one two", None, "three"]


@pytest.mark.parametrize("late_cell", ["NA", " 7 ", '"1,234.5"'])
def test_a_nonstandard_number_below_the_sample(read_text, late_cell):
    table = read_text("x,y\n" + "0.5,1\n" * 100 + f"{late_cell},2\n")
    assert table.to_numbers("y").sum() == 102
    assert "x" in table.column_indices


def test_a_numeric_header_above_other_types_is_a_header(read_text):
    assert read_text("900,902,octane\n0.1,0.2,88\n").names == ("900", "902", "octane")


def test_a_row_of_wavelengths_is_ambiguous_even_where_no_header_is_needed(read_text):
    text = ",".join(map(str, range(900, 910))) + "\n" + "1,0," * 4 + "1,0\n"
    with pytest.raises(rd.Error, match="--header"):
        read_text(text, may_lack_header=True)
    assert len(read_text(text, has_header=True)) == 1
    assert len(read_text(text, has_header=False)) == 2


def test_a_last_row_that_may_be_a_level_is_kept(read_text):
    with pytest.warns(rd.DataWarning, match="delete it"):
        assert len(read_text("quality,x\nGood,1\nAverage,2\n")) == 2
    assert len(read_text("damage,x\nPartial,1\nTotal,2\n", keeps_total_row=True)) == 2


def test_workbook_with_a_cover_sheet_a_title_and_a_total(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("data")
    for row in (["Sales"], [], ["code", "x"], ["007", 1 / 3], ["b", 2.125], ["Total", 2.5]):
        sheet.append(row)
    workbook.save(tmp_path / "a.xlsx")
    with pytest.warns(rd.DataWarning, match="only 'data'|row of sums"):
        table = read_table(tmp_path / "a.xlsx", ReadOptions(text_columns=["code"], decimal_mark=","))
    assert get_text(table, "code") == ["007", "b"]
    assert table.to_numbers("x").tolist() == [1 / 3, 2.125]
    assert "line 5" in table.describe_row(1)


def test_parquet_keeps_the_level_order_and_marks_the_index(tmp_path):
    frame = pd.DataFrame({"grade": pd.Categorical(["b", "c"], ["c", "b", "a"]), "zone": pd.Categorical([10, 9])})
    frame.set_axis(pd.Index([5, 3], name="key")).to_parquet(tmp_path / "a.parquet")
    table = read_table(tmp_path / "a.parquet")
    assert table.declared_levels == {"grade": ("c", "b", "a"), "zone": ()}
    assert table.index_names == ("key",)


def test_arff_follows_the_weka_specification(read_text):
    text = """% a comment
        @RELATION 'a name'
        @attribute 'the x' INTEGER [0,9] % a comment
        @attribute day date "yyyy-MM-dd HH:mm"
        @attribute size {small, 'very large', '?'}
        @attribute note string
        @DATA
        0.5, "2026-01-01 10:00", 'very large', 'it\\'s 5%, really' % a comment
        ?\t?\t'?'\t?, {3}
    """
    with pytest.warns(rd.DataWarning, match="instance weights"):
        table = read_text(text, "a.arff")
    np.testing.assert_array_equal(table.to_matrix(["the x", "instance_weight"]), [[0.5, 1], [np.nan, 3]])
    assert table.declared_levels == {"size": ("small", "very large", "?")}
    assert get_text(table, "size") == ["very large", "?"]
    assert get_text(table, "note") == ["it's 5%, really", None]
    assert get_text(table, "day") == ["2026-01-01 10:00", None]


@pytest.mark.parametrize("row", ["1", "1,red,2", "1,green", "one,red", "{2 1}", "{0 1,0 2}", "{0 1"])
def test_an_invalid_arff_row_is_rejected_with_its_line(read_text, row):
    with pytest.raises(rd.Error, match="line 5"):
        read_text(ARFF_HEADER + row, "a.arff")


@pytest.mark.parametrize(("relation", "expected"), [("'r: -C 1'", ("x",)), ("'r: -C -1 -S 0'", ("color",)), ("r", ())])
def test_meka_declares_labels(read_text, relation, expected):
    assert read_text(ARFF_HEADER.replace(" r\n", f" {relation}\n") + "1,red", "a.arff").target_names == expected


def test_mulan_declares_labels(read_text, tmp_path):
    (tmp_path / "a.xml").write_text('<labels xmlns="urn:labels"><label name="color"/></labels>')
    assert read_text(ARFF_HEADER + "1,red", "a-train.arff").target_names == ("color",)


def test_svmlight_keeps_query_ids_and_long_labels(read_text):
    table = read_text("1000001,7 qid:4 1:1\n1000002 qid:9 2:1\n", "a.txt")
    assert table.target_names == ("y7", "y1000001", "y1000002")
    assert get_text(table, "qid") == ["4", "9"]
    assert read_text("7 1:1\n", "b.svm", label_columns=table.target_names).target_names == table.target_names
