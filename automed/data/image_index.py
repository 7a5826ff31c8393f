"""The per-image metadata that validation and splitting need, cached for each image."""

import hashlib
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops

from automed.core.errors import InputError
from automed.core.parallel import map_in_processes
from automed.data.imaging import decoding
from automed.data.imaging.pixels import (
    InvalidImageError,
    Pixels,
    RawPixels,
    StoredArray,
    Window,
    scale_to_uint8,
)
from automed.data.imaging.preprocessing import Preprocessing, compute_robust_range
from automed.data.source_index import ImageRecord, InvalidImage, SourceIndex
from automed.storage.atomic_files import compute_sha256, write_atomically
from automed.storage.cache import compute_cache_key, get_cache_directory, lock_cache_entry

THUMBNAIL_SIZE = 16  # pixels
# This dtype, with its field names, is part of the cache key.
_METADATA_DTYPE = np.dtype(
    [
        ("signature", "S32"),  # `_Signature.value` when the image was read
        ("settled", "?"),  # `_Signature.is_reliable`
        ("digest", "S64"),  # SHA-256 of the content
        ("size", "u4", 2),  # width and height
        ("grey", "?"),
        ("deep", "?"),  # high bit depth: the decoded values are not uint8
        ("windowed", "?"),  # `--window` was applied
        ("range", "f4", 2),  # the pixel values that the thumbnail maps to 0 and 255
        ("patient", "S64"),  # DICOM PatientID
        ("thumbnail", "u1", (THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)),
    ]
)
_GRAYSCALE_TOLERANCE_LEVELS = 3  # JPEG moves a gray pixel's channels this far from its luminance
_MIN_CACHED_REDUCTION = 16  # cache a downsampled image if the original has this many times the area
_TIMESTAMP_RESOLUTION_SECONDS = 2  # two writes within this interval may get equal timestamps
_OUTLIER_IMAGE_FRACTION = 0.05  # at each end of the value range
_MIN_IMAGE_COUNT_FOR_OUTLIERS = 10


class ImageReference(NamedTuple):
    """Everything that another process needs to load an indexed image."""

    record: ImageRecord
    signature: bytes
    digest: bytes
    cache_directory: Path

    def load_pixels(self, preprocessing: Preprocessing) -> Pixels:
        """Return the preprocessed image. Raise `InputError` if its file changed after indexing."""
        try:
            return preprocessing.resize_to_square(self._load_raw_pixels(preprocessing))
        except InvalidImageError as error:
            raise InputError(f"{self.record.name} {error}. Run the command again.") from None

    def _load_raw_pixels(self, preprocessing: Preprocessing) -> RawPixels:
        """Return `preprocessing.decode_pixels`, from the cached downsampled image if possible."""
        if preprocessing.size <= decoding.WORKING_IMAGE_SIZE:
            with suppress(FileNotFoundError):
                return np.asarray(np.load(_get_downsampled_file(self.cache_directory, self.digest)))
        values = preprocessing.decode_pixels(self.record.image)
        _check_unchanged(self.record, self.signature)
        return values


