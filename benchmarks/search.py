"""Runs a timed search through the CLI, once per seed, and prints a Markdown table.

python benchmarks/search.py path/to/breastmnist.npz --time 5m --seeds 0 1 2
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from statistics import fmean, stdev

import psutil
from tables import print_header, print_row

_MEMORY_SAMPLE_INTERVAL_SECONDS = 2


def measure_memory(root_process: psutil.Process) -> tuple[int, int]:
    """Return the PSS and the RSS of a process tree, in bytes.

    PSS counts each shared page once, and RSS counts it in every process.
    """
    pss_bytes = rss_bytes = 0
    with suppress(psutil.Error):
        for process in (root_process, *root_process.children(recursive=True)):
            with suppress(psutil.Error):
                memory = process.memory_full_info()
                pss_bytes += getattr(memory, "pss", memory.uss)
                rss_bytes += memory.rss
    return pss_bytes, rss_bytes


def measure_run(arguments: list[str]) -> dict[str, float]:
    """Run `automed *arguments` in temporary storage. Return its measurements by column name."""
    with tempfile.TemporaryDirectory() as storage, tempfile.TemporaryFile() as output:
        command = [sys.executable, "-m", "automed", *arguments, "--storage", storage]
        memory_samples = [(0, 0)]
        start_time = time.perf_counter()
        process = psutil.Popen([*command, "--json"], stdout=output)
        while process.poll() is None:
            memory_samples.append(measure_memory(process))
            with suppress(psutil.TimeoutExpired):
                process.wait(_MEMORY_SAMPLE_INTERVAL_SECONDS)
        elapsed_seconds = time.perf_counter() - start_time
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        run = json.load(output)
    return {
        "complete trials": run["trials"]["complete"],
        "val AUC": run["best"]["val"]["auc"],
        "test AUC": run["test"]["auc"],
        "test accuracy": run["test"]["accuracy"],
        "parameters, M": run["best"]["parameters"] / 1e6,
        "seconds": elapsed_seconds,
        "peak PSS, GB": max(pss_bytes for pss_bytes, _ in memory_samples) / 1e9,
        "peak RSS, GB": max(rss_bytes for _, rss_bytes in memory_samples) / 1e9,
    }


def main() -> None:
    """Print one row per seed, then the mean and standard deviation."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--space", default="effpcnet_placement")
    parser.add_argument("--time", default="5m")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()

    arguments = ["search", "--space", options.space, "--data", options.data, "--time", options.time]
    results = []
    for seed in options.seeds:
        result = measure_run([*arguments, "--seed", str(seed)])
        if not results:
            print_header("seed", *result)
        results.append(result)
        print_row(str(seed), *(f"{value:.3g}" for value in result.values()))
    if len(results) > 1:
        columns = zip(*(result.values() for result in results), strict=True)
        print_row(
            "mean ± sd", *(f"{fmean(values):.3g} ± {stdev(values):.2g}" for values in columns)
        )


if __name__ == "__main__":
    main()
