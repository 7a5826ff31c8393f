"""A run in S3. It is read from the bucket, and written through a working copy in the cache."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path

from filelock import FileLock, Timeout

from automed.core.errors import InputError
from automed.core.parallel import map_in_threads
from automed.run_store.heartbeat import Heartbeat, run_periodically
from automed.run_store.lease import Lease, get_lease_holder
from automed.run_store.local_run import (
    HEARTBEAT_FILENAME,
    LOCK_TIMEOUT_SECONDS,
    TRIAL_FILE_PATTERN,
    RunDirectory,
    RunWriter,
)
from automed.run_store.working_copy import TRANSFER_THREAD_COUNT, WorkingCopy
from automed.storage import S3Storage
from automed.storage.cache import compute_cache_key, get_cache_directory, get_cached_file

_FINAL_UPLOAD_TIMEOUT_SECONDS = 5  # stopping a run may take 15 s in total


class S3Run(RunDirectory):
    """Read access to the run `name` under the S3 prefix `remote`.

    Its paths only identify files: use `read_bytes` or `fetch_file` to access them. The object
    listing is fetched once, on first use.
    """

    def __init__(self, remote: S3Storage, name: str) -> None:
        self._remote = remote / name
        cache_key = compute_cache_key(self._remote.endpoint, str(self._remote))
        cache_entry = get_cache_directory("runs") / cache_key
        super().__init__(cache_entry / name, str(self._remote))
        self._cache_lock_file = cache_entry.with_suffix(".lock")
        self._owner_file = cache_entry / ".owner"

    @cached_property
    def _versions(self) -> dict[Path, str]:
        """The object versions by path, without keys that would resolve outside the run."""
        return {
            self.path / name: version
            for name, version in self._remote.list_versions().items()
            if {"", ".."}.isdisjoint(name.split("/"))
        }

    def has_file(self, file: Path) -> bool:
        return file in self._versions

    def read_bytes(self, file: Path) -> bytes:
        return self._remote.read_bytes(self._get_object_name(file))

    def fetch_file(self, file: Path) -> Path:
        location = self.get_file_location(file)
        if not self.has_file(file):
            raise InputError(f"{location} is missing. Restore it from a backup.")
        filename = compute_cache_key(location, self._versions[file]) + file.suffix
        download = partial(self._remote.download_file, self._get_object_name(file))
        return get_cached_file("downloads", filename, download)

    @contextmanager
    def open_writer(self, is_new: bool) -> Iterator[RunWriter]:
        """Acquire the lease and yield the working copy.

        An interrupt or an error leaves the copy in the cache, as it may be ahead of the bucket.
        """
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(self._cache_lock_file, timeout=LOCK_TIMEOUT_SECONDS))
            except Timeout:
                holder = get_lease_holder(self._remote) or Heartbeat()
                raise holder.create_lock_error(self.name) from None
            owner_token = self._read_owner_token()
            lease = stack.enter_context(
                Lease.acquire(self._remote, self.name, stale_token=owner_token)
            )
            self.__dict__.pop("_versions", None)
            if is_new:
                self._check_absent()
            is_copy_current = not is_new and owner_token == lease.timer.previous_heartbeat.token
            if not is_copy_current:
                shutil.rmtree(self.path.parent, ignore_errors=True)
            working_copy = WorkingCopy(self.path, self._remote, lease)
            if not is_copy_current:
                names = map(self._get_object_name, self._versions)
                working_copy.pull_files([name for name in names if _is_mirrored(name)])
            self._owner_file.write_text(lease.token)
            with run_periodically(working_copy.push_bulk_files, _FINAL_UPLOAD_TIMEOUT_SECONDS):
                yield working_copy
                working_copy.push_records()
            shutil.rmtree(self.path.parent, ignore_errors=True)

    def _read_owner_token(self) -> str | None:
        """Return the token of the writer that created the cached working copy, if there is one."""
        return self._owner_file.read_text() if self._owner_file.exists() else None

    def _get_object_name(self, file: Path) -> str:
        return file.relative_to(self.path).as_posix()

    def _read_trial_files(self) -> dict[Path, bytes]:
        files = [file for file in self._versions if file.match(TRIAL_FILE_PATTERN)]
        contents = map_in_threads(self.read_bytes, files, "Reading", TRANSFER_THREAD_COUNT)
        return dict(zip(files, contents, strict=True))

    def _has_writer(self) -> bool:
        try:
            with FileLock(self._cache_lock_file, timeout=0):
                stale_token = self._read_owner_token()
        except Timeout:
            return True
        return get_lease_holder(self._remote, stale_token) is not None


def _is_mirrored(name: str) -> bool:
    return name != HEARTBEAT_FILENAME and not name.startswith("bundles/")
