"""Runs, trials and inspections as terminal output."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.console import Group, RenderableType
from rich.segment import Segment, Segments
from rich.table import Column, Table
from rich.text import Text

from automed.core.config import Metric
from automed.core.escaping import escape_control_characters
from automed.core.units import format_count, format_duration
from automed.reporting.result_formatting import (
    TableData,
    describe_baseline,
    describe_decision_rule,
    describe_effects,
    describe_test,
    describe_validation,
    format_class_rows,
    format_score,
    format_score_with_stdev,
)
from automed.run_store.summary import BestModelSummary, RunSummary, TrialRow
from automed.stats.metrics import Evaluation

if TYPE_CHECKING:
    from automed.reporting.inspection.result import Inspection

_MAX_CONFUSION_MATRIX_CLASSES = 12
_MAX_PARAMETER_COLUMNS = 7  # above this, settings with one value in all trials are omitted


def describe_params(params: Mapping[str, object]) -> str:
    """Return `key=value` pairs separated by spaces, or "(fixed)" if `params` is empty."""
    return " ".join(f"{key}={_format_value(value)}" for key, value in params.items()) or "(fixed)"


def describe_trial(row: TrialRow, metric: Metric) -> str:
    """Return one line with the trial's state and settings, and its error or validation `metric`."""
    value = format_score_with_stdev(row.val, row.fits, metric)
    result = row.error or f"val {metric} {value} after {row.epochs:.3g} epochs"
    return f"trial {row.trial} {row.state}: {describe_params(row.params)}: {result}"


def build_trial_table(rows: Sequence[TrialRow], metric: Metric) -> Table:
    """Return the leaderboard of `format_trial_rows` as a Rich table."""
    return build_table(*format_trial_rows(rows, metric))


def format_trial_rows(rows: Sequence[TrialRow], metric: Metric) -> TableData:
    """Return the leaderboard: each trial's settings, validation `metric`, epochs and size."""
    keys = _select_parameter_columns(rows)
    header = ["trial", "state", *keys, f"val {metric}", "epochs", "params", "MACs"]
    return header, [
        [
            str(row.trial),
            row.state,
            *(_abbreviate_value(row.params.get(key)) for key in keys),
            format_score_with_stdev(row.val, row.fits, metric),
            f"{row.epochs:.3g}",
            format_count(row.parameters),
            format_count(row.macs),
        ]
        for row in rows
    ]


def build_run_table(runs: Sequence[RunSummary]) -> Table:
    """Return the table of `automed runs`, with one row per run."""
    rows = (
        [
            run.run,
            run.state,
            str(len(run.table)),
            format_score(run.test, "auc"),
            run.data.display_name,
        ]
        for run in runs
    )
    return build_table(["run", "state", "trials", "test macro AUC", "data"], rows)


def render_run_summary(run: RunSummary, max_trials: int | None = None) -> RenderableType:
    """Return the output of `automed show`, listing only the best `max_trials` trials if given."""
    state_counts = ", ".join(f"{count} {state}" for state, count in run.trials.items() if count)
    duration = f" in {format_duration(run.seconds)}" if run.seconds else ""
    lines: list[RenderableType] = [
        f"Run {run.run}, {run.state}{duration}",
        f"Space {run.space} on {run.data.display_name}",
        f"Trials: {state_counts or 'none yet'}",
    ]
    listed_rows = run.table[:max_trials]
    if listed_rows:
        lines += ["", build_trial_table(listed_rows, run.metric)]
    if omitted_count := len(run.table) - len(listed_rows):
        lines.append(f"and {omitted_count} more; `automed show` lists all trials")
    if fit_count := max((len(row.fits) for row in listed_rows), default=0):
        lines.append(f"Metrics are the mean ± SD of {fit_count} fits.")
    lines += [describe_trial(row, run.metric) for row in listed_rows if row.error]
    lines += [*run.notes, *describe_effects(run.effects, run.metric)]
    if run.best:
        lines += ["", *_describe_best_model(run.best, len(run.data.classes))]
    if run.test:
        lines += _render_test_results(run, run.test)
    return render_unwrapped(lines)


