"""Rebalancing a training split, as in the lightweight-CNN paper."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from torch import from_numpy
from torch.nn import functional as F

from automed.data.instance_selection import select_centroid_instances
from automed.models.network import scale_to_unit_range
from automed.training.image_dataset import ImageDataset

_MAX_CLUSTERING_SIZE = 32  # pixels; larger images are downsampled for k-means
_BATCH_SIZE = 256
_ORIENTATION_COUNT = 7  # the flips and 90-degree rotations of a square, without the identity


def select_instances(images: ImageDataset, k: int, seed: int) -> ImageDataset:
    """Keep at most `k` images per class: those nearest to the class's k-means centroids."""
    indices = select_centroid_instances(
        images.labels, lambda rows: _flatten_images(images.select_subset(rows)), k, seed
    )
    return images.select_subset(indices)


def augment_minority_classes(images: ImageDataset, seed: int) -> ImageDataset:
    """Add rotated and flipped images to the two smallest classes, up to the size of the third.

    With two classes, only the smaller grows. No orientation of an image is added twice, so a class
    grows at most eightfold.
    """
    rng, counts = np.random.default_rng(seed), np.bincount(images.labels)
    *minority_labels, target_label = np.argsort(counts, kind="stable")[:3]
    indices, orientations = [np.arange(len(images))], [np.zeros(len(images), dtype=np.int64)]
    for label in minority_labels:
        members = rng.permutation(np.flatnonzero(images.labels == label))
        all_orientations = np.tile(np.arange(1, _ORIENTATION_COUNT + 1)[:, None], len(members))
        missing_count = counts[target_label] - counts[label]
        indices.append(np.tile(members, _ORIENTATION_COUNT)[:missing_count])
        orientations.append(rng.permuted(all_orientations, axis=0).ravel()[:missing_count])
    augmented = images.select_subset(np.concatenate(indices))
    return replace(augmented, orientations=np.concatenate(orientations))


def _flatten_images(images: ImageDataset) -> NDArray[np.float32]:
    vectors = []
    for start in range(0, len(images), _BATCH_SIZE):
        batch = images.select_subset(np.arange(start, min(start + _BATCH_SIZE, len(images))))
        scaled = scale_to_unit_range(from_numpy(batch.read_pixels()))
        size = min(scaled.shape[2], _MAX_CLUSTERING_SIZE)
        vectors.append(F.adaptive_avg_pool2d(scaled, size).flatten(1))
    return np.concatenate(vectors)
