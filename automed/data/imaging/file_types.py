"""Identifies image files by name or content, and lists the files in a directory."""

import os
from collections.abc import Iterator
from pathlib import Path

from automed.core.errors import InputError

SUPPORTED_FORMATS = "JPEG, PNG, BMP, TIFF, WebP or DICOM"
_SUPPORTED_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp"),
    *(".dcm", ".dicom", ".ima"),
)
# Volumes and unsupported formats count as images, so that they are reported instead of ignored.
_VOLUME_SUFFIXES = (".nii", ".nii.gz", ".mha", ".mhd", ".nrrd", ".mgz", ".avi", ".mp4", ".mov")
_UNSUPPORTED_SUFFIXES = (".gif", ".jp2", ".heic", ".avif", ".pgm", ".ppm", ".svs", ".ndpi")
_IMAGE_SUFFIXES = _SUPPORTED_SUFFIXES + _VOLUME_SUFFIXES + _UNSUPPORTED_SUFFIXES
_IGNORED_NAMES = frozenset({"__macosx", "thumbs.db", "desktop.ini", "dicomdir"})
_MAGIC_NUMBERS = (b"\xff\xd8\xff", b"\x89PNG", b"II*\0", b"MM\0*")  # JPEG, PNG, TIFF, TIFF
_HEADER_BYTES = 132  # DICOM's preamble and prefix


def remove_image_suffix(name: str) -> str:
    """Return `name` without its image suffix. Any other suffix is kept."""
    lowercase = name.lower()
    if not lowercase.endswith(_IMAGE_SUFFIXES):
        return name
    return name[: -len(".nii.gz")] if lowercase.endswith(".gz") else name.rpartition(".")[0]


def is_volume(name: str) -> bool:
    """Return whether `name` has the suffix of a volume or a video."""
    return name.lower().endswith(_VOLUME_SUFFIXES)


def has_image_name(name: str) -> bool | None:
    """Return whether `name` has an image suffix, or None if it has no suffix at all.

    DICOM files often have names such as `IM0001` or `1.2.840.113619`.
    """
    if name.lower().endswith(_IMAGE_SUFFIXES):
        return True
    _, dot, suffix = name.rpartition("/")[2].rpartition(".")
    return False if dot and suffix[:1].isalpha() and len(suffix) <= 7 else None


def is_dicom(path: Path) -> bool:
    """Return whether the content of `path` starts like a DICOM file."""
    header = _read_header(path)
    # A file without the preamble starts with a low-numbered tag of group 0002 or 0008.
    return header[128:] == b"DICM" or (header[:2] in (b"\2\0", b"\10\0") and header[3:4] == b"\0")


def is_image(path: Path) -> bool:
    """Return whether `path` is an image, judging by its suffix or else by its content."""
    if (has_image_suffix := has_image_name(path.name)) is not None:
        return has_image_suffix
    try:
        return is_dicom(path) or _read_header(path).startswith(_MAGIC_NUMBERS)
    except OSError:
        return True  # decoding will report the error


def _read_header(path: Path) -> bytes:
    with path.open("rb", buffering=0) as file:
        return file.read(_HEADER_BYTES)


def is_visible(name: str) -> bool:
    """Return False for hidden files and for metadata files such as `Thumbs.db`."""
    return not name.startswith(".") and name.lower() not in _IGNORED_NAMES


def iterate_file_names(
    directory: Path, *, strict: bool = True, _ancestors: frozenset[Path] = frozenset()
) -> Iterator[str]:
    """Yield the relative path of every visible file under `directory`, sorted by name.

    Symbolic links are followed unless they form a cycle. A directory that cannot be listed raises
    `InputError` if `strict`, and is treated as empty otherwise.
    """
    if (real_path := directory.resolve()) in _ancestors:
        return
    try:
        with os.scandir(directory) as scan:
            entries = sorted(
                (entry.name, entry.is_dir()) for entry in scan if is_visible(entry.name)
            )
    except OSError as error:
        if not strict:
            return
        raise InputError(f"{directory}: {error.strerror}. Check its permissions.") from None
    for name, is_directory in entries:
        if is_directory:
            descendants = iterate_file_names(
                directory / name, strict=strict, _ancestors=_ancestors | {real_path}
            )
            yield from (f"{name}/{descendant}" for descendant in descendants)
        else:
            yield name
