"""Decodes any supported image to upright grayscale or RGB values, downsampling large images."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import PIL
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from automed.data.imaging.file_types import SUPPORTED_FORMATS, is_dicom, is_volume
from automed.data.imaging.pixels import (
    MAX_PIXEL_COUNT,
    DecodedImage,
    ImageInput,
    InvalidImageError,
    RawPixels,
    StoredArray,
    Window,
    check_dimensions,
    scale_to_uint8,
)

# In pixels. All smaller sizes are resized from this one, so a large image is decoded only once.
WORKING_IMAGE_SIZE = 224
# Part of cache keys. Increment the first number when a change alters any decoded value.
DECODER_VERSION = f"2 {PIL.__version__}"

_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP")
_GRAYSCALE_MODES = frozenset({"1", "L", "LA", "La"})
_TIFF_WHITE_IS_ZERO = 0  # a value of PhotometricInterpretation
_TIFF_SEPARATE_PLANES = 2  # a value of PlanarConfiguration
# `check_dimensions` enforces MAX_PIXEL_COUNT instead.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def decode_image(
    source: ImageInput, image_size: int = WORKING_IMAGE_SIZE, window: Window | None = None
) -> DecodedImage:
    """Decode `source`, or raise `InvalidImageError`.

    Args:
        source: A file, an array or a Pillow image.
        image_size: The image is downsampled by the largest integer factor that leaves both
            dimensions at least `max(image_size, WORKING_IMAGE_SIZE)` pixels.
        window: Maps grayscale DICOM images, and images of more than 8 bits, to uint8.
    """
    image_size = max(image_size, WORKING_IMAGE_SIZE)
    try:
        decoded = _decode_source(source, image_size, window)
    except InvalidImageError:
        raise
    except UnidentifiedImageError:
        raise InvalidImageError(f"is not a {SUPPORTED_FORMATS} image") from None
    except Image.DecompressionBombError:
        raise InvalidImageError(
            f"exceeds the limit of {MAX_PIXEL_COUNT:,} pixels; tile or downsample it"
        ) from None
    except MemoryError:
        raise
    except Exception as error:  # decoders raise arbitrary exceptions for corrupt files
        reason = getattr(error, "strerror", None) or " ".join(str(error).split())
        raise InvalidImageError(f"cannot be read ({reason})") from None

    values = decoded.values
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise InvalidImageError("has NaN or infinite pixel values")
    if window and values.dtype != np.uint8:
        values = scale_to_uint8(values, *window.bounds)
        decoded = decoded._replace(windowed=True)
    return decoded._replace(values=_downsample_pixels(values, image_size))


def _decode_source(source: ImageInput, image_size: int, window: Window | None) -> DecodedImage:
    if isinstance(source, StoredArray):
        return _decode_array(source.read_pixels())
    if isinstance(source, np.ndarray):
        return _decode_array(source)
    if isinstance(source, Image.Image):
        return _decode_pillow_image(source, image_size)
    path = Path(source)
    if is_volume(path.name):
        raise InvalidImageError("is a volume or a video; save its slices as 2-D images")
    if is_dicom(path):
        from automed.data.imaging.dicom import read_dicom  # slow to import

        return read_dicom(path, window)
    # Given a path, Pillow memory-maps an uncompressed TIFF, and then corrupts it when rotating it.
    with path.open("rb") as file, Image.open(file, formats=_PILLOW_FORMATS) as image:
        return _decode_pillow_image(image, image_size, path)


def _decode_array(array: RawPixels) -> DecodedImage:
    if array.dtype.kind not in "uif" or array.ndim < 2 or array.shape[2:] not in {(), (1,), (3,)}:
        raise InvalidImageError(
            f"is {array.dtype} with shape {array.shape}; give numbers with the shape "
            "(height, width) or (height, width, 3)"
        )
    height, width = array.shape[:2]
    check_dimensions(width, height)
    return DecodedImage(array[..., 0] if array.shape[2:] == (1,) else array, (width, height))


def _decode_pillow_image(
    image: Image.Image, image_size: int, path: Path | None = None
) -> DecodedImage:
    """Without a `path`, `image` belongs to the caller and is not modified."""
    original_size = image.size
    # The additional frames of a camera's MPO file are previews of one JPEG photograph.
    frame_count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    check_dimensions(*original_size, frame_count=frame_count)
    if path and _is_16_bit_rgb(image):
        return DecodedImage(_decode_16_bit_rgb(image, path), original_size)
    photometric = _get_tiff_tag(image, ExifTags.Base.PhotometricInterpretation)
    if path:
        image.draft(None, (image_size, image_size))  # JPEG decodes faster at a reduced scale
    if _get_orientation(image) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode not in {"L", "RGB", "F"} and not image.mode.startswith("I"):
        image = image.convert("L" if image.mode in _GRAYSCALE_MODES else "RGB")
    values = np.asarray(image)
    if photometric == _TIFF_WHITE_IS_ZERO and image.mode.startswith("I;16"):
        values = 65535 - values  # Pillow inverts only 8-bit images
    return DecodedImage(values, original_size)


def _get_tiff_tag(image: Image.Image, tag: int) -> Any:
    return getattr(image, "tag_v2", {}).get(tag)


def _is_16_bit_rgb(image: Image.Image) -> bool:
    raw_modes = (str(tile.args) for tile in getattr(image, "tile", ()))
    is_16_bit_png = image.format == "PNG" and any(";16" in raw_mode for raw_mode in raw_modes)
    is_16_bit_tiff = 16 in (_get_tiff_tag(image, ExifTags.Base.BitsPerSample) or ())
    return (is_16_bit_png or is_16_bit_tiff) and image.mode.startswith("RGB")


def _decode_16_bit_rgb(image: Image.Image, path: Path) -> RawPixels:
    """Decode with imagecodecs. Pillow keeps only the high byte: 16 of 4,096 levels in 12 bits."""
    import imagecodecs

    decode_bytes = imagecodecs.png_decode if image.format == "PNG" else imagecodecs.tiff_decode
    values = decode_bytes(path.read_bytes())
    if _get_tiff_tag(image, ExifTags.Base.PlanarConfiguration) == _TIFF_SEPARATE_PLANES:
        values = np.moveaxis(values, 0, -1)
    channels = []
    for channel in range(3 if values.shape[2] >= 3 else 1):  # alpha is dropped
        plane = Image.fromarray(values[..., channel].astype(np.float32))
        plane.getexif().update({ExifTags.Base.Orientation: _get_orientation(image)})
        channels.append(np.asarray(ImageOps.exif_transpose(plane)))
    return np.stack(channels, axis=2) if len(channels) == 3 else channels[0]


def _get_orientation(image: Image.Image) -> int:
    return int(image.getexif().get(ExifTags.Base.Orientation, 1))


def _downsample_pixels(values: RawPixels, image_size: int) -> RawPixels:
    factor = min(values.shape[:2]) // image_size
    if values.dtype != np.uint8:
        values = values.astype(np.float32)
    if factor < 2:
        return values
    if values.dtype == np.uint8 or values.ndim == 2:
        return np.asarray(Image.fromarray(values).reduce(factor))
    # Pillow has no floating-point RGB mode.
    channels = [_downsample_pixels(values[..., channel], image_size) for channel in range(3)]
    return np.stack(channels, axis=2)
