"""Reads a label table: one row for each image, with its class and optional split and patient."""

import posixpath
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from automed.core.errors import InputError, format_truncated_list
from automed.data.options import InapplicableOptionError, SourceOptions
from automed.data.readers.columns import (
    IMAGE_COLUMN_NAMES,
    find_group_columns,
    find_split_column,
    get_known_column_names,
    read_labels,
    read_splits,
)
from automed.data.readers.path_resolver import PathResolver
from automed.data.readers.source_files import SourceFiles
from automed.data.readers.table_file import Column, Table, normalize_column_name, read_table_file
from automed.data.source_index import (
    ImageRecord,
    InvalidImage,
    SourceIndex,
    Split,
    parse_split_name,
)

_SAMPLE_ROW_COUNT = 200  # resolved for each column, to detect the image column
_SPLIT_FLAG_COLUMN_NAMES = ("isvalid", "isval", "istest", "istrain")


def read_label_table(
    path: Path, location: str, files: SourceFiles, options: SourceOptions, test_only: bool = False
) -> SourceIndex:
    """List the images that a table names.

    Args:
        path: The table's local file.
        location: The table's path or URL.
        files: The files that the table's image names are resolved against.
        options: Overrides the inferred columns.
        test_only: Ignore training and validation rows, if there are test rows.
    """
    known_names = get_known_column_names(options)
    table = read_table_file(path, location, lambda name: normalize_column_name(name) in known_names)
    resolver = PathResolver(files)
    image_column = _find_image_column(table, resolver, files, options.image_column)
    group_columns, split_column = find_group_columns(table, options), find_split_column(table)
    used_columns = [image_column, *group_columns, *filter(None, [split_column])]
    labels = read_labels(table, options.label, used_columns)
    splits = read_splits(table, split_column) if split_column else [None] * table.row_count
    hints = [(label, split or "") for label, split in zip(labels.values, splits, strict=True)]
    file_names = resolver.resolve_paths(image_column.values, hints)
    if not any(file_names):
        examples = format_truncated_list(image_column.values, 3)
        raise _create_no_images_error(table, files, f"'{image_column.name}' ({examples})")
    if image_column.key not in known_names and resolver.can_resolve(image_column.name):
        raise InputError(f"{location} has no header: its first row names an image. Add a header.")
    if not split_column:
        paths = _add_missing_paths(file_names, image_column.values) if test_only else file_names
        splits = _infer_splits_from_paths(paths, location)
    ignored_splits = ("train", "val") if test_only and "test" in splits else ()

    subgroup_columns = [table.get_column(column_name, "--by") for column_name in options.by]
    records: dict[str, ImageRecord] = {}
    invalid_images, repeated_count = [], 0
    for row_index, line in enumerate(table.line_numbers):
        name, label, split = file_names[row_index], labels.values[row_index], splits[row_index]
        if split in ignored_splits:
            continue
        if name is None:
            image_id = image_column.values[row_index] or f"line {line}"
            invalid_images.append(InvalidImage(image_id, "missing", f"is not in {files.location}"))
        elif not label:
            invalid_images.append(InvalidImage(name, "unlabelled", f"has no label on line {line}"))
        else:
            groups = tuple(column.values[row_index] for column in group_columns)
            attributes = tuple(column.values[row_index] for column in subgroup_columns)
            record = ImageRecord(name, Path(), label, split, groups, attributes)  # fetched below
            if name in records:
                _check_repeated_row(records[name], record, f"{location}, line {line}")
                repeated_count += 1
            else:
                records[name] = record

    origins = [f"images from '{image_column.name}'", f"classes from {labels.origin}"]
    if split_column:
        origins.append(f"splits from '{split_column.name}'")
    elif any(splits):
        origins.append("splits from the directories")
    notes = _create_notes(origins, records, repeated_count, file_names, files)
    if not split_column:
        notes += [
            f"'{column.name}' is not read as a split. To define splits, add a column 'split'."
            for column in table.find_columns(_SPLIT_FLAG_COLUMN_NAMES)
        ]
    fetched_records = [
        replace(record, image=local_path)
        for record, local_path in zip(
            records.values(), files.fetch_files(list(records)), strict=True
        )
    ]
    group_column_names = [column.name for column in group_columns]
    return SourceIndex(location, fetched_records, group_column_names, invalid_images, notes)


