"""The errors and warnings of a dataset, as messages for the user."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from automed.core.errors import format_truncated_list
from automed.data.groups import suggest_group_pattern
from automed.data.readers.directory import MIN_PLAUSIBLE_PATIENT_COUNT, SUBDIRECTORY_GROUP
from automed.data.source_index import SPLITS, InvalidImage, Split

if TYPE_CHECKING:
    from automed.data.dataset import Dataset

_SPLIT_NAMES: dict[Split, str] = {"train": "training", "val": "validation", "test": "test"}
_MAX_LISTED_IMAGES = 5  # for each kind of invalid image


def collect_errors(dataset: "Dataset") -> list[str]:
    """Return the errors that prevent training on `dataset`."""
    errors = [get_invalid_image_error(dataset), next(_iterate_split_errors(dataset), None)]
    return [error for error in errors if error]


def get_invalid_image_error(dataset: "Dataset") -> str | None:
    """Return the error that lists the invalid images, unless there are none or they are skipped."""
    invalid_count = len(dataset.invalid_images)
    if not invalid_count or dataset.summary.reading.skip_bad:
        return None
    return (
        f"{invalid_count:,} of {invalid_count + len(dataset.records):,} images cannot be used. "
        "Repair or remove them, or add --skip-bad to continue without them."
        + format_invalid_images(dataset.invalid_images)
    )


def collect_warnings(dataset: "Dataset") -> list[str]:
    """Return the problems that do not prevent training, but affect its results."""
    warnings = []
    if (invalid_images := dataset.invalid_images) and dataset.summary.reading.skip_bad:
        warnings.append(
            f"Skipped {len(invalid_images):,} images.{format_invalid_images(invalid_images)}"
        )
    return [
        *warnings,
        *_iterate_leak_warnings(dataset),
        *_iterate_duplicate_warnings(dataset),
        *_iterate_absent_class_warnings(dataset),
        *_iterate_grouping_warnings(dataset),
        *_iterate_intensity_warnings(dataset),
    ]


def format_invalid_images(invalid_images: Sequence[InvalidImage]) -> str:
    """Return an indented list of examples of each kind. Each line starts with a newline."""
    lines = []
    for kind, count in Counter(image.kind for image in invalid_images).items():
        examples = [image for image in invalid_images if image.kind == kind][:_MAX_LISTED_IMAGES]
        lines.append(f"  {count:,} {kind}:")
        lines += [f"    {image.name} {image.reason}" for image in examples]
        if count > len(examples):
            lines.append(f"    and {count - len(examples):,} more")
    return "".join(f"\n{line}" for line in lines)


def find_duplicate_sets(dataset: "Dataset") -> list[list[int]]:
    """Return the image indices of each set of duplicates; sets with conflicting labels first."""
    indices_by_id = defaultdict(list)
    for index, duplicate_id in enumerate(dataset.duplicate_ids):
        indices_by_id[duplicate_id].append(index)
    duplicate_sets = [indices for indices in indices_by_id.values() if len(indices) > 1]
    return sorted(duplicate_sets, key=lambda indices: not _has_label_conflict(dataset, indices))


def _has_label_conflict(dataset: "Dataset", indices: list[int]) -> bool:
    return len(set(dataset.labels[indices])) > 1


def _find_absent_classes(dataset: "Dataset", split: Split) -> list[str]:
    return [name for name, count in dataset.get_class_counts(split).items() if not count]


def _iterate_split_errors(dataset: "Dataset") -> Iterator[str]:
    """Yield the errors in causal order: an earlier one also causes the later ones."""
    summary = dataset.summary
    if len(summary.classes) < 2:
        yield (
            f"{summary.source} has only one class, '{dataset.classes[0]}'. Training needs at least "
            "two. Set --data to the parent directory of the class directories."
        )
    if summary.given_splits and "train" not in summary.given_splits:
        yield f"{summary.source} has no training split. Assign some images to the split 'train'."
    if summary.given_splits and (absent := _find_absent_classes(dataset, "train")):
        yield (
            f"{summary.source}: no training image has the class {format_truncated_list(absent)}. "
            "Use the same class name in every split, or remove the class."
        )
    units, group_hint = "distinct images", ""
    if summary.group_column:
        units = f"{summary.group_column} groups"
        group_hint = " If the groups are not patients, add --group none."
    if summary.folds:
        if absent := _find_classes_absent_from_folds(dataset, summary.folds):
            yield (
                f"--folds {summary.folds}: too few {units} for the test split and every fold to "
                f"contain the class {format_truncated_list(absent)}. Use fewer folds.{group_hint}"
            )
        return
    for split in SPLITS:
        if split not in summary.given_splits and (absent := _find_absent_classes(dataset, split)):
            yield (
                f"{summary.source}: too few {units} for the {_SPLIT_NAMES[split]} split to contain "
                f"the class {format_truncated_list(absent)}. Add images, or merge or remove the "
                f"class.{group_hint}"
            )


def _find_classes_absent_from_folds(dataset: "Dataset", fold_count: int) -> list[str]:
    """Return the classes that are absent from a fold, or from a sampled test split."""
    required_folds: list[int | None] = list(range(fold_count))
    if "test" not in dataset.summary.given_splits:
        required_folds.append(None)  # the fold of test images
    present = set(zip(dataset.labels.tolist(), dataset.folds, strict=True))
    return [
        name
        for label, name in enumerate(dataset.classes)
        if any((label, fold) not in present for fold in required_folds)
    ]


def _iterate_leak_warnings(dataset: "Dataset") -> Iterator[str]:
    summary = dataset.summary
    for split in SPLITS:
        leaks = [leak for leak in summary.leaks if leak.split == split]
        group_counts = {leak.seen_in: leak.same_group for leak in leaks}
        duplicate_counts = {leak.seen_in: leak.copies for leak in leaks}
        for relation, counts in (
            (f"share their {summary.group_column} with", group_counts),
            ("are duplicates of", duplicate_counts),
        ):
            train_count = counts.get(("train",), 0)
            train_or_val_count = counts.get(("train", "val"), 0)
            if not (train_count or train_or_val_count):
                continue
            message = (
                f"Leak: {train_count:,} of {summary.splits[split]:,} {_SPLIT_NAMES[split]} images "
                f"{relation} a training image"
            )
            if train_or_val_count > train_count:
                message += f", and {train_or_val_count:,} a training or validation image"
            yield f"{message}."


def _iterate_duplicate_warnings(dataset: "Dataset") -> Iterator[str]:
    duplicate_sets = find_duplicate_sets(dataset)
    if duplicate_sets:
        image_count = len(dataset.records)
        duplicate_count = image_count - len(set(dataset.duplicate_ids))
        exact_count = image_count - len(set(dataset.image_index.metadata["digest"].tolist()))
        examples = _format_duplicate_sets(dataset, duplicate_sets[::-1], include_labels=False)
        yield (
            f"{duplicate_count:,} images are duplicates of another ({exact_count:,} exact, "
            f"{duplicate_count - exact_count:,} near-exact), such as {examples}."
        )
    conflicts = [indices for indices in duplicate_sets if _has_label_conflict(dataset, indices)]
    if conflicts:
        examples = _format_duplicate_sets(dataset, conflicts, include_labels=True)
        yield f"{len(conflicts):,} sets of duplicates have conflicting labels, such as {examples}."


def _format_duplicate_sets(
    dataset: "Dataset", duplicate_sets: list[list[int]], include_labels: bool
) -> str:
    """Format up to four images of each of the first two sets."""

    def format_image(index: int) -> str:
        record = dataset.records[index]
        return f"{record.name} ({record.label})" if include_labels else record.name

    return "; ".join(" = ".join(map(format_image, indices[:4])) for indices in duplicate_sets[:2])


def _iterate_absent_class_warnings(dataset: "Dataset") -> Iterator[str]:
    for split in dataset.summary.given_splits:
        if split != "train" and (absent := _find_absent_classes(dataset, split)):
            has_auc = len(dataset.classes) - len(absent) >= 2
            yield (
                f"The {_SPLIT_NAMES[split]} split has no image of {format_truncated_list(absent)}, "
                "so its metrics cover the other classes only"
                + ("." if has_auc else ", and its AUC is undefined.")
            )


def _iterate_grouping_warnings(dataset: "Dataset") -> Iterator[str]:
    summary = dataset.summary
    has_few_subdirectories = (
        summary.group_column == SUBDIRECTORY_GROUP
        and summary.groups < MIN_PLAUSIBLE_PATIENT_COUNT
        and not summary.reading.group
    )
    if has_few_subdirectories:
        names = format_truncated_list(list(dict.fromkeys(filter(None, dataset.groups))), 3)
        yield f"{summary.groups} subdirectories of the classes are treated as patients: {names}."
    lacks_groups = not (summary.group_column or summary.synthetic or summary.reading.is_ungrouped)
    if (has_few_subdirectories or lacks_groups) and (
        pattern := suggest_group_pattern(dataset.records)
    ):
        yield (
            "Many file names have a common stem, which may be a patient id. To keep each patient "
            f"in one split, add --group-pattern {shlex.quote(pattern)}"
        )


def _iterate_intensity_warnings(dataset: "Dataset") -> Iterator[str]:
    metadata = dataset.image_index.metadata
    is_high_bit_depth = metadata["deep"]
    if dataset.summary.value_range:
        low, high = dataset.summary.value_range
        if np.median(np.ptp(metadata["range"][is_high_bit_depth], axis=1)) < (high - low) / 10:
            yield (
                f"Most images use less than 10% of the intensity range {low:g} to {high:g}, so "
                "they have low contrast. Check that all images have one scale, or set --window."
            )
    if 0 < (scaled_count := int(is_high_bit_depth.sum())) < len(dataset.records):
        yield (
            f"{scaled_count:,} of {len(dataset.records):,} images are scaled from more than 8 "
            "bits, and the others are not. Compare both kinds in `automed inspect`."
        )
