"""The data analysis of the lightweight-CNN paper: channel statistics and 2D embeddings."""

import warnings
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.manifold import TSNE, Isomap

from automed.data.imaging.pixels import Pixels
from automed.data.instance_selection import InstanceIndices, select_centroid_instances

DEFAULT_SELECTION_SIZE = 1000
_MAX_EMBEDDED_IMAGES = 600
_MAX_SELECTION_CANDIDATES = 20_000
_MIN_EMBEDDED_IMAGES = 8


class Embedding2D(NamedTuple):
    """A t-SNE or Isomap embedding of images, with their class indices."""

    title: str
    points: NDArray[np.float64]  # (images, 2)
    labels: NDArray[np.int64]


def compute_channel_means(thumbnails: Pixels, channel_count: int) -> NDArray[np.float64]:
    """Return each image's mean of the first `channel_count` channels, as (images, channels)."""
    means: NDArray[np.float64] = thumbnails[..., :channel_count].mean(axis=(1, 2))
    return means


def compute_selection_size(labels: NDArray[np.int64]) -> int | None:
    """Return the k of instance selection, or None if selection would remove no image.

    This is the paper's k if a class is larger than that, or else the second-largest class size.
    """
    second_largest, largest = np.sort(np.bincount(labels, minlength=2))[-2:]
    k = DEFAULT_SELECTION_SIZE if largest > DEFAULT_SELECTION_SIZE else int(second_largest)
    return k if 0 < k < largest else None


def compute_embeddings_2d(thumbnails: Pixels, labels: NDArray[np.int64]) -> list[Embedding2D]:
    """Return t-SNE and Isomap embeddings of a sample, before and after instance selection.

    `thumbnails` is (images, height, width, channels). The result is empty for too few images.
    """
    if len(labels) < _MIN_EMBEDDED_IMAGES:
        return []

    def flatten_thumbnails(indices: InstanceIndices) -> NDArray[np.float32]:
        return thumbnails[indices].reshape(len(indices), -1).astype(np.float32)

    def compute_stage_embeddings(stage: str, indices: InstanceIndices) -> list[Embedding2D]:
        sample = _sample_indices(indices, _MAX_EMBEDDED_IMAGES)
        image_count = f"{len(indices):,}"
        if len(sample) < len(indices):
            image_count = f"{len(sample):,} of {image_count}"
        methods = {
            "t-SNE": TSNE(perplexity=min(30, (len(sample) - 1) / 3), max_iter=500, random_state=0),
            "Isomap": Isomap(n_neighbors=min(5, len(sample) - 1), eigen_solver="dense"),
        }
        # Add a little noise, since both methods fail if all images are identical.
        points = flatten_thumbnails(sample)
        points += np.random.default_rng(0).normal(0, 0.02, points.shape)
        return [
            Embedding2D(
                f"{name}, {stage} ({image_count} images)",
                method.fit_transform(points),
                labels[sample],
            )
            for name, method in methods.items()
        ]

    stages = {"before selection": np.arange(len(labels))}
    if k := compute_selection_size(labels):
        candidates = _sample_indices(stages["before selection"], _MAX_SELECTION_CANDIDATES)
        selected = select_centroid_instances(
            labels[candidates], lambda indices: flatten_thumbnails(candidates[indices]), k, seed=0
        )
        stages["after selection"] = candidates[selected]
    # Isomap warns about a disconnected neighbor graph, which it then connects.
    with warnings.catch_warnings(action="ignore"):
        by_stage = [
            compute_stage_embeddings(stage, indices)
            for stage, indices in stages.items()
            if len(indices) >= _MIN_EMBEDDED_IMAGES
        ]
    by_method = zip(*by_stage, strict=True)
    return [embedding for embeddings in by_method for embedding in embeddings]


def _sample_indices(indices: InstanceIndices, size: int) -> InstanceIndices:
    return np.random.default_rng(0).permutation(indices)[:size]
