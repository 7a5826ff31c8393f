"""Patient groups from file names, DICOM tags and table columns."""

import shlex

import numpy as np
import pytest

from automed.data.validation import collect_warnings
from tests.data.helpers import TABLE_ROWS, write_table
from tests.helpers import (
    IMAGE_NAMES,
    load_source_dataset,
    require_public_dataset,
    write_dicom,
    write_images,
)


def test_chest_xray_has_only_exact_duplicates_and_suggested_pattern_groups_patients():
    source = require_public_dataset("chest_xray")
    dataset = load_source_dataset(source)
    assert len(dataset.records) - len(set(dataset.duplicate_ids)) == 32  # byte-identical files
    assert dataset.summary.channels == 1
    pattern = shlex.split(collect_warnings(dataset)[-1].partition("--group-pattern")[2])[0]
    grouped = load_source_dataset(source, group_pattern=pattern)
    patients = {
        record.name.split("/")[2]: group
        for record, group in zip(grouped.records, grouped.groups, strict=True)
    }
    assert patients["person1_bacteria_1.jpeg"] == patients["person1_bacteria_2.jpeg"]
    assert patients["IM-0429-0001.jpeg"] == patients["IM-0429-0001-0001.jpeg"]
    assert not [leak for leak in grouped.summary.leaks if leak.split == "val"]


def test_group_pattern_is_suggested_only_for_repeated_stems(tmp_path):
    names = [f"{label}/{label}_{index:03d}.png" for label in "abcdef" for index in range(9)]
    write_images(tmp_path / "unique", names)
    assert collect_warnings(load_source_dataset(tmp_path / "unique")) == []

    names = [
        f"{label}/{label}{patient}_view{view}.png"
        for label in "ab"
        for patient in range(6)
        for view in "12"
    ]
    write_images(tmp_path / "repeated", [*names, "a/other.png"])
    assert "--group-pattern" in collect_warnings(load_source_dataset(tmp_path / "repeated"))[0]
    summary = load_source_dataset(tmp_path / "repeated", group_pattern=r"(\w\d+)_").summary
    assert summary.groups == 12
    assert "by image for the 1 without a patient id" in summary.split_description


@pytest.mark.parametrize(
    ("id_template", "group_count"), [("P{}", 10), ("", 0), ("ANON", 0), ("constant id", 0)]
)
def test_dicom_files_without_suffix_are_grouped_by_patient_id(tmp_path, id_template, group_count):
    rng = np.random.default_rng(0)
    for index, name in enumerate(IMAGE_NAMES):
        path = tmp_path / name[0] / (f"IM{index}" if index % 2 else f"1.2.840.{index}")
        pixels = rng.integers(0, 4096, (12, 12), dtype=np.uint16)
        write_dicom(path, pixels, PatientID=id_template.format(index // 2))
    summary = load_source_dataset(tmp_path).summary
    assert (summary.classes, summary.groups) == ({"a": 10, "b": 10}, group_count)
    assert summary.group_column == ("PatientID" if group_count else None)


def test_lesion_ids_numbered_per_patient_do_not_merge_patients(table_directory):
    # Each patient id occurs with and without a leading zero.
    rows = [
        f"{row},{index // 2:0{index % 2 + 1}d},{index % 2}" for index, row in enumerate(TABLE_ROWS)
    ]
    table = write_table(table_directory, ["image,label,patient,lesion_id", *rows])
    assert load_source_dataset(table).summary.groups == 10


@pytest.mark.parametrize("column_name", ["patient_id", "lesion_id"])
def test_unique_dicom_patient_ids_do_not_override_table_ids(tmp_path, column_name):
    rng, lines = np.random.default_rng(0), [f"image,label,{column_name}"]
    for index in range(24):
        pixels = rng.integers(0, 4096, (12, 12), dtype=np.uint16)
        write_dicom(tmp_path / f"{index}.dcm", pixels, PatientID=f"random{index}")
        lines.append(f"{index},{index // 12},{index // 3}")
    assert load_source_dataset(write_table(tmp_path, lines)).summary.groups == 8


def test_patient_and_lesion_columns_both_group_images(table_directory):
    rows = [
        f"{row},{0 if index < 4 else 'NA'},L{index // 2}" for index, row in enumerate(TABLE_ROWS)
    ]
    table = write_table(table_directory, ["image,label,Patient ID,lesion_id", *rows])
    assert load_source_dataset(table).groups[:8] == ["0", "0", "0", "0", "L2", "L2", "L3", "L3"]
    assert load_source_dataset(table, group="lesion_id").summary.groups == 10
