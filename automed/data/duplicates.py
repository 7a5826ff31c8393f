"""Finds exact duplicates (equal bytes) and near duplicates (re-encoded or resized images)."""

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from automed.data.image_index import THUMBNAIL_SIZE, ImageIndex
from automed.data.splits import compute_components

# A distance is the root mean square difference of two grayscale thumbnails, in levels of 255.
_MAX_DISTANCE = 1.5
# Added in full for an original of thumbnail size, whose noise the thumbnail does not average out.
_SMALL_IMAGE_EXTRA_DISTANCE = 5.0
_MAX_COARSE_DISTANCE = 3.0  # between the means of 4 x 4 blocks, which are fast to search
# Different images of one anatomy can correlate this much in intensity, but not in their gradients.
_MIN_EDGE_CORRELATION = 0.95
_NEIGHBOUR_COUNT = 12
_MAX_DISTANCE_RATIO = 0.5  # of a duplicate's distance to the farthest neighbour's
_CHUNK_SIZE = 1024  # images
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def find_duplicates(image_index: ImageIndex) -> list[int]:
    """Return an id for each image, equal for exact and near duplicates."""
    metadata = image_index.metadata
    exact_ids = compute_components(metadata["digest"].tolist())
    distinct = np.unique(exact_ids)
    value_range = image_index.compute_value_range(np.arange(len(metadata)))
    thumbnails = compute_grey_thumbnails(image_index, value_range)
    pairs = _find_near_duplicates(thumbnails[distinct], metadata["size"][distinct].min(axis=1))
    return compute_components(exact_ids, pairs=distinct[pairs].tolist())


def compute_grey_thumbnails(
    image_index: ImageIndex, value_range: tuple[float, float] | None
) -> NDArray[np.uint8]:
    """Return the luma of `ImageIndex.get_thumbnails`, with the shape (images, height, width)."""
    rgb = image_index.get_thumbnails(value_range)
    luma = np.empty(rgb.shape[:3], np.uint8)
    for start in range(0, len(rgb), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        luma[chunk] = (rgb[chunk] @ _LUMA_WEIGHTS).round()
    return luma


def _find_near_duplicates(
    thumbnails: NDArray[np.uint8], image_sizes: NDArray[np.uint32]
) -> NDArray[np.int64]:
    """Return index pairs, shape (pairs, 2). `image_sizes` are the originals' shorter dimensions."""
    image_count = len(thumbnails)
    tolerances = _MAX_DISTANCE + _SMALL_IMAGE_EXTRA_DISTANCE * THUMBNAIL_SIZE / image_sizes
    all_neighbours = _find_nearest_neighbours(thumbnails)
    candidates = np.flatnonzero(all_neighbours[:, 1] < image_count)
    pairs = [np.empty((0, 2), np.int64)]
    for start in range(0, len(candidates), _CHUNK_SIZE):
        indices = candidates[start : start + _CHUNK_SIZE]
        neighbours = all_neighbours[indices] % image_count
        differences = thumbnails[neighbours] - thumbnails[indices, None].astype(np.float32)
        distances = np.sqrt(np.square(differences).mean((2, 3)))
        distances[all_neighbours[indices] == image_count] = np.inf

        # If all neighbours are this close, the images are inherently similar and the ratio test
        # rejects them. The exception is one image that occurs in many sizes.
        limits = np.maximum(tolerances[indices, None], tolerances[neighbours])
        ratio_limits = _MAX_DISTANCE_RATIO * distances.max(axis=1, keepdims=True)
        size_steps = np.diff(np.sort(image_sizes[neighbours]), axis=1)
        has_many_sizes = (size_steps != 0).sum(axis=1, keepdims=True) > _NEIGHBOUR_COUNT / 2
        is_resized = has_many_sizes & (distances < _MAX_DISTANCE / 2)
        limits = np.where(is_resized, limits, np.minimum(limits, ratio_limits))

        rows, columns = np.nonzero((distances < limits) & (neighbours != indices[:, None]))
        first, second = indices[rows], neighbours[rows, columns]
        edge_products = _compute_edges(thumbnails[first]) * _compute_edges(thumbnails[second])
        is_duplicate = edge_products.sum(axis=1) >= _MIN_EDGE_CORRELATION
        pairs.append(np.stack([first, second], axis=1)[is_duplicate])
    return np.concatenate(pairs)


def _find_nearest_neighbours(thumbnails: NDArray[np.uint8]) -> NDArray[np.int64]:
    """Return each image's neighbours, itself included, padded with the index `len(thumbnails)`."""
    image_count, block_size = len(thumbnails), THUMBNAIL_SIZE // 4
    blocks = thumbnails.reshape(image_count, 4, block_size, 4, block_size)
    points = blocks.mean(axis=(2, 4)).reshape(image_count, -1)
    points -= points.mean(axis=0)
    # A k-d tree partitions best along the principal axes.
    points = points @ np.linalg.eigh(points.T @ points)[1]
    neighbours: NDArray[np.int64] = KDTree(points).query(
        points, _NEIGHBOUR_COUNT + 1, distance_upper_bound=4 * _MAX_COARSE_DISTANCE, workers=-1
    )[1]
    return neighbours


def _compute_edges(thumbnails: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return each image's gradients as a unit vector, or a zero vector for a constant image."""
    shape = len(thumbnails), THUMBNAIL_SIZE * (THUMBNAIL_SIZE - 1)
    gradients = np.hstack(
        [np.diff(thumbnails.astype(np.float32), axis=axis).reshape(shape) for axis in (1, 2)]
    )
    norms = np.linalg.norm(gradients, axis=1, keepdims=True)
    edges: NDArray[np.float32] = gradients / np.maximum(norms, 1)
    return edges
