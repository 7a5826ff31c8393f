"""Decodes DICOM files with the modality, VOI and presentation transforms that a viewer applies."""

import warnings
from pathlib import Path

import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataset import Dataset
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.processing import apply_color_lut, apply_modality_lut, apply_windowing
from pydicom.pixels.utils import pixel_array

from automed.data.imaging.dicom_codecs import PLUGIN_NAME, register_plugin
from automed.data.imaging.pixels import (
    DecodedImage,
    InvalidImageError,
    Pixels,
    RawPixels,
    Window,
    check_dimensions,
    scale_to_uint8,
)

# Real files violate the standard in many harmless ways, and the warnings can contain patient data.
warnings.filterwarnings("ignore", module="pydicom")
register_plugin()

# In order of preference. GDCM is last because it can abort the process on a corrupt file.
_DECODER_PLUGINS = (PLUGIN_NAME, "pylibjpeg", "pillow", "gdcm")
_TAG_DEFAULTS = {"RescaleSlope": 1, "RescaleIntercept": 0, "VOILUTFunction": "LINEAR"}
_PIXEL_TAGS = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")


def read_dicom(path: Path, window: Window | None) -> DecodedImage:
    """Decode a single-frame file. `window` replaces the VOI transform of a grayscale image."""
    file = pydicom.dcmread(path, force=True, defer_size="4 MB")
    if not any(tag in file for tag in _PIXEL_TAGS):
        raise InvalidImageError("is a DICOM file without pixel data")
    check_dimensions(file.Columns, file.Rows, int(file.get("NumberOfFrames") or 1))
    stored_values = _decode_pixel_data(file)
    is_grayscale = file.PhotometricInterpretation.startswith("MONOCHROME")
    if is_grayscale:
        values = _render_grayscale(stored_values, file, window)
    else:
        values = _render_rgb(stored_values, file)
    return DecodedImage(
        values,
        size=(file.Columns, file.Rows),
        windowed=bool(is_grayscale and window),
        patient_id=str(file.get("PatientID") or ""),
    )


def _decode_pixel_data(file: Dataset) -> RawPixels:
    if not file.file_meta.get("TransferSyntaxUID"):  # a data set without file meta information
        is_implicit_vr, _ = file.original_encoding
        file.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if is_implicit_vr else uid.ExplicitVRLittleEndian
        )
    available_plugins = get_decoder(file.file_meta.TransferSyntaxUID).available_plugins
    plugin = next((name for name in _DECODER_PLUGINS if name in available_plugins), "")
    values = pixel_array(file, decoding_plugin=plugin)  # converts YBR to RGB
    single_frame_ndim = 3 if file.SamplesPerPixel > 1 else 2
    if values.ndim > single_frame_ndim:
        check_dimensions(file.Columns, file.Rows, frame_count=len(values))
    return values


def _render_rgb(stored_values: RawPixels, file: Dataset) -> RawPixels:
    if file.PhotometricInterpretation != "PALETTE COLOR":
        return stored_values
    rgb = apply_color_lut(stored_values, file)[..., :3]
    return scale_to_uint8(rgb, 0, np.iinfo(rgb.dtype).max)


def _render_grayscale(stored_values: RawPixels, file: Dataset, window: Window | None) -> RawPixels:
    _flatten_functional_groups(file)
    for keyword, default in _TAG_DEFAULTS.items():  # replaces an absent, empty or zero value
        setattr(file, keyword, file.get(keyword) or default)
    if stored_values.dtype.kind == "f" or stored_values.itemsize > 2:
        return _apply_transforms(stored_values, file, window)
    # A lookup table is faster, because there are far fewer levels than pixels.
    min_level, max_level = int(stored_values.min()), int(stored_values.max())
    lookup_table = _apply_transforms(np.arange(min_level, max_level + 1), file, window)
    values: RawPixels = lookup_table[stored_values.astype(np.int32) - min_level]
    is_padding = stored_values == file.get("PixelPaddingValue")
    if values.dtype != np.uint8 and is_padding.any() and not is_padding.all():
        values[is_padding] = values[~is_padding].min()  # padding must not widen the value range
    return values


def _apply_transforms(stored_values: RawPixels, file: Dataset, window: Window | None) -> RawPixels:
    """Apply the modality transform, then `window` or the VOI transform, then the polarity."""
    values = apply_modality_lut(stored_values, file)
    is_inverted = (
        file.get("PresentationLUTShape") == "INVERSE"
        or file.PhotometricInterpretation == "MONOCHROME1"
    )
    pixels = (
        scale_to_uint8(values, *window.bounds) if window else _apply_voi_transform(values, file)
    )
    if pixels is not None:
        return 255 - pixels if is_inverted else pixels
    bit_depth = file.get("BitsStored") or 32
    stored_range = np.array([0, 2**bit_depth - 1])
    if file.get("PixelRepresentation"):  # signed
        stored_range -= 2 ** (bit_depth - 1)
    low, high = sorted(apply_modality_lut(stored_range, file).tolist())
    if is_inverted:
        values = (low + high if bit_depth <= 16 else 0) - values.astype(np.float64)
    return scale_to_uint8(values, low, high) if bit_depth <= 8 else values.astype(np.float32)


def _apply_voi_transform(values: RawPixels, file: Dataset) -> Pixels | None:
    """Apply the file's first VOI lookup table or window. Return None if it has neither."""
    if (tables := file.get("VOILUTSequence")) and tables[0].get("LUTData"):
        # pydicom's apply_voi overflows if a table has more than 256 entries of 8 bits.
        entry_count, first_input, bit_depth = tables[0].LUTDescriptor
        entries = tables[0].LUTData
        if isinstance(entries, bytes):
            word_dtype = "<u2" if file.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
            entries = np.frombuffer(entries, "u1" if len(entries) == entry_count else word_dtype)
        outputs = np.interp(values, first_input + np.arange(len(entries)), entries)
        return scale_to_uint8(outputs, 0, max(2**bit_depth - 1, max(entries)))
    width = file.get("WindowWidth")
    if file.get("WindowCenter") is None or width is None or np.ravel(width)[0] <= 0:
        return None
    if file.VOILUTFunction == "LINEAR" and np.ravel(width)[0] < 2:
        file.VOILUTFunction = "LINEAR_EXACT"  # LINEAR assumes integers, and would binarize
    # Floating-point files lack these tags, which only set the output scale of apply_windowing.
    file.setdefault("BitsStored", 16)
    file.setdefault("PixelRepresentation", 0)
    with np.errstate(over="ignore"):
        low, high = apply_windowing(np.array([-np.inf, np.inf]), file)
        return scale_to_uint8(apply_windowing(values, file), low, high)


def _flatten_functional_groups(file: Dataset) -> None:
    """Copy an enhanced file's rescale and window tags from nested sequences to the top level."""
    for group_keyword in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        if groups := file.get(group_keyword):
            for keyword in ("PixelValueTransformationSequence", "FrameVOILUTSequence"):
                if items := groups[0].get(keyword):
                    file.update(items[0])
