"""The preprocessing that both training and prediction apply to an image."""

from typing import Literal

import numpy as np
from PIL import Image
from pydantic import BaseModel, ConfigDict, PositiveInt

from automed.data.imaging.decoding import decode_image
from automed.data.imaging.pixels import ImageInput, Pixels, RawPixels, Window, scale_to_uint8

_OUTLIER_PIXEL_FRACTION = 0.001  # at each end of an image's range: dead and hot pixels


class Preprocessing(BaseModel):
    """Decodes an image, converts it to 8-bit grayscale or RGB, and stretches it to a square."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    size: PositiveInt  # the output's width and height, in pixels
    channels: Literal[1, 3]
    resize: Literal["stretch_bilinear"] = "stretch_bilinear"
    window: Window | None = None
    value_range: tuple[float, float] | None = None  # maps images of more than 8 bits to 0 and 255

    @property
    def shape(self) -> tuple[int, int, int]:
        """The output's height, width and channel count."""
        return self.size, self.size, self.channels

    def __call__(self, source: ImageInput) -> Pixels:
        """Return `source` as uint8 pixels of `shape`."""
        return self.resize_to_square(self.decode_pixels(source))

    def decode_pixels(self, source: ImageInput) -> RawPixels:
        """Return the decoded and windowed values of `source`, before resizing."""
        return decode_image(source, self.size, self.window).values

    def resize_to_square(self, values: RawPixels) -> Pixels:
        """Convert the result of `decode_pixels` to uint8 pixels of `shape`."""
        if values.dtype != np.uint8:
            values = scale_to_uint8(values, *(self.value_range or _compute_fallback_range(values)))
        image = Image.fromarray(values)
        # Converting grayscale to RGB after resizing gives the same result at a third of the cost.
        image = image.convert("L") if self.channels == 1 else image
        image = image.resize((self.size, self.size), Image.Resampling.BILINEAR)
        return np.asarray(image if self.channels == 1 else image.convert("RGB")).reshape(self.shape)


def compute_robust_range(values: RawPixels) -> tuple[float, float]:
    """Return an image's minimum and maximum value, ignoring outlier pixels."""
    rank = int(np.ceil(_OUTLIER_PIXEL_FRACTION * values.size)) if values.size > 2 else 0
    low, high = np.partition(values, (rank, -1 - rank), axis=None)[[rank, -1 - rank]]
    return (float(low), float(high)) if low < high else (float(values.min()), float(values.max()))


def _compute_fallback_range(values: RawPixels) -> tuple[float, float]:
    """Return the value range for a model that was trained on 8-bit images only.

    An 8-bit image that was saved with 16 bits has multiples of 257, and gets its original levels.
    """
    return compute_robust_range(values) if (values % 257).any() else (0, 65535)
