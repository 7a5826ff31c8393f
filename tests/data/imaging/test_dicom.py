"""DICOM transforms and transfer syntaxes."""

import imagecodecs
import numpy as np
import pydicom
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from automed import InputError
from automed.data.imaging.preprocessing import Preprocessing
from tests.data.helpers import GRAYSCALE, RAMP, RGB, preprocess_grayscale
from tests.helpers import require_public_dataset, write_dicom

RGB_RAMP = np.dstack([RAMP, RAMP.T, 255 - RAMP]).astype(np.uint8)


def write_compressed_dicom(path, pixels, bit_depth, photometric, transfer_syntax, frame):
    file = pydicom.dcmread(write_dicom(path, pixels, bit_depth, photometric))
    file.file_meta.TransferSyntaxUID = transfer_syntax
    file.PixelData = pydicom.encaps.encapsulate([frame])
    file.save_as(path)
    return path


@pytest.mark.parametrize(
    "tags",
    [
        {"WindowCenter": 128, "WindowWidth": 256}
        | {"RescaleSlope": "", "RescaleIntercept": "", "VOILUTFunction": ""},
        {"WindowCenter": 0.5, "WindowWidth": 1, "RescaleSlope": 1 / 256, "RescaleIntercept": 0},
    ],
    ids=["empty", "fractional"],
)
def test_empty_and_fractional_tags_preserve_levels(tmp_path, tags):
    path = write_dicom(tmp_path / "image", RAMP.astype(np.uint16), **tags)
    assert_allclose(preprocess_grayscale(path), RAMP, atol=1)


@pytest.mark.parametrize("photometric", ["MONOCHROME2", "MONOCHROME1"])
def test_transform_order_is_rescale_window_invert(tmp_path, photometric):
    def apply_polarity(levels):
        return np.clip(255 - levels if photometric == "MONOCHROME1" else levels, 0, 255)

    stored_values, hounsfield = (RAMP * 4).astype(np.uint16), RAMP * 8 - 1000
    tags = {"photometric": photometric, "RescaleSlope": 2, "RescaleIntercept": -1000}
    window_tags = {"WindowCenter": [0, 500], "WindowWidth": [1000, 10]}
    path = write_dicom(tmp_path / "windowed", stored_values, 12, **tags, **window_tags)
    pixels = preprocess_grayscale(path)
    assert_allclose(pixels, apply_polarity((hounsfield + 500) / 1000 * 255), atol=1)
    pixels = Preprocessing(size=16, channels=1, window=(40, 400))(path)[..., 0]
    assert_allclose(pixels, apply_polarity((hounsfield + 160) / 400 * 255), atol=1)

    path = write_dicom(tmp_path / "unwindowed", stored_values, 12, **tags)
    pixels = preprocess_grayscale(path, value_range=(-1000, 7190))
    assert_allclose(pixels, apply_polarity(stored_values / 4095 * 255), atol=1)


def test_voi_lookup_table_is_applied(tmp_path):
    table = pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [4096, 0, 8])
    table.add_new("LUTData", "US", [255 - level // 16 for level in range(4096)])
    path = write_dicom(
        tmp_path / "image", (RAMP * 16).astype(np.uint16), 12, VOILUTSequence=[table]
    )
    assert_array_equal(preprocess_grayscale(path), 255 - RAMP)


def test_window_in_functional_group_is_applied(tmp_path):
    window, group = pydicom.Dataset(), pydicom.Dataset()
    window.WindowCenter, window.WindowWidth = 1024, 2048
    group.FrameVOILUTSequence = [window]
    stored_values = (RAMP * 16).astype(np.uint16)
    path = write_dicom(
        tmp_path / "image", stored_values, 12, SharedFunctionalGroupsSequence=[group]
    )
    assert_allclose(preprocess_grayscale(path), np.minimum(2 * RAMP, 255), atol=1)


def test_padding_is_replaced_by_minimum_value(tmp_path):
    stored_values = np.where(RAMP < 16, -30000, RAMP).astype(np.int16)
    path = write_dicom(tmp_path / "image", stored_values, PixelPaddingValue=-30000)
    assert_array_equal(GRAYSCALE.decode_pixels(path), np.maximum(RAMP, 16))


@pytest.mark.parametrize(
    ("pixels", "bit_depth", "photometric"),
    [
        (RAMP.astype(np.uint8), 8, "MONOCHROME2"),
        ((RAMP * 100 - 9000).astype(np.int16), 16, "MONOCHROME2"),
        (RGB_RAMP, 8, "RGB"),
    ],
)
def test_jpeg_ls_equals_uncompressed(tmp_path, pixels, bit_depth, photometric):
    frame = imagecodecs.jpegls_encode(pixels.view(f"u{pixels.itemsize}"))
    path, syntax = tmp_path / "compressed", pydicom.uid.JPEGLSLossless
    write_compressed_dicom(path, pixels, bit_depth, photometric, syntax, frame)
    expected = RGB.decode_pixels(write_dicom(tmp_path / "raw", pixels, bit_depth, photometric))
    assert_array_equal(RGB.decode_pixels(path), expected)

    write_compressed_dicom(path, pixels, bit_depth, photometric, syntax, frame[:40])
    with pytest.raises(InputError, match="cannot be read"):
        RGB.decode_pixels(path)


def test_jpeg_extended_keeps_12_bits_and_converts_colour_once(tmp_path):
    syntax, values = pydicom.uid.JPEGExtended12Bit, (RAMP * 16).astype(np.uint16)
    frame = imagecodecs.jpeg8_encode(values, level=100, bitspersample=12)
    path = write_compressed_dicom(tmp_path / "gray", values, 12, "MONOCHROME2", syntax, frame)
    assert_allclose(GRAYSCALE.decode_pixels(path), values, atol=2)

    frame = imagecodecs.jpeg8_encode(RGB_RAMP, level=100, subsampling="444")
    path = write_compressed_dicom(tmp_path / "rgb", RGB_RAMP, 8, "YBR_FULL", syntax, frame)
    assert_allclose(RGB.decode_pixels(path), RGB_RAMP, atol=4)


def test_public_samples_decode_except_multi_frame_files():
    directory, is_multi_frame_error = require_public_dataset("dicom"), {}
    for path in directory.iterdir():
        try:
            assert RGB(path).std() > 0, path
        except InputError as error:
            is_multi_frame_error[path.name] = "multi-frame" in str(error)
    assert is_multi_frame_error == {"SC_rgb_rle_2frame.dcm": True, "examples_ybr_color.dcm": True}
    inverted = 255 - preprocess_grayscale(next(directory.glob("1.2.276*")))
    assert_allclose(preprocess_grayscale(directory / "Fake_MONOHR1.dcm"), inverted, atol=1)
    for first, second in [
        ("color-pl.dcm", "color-px.dcm"),
        ("JPEG2000.dcm", "JPEG2000_UNC.dcm"),
        ("SC_rgb.dcm", "SC_rgb_rle_16bit.dcm"),
        ("SC_rgb.dcm", "SC_rgb_jpeg_dcmtk.dcm"),
        ("SC_rgb.dcm", "SC_ybr_full_422_uncompressed.dcm"),
    ]:
        assert_allclose(RGB(directory / first), RGB(directory / second), atol=6)
    assert np.ptp(RGB(directory / "examples_palette.dcm"), axis=2).max() > 20
