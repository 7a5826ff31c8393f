"""Times ingest: reading, validating and splitting a source, and caching its pixels.

python benchmarks/ingest.py first-and-second path/to/HAM10000_metadata.csv
python benchmarks/ingest.py large-jpegs path/to/HAM10000_metadata.csv
python benchmarks/ingest.py scaling path/to/HAM10000_metadata.csv

`large-jpegs` and `scaling` generate their images from the source's. Each measurement runs in a new
process.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from generated_images import generate_images
from tables import print_header, print_row

# Both programs receive the source and the image size as sys.argv[1] and sys.argv[2].
_AUTOMED_PROGRAM = """
from automed.data.dataset import load_dataset
from automed.data.readers import read_source
dataset = load_dataset(read_source(sys.argv[1]), seed=0)
dataset.get_pixel_file(dataset.summary.create_preprocessing(int(sys.argv[2])))
"""
_IMAGE_FOLDER_PROGRAM = """
from torch.utils.data import DataLoader
from torchvision import datasets, transforms
start_time = time.perf_counter()  # the baseline's time excludes its imports
resize = transforms.Compose([transforms.Resize([int(sys.argv[2])] * 2), transforms.PILToTensor()])
for _ in DataLoader(datasets.ImageFolder(sys.argv[1], resize), batch_size=16, num_workers=2):
    pass
"""
_MEASUREMENT_TEMPLATE = """
import re, sys, time
start_time = time.perf_counter()
{program}
peak_kilobytes = re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]
print(time.perf_counter() - start_time, int(peak_kilobytes) / 1024)
"""


class IngestCase(NamedTuple):
    """A Python `program` that reads `source` and resizes its images to `image_size` pixels."""

    program: str
    source: Path
    image_size: int


def measure_case(case: IngestCase, cache_directory: str) -> tuple[float, float]:
    """Run `case` in a new process. Return its duration in seconds and its peak memory in MB."""
    script = _MEASUREMENT_TEMPLATE.format(program=case.program)
    command = [sys.executable, "-c", script, str(case.source), str(case.image_size)]
    output = subprocess.check_output(command, env=os.environ | {"AUTOMED_CACHE": cache_directory})
    seconds, peak_megabytes = map(float, output.split())
    return seconds, peak_megabytes


def compare_cases(cases: dict[str, IngestCase], repeat_count: int) -> None:
    """Measure the `cases` in alternation, with an empty and then a filled cache. Print a table."""
    results: dict[str, list[tuple[float, float, float]]] = {name: [] for name in cases}
    for _ in range(repeat_count):
        for name, case in cases.items():
            with tempfile.TemporaryDirectory() as cache_directory:
                cold_seconds, peak_megabytes = measure_case(case, cache_directory)
                warm_seconds = cold_seconds  # ImageFolder has no cache
                if case.program == _AUTOMED_PROGRAM:
                    warm_seconds, _ = measure_case(case, cache_directory)
            results[name].append((cold_seconds, warm_seconds, peak_megabytes))
    print_header("", "first ingest, s (min to max)", "second ingest, s", "peak memory, MB")
    for name, repeats in results.items():
        cold_times, warm_times, peak_memories = zip(*repeats, strict=True)
        print_row(
            name,
            f"{median(cold_times):.2f} ({min(cold_times):.2f} to {max(cold_times):.2f})",
            f"{median(warm_times):.2f}",
            f"{median(peak_memories):.0f}",
        )


def create_cases(benchmark: str, source: Path, scratch_directory: Path) -> dict[str, IngestCase]:
    """Return the cases of `benchmark` by name. Generated images go to `scratch_directory`."""
    if benchmark == "first-and-second":
        return {f"at {size} px": IngestCase(_AUTOMED_PROGRAM, source, size) for size in (64, 200)}
    if benchmark == "large-jpegs":
        large_images = generate_images(source, scratch_directory / "large", 200, (4000, 3000))
        return {
            "automed": IngestCase(_AUTOMED_PROGRAM, large_images, 224),
            "ImageFolder": IngestCase(_IMAGE_FOLDER_PROGRAM, large_images, 224),
        }
    images_10k = generate_images(source, scratch_directory / "10k", 10_000, (128, 96))
    images_100k = generate_images(source, scratch_directory / "100k", 100_000, (128, 96))
    return {
        "10,000 images at 32 px": IngestCase(_AUTOMED_PROGRAM, images_10k, 32),
        "10,000 images at 224 px": IngestCase(_AUTOMED_PROGRAM, images_10k, 224),
        "100,000 images at 32 px": IngestCase(_AUTOMED_PROGRAM, images_100k, 32),
    }


def main() -> None:
    """Run the benchmark that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["first-and-second", "large-jpegs", "scaling"])
    parser.add_argument("source", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch_directory:
        cases = create_cases(options.benchmark, options.source, Path(scratch_directory))
        compare_cases(cases, options.repeats)


if __name__ == "__main__":
    main()
