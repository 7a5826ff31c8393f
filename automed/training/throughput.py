"""Measurement of a model's training and prediction speed on this device."""

from dataclasses import dataclass

import torch

from automed.models.network import Network
from automed.training.config import Precision, TrainingConfig
from automed.training.device import read_synchronized_clock
from automed.training.step import TrainingStep

FORWARD_TIME_FRACTION = 1 / 3  # of a training step's time


@dataclass(frozen=True)
class Throughput:
    """A model's speed. Training is in `precision`, the fastest one."""

    precision: Precision
    train_seconds: float  # for one image
    predict_seconds: float  # for one image, in fp32
    setup_seconds: float = 0  # for a GPU to select the kernels of a new architecture


def measure_throughput(
    network: Network, training_config: TrainingConfig, batch_size: int
) -> Throughput:
    """Time real training steps on random pixels, at a learning rate of zero."""
    device, resolution = network.mean.device, network.resolution
    # A few large images saturate a CPU as a whole batch does, in far less time.
    image_count = (
        batch_size if device.type == "cuda" else min(batch_size, max(2, 2**18 // resolution**2))
    )
    pixels = torch.randint(
        256, (image_count, resolution, resolution, 3), dtype=torch.uint8, device=device
    )
    labels = torch.arange(image_count, device=device) % 2
    training_step = TrainingStep(network, training_config, pixels[:2], step_count=1, seed=0)
    for _ in range(training_step.autotuner.step_count):
        training_step(pixels, labels, lr_multiplier=0)
    precision = training_step.autotuner.fastest_precision

    def time_prediction() -> float:
        start_time = read_synchronized_clock(device)
        with torch.no_grad():
            network.eval()(pixels)
        return read_synchronized_clock(device) - start_time

    step_seconds = training_step.autotuner.min_step_seconds[precision]
    predict_seconds, setup_seconds = time_prediction(), 0.0
    if device.type == "cuda":
        # The minimum excludes CUDA's initialization, which is in the first precision's time.
        setup_seconds = predict_seconds + min(training_step.autotuner.total_seconds.values())
        predict_seconds = time_prediction()
    return Throughput(
        precision, step_seconds / image_count, predict_seconds / image_count, setup_seconds
    )
