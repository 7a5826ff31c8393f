"""Parsing of CSV, Excel and Parquet files."""

import csv
import io

import openpyxl
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from automed import InputError
from tests.data.helpers import read_names_and_labels, write_table
from tests.helpers import IMAGE_NAMES

CSV_VARIATIONS = [
    *("byte order mark", "padded values", "reversed columns", "empty columns", "empty rows"),
    *("backslashes", "no suffix", "upper case"),
]


@given(
    labels=st.lists(
        st.sampled_from(["NA", "None", "007", "class", "a, b", 'say "x"', "bénin", "=1", "0"]),
        min_size=20,
        max_size=20,
    ),
    header=st.sampled_from([("image", "label"), ("Image ID", "DX"), ("file_name", "Diagnosis")]),
    delimiter=st.sampled_from(",;\t"),
    preamble=st.sampled_from(
        [[], [["Study 7"]], [["Exported", "2027"], []], [[], [], ["a; b, c"]]]
    ),
    path_template=st.sampled_from(["{}", "./{}", "C:/scans/{}"]),
    variations=st.fixed_dictionaries(dict.fromkeys(CSV_VARIATIONS, st.booleans())),
)
def test_csv_variations_give_equal_records(
    table_directory, labels, header, delimiter, preamble, path_template, variations
):
    names = [path_template.format(name) for name in IMAGE_NAMES]
    if variations["no suffix"]:
        names = [name.removesuffix(".png") for name in names]
    if variations["backslashes"]:
        names = [name.replace("/", "\\") for name in names]
    if variations["upper case"]:
        names = [name.upper() for name in names]
    rows = [header, *zip(names, labels, strict=True)]
    if variations["reversed columns"]:
        rows = [row[::-1] for row in rows]
    if variations["padded values"]:
        rows = [[f" {value} " for value in row] for row in rows]
    if variations["empty columns"]:
        rows = [["", *row, "", ""] for row in rows]
    if variations["empty rows"]:
        rows = [*rows[:5], [], ["", ""], *rows[5:], []]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(preamble + rows)
    encoding = "utf-8-sig" if variations["byte order mark"] else "utf-8"
    table = write_table(table_directory, [text.getvalue()], encoding)
    assert read_names_and_labels(table) == list(zip(IMAGE_NAMES, labels, strict=True))


def test_class_value_is_not_detected_as_column_name(table_directory):
    rows = [f"{name},{'case' if name[0] == 'a' else 'control'}" for name in IMAGE_NAMES]
    assert len(read_names_and_labels(write_table(table_directory, ["id,status", *rows]))) == 20


def test_workbook_sheet_selection_and_merged_cells(table_directory):
    workbook, path = openpyxl.Workbook(), table_directory / "labels.xlsx"
    workbook.active.append(["About this study"])
    sheet = workbook.create_sheet("labels")
    for row in (["Cohort A"], [], [None, "Image", "Grade"], [None, 77, 1], [None, "012", "None"]):
        sheet.append(row)
    workbook.save(path)
    assert read_names_and_labels(path) == [("part1/077.png", "1"), ("part2/deep/012.JPG", "None")]
    sheet.merge_cells("C4:C5")
    workbook.save(path)
    assert [label for _, label in read_names_and_labels(path)] == ["1", "1"]
    workbook.copy_worksheet(sheet)
    workbook.save(path)
    with pytest.raises(InputError, match="several sheets"):
        read_names_and_labels(path)


def test_parquet_float_labels_become_integers(table_directory):
    path = table_directory / "labels.parquet"
    parquet.write_table(pyarrow.table({"path": IMAGE_NAMES[:3], "target": [1.0, 0.0, None]}), path)
    assert read_names_and_labels(path) == [(IMAGE_NAMES[0], "1"), (IMAGE_NAMES[1], "0")]


@pytest.mark.parametrize("name", ["corrupt.xlsx", "corrupt.parquet"])
def test_corrupt_file_raises_input_error(table_directory, name):
    (table_directory / name).write_text("image,label")
    with pytest.raises(InputError, match="cannot be read"):
        read_names_and_labels(table_directory / name)
