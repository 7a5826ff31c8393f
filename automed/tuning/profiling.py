"""The measurements that planning depends on, behind an interface that tests can replace."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch

from automed.execution.base import Executor
from automed.execution.resources import BatchTooLargeError
from automed.exporting.latency import measure_untrained_latency
from automed.models.backbones import fetch_weights
from automed.models.base import ModelConfig
from automed.models.complexity import ModelComplexity, compute_model_complexity, count_parameters
from automed.space.space import Candidate
from automed.training.context import WorkerContext
from automed.training.device import get_default_device
from automed.training.loop import create_network
from automed.training.throughput import Throughput, measure_throughput
from automed.tuning.exportability import find_export_error


class Profiler(Protocol):
    """Measures untrained models and downloads their pretrained weights."""

    def count_parameters(self, model: ModelConfig, class_count: int, resolution: int, /) -> int:
        """Return the parameter count, without running the model."""

    def compute_complexity(
        self, model: ModelConfig, class_count: int, resolution: int, /
    ) -> ModelComplexity:
        """Return the parameter, MAC and activation counts for one image."""

    def find_export_error(
        self, model: ModelConfig, class_count: int, resolution: int, /
    ) -> str | None:
        """Return why the model cannot be exported to ONNX, or None."""

    def measure_latency(self, model: ModelConfig, class_count: int, resolution: int, /) -> float:
        """Return the seconds in which the exported model predicts one image."""

    def download_weights(self, model: ModelConfig) -> float:
        """Cache the pretrained weights, if any. Return the elapsed seconds."""

    def measure_throughput(
        self, candidate: Candidate, class_count: int, resolution: int, batch_size: int, cpus: int
    ) -> Throughput:
        """Time one worker that has `cpus` threads and, if GPUs are used, a whole GPU."""


@dataclass
class ExecutorProfiler:
    """A `Profiler` that times models on the workers of `executor`."""

    executor: Executor

    count_parameters = staticmethod(count_parameters)
    compute_complexity = staticmethod(compute_model_complexity)
    find_export_error = staticmethod(find_export_error)
    measure_latency = staticmethod(measure_untrained_latency)

    def download_weights(self, model: ModelConfig) -> float:
        start_time = time.monotonic()
        if model.pretrained and model.backbone_name:
            fetch_weights(model.backbone_name)
        return time.monotonic() - start_time

    def measure_throughput(
        self, candidate: Candidate, class_count: int, resolution: int, batch_size: int, cpus: int
    ) -> Throughput:
        function = partial(_measure_on_worker, candidate, class_count, resolution, batch_size)
        try:
            return self.executor.call_function(function, cpus)
        except torch.OutOfMemoryError:
            raise BatchTooLargeError(resolution, batch_size) from None


def _measure_on_worker(
    candidate: Candidate, class_count: int, resolution: int, batch_size: int, context: WorkerContext
) -> Throughput:
    device = get_default_device()
    network = create_network(candidate.model, class_count, resolution, device, 0, context=context)
    return measure_throughput(network, candidate.training_config, batch_size)
