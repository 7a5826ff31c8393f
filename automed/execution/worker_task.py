"""The worker side of a job: its context, and the settings of its process."""

import time
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from automed.execution.base import Job
from automed.execution.resources import WorkerAllocation
from automed.storage.artifact_store import LOCAL_STORE
from automed.training.context import WorkerContext
from automed.training.device import configure_training_process
from automed.training.distributed import SINGLE_PROCESS, DistributedContext

if TYPE_CHECKING:
    from automed.execution.file_server import FileServerClient


@dataclass(frozen=True)
class WorkerTask[Event]:
    """A submitted job. It is created in the driver, and sent to each of its workers."""

    job: Job[Event]
    workers: WorkerAllocation
    name: str
    file_server: "FileServerClient | None" = None  # None if workers run on the driver's machine
    submit_time: float = field(default_factory=lambda: time.time())  # on the driver's clock

    def __call__(self) -> Generator[Event, None, None]:
        """Configure this process for the allocation, and run the job."""
        with configure_training_process(self.workers.cpus_per_worker, self.workers.gpus_per_worker):
            yield from self.run_job()

    def run_job(self) -> Generator[Event, None, None]:
        """Run the job in a process that is already configured."""
        distributed = SINGLE_PROCESS
        if self.workers.world_size > 1:
            distributed = DistributedContext.from_process_group()
        driver_time = self.file_server.read_driver_clock() if self.file_server else time.time()
        [queue_seconds] = distributed.broadcast_values(driver_time - self.submit_time)
        artifact_store = self.file_server or LOCAL_STORE
        yield from self.job(WorkerContext(distributed, artifact_store, queue_seconds))

    def run_distributed(self) -> Generator[Event, None, None]:
        """Run the job on Ray Train workers, and yield the events of rank 0. Ray must be up."""
        from automed.execution.ray_train import stream_distributed

        return stream_distributed(self, self.name, self.workers)
