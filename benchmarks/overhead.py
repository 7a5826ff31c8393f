"""Runs many trials with almost no training, and prints their cost in time, memory and disk space.

python benchmarks/overhead.py --trials 500 [--storage s3://BUCKET/PREFIX]

The overhead is a worker's time per trial, minus the time that the trial spends building, training
and validating its model.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import psutil
from tables import print_header, print_row

import automed

_SPACE_YAML = """
family: timm
settings:
  backbone: test_resnet
  pretrained: false
  resolution: 32
  batch_size: 2
  epochs: 0.001
  precision: fp32
  lr: {log_uniform: [1e-4, 2e-2]}
"""
_AUTOMED_COMMAND = (sys.executable, "-m", "automed")
_ROW_COUNT = 5
_DISK_BLOCK_BYTES = 512  # the unit of `st_blocks`


class Snapshot(NamedTuple):
    """The search's cumulative resource use when `trial_count` trials had finished."""

    trial_count: int
    timestamp: float
    driver_cpu_seconds: float
    driver_rss_megabytes: float
    run_megabytes: float
    ray_megabytes: float


class SearchTrace(NamedTuple):
    """What `trace_search` observed. `trial_ids` is in order of completion."""

    worker_count: int
    trial_ids: list[int]
    snapshots: list[Snapshot]


def measure_disk_megabytes(directory: Path) -> float:
    """Return the disk space used by `directory`, ignoring files that are deleted meanwhile."""
    total_bytes = 0
    for file in directory.rglob("*"):
        with suppress(OSError):
            total_bytes += file.lstat().st_blocks * _DISK_BLOCK_BYTES
    return total_bytes / 1e6


def trace_search(trial_count: int, storage: str, scratch_directory: Path) -> SearchTrace:
    """Run a search of `trial_count` trials, and take snapshots as its log reports them."""
    space_file = scratch_directory / "space.yaml"
    space_file.write_text(_SPACE_YAML)
    command = [*_AUTOMED_COMMAND, "search", "--space", str(space_file)]
    command += ["--trials", str(trial_count), "--storage", storage]
    driver = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    worker_count, ray_directory, trial_ids, snapshots = 0, None, [], []
    for line in driver.stderr:
        if match := re.search(r"(\d+) at a time", line):
            worker_count = int(match[1])
        elif match := re.search(r"token in (.*)/token", line):
            ray_directory = Path(match[1])
        elif match := re.match(r"trial (\d+)", line):
            assert worker_count and ray_directory, "The log has no plan or no dashboard line."
            trial_ids.append(int(match[1]))
            # The first snapshot follows two trials per worker, to exclude the workers' start-up.
            is_warm_up_end = len(trial_ids) == 2 * worker_count
            if is_warm_up_end or len(trial_ids) % (trial_count // _ROW_COUNT) == 0:
                cpu_times = driver.cpu_times()
                snapshots.append(
                    Snapshot(
                        trial_count=len(trial_ids),
                        timestamp=time.time(),
                        driver_cpu_seconds=cpu_times.user + cpu_times.system,
                        driver_rss_megabytes=driver.memory_info().rss / 1e6,
                        run_megabytes=measure_disk_megabytes(scratch_directory),
                        ray_megabytes=measure_disk_megabytes(ray_directory),
                    )
                )
    assert driver.wait() == 0, "The search failed."
    return SearchTrace(worker_count, trial_ids, snapshots)


def print_costs(trace: SearchTrace, seconds_by_trial: dict[int, float]) -> None:
    """Print the costs between consecutive snapshots. Times are per trial."""
    print_header(
        *("trials", "trial, s", "overhead, s", "driver CPU, s"),
        *("driver RSS, MB", "run directory, MB", "Ray's files, MB"),
    )
    for start, end in pairwise(trace.snapshots):
        trial_ids = trace.trial_ids[start.trial_count : end.trial_count]
        trial_seconds = fmean(seconds_by_trial[trial_id] for trial_id in trial_ids)
        worker_seconds = (end.timestamp - start.timestamp) * trace.worker_count / len(trial_ids)
        driver_seconds = (end.driver_cpu_seconds - start.driver_cpu_seconds) / len(trial_ids)
        durations = trial_seconds, worker_seconds - trial_seconds, driver_seconds
        sizes = end.driver_rss_megabytes, end.run_megabytes, end.ray_megabytes
        print_row(
            f"{start.trial_count + 1} to {end.trial_count}",
            *(f"{seconds:.3f}" for seconds in durations),
            *(f"{megabytes:.1f}" for megabytes in sizes),
        )


def main() -> None:
    """Run the search, time `automed report` on it, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--storage")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch_directory:
        storage = options.storage or scratch_directory
        trace = trace_search(options.trials, storage, Path(scratch_directory))
        start_time = time.time()
        report_command = [*_AUTOMED_COMMAND, "report", "--storage", storage]
        subprocess.run(report_command, check=True, stdout=sys.stderr)
        print(f"automed report: {time.time() - start_time:.1f} s\n")
        print_costs(trace, {row.trial: row.seconds for row in automed.show(storage=storage).table})


if __name__ == "__main__":
    main()
