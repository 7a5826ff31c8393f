"""The types of decoded images, and the size limits that every decoder enforces."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from automed.core.errors import InputError

Pixels = NDArray[np.uint8]
# (height, width) or (height, width, 3). uint8 values are display levels. Any other dtype holds
# measurements, such as 16-bit counts or Hounsfield units, that still need an intensity range.
RawPixels = NDArray[Any]

MAX_PIXEL_COUNT = 100_000_000  # a large mammogram has 30 million


class Window(NamedTuple):
    """An intensity window, in the image's own units, such as Hounsfield units."""

    centre: float
    width: float

    @property
    def bounds(self) -> tuple[float, float]:
        """The values that map to black and to white."""
        return self.centre - self.width / 2, self.centre + self.width / 2


@dataclass(frozen=True, slots=True)
class StoredArray:
    """An image that starts `offset` bytes into an array file, and is read on demand."""

    file: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str

    def read_pixels(self) -> RawPixels:
        """Return the image as an array of `shape` and `dtype`."""
        values = np.fromfile(self.file, self.dtype, math.prod(self.shape), offset=self.offset)
        return values.reshape(self.shape)


ImageInput = str | os.PathLike[str] | RawPixels | StoredArray | Image.Image


class DecodedImage(NamedTuple):
    """A decoder's result."""

    values: RawPixels
    size: tuple[int, int]  # width and height before downsampling
    windowed: bool = False  # the user's window was applied
    patient_id: str = ""  # DICOM PatientID


class InvalidImageError(InputError):
    """An image cannot be decoded. The caller prefixes the message with the image's name."""


def check_dimensions(width: int, height: int, frame_count: int = 1) -> None:
    """Raise `InvalidImageError` for a multi-frame, oversized or empty image."""
    if frame_count > 1:
        raise InvalidImageError(
            f"is a multi-frame file or a volume ({frame_count:,} frames); save each frame as an "
            "image"
        )
    if width * height > MAX_PIXEL_COUNT:
        raise InvalidImageError(
            f"has {width:,} x {height:,} pixels, over the limit of {MAX_PIXEL_COUNT:,}; "
            "downsample it"
        )
    if not width * height:
        raise InvalidImageError("has no pixels")


def scale_to_uint8(values: RawPixels, low: float, high: float) -> Pixels:
    """Map `low` to 0 and `high` to 255 linearly, and clip values outside that range."""
    scaled = (values.astype(np.float32) - np.float32(low)) * np.float32(255 / (high - low or 1))
    pixels: Pixels = scaled.clip(0, 255).round().astype(np.uint8)
    return pixels
