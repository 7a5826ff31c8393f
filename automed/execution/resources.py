"""The resources of a machine or cluster, and their allocation to workers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from automed.core.config import SearchConfig
from automed.core.errors import InputError
from automed.execution.nodes import Node, count_worker_slots
from automed.models.complexity import ModelComplexity
from automed.training.config import TrainingConfig
from automed.training.throughput import Throughput

_DISTRIBUTED_STARTUP_SECONDS = 22
_SCALING_EXPONENT = 0.8  # N ranks are estimated to be N ** _SCALING_EXPONENT times as fast as one
_GPU_FRACTIONS = (0.25, 0.5)
_SMALL_STEP_MACS = 32 * 500e6  # a step of at most this size leaves most of a GPU idle
_LIBRARY_BYTES = 2**30
_USABLE_MEMORY_FRACTION = 0.8


class BatchTooLargeError(InputError):
    """One training step needs more memory than a worker has."""

    short_message = "too large for memory"

    def __init__(self, resolution: int, batch_size: int) -> None:
        super().__init__(
            f"A batch of {batch_size} images at {resolution} px does not fit in memory. "
            "Lower --set batch_size or --set resolution."
        )


@dataclass(frozen=True)
class WorkerAllocation:
    """The number of concurrent jobs, and the resources of each worker process."""

    concurrency: int
    cpus_per_worker: int
    gpus_per_worker: float  # 0, 1 or a fraction
    world_size: int = 1  # worker processes per job
    node_count: int = 1

    @property
    def slowdown(self) -> float:
        """Training time relative to one process with an exclusive GPU. Shared GPUs time-slice."""
        return float(int(1 / (self.gpus_per_worker or 1)) / self.world_size**_SCALING_EXPONENT)

    @property
    def workers_per_node(self) -> float:
        """The number of CPU workers whose cores a sequential stage can use. It is 1 with GPUs."""
        if self.gpus_per_worker:
            return 1
        return max(1, self.concurrency * self.world_size / self.node_count)

    @property
    def startup_seconds(self) -> float:
        """The estimated time to start the workers of one job."""
        return _DISTRIBUTED_STARTUP_SECONDS if self.world_size > 1 else 0

    def scale_throughput(self, throughput: Throughput) -> Throughput:
        """Convert the throughput of one exclusive worker to that of a job in this allocation."""
        return replace(
            throughput,
            train_seconds=throughput.train_seconds * self.slowdown,
            predict_seconds=throughput.predict_seconds * self.slowdown,
            setup_seconds=throughput.setup_seconds + self.startup_seconds,
        )


@dataclass(frozen=True)
class ClusterResources:
    """Totals over the usable nodes. Memory is in bytes."""

    cores: int
    gpus: int
    memory: int
    free_memory: int
    gpu_memory: int = 0  # of one GPU
    cluster_nodes: tuple[Node, ...] = ()  # empty on the local machine
    world_size: int | None = None  # from --workers
    gpu_fraction: float | None = None  # from --gpus

    @classmethod
    def from_nodes(cls, nodes: Sequence[Node], options: SearchConfig, subject: str) -> Self:
        """Sum the nodes that `options` can use. Raise `InputError` if no training fits on them.

        `subject` starts the error message, for example "The cluster".
        """
        uses_gpus = any(node.gpus for node in nodes) if options.gpus is None else options.gpus > 0
        usable_nodes = [
            node if uses_gpus else node._replace(gpus=0)
            for node in nodes
            if node.cores and (node.gpus or not uses_gpus)
        ]
        gpu_fraction = min(options.gpus or 0, 1) or None
        world_size = options.world_size or 1
        if count_worker_slots(usable_nodes, 1, gpu_fraction or uses_gpus) < world_size:
            raise InputError(
                f"{subject} has at most {sum(node.cores for node in nodes)} cores and "
                f"{sum(node.gpus for node in nodes)} GPUs, and one training needs {world_size} "
                f"{'of each' if uses_gpus else 'cores'}. Lower --workers or --gpus."
            )
        memory = sum(node.memory for node in usable_nodes)
        return cls(
            cores=sum(node.cores for node in usable_nodes),
            gpus=sum(node.gpus for node in usable_nodes),
            memory=memory,
            free_memory=memory,
            cluster_nodes=tuple(usable_nodes),
            world_size=options.world_size,
            gpu_fraction=gpu_fraction,
        )

    @property
    def nodes(self) -> tuple[Node, ...]:
        """The cluster's nodes, or the local machine as one node."""
        return self.cluster_nodes or (Node(self.cores, self.gpus, self.memory),)

    @property
    def max_concurrent_trials(self) -> int:
        """The concurrency limit for trials that are too large to share a GPU automatically."""
        gpus_per_worker = self.gpu_fraction or min(self.gpus, 1)
        return count_worker_slots(self.nodes, 1, gpus_per_worker) // (self.world_size or 1)

    @property
    def single_worker(self) -> WorkerAllocation:
        """One process with an exclusive GPU or node."""
        return WorkerAllocation(1, min(node.cores for node in self.nodes), min(self.gpus, 1))

    def allocate_exclusive(
        self,
        training_config: TrainingConfig,
        image_count: int,
        seconds: float,
        live_nodes: Sequence[Node] | None = None,
    ) -> WorkerAllocation:
        """Allocate the only running job. It gets every live GPU if `seconds` repays the startup."""
        world_size = self.world_size or 1
        if not self.world_size and self.gpus and seconds > 4 * _DISTRIBUTED_STARTUP_SECONDS:
            live_gpu_count = count_worker_slots(
                self.nodes if live_nodes is None else live_nodes, 1, 1
            )
            world_size = min(live_gpu_count, training_config.compute_max_world_size(image_count))
        if world_size > 1:
            return self._allocate_cores(1, world_size, min(self.gpus, 1))
        return self.single_worker

    def allocate_workers(
        self, trial_count: int, complexity: ModelComplexity, resolution: int, batch_size: int
    ) -> WorkerAllocation:
        """Allocate one trial per GPU, or else per core, which outperforms one trial on all."""
        world_size = self.world_size or 1
        # Weights, gradients and two optimizer moments; the outputs of layers and activations.
        float_count = (
            4 * complexity.parameter_count
            + 2 * complexity.activation_count * batch_size / world_size
        )
        worker_bytes = 4 * float_count + _LIBRARY_BYTES
        if not self.gpus and worker_bytes > min(node.memory for node in self.nodes):
            raise BatchTooLargeError(resolution, batch_size)

        gpus_per_worker = self.gpu_fraction or min(self.gpus, 1)
        is_small_step = complexity.macs * batch_size <= _SMALL_STEP_MACS
        if self.gpus and not self.gpu_fraction and world_size == 1 and is_small_step:
            gpus_per_worker = self._select_gpu_fraction(worker_bytes, min(trial_count, self.cores))
        slot_count = count_worker_slots(self.nodes, 1, gpus_per_worker)
        if not gpus_per_worker:
            memory_slot_count = int(_USABLE_MEMORY_FRACTION * self.free_memory // worker_bytes)
            slot_count = min(slot_count, memory_slot_count)
        concurrency = max(1, min(trial_count, slot_count // world_size))
        return self._allocate_cores(concurrency, world_size, gpus_per_worker)

    def _select_gpu_fraction(self, worker_bytes: float, max_worker_count: int) -> float:
        """Return the smallest fraction that holds twice `worker_bytes` and leaves no GPU idle."""
        for fraction in _GPU_FRACTIONS:
            fits_memory = 2 * worker_bytes <= fraction * self.gpu_memory
            if fits_memory and self.gpus / fraction <= max_worker_count:
                return fraction
        return 1

    def _allocate_cores(
        self, concurrency: int, world_size: int, gpus_per_worker: float
    ) -> WorkerAllocation:
        """Give each worker the most cores with which all the workers still fit on the nodes."""
        if concurrency == 1:  # a single job has no reason to share a GPU
            gpus_per_worker = math.ceil(gpus_per_worker)
        worker_count = concurrency * world_size
        cpu_count = max(1, min(self.cores // worker_count, self.single_worker.cpus_per_worker))
        while (
            cpu_count > 1
            and count_worker_slots(self.nodes, cpu_count, gpus_per_worker) < worker_count
        ):
            cpu_count -= 1
        return WorkerAllocation(
            concurrency, cpu_count, gpus_per_worker, world_size, len(self.nodes)
        )
