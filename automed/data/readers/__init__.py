"""Source readers. `read_source` selects the reader from the form of the source.

To add a reader, see docs/architecture.md.
"""

import os
from dataclasses import replace
from pathlib import Path

from automed.core.errors import InputError
from automed.data.options import InapplicableOptionError, SourceOptions
from automed.data.readers.demo import generate_demo
from automed.data.readers.directory import SUBDIRECTORY_GROUP, read_class_directories
from automed.data.readers.medmnist import MEDMNIST_PREFIX, read_medmnist
from automed.data.readers.npz import read_npz
from automed.data.readers.source_files import SourceFiles
from automed.data.readers.table import read_label_table
from automed.data.readers.table_file import TABLE_SUFFIXES
from automed.data.source_index import SourceIndex

_SOURCE_HINT = (
    "Expected a directory of class directories, a label table (CSV, TSV, xlsx, Parquet), an .npz "
    "file, medmnist:NAME or an s3:// prefix."
)


def read_source(
    source: str | os.PathLike[str], options: SourceOptions | None = None, test_only: bool = False
) -> SourceIndex:
    """List the images and labels of `source`: a path, an s3:// URL, "medmnist:NAME" or "demo".

    If `test_only` is true and the source defines a test split, the other splits are omitted.
    """
    options = options or SourceOptions()
    source_index = _dispatch_reader(os.fspath(source), options, test_only)
    return replace(source_index, source=normalize_source_name(source), options=options)


def normalize_source_name(source: str | os.PathLike[str]) -> str:
    """Return `source` as a run records it: a local path is made absolute."""
    name = os.fspath(source)
    if name == "demo" or name.lower().startswith(MEDMNIST_PREFIX) or "://" in name:
        return name.rstrip("/")
    return str(Path(name).expanduser().absolute())


def _dispatch_reader(source: str, options: SourceOptions, test_only: bool) -> SourceIndex:
    path = Path(source).expanduser().absolute()
    if source.lower().endswith(TABLE_SUFFIXES) and not path.is_dir():
        return _read_table_source(source, options, test_only)
    _reject_table_options(source, options)
    if source == "demo":
        return generate_demo()
    if source.lower().startswith(MEDMNIST_PREFIX):
        return read_medmnist(source, test_only)
    if source.lower().endswith(".npz") and not path.is_dir():
        return _read_npz_source(source, test_only)
    if "://" not in source and not path.is_dir():
        problem = "is not a kind of data that automed reads" if path.exists() else "does not exist"
        raise InputError(f"{source} {problem}. {_SOURCE_HINT}")
    files = SourceFiles(source)
    source_index = read_class_directories(files, options, test_only)
    return replace(source_index, download_seconds=files.download_seconds)


def _reject_table_options(source: str, options: SourceOptions) -> None:
    table_options = ["images", "image_column", "label", "by"]
    if not (options.is_ungrouped or options.group == SUBDIRECTORY_GROUP):
        table_options.append("group")  # it names a column
    for option in table_options:
        if getattr(options, option):
            raise InapplicableOptionError(
                f"--{option.replace('_', '-')} is for label tables, and {source} is not one. "
                "Omit the option.",
                option,
            )


def _read_npz_source(source: str, test_only: bool) -> SourceIndex:
    parent_files, path, location = _fetch_source_file(source)
    source_index = read_npz(path, location, test_only)
    return replace(source_index, download_seconds=parent_files.download_seconds)


def _read_table_source(source: str, options: SourceOptions, test_only: bool) -> SourceIndex:
    parent_files, path, location = _fetch_source_file(source)
    if options.images and "://" not in options.images and not os.path.isdir(options.images):
        raise InapplicableOptionError(
            f"--images {options.images}: not a directory. Check the path.", "images"
        )
    image_files = SourceFiles(options.images) if options.images else parent_files
    source_index = read_label_table(path, location, image_files, options, test_only)
    download_seconds = sum(files.download_seconds for files in {parent_files, image_files})
    return replace(source_index, download_seconds=download_seconds)


def _fetch_source_file(source: str) -> tuple[SourceFiles, Path, str]:
    """Return the files of the parent directory, the file's local path and its location."""
    directory, name = source.rsplit("/", 1) if "://" in source else os.path.split(source)
    parent_files = SourceFiles(directory or ".")
    if not parent_files.has_file(name):
        raise InputError(f"{source} does not exist. {_SOURCE_HINT}")
    [path] = parent_files.fetch_files([name])
    return parent_files, path, f"{parent_files.location}/{name}"
