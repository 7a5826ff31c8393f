"""Dataset construction: invalid images, options, leaks, channels and the intensity range."""

import imagecodecs
import numpy as np
import pytest

from automed import InputError
from tests.data.helpers import build_array_dataset
from tests.helpers import (
    IMAGE_NAMES,
    create_smooth_image,
    load_source_dataset,
    require_public_dataset,
    write_images,
)


def test_invalid_images_raise_unless_skipped(tmp_path):
    write_images(tmp_path, IMAGE_NAMES, size=(64, 64))
    (tmp_path / "a/1.png").write_text("not an image")
    (tmp_path / "a/2.png").write_bytes((tmp_path / "a/2.png").read_bytes()[:2000])
    (tmp_path / "b/head.nii.gz").write_text("a volume")
    (tmp_path / "b/link.png").symlink_to(tmp_path / "missing")
    message = r"(?s)4 of 22 .*--skip-bad.*1\.png is not a .*2\.png cannot be read.*gz is a volume"
    with pytest.raises(InputError, match=message):
        load_source_dataset(tmp_path)
    dataset = load_source_dataset(tmp_path, skip_bad=True)
    assert (dataset.summary.classes, dataset.summary.skipped_images) == ({"a": 8, "b": 10}, 4)


@pytest.mark.parametrize(
    ("source_keywords", "message"),
    [
        ({"label": "dx"}, "--label is for label tables"),
        ({"window": "40"}, "a centre and a positive width"),
        ({"window": "40,400"}, "has none"),
        ({"group_pattern": "("}, "Give a regular expression"),
        ({"group_pattern": "person"}, "matches no file name"),
        ({"group_pattern": "png", "group": "none"}, "Give one"),
        ({"lable": "dx"}, "Did you mean 'label'"),
    ],
)
def test_invalid_source_option_raises_input_error(tmp_path, source_keywords, message):
    write_images(tmp_path, IMAGE_NAMES)
    with pytest.raises(InputError, match=message):
        load_source_dataset(tmp_path, **source_keywords)


def test_published_split_is_preserved_and_its_leaks_are_counted():
    dataset = load_source_dataset(require_public_dataset("ham10000/benchmark_split.csv"))
    assert list(dataset.summary.splits.values()) == [7007, 1003, 2005]
    assert [leak.same_group for leak in dataset.summary.leaks] == [773, 693, 348]
    assert dataset.leak_mask.sum() == dataset.summary.leaked_test_images == 773


def test_one_coloured_pixel_selects_three_channels():
    images = [np.array(create_smooth_image(seed).convert("RGB")) for seed in range(6)]
    assert build_array_dataset(images, "ab").summary.channels == 1
    images[0][3, 3] = 255, 0, 0
    assert build_array_dataset(images, "ab").summary.channels == 3


def test_outlier_image_does_not_widen_value_range(tmp_path):
    images = np.random.default_rng(0).integers(0, 4096, (40, 16, 16), dtype=np.uint16)
    images[0, :2] = 65535
    np.savez(tmp_path / "data.npz", images=images, labels=[0, 1] * 20)
    for seed in range(3):
        summary = load_source_dataset(tmp_path / "data.npz", seed).summary
        assert summary.value_range == pytest.approx((0, 4095), abs=9)


@pytest.mark.parametrize(
    ("suffix", "encode", "shape"),
    [
        (".png", imagecodecs.png_encode, (32, 32)),
        (".tif", imagecodecs.tiff_encode, (32, 32)),
        (".png", imagecodecs.png_encode, (32, 32, 3)),
        (".tif", imagecodecs.tiff_encode, (32, 32, 3)),
    ],
)
def test_16_bit_images_keep_contrast_and_relative_brightness(tmp_path, suffix, encode, shape):
    rng = np.random.default_rng(0)
    for split, split_offset in (("train", 0), ("test", 500)):
        for name in IMAGE_NAMES:
            class_offset = 1000 if name.startswith("b") else 0
            values = rng.integers(1000, 2000, shape, dtype=np.uint16) + class_offset + split_offset
            values[0, 0] = 65535  # a hot pixel
            path = (tmp_path / split / name).with_suffix(suffix)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encode(values))
    dataset = load_source_dataset(tmp_path)
    assert dataset.summary.value_range == pytest.approx((1000, 3000), abs=10)
    pixels = np.load(dataset.get_pixel_file(dataset.summary.create_preprocessing(32)))
    dark, bright = pixels[dataset.get_split_indices("train")[[0, -1]]]
    assert (dark.mean(), bright.mean()) == pytest.approx((64, 191), abs=5)
    assert len(np.unique(dark)) > 100
