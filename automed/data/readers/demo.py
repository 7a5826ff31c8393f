"""The source `demo`: a small synthetic data set, so that every command works without data."""

import numpy as np

from automed.data.imaging.pixels import Pixels
from automed.data.source_index import ImageRecord, SourceIndex

DEMO_CLASSES = ("clear", "cyst", "nodule")
_IMAGE_COUNTS = (240, 150, 90)  # by class
_IMAGE_SIZE = 32  # pixels


def generate_demo() -> SourceIndex:
    """Return the grayscale demo images, which are the same in every call."""
    rng = np.random.default_rng(0)
    records = [
        ImageRecord(f"{label}_{index:03d}", _generate_image(label, rng), label)
        for label, count in zip(DEMO_CLASSES, _IMAGE_COUNTS, strict=True)
        for index in range(count)
    ]
    return SourceIndex("demo", records, synthetic=True)


def _generate_image(label: str, rng: np.random.Generator) -> Pixels:
    """Return noisy, banded tissue with a dark, rimmed cyst, a bright nodule, or neither."""
    y, x = np.mgrid[0 : 1 : _IMAGE_SIZE * 1j, 0 : 1 : _IMAGE_SIZE * 1j]
    bands = np.sin(rng.uniform(4, 12) * (y + rng.uniform(-0.4, 0.4) * x) + rng.uniform(0, 6))
    tissue = rng.uniform(0.35, 0.55) + 0.08 * bands
    centre_x, centre_y = rng.uniform(0.25, 0.75, 2)
    distance = np.hypot(x - centre_x, y - centre_y) / rng.uniform(0.09, 0.18)
    contrast = rng.uniform(0.08, 0.35)
    if label == "nodule":
        tissue += contrast * np.exp(-(distance**4))
    elif label == "cyst":
        tissue += contrast * (0.6 * np.exp(-8 * (distance - 1.1) ** 2) - np.exp(-(distance**4)))
    noisy = tissue + rng.normal(0, 0.05, tissue.shape)
    pixels: Pixels = (noisy.clip(0, 1) * 255).round().astype(np.uint8)
    return pixels
