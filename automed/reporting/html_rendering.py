"""Rendering self-contained HTML pages, which make no network requests."""

import hashlib
import io
from base64 import b64encode
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from numpy.typing import NDArray
from PIL import Image

from automed.core.escaping import escape_control_characters

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The first seven are distinguishable with any type of color blindness (Okabe and Ito).
_CLASS_COLORS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#222222"),
    *("#c9bb00", "#7b4fb5", "#8c564b", "#999999", "#7fd34e"),
)
PLOT_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}

_CHECKSUM_PREFIX = "\n<!-- automed sha256:"
# Earlier releases wrote no checksum. Their pages have this policy directly before the title.
_HEAD_SIGNATURE = "img-src data:; style-src 'unsafe-inline'\">\n<title>"


def render_page(template_name: str, **values: object) -> str:
    """Render a template, named by its path within the package, and append the page's checksum.

    HTML and control characters in `values` are escaped.
    """
    environment = Environment(
        loader=PackageLoader("automed", "."),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: escape_control_characters(value) if type(value) is str else value,
    )
    environment.filters["svg"] = lambda text: encode_data_url("image/svg+xml", text.encode())
    environment.filters["count"] = "{:,}".format
    environment.globals["get_class_color"] = get_class_color
    return _append_checksum(environment.get_template(template_name).render(**values))


def _append_checksum(html: str) -> str:
    return f"{html}{_CHECKSUM_PREFIX}{hashlib.sha256(html.encode()).hexdigest()} -->\n"


def is_rendered_page(path: Path, title_prefix: str) -> bool:
    """Return whether `path` is an unedited automed page whose title starts with `title_prefix`."""
    content = path.read_bytes().decode(errors="replace")
    html, has_checksum, _ = content.partition(_CHECKSUM_PREFIX)
    is_unedited = not has_checksum or content == _append_checksum(html)
    return is_unedited and _HEAD_SIGNATURE + title_prefix in html


def get_class_color(class_index: int) -> str:
    """Return the hex color of a class. The colors repeat after 12 classes."""
    return _CLASS_COLORS[class_index % len(_CLASS_COLORS)]


def render_svg(figure: "Figure") -> str:
    """Return `figure` as an SVG document."""
    buffer = io.StringIO()
    figure.savefig(buffer, format="svg")
    return buffer.getvalue()


def encode_jpeg_url(pixels: NDArray[np.uint8]) -> str:
    """Return a JPEG data URL of `pixels`, which has the shape (height, width, 1 or 3)."""
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return encode_data_url("image/jpeg", buffer.getvalue())


def encode_data_url(media_type: str, content: bytes) -> str:
    """Return a base64 `data:` URL, which embeds `content` in a page."""
    return f"data:{media_type};base64,{b64encode(content).decode()}"
