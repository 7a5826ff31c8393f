"""Storage in a local directory."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from automed.core.errors import InputError
from automed.storage.atomic_files import write_atomically
from automed.storage.base import Storage


class LocalStorage(Storage):
    """The directory at the absolute `path`. The first `put_file` creates it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, name: str) -> "LocalStorage":
        return LocalStorage(self.path / name)

    def list_names(self) -> set[str]:
        with self._translate_errors():
            try:
                return set(os.listdir(self.path))
            except FileNotFoundError:
                return set()

    def list_directories(self) -> set[str]:
        return {name for name in self.list_names() if (self.path / name).is_dir()}

    def read_bytes(self, name: str) -> bytes:
        with self._translate_errors():
            return (self.path / name).read_bytes()

    def put_file(self, file: Path) -> None:
        with self._translate_errors():
            self.path.mkdir(parents=True, exist_ok=True)
            with write_atomically(self.path / file.name) as temporary_path:
                shutil.copyfile(file, temporary_path)
                with temporary_path.open("r+b") as output:
                    os.fsync(output.fileno())  # some file systems report ENOSPC only here

    def download_file(self, name: str, destination: Path) -> None:
        with self._translate_errors():
            shutil.copyfile(self.path / name, destination)

    def move_from(self, source: Self, name: str, local_copy: Path | None = None) -> None:
        with self._translate_errors():
            (source.path / name).replace(self.path / name)

    def remove_directory(self) -> None:
        with suppress(OSError):
            self.path.rmdir()

    def delete_file(self, name: str) -> None:
        with self._translate_errors():
            (self.path / name).unlink(missing_ok=True)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"{self}: {error.strerror}. Choose an accessible directory."
            ) from error
