"""The driver's files, served to other nodes through Ray's object store."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ray
from huggingface_hub import constants, try_to_load_from_cache
from ray.exceptions import RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from automed.core.errors import InputError, ServiceUnavailableError
from automed.storage.atomic_files import retry_with_backoff, write_bytes
from automed.storage.cache import compute_cache_key, get_cache_directory, get_cached_file

_CHUNK_BYTES = 32 * 2**20
_MAX_CONCURRENT_CALLS = 8


class FileServerActor:
    """Accesses the file system of the driver's node, where this actor runs."""

    def can_access(self, directory: Path) -> bool:
        return os.access(directory, os.R_OK | os.W_OK | os.X_OK)

    def read_clock(self) -> float:
        return time.time()

    def get_size(self, path: Path) -> int:
        return path.stat().st_size

    def read_bytes(self, path: Path, start: int = 0, length: int = -1) -> bytes:
        with path.open("rb") as file:
            file.seek(start)
            return file.read(length)

    def write_bytes(self, path: Path, content: bytes) -> None:
        write_bytes(path, content)

    def find_hub_file(self, cache_directory: str, repository: str, name: str) -> Path:
        cached_path = try_to_load_from_cache(repository, name, cache_directory)
        if not isinstance(cached_path, str):
            raise FileNotFoundError(f"the driver has not fetched {repository}")
        return Path(cached_path)


@dataclass(frozen=True)
class FileServerClient:
    """The `ArtifactStore` of a cluster's workers. `node_id` is the driver's node."""

    actor: Any
    node_id: str
    hub_cache_directory: str

    @classmethod
    def start_server(cls) -> "FileServerClient":
        """Start the actor on this node, and check that it can access the driver's cache."""
        node_id = ray.get_runtime_context().get_node_id()
        on_driver_node = NodeAffinitySchedulingStrategy(node_id, soft=False)
        actor = ray.remote(FileServerActor).options(
            num_cpus=0, scheduling_strategy=on_driver_node, max_concurrency=_MAX_CONCURRENT_CALLS
        )
        client = cls(actor.remote(), node_id, constants.HF_HUB_CACHE)
        cache_directory = get_cache_directory("pixels")
        if not client._call_actor("can_access", cache_directory):
            raise InputError(
                f"Ray's processes on this node cannot use {cache_directory}. Run automed as the "
                "user who runs Ray, and in its container, or send a job with `automed submit`."
            )
        return client

    def read_driver_clock(self) -> float:
        """Return `time.time()` on the driver's node."""
        return float(self._call_actor("read_clock"))

    def read_bytes(self, path: Path) -> bytes:
        return bytes(self._call_actor("read_bytes", path))

    def write_bytes(self, path: Path, content: bytes) -> None:
        self._call_actor("write_bytes", path, content)

    def fetch_file(self, path: Path) -> Path:
        return self._cache_on_node(path, path.name)

    def fetch_hub_file(self, repository: str, filename: str) -> Path:
        path = self._call_actor("find_hub_file", self.hub_cache_directory, repository, filename)
        revision = path.parent.name
        return self._cache_on_node(
            path, compute_cache_key(repository, revision, path.name) + path.suffix
        )

    def _cache_on_node(self, path: Path, name: str) -> Path:
        if ray.get_runtime_context().get_node_id() == self.node_id:
            return path

        def download_file(destination: Path) -> None:
            with destination.open("wb") as file:
                file.writelines(self._read_chunks(path))

        fetch: Callable[[], Path] = partial(get_cached_file, "downloads", name, download_file)
        return retry_with_backoff(fetch, f"The cache of the node {ray.util.get_node_ip_address()}")

    def _read_chunks(self, path: Path) -> Iterator[bytes]:
        for start in range(0, self._call_actor("get_size", path), _CHUNK_BYTES):
            yield self._call_actor("read_bytes", path, start, _CHUNK_BYTES)

    def _call_actor(self, method: str, *arguments: object) -> Any:
        try:
            return ray.get(getattr(self.actor, method).remote(*arguments))
        except RayTaskError as error:
            raise error.cause from None
        except RayActorError as error:
            raise ServiceUnavailableError(
                "The workers can no longer reach the driver's files."
            ) from error
