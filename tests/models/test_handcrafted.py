"""The handcrafted texture and color features, against independent references."""

import numpy as np
import pytest
import torch
from scipy.stats import moment
from skimage.feature import graycomatrix, graycoprops

from automed.models.handcrafted import compute_handcrafted_features


def compute_features(*images):
    return compute_handcrafted_features(torch.from_numpy(np.stack(images))).numpy()


def test_features_match_reference_under_flips_and_rotations():
    y, x = np.mgrid[:16, :16]
    image = np.stack([x**2, x * y, y**3 // 16], axis=2).astype(np.uint8)
    texture = [0.06680, 0.01339, 3.12281, 0.16111, 0.55833, 0.36508, 0.96949, 0.02038]
    color = [0.30392, 0.28110, 0.24540, 0.22059, 0.20907, 0.20947, 0.21912, 0.25618, 0.26255]
    transformed_images = [
        np.rot90(flipped, rotation_count)
        for flipped in (image, image[::-1])
        for rotation_count in range(4)
    ]
    np.testing.assert_allclose(
        compute_features(*transformed_images), [texture + color] * 8, atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("channels", [1, 3])
def test_features_match_scikit_image(channels):
    rng = np.random.default_rng(0)
    images = [
        rng.integers(0, max_value, (23, 23, channels), dtype=np.uint8)
        for max_value in (256, 60, 10)
    ]
    images += [np.sort(images[0], axis=0), np.full_like(images[0], 255)]
    for image, actual in zip(images, compute_features(*images), strict=True):
        rgb = np.broadcast_to(image, (23, 23, 3))
        gray_levels = (rgb @ np.array([299, 587, 114]) // 1000 // 16).astype(np.uint8)
        matrix = graycomatrix(
            gray_levels, [1], np.arange(4) * np.pi / 4, 16, symmetric=True, normed=True
        )
        statistics = [
            graycoprops(matrix, name) for name in ("ASM", "entropy", "contrast", "correlation")
        ]
        expected = [reduce(values) for values in statistics for reduce in (np.mean, np.std)]
        for values in rgb.reshape(-1, 3).T / 255:
            third_moment = moment(values, 3) if values.std() else 0
            expected += [values.mean(), values.std(), np.cbrt(third_moment)]
        np.testing.assert_allclose(actual, expected, atol=2e-5, rtol=1e-5)
