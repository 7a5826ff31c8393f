"""Only invalid images in the evaluated split make `evaluate` fail."""

import numpy as np
import pytest

import automed
from automed import InputError
from automed.data.readers.demo import DEMO_CLASSES
from tests.helpers import ROOT, write_images

BUNDLE = ROOT / "tests/samples/format4/bundle"
IMAGE_NAMES = [
    f"{split}/{label}/{split}-{label}-{index}.png"
    for split in ("train", "test")
    for label in DEMO_CLASSES
    for index in range(2)
]


def write_source(directory, source_type, fault, faulty_split):
    """Write a source in which the first image of `faulty_split` has `fault`."""
    write_images(directory, IMAGE_NAMES)
    labels = {name: name.split("/")[1] for name in IMAGE_NAMES}
    faulty_name = next(name for name in IMAGE_NAMES if name.startswith(faulty_split))
    if fault == "missing":
        (directory / faulty_name).unlink()
    elif fault == "all missing":
        for path in (directory / faulty_split).rglob("*.png"):
            path.unlink()
    elif fault == "unreadable":
        (directory / faulty_name).write_bytes(b"not an image")
    elif source_type == "directories":
        (directory / faulty_name).rename(directory / faulty_split / "unlabelled.png")
    else:
        labels[faulty_name] = ""

    if source_type == "directories":
        return directory
    if source_type == "npz":
        arrays = {}
        for split in ("train", "test"):
            arrays[f"{split}_labels"] = [labels[name] for name in labels if name.startswith(split)]
            arrays[f"{split}_images"] = np.random.default_rng(0).integers(256, size=(6, 12, 12))
        np.savez(directory / "data.npz", **arrays)
        return directory / "data.npz"
    rows = [["image", "label", "split"]]
    rows += [[name, label, name.split("/")[0]] for name, label in labels.items()]
    column_count = 3 if source_type == "split column" else 2
    (directory / "labels.csv").write_text("\n".join(",".join(row[:column_count]) for row in rows))
    return directory / "labels.csv"


@pytest.mark.parametrize(
    ("source_type", "fault"),
    [
        *(
            (source_type, fault)
            for source_type in ("split column", "split in the path")
            for fault in ("missing", "all missing", "unlabelled", "unreadable")
        ),
        ("directories", "unlabelled"),
        ("directories", "unreadable"),
        ("npz", "unlabelled"),
    ],
)
def test_invalid_image_raises_only_in_test_split(tmp_path, source_type, fault):
    result = automed.evaluate(BUNDLE, write_source(tmp_path / "a", source_type, fault, "train"))
    assert (result.split, result.test.images) == ("test", 6)
    assert not any("Skipped" in warning for warning in result.warnings)
    expected = "has no usable image" if fault == "all missing" else "1 of 6 images cannot be used"
    with pytest.raises(InputError, match=expected):
        automed.evaluate(BUNDLE, write_source(tmp_path / "b", source_type, fault, "test"))


def test_invalid_image_raises_in_any_split_without_test_split(tmp_path):
    table = write_source(tmp_path, "split column", "missing", "train")
    table.write_text(table.read_text().replace(",test", ",val"))
    with pytest.raises(InputError, match="1 of 12 images cannot be used"):
        automed.evaluate(BUNDLE, table)
