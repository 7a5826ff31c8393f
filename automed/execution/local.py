"""The executor for the local machine."""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import joblib
import psutil
import torch

from automed.core.config import SearchConfig
from automed.core.console import logger
from automed.execution.base import Executor, Job, RetryPolicy, TrialController, stream_with_retries
from automed.execution.local_cluster import ClusterInfo, LocalRayCluster
from automed.execution.nodes import Node
from automed.execution.resources import ClusterResources, WorkerAllocation
from automed.execution.worker_task import WorkerTask


class LocalExecutor(Executor):
    """Runs single jobs in this process. Ray is up only for concurrent or distributed jobs."""

    def __init__(self, options: SearchConfig) -> None:
        self._prestarted_cluster: LocalRayCluster | None = None
        memory, core_count = psutil.virtual_memory(), joblib.cpu_count(only_physical_cores=True)
        node = Node(core_count, torch.cuda.device_count(), memory.total)
        resources = ClusterResources.from_nodes([node], options, "This machine")
        super().__init__(replace(resources, cluster_nodes=(), free_memory=memory.available))

    def run_job[Event](
        self,
        job: Job[Event],
        workers: WorkerAllocation,
        name: str,
        retry_policy: RetryPolicy | None = None,
    ) -> Generator[Event, None, None]:
        task = WorkerTask(job, workers, name)
        return stream_with_retries(partial(self._run_task, task), retry_policy)

    def run_trials[Event](
        self, controller: TrialController[Event], workers: WorkerAllocation
    ) -> None:
        with self._connect_ray() as cluster:
            from automed.execution.ray_tune import run_tune_trials

            run_tune_trials(controller, workers, cluster.scratch_directory)

    def prestart_ray(self) -> None:
        self._prestarted_cluster = self._start_cluster()

    def close(self) -> None:
        """Stop a prestarted cluster that no job used."""
        if self._prestarted_cluster:
            self._prestarted_cluster.close()

    def _run_task[Event](self, task: WorkerTask[Event]) -> Generator[Event, None, None]:
        if task.workers.world_size == 1:
            yield from task()
        else:
            with self._connect_ray():
                yield from task.run_distributed()

    def _start_cluster(self) -> LocalRayCluster:
        return LocalRayCluster(self.resources.cores, self.resources.gpus)

    @contextmanager
    def _connect_ray(self) -> Iterator[ClusterInfo]:
        cluster = self._prestarted_cluster or self._start_cluster()
        self._prestarted_cluster = None
        with cluster.connect_driver(self.log_file) as info:
            logger.info(
                f"Dashboard: {info.dashboard_url} (sign in with the token in {info.token_file})"
            )
            yield info
