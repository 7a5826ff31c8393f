"""Times whole searches against Ray Tune with OptunaSearch, timm, ImageFolder and DataLoader."""

import json
import math
from collections.abc import Iterator
from statistics import median

from benchmarks.speed.baselines import search as baseline
from benchmarks.speed.measurement import (
    BenchmarkContext,
    Result,
    build_automed_command,
    build_baseline_command,
)

_BASELINE_BUDGET_SECONDS = 900
_AUTOMED_BUDGETS_SECONDS = (45, 60, 90, 130, 180, 270, 400, 600, 900)


def _create_space(settings: dict) -> dict:
    """Return a space over the baseline's models and resolution, with further `settings`."""
    common_settings = {
        "backbone": {"choice": baseline.MODEL_NAMES},
        "depth": 1.0,
        "resolution": baseline.RESOLUTION,
        "class_balance": 0,
    }
    return {"family": "auto", "settings": common_settings | settings}


def _run_search(context: BenchmarkContext, space: dict, *arguments: object) -> tuple[float, dict]:
    """Search `space` from an empty image cache. Return the seconds and the run's summary."""
    space_file = context.scratch_directory / "space.yaml"
    space_file.write_text(json.dumps(space))  # JSON is valid YAML
    command = build_automed_command(
        "search", "--space", space_file, "--data", context.image_directory, *arguments, "--json"
    )
    return context.run_command(command, empty_cache=True)


def benchmark_fixed_trials(context: BenchmarkContext) -> Iterator[Result]:
    """Yield the duration of a search that runs the same fixed trials as the baseline."""
    trial_count = len(baseline.MODEL_NAMES) * len(baseline.FIXED_LEARNING_RATES)
    space = _create_space(
        {"epochs": baseline.FIXED_EPOCHS, "lr": {"choice": baseline.FIXED_LEARNING_RATES}}
    )
    automed_aucs, baseline_aucs = [], []

    def measure_automed() -> float:
        seconds, summary = _run_search(context, space, "--trials", trial_count)
        assert summary["trials"]["complete"] == trial_count
        automed_aucs.append(summary["best"]["val"]["auc"])
        return seconds

    def measure_baseline() -> float:
        command = build_baseline_command("search", context.image_directory)
        seconds, summary = context.run_command(command)
        baseline_aucs.append(summary["val"])
        return seconds

    durations = context.measure_alternately(measure_automed, measure_baseline)
    note = f"Validation AUC {median(automed_aucs):.3f} and {median(baseline_aucs):.3f}"
    yield Result(f"The same {trial_count} trials", *durations, note=note)


def benchmark_time_to_auc(context: BenchmarkContext) -> Iterator[Result]:
    """Yield the time to reach the baseline's best validation AUC.

    The baseline's time ends when it first reaches that AUC. automed's time is a whole command's.
    """
    command = build_baseline_command(
        "search", context.image_directory, "--seconds", _BASELINE_BUDGET_SECONDS
    )
    automed_durations, baseline_durations, target_aucs = [], [], []
    for _ in range(context.repeat_count):
        _, baseline_summary = context.run_command(command)
        baseline_durations.append(baseline_summary["seconds"])
        target_aucs.append(baseline_summary["val"])
        automed_durations.append(_measure_seconds_to_auc(context, baseline_summary["val"]))
    yield Result(
        "Time to the baseline's best AUC of 15 minutes",
        automed_durations,
        baseline_durations,
        note=f"Validation AUC {median(target_aucs):.3f}",
    )


def _measure_seconds_to_auc(context: BenchmarkContext, target_auc: float) -> float:
    """Return the duration of the shortest search that reaches `target_auc`, or infinity."""
    space = _create_space({"lr": {"log_uniform": baseline.LEARNING_RATE_RANGE}})
    space["strategy"] = "portfolio"
    space["first"] = [
        {"backbone": name, "lr": baseline.INITIAL_LEARNING_RATE} for name in baseline.MODEL_NAMES
    ]
    for budget_seconds in _AUTOMED_BUDGETS_SECONDS:
        seconds, summary = _run_search(context, space, "--time", f"{budget_seconds}s")
        if summary["best"]["val"]["auc"] >= target_auc:
            return seconds
    return math.inf
