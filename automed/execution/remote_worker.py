"""A reusable cluster worker, for the jobs that `LocalExecutor` runs in the driver process."""

from collections.abc import Generator
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from automed.core.console import logger
from automed.core.errors import WorkerDiedError
from automed.execution import capacity
from automed.execution.worker_task import WorkerTask

_WAIT_MESSAGE_DELAY_SECONDS = 20


class WorkerActor:
    """The actor behind `RemoteWorker`. It runs one task at a time."""

    def ping(self) -> None:
        """Return once the actor has been scheduled."""

    def start_task(self, task: WorkerTask[Any]) -> None:
        self._events = task()

    def get_next_event(self) -> list[Any]:
        """Return a list with the next event, or an empty list after the last one."""
        for event in self._events:
            return [event]
        return []

    def stop_task(self) -> None:
        self._events.close()


class RemoteWorker:
    """Starts its actor on demand, and again after the actor has died or been killed."""

    def __init__(self, gpu_count: int) -> None:
        self._gpu_count = gpu_count
        self._actor: Any = None

    def stream_events[Event](self, task: WorkerTask[Event]) -> Generator[Event, None, None]:
        """Run `task` on the actor. Re-raises the task's exception, or raises `WorkerDiedError`."""
        try:
            self.start_actor()
            ray.get(self._actor.start_task.remote(task))
            while events := ray.get(self._actor.get_next_event.remote()):
                yield events[0]
        except GeneratorExit:
            if self._actor is not None and ray.is_initialized():
                self._actor.stop_task.remote()
            raise
        except RayTaskError as error:
            raise error.cause from None
        except RayError as error:
            self.kill_actor()
            raise WorkerDiedError(WorkerDiedError.DEFAULT_MESSAGE) from error

    def start_actor(self) -> None:
        """Wait until the actor is scheduled, or raise `ServiceUnavailableError` on timeout."""
        if self._actor is not None:
            return
        self._actor = ray.remote(WorkerActor).options(num_cpus=1, num_gpus=self._gpu_count).remote()
        ping = self._actor.ping.remote()
        if not ray.wait([ping], timeout=_WAIT_MESSAGE_DELAY_SECONDS)[0]:
            logger.info("Waiting for cluster resources")
            if not ray.wait([ping], timeout=capacity.SCHEDULING_TIMEOUT_SECONDS)[0]:
                raise capacity.create_scheduling_timeout_error()

    def kill_actor(self) -> None:
        """Release the actor's CPU and GPU."""
        if self._actor is not None:
            ray.kill(self._actor)
            self._actor = None
