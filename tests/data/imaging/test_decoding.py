"""Decoding and preprocessing of the formats that Pillow reads."""

import struct
import zlib

import imagecodecs
import numpy as np
import pytest
from PIL import ExifTags, Image

from automed import InputError
from tests.data.helpers import GRAYSCALE, RAMP, RGB, preprocess_grayscale
from tests.helpers import create_smooth_image

ROTATE_CLOCKWISE_TAGS = {ExifTags.Base.Orientation: 6}


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "bmp"), ("P", "png"), ("LA", "png"), ("RGBA", "webp"), ("CMYK", "jpg"), ("CMYK", "tif")],
)
def test_colour_modes_decode_to_equal_pixels(tmp_path, mode, suffix):
    original, path = create_smooth_image(0).resize((96, 60)), tmp_path / f"image.{suffix}"
    original.convert(mode).save(path, quality=None if suffix == "tif" else 95)
    np.testing.assert_allclose(RGB(path), RGB(original), atol=2)


@pytest.mark.parametrize("name", ["image.png", "image.tif", "image.webp"])
def test_exif_orientation_is_applied(tmp_path, name):
    exif = Image.Exif()
    exif.update(ROTATE_CLOCKWISE_TAGS)
    Image.fromarray(np.rot90(RAMP.astype(np.uint8))).save(tmp_path / name, exif=exif, lossless=True)
    np.testing.assert_array_equal(preprocess_grayscale(tmp_path / name), RAMP)


def test_rotated_uncompressed_tiff_decodes_upright(tmp_path):
    original, path = create_smooth_image(0).resize((200, 150)), tmp_path / "rotated.tif"
    original.transpose(Image.Transpose.ROTATE_90).save(path, tiffinfo=ROTATE_CLOCKWISE_TAGS)
    np.testing.assert_array_equal(preprocess_grayscale(path), preprocess_grayscale(original))


def test_16_bit_white_is_zero_tiff_is_inverted(tmp_path):
    path = tmp_path / "inverted.tif"
    path.write_bytes(imagecodecs.tiff_encode((65535 - RAMP * 257).astype(np.uint16), photometric=0))
    np.testing.assert_array_equal(preprocess_grayscale(path), RAMP)


def test_wide_image_is_not_cropped():
    image = np.zeros((300, 1600), np.uint8)
    image[:, :100] = image[:, -100:] = 255
    pixels = preprocess_grayscale(image)
    assert pixels[:, [0, -1]].min() > 200 and pixels[:, 8].max() == 0


def test_16_bit_image_without_value_range_uses_its_own_range():
    np.testing.assert_array_equal(preprocess_grayscale(RAMP // 2 * 257), RAMP // 2)
    np.testing.assert_allclose(preprocess_grayscale(RAMP * 4 + 2000), RAMP, atol=1)


@pytest.mark.filterwarnings("ignore:Image size")
def test_oversized_image_is_rejected_from_its_header(tmp_path):
    path = tmp_path / "image.png"
    Image.new("L", (1, 1)).save(path)
    content = bytearray(path.read_bytes())
    for image_size in (11_000, 60_000):
        content[16:24] = struct.pack(">II", image_size, image_size)
        content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
        path.write_bytes(content)
        with pytest.raises(InputError, match="limit of 100,000,000"):
            GRAYSCALE(path)


def test_multi_frame_tiff_is_rejected(tmp_path):
    path = tmp_path / "stack.tif"
    create_smooth_image(0).save(path, save_all=True, append_images=[create_smooth_image(1)])
    with pytest.raises(InputError, match="multi-frame file or a volume"):
        GRAYSCALE(path)
