"""Runs the `auto` space through the CLI, and prints a Markdown table of all saved results.

python benchmarks/auto.py results.json breastmnist.npz derma28.npz --time 1m 5m --seeds 0 1 2

Each run starts with an empty image cache. Its result is saved as soon as it finishes, and a run
with a saved result is not repeated.
"""

import argparse
import json
import os
import shlex
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import fmean, stdev

from search import measure_run
from tables import print_header, print_row

from automed.space.file import read_space


def build_method_arguments(method: str, scratch_directory: Path) -> list[str]:
    """Return automed's arguments for `method`, which is one value of `--ways`."""
    if method == "first guess":
        return ["train"]
    if method == "random":
        # Without initial configurations, Optuna's first ten proposals are random.
        space_file = scratch_directory / "random.yaml"
        space_file.write_text(read_space("auto").text.partition("\nfirst:")[0])
        return ["search", "--space", str(space_file)]
    return ["search", *shlex.split(method.removeprefix("auto"))]


def format_mean(values: Sequence[float]) -> str:
    """Format the mean of `values`, with the standard deviation if there are at least two."""
    return f"{fmean(values):.3f}" + (f" ± {stdev(values):.3f}" if len(values) > 1 else "")


def print_results(results: dict[str, dict[str, float]]) -> None:
    """Print means over seeds. The keys of `results` have the form `DATA | METHOD | TIME#SEED`."""
    results_by_row = defaultdict(list)
    for key, result in results.items():
        results_by_row[key.partition("#")[0]].append(result)
    print_header("data", "method", "time", "seeds", *next(iter(results.values())))
    for row_label, seed_results in results_by_row.items():
        columns = zip(*(result.values() for result in seed_results), strict=True)
        print_row(row_label, str(len(seed_results)), *map(format_mean, columns))


def main() -> None:
    """Run each combination of time, seed, data and method that has no saved result."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON file of saved results")
    parser.add_argument("data", nargs="*")
    parser.add_argument("--time", nargs="+", default=["1m"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument(
        "--ways",
        nargs="+",
        default=["auto"],
        help="the methods to compare: 'auto [OPTIONS]', 'random' (random search) or "
        "'first guess' (the first initial configuration alone)",
    )
    parser.add_argument("--group-pattern", help="as in automed search; applies to every method")
    options = parser.parse_args()
    group_arguments = ["--group-pattern", options.group_pattern] if options.group_pattern else []

    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    combinations = product(options.time, options.seeds, options.data, options.ways)
    for time_limit, seed, source, method in combinations:
        key = f"{Path(source).stem} | {method} | {time_limit}#{seed}"
        if key in results:
            continue
        with tempfile.TemporaryDirectory() as scratch_directory:
            os.environ["AUTOMED_CACHE"] = scratch_directory
            arguments = build_method_arguments(method, Path(scratch_directory))
            arguments += ["--data", source, "--time", time_limit, "--seed", str(seed)]
            results[key] = measure_run([*arguments, *group_arguments])
        options.results.write_text(json.dumps(results, indent=1))
    print_results(results)


if __name__ == "__main__":
    main()
