"""A pydicom decoding plugin that reads JPEG-LS and 12-bit JPEG frames with imagecodecs."""

import numpy as np
from pydicom import uid
from pydicom.pixels.decoders.base import DecodeRunner, get_decoder

PLUGIN_NAME = "automed-imagecodecs"
_TRANSFER_SYNTAXES = (*uid.JPEGLSTransferSyntaxes, uid.JPEGExtended12Bit)


def register_plugin() -> None:
    """Register `decode_frame` with pydicom under `PLUGIN_NAME`."""
    for syntax in _TRANSFER_SYNTAXES:
        get_decoder(syntax).add_plugin(PLUGIN_NAME, (__name__, decode_frame.__name__))


def is_available(transfer_syntax: str) -> bool:
    """Required by pydicom's plugin interface."""
    return transfer_syntax in _TRANSFER_SYNTAXES


def decode_frame(encoded: bytes, runner: DecodeRunner) -> bytearray:
    """Return the frame's interleaved samples. pydicom then converts the sign and colour space."""
    import imagecodecs

    if runner.transfer_syntax == uid.JPEGExtended12Bit:
        # Equal input and output colour spaces turn libjpeg's own conversion off.
        colour_space = "YCbCr" if runner.samples_per_pixel > 1 else None
        samples = imagecodecs.jpeg8_decode(
            encoded, colorspace=colour_space, outcolorspace=colour_space
        )
    else:
        samples = imagecodecs.jpegls_decode(encoded)
    runner.set_option("planar_configuration", 0)
    runner.set_option("bits_allocated", 8 * samples.itemsize)
    return bytearray(np.ascontiguousarray(samples))
