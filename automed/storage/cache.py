"""The on-disk cache of reproducible results. Only its owner has read permission."""

import hashlib
import os
import re
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, get_args

from filelock import FileLock
from platformdirs import user_cache_path

from automed.storage.atomic_files import write_atomically

CacheNamespace = Literal["surveys", "pixels", "arrays", "downloads", "figures", "bundles", "runs"]

_INDEX_DIRECTORY = (
    ".automed-index"  # has an empty file NAMESPACE/NAME for each entry that automed created
)
# The temporary files of `write_atomically`. A download in progress has one more suffix.
_PARTIAL_FILE_PATTERN = re.compile(r"\.(?P<target>.+)\.[0-9a-f]{8}\.partial(\.\w+)?")


def get_cache_root() -> Path:
    """Return $AUTOMED_CACHE, or else the platform's user cache directory."""
    return (
        Path(os.environ.get("AUTOMED_CACHE") or user_cache_path("automed")).expanduser().absolute()
    )


def get_cache_directory(namespace: CacheNamespace) -> Path:
    """Return the directory of `namespace`, creating it if necessary."""
    directory = get_cache_root() / namespace
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    return directory


def compute_cache_key(*parts: object) -> str:
    """Return 32 hexadecimal digits that hash the `repr` of `parts`."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


@contextmanager
def lock_cache_entry(path: Path) -> Iterator[None]:
    """Lock `path` against other processes, and delete the partial files of a killed one.

    Also indexes the cache entry that is or contains `path`, so that `clear_cache` deletes it.
    """
    namespace, entry_name, *_ = path.relative_to(get_cache_root()).parts
    index = get_cache_root() / _INDEX_DIRECTORY
    index.mkdir(mode=0o700, exist_ok=True)
    (index / namespace).mkdir(exist_ok=True)
    (index / namespace / entry_name).touch()
    with FileLock(_get_lock_file(path)):
        for partial_file in path.parent.glob(f".{path.name}.*"):
            partial_file.unlink()
        yield


def _get_lock_file(path: Path) -> Path:
    return path.with_suffix(".lock")


def get_cached_file(
    namespace: CacheNamespace, filename: str, write_file: Callable[[Path], object]
) -> Path:
    """Return the path of a cache entry, calling `write_file` first if the entry is missing.

    `filename` must determine the content, because entries are never invalidated.
    """
    path = get_cache_directory(namespace) / filename
    with lock_cache_entry(path):
        if not path.exists():
            with write_atomically(path) as temporary_path:
                write_file(temporary_path)
    return path


def measure_cache_sizes() -> dict[str, int]:
    """Return the size of each namespace in bytes."""
    return {
        namespace: _measure_size((get_cache_root() / namespace).resolve())
        for namespace in get_args(CacheNamespace)
    }


def _measure_size(path: Path) -> int:
    """Return bytes. A symbolic link, an unreadable entry and a deleted entry count as 0."""
    try:
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode):
            return sum(map(_measure_size, path.iterdir()))
    except OSError:
        return 0
    return status.st_size if stat.S_ISREG(status.st_mode) else 0


def clear_cache() -> list[str]:
    """Delete the indexed entries only, since $AUTOMED_CACHE may hold other programs' files.

    Returns messages that state which entries were kept, and why.
    """
    messages = []
    for namespace in get_args(CacheNamespace):
        directory = get_cache_root() / namespace
        if directory.is_symlink():
            messages.append(f"Kept {directory}: it is a symbolic link. Clear its target manually.")
        elif namespace == "runs":
            messages += [
                f"Kept {working_copy}: this working copy of a run in S3 may have results that the "
                f"bucket lacks. `automed resume {working_copy.name} --storage s3://...` uploads "
                f"them. To discard them, delete {working_copy.parent}."
                for working_copy in sorted(file.parent for file in directory.glob("*/*/run.json"))
            ]
        elif directory.is_dir() and (kept_entries := _delete_indexed_entries(directory)):
            megabytes = sum(map(_measure_size, kept_entries)) / 1e6
            messages.append(
                f"Kept {len(kept_entries):,} entries ({megabytes:,.1f} MB) in {directory} that are "
                "not in automed's index. They are from another program or from an earlier version "
                "of automed. If nothing else uses that directory, delete it manually."
            )
    return messages


def _delete_indexed_entries(directory: Path) -> list[Path]:
    """Delete the entries with their lock files and partial files. Return the other entries."""
    records = list((get_cache_root() / _INDEX_DIRECTORY / directory.name).glob("*"))
    owned_names = {file.name for record in records for file in (record, _get_lock_file(record))}
    kept_entries = []
    for entry in list(directory.iterdir()):
        partial = _PARTIAL_FILE_PATTERN.fullmatch(entry.name)
        if (partial["target"] if partial else entry.name) not in owned_names:
            kept_entries.append(entry)
        elif entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()
    for record in records:
        record.unlink()
    return kept_entries
