"""Instance selection by k-means, as in the lightweight-CNN paper."""

import warnings
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

InstanceIndices = NDArray[np.int64]
_PCA_COMPONENT_COUNT = 64


def select_centroid_instances(
    labels: NDArray[np.int64],
    get_vectors: Callable[[InstanceIndices], NDArray[np.float32]],
    k: int,
    seed: int,
) -> InstanceIndices:
    """Reduce each class of more than `k` images to those nearest to its `k` centroids.

    Args:
        labels: Each image's class index.
        get_vectors: Maps indices into `labels` to an array with the shape (images, features).
        k: The number of clusters, and the maximum number of images, for each class.
        seed: Seeds PCA and k-means.

    Returns:
        The selected indices into `labels`, in ascending order.
    """
    selected = []
    for label in np.unique(labels):
        indices = np.flatnonzero(labels == label)
        if len(indices) > k:
            indices = indices[_find_nearest_to_centroids(get_vectors(indices), k, seed)]
        selected.append(indices)
    return np.sort(np.concatenate(selected))


def _find_nearest_to_centroids(vectors: NDArray[np.float32], k: int, seed: int) -> InstanceIndices:
    """Search each centroid's own cluster only, so that no vector is selected twice."""
    from sklearn.cluster import KMeans  # slow to import
    from sklearn.decomposition import PCA

    # The leading components approximately preserve distances, and are much faster to cluster.
    component_count = min(_PCA_COMPONENT_COUNT, *vectors.shape)
    points = PCA(component_count, svd_solver="randomized", random_state=seed).fit_transform(vectors)
    # With duplicate vectors, k-means may warn and find fewer than k clusters. Fewer are selected.
    with warnings.catch_warnings(action="ignore"):
        kmeans = KMeans(k, random_state=seed).fit(points)
    distances = np.linalg.norm(points - kmeans.cluster_centers_[kmeans.labels_], axis=1)
    order = np.argsort(distances, kind="stable")
    _, first_in_cluster = np.unique(kmeans.labels_[order], return_index=True)
    return order[first_in_cluster]
