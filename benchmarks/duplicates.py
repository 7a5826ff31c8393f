"""Adds altered duplicates to each source's images, and prints the fraction that is detected.

python benchmarks/duplicates.py path/to/chest_xray path/to/derma28.npz
"""

import argparse
import io
from pathlib import Path

import numpy as np
from PIL import Image
from tables import print_header, print_row

from automed.data.dataset import build_dataset
from automed.data.imaging.decoding import decode_image
from automed.data.readers import read_source
from automed.data.source_index import ImageRecord, SourceIndex
from automed.data.validation import find_duplicate_sets

_IMAGE_COUNT = 1500
_DUPLICATE_COUNT = 200
# (scale factor, JPEG quality) by column name
_ALTERATIONS = {
    "JPEG 75": (1, 75),
    "JPEG 40": (1, 40),
    "half size": (0.5, 75),
    "double size": (2, 75),
}


def alter_image(pixels: np.ndarray, scale: float, jpeg_quality: int) -> np.ndarray:
    """Return `pixels` resized by the factor `scale`, after JPEG compression."""
    image = Image.fromarray(pixels)
    image = image.resize((round(image.width * scale), round(image.height * scale)))
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=jpeg_quality)
    return np.asarray(Image.open(buffer))


def measure_detection_rate(images: list[np.ndarray], scale: float, jpeg_quality: int) -> float:
    """Append altered duplicates to `images`. Return the fraction matched with their original."""
    duplicates = [alter_image(image, scale, jpeg_quality) for image in images[:_DUPLICATE_COUNT]]
    records = [ImageRecord(name="", image=image, label="") for image in images + duplicates]
    duplicate_ids = build_dataset(SourceIndex("altered", records), seed=0).duplicate_ids
    return np.equal(duplicate_ids[: len(duplicates)], duplicate_ids[len(images) :]).mean()


def main() -> None:
    """Print one row per source."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="*")
    options = parser.parse_args()

    print_header("source", *_ALTERATIONS, "near-duplicates in the source", "sets across patients")
    for source in options.data:
        dataset = build_dataset(read_source(source), seed=0)
        indices = np.random.default_rng(0).permutation(len(dataset.records))[:_IMAGE_COUNT].tolist()
        images = [decode_image(dataset.records[index].image).values for index in indices]
        detection_rates = [
            measure_detection_rate(images, scale, jpeg_quality)
            for scale, jpeg_quality in _ALTERATIONS.values()
        ]
        distinct_file_count = len(set(dataset.image_index.metadata["digest"].tolist()))
        near_duplicate_count = distinct_file_count - len(set(dataset.duplicate_ids))
        cross_patient_count = sum(
            len({dataset.groups[index] for index in duplicate_set}) > 1
            for duplicate_set in find_duplicate_sets(dataset)
        )
        print_row(
            Path(source).stem,
            *(f"{rate:.0%}" for rate in detection_rates),
            str(near_duplicate_count),
            str(cross_patient_count) if dataset.summary.groups else "-",
        )


if __name__ == "__main__":
    main()
