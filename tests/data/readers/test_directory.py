"""The reader of class directories."""

from collections import Counter
from itertools import product, starmap

import pytest

from automed import InputError
from tests.helpers import IMAGE_NAMES, load_source_dataset, write_images


def expand_names(template, *values):
    """Return `template` formatted with each combination of `values`."""
    return list(starmap(template.format, product(*values)))


def test_class_directories_are_split_by_seed(tmp_path):
    write_images(tmp_path, [*IMAGE_NAMES, "a/x.JPG", "__MACOSX/a/0.png", "a/._0.png"])
    for name in ("a/notes.txt", "a/.DS_Store", "README"):
        (tmp_path / name).write_text("text")
    dataset = load_source_dataset(tmp_path)
    assert dataset.summary.classes == {"a": 11, "b": 10}
    assert dataset.summary.splits == {"train": 13, "val": 4, "test": 4}
    assert dataset.notes == ["Ignored 2 files that are not images: README, a/notes.txt"]
    assert "by image" in dataset.summary.split_description
    assert load_source_dataset(tmp_path).splits == dataset.splits
    assert load_source_dataset(tmp_path, seed=1).splits != dataset.splits


@pytest.mark.parametrize("prefix", ["", "archive/", "OCT_"])
def test_test_directory_is_preserved_and_validation_is_sampled_from_train(tmp_path, prefix):
    write_images(tmp_path, expand_names(prefix + "{}/{}", ("Training", "TEST_set"), IMAGE_NAMES))
    dataset = load_source_dataset(tmp_path)
    source_splits = [record.split for record in dataset.records]
    counts = Counter(zip(source_splits, dataset.splits, strict=True))
    assert counts == {("test", "test"): 20, ("train", "train"): 16, ("train", "val"): 4}


@pytest.mark.parametrize("intermediate_directory", ["", "images/"])
def test_class_subdirectories_are_patients(tmp_path, intermediate_directory):
    template = "{0}/" + intermediate_directory + "{0}{1}/day{2}/x.png"
    write_images(tmp_path, expand_names(template, "ab", range(6), "12"))
    dataset = load_source_dataset(tmp_path)
    assert dataset.groups[:3] == ["a0", "a0", "a1"]
    assert len(set(zip(dataset.groups, dataset.splits, strict=True))) == 12
    assert load_source_dataset(tmp_path, group="none").summary.group_column is None


@pytest.mark.parametrize(
    ("image_template", "mask_template"),
    [("{}/{}.png", "{}/{}_mask.png"), ("{}/images/{}.png", "{}/Masks/{}.png")],
)
def test_segmentation_masks_are_ignored(tmp_path, image_template, mask_template):
    image_names = expand_names(image_template, "ab", range(5))
    write_images(tmp_path, image_names + expand_names(mask_template, "ab", range(5)))
    dataset = load_source_dataset(tmp_path)
    assert [record.name for record in dataset.records] == image_names
    assert dataset.notes[0].startswith("Ignored 10 segmentation masks")


def test_class_named_seg_is_not_a_mask_directory(tmp_path):
    write_images(tmp_path, [*IMAGE_NAMES, *expand_names("seg/{}.png", range(10))])
    assert load_source_dataset(tmp_path).classes == ["a", "b", "seg"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (IMAGE_NAMES[:10], "only one class, 'a'"),
        (["0.png"], "no JPEG.* in a class directory"),
        (["0.png", *IMAGE_NAMES], r"(?s)1 unlabelled.*0\.png is not in a class directory"),
        ([*IMAGE_NAMES, "rare/0.png", "rare/1.png"], "too few distinct images .* class rare"),
        (expand_names("{}/{}/{}.png", "ab", "xy", "123"), "--group subfolder"),
        (expand_names("{0}/{0}{1}/{2}.png", "ab", "12", "123"), "add --group none"),
        ([*IMAGE_NAMES, "train/a/0.png"], "mixes split directories"),
        (expand_names("{}/{}/{}.png", "ab", ("train", "test"), "12"), "is inside"),
        (
            [*expand_names("train/{}", IMAGE_NAMES), "test/c/0.png", "test/b/0.png"],
            "no training .* c",
        ),
        (expand_names("test/{}", IMAGE_NAMES), "no training split"),
    ],
)
def test_invalid_layout_raises_input_error(tmp_path, names, message):
    write_images(tmp_path, names)
    with pytest.raises(InputError, match=message):
        load_source_dataset(tmp_path)