@dataclass(frozen=True)
class ImageIndex:
    """The metadata of a source's usable images.

    Attributes:
        metadata: One `_METADATA_DTYPE` element for each image.
        cache_directory: Holds `metadata` and the downsampled versions of large images.
    """

    metadata: NDArray[np.void]
    cache_directory: Path

    def compute_value_range(self, indices: NDArray[np.int64]) -> tuple[float, float] | None:
        """Return the common black and white values of the high-bit-depth images at `indices`.

        Images whose range lies far outside the others' are ignored. Return None if all are 8-bit.
        """
        ranges = self.metadata["range"][indices][self.metadata["deep"][indices]]
        if not len(ranges):
            return None
        lows, highs = np.sort(ranges, axis=0).T
        outlier_count = 0
        if len(ranges) >= _MIN_IMAGE_COUNT_FOR_OUTLIERS:
            outlier_count = math.ceil(_OUTLIER_IMAGE_FRACTION * len(ranges))
        trimmed_low, trimmed_high = lows[outlier_count], highs[-1 - outlier_count]
        margin = abs(trimmed_high - trimmed_low)
        lows, highs = lows[lows >= trimmed_low - margin], highs[highs <= trimmed_high + margin]
        return float(lows[0]), float(highs[-1])

    def get_thumbnails(self, value_range: tuple[float, float] | None) -> Pixels:
        """Return RGB thumbnails, with those of high-bit-depth images scaled to `value_range`."""
        thumbnails: Pixels = self.metadata["thumbnail"].copy()
        if value_range:
            for index in np.flatnonzero(self.metadata["deep"]):
                low, high = self.metadata["range"][index]
                values = low + thumbnails[index] / 255 * (high - low)
                thumbnails[index] = scale_to_uint8(values, *value_range)
        return thumbnails

    def get_reference(self, index: int, record: ImageRecord) -> ImageReference:
        """Return a picklable reference to `record`, which is the image at `index`."""
        return ImageReference(
            record,
            self.metadata["signature"][index],
            self.metadata["digest"][index],
            self.cache_directory,
        )


def build_image_index(
    source_index: SourceIndex,
) -> tuple[list[ImageRecord], ImageIndex, list[InvalidImage]]:
    """Decode the images that are not in the cache.

    Returns:
        The readable images, their index, and the unreadable images.
    """
    window, records = source_index.options.window, source_index.records
    cache_directory = get_cache_directory("surveys") / compute_cache_key(
        source_index.source, window, decoding.DECODER_VERSION, _METADATA_DTYPE
    )
    cache_directory.mkdir(exist_ok=True)
    metadata_file = cache_directory / "facts.npy"
    index_image = partial(_index_image, window=window, cache_directory=cache_directory)
    unreadable: dict[int, InvalidImage] = {}
    with lock_cache_entry(metadata_file):
        metadata, uncached_indices = _load_cached_metadata(metadata_file, records)
        uncached_records = [records[index] for index in uncached_indices]
        results = map_in_processes(index_image, uncached_records, "Reading images")
        for index, result in zip(uncached_indices, results, strict=True):
            if isinstance(result, InvalidImage):
                unreadable[index] = result
            else:
                metadata[index] = result
        if unreadable:
            metadata = np.delete(metadata, list(unreadable))
        if len(uncached_indices) > len(unreadable):
            _update_cache(metadata_file, metadata)
    readable = [record for index, record in enumerate(records) if index not in unreadable]
    return readable, ImageIndex(metadata, cache_directory), list(unreadable.values())


def _load_cached_metadata(
    metadata_file: Path, records: Sequence[ImageRecord]
) -> tuple[NDArray[np.void], list[int]]:
    """Return an element for each record, and the indices of the cache misses, which are zeroed."""
    metadata = np.zeros(len(records), _METADATA_DTYPE)
    if not metadata_file.exists():
        return metadata, list(range(len(records)))
    cached = np.load(metadata_file, mmap_mode="r")
    reliable = np.flatnonzero(cached["settled"])
    index_by_signature = dict(
        zip(cached["signature"][reliable].tolist(), reliable.tolist(), strict=True)
    )
    cached_indices = np.array(
        [index_by_signature.get(_compute_signature(record).value, -1) for record in records],
        dtype=np.int64,
    )
    is_hit = cached_indices >= 0
    metadata[is_hit] = cached[cached_indices[is_hit]]
    return metadata, np.flatnonzero(~is_hit).tolist()


def _update_cache(metadata_file: Path, metadata: NDArray[np.void]) -> None:
    """Save `metadata`. Delete stale downsampled images, and a killed process's temporary files."""
    _save_array(metadata_file, metadata)
    digests = set(metadata["digest"].tolist())
    for path in metadata_file.parent.iterdir():
        if path.stem != metadata_file.stem and path.stem.encode() not in digests:
            path.unlink()


