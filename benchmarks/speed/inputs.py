"""Checks that a timed search meets its time limit on inputs that automed was not tuned for."""

import sys
from collections.abc import Iterator

from benchmarks.generated_images import generate_images
from benchmarks.speed.measurement import BenchmarkContext, Result, build_automed_command

_PYTHON_API_PROGRAM = """
import sys, automed
print(automed.search(data=sys.argv[1], time="1m").model_dump_json())
"""
# (name, time limit, image count, (width, height), class count)
_GENERATED_INPUTS = [
    ("300 JPEGs of 4000 x 3000", "1m", 300, (4000, 3000), 4),
    ("10,000 images in 100 classes", "1m", 10_000, (128, 96), 100),
    ("100,000 images", "2m", 100_000, (128, 96), 4),
]


def benchmark_unusual_inputs(context: BenchmarkContext) -> Iterator[Result]:
    """Yield the duration of a search on each generated input, and through the Python API."""
    for name, time_limit, image_count, image_size, class_count in _GENERATED_INPUTS:
        if context.name_filter in name:
            directory = context.create_unique_path()
            generate_images(context.source, directory, image_count, image_size, class_count)
            command = build_automed_command(
                "search", "--data", directory, "--time", time_limit, "--json"
            )
            yield _measure_search(context, f"`search --time {time_limit}`, {name}", command)
    name = 'Python\'s `search(time="1m")`'
    if context.name_filter in name:
        command = [sys.executable, "-c", _PYTHON_API_PROGRAM, str(context.source)]
        yield _measure_search(context, name, command)


def _measure_search(context: BenchmarkContext, workload: str, command: list[str]) -> Result:
    runs = [context.run_command(command, empty_cache=True) for _ in range(context.repeat_count)]
    trial_count = min(summary["trials"]["complete"] for _, summary in runs)
    durations = [seconds for seconds, _ in runs]
    return Result(workload, durations, note=f"Completed trials: {trial_count}")
