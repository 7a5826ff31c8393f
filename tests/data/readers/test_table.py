"""The label table reader: column inference, splits and errors."""

import pytest

from automed import InputError
from automed.data.readers import read_source
from tests.data.helpers import TABLE_ROWS, read_names_and_labels, write_table
from tests.helpers import IMAGE_NAMES, load_source_dataset, require_public_dataset, write_images


def test_one_hot_columns_give_labels(table_directory):
    table = write_table(table_directory, ["image,MEL,NV,UNK", "a/0,1.0,0.0,0.0", "a/1,0,1,0"])
    assert read_names_and_labels(table) == [("a/0.png", "MEL"), ("a/1.png", "NV")]


def test_all_zero_one_hot_rows_require_label_option(table_directory):
    table = write_table(table_directory, ["image,MEL,NV", "a/0,1,0", "a/1,0,1", "a/2,0,0"])
    with pytest.raises(InputError, match="--label 'MEL,NV'"):
        read_names_and_labels(table)
    for option, expected in [("MEL,NV", ["MEL", "NV", "other"]), ("mel", ["1", "0", "0"])]:
        assert [label for _, label in read_names_and_labels(table, label=option)] == expected


def test_splits_are_inferred_from_directories_or_any_column(tmp_path):
    labels = {f"{split}/{name}": name[0] for split in ("train", "test") for name in IMAGE_NAMES}
    write_images(tmp_path, labels)
    rows = [f"{name},{label}" for name, label in labels.items()]
    dataset = load_source_dataset(write_table(tmp_path, ["image,label", *rows]))
    assert dataset.get_split_indices("test").tolist() == list(range(20, 40))

    rows = [f"{row},{'Testing' if '/0.png' in row else 'Train'}" for row in rows]
    dataset = load_source_dataset(write_table(tmp_path, ["image,label,usage", *rows]))
    assert dataset.get_split_indices("test").tolist() == [0, 10, 20, 30]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["image,label,Label", *TABLE_ROWS], "two columns named 'label'"),
        (["image,dx,class", "a/0,x,p", "a/1,x,q"], "--label. Columns: class, dx"),
        (["image,sex,site", "a/0,m,p", "a/1,f,q"], "--label. Columns: sex, site"),
        (["left,right,label", "a/0,b/0,x", "a/1,b/1,y"], "--image-column"),
        (["image,label", "1,x"], "matches several different files.* --images"),
        (["image,label", "missing,x"], "none of the 1 images .* --images"),
        (
            [
                "image,label,note",
                *(f'{row},"x' if "a/5" in row else f"{row}," for row in TABLE_ROWS),
            ],
            "line 7 is not closed",
        ),
        (
            [",name,label", *(f"{index},missing{index},x" for index in range(9))],
            "none of the 9 images",
        ),
        (
            ["image,kind,sex_F,sex_M", *(f"{row},0,1" for row in TABLE_ROWS)],
            "label column is ambiguous",
        ),
        (["image,label,set", "a/0,x,train", "a/1,y,external"], "the split 'external'"),
        (["image,label", "a/0,0", "a/1,5", "a/2,0 5"], "multi-label table: line 4"),
        (["image,dx,age", "a/0,,40", "a/1,,40"], "has no label on line 2"),
        (["image,age", "a/0,40", "a/1,41"], "label column is ambiguous"),
        (TABLE_ROWS, "has no header"),
        (["image,label"], "has no rows"),
        (
            ["image,label", *TABLE_ROWS, "deleted.png,a"],
            r"(?s)1 of 21 images.*1 missing.*deleted\.png",
        ),
        (["image,label", "a/0.png,", *TABLE_ROWS[1:]], "a/0.png has no label on line 2"),
        (["image,label", *TABLE_ROWS, "a/0.png,b"], "line 22 lists a/0.png again"),
        (["image,label", "a/0,x", "a/1,x|y"], "multi-label table: line 3"),
        (["image,label", "a/0,x", "a/1,y", 'a/2,"x, y"'], "multi-label table: line 4"),
        (["image,x,y", "a/0,1,1", "a/1,0,1"], "multi-label table: line 2"),
        (["image,label", *TABLE_ROWS[1:], "a/0.png,a,b"], "line 21 has more values"),
        (["image,label", "a/0.png,benign.", "a/1.png,benign"], "nearly identical"),
        (["image,label", "a/0.png,a\0", "a/1.png,b"], "control characters"),
        (["image,label,split", "a/0.png,a,holdout"], "line 2 has the split 'holdout'"),
        (["image,label", "a/0.png,bénin"], "Save it as CSV in UTF-8"),
    ],
)
def test_invalid_table_raises_input_error(table_directory, lines, message):
    with pytest.raises(InputError, match=message):
        load_source_dataset(write_table(table_directory, lines, "cp1252"))


def test_ham10000_metadata_loads_without_options():
    dataset = load_source_dataset(require_public_dataset("ham10000/HAM10000_metadata.csv"))
    summary = dataset.summary
    assert (len(dataset.records), summary.classes["mel"], summary.groups) == (10015, 1113, 7470)
    assert len(set(zip(dataset.groups, dataset.splits, strict=True))) == 7470
    for name, total in summary.classes.items():
        assert dataset.get_class_counts("test")[name] / total == pytest.approx(0.15, abs=0.025)


def test_isic_2019_table_reports_empty_class_and_missing_images():
    table = require_public_dataset("ham10000/ISIC_2019_Training_GroundTruth.csv")
    source_index = read_source(table)
    assert (len(source_index.records), len(source_index.invalid_images)) == (10015, 15316)
    assert "no row has UNK" in source_index.notes[0]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("nih_Data_Entry_2017_v2020.csv", "multi-label"),
        ("nih_sample_labels.csv", "multi-label"),
        ("ISIC-2017_Training_Part3_GroundTruth.csv", "149 of 200 rows have 0"),
    ],
)
def test_unsupported_public_table_raises_input_error(name, message):
    with pytest.raises(InputError, match=message):
        read_source(require_public_dataset(f"label_files/{name}"))
