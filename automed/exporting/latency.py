"""Measuring the single-image latency of a model in ONNX Runtime."""

import tempfile
import time
from functools import cache, partial
from pathlib import Path
from statistics import median

import numpy as np

from automed.bundle.predictor import OnnxModel
from automed.data.imaging.pixels import Pixels
from automed.models.base import ModelConfig
from automed.models.ensemble import Model
from automed.models.network import Network
from automed.models.reparameterize import reparameterize

_TIMED_RUN_COUNT = 15


def measure_latency(model: Model, input_shape: tuple[int, ...]) -> float:
    """Export `model`, and return its latency in seconds for one (height, width, channels) image."""
    # Imported here because ONNX is slow to import, and few searches limit the latency.
    from automed.exporting.onnx_export import export_onnx

    with tempfile.TemporaryDirectory() as directory:
        onnx_file = Path(directory) / "model.onnx"
        time_graph = partial(measure_onnx_latency, pixels=np.zeros((1, *input_shape), np.uint8))
        return export_onnx(reparameterize(model), input_shape, [], onnx_file, time_graph)


def measure_onnx_latency(onnx_file: Path, pixels: Pixels) -> float:
    """Return the median seconds to predict `pixels` on one thread.

    This is CPU time, so other load on the machine does not inflate it.
    """
    model = OnnxModel(onnx_file, thread_count=1)
    timestamps = [time.thread_time()]
    for _ in range(_TIMED_RUN_COUNT):
        model(pixels)
        timestamps.append(time.thread_time())
    return float(median(np.diff(timestamps)))


@cache
def measure_untrained_latency(config: ModelConfig, class_count: int, resolution: int) -> float:
    """Return the latency in seconds of `config` with random weights, for one RGB image."""
    return measure_latency(Network(config, class_count, resolution), (resolution, resolution, 3))
