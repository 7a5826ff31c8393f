"""Reads .npz archives with `SPLIT_images` and `SPLIT_labels`, or with `images` and `labels`."""

import shutil
import zlib
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.typing import NDArray

from automed.core.errors import InputError, format_truncated_list
from automed.data.imaging.pixels import RawPixels, StoredArray
from automed.data.source_index import (
    ImageRecord,
    InvalidImage,
    SourceIndex,
    Split,
    parse_split_name,
)
from automed.storage.atomic_files import compute_sha256
from automed.storage.cache import compute_cache_key, get_cached_file


def read_npz(path: Path, location: str, test_only: bool = False) -> SourceIndex:
    """List an archive's images. They are extracted to the cache, so they need not fit in memory.

    Args:
        path: The local file.
        location: The archive's path or URL, for messages.
        test_only: Read only the test split, if the archive has one.
    """
    all_keys, arrays = _extract_arrays(path, location, test_only)
    splits = {
        key.removesuffix("images"): _parse_key_split(key)
        for key in arrays
        if key.endswith("images")
    }
    has_valid_prefixes = list(splits) == [""] or (splits and all(splits.values()))
    if not has_valid_prefixes or any(f"{prefix}labels" not in arrays for prefix in splits):
        raise InputError(
            f"{location} contains {format_truncated_list(all_keys, 8) or 'no arrays'}. Expected "
            "train_images and train_labels (and optionally val_ and test_), or images and labels."
        )
    records, invalid_images = [], []
    for prefix, split in splits.items():
        images_key, labels_key = f"{prefix}images", f"{prefix}labels"
        images = _list_images(arrays[images_key], f"{location}: {images_key}")
        labels = _parse_labels(arrays[labels_key], len(images), f"{location}: {labels_key}")
        for index, label in enumerate(labels):
            name = f"{images_key}[{index}]"
            if label:
                records.append(ImageRecord(name, images[index], label, split))
            else:
                invalid_images.append(InvalidImage(name, "unlabelled", "has no label"))
    unused_keys = [key for key in all_keys if key not in arrays]
    notes = [f"Did not read {format_truncated_list(unused_keys)}."] if unused_keys else []
    return SourceIndex(location, records, invalid_images=invalid_images, notes=notes)


def _parse_key_split(key: str) -> Split | None:
    """Parse the prefix of a key that ends in "images" or "labels", which are equally long."""
    return parse_split_name(key[: -len("images")].rstrip("_"))


def _extract_arrays(
    path: Path, location: str, test_only: bool
) -> tuple[list[str], dict[str, np.memmap]]:
    """Return all keys of the archive, and its image and label arrays by key."""
    try:
        digest = compute_sha256(path)
        with ZipFile(path) as archive:
            all_keys = [name.removesuffix(".npy") for name in archive.namelist()]
            keys = [key for key in all_keys if key.endswith(("images", "labels"))]
            if test_only:
                keys = [key for key in keys if _parse_key_split(key) == "test"] or keys
            return all_keys, {key: _extract_array(archive, key, digest) for key in keys}
    except (OSError, ValueError, EOFError, KeyError, BadZipFile, zlib.error) as error:
        raise InputError(
            f"{location}: not an .npz of plain arrays ({error}). Save it again with numpy.savez."
        ) from None


def _extract_array(archive: ZipFile, key: str, digest: str) -> np.memmap:
    def write_array(path: Path) -> None:
        with archive.open(f"{key}.npy") as member, path.open("wb") as file:
            shutil.copyfileobj(member, file)
        if not (array := _open_memmap(path)).flags.c_contiguous:  # StoredArray needs C order
            contiguous = np.array(array, order="C")
            with path.open("wb") as file:
                np.save(file, contiguous)

    file_name = f"{compute_cache_key(digest, key)}.npy"
    return _open_memmap(get_cached_file("arrays", file_name, write_array))


def _open_memmap(path: Path) -> np.memmap:
    array: np.memmap = np.lib.format.open_memmap(path, mode="r")  # never unpickles
    return array


def _list_images(images: np.memmap, location: str) -> list[StoredArray]:
    if images.ndim < 3 or images.shape[3:] not in {(), (1,), (3,)}:
        raise InputError(
            f"{location} has shape {images.shape}. Give 2-D images as (count, height, width) or "
            "(count, height, width, 3); volumes are not supported."
        )
    if images.dtype.kind not in "uif":
        raise InputError(f"{location} has dtype {images.dtype}. Save it as integers or floats.")
    path, image_shape, image_bytes = Path(str(images.filename)), images.shape[1:], images[:1].nbytes
    return [
        StoredArray(path, images.offset + index * image_bytes, image_shape, images.dtype.str)
        for index in range(len(images))
    ]


def _parse_labels(labels: RawPixels, image_count: int, location: str) -> list[str]:
    """Return a class name for each image, from integers, strings or one-hot rows."""
    if labels.ndim == 2 and labels.shape[1] > 1 and len(labels) == image_count:
        labels = _decode_one_hot(labels, location)
    if labels.shape not in {(image_count,), (image_count, 1)}:
        raise InputError(
            f"{location} has shape {labels.shape}, for {image_count} images. Give one class for "
            "each image."
        )
    if labels.dtype.kind == "f":
        if not (np.isfinite(labels) & (labels == labels.round())).all():
            raise InputError(f"{location} has missing or fractional values. Give integer labels.")
        labels = labels.astype(np.int64)
    return [
        (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
        for value in labels.ravel().tolist()
    ]


def _decode_one_hot(labels: RawPixels, location: str) -> NDArray[np.int64]:
    if not (np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all()):
        raise InputError(
            f"{location} is multi-label: it has {labels.shape[1]} columns, and not every row has "
            "exactly one 1. Give one class for each image."
        )
    class_indices: NDArray[np.int64] = labels.argmax(axis=1)
    return class_indices
