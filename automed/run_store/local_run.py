"""A run on disk. Each file is replaced atomically, so a run can be read while it is written."""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel

from automed.core.errors import InputError
from automed.core.escaping import read_csv
from automed.core.serialization import parse_document
from automed.run_store.heartbeat import BudgetTimer, Heartbeat, run_periodically
from automed.run_store.schema import RunRecord, TrialRecord, rank_trials
from automed.storage.atomic_files import write_atomically, write_bytes

RunState = Literal["running", "finished", "stopped"]

RUN_RECORD_FILENAME = "run.json"
HEARTBEAT_FILENAME = "writer.json"
LOG_FILENAME = "ray.log"
CHECKPOINTS_DIRECTORY = "checkpoints"
TRIALS_DIRECTORY = "trials"
WEIGHTS_DIRECTORY = "weights"
TRIAL_FILE_PATTERN = f"{TRIALS_DIRECTORY}/[0-9]*.json"

LOCK_TIMEOUT_SECONDS = 1  # a reader holds the lock briefly, to test for a writer
_DIRECTORY_MODE = 0o700  # a run contains patients' file names and some of their images


class RunDirectory:
    """The file layout of a run, and read access to it. `open_writer` gives write access.

    Attributes:
        path: The local directory. Its base name is the run name.
        location: The run's location as shown to users: `path`, or an s3:// URL.
    """

    def __init__(self, path: Path, location: str | None = None) -> None:
        self.path = path
        self.name = path.name
        self.location = location or str(path)
        self.space_file = path / "space.yaml"
        self.splits_file = path / "splits.csv"
        self.skipped_file = path / "skipped.csv"
        self.predictions_file = path / "predictions.csv"
        self.check_images_file = path / "check_images.npy"
        self.examples_file = path / "examples.npz"
        self.log_file = path / LOG_FILENAME
        self.lock_file = path / ".lock"
        self.bundles_location = f"{self.location}/bundles"

    def get_trial_weights_file(self, trial_id: int, fit_index: int = 0) -> Path:
        """Return the weights path of one fit. Only ensembles use a `fit_index` above 0."""
        suffix = f"-{fit_index}" if fit_index else ""
        return self.path / WEIGHTS_DIRECTORY / f"trial{trial_id}{suffix}.safetensors"

    def list_weights_files(self, trial_id: int) -> list[Path]:
        """Return the trial's existing weights files, in fit order."""
        files = (self.get_trial_weights_file(trial_id, fit_index) for fit_index in count())
        return list(takewhile(self.has_file, files))

    def get_final_weights_file(self, evaluation_count: int) -> Path:
        """Return the weights path of the model of test evaluation `evaluation_count`, from 1.

        Each has its own file, so an extended run keeps its old model until run.json is updated.
        """
        suffix = evaluation_count if evaluation_count > 1 else ""
        return self.path / WEIGHTS_DIRECTORY / f"final{suffix}.safetensors"

    def get_held_out_file(self, trial_id: int) -> Path:
        """Return the path of the trial's predicted probabilities for held-out images."""
        return self.path / WEIGHTS_DIRECTORY / f"trial{trial_id}.held_out.npy"

    def get_checkpoint_file(self, training_name: str, fit_index: int = 0) -> Path:
        """Return the checkpoint path of a training, such as "trial3" or "final"."""
        return self.path / CHECKPOINTS_DIRECTORY / f"{training_name}-{fit_index}.safetensors"

    def get_weights_file(self, record: RunRecord, trial: TrialRecord) -> Path:
        """Return the path of the trial's latest weights: those of its final fit, if it had one."""
        result = record.outcome
        if result and result.trial == trial.trial and result.extra_epochs:
            return self.get_final_weights_file(result.scoring)
        return self.get_trial_weights_file(trial.trial)

    def has_file(self, file: Path) -> bool:
        """Return whether the run contains `file`, a path under `self.path`."""
        return file.exists()

    def read_bytes(self, file: Path) -> bytes:
        """Return the content of `file`, a path under `self.path`."""
        return file.read_bytes()

    def fetch_file(self, file: Path) -> Path:
        """Return a local path at which `file` can be opened, after a download if necessary."""
        return file

    def read_table(self, file: Path) -> list[dict[str, str]]:
        """Return the rows of a CSV file, as values by column name."""
        return read_csv(self.read_bytes(file).decode(errors="surrogateescape"))

    def get_file_location(self, file: Path) -> str:
        """Return the path or URL of `file`, for messages."""
        return f"{self.location}/{file.relative_to(self.path).as_posix()}"

    def read_record(self) -> RunRecord:
        """Read and validate run.json."""
        return self._read_document(RunRecord, self.path / RUN_RECORD_FILENAME)

    def get_state(self) -> RunState:
        """Return "running" while a process has the run open for writing."""
        if self._has_writer():
            return "running"
        return "finished" if self.read_record().is_finished else "stopped"

    def read_trials(self) -> list[TrialRecord]:
        """Return all trial records, best first."""
        record = self.read_record()
        trials = [
            parse_document(TrialRecord, content, self.get_file_location(file))
            for file, content in self._read_trial_files().items()
        ]
        return rank_trials(trials, record.options.metric)

    @contextmanager
    def open_writer(self, is_new: bool) -> Iterator["RunWriter"]:
        """Lock the run and yield its writer. The lock is held until the block or the process ends.

        Raises `InputError` if the run has another writer, or if `is_new` and the run exists.
        """
        with ExitStack() as stack:
            try:
                self.path.mkdir(mode=_DIRECTORY_MODE, parents=True, exist_ok=True)
                stack.enter_context(FileLock(self.lock_file, timeout=LOCK_TIMEOUT_SECONDS))
            except Timeout:
                raise (self._read_heartbeat() or Heartbeat()).create_lock_error(self.name) from None
            except OSError as error:
                raise InputError(
                    f"{self.path}: {error.strerror}. Choose another --storage."
                ) from None
            if is_new:
                self._check_absent()
            timer = BudgetTimer(None if is_new else self._read_heartbeat())
            writer = RunWriter(self.path, self.location, timer)
            writer.prepare_directories()
            with suppress(OSError):
                writer.write_heartbeat()
            with run_periodically(writer.write_heartbeat, timeout_seconds=2):
                yield writer

    def _check_absent(self) -> None:
        if self.has_file(self.path / RUN_RECORD_FILENAME):
            raise InputError(f"{self.location} already exists. Choose another --name.")

    def _read_document[Document: BaseModel](
        self, model_class: type[Document], file: Path
    ) -> Document:
        return parse_document(model_class, self.read_bytes(file), self.get_file_location(file))

    def _read_trial_files(self) -> dict[Path, bytes]:
        return {file: file.read_bytes() for file in self.path.glob(TRIAL_FILE_PATTERN)}

    def _read_heartbeat(self) -> Heartbeat | None:
        file = self.path / HEARTBEAT_FILENAME
        return self._read_document(Heartbeat, file) if self.has_file(file) else None

    def _has_writer(self) -> bool:
        try:
            with FileLock(self.lock_file, timeout=0):
                return False
        except Timeout:
            return True
        except OSError:  # a read-only copy has no writer
            return False


