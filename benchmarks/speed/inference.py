"""Times the exported ONNX models and the `predict` command."""

import csv
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import torch

from automed.bundle.predictor import OnnxModel
from automed.exporting.onnx_export import write_onnx
from automed.models.network import Network
from automed.models.reparameterize import reparameterize
from benchmarks.speed.measurement import (
    BenchmarkContext,
    Result,
    build_automed_command,
    build_baseline_command,
    call_in_subprocess,
    compute_geometric_mean,
)
from benchmarks.speed.models import CLASS_COUNT, ModelCase, iterate_cases

_BATCH_SIZES = (1, 64)
_JPEG_COUNT = 2000
_MIN_MEASUREMENT_SECONDS = 0.5
_TRAINING_IMAGES_PER_CLASS = 20
_MEMORY_SAMPLE_INTERVAL_SECONDS = 0.05


def benchmark_exported_models(context: BenchmarkContext) -> Iterator[Result]:
    """Yield each exported model's latency in ONNX Runtime, against the unfused PyTorch model."""
    results_by_batch_size: dict[int, list[Result]] = {size: [] for size in _BATCH_SIZES}
    onnx_file = context.scratch_directory / "model.onnx"
    for large_inputs in (False, True):
        for case in iterate_cases(large_inputs, context.name_filter):
            call_in_subprocess(partial(_export_model, case, onnx_file))
            for batch_size, results in results_by_batch_size.items():
                shape = (batch_size, case.resolution, case.resolution, 3)
                pixels = np.random.randint(256, size=shape, dtype=np.uint8)
                latencies = context.measure_alternately(
                    partial(call_in_subprocess, partial(_time_onnx_model, onnx_file, pixels)),
                    partial(call_in_subprocess, partial(_time_eager_model, case, pixels)),
                )
                results.append(
                    Result(f"Exported {case.name}, batch {batch_size}", *latencies, "ms")
                )
                yield results[-1]
    for batch_size, results in results_by_batch_size.items():
        yield compute_geometric_mean(f"Exported, batch {batch_size}", results)


def _export_model(case: ModelCase, onnx_file: Path) -> None:
    network = reparameterize(Network(case.config, CLASS_COUNT, case.resolution))
    write_onnx(network, (case.resolution, case.resolution, 3), [], onnx_file)


def _time_onnx_model(onnx_file: Path, pixels: np.ndarray) -> float:
    return _measure_median_milliseconds(partial(OnnxModel(onnx_file), pixels))


@torch.inference_mode()
def _time_eager_model(case: ModelCase, pixels: np.ndarray) -> float:
    model = case.config.build(CLASS_COUNT, case.resolution, load_weights=False).eval()
    images = torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous()
    return _measure_median_milliseconds(lambda: model((images / 255 - 0.5) / 0.25).softmax(dim=1))


def _measure_median_milliseconds(function: Callable[[], object]) -> float:
    function()  # warm-up
    timestamps = [time.perf_counter()]
    while timestamps[-1] - timestamps[0] < _MIN_MEASUREMENT_SECONDS:
        function()
        timestamps.append(time.perf_counter())
    return 1000 * median(np.diff(timestamps))


def benchmark_predict_command(context: BenchmarkContext) -> Iterator[Result]:
    """Yield the duration of `automed predict` against a timm script, and its peak memory."""
    directories = {count: _link_images(context, count) for count in (_JPEG_COUNT, 10 * _JPEG_COUNT)}
    image_directory = directories[_JPEG_COUNT]
    automed_csv = context.scratch_directory / "automed.csv"
    baseline_csv = context.scratch_directory / "baseline.csv"
    for resolution in (224, 64):
        bundle, weights_file = _train_resnet(context, resolution)
        automed_command = build_automed_command(
            "predict", bundle, image_directory, "--out", automed_csv
        )
        baseline_command = build_baseline_command(
            "predict", weights_file, resolution, image_directory, baseline_csv
        )
        durations = context.measure_alternately(
            partial(context.time_command, automed_command),
            partial(context.time_command, baseline_command),
        )
        correlation = _compute_log_odds_correlation(automed_csv, baseline_csv)
        yield Result(
            f"`predict`, {_JPEG_COUNT:,} JPEGs, ResNet-18 at {resolution} px",
            *durations,
            note=f"Correlation of log-odds: {correlation:.3f}",
        )
        if resolution == 224:
            image_file = next(image_directory.iterdir())
            command = build_automed_command("predict", bundle, image_file, "--json")
            durations = context.repeat_measurement(partial(context.time_command, command))
            yield Result("`predict`, one image", durations)
    for image_count, directory in directories.items():
        command = build_automed_command("predict", bundle, directory, "--out", automed_csv)
        peak_megabytes = _measure_peak_megabytes(command)
        yield Result(
            f"`predict`, peak memory for {image_count:,} JPEGs", [peak_megabytes], unit="MB"
        )


def _link_images(context: BenchmarkContext, image_count: int) -> Path:
    """Return a new directory with `image_count` links, which cycle through the source's images."""
    directory = context.create_unique_path()
    directory.mkdir()
    files = sorted(context.image_directory.glob("*/*/*"))
    for index, file in enumerate(islice(cycle(files), image_count)):
        (directory / f"{index:07}{file.suffix}").symlink_to(file.resolve())
    return directory


def _train_resnet(context: BenchmarkContext, resolution: int) -> tuple[Path, Path]:
    """Train ResNet-18 briefly. Return its bundle, and the file with its unfused weights."""
    data_directory = context.create_unique_path()
    for class_directory in (context.image_directory / "train").iterdir():
        (data_directory / class_directory.name).mkdir(parents=True)
        for file in sorted(class_directory.iterdir())[:_TRAINING_IMAGES_PER_CLASS]:
            (data_directory / class_directory.name / file.name).symlink_to(file.resolve())
    arguments = ["--space", "timm_finetune", "--data", data_directory]
    arguments += ["--set", f"resolution={resolution}", "--set", "epochs=1"]
    _, summary = context.run_command(build_automed_command("train", *arguments, "--json"))
    bundle = context.create_unique_path()
    context.run_command(build_automed_command("export", "best", "--to", bundle, "--json"))
    return bundle, Path(summary["folder"], "weights", "trial1.safetensors")


def _compute_log_odds_correlation(automed_csv: Path, baseline_csv: Path) -> float:
    """Correlate the log-odds of the first two classes, which calibration only scales and shifts."""
    with (
        automed_csv.open(newline="") as automed_file,
        baseline_csv.open(newline="") as baseline_file,
    ):
        # automed's table has a header row and a prediction column. The baseline's has neither.
        automed_probabilities = [row[2:4] for row in csv.reader(automed_file)][1:]
        baseline_probabilities = [row[1:3] for row in csv.reader(baseline_file)]
    automed_log_odds, baseline_log_odds = (
        np.diff(np.log(np.array(probabilities, float)))[:, 0]
        for probabilities in (automed_probabilities, baseline_probabilities)
    )
    return np.corrcoef(automed_log_odds, baseline_log_odds)[0, 1]


def _measure_peak_megabytes(command: list[str]) -> float:
    process = psutil.Popen(command, stderr=subprocess.DEVNULL)
    peak_bytes = 0
    while process.poll() is None:
        peak_bytes = max(peak_bytes, process.memory_info().rss)
        time.sleep(_MEMORY_SAMPLE_INTERVAL_SECONDS)
    return peak_bytes / 1e6
