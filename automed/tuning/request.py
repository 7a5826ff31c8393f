"""The inputs of a search, which are validated before torch is imported."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from automed.core.config import SearchConfig
from automed.core.console import logger
from automed.core.errors import ServiceUnavailableError, WorkerDiedError
from automed.data.dataset import Dataset
from automed.run_store.local_run import RunWriter
from automed.run_store.schema import PlanRecord, RunRecord, TrialRecord
from automed.run_store.store import RunStore
from automed.space.distributions import Parameters
from automed.space.file import SpaceFile


@dataclass(frozen=True)
class ResumeState:
    """The stored state of a run that is being resumed."""

    run: RunWriter  # open for writing
    record: RunRecord  # with the updated time and trial totals
    plan_record: PlanRecord
    trials: list[TrialRecord]
    has_new_budget: bool  # whether the user gave --time or --trials

    @property
    def pending_trials(self) -> list[TrialRecord]:
        return [trial for trial in self.trials if trial.state == "running"]

    @property
    def tested_trial_ids(self) -> set[int]:
        return self.record.outcome.trial_ids if self.record.outcome else set()


@dataclass(frozen=True)
class RunRequest:
    """One `search`, `train` or `resume` command. `start_time` is a `time.time()`."""

    space_file: SpaceFile
    overrides: Parameters
    user_overrides: Parameters  # the overrides that data constraints must not change
    dataset: Dataset
    options: SearchConfig  # `seconds` and `trials` apply to this command only
    store: RunStore
    run_name: str | None
    address: str | None
    start_time: float
    is_single_trial: bool = False  # train only the first initial configuration
    notes: Sequence[str] = ()
    resume_state: ResumeState | None = None


@contextmanager
def report_resume_command(store: RunStore, run_name: str, address: str | None) -> Iterator[None]:
    """Tell the user how to resume the run if an interrupt or an outage stops the block."""
    options = ["--storage", str(store), *(["--address", address] if address else [])]
    command = shlex.join(["automed", "resume", run_name, *options])
    advice = f"Finished trials are kept. Resume with: {command}"
    try:
        yield
    except KeyboardInterrupt:
        logger.info(f"Stopped. {advice}")
        raise
    except (ServiceUnavailableError, WorkerDiedError, OSError) as error:
        cause = str(error).rstrip(".")
        raise ServiceUnavailableError(f"The run stopped: {cause}. {advice}") from error
