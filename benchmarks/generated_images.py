"""Generates class directories with any number of JPEGs, from the images of a real source."""

import time
from pathlib import Path

import numpy as np
from PIL import Image

from automed.core.parallel import map_in_threads
from automed.data.readers import read_source

_MAX_CROPPED_FRACTION = 0.3  # of the width or height, at each border
_NOISE_STANDARD_DEVIATION = 3  # in grey levels, to resemble sensor noise
# The image index does not cache a file whose modification time is more recent than this.
_TIMESTAMP_SETTLE_SECONDS = 2


def generate_images(
    source: Path,
    output_directory: Path,
    image_count: int,
    image_size: tuple[int, int],
    class_count: int = 4,
) -> Path:
    """Write distinct noisy crops of the image files in `source`, and return `output_directory`.

    `image_size` is (width, height) in pixels. The images are assigned to classes round-robin.
    """
    records = read_source(source).records
    width, height = image_size
    noise = np.random.default_rng(0).normal(0, _NOISE_STANDARD_DEVIATION, (height, width, 1))
    noise = noise.astype(np.int16)

    def write_image(index: int) -> None:
        relative_box = np.random.default_rng(index).uniform(0, _MAX_CROPPED_FRACTION, 4)
        relative_box[2:] += 1 - _MAX_CROPPED_FRACTION  # (left, top, right, bottom)
        source_file = records[index % len(records)].image
        assert isinstance(source_file, Path), f"{source} must consist of image files"
        with Image.open(source_file) as image:
            box = tuple(np.tile(image.size, 2) * relative_box)
            pixels = np.asarray(image.resize(image_size, box=box)) + noise
        path = output_directory / f"class{index % class_count}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)

    list(map_in_threads(write_image, range(image_count), "Generating images"))
    time.sleep(_TIMESTAMP_SETTLE_SECONDS)
    return output_directory
