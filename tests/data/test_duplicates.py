"""Detection of exact and near duplicates."""

import shutil

import numpy as np
import pytest

from automed.data.validation import collect_warnings, find_duplicate_sets
from tests.data.helpers import build_array_dataset
from tests.helpers import IMAGE_NAMES, create_smooth_image, load_source_dataset, write_images


def test_duplicates_share_a_split_and_label_conflicts_are_reported(tmp_path):
    write_images(tmp_path, IMAGE_NAMES)
    for index, name in enumerate(IMAGE_NAMES):
        create_smooth_image(index).save(tmp_path / name)
    shutil.copy(tmp_path / "a/0.png", tmp_path / "a/exact.png")
    create_smooth_image(1).convert("RGB").save(tmp_path / "a/encoded.jpg", quality=50)
    create_smooth_image(2).resize((60, 45)).save(tmp_path / "b/resized.jpg")
    for seed in range(5):
        dataset = load_source_dataset(tmp_path, seed)
        duplicate_sets = find_duplicate_sets(dataset)
        for indices in duplicate_sets:
            assert len({dataset.splits[index] for index in indices}) == 1
    assert [[dataset.records[index].name for index in indices] for indices in duplicate_sets] == [
        ["a/2.png", "b/resized.jpg"],
        ["a/0.png", "a/exact.png"],
        ["a/1.png", "a/encoded.jpg"],
    ]
    expected = "conflicting labels, such as a/2.png (a) = b/resized.jpg (b)"
    assert expected in collect_warnings(dataset)[1]


def test_image_in_many_sizes_forms_one_duplicate_set():
    original = create_smooth_image(0, 200)
    images = [np.asarray(original.resize((size, size))) for size in range(100, 200, 5)]
    assert find_duplicate_sets(build_array_dataset(images, "ab")) == [list(range(20))]


@pytest.mark.parametrize(("image_size", "noise_deviation"), [(28, 10), (96, 10), (224, 20)])
def test_inherently_similar_images_are_not_duplicates(image_size, noise_deviation):
    rng = np.random.default_rng(0)
    templates = [np.asarray(create_smooth_image(seed, image_size)) for seed in (0, 1)]
    noise = rng.normal(0, noise_deviation, (40, image_size, image_size))
    images = (np.array(templates * 20) + noise).clip(0, 255).astype(np.uint8)
    assert not find_duplicate_sets(build_array_dataset(images, "ab"))