def _create_notes(
    origins: list[str],
    used_names: Collection[str],
    repeated_count: int,
    listed_names: Sequence[str | None],
    files: SourceFiles,
) -> list[str]:
    """Describe the columns and directories that were read, and the ignored rows and images."""
    directories = list(dict.fromkeys(f"{posixpath.dirname(name) or '.'}/" for name in used_names))
    notes = [
        f"Read {', '.join(origins)}. The images are in {format_truncated_list(directories, 3)}"
    ]
    if repeated_count:
        notes.append(f"Ignored {repeated_count:,} rows that repeat an earlier row.")
    if unlisted := sorted(set(files.list_images(directories)).difference(listed_names)):
        notes.append(
            f"Ignored {len(unlisted):,} images that have no row: "
            f"{format_truncated_list(unlisted, 3)}"
        )
    return notes


def _find_image_column(
    table: Table, resolver: PathResolver, files: SourceFiles, column_name: str | None
) -> Column:
    """Select by `column_name`, or else by a known name, or else by values that name files."""
    if column_name:
        return table.get_column(column_name, "--image-column")
    named_columns = table.find_columns(IMAGE_COLUMN_NAMES)
    if len(named_columns) == 1:
        return named_columns[0]
    sample = slice(None, None, max(1, table.row_count // _SAMPLE_ROW_COUNT))
    candidates = _select_resolvable_columns(named_columns, sample, resolver)
    if not candidates:
        data_columns = [column for column in table.columns if not column.is_index]
        candidates = _select_resolvable_columns(data_columns, sample, resolver)
    if not candidates:
        raise _create_no_images_error(table, files, "any column")
    # The longest values are the least ambiguous: paths, as opposed to ids of the same files.
    longest, *others = sorted(candidates, key=lambda column: -sum(map(len, column.values[sample])))
    for other in others:
        pairs = zip(longest.values[sample], other.values[sample], strict=True)
        if not all(image_id in image_path for image_path, image_id in pairs):
            raise InputError(
                f"{table.location}: both '{longest.name}' and '{other.name}' name image files. "
                "Select one with --image-column."
            )
    return longest


def _select_resolvable_columns(
    columns: list[Column], sample: slice, resolver: PathResolver
) -> list[Column]:
    """Return the columns whose sampled values name the most distinct files, within 10%."""
    counts = [len(set(filter(resolver.can_resolve, column.values[sample]))) for column in columns]
    threshold = 0.9 * max(counts, default=0)
    return [column for column, count in zip(columns, counts, strict=True) if count > threshold]


def _add_missing_paths(
    file_names: Sequence[str | None], image_ids: Sequence[str]
) -> Sequence[str | None]:
    """If all files are in split directories, use a missing file's table value if it has a split."""
    if not all(_find_directory_split(posixpath.dirname(name)) for name in file_names if name):
        return file_names
    paths = (image_id.replace("\\", "/") for image_id in image_ids)
    return [
        name or (path if _find_directory_split(posixpath.dirname(path)) else None)
        for name, path in zip(file_names, paths, strict=True)
    ]


def _find_directory_split(directory: str) -> Split | None:
    """Return the split of the innermost component of `directory` that names one."""
    return next(filter(None, map(parse_split_name, reversed(directory.split("/")))), None)


def _infer_splits_from_paths(paths: Sequence[str | None], location: str) -> list[Split | None]:
    """Return each path's split, if the paths include "train" and at least one other split."""
    directories = [None if path is None else path.rpartition("/")[0] for path in paths]
    splits = {name: _find_directory_split(name) for name in set(directories) if name is not None}
    distinct_splits = set(splits.values()) - {None}
    if "train" not in distinct_splits or len(distinct_splits) < 2:
        return [None] * len(paths)
    if other_directories := sorted(name or "." for name, split in splits.items() if not split):
        raise InputError(
            f"{location}: some images are in split directories, and others are in "
            f"{format_truncated_list(other_directories, 3)}. Add a column 'split' with each "
            "image's split."
        )
    return [None if name is None else splits[name] for name in directories]


def _check_repeated_row(first: ImageRecord, repeated: ImageRecord, location: str) -> None:
    if first.label != repeated.label:
        raise InputError(
            f"{location} lists {first.name} again, as '{repeated.label}' instead of "
            f"'{first.label}'. Multi-label tables are not supported: give each image one class."
        )
    if (first.split, first.groups) != (repeated.split, repeated.groups):
        raise InputError(
            f"{location} lists {first.name} again, with another split or patient. Keep one row."
        )


def _create_no_images_error(table: Table, files: SourceFiles, searched_columns: str) -> InputError:
    return InapplicableOptionError(
        f"{table.location}: none of the {table.row_count:,} images named in {searched_columns} is "
        f"in {files.location}. Set --images to their directory, or name their column with "
        "--image-column.",
        "images",
    )
