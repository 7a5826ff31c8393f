"""The directory or S3 prefix that contains runs, and run names."""

import os
import re
from collections.abc import Container
from datetime import datetime
from itertools import count
from pathlib import Path

from automed.core.console import logger
from automed.core.errors import InputError, suggest_name
from automed.run_store.local_run import HEARTBEAT_FILENAME, RUN_RECORD_FILENAME, RunDirectory
from automed.run_store.s3_run import S3Run
from automed.stats.metrics import Scores
from automed.storage import LocalStorage, S3Storage, open_storage
from automed.storage.cache import compute_cache_key

DEFAULT_STORAGE = "automed-runs"


def check_run_name(name: str) -> None:
    """Raise `InputError` unless `name` is safe as a directory name and in an S3 key."""
    if not re.fullmatch(r"\w[\w.+=-]{0,99}", name):
        raise InputError(f"--name {name}: expected up to 100 letters, digits, '.', '-' and '_'.")


def append_timestamp(name: str) -> str:
    """Return a valid run name made of `name` and the local time."""
    stem = re.sub(r"[^\w.-]", "_", name).lstrip(".-")[:80]
    return f"{stem}-{datetime.now():%Y%m%d-%H%M%S}"


def find_unused_name(stem: str, existing_names: Container[str]) -> str:
    """Return the first of `stem`, `stem-2`, `stem-3`, ... that is not in `existing_names`."""
    names = (stem if suffix == 1 else f"{stem}-{suffix}" for suffix in count(1))
    return next(name for name in names if name not in existing_names)


class RunStore:
    """The runs under `storage`, which defaults to $AUTOMED_STORAGE and then ./automed-runs."""

    def __init__(self, storage: str | os.PathLike[str] | None) -> None:
        self.root = open_storage(storage or os.environ.get("AUTOMED_STORAGE") or DEFAULT_STORAGE)

    def __str__(self) -> str:
        return str(self.root)

    def has_run(self, name: str) -> bool:
        """Return whether the run `name` has a run.json."""
        return (
            name in self.root.list_directories()
            and RUN_RECORD_FILENAME in (self.root / name).list_names()
        )

    def find_source_run(self, name: str, val_scores: Scores) -> RunDirectory | None:
        """Return the run that a bundle came from. `val_scores` rules out others of its `name`."""
        if not self.has_run(name):
            return None
        run = self._open_run(name)
        record = run.read_record()
        recorded_scores = [record.outcome.val, *record.replaced] if record.outcome else []
        for trial in run.read_trials():
            recorded_scores += [validation.scores for validation in (*trial.history, *trial.fits)]
            recorded_scores += [trial.tuned.val] if trial.tuned else []
        return run if val_scores in recorded_scores else None

    def list_runs(self) -> list[RunDirectory]:
        """Return the readable runs, newest first."""
        creation_times = {}
        for run in map(self._open_run, self.root.list_directories()):
            try:
                if run.has_file(run.path / RUN_RECORD_FILENAME):
                    creation_times[run] = run.read_record().created
            except (InputError, PermissionError) as error:
                logger.warning(f"Skipping an unreadable run: {error}")
        return sorted(creation_times, key=creation_times.__getitem__, reverse=True)

    def find_run(self, name: str | None) -> RunDirectory:
        """Return the run `name`, or the newest if `name` is None. Raises `InputError` if absent."""
        if name and self.has_run(name := name.rstrip("/")):
            return self._open_run(name)
        runs = self.list_runs()
        if not runs:
            raise InputError(
                f"There is no run in {self}. Start one with `automed search`, or point "
                "--storage at the directory that contains your runs."
            )
        if name:
            suggestion = suggest_name(name, [run.name for run in runs])
            raise InputError(f"There is no run '{name}' in {self}. {suggestion}")
        return runs[0]

    def check_new_run(self, name: str | None) -> None:
        """Raise `InputError` if the storage is not writable, or `name` is invalid or taken."""
        if name is not None:
            check_run_name(name)
        if isinstance(self.root, LocalStorage):
            _check_writable(self.root.path)
        if name in self.root.list_directories() | self.root.list_names():
            filenames = (self.root / name).list_names()
            # A run that was killed before it wrote run.json can be started again.
            if RUN_RECORD_FILENAME in filenames or HEARTBEAT_FILENAME not in filenames:
                raise InputError(f"{self.root / name} already exists. Choose another --name.")

    def get_inspection_file(self, source: str) -> Path:
        """Return the path of the inspection page: always local, as it shows patients' images."""
        path = (
            self.root.path
            if isinstance(self.root, LocalStorage)
            else Path(DEFAULT_STORAGE).absolute()
        )
        _check_writable(path)
        path.mkdir(parents=True, exist_ok=True)
        name = re.sub(r"[^\w-]", "_", Path(source).stem)[:50]
        return path / f"inspect-{name}-{compute_cache_key(source)[:6]}.html"

    def create_run(self, name: str | None, space_name: str) -> RunDirectory:
        """Return a run that is not written yet. The default `name` is `space_name` and the time."""
        return self._open_run(
            name or find_unused_name(append_timestamp(space_name), self.root.list_directories())
        )

    def _open_run(self, name: str) -> RunDirectory:
        if isinstance(self.root, S3Storage):
            return S3Run(self.root, name)
        return RunDirectory(Path(str(self.root / name)))


def _check_writable(path: Path) -> None:
    ancestor = next(parent for parent in (path, *path.parents) if parent.exists())
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
        raise InputError(f"--storage {path}: not a writable directory. Choose another.")
