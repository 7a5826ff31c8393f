"""The executor for an existing Ray cluster."""

import time
from collections.abc import Generator
from contextlib import closing
from functools import partial
from pathlib import Path

from automed.core.config import SearchConfig
from automed.core.console import logger
from automed.execution import capacity
from automed.execution.base import Executor, Job, RetryPolicy, TrialController, stream_with_retries
from automed.execution.file_server import FileServerClient
from automed.execution.nodes import Node, count_worker_slots
from automed.execution.remote_worker import RemoteWorker
from automed.execution.resources import ClusterResources, WorkerAllocation
from automed.execution.worker_task import WorkerTask


class RayExecutor(Executor):
    """Runs every job on a worker, so the driver can be on a head node without a GPU."""

    def __init__(self, options: SearchConfig, scratch_directory: Path) -> None:
        nodes = capacity.list_potential_nodes()
        resources = ClusterResources.from_nodes(nodes, options, "The cluster")
        self._scratch_directory = scratch_directory
        self._file_server = FileServerClient.start_server()

        gpus_per_worker = int(resources.single_worker.gpus_per_worker)
        self._worker, start_time = RemoteWorker(gpus_per_worker), time.time()
        has_live_node = count_worker_slots(self.list_live_nodes(), 1, gpus_per_worker) > 0
        self._worker.start_actor()
        self.startup_wait_seconds = 0 if has_live_node else time.time() - start_time
        super().__init__(resources)
        gpu_text = f" and {resources.gpus} GPUs" if resources.gpus else ""
        logger.info(f"Cluster: {resources.cores} cores{gpu_text} on {len(resources.nodes)} nodes")

    def run_job[Event](
        self,
        job: Job[Event],
        workers: WorkerAllocation,
        name: str,
        retry_policy: RetryPolicy | None = None,
    ) -> Generator[Event, None, None]:
        task = WorkerTask(job, workers, name, self._file_server)
        return stream_with_retries(partial(self._run_task, task), retry_policy)

    def run_trials[Event](
        self, controller: TrialController[Event], workers: WorkerAllocation
    ) -> None:
        from automed.execution.ray_tune import run_tune_trials  # slow, and not always needed

        self._worker.kill_actor()  # frees its resources
        monitor = capacity.CapacityMonitor(
            workers.cpus_per_worker,
            workers.gpus_per_worker,
            workers.world_size,
            workers.concurrency,
        )
        with closing(monitor):
            run_tune_trials(
                controller, workers, self._scratch_directory, self._file_server, monitor
            )

    def list_live_nodes(self) -> list[Node]:
        return capacity.list_live_nodes()

    def _run_task[Event](self, task: WorkerTask[Event]) -> Generator[Event, None, None]:
        if task.workers.world_size == 1:
            return self._worker.stream_events(task)
        self._worker.kill_actor()  # frees its resources
        return task.run_distributed()
