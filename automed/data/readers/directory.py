"""Reads class directories: `[SPLIT/]CLASS/[PATIENT/]image`."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from automed.core.errors import InputError, format_truncated_list
from automed.data.imaging.file_types import SUPPORTED_FORMATS, remove_image_suffix
from automed.data.options import SourceOptions
from automed.data.readers.source_files import SourceFiles, count_common_directories
from automed.data.readers.table_file import TABLE_SUFFIXES
from automed.data.source_index import (
    ImageRecord,
    InvalidImage,
    SourceIndex,
    Split,
    parse_sibling_splits,
    parse_split_name,
)

SUBDIRECTORY_GROUP = "subfolder"  # the value of `--group` for the subdirectories of a class
MIN_PLAUSIBLE_PATIENT_COUNT = 20  # fewer subdirectories may be views or sites, not patients

_MASK_WORDS = r"(masks?|segmentations?|segs?|gt)"
_MASK_DIRECTORY = re.compile(_MASK_WORDS, re.IGNORECASE)
_MASK_SUFFIX = re.compile(rf"[-_ ]{_MASK_WORDS}([-_ ]\d+)?$", re.IGNORECASE)
_IMAGE_DIRECTORY = re.compile("images?|imgs?|scans?", re.IGNORECASE)

_DirectoryPaths = dict[str, list[str]]  # each image's parent directories, outermost first, by name


class PathLabels(NamedTuple):
    """What an image's path specifies."""

    split: Split | None
    label: str
    subdirectories: list[str]  # between the class directory and the image


def read_class_directories(
    files: SourceFiles, options: SourceOptions, test_only: bool = False
) -> SourceIndex:
    """List the images in `files`, omitting segmentation masks.

    `test_only` omits the other splits if there is a test directory.
    """
    file_names = files.list_names()
    image_names = files.filter_images(file_names)
    notes = []
    if other_names := sorted(set(file_names) - set(image_names)):
        notes.append(
            f"Ignored {len(other_names):,} files that are not images: "
            f"{format_truncated_list(other_names, 3)}"
        )
    if mask_names := _find_masks(image_names):
        notes.append(
            f"Ignored {len(mask_names):,} segmentation masks: "
            f"{format_truncated_list(sorted(mask_names), 3)}"
        )
    paths = {name: name.split("/")[:-1] for name in image_names if name not in mask_names}
    paths = _strip_archive_root(paths)
    path_labels = _parse_paths(files.location, paths)
    _check_class_count(files.location, path_labels, other_names)

    patient_ids = _find_patient_directories(path_labels)
    if patient_ids and not (options.group or options.group_pattern):
        _check_patient_directories(files.location, path_labels, patient_ids)
    if test_only:
        paths = _select_test_images(paths) or paths
    labelled_names = [name for name in paths if name in path_labels]
    records = []
    for name, local_path in zip(labelled_names, files.fetch_files(labelled_names), strict=True):
        split, label, _ = path_labels[name]
        groups = (patient_ids[name],) if patient_ids else ()
        records.append(ImageRecord(name, local_path, label, split, groups))
    invalid_images = [
        InvalidImage(name, "unlabelled", "is not in a class directory")
        for name in paths
        if name not in path_labels
    ]
    group_columns = [SUBDIRECTORY_GROUP] if patient_ids else []
    return SourceIndex(files.location, records, group_columns, invalid_images, notes)


def _find_masks(image_names: list[str]) -> set[str]:
    """Find `scan_mask.png` next to `scan.png`, and `masks/scan.png` next to `images/scan.png`."""
    stems = {name: remove_image_suffix(name) for name in image_names}
    all_stems = set(stems.values())
    mask_names = {
        name
        for name, stem in stems.items()
        if (match := _MASK_SUFFIX.search(stem)) and stem[: match.start()] in all_stems
    }
    # A directory such as `seg` holds masks only if its parent holds images, directly or in a
    # directory such as `images`. Next to other class directories, `seg` is a class.
    paths = {name: tuple(name.split("/")[:-1]) for name in image_names}
    image_parents = {
        next(_iterate_parents(path, _IMAGE_DIRECTORY), path) for path in paths.values()
    }
    for name, path in paths.items():
        if not image_parents.isdisjoint(_iterate_parents(path, _MASK_DIRECTORY)):
            mask_names.add(name)
    return mask_names


def _iterate_parents(path: tuple[str, ...], pattern: re.Pattern[str]) -> Iterator[tuple[str, ...]]:
    """Yield the parent path of each directory in `path` whose name matches `pattern`."""
    return (path[:depth] for depth, name in enumerate(path) if pattern.fullmatch(name))


