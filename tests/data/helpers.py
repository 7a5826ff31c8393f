"""Helpers for the tests of `automed.data`."""

import numpy as np

from automed.data.dataset import build_dataset
from automed.data.imaging.preprocessing import Preprocessing
from automed.data.options import SourceOptions
from automed.data.readers import read_source
from automed.data.source_index import ImageRecord, SourceIndex
from tests.helpers import IMAGE_NAMES

GRAYSCALE = Preprocessing(size=16, channels=1)
RGB = Preprocessing(size=16, channels=3)
RAMP = np.arange(256).reshape(16, 16)

TABLE_ROWS = [f"{name},{name[0]}" for name in IMAGE_NAMES]  # image,label


def preprocess_grayscale(source, **overrides):
    """Return 16 x 16 signed integers, which can be subtracted without overflow."""
    return GRAYSCALE.model_copy(update=overrides)(source)[..., 0].astype(int)


def build_array_dataset(images, classes):
    """Return a dataset in which `images` take `classes` in rotation."""
    records = [
        ImageRecord(str(index), image, classes[index % len(classes)])
        for index, image in enumerate(images)
    ]
    return build_dataset(SourceIndex("arrays", records), seed=0)


def write_table(directory, lines, encoding="utf-8"):
    path = directory / "labels.csv"
    path.write_bytes("\n".join(lines).encode(encoding))
    return path


def read_names_and_labels(source, **source_keywords):
    source_index = read_source(source, SourceOptions().apply_overrides(source_keywords))
    return [(record.name, record.label) for record in source_index.records]
