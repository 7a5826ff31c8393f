"""The local copy through which a run in S3 is written."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from pydantic import BaseModel

from automed.core.parallel import map_in_threads
from automed.run_store.lease import Lease
from automed.run_store.local_run import (
    CHECKPOINTS_DIRECTORY,
    LOG_FILENAME,
    RUN_RECORD_FILENAME,
    TRIALS_DIRECTORY,
    WEIGHTS_DIRECTORY,
    RunWriter,
)
from automed.storage import S3Storage
from automed.storage.atomic_files import retry_with_backoff, write_atomically

TRANSFER_THREAD_COUNT = 8

type _FileSignature = list[int]  # inode, modification time and size; a list, as JSON restores it


class WorkingCopy(RunWriter):
    """A writer that mirrors the local directory `path` to `remote` while it holds `lease`.

    A record is uploaded before its save method returns, and after the files that it refers to.
    Bulk files (checkpoints and the log) are large or change often, and upload in the background.
    """

    def __init__(self, path: Path, remote: S3Storage, lease: Lease) -> None:
        super().__init__(path, str(remote), lease.timer)
        self._remote = remote
        self._lease = lease
        self.prepare_directories()
        # Separate indexes, because bulk files are uploaded by another thread.
        self._uploaded = {is_bulk: self._load_upload_index(is_bulk) for is_bulk in (True, False)}

    def pull_files(self, names: list[str]) -> None:
        """Download the objects `names`, which are relative to the run's prefix."""

        def download_file(name: str) -> None:
            file = self.path / name
            file.parent.mkdir(parents=True, exist_ok=True)
            self._remote.download_file(name, file)
            self._uploaded[_is_bulk_file(name)][name] = _get_signature(file.stat())

        list(map_in_threads(download_file, names, "Fetching the run", TRANSFER_THREAD_COUNT))
        for is_bulk in self._uploaded:
            self._save_upload_index(is_bulk)

    def write_heartbeat(self) -> None:
        self._lease.renew()

    def push_records(self) -> None:
        """Mirror the changes to all but the bulk files, with retries."""
        retry_with_backoff(partial(self._push_changes, is_bulk=False), self.location)

    def push_bulk_files(self) -> None:
        """Mirror the changes to the bulk files, without retries."""
        self._push_changes(is_bulk=True)

    def _save_document(self, file: Path, document: BaseModel) -> None:
        super()._save_document(file, document)
        self.push_records()

    def _push_changes(self, is_bulk: bool) -> None:
        uploaded = self._uploaded[is_bulk]
        current = dict(self._scan_files(is_bulk))
        changed_names = [name for name in current if uploaded.get(name) != current[name]]
        deleted_names = uploaded.keys() - current.keys()
        if not (changed_names or deleted_names):
            return
        self._lease.confirm_ownership()
        for name in sorted(changed_names, key=_get_upload_order):
            with suppress(FileNotFoundError), (self.path / name).open("rb") as file:
                signature = _get_signature(os.fstat(file.fileno()))
                self._remote.upload_stream(name, file, in_background=is_bulk)
                uploaded[name] = signature
        for name in deleted_names:
            self._remote.delete_file(name)
            del uploaded[name]
        self._save_upload_index(is_bulk)

    def _get_upload_index_file(self, is_bulk: bool) -> Path:
        return self.path / f".sent-{is_bulk}"

    def _save_upload_index(self, is_bulk: bool) -> None:
        """Persist the index, so that a later command on this machine uploads only the rest."""
        index_file = self._get_upload_index_file(is_bulk)
        with suppress(OSError), write_atomically(index_file) as temporary_path:
            temporary_path.write_text(json.dumps(self._uploaded[is_bulk]))

    def _load_upload_index(self, is_bulk: bool) -> dict[str, _FileSignature]:
        index_file = self._get_upload_index_file(is_bulk)
        return json.loads(index_file.read_text()) if index_file.exists() else {}

    def _scan_files(self, is_bulk: bool) -> Iterator[tuple[str, _FileSignature]]:
        for directory in ("", WEIGHTS_DIRECTORY, TRIALS_DIRECTORY, CHECKPOINTS_DIRECTORY):
            for entry in list(os.scandir(self.path / directory)):
                name = f"{directory}/{entry.name}" if directory else entry.name
                if entry.name.startswith(".") or _is_bulk_file(name) != is_bulk:
                    continue
                with suppress(FileNotFoundError):
                    if entry.is_file():
                        yield name, _get_signature(entry.stat())


def _is_bulk_file(name: str) -> bool:
    return name.startswith(f"{CHECKPOINTS_DIRECTORY}/") or name == LOG_FILENAME


def _get_upload_order(name: str) -> tuple[bool, bool]:
    """Sort data files first, then trial records, then run.json."""
    return name == RUN_RECORD_FILENAME, name.startswith(TRIALS_DIRECTORY)


def _get_signature(status: os.stat_result) -> _FileSignature:
    return [status.st_ino, status.st_mtime_ns, status.st_size]
