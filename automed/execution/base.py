"""The interface between a search and the processes that run its jobs."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Protocol

from automed.core.errors import WorkerDiedError
from automed.execution.nodes import Node
from automed.execution.resources import ClusterResources, WorkerAllocation
from automed.training.context import WorkerContext
from automed.training.gpu_check import check_gpus

_MAX_CONSECUTIVE_FAILURES = 3

# A picklable callable that yields events. With `world_size > 1`, every rank runs the job and must
# yield the same number of events; the driver receives those of rank 0. A trial's event whose
# `is_final` attribute is true closes the job before the driver receives the event.
type Job[Event] = Callable[[WorkerContext], Iterable[Event]]


class Decision(Enum):
    """A controller's answer to an event. `STOP` closes the trial's job."""

    CONTINUE = auto()
    STOP = auto()


@dataclass(frozen=True)
class Trial[Event]:
    """A job that a controller proposes. `name` labels its workers in the Ray dashboard."""

    trial_id: int
    name: str
    job: Job[Event]


class TrialController[Event](Protocol):
    """Decides, in the driver process, which trials start and when each one stops."""

    def has_pending_trials(self) -> bool:
        """Return whether `propose_trial` may return another trial. Has no side effects."""

    def propose_trial(self) -> Trial[Event] | None:
        """Return the next trial. None ends the search, unless a trial is still active."""

    def handle_event(self, trial_id: int, event: Event) -> Decision:
        """Process one event. The answer to a trial's last event must be `Decision.STOP`."""

    def handle_worker_failure(self, trial_id: int, cause: str) -> None:
        """Process the death of a trial's worker. The same `trial_id` may be proposed again."""


class RetryPolicy:
    """Limits the consecutive restarts of a job. A new checkpoint resets the failure count."""

    def __init__(self, checkpoint_files: Sequence[Path]) -> None:
        self._checkpoint_files = checkpoint_files
        self._failure_count = 0
        self._modification_times = self._read_modification_times()

    def should_retry(self) -> bool:
        """Record one worker failure, and return whether to restart the job."""
        modification_times = self._read_modification_times()
        if modification_times != self._modification_times:
            self._modification_times, self._failure_count = modification_times, 0
        self._failure_count += 1
        return self._failure_count < _MAX_CONSECUTIVE_FAILURES

    def _read_modification_times(self) -> list[int]:
        return [file.stat().st_mtime_ns for file in self._checkpoint_files if file.exists()]


def stream_with_retries[Event](
    start_job: Callable[[], Iterable[Event]], retry_policy: RetryPolicy | None
) -> Generator[Event, None, None]:
    """Yield the events of `start_job()`, and call it again after a `WorkerDiedError` if allowed."""
    while True:
        try:
            yield from start_job()
            return
        except WorkerDiedError:
            if retry_policy is None or not retry_policy.should_retry():
                raise


class Executor(ABC):
    """Runs jobs in the driver process, on Ray Tune or on Ray Train."""

    startup_wait_seconds = 0.0  # spent waiting for the first node, which --time does not count
    log_file = Path(os.devnull)  # receives Ray's output

    def __init__(self, resources: ClusterResources) -> None:
        """Check the GPUs on a worker, so the subclass must be able to run jobs by now."""
        self.resources = resources
        if resources.gpus:
            self.resources = replace(resources, gpu_memory=self.call_function(_check_worker_gpus))

    @abstractmethod
    def run_job[Event](
        self,
        job: Job[Event],
        workers: WorkerAllocation,
        name: str,
        retry_policy: RetryPolicy | None = None,
    ) -> Generator[Event, None, None]:
        """Yield the events of `job`. Closing the generator stops the job.

        Raises `WorkerDiedError` unless `retry_policy` allows a restart, which may repeat events.
        """

    @abstractmethod
    def run_trials[Event](
        self, controller: TrialController[Event], workers: WorkerAllocation
    ) -> None:
        """Run the controller's trials on Ray Tune, up to `workers.concurrency` at a time."""

    def run_next_trial[Event](
        self, controller: TrialController[Event], workers: WorkerAllocation
    ) -> bool:
        """Run one trial without Ray Tune. Return False if the controller proposed none."""
        trial = controller.propose_trial()
        if trial is None:
            return False
        try:
            with closing(self.run_job(trial.job, workers, trial.name)) as events:
                for event in events:
                    if controller.handle_event(trial.trial_id, event) is Decision.STOP:
                        break
        except WorkerDiedError as error:
            controller.handle_worker_failure(trial.trial_id, str(error))
        return True

    def call_function[Result](
        self, function: Callable[[WorkerContext], Result], thread_count: int | None = None
    ) -> Result:
        """Call `function` on one worker, by default with all the cores of its node."""
        workers = self.resources.single_worker
        workers = replace(workers, cpus_per_worker=thread_count or workers.cpus_per_worker)
        results = self.run_job(
            partial(_yield_result, function), workers, "automed", RetryPolicy([])
        )
        return list(results)[-1]

    def list_live_nodes(self) -> Sequence[Node]:
        """Return the nodes that are up now. `resources` also counts those of an autoscaler."""
        return self.resources.nodes

    def prestart_ray(self) -> None:  # noqa: B027
        """Start Ray in the background, unless it is up, on a core that planning leaves idle."""


def _check_worker_gpus(context: WorkerContext) -> int:
    return check_gpus()


def _yield_result[Result](
    function: Callable[[WorkerContext], Result], context: WorkerContext
) -> Iterator[Result]:
    yield function(context)
