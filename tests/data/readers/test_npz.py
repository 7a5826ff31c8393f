"""The reader of .npz archives."""

import numpy as np
import pytest

from automed import InputError
from automed.data.imaging.preprocessing import Preprocessing
from tests.helpers import load_source_dataset


@pytest.mark.parametrize("memory_order", "CF")
@pytest.mark.parametrize("is_one_hot", [False, True])
def test_pixels_are_preserved_and_classes_sort_numerically(tmp_path, memory_order, is_one_hot):
    images = np.random.default_rng(0).integers(0, 256, (66, 8, 8, 3), dtype=np.uint8)
    labels = np.tile([10, 2, 1], 22)
    labels = np.eye(11)[labels] if is_one_hot else labels
    np.savez_compressed(tmp_path / "data.npz", images=images.copy(memory_order), labels=labels)
    dataset = load_source_dataset(tmp_path / "data.npz")
    assert (dataset.classes, dataset.labels[:3].tolist()) == (["1", "2", "10"], [2, 1, 0])
    cached = np.load(dataset.get_pixel_file(Preprocessing(size=8, channels=3)))
    np.testing.assert_array_equal(cached, images)


class UnpickleDetector:
    """Creates the file `path` when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_object_array_is_not_unpickled(tmp_path):
    marker = tmp_path / "unpickled"
    np.savez(tmp_path / "data.npz", images=np.zeros((1, 8, 8)), labels=[UnpickleDetector(marker)])
    with pytest.raises(InputError, match=r"not an \.npz of plain arrays"):
        load_source_dataset(tmp_path / "data.npz")
    assert not marker.exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"labels": np.ones((4, 3))}, "multi-label"),
        ({"labels": np.array([0, 1, np.nan, 1])}, "missing or fractional"),
        ({"images": np.zeros((4, 8, 8, 8), np.uint8)}, "volumes"),
        ({"images": np.full((4, 8, 8), np.nan)}, "NaN or infinite"),
        ({"val_images": np.zeros((4, 8, 8), np.uint8)}, "Expected train_images"),
    ],
)
def test_invalid_archive_raises_input_error(tmp_path, overrides, message):
    arrays = {"images": np.zeros((4, 8, 8), np.uint8), "labels": np.arange(4)} | overrides
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_source_dataset(tmp_path / "data.npz")