class RunWriter(RunDirectory):
    """Read and write access to a run in a local directory, as `open_writer` yields it.

    Attributes:
        timer: Tracks the elapsed and the remaining time across the run's commands.
    """

    def __init__(
        self, path: Path, location: str | None = None, timer: BudgetTimer | None = None
    ) -> None:
        super().__init__(path, location)
        self.timer = timer or BudgetTimer(None)

    def prepare_directories(self) -> None:
        """Create the subdirectories, and delete the partial files of a killed writer."""
        self.path.mkdir(mode=_DIRECTORY_MODE, parents=True, exist_ok=True)
        for name in ("", TRIALS_DIRECTORY, WEIGHTS_DIRECTORY, CHECKPOINTS_DIRECTORY):
            (self.path / name).mkdir(exist_ok=True)
            for partial_path in (self.path / name).glob(".*.partial"):
                if partial_path.is_dir():
                    shutil.rmtree(partial_path)
                else:
                    partial_path.unlink()

    def save_record(self, record: RunRecord) -> None:
        """Replace run.json."""
        self._save_document(self.path / RUN_RECORD_FILENAME, record)

    def save_trial(self, trial: TrialRecord) -> None:
        """Create or replace the trial's record."""
        self._save_document(self.path / TRIALS_DIRECTORY / f"{trial.trial}.json", trial)

    def delete_weights(self, trial_id: int, keep_first: bool = False) -> None:
        """Delete the trial's weights. `keep_first` retains fit 0 and the held-out predictions."""
        files = list((self.path / WEIGHTS_DIRECTORY).glob(f"trial{trial_id}-*.safetensors"))
        if not keep_first:
            files += [self.get_trial_weights_file(trial_id), self.get_held_out_file(trial_id)]
        for file in files:
            file.unlink(missing_ok=True)

    def delete_checkpoints(self, training_name: str) -> None:
        """Delete the checkpoints of all fits of a training, such as "trial3" or "final"."""
        for file in (self.path / CHECKPOINTS_DIRECTORY).glob(f"{training_name}-*"):
            file.unlink(missing_ok=True)

    def append_log(self, text: str) -> None:
        """Append `text` to the log file. A write error is ignored."""
        with suppress(OSError), self.log_file.open("a", encoding="utf-8") as file:
            file.write(text)

    def write_heartbeat(self) -> None:
        """Record this process as the writer, with the elapsed and the remaining time."""
        content = self.timer.create_heartbeat().model_dump_json()
        with write_atomically(self.path / HEARTBEAT_FILENAME) as temporary_path:
            temporary_path.write_text(content, encoding="utf-8")

    def _save_document(self, file: Path, document: BaseModel) -> None:
        write_bytes(file, document.model_dump_json(indent=1).encode())
