"""The `Storage` interface."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Self


class Storage(ABC):
    """A directory of files. Writes are atomic, and I/O failures raise `InputError`.

    `str(storage)` is the path or URL, and `storage / name` is a subdirectory.
    """

    @abstractmethod
    def __truediv__(self, name: str) -> "Storage": ...

    @abstractmethod
    def list_names(self) -> set[str]:
        """Return the names of the files directly inside. A missing directory is empty."""

    @abstractmethod
    def list_directories(self) -> set[str]:
        """Return the names of the subdirectories directly inside."""

    @abstractmethod
    def read_bytes(self, name: str) -> bytes:
        """Return the content of the file `name`."""

    @abstractmethod
    def put_file(self, file: Path) -> None:
        """Copy the local `file` into this directory, under its base name."""

    @abstractmethod
    def download_file(self, name: str, destination: Path) -> None:
        """Copy the file `name` to the local path `destination`."""

    @abstractmethod
    def move_from(self, source: Self, name: str, local_copy: Path | None = None) -> None:
        """Move the file `name` from `source`. An interruption leaves it in one or both of them.

        `local_copy` is a file with the same name and content, which can save a download.
        """

    @abstractmethod
    def delete_file(self, name: str) -> None:
        """Delete the file `name`, if it exists."""

    @abstractmethod
    def remove_directory(self) -> None:
        """Remove this directory, if it is empty."""
