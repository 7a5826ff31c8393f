"""Measures the time that commands spend outside training."""

import re
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.speed.baselines.search import count_cores
from benchmarks.speed.measurement import BenchmarkContext, Result, build_automed_command

# A stack sample counts as utilisation if it matches the first pattern and not the second.
_TRAINING_STACK_PATTERN = re.compile(r"training/(loop|linear_probe|inference)\.py")
_SETUP_STACK_PATTERN = re.compile(r"measure_throughput|create_network|_predict_seconds|importlib")
_POLL_INTERVAL_SECONDS = 0.05
# (subcommand, space)
_STARTUP_CASES = (
    ("search", "auto"),
    ("search", "timm_finetune"),
    ("search", "effpcnet_placement"),
    ("train", "auto"),
)


def benchmark_startup(context: BenchmarkContext) -> Iterator[Result]:
    """Yield the time from the start of a command to its first training step."""
    for subcommand, space in _STARTUP_CASES:
        measure = partial(_measure_startup_seconds, context, subcommand, space)
        measure()  # fills the image cache
        workload = f"Start to first step, `{subcommand} --space {space}`"
        yield Result(workload, context.repeat_measurement(measure))


def _measure_startup_seconds(context: BenchmarkContext, subcommand: str, space: str) -> float:
    """Detect the first step by its checkpoint file, with a checkpoint interval of zero.

    `search --space auto` starts with a linear probe, which has no steps. Its start is detected by
    its trial record instead.
    """
    run_name = uuid.uuid4().hex
    starts_with_probe = (subcommand, space) == ("search", "auto")
    run_directory = context.storage_directory / run_name
    watched_directory = run_directory / ("trials" if starts_with_probe else "checkpoints")
    arguments = ["--space", space, "--data", context.image_directory, "--time", "5m"]
    command = build_automed_command(subcommand, *arguments, "--name", run_name)
    environment = context.create_environment() | {"AUTOMED_CHECKPOINT_SECONDS": "0"}
    start_time = time.perf_counter()
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        while not any(watched_directory.glob("*")):
            if process.poll() is not None:
                sys.exit(f"`{subcommand} --space {space}` exited before its first training step.")
            time.sleep(_POLL_INTERVAL_SECONDS)
        elapsed_seconds = time.perf_counter() - start_time
        process.send_signal(signal.SIGTERM)
    return elapsed_seconds


def benchmark_cpu_utilization(context: BenchmarkContext) -> Iterator[Result]:
    """Yield the percentage of core time that a search spends on training and prediction."""
    for space in ("auto", "timm_finetune"):
        if context.name_filter in space:
            percentages = context.repeat_measurement(partial(_measure_utilization, context, space))
            yield Result(f"CPU utilisation in 5 minutes of `{space}`", percentages, unit="%")


def _measure_utilization(context: BenchmarkContext, space: str) -> float:
    """Sum the sampled stacks. A Ray worker counts as one core, and the driver as all cores."""
    stacks_file = context.create_unique_path()
    environment = context.create_environment() | {
        "PYTHONPATH": str(Path(__file__).with_name("sampler")),
        "STACKS_FILE": str(stacks_file),
    }
    command = build_automed_command(
        "search", "--space", space, "--data", context.image_directory, "--time", "5m"
    )
    start_time = time.perf_counter()
    subprocess.run(command, env=environment, stdout=sys.stderr, check=True)
    elapsed_seconds = time.perf_counter() - start_time
    core_count, used_core_seconds = count_cores(), 0.0
    for line in stacks_file.read_text().splitlines():
        stack, _, seconds = line.rpartition(" ")
        if _TRAINING_STACK_PATTERN.search(stack) and not _SETUP_STACK_PATTERN.search(stack):
            is_driver = "automed/__main__.py" in stack
            used_core_seconds += float(seconds) * (core_count if is_driver else 1)
    return 100 * used_core_seconds / (core_count * elapsed_seconds)


def benchmark_commands(context: BenchmarkContext) -> Iterator[Result]:
    """Yield the duration of the commands that do not train, on a run of Eff-PCNet at 224 px."""
    arguments = ["--space", "effpcnet_placement", "--set", "epochs=0.2", "--set", "resolution=224"]
    context.run_command(build_automed_command("train", *arguments, "--json"))
    for command_line in ("export best --overwrite", "report", "runs", "show", "spaces"):
        command = build_automed_command(*command_line.split(), "--json")
        durations = context.repeat_measurement(partial(context.time_command, command))
        yield Result(f"`{command_line.removesuffix(' --overwrite')}`, Eff-PCNet", durations)
