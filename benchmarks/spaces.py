"""Runs a timed search, export and predict for each space, and prints a Markdown table.

python benchmarks/spaces.py path/to/derma28.npz cnmp_fusion:3m baselines:10m --storage runs

The exported bundle predicts the test images, and must reproduce the search's test accuracy.
"""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from tables import print_header, print_row

from automed.core.units import format_count
from automed.data.imaging.decoding import decode_image
from automed.data.readers import read_source
from automed.reporting.terminal_tables import describe_params

_MAX_CHANGED_PREDICTIONS = 1  # rounding in the exported graph can change a borderline prediction


def run_automed(*arguments: object) -> dict:
    """Run `automed *arguments --json`, and return the parsed output."""
    command = [sys.executable, "-m", "automed", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def compute_top_k_accuracies(run: dict, bundle: str, source: str) -> tuple[float, float]:
    """Return the top-1 and top-3 accuracy of `automed predict` on the test split of `run`."""
    with open(Path(run["folder"], "splits.csv"), newline="") as file:
        test_names = {row["image"] for row in csv.DictReader(file) if row["split"] == "test"}
    records = [record for record in read_source(source).records if record.name in test_names]
    with tempfile.TemporaryDirectory() as image_directory:
        for index, record in enumerate(records):
            path = Path(image_directory, f"{index:07}")
            if isinstance(record.image, Path):
                path.with_suffix(record.image.suffix).symlink_to(record.image)
            else:
                Image.fromarray(decode_image(record.image).values).save(path.with_suffix(".png"))
        output = run_automed("predict", bundle, image_directory)
    true_class_ranks = np.array(
        [
            sum(row[f"p_{name}"] > row[f"p_{record.label}"] for name in output["classes"])
            for row, record in zip(output["predictions"], records, strict=True)
        ]
    )
    return (true_class_ranks < 1).mean(), (true_class_ranks < 3).mean()


def benchmark_space(space: str, time_limit: str, source: str, storage: str) -> None:
    """Search `space` on `source`, check the exported bundle, and print one table row."""
    start_time = time.perf_counter()
    run = run_automed(
        "search", "--space", space, "--data", source, "--time", time_limit, "--storage", storage
    )
    elapsed_seconds = time.perf_counter() - start_time
    best, test = run["best"], run["test"]
    [bundle] = run_automed("export", "best", "--run", run["run"], "--storage", storage)["bundles"]
    top1_accuracy, top3_accuracy = compute_top_k_accuracies(run, bundle["location"], source)
    if round(abs(top1_accuracy - test["accuracy"]) * test["images"]) > _MAX_CHANGED_PREDICTIONS:
        sys.exit(
            f"{space}: the bundle's test accuracy is {top1_accuracy}, but the search reported "
            f"{test['accuracy']}."
        )
    print_row(
        f"`{space}`",
        time_limit,
        f"{elapsed_seconds:.0f}",
        "{complete} + {pruned}".format(**run["trials"]),
        *(f"{test[metric]:.3f}" for metric in ("auc", "accuracy", "balanced_accuracy")),
        f"{top3_accuracy:.3f}",
        format_count(best["parameters"]),
        str(best["resolution"]),
        describe_params(best["params"]),
    )


def main() -> None:
    """Print one row per SPACE:TIME argument."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("searches", nargs="+", metavar="SPACE:TIME")
    parser.add_argument("--storage", required=True, help="the directory for the runs")
    options = parser.parse_args()

    print_header(
        *("space", "time", "seconds", "trials, completed + pruned", "test AUC", "accuracy"),
        *("balanced accuracy", "top-3 accuracy", "parameters", "px", "best configuration"),
    )
    for search in options.searches:
        space, time_limit = search.split(":")
        benchmark_space(space, time_limit, options.data, options.storage)


if __name__ == "__main__":
    main()
