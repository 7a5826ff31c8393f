"""A worker's access to the files of the driver, the process that runs the search.

On the driver's machine, the store is the file system. On another node it is a file server client,
so nodes need no shared disk and workers need no credentials.
"""

from pathlib import Path
from typing import Protocol

from automed.storage.atomic_files import write_bytes


class ArtifactStore(Protocol):
    """Every `path` is a path on the driver's machine."""

    def read_bytes(self, path: Path) -> bytes:
        """Return the file's content, or raise `FileNotFoundError`."""

    def write_bytes(self, path: Path, content: bytes) -> None:
        """Replace the file atomically."""

    def fetch_file(self, path: Path) -> Path:
        """Return a copy on this node, which is cached by name: the name must identify the content.

        Passing a returned path again returns the same path.
        """

    def fetch_hub_file(self, repository: str, filename: str) -> Path | None:
        """Return a copy of a file in the driver's Hugging Face cache.

        Returns None if this process uses the same cache as the driver.
        """


class LocalArtifactStore:
    """The `ArtifactStore` of a process on the driver's machine."""

    def read_bytes(self, path: Path) -> bytes:
        return path.read_bytes()

    def write_bytes(self, path: Path, content: bytes) -> None:
        write_bytes(path, content)

    def fetch_file(self, path: Path) -> Path:
        return path

    def fetch_hub_file(self, repository: str, filename: str) -> Path | None:
        return None


LOCAL_STORE: ArtifactStore = LocalArtifactStore()
