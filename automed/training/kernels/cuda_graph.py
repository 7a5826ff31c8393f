"""Replaying a training step as one CUDA graph.

At these batch sizes a GPU finishes each kernel long before Python has launched the next.
"""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

StepFunction = Callable[[Tensor, Tensor], Tensor]  # maps pixels and labels to the loss

EAGER_STEPS = 2  # before a capture: they select kernels, and create the optimizer's state


class StepGraph:
    """Takes one real step per call. The step function and the batch shape must not change.

    It keeps no reference to the step function: without that cycle, the graph's memory is freed as
    soon as its owner is.
    """

    def __init__(self, generator: torch.Generator) -> None:
        self._generator = generator
        self._call_count = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._replay_event = torch.cuda.Event()

    @property
    def has_memory_pool(self) -> bool:
        """Whether a capture has begun, which allocates a private memory pool."""
        return self._call_count > EAGER_STEPS and self._can_capture

    def __call__(self, step: StepFunction, pixels: Tensor, labels: Tensor) -> Tensor:
        self._call_count += 1
        if self._call_count == EAGER_STEPS:
            return self._detect_synchronization(step, pixels, labels)
        if self._call_count == EAGER_STEPS + 1 and self._can_capture:
            self._capture_graph(step, pixels, labels)
        if self._graph is None:
            return step(pixels, labels)
        self._replay_event.synchronize()  # keeps the host's clock in step with the GPU
        self._pixels.copy_(pixels)
        self._labels.copy_(labels)
        self._graph.replay()
        self._replay_event.record()
        return self._loss.clone()

    def _detect_synchronization(self, step: StepFunction, pixels: Tensor, labels: Tensor) -> Tensor:
        """Take an eager step. A model that synchronizes with the GPU cannot be captured."""
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                loss = step(pixels, labels)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        self._can_capture = not any(
            "called a synchronizing" in str(warning.message) for warning in caught
        )
        return loss

    def _capture_graph(self, step: StepFunction, pixels: Tensor, labels: Tensor) -> None:
        self._pixels, self._labels = pixels.clone(), labels.clone()
        graph = torch.cuda.CUDAGraph()
        graph.register_generator_state(self._generator)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            self._loss = step(self._pixels, self._labels)
        self._graph = graph
