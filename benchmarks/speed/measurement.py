"""What all speed benchmarks use: alternating measurements, subprocesses and result rows."""

import json
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean, median
from typing import ClassVar


@dataclass
class Result:
    """One table row. Each list has one value per repeat, in `unit`."""

    COLUMN_NAMES: ClassVar = ("Workload", "automed", "Baseline", "Ratio", "Note")

    workload: str
    automed_values: Sequence[float]
    baseline_values: Sequence[float] = ()
    unit: str = "s"
    note: str = ""

    def format_row(self) -> list[str]:
        """Return the text of each column. The ratio is baseline / automed, within each repeat."""
        if not self.baseline_values:
            automed_text = _format_median_and_range(self.automed_values, self.unit)
            return [self.workload, automed_text, "", "", self.note]
        ratios = [
            baseline / automed
            for automed, baseline in zip(self.automed_values, self.baseline_values, strict=True)
        ]
        return [
            self.workload,
            f"{_format_number(median(self.automed_values))} {self.unit}",
            f"{_format_number(median(self.baseline_values))} {self.unit}",
            _format_median_and_range(ratios),
            self.note,
        ]


def _format_median_and_range(values: Sequence[float], unit: str = "") -> str:
    text = f"{_format_number(median(values))} {unit}".rstrip()
    if len(values) > 1:
        text += f" ({_format_number(min(values))} to {_format_number(max(values))})"
    return text


def _format_number(value: float) -> str:
    """Format `value` with three significant digits and thousands separators."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,g}"


def compute_geometric_mean(workload: str, results: Sequence[Result]) -> Result:
    """Return a row named after `workload`, with the geometric mean of `results` in each repeat."""
    automed_repeats = zip(*(result.automed_values for result in results), strict=True)
    baseline_repeats = zip(*(result.baseline_values for result in results), strict=True)
    return Result(
        f"{workload}, geometric mean",
        [geometric_mean(values) for values in automed_repeats],
        [geometric_mean(values) for values in baseline_repeats],
        results[0].unit,
    )


@dataclass
class BenchmarkContext:
    """The temporary directory of a benchmark session, and its --data, --repeats and --only."""

    scratch_directory: Path
    data_option: Path | None
    repeat_count: int
    name_filter: str

    @property
    def source(self) -> Path:
        """The value of --data. Exits if the option is missing."""
        if self.data_option is None:
            sys.exit("This benchmark needs --data.")
        return self.data_option

    @property
    def storage_directory(self) -> Path:
        """The run storage of all automed commands in this session."""
        return self.scratch_directory / "runs"

    @cached_property
    def image_directory(self) -> Path:
        """Links to the source's images in a SPLIT/CLASS layout, which the baselines can read."""
        from automed.data.dataset import load_dataset
        from automed.data.readers import read_source

        directory = self.scratch_directory / "images"
        dataset = load_dataset(read_source(self.source), seed=0)
        for index, (record, split) in enumerate(zip(dataset.records, dataset.splits, strict=True)):
            assert isinstance(record.image, Path), "--data must consist of image files."
            link = directory / split / record.label / f"{index}{record.image.suffix}"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(record.image)
        return directory

    def create_unique_path(self) -> Path:
        """Return a path in `scratch_directory` that does not exist yet."""
        return self.scratch_directory / uuid.uuid4().hex

    def repeat_measurement(self, measure: Callable[[], float]) -> list[float]:
        """Return the results of `repeat_count` calls of `measure`."""
        return [measure() for _ in range(self.repeat_count)]

    def measure_alternately(
        self, measure_automed: Callable[[], float], measure_baseline: Callable[[], float]
    ) -> tuple[list[float], list[float]]:
        """Return `repeat_count` results of each function. Their order is swapped every repeat."""
        automed_values, baseline_values = [], []
        order = [(measure_automed, automed_values), (measure_baseline, baseline_values)]
        for _ in range(self.repeat_count):
            for measure, values in order:
                values.append(measure())
            order.reverse()
        return automed_values, baseline_values

    def create_environment(self, empty_cache: bool = False) -> dict[str, str]:
        """Return a command's environment, with the session's image cache or a new, empty one."""
        cache = self.create_unique_path() if empty_cache else self.scratch_directory / "cache"
        return os.environ | {
            "AUTOMED_CACHE": str(cache),
            "AUTOMED_STORAGE": str(self.storage_directory),
        }

    def run_command(self, command: list[str], empty_cache: bool = False) -> tuple[float, dict]:
        """Return the duration of `command` in seconds, and its JSON output. Exits on failure."""
        environment = self.create_environment(empty_cache)
        start_time = time.perf_counter()
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        if process.returncode:
            sys.exit(process.stderr)
        return time.perf_counter() - start_time, json.loads(process.stdout or "{}")

    def time_command(self, command: list[str]) -> float:
        """Return the duration of `command` in seconds."""
        seconds, _ = self.run_command(command)
        return seconds


def build_automed_command(*arguments: object) -> list[str]:
    """Return the command line of `automed *arguments`."""
    return [sys.executable, "-m", "automed", *map(str, arguments)]


def build_baseline_command(module_name: str, *arguments: object) -> list[str]:
    """Return the command line that runs the module `module_name` of `baselines`."""
    return [sys.executable, "-m", f"benchmarks.speed.baselines.{module_name}", *map(str, arguments)]


def call_in_subprocess[T](function: Callable[[], T], start_method: str = "fork") -> T:
    """Call `function` in a new process, so that it inherits no thread pool or allocator state."""
    with ProcessPoolExecutor(1, get_context(start_method)) as executor:
        return executor.submit(function).result()
