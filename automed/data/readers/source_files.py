"""The files of a data source in a `Storage`, listed by relative name and fetched on demand."""

import os
import posixpath
import time
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from itertools import takewhile
from pathlib import Path

from automed.core.parallel import map_in_threads
from automed.data.imaging.file_types import (
    has_image_name,
    is_image,
    is_visible,
    iterate_file_names,
    remove_image_suffix,
)
from automed.storage import LocalStorage, S3Storage, open_storage
from automed.storage.cache import compute_cache_key, get_cache_directory, get_cached_file

_DOWNLOAD_THREAD_COUNT = 10  # the size of boto3's connection pool


class SourceFiles:
    """The files under a local directory or an S3 prefix. Names are relative POSIX paths.

    Local files are read in place. An S3 prefix is listed once, and its objects are downloaded into
    the cache under a hash of their key and version, so an entry is never stale and a key never
    becomes a local path.

    Attributes:
        location: The absolute path or the s3:// URL.
        download_seconds: The total time that `fetch` has spent on downloads.
    """

    def __init__(self, location: str | os.PathLike[str]) -> None:
        self._storage = open_storage(location)
        self.location = str(self._storage)
        self.download_seconds = 0.0

    def list_names(self, strict: bool = True) -> list[str]:
        """Return the visible files at any depth, sorted.

        If `strict` is false, a local directory that cannot be listed counts as empty.
        """
        if isinstance(self._storage, LocalStorage):
            return list(iterate_file_names(self._storage.path, strict=strict))
        paths = sorted(name.split("/") for name in self._versions if not name.endswith("/"))
        return ["/".join(parts) for parts in paths if all(map(is_visible, parts))]

    def has_file(self, name: str) -> bool:
        """Return whether the file `name` exists."""
        if isinstance(self._storage, LocalStorage):
            return os.path.isfile(os.path.join(self.location, name))
        return name in self._versions

    def fetch_files(self, names: Sequence[str]) -> list[Path]:
        """Return a local path for each of `names`, after downloading those that are not cached."""
        if isinstance(self._storage, LocalStorage):
            return [self._storage.path / name for name in names]
        start_time = time.time()
        cache_directory = get_cache_directory("downloads")
        paths = {name: cache_directory / self._get_cache_filename(name) for name in names}

        def download_file(name: str) -> Path:
            write_file = partial(self._storage.download_file, name)
            return get_cached_file("downloads", paths[name].name, write_file)

        if missing_names := [name for name, path in paths.items() if not path.exists()]:
            list(
                map_in_threads(download_file, missing_names, "Downloading", _DOWNLOAD_THREAD_COUNT)
            )
            self.download_seconds += time.time() - start_time
        return [paths[name] for name in names]

    def list_images(self, directories: Sequence[str]) -> list[str]:
        """Return the visible files directly inside `directories` that have an image suffix."""
        names = self._list_children({posixpath.normpath(directory) for directory in directories})
        return [
            name for name in names if has_image_name(name) and is_visible(posixpath.basename(name))
        ]

    def filter_images(self, names: Sequence[str]) -> list[str]:
        """Return the images among `names`. A file without a known suffix is fetched and read."""
        is_image_by_name = {name: has_image_name(name) for name in names}
        ambiguous_names = [name for name, result in is_image_by_name.items() if result is None]
        for name, path in zip(ambiguous_names, self.fetch_files(ambiguous_names), strict=True):
            is_image_by_name[name] = is_image(path)
        return [name for name, result in is_image_by_name.items() if result]

    @cached_property
    def _versions(self) -> dict[str, str]:
        assert isinstance(self._storage, S3Storage)
        return self._storage.list_versions()

    def _list_children(self, directories: set[str]) -> list[str]:
        if not isinstance(self._storage, LocalStorage):
            return [
                name for name in self._versions if (posixpath.dirname(name) or ".") in directories
            ]
        names: list[str] = []
        for directory in directories:
            _, _, filenames = next(os.walk(self._storage.path / directory), ("", [], []))
            names += (f"{directory}/{filename}".removeprefix("./") for filename in filenames)
        return names

    def _get_cache_filename(self, name: str) -> str:
        assert isinstance(self._storage, S3Storage)
        object_key = self._storage.prefix + name
        suffix = name.removeprefix(remove_image_suffix(name))
        return compute_cache_key(self._storage.bucket, object_key, self._versions[name]) + suffix


def count_common_directories(paths: Iterable[list[str]]) -> int:
    """Return the length of the common prefix of `paths`, each a list of directory names."""
    levels = zip(*paths, strict=False)
    return len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
