"""Times training steps, including loading and augmentation. Needs neither Ray nor a data set.

automed and the baseline train the same model on the same decoded images in memory, in batches of
32, with AdamW, gradient clipping, and affine, flip and lighting augmentation of each image.
"""

from collections.abc import Callable, Iterator
from functools import partial

import joblib
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from automed.training.config import TrainingConfig
from automed.training.device import configure_training_process, read_synchronized_clock
from automed.training.image_dataset import ImageDataset, sample_balanced_batches
from automed.training.loop import create_network
from automed.training.step import TrainingStep
from benchmarks.speed.baselines.training import (
    AUGMENTATION_TRANSFORMS,
    BATCH_SIZE,
    NORMALIZATION_TRANSFORMS,
    run_training_step,
)
from benchmarks.speed.measurement import (
    BenchmarkContext,
    Result,
    call_in_subprocess,
    compute_geometric_mean,
)
from benchmarks.speed.models import CLASS_COUNT, ModelCase, iterate_cases

_IMAGE_COUNT = 512
_GPU_STEP_COUNT = 50
_CPU_STEP_COUNT_SMALL_INPUTS = 10
_CPU_STEP_COUNT_LARGE_INPUTS = 2
_MAX_GPU_LOADER_WORKERS = 12


class _AugmentedDataset(Dataset):
    """The baseline's dataset: images in memory, with torchvision's per-image transforms."""

    def __init__(self, images: ImageDataset) -> None:
        self.pixels = torch.from_numpy(images.read_pixels()).permute(0, 3, 1, 2)
        self.transform = v2.Compose([*AUGMENTATION_TRANSFORMS, *NORMALIZATION_TRANSFORMS])

    def __len__(self) -> int:
        return 100 * _IMAGE_COUNT  # long enough that no epoch ends during a measurement

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.transform(self.pixels[index % _IMAGE_COUNT]), index % CLASS_COUNT


def _time_baseline_step(
    case: ModelCase, images: ImageDataset, device: torch.device, step_count: int
) -> float:
    is_gpu = device.type == "cuda"
    memory_format = torch.channels_last if is_gpu else torch.contiguous_format
    model = case.config.build(CLASS_COUNT, case.resolution, load_weights=False)
    model.to(device, memory_format=memory_format)
    optimizer = torch.optim.AdamW(model.parameters(), fused=is_gpu or None)
    # On a CPU, loader processes would compete with the training for cores.
    worker_count = min(_MAX_GPU_LOADER_WORKERS, joblib.cpu_count()) if is_gpu else 0
    dataset = _AugmentedDataset(images)
    batches = iter(
        DataLoader(dataset, BATCH_SIZE, shuffle=True, num_workers=worker_count, pin_memory=is_gpu)
    )

    def run_step() -> None:
        pixels, labels = (tensor.to(device, non_blocking=True) for tensor in next(batches))
        run_training_step(model, optimizer, pixels.to(memory_format=memory_format), labels)

    warm_up_step_count = step_count if is_gpu else 1
    return _measure_step_milliseconds(run_step, device, warm_up_step_count, step_count)


def _time_automed_step(
    case: ModelCase, images: ImageDataset, device: torch.device, step_count: int
) -> float:
    gpu_fraction = 1 if device.type == "cuda" else 0
    with configure_training_process(torch.get_num_threads(), gpu_fraction=gpu_fraction):
        network = create_network(case.config, CLASS_COUNT, case.resolution, device, seed=0)
        batch_indices = sample_balanced_batches(images.labels, BATCH_SIZE, 0, seed=0)
        batches = images.iterate_batches(batch_indices, device)
        sample_pixels, _ = next(batches)
        step = TrainingStep(network, TrainingConfig(), sample_pixels, step_count=1000, seed=0)

        def run_step() -> None:
            pixels, labels = next(batches)
            step(pixels, labels, lr_multiplier=1)

        # The warm-up lasts until the precision has been chosen.
        return _measure_step_milliseconds(run_step, device, step.autotuner.step_count, step_count)


def _measure_step_milliseconds(
    run_step: Callable[[], None], device: torch.device, warm_up_step_count: int, step_count: int
) -> float:
    for _ in range(warm_up_step_count):
        run_step()
    start_time = read_synchronized_clock(device)
    for _ in range(step_count):
        run_step()
    return 1000 * (read_synchronized_clock(device) - start_time) / step_count


def _create_random_images(context: BenchmarkContext, resolution: int) -> ImageDataset:
    pixel_file = context.scratch_directory / f"{resolution}.npy"
    shape = (_IMAGE_COUNT, resolution, resolution, 3)
    np.save(pixel_file, np.random.randint(256, size=shape, dtype=np.uint8))
    indices = np.arange(_IMAGE_COUNT)
    return ImageDataset(pixel_file, indices, indices % CLASS_COUNT)


def _benchmark_steps(context: BenchmarkContext, device: torch.device) -> Iterator[Result]:
    is_gpu = device.type == "cuda"
    start_method = "spawn" if is_gpu else "fork"  # CUDA does not work in a forked process
    for large_inputs in (False, True):
        cpu_step_count = (
            _CPU_STEP_COUNT_LARGE_INPUTS if large_inputs else _CPU_STEP_COUNT_SMALL_INPUTS
        )
        step_count = _GPU_STEP_COUNT if is_gpu else cpu_step_count
        results = []
        for case in iterate_cases(large_inputs, context.name_filter):
            arguments = case, _create_random_images(context, case.resolution), device, step_count
            step_times = context.measure_alternately(
                partial(call_in_subprocess, partial(_time_automed_step, *arguments), start_method),
                partial(call_in_subprocess, partial(_time_baseline_step, *arguments), start_method),
            )
            results.append(Result(f"Training step, {case.name}", *step_times, "ms"))
            yield results[-1]
        if len(results) > 1:
            input_size = "large" if large_inputs else "small"
            yield compute_geometric_mean(f"Training step, {input_size} inputs", results)


def benchmark_cpu_steps(context: BenchmarkContext) -> Iterator[Result]:
    """Yield each model's milliseconds per training step on the CPU, against a plain loop."""
    return _benchmark_steps(context, torch.device("cpu"))


def benchmark_gpu_steps(context: BenchmarkContext) -> Iterator[Result]:
    """Yield each model's milliseconds per training step on the GPU, against a plain loop."""
    return _benchmark_steps(context, torch.device("cuda"))
