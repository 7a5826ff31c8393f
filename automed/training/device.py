"""Device selection, process-wide performance settings, and precision autotuning."""

import ctypes
import gc
import itertools
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from automed.training.config import Precision
from automed.training.distributed import SINGLE_PROCESS, DistributedContext
from automed.training.kernels.cuda_graph import EAGER_STEPS

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h

_gpu_fraction = 1.0  # of one GPU, that this process may use
# Tensors that stay on the device between trainings. None marks one that does not fit.
device_tensor_cache: dict[object, torch.Tensor | None] = {}


def get_default_device() -> torch.device:
    """Return CUDA if it is available and this process was allocated a GPU, and else the CPU."""
    return torch.device("cuda" if _gpu_fraction and torch.cuda.is_available() else "cpu")


def get_available_gpu_bytes(device: torch.device) -> float:
    """Return the free GPU memory, limited to this process's fraction of the total."""
    free, total = torch.cuda.mem_get_info(device)
    return min(free, _gpu_fraction * total)


@contextmanager
def configure_training_process(thread_count: int, gpu_fraction: float = 1) -> Iterator[None]:
    """Apply process-wide performance settings, and revert them when the block ends.

    cuDNN's autotuning stays off: it takes longer for each new architecture than a short trial.
    """
    global _gpu_fraction
    previous_thread_count, previous_gpu_fraction = torch.get_num_threads(), _gpu_fraction
    _gpu_fraction = gpu_fraction
    if gpu_fraction < 1 and get_default_device().type == "cuda":
        # This limit is not reverted: only a worker has a fraction, and keeps it until it exits.
        torch.cuda.set_per_process_memory_fraction(gpu_fraction)
    # Vanishing gradients reach the denormal range, where a CPU is many times slower.
    torch.set_flush_denormal(True)
    torch.set_num_threads(thread_count)
    # Otherwise every step returns its activations to the kernel and faults them in again.
    _configure_allocator(max_mapping_count=0, trim_threshold_bytes=2**31 - 1)
    try:
        yield
    finally:
        _configure_allocator(max_mapping_count=2**16, trim_threshold_bytes=2**26)
        torch.set_num_threads(previous_thread_count)
        _gpu_fraction = previous_gpu_fraction
        device_tensor_cache.clear()
        torch.set_flush_denormal(False)
        release_memory()


def release_memory() -> None:
    """Return unused CPU and GPU memory to the operating system."""
    gc.collect()
    torch.cuda.empty_cache()
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def _configure_allocator(max_mapping_count: int, trim_threshold_bytes: int) -> None:
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_MAX, max_mapping_count)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, trim_threshold_bytes)


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    """Return the autocast context for `precision`. It is disabled for fp32."""
    return torch.autocast(device.type, _DTYPES.get(precision), enabled=precision != "fp32")


def get_native_precisions(device: torch.device) -> list[Precision]:
    """Return the precisions that the hardware supports. Emulated bf16 is too slow even to time."""
    if device.type == "cuda":
        return ["fp32", "bf16" if torch.cuda.is_bf16_supported(False) else "fp16"]
    uses_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"  # a setting can disable it
    has_bf16 = uses_avx512 and torch.cpu._is_avx512_bf16_supported()
    return ["fp32", "bf16"] if has_bf16 else ["fp32"]


def read_synchronized_clock(device: torch.device) -> float:
    """Wait for the device's queued work, and return `time.perf_counter()`."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


class PrecisionAutotuner:
    """Alternates the precisions in a training's first steps, and then uses the fastest.

    The timed steps are real training steps. An explicit `precision` is the only candidate.
    """

    def __init__(
        self,
        device: torch.device,
        precision: Precision | None,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        self.device = device
        precisions_by_rank = distributed.all_gather(
            [[precision] if precision else get_native_precisions(device)]
        )
        self.candidates = [
            candidate
            for candidate in precisions_by_rank[0]
            if all(candidate in supported for supported in precisions_by_rank)
        ]
        self.min_step_seconds = dict.fromkeys(self.candidates, float("inf"))
        # The first round includes kernel selection and allocation; on a GPU, another the capture.
        round_count = EAGER_STEPS + 3 if device.type == "cuda" else 3
        self.step_count = round_count * len(self.candidates)
        self._schedule = itertools.islice(itertools.cycle(self.candidates), self.step_count)
        self.total_seconds = dict.fromkeys(self.candidates, 0.0)
        self.is_finished = False

    @property
    def fastest_precision(self) -> Precision:
        """The candidate with the shortest step so far."""
        return min(self.candidates, key=self.min_step_seconds.__getitem__)

    @contextmanager
    def time_step(self) -> Iterator[Precision]:
        """Yield the precision for one step, and time the step if autotuning is not finished."""
        if (precision := next(self._schedule, None)) is None:
            self.is_finished = True
            yield self.fastest_precision
            return
        start_time = read_synchronized_clock(self.device)
        yield precision
        step_seconds = read_synchronized_clock(self.device) - start_time
        self.min_step_seconds[precision] = min(self.min_step_seconds[precision], step_seconds)
        self.total_seconds[precision] += step_seconds