def render_inspection(inspection: "Inspection") -> RenderableType:
    """Return the output of `automed inspect`."""
    counts_by_split = inspection.classes_by_split
    class_rows = (
        [name, *(f"{counts[name]:,}" for counts in counts_by_split.values()), f"{total:,}"]
        for name, total in inspection.classes.items()
    )
    # The table replaces the note that lists the classes.
    lines: list[RenderableType] = [
        note for note in inspection.notes if not note.startswith("Classes:")
    ]
    lines += ["", build_table(["class", *counts_by_split, "all"], class_rows)]
    lines += [f"Imbalance index: {inspection.imbalance_index:.3f}", ""]
    lines += [f"- {problem}" for problem in inspection.problems] or ["No problems were found."]
    if not inspection.ready:
        lines.append("This data has errors that prevent training.")
    if inspection.page:
        lines.append(f"Page: {inspection.page}")
    return render_unwrapped(lines)


def render_unwrapped(lines: Iterable[RenderableType]) -> RenderableType:
    """Group `lines`, without wrapping the strings, so that paths and commands can be copied.

    Control characters in strings are escaped, and Rich markup is not interpreted.
    """
    renderables = (
        Segments([Segment(escape_control_characters(line) + "\n")])
        if isinstance(line, str)
        else line
        for line in lines
    )
    return Group(*renderables)


def build_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """Return a Rich table of plain text: control characters are escaped, and markup is ignored."""
    columns = (Column(Text(escape_control_characters(name)), overflow="fold") for name in header)
    table = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for row in rows:
        table.add_row(*(Text(escape_control_characters(value)) for value in row))
    return table


def _describe_best_model(best: BestModelSummary, class_count: int) -> list[str]:
    metrics = describe_validation(best.val, class_count)
    if not best.blend:
        return [
            f"Best: trial {best.trial}, {describe_params(best.params)}",
            f"Validation, after {best.epochs:.3g} epochs at {best.resolution} px: {metrics}",
        ]
    members = ", ".join(f"{trial_id} ({weight:.0%})" for trial_id, weight in best.blend.items())
    model = f"an ensemble of trials {members}" if len(best.blend) > 1 else f"trial {best.trial}"
    cost = f"{format_count(best.parameters)} parameters, {format_count(best.macs)} MACs"
    if best.latency:
        cost += f", {1000 * best.latency:.1f} ms"
    return [f"Best: {model}; {cost}", f"Validation: {metrics}"]


def _render_test_results(run: RunSummary, test: Evaluation) -> list[RenderableType]:
    lines: list[RenderableType] = [f"Test, {test.images:,} images: {describe_test(test)}"]
    if test.baseline:
        lines.append(f"Majority-class baseline: {describe_baseline(test)}")
    if by_patient := test.by_patient:
        lines.append(f"Test, {by_patient.images:,} patients or groups: {describe_test(by_patient)}")
    if leak_free := run.test_without_leaks:
        lines.append(f"Test, {leak_free.images:,} images without leaks: {describe_test(leak_free)}")
    if test.intervals:
        lines.append("Ranges in parentheses are 95% CIs.")
    lines.append(run.data.split_description)
    if run.decision:
        lines.append(describe_decision_rule(list(test.per_class), run.decision, test.positive))
    lines += ["", build_table(*format_class_rows(test, include_intervals=False))]
    if len(test.per_class) <= _MAX_CONFUSION_MATRIX_CLASSES:
        lines += ["", _build_confusion_table(test)]
    return lines


def _build_confusion_table(test: Evaluation) -> Table:
    rows = (
        [name, *map(str, counts)]
        for name, counts in zip(test.per_class, test.confusion_matrix, strict=True)
    )
    return build_table(["true \\ predicted", *test.per_class], rows)


def _select_parameter_columns(rows: Sequence[TrialRow]) -> list[str]:
    """Return the settings that have a value in some trial, or, of many, those that vary."""
    values_by_key: dict[str, set[str]] = {}
    for row in rows:
        for key, value in row.params.items():
            values = values_by_key.setdefault(key, set())
            if value is not None:
                values.add(_format_value(value))
    min_value_count = 2 if len(values_by_key) > _MAX_PARAMETER_COLUMNS else 1
    return [key for key, values in values_by_key.items() if len(values) >= min_value_count]


def _abbreviate_value(value: object) -> str:
    """Format `value` for a table, dropping the weights tag from a backbone's name."""
    if value is None:
        return "-"
    return value.partition(".")[0] if isinstance(value, str) else _format_value(value)


def _format_value(value: object) -> str:
    if isinstance(value, float):
        # Scale factors such as 1.0165 need more digits.
        return f"{value:.5g}" if 1 < value < 2 else f"{value:.3g}"
    return value if isinstance(value, str) else json.dumps(value)
