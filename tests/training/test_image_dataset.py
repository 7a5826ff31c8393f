import itertools

import numpy as np
import pytest
import torch

from automed.training import image_dataset
from automed.training.device import device_tensor_cache
from automed.training.image_dataset import ImageDataset, sample_balanced_batches
from tests.training.helpers import DEVICES


@pytest.mark.parametrize(("class_balance", "rare_fraction"), [(0, 0.1), (0.5, 0.25), (1, 0.5)])
def test_class_balance_sets_rare_class_frequency(class_balance, rare_fraction):
    labels = np.repeat([0, 1], [90, 10])
    batches = sample_balanced_batches(labels, 25, class_balance, 0)
    indices = np.concatenate(list(itertools.islice(batches, 400)))
    assert labels[indices].mean() == pytest.approx(rare_fraction, abs=0.01)
    assert class_balance or sorted(indices[:100]) == list(range(100))


def test_stratified_sample_includes_every_class():
    labels = np.repeat([0, 1, 2], [900, 98, 2])
    sample = ImageDataset(None, np.arange(1000), labels).sample_stratified(100, seed=0)
    assert np.bincount(sample.labels).tolist() == [90, 10, 1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_resident", [True, False])
def test_resident_and_streamed_batches_are_equal(val_images, device, is_resident, monkeypatch):
    monkeypatch.setattr(image_dataset, "_fits_on_device", lambda *_: is_resident)
    monkeypatch.setattr(image_dataset, "_UPLOAD_CHUNK_BYTES", 100_000)
    device_tensor_cache.clear()
    batches = [pixels for pixels, _ in val_images.iterate_in_order(50, torch.device(device))]
    assert (device_tensor_cache.pop(val_images.file) is not None) == is_resident
    np.testing.assert_array_equal(torch.cat(batches).cpu(), val_images.read_pixels())
