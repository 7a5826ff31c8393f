"""Times automed and standard tools in alternation, and prints a Markdown table.

python -m benchmarks.speed --data path/to/benchmark_split.csv [BENCHMARK ...]

The default is every benchmark except gpu-steps. Only steps, gpu-steps and exported run without
--data.
"""

import argparse
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.speed.measurement import BenchmarkContext, Result
from benchmarks.tables import print_header, print_row

# "module:function" by name. The imports are lazy, so gpu-steps needs neither Ray nor ONNX Runtime.
_BENCHMARKS = {
    "trials": "searches:benchmark_fixed_trials",
    "auc": "searches:benchmark_time_to_auc",
    "steps": "steps:benchmark_cpu_steps",
    "gpu-steps": "steps:benchmark_gpu_steps",
    "exported": "inference:benchmark_exported_models",
    "predict": "inference:benchmark_predict_command",
    "start": "overheads:benchmark_startup",
    "share": "overheads:benchmark_cpu_utilization",
    "commands": "overheads:benchmark_commands",
    "inputs": "inputs:benchmark_unusual_inputs",
}


def main() -> None:
    """Run the requested benchmarks, and print each result as soon as it is measured."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmarks", nargs="*", metavar="BENCHMARK", help=", ".join(_BENCHMARKS))
    parser.add_argument("--data", type=Path, help="a source of JPEG files")
    parser.add_argument("--repeats", type=int, default=3, help="measurements per implementation")
    parser.add_argument("--only", default="", help="run only the cases whose name has this text")
    options = parser.parse_args()
    if unknown_names := set(options.benchmarks) - set(_BENCHMARKS):
        parser.error(f"unknown benchmark: {', '.join(unknown_names)}")
    names = options.benchmarks or [name for name in _BENCHMARKS if name != "gpu-steps"]

    print_header(*Result.COLUMN_NAMES)
    with tempfile.TemporaryDirectory() as directory:
        context = BenchmarkContext(Path(directory), options.data, options.repeats, options.only)
        for name in names:
            module_name, function_name = _BENCHMARKS[name].split(":")
            run_benchmark = getattr(import_module(f"benchmarks.speed.{module_name}"), function_name)
            for result in run_benchmark(context):
                print_row(*result.format_row())


if __name__ == "__main__":
    main()
