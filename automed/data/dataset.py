"""`Dataset`: a source's images with their labels, groups and splits."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from automed.core.errors import InputError
from automed.core.parallel import map_in_processes
from automed.data.classes import encode_classes
from automed.data.duplicates import compute_grey_thumbnails, find_duplicates
from automed.data.groups import find_groups
from automed.data.image_index import ImageIndex, ImageReference, build_image_index
from automed.data.imaging import decoding
from automed.data.imaging.pixels import Pixels
from automed.data.imaging.preprocessing import Preprocessing
from automed.data.laterality import detect_laterality_axis
from automed.data.leaks import compute_leak_mask, count_leaks
from automed.data.options import InapplicableOptionError
from automed.data.source_index import SPLITS, ImageRecord, InvalidImage, SourceIndex, Split
from automed.data.splits import SplitAssignment, assign_folds, assign_splits, compute_components
from automed.data.summary import DataSummary
from automed.data.validation import collect_errors, format_invalid_images
from automed.storage.cache import compute_cache_key, get_cached_file


@dataclass(frozen=True)
class Dataset:
    """The usable images of a source. `records` to `image_index` have one entry for each image.

    Attributes:
        records: The images, with their class names normalized.
        labels: The class index into `classes`.
        splits: The assigned split, which may differ from the source's `ImageRecord.split`.
        folds: With `--folds`, the fold in which the image is held out. Fold 0 is also the
            validation split. None for test images, and without `--folds`.
        groups: The patient id, if it is known.
        duplicate_ids: Equal for exact and near duplicates.
        leak_mask: True for a test image whose patient or duplicate is in another split.
        image_index: Digests, sizes and thumbnails.
        summary: What a run stores about the dataset.
        invalid_images: The images that were omitted because they are missing, unlabelled or
            unreadable.
        notes: Messages that tell the user what was inferred.
    """

    records: Sequence[ImageRecord]
    labels: NDArray[np.int64]
    splits: list[Split]
    folds: list[int | None]
    groups: list[str | None]
    duplicate_ids: list[int]
    leak_mask: NDArray[np.bool_]
    image_index: ImageIndex
    summary: DataSummary
    invalid_images: Sequence[InvalidImage]
    notes: Sequence[str]

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the model's outputs."""
        return list(self.summary.classes)

    @property
    def group_ids(self) -> NDArray[np.int64]:
        """An id for each image, equal for images of one patient and for duplicates."""
        return np.array(compute_components(self.duplicate_ids, self.groups))

    @property
    def short_digests(self) -> list[str]:
        """The first 16 hexadecimal digits of each image's SHA-256."""
        return [digest.decode()[:16] for digest in self.image_index.metadata["digest"].tolist()]

    def get_split_indices(self, split: Split) -> NDArray[np.int64]:
        """Return the indices of the images in `split`, in ascending order."""
        return np.flatnonzero(np.array(self.splits) == split)

    def get_class_counts(self, split: Split) -> dict[str, int]:
        """Return the image count of every class in `split`, including counts of 0."""
        labels = self.labels[self.get_split_indices(split)]
        counts = np.bincount(labels, minlength=len(self.classes))
        return dict(zip(self.classes, counts.tolist(), strict=True))

    def get_fold_indices(self, fold: int | None) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the training and validation indices of `fold`, or of the splits if it is None."""
        if fold is None:
            return self.get_split_indices("train"), self.get_split_indices("val")
        is_training = [image_fold not in (fold, None) for image_fold in self.folds]
        is_validation = [image_fold == fold for image_fold in self.folds]
        return np.flatnonzero(is_training), np.flatnonzero(is_validation)

    def load_pixels(self, index: int, preprocessing: Preprocessing) -> Pixels:
        """Return the image at `index` with the shape `preprocessing.shape`."""
        return self.image_index.get_reference(index, self.records[index]).load_pixels(preprocessing)

    def get_pixel_file(self, preprocessing: Preprocessing) -> Path:
        """Return a cached .npy file that trials memory-map, writing it if necessary.

        The array is uint8 with the shape (images, size, size, channels).
        """

        def write_pixels(path: Path) -> None:
            references = list(starmap(self.image_index.get_reference, enumerate(self.records)))
            shape = (len(references), *preprocessing.shape)
            load_pixels = partial(ImageReference.load_pixels, preprocessing=preprocessing)
            with path.open("wb") as file:
                header = {"descr": "|u1", "fortran_order": False, "shape": shape}
                np.lib.format.write_array_header_1_0(file, header)
                for pixels in map_in_processes(load_pixels, references, "Resizing"):
                    file.write(pixels.tobytes())

        key = compute_cache_key(
            self.summary.digest, preprocessing.model_dump(), decoding.DECODER_VERSION
        )
        return get_cached_file("pixels", f"{key}.npy", write_pixels)


def load_dataset(source_index: SourceIndex, seed: int, fold_count: int | None = None) -> Dataset:
    """Return the result of `build_dataset` after `check_trainable` has accepted it."""
    return check_trainable(build_dataset(source_index, seed, fold_count))


def check_trainable(dataset: Dataset) -> Dataset:
    """Return `dataset`, or raise an `InputError` that lists the errors that prevent training."""
    if errors := collect_errors(dataset):
        raise InputError("\n".join(errors))
    return dataset


def build_dataset(source_index: SourceIndex, seed: int, fold_count: int | None = None) -> Dataset:
    """Index, group and split the images. The result may be unsuitable for training.

    Args:
        source_index: A reader's result. At least one image must be readable.
        seed: Determines the splits that the source does not define, and the folds.
        fold_count: The number of cross-validation folds, or None for one validation split.
    """
    records, image_index, unreadable_images = build_image_index(source_index)
    invalid_images = [*source_index.invalid_images, *unreadable_images]
    metadata = image_index.metadata
    if not records:
        raise InputError(
            f"{source_index.source} has no usable image.{format_invalid_images(invalid_images)}"
        )
    if source_index.options.window and not metadata["windowed"].any():
        raise InapplicableOptionError(
            "--window applies to grayscale DICOM images and to images of more than 8 bits, and "
            f"{source_index.source} has none. Remove the option.",
            "window",
        )
    classes, labels, class_notes = encode_classes(source_index, records)
    records = [
        record if record.label == classes[label] else replace(record, label=classes[label])
        for record, label in zip(records, labels.tolist(), strict=True)
    ]
    dicom_patient_ids = [value.decode(errors="replace") for value in metadata["patient"].tolist()]
    groups = find_groups(source_index, records, dicom_patient_ids)
    duplicate_ids = find_duplicates(image_index)
    split_result = _split_images(
        records, labels, classes, groups.ids, duplicate_ids, image_index, seed, fold_count, {}
    )
    source_splits = {record.split for record in records}
    summary = DataSummary(
        source=source_index.source,
        reading=source_index.options,
        synthetic=source_index.synthetic,
        digest=hashlib.sha256(metadata["digest"].tobytes()).hexdigest(),
        classes=dict(zip(classes, np.bincount(labels).tolist(), strict=True)),
        given_splits=[split for split in SPLITS if split in source_splits],
        folds=fold_count,
        group_column=groups.origin,
        groups=len(set(groups.ids) - {None}),
        ungrouped_images=groups.ids.count(None),
        skipped_images=len(invalid_images),
        native_size=int(np.median(metadata["size"].max(axis=1))),
        channels=1 if metadata["grey"].all() else 3,
        **split_result.summary_fields,
    )
    return Dataset(
        records=records,
        labels=labels,
        splits=split_result.splits,
        folds=split_result.folds,
        groups=groups.ids,
        duplicate_ids=duplicate_ids,
        leak_mask=split_result.leak_mask,
        image_index=image_index,
        summary=summary,
        invalid_images=invalid_images,
        notes=[*source_index.notes, *class_notes, *groups.notes],
    )


def resplit_dataset(
    dataset: Dataset, seed: int, fixed_assignments: Mapping[int, SplitAssignment], run_name: str
) -> Dataset:
    """Split `dataset` again, keeping the `fixed_assignments` (by image index) of `run_name`."""
    splits, folds, leak_mask, summary_fields = _split_images(
        dataset.records,
        dataset.labels,
        dataset.classes,
        dataset.groups,
        dataset.duplicate_ids,
        dataset.image_index,
        seed,
        dataset.summary.folds,
        fixed_assignments,
    )
    summary = DataSummary(**dict(dataset.summary) | summary_fields | {"splits_from": run_name})
    return replace(dataset, splits=splits, folds=folds, leak_mask=leak_mask, summary=summary)


class _SplitResult(NamedTuple):
    splits: list[Split]
    folds: list[int | None]
    leak_mask: NDArray[np.bool_]
    summary_fields: dict[str, Any]  # the fields of `DataSummary` that depend on the splits


def _split_images(
    records: Sequence[ImageRecord],
    labels: NDArray[np.int64],
    classes: list[str],
    groups: list[str | None],
    duplicate_ids: list[int],
    image_index: ImageIndex,
    seed: int,
    fold_count: int | None,
    fixed_assignments: Mapping[int, SplitAssignment],
) -> _SplitResult:
    group_ids = compute_components(duplicate_ids, groups)
    source_splits = [record.split for record in records]
    splits = assign_splits(labels, group_ids, source_splits, seed, fixed_assignments)
    folds: list[int | None] = [None] * len(records)
    if fold_count:
        folds = assign_folds(labels, group_ids, splits, fold_count, seed, fixed_assignments)
        splits = [_get_fold_split(fold) for fold in folds]
    train_indices = np.flatnonzero(np.array(splits) == "train")
    test_indices = np.flatnonzero(np.array(splits) == "test")
    leak_mask = compute_leak_mask(groups, splits, "test", ("train", "val"))
    leak_mask |= compute_leak_mask(duplicate_ids, splits, "test", ("train", "val"))
    test_digests = np.sort(image_index.metadata["digest"][test_indices])
    value_range = image_index.compute_value_range(train_indices)
    train_thumbnails = compute_grey_thumbnails(image_index, value_range)[train_indices]
    summary_fields = {
        "test_digest": hashlib.sha256(test_digests.tobytes()).hexdigest(),
        "splits": {split: splits.count(split) for split in SPLITS},
        "leaked_test_images": leak_mask.sum(),
        "leaks": count_leaks(splits, groups, duplicate_ids),
        "value_range": value_range,
        "sided": detect_laterality_axis(classes, labels[train_indices], train_thumbnails),
    }
    return _SplitResult(splits, folds, leak_mask, summary_fields)


def _get_fold_split(fold: int | None) -> Split:
    if fold is None:
        return "test"
    return "val" if fold == 0 else "train"
