"""Runs the GPU tests, two searches and their exports offline, and prints Markdown tables.

python -m benchmarks.gpu.run PARTS

This module needs only the standard library. PARTS is the output of `benchmarks.gpu.gather`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from benchmarks.gpu.archive import extract_parts
from benchmarks.tables import print_header, print_row

CHECKOUT = Path(__file__).parents[2]
PACKAGES, WEIGHTS, SOURCES_FILE = "packages", "weights", "sources.json"
SPACES = {"search": "effpcnet_placement", "auto": "auto"}

_GPU_TEST_PATHS = ("training", "models/test_families.py", "execution/test_gpu.py")
_MAX_TEST_PROCESSES = 8
_MAX_AUC_DIFFERENCE = 0.002  # between the run on its device and the bundle in ONNX Runtime
_ERROR_LINES = 30


@contextmanager
def sample_gpu() -> Iterator[list[tuple[int, int]]]:
    """Yield a list that holds (utilisation in %, used MiB) samples after the block."""
    samples: list[tuple[int, int]] = []
    if not shutil.which("nvidia-smi"):
        yield samples
        return
    query = ["--query-gpu=utilization.gpu,memory.used", "--format=csv,noheader,nounits"]
    with tempfile.TemporaryFile("w+") as output:
        with subprocess.Popen(["nvidia-smi", *query, "--loop-ms=500"], stdout=output) as sampler:
            try:
                yield samples
            finally:
                sampler.terminate()
        output.seek(0)
        rows = (line.split(",") for line in output if line.endswith("\n"))
        samples.extend((int(utilisation), int(memory)) for utilisation, memory in rows)


@dataclass
class StepRunner:
    environment: dict[str, str]
    log_file: Path
    failed_steps: list[str] = field(default_factory=list)

    def run_module(self, step: str, *arguments: object) -> str | None:
        """Run `python -m ARGUMENTS` and print its row. Return its stdout, or None if it fails."""
        command, start = [sys.executable, "-m", *map(str, arguments)], time.perf_counter()
        with sample_gpu() as samples:
            result = subprocess.run(
                command, env=self.environment, cwd=CHECKOUT, capture_output=True, text=True
            )
        seconds, output = time.perf_counter() - start, result.stderr + result.stdout
        with self.log_file.open("a", encoding="utf-8") as log:
            log.write(f"## {step}\n{output}\n")
        gpu_columns = ["-", "-"]
        if samples:
            utilisation, memory = zip(*samples, strict=True)
            gpu_columns = [f"{fmean(utilisation):.0f}", f"{max(memory) / 1024:.1f}"]
        print_row(step, "failed" if result.returncode else "ok", f"{seconds:.0f}", *gpu_columns)
        if result.returncode:
            self.failed_steps.append(step)
            print(*output.splitlines()[-_ERROR_LINES:], sep="\n", file=sys.stderr)
            return None
        return result.stdout

    def run_automed(self, step: str, *arguments: object) -> dict | None:
        output = self.run_module(step, "automed", *arguments, "--json")
        return None if output is None else json.loads(output)


def benchmark_space(
    runner: StepRunner, space: str, source: Path, duration: str, directory: Path
) -> dict[str, str] | None:
    """Search, export and evaluate the bundle. Return the metrics, or None if a step fails."""
    bundle, data = directory / f"{space}-bundle", ("--data", source)
    commands = {
        "search": ("--space", space, *data, "--time", duration, "--name", space),
        "export": ("--run", space, "--to", bundle),
        "evaluate": (bundle, *data),
    }
    results = {}
    for command, arguments in commands.items():
        results[command] = runner.run_automed(f"{space}: {command}", command, *arguments)
        if results[command] is None:
            return None
    run, bundle_auc = results["search"], results["evaluate"]["test"]["auc"]
    if run["trials"]["failed"]:
        runner.failed_steps.append(f"{space}: {run['trials']['failed']} trials")
    if abs(bundle_auc - run["test"]["auc"]) > _MAX_AUC_DIFFERENCE:
        runner.failed_steps.append(f"{space}: the bundle's test AUC")
    return {
        "space": space,
        "data": source.name,
        **{state: str(run["trials"][state]) for state in ("complete", "pruned", "failed")},
        "resolution": str(run["best"]["resolution"]),
        "val AUC": f"{run['best']['val']['auc']:.3f}",
        "test AUC": f"{run['test']['auc']:.4f}",
        "bundle's test AUC": f"{bundle_auc:.4f}",
        "test accuracy": f"{run['test']['accuracy']:.3f}",
    }


def create_environment(directory: Path) -> dict[str, str]:
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (CHECKOUT, directory / PACKAGES))),
        "HF_HUB_CACHE": str(directory / WEIGHTS),
        "HF_HUB_OFFLINE": "1",
        "AUTOMED_CACHE": str(directory / "cache"),
        "AUTOMED_STORAGE": str(directory / "runs"),
    }
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    return environment


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts_directory", type=Path)
    parser.add_argument("--steps", nargs="+", choices=["tests", *SPACES], help="default: all")
    parser.add_argument("--search-time", default="2m")
    parser.add_argument("--auto-time", default="3m")
    parser.add_argument("--work", type=Path, help="keeps the runs [default: a temporary directory]")
    options = parser.parse_args()
    steps, start = options.steps or ["tests", *SPACES], time.perf_counter()
    directory = (options.work or Path(tempfile.mkdtemp(prefix="automed-gpu-"))).absolute()

    extract_parts(options.parts_directory, directory)
    sources = json.loads((directory / SOURCES_FILE).read_text())
    runner = StepRunner(create_environment(directory), directory / "steps.log")
    print_header("step", "result", "seconds", "mean GPU utilisation, %", "peak GPU memory, GiB")
    runner.run_module("bytecode", "compileall", "-qq", "-j0", directory / PACKAGES, "automed")
    test_output = None
    if "tests" in steps:
        test_paths = [CHECKOUT / "tests" / name for name in _GPU_TEST_PATHS]
        processes = ("--numprocesses", "auto", "--maxprocesses", _MAX_TEST_PROCESSES)
        test_output = runner.run_module(
            "tests", "pytest", "-q", "-m", "gpu", *processes, *test_paths
        )
    durations = {"search": options.search_time, "auto": options.auto_time}
    rows = [
        benchmark_space(runner, space, directory / sources[step], durations[step], directory)
        for step, space in SPACES.items()
        if step in steps
    ]

    if rows := [row for row in rows if row]:
        print()
        print_header(*rows[0])
        for row in rows:
            print_row(*row.values())
    if test_output:
        print(f"\nTests: {test_output.splitlines()[-1]}")
    print(f"\nTotal: {time.perf_counter() - start:.0f} s. Runs and steps.log: {directory}")
    if runner.failed_steps:
        raise SystemExit(f"Failed: {'; '.join(runner.failed_steps)}")


if __name__ == "__main__":
    main()
