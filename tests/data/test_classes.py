"""Normalization of class names."""

import unicodedata

from tests.data.helpers import write_table
from tests.helpers import IMAGE_NAMES, load_source_dataset, write_images


def test_class_spellings_are_unified_across_splits(tmp_path):
    classes_by_split = {
        "train": ["bénin", "Mel", "肺炎"],
        "valid": [unicodedata.normalize("NFD", "bénin"), "肺炎"],
        "test": ["MEL", "肺炎"],
    }
    names = [
        f"{split}/{label}/{index}.png"
        for split, classes in classes_by_split.items()
        for label in classes
        for index in range(3 if split == "train" else 2)
    ]
    write_images(tmp_path, names)
    dataset = load_source_dataset(tmp_path)
    assert dataset.get_class_counts("val") == {"Mel": 0, "bénin": 2, "肺炎": 2}
    assert dataset.labels[dataset.get_split_indices("test")].tolist() == [0, 0, 2, 2]
    assert dataset.notes == ["Read 'MEL' as 'Mel'."]


def test_table_labels_are_case_insensitive_strings(table_directory):
    labels = ["NA", "None", "007", "7"] * 4 + ["na", "NONE", "007", "7.0"]
    rows = map(",".join, zip(IMAGE_NAMES, labels, strict=True))
    dataset = load_source_dataset(write_table(table_directory, ["image,label", *rows]))
    assert dataset.summary.classes == {"007": 5, "7": 5, "NA": 5, "None": 5}
