"""Detects classes that depend on laterality, for which a flip would change an image's class."""

import re
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

FlipAxis = Literal["horizontal", "vertical"]

_LATERAL_WORDS = {"left", "right", "dextrocardia", "dextroscoliosis", "levoscoliosis", "inversus"}
_LATERAL_PAIRS = ({"l", "r"}, {"lt", "rt"}, {"od", "os"}, {"lcc", "rcc"}, {"lmlo", "rmlo"})
_MIN_IMAGES_PER_CLASS = 6
_MAX_IMAGES_PER_CLASS = 400
_MIN_EFFECT_SIZE = 1.5  # standard deviations between two classes, on held-out images
_MIN_Z_SCORE = 5  # standard errors between two classes


def detect_laterality_axis(
    classes: Sequence[str], labels: NDArray[np.int64], thumbnails: NDArray[np.uint8]
) -> FlipAxis | None:
    """Return the flip that exchanges two classes, inferred from their names or their images.

    Args:
        classes: Class names.
        labels: Each training image's index into `classes`.
        thumbnails: The grayscale training images, with the shape (images, height, width).
    """
    split_camel_case = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", " ".join(classes))
    words = set(re.findall(r"[^\W\d_]+", split_camel_case.lower()))
    if words & _LATERAL_WORDS or any(pair <= words for pair in _LATERAL_PAIRS):
        return "horizontal"
    rng = np.random.default_rng(0)
    class_images = []
    for label in range(len(classes)):
        indices = rng.permutation(np.flatnonzero(labels == label))
        if len(indices) >= _MIN_IMAGES_PER_CLASS:
            class_images.append(thumbnails[indices[:_MAX_IMAGES_PER_CLASS]].astype(np.float32))
    if len(class_images) < 2:
        return None
    if _has_mirrored_classes(class_images):
        return "horizontal"
    transposed = [images.swapaxes(1, 2) for images in class_images]
    return "vertical" if _has_mirrored_classes(transposed) else None


def _has_mirrored_classes(class_images: list[NDArray[np.float32]]) -> bool:
    """Return whether a horizontal flip makes one class resemble another.

    Two classes must differ mainly in the antisymmetric component of their mean images, with
    opposite signs. The even-indexed images estimate that component, and the odd-indexed test it.
    """
    class_count = len(class_images)
    means = np.stack([images[::2].mean(axis=0) for images in class_images])
    antisymmetric = ((means - means[:, :, ::-1]) / 2).reshape(class_count, -1)
    total_distances = _compute_squared_distances(means.reshape(class_count, -1))
    is_mainly_antisymmetric = _compute_squared_distances(antisymmetric) > total_distances / 2

    # Element [a, b] describes class a's images, projected on a's component minus b's component.
    projection_means, projection_variances = np.empty((2, class_count, class_count))
    for index, images in enumerate(class_images):
        projections = images[1::2].reshape(-1, antisymmetric.shape[1]) @ antisymmetric.T
        margins = projections[:, [index]] - projections
        projection_means[index] = margins.mean(axis=0)
        projection_variances[index] = margins.var(axis=0, ddof=1)
    separation = projection_means + projection_means.T
    pooled_deviation = np.sqrt((projection_variances + projection_variances.T) / 2)
    squared_errors = projection_variances / [[len(images) // 2] for images in class_images]
    is_large = separation > _MIN_EFFECT_SIZE * pooled_deviation
    is_significant = separation > _MIN_Z_SCORE * np.sqrt(squared_errors + squared_errors.T)
    has_opposite_signs = (projection_means > 0) & (projection_means.T > 0)
    return bool((is_mainly_antisymmetric & is_large & is_significant & has_opposite_signs).any())


def _compute_squared_distances(points: NDArray[np.float32]) -> NDArray[np.float64]:
    products = points.astype(np.float64) @ points.T
    squared_norms = np.diag(products)
    distances: NDArray[np.float64] = squared_norms[:, None] + squared_norms - 2 * products
    return distances