def _strip_archive_root(paths: _DirectoryPaths) -> _DirectoryPaths:
    """Remove the common parent that extracting an archive adds, if it holds split directories."""
    depth = count_common_directories(paths.values())
    children = {path[depth] for path in paths.values() if len(path) > depth}
    if depth and children and all(parse_sibling_splits(children).values()):
        return {name: path[depth:] for name, path in paths.items()}
    return paths


def _find_top_level_splits(paths: _DirectoryPaths) -> dict[str, Split | None]:
    return parse_sibling_splits(sorted({path[0] for path in paths.values() if path}))


def _select_test_images(paths: _DirectoryPaths) -> _DirectoryPaths:
    splits = _find_top_level_splits(paths)
    return {name: path for name, path in paths.items() if path and splits[path[0]] == "test"}


def _parse_paths(location: str, paths: _DirectoryPaths) -> dict[str, PathLabels]:
    """Return the labels of the images that are in a class directory, by image name."""
    splits = _find_top_level_splits(paths)
    split_directories = [name for name, split in splits.items() if split]
    other_directories = [name for name, split in splits.items() if not split]
    if split_directories and other_directories:
        raise InputError(
            f"{location} mixes split directories ({format_truncated_list(split_directories)}) with "
            f"other image directories ({format_truncated_list(other_directories)}). Move the other "
            "directories into a split, or out of the source."
        )
    if not split_directories:
        for path in dict.fromkeys(map(tuple, paths.values())):
            if nested_split := next(filter(parse_split_name, path), None):
                raise InputError(
                    f"{location}: the split directory '{nested_split}' is inside '{path[0]}'. Set "
                    "--data to the parent of the split directories, with the layout "
                    "SPLIT/CLASS/image."
                )
    class_depth = 1 if split_directories else 0
    return {
        name: PathLabels(splits[path[0]], path[class_depth], path[class_depth + 1 :])
        for name, path in paths.items()
        if len(path) > class_depth
    }


def _check_class_count(
    location: str, path_labels: dict[str, PathLabels], other_names: list[str]
) -> None:
    """Reject a source without classes. For a single class, also see `validation.collect_errors`."""
    if len({labels.label for labels in path_labels.values()}) >= 2:
        return
    tables = [f"{location}/{name}" for name in other_names if name.lower().endswith(TABLE_SUFFIXES)]
    if tables:
        raise InputError(
            f"{location} has fewer than two class directories. If the labels are in a table, give "
            f"the table as the source: {format_truncated_list(tables, 3)}."
        )
    if not path_labels:
        raise InputError(
            f"{location} has no {SUPPORTED_FORMATS} image in a class directory. Use the layout "
            "CLASS/image or train/CLASS/image, or give a label table."
        )


def _find_patient_directories(path_labels: dict[str, PathLabels]) -> dict[str, str]:
    """Return each image's subdirectory at the first depth at which a class has several.

    A level such as `images`, which holds all images of every class, is therefore skipped.
    """
    for depth in range(max(len(labels.subdirectories) for labels in path_labels.values())):
        patient_ids = {}
        ids_by_class = defaultdict(set)
        for name, (split, label, subdirectories) in path_labels.items():
            patient_ids[name] = subdirectories[depth] if depth < len(subdirectories) else ""
            ids_by_class[split, label].add(patient_ids[name])
        if any(len(ids) > 1 for ids in ids_by_class.values()):
            return patient_ids
    return {}


def _check_patient_directories(
    location: str, path_labels: dict[str, PathLabels], patient_ids: dict[str, str]
) -> None:
    """Reject subdirectories that may be views or magnifications instead of patients.

    Such directories have the same few names in every class, and no sequence number.
    """
    ids_by_class = defaultdict(set)
    for name, labels in path_labels.items():
        ids_by_class[labels.label].add(patient_ids[name])
    ids, *other_class_ids = ids_by_class.values()
    is_same_in_all_classes = other_class_ids and all(other == ids for other in other_class_ids)
    names = sorted(ids - {""})
    is_numbered = len(ids) > 2 and all(name[-1].isdigit() for name in names)
    if is_same_in_all_classes and len(ids) < MIN_PLAUSIBLE_PATIENT_COUNT and not is_numbered:
        raise InputError(
            f"{location}: each of {format_truncated_list(list(ids_by_class), 3)} has the "
            f"subdirectories {format_truncated_list(names)}. If they are patients, add --group "
            f"{SUBDIRECTORY_GROUP}. If they are views or magnifications, add --group-pattern or "
            "--group none. If they are the classes, give a label table."
        )