def _index_image(
    record: ImageRecord, window: Window | None, cache_directory: Path
) -> tuple[Any, ...] | InvalidImage:
    try:
        return _compute_metadata(record, window, cache_directory)
    except InvalidImageError as error:
        return InvalidImage(record.name, "unreadable", str(error))


def _compute_metadata(
    record: ImageRecord, window: Window | None, cache_directory: Path
) -> tuple[Any, ...]:
    """Return the fields of `_METADATA_DTYPE`, and cache the image if it was downsampled enough."""
    signature = _compute_signature(record)
    source = record.image.read_pixels() if isinstance(record.image, StoredArray) else record.image
    decoded = decoding.decode_image(source, window=window)
    digest = compute_sha256(source) if isinstance(source, Path) else _compute_array_digest(source)
    _check_unchanged(record, signature.value)
    values, (width, height) = decoded.values, decoded.size
    # The factor 0.99 allows for downsampled dimensions that were rounded up.
    if width * height >= _MIN_CACHED_REDUCTION * 0.99 * values.shape[0] * values.shape[1]:
        _save_array(_get_downsampled_file(cache_directory, digest.encode()), values)

    is_high_bit_depth = values.dtype != np.uint8
    value_range = compute_robust_range(values) if is_high_bit_depth else (0, 255)
    image = Image.fromarray(scale_to_uint8(values, *value_range) if is_high_bit_depth else values)
    thumbnail = image.resize(
        (THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BILINEAR, reducing_gap=3
    )
    return (
        signature.value,
        signature.is_reliable,
        digest.encode(),
        decoded.size,
        _is_grayscale(thumbnail) and _is_grayscale(image),  # the thumbnail is faster to reject
        is_high_bit_depth,
        decoded.windowed,
        value_range,
        decoded.patient_id.encode()[:64],
        np.asarray(thumbnail).reshape(THUMBNAIL_SIZE, THUMBNAIL_SIZE, -1),
    )


def _is_grayscale(image: Image.Image) -> bool:
    """Test the pixel values and not only the mode, because X-rays are often stored as RGB."""
    if image.mode == "L":
        return True
    chroma = ImageChops.difference(image, image.convert("L").convert("RGB"))
    return bool(np.max(chroma.getextrema()) <= _GRAYSCALE_TOLERANCE_LEVELS)


class _Signature(NamedTuple):
    value: bytes  # changes when the image changes
    is_reliable: bool  # False for a file so recent that another write might not change `value`


def _compute_signature(record: ImageRecord) -> _Signature:
    """Fingerprint an image without reading its file.

    The signature includes the file's ctime, which no program can set. A write that preserves the
    size and mtime is therefore detected.
    """
    image = record.image
    if isinstance(image, StoredArray):  # its file is content-addressed
        return _Signature(compute_cache_key(image.file.name, image.offset).encode(), True)
    if not isinstance(image, Path):
        return _Signature(_compute_array_digest(image)[:32].encode(), True)
    try:
        stat = image.stat()
    except OSError:
        return _Signature(b"", False)
    key = compute_cache_key(
        str(image), stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns
    )
    return _Signature(key.encode(), time.time() - stat.st_ctime > _TIMESTAMP_RESOLUTION_SECONDS)


def _check_unchanged(record: ImageRecord, signature: bytes) -> None:
    if isinstance(record.image, Path) and _compute_signature(record).value != signature:
        raise InvalidImageError("changed while it was being read")


def _compute_array_digest(values: RawPixels) -> str:
    return hashlib.sha256(f"{values.shape}".encode() + values.tobytes()).hexdigest()


def _get_downsampled_file(cache_directory: Path, digest: bytes) -> Path:
    return cache_directory / f"{digest.decode()}.npy"


def _save_array(path: Path, array: NDArray[Any]) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        np.save(file, array)
