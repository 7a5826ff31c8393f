"""Labeled images in a memory-mapped file, and the order in which training samples them."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from automed.storage.artifact_store import ArtifactStore
from automed.training.device import device_tensor_cache, get_available_gpu_bytes

_MAX_RESIDENT_FRACTION = 0.25  # of the available GPU memory
_UPLOAD_CHUNK_BYTES = 2**26


@dataclass(frozen=True, eq=False)
class ImageDataset:
    """Rows of a pixel file. It is cheap to pickle: each process memory-maps the file."""

    file: Path  # .npy of uint8, with the shape (images, height, width, channels)
    rows: NDArray[np.int64]
    labels: NDArray[np.int64]
    # The number of 90-degree rotations of each row. Values from 4 to 7 add a horizontal flip.
    orientations: NDArray[np.int64] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def cache_key(self) -> Hashable:
        """A value that is equal for datasets with the same images and labels."""
        arrays = (self.rows, self.labels, self.orientations)
        return self.file, *(array.tobytes() for array in arrays if array is not None)

    def fetch_file(self, artifact_store: ArtifactStore) -> "ImageDataset":
        """Return the dataset with its file on this node. A worker needs that to read pixels."""
        return replace(self, file=artifact_store.fetch_file(self.file))

    def select_subset(self, indices: NDArray[np.int64]) -> "ImageDataset":
        """Return the images at `indices`, which index this dataset and not the file."""
        orientations = None if self.orientations is None else self.orientations[indices]
        return ImageDataset(self.file, self.rows[indices], self.labels[indices], orientations)

    def sample_stratified(self, size: int, seed: int) -> "ImageDataset":
        """Return about `size` images, in order, in the class proportions and with every class."""
        rng, fraction = np.random.default_rng(seed), size / len(self)
        sampled_indices = []
        for label in np.unique(self.labels):
            class_indices = np.flatnonzero(self.labels == label)
            sample_count = max(1, round(fraction * len(class_indices)))
            sampled_indices.append(rng.permutation(class_indices)[:sample_count])
        return self.select_subset(np.sort(np.concatenate(sampled_indices)))

    def read_pixels(self) -> NDArray[np.uint8]:
        """Return all the images, with the shape (images, height, width, channels)."""
        return self._read_batch(self._map_file(), np.arange(len(self)))

    def iterate_batches(
        self, order: Iterator[NDArray[np.int64]], device: torch.device
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield pixels and labels on `device`, for each array of indices in `order`.

        The pixels come from a copy of the file on the GPU if it fits, and are streamed otherwise.
        """
        file_pixels, resident_pixels = self._map_file(), None
        if self.orientations is None:
            if self.file not in device_tensor_cache:
                fits = _fits_on_device(file_pixels, device)
                device_tensor_cache[self.file] = _upload_file(file_pixels, device) if fits else None
            resident_pixels = device_tensor_cache[self.file]
        for indices in order:
            if resident_pixels is None or resident_pixels.device.type != device.type:
                pixels = _copy_to_device(self._read_batch(file_pixels, indices), device)
            else:
                pixels = resident_pixels[_copy_to_device(self.rows[indices], device)]
            yield pixels, _copy_to_device(self.labels[indices], device)

    def iterate_in_order(
        self, batch_size: int, device: torch.device
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield pixels and labels of each image once. The last batch may be smaller."""
        starts = range(batch_size, len(self), batch_size)
        return self.iterate_batches(iter(np.split(np.arange(len(self)), starts)), device)

    def _map_file(self) -> NDArray[np.uint8]:
        return np.load(self.file, mmap_mode="r")  # type: ignore[no-any-return]

    def _read_batch(
        self, file_pixels: NDArray[np.uint8], indices: NDArray[np.int64]
    ) -> NDArray[np.uint8]:
        pixels = file_pixels[self.rows[indices]]
        if self.orientations is not None:
            orientations = self.orientations[indices]
            for index in np.flatnonzero(orientations):
                rotated = np.rot90(pixels[index], orientations[index])
                pixels[index] = rotated[:, ::-1] if orientations[index] >= 4 else rotated
        return pixels


def _fits_on_device(file_pixels: NDArray[np.uint8], device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    return file_pixels.nbytes <= _MAX_RESIDENT_FRACTION * get_available_gpu_bytes(device)


def _upload_file(file_pixels: NDArray[np.uint8], device: torch.device) -> Tensor:
    resident_pixels = torch.empty(file_pixels.shape, dtype=torch.uint8, device=device)
    chunk_size = max(1, _UPLOAD_CHUNK_BYTES // file_pixels[0].nbytes)
    for start in range(0, len(file_pixels), chunk_size):
        chunk = slice(start, start + chunk_size)
        resident_pixels[chunk] = torch.from_numpy(np.array(file_pixels[chunk]))
    return resident_pixels


def _copy_to_device(array: NDArray[np.generic], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    # A copy from pinned memory is queued behind the GPU's work, and does not block.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def sample_balanced_batches(
    labels: NDArray[np.int64], batch_size: int, class_balance: float, seed: int
) -> Iterator[NDArray[np.int64]]:
    """Yield arrays of `batch_size` indices endlessly. A batch may span two epochs.

    An image's sampling weight is its class size to the power `-class_balance`. At 0, each image
    is sampled once per epoch; at 1, all classes are equally frequent.
    """
    rng = np.random.default_rng(seed)
    weights = np.bincount(labels)[labels] ** -float(class_balance)
    expected_counts = weights * len(labels) / weights.sum()
    queue = np.empty(0, dtype=np.int64)
    while True:
        while len(queue) < batch_size:
            counts = np.floor(expected_counts + rng.random(len(labels))).astype(np.int64)
            queue = np.append(queue, rng.permutation(np.arange(len(labels)).repeat(counts)))
        yield queue[:batch_size]
        queue = queue[batch_size:]
