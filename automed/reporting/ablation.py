"""The completed trials as an ablation table, for the HTML report, CSV and LaTeX."""

import io
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from automed.core.config import Metric
from automed.core.escaping import escape_latex, write_csv
from automed.core.units import format_count
from automed.reporting.result_formatting import compute_score_stdev, format_score_with_stdev
from automed.run_store.schema import TrialRecord
from automed.stats.factors import format_level
from automed.stats.metrics import Scores


@dataclass(frozen=True)
class PlacementGrid:
    """The mean validation objective of each combination of two slot settings."""

    parameter_names: list[str]  # the setting of the rows, and that of the columns
    objective_values: dict[tuple[str, str], float]  # by (row level, column level); higher is better

    def list_levels(self, axis: int) -> list[str]:
        """Return the sorted levels of the rows (`axis` 0) or the columns (1), with null first."""
        levels = {cell[axis] for cell in self.objective_values}
        return sorted(levels, key=lambda level: (level != "null", level))

    def normalize_value(self, objective_value: float) -> float:
        """Map the grid's worst value to 0 and its best to 1, or all to 0.5 if they are equal."""
        low, high = min(self.objective_values.values()), max(self.objective_values.values())
        return (objective_value - low) / (high - low) if high > low else 0.5


@dataclass(frozen=True)
class AblationTable:
    """One row per trial, with its searched settings, validation metrics and size."""

    trials: Sequence[TrialRecord]  # completed, best first
    metric: Metric  # the objective of the search

    @property
    def parameter_names(self) -> list[str]:
        """The settings that any trial searched, in order of first appearance."""
        return list(dict.fromkeys(key for trial in self.trials for key in trial.params))

    @property
    def metric_names(self) -> list[str]:
        """The metrics of the HTML and LaTeX tables, with the objective first."""
        return list(dict.fromkeys([self.metric, "auc", "accuracy", "f1"]))

    @property
    def header(self) -> list[str]:
        """The column names of `format_rows`."""
        return ["trial", *self.parameter_names, *self.metric_names, "params", "MACs"]

    def format_rows(self) -> list[list[str]]:
        """Return the rows for display, with rounded metrics and abbreviated counts."""
        parameter_names, metric_names = self.parameter_names, self.metric_names
        return [
            [
                str(trial.trial),
                *_format_parameters(trial, parameter_names),
                *(format_score_with_stdev(trial.val, trial.fits, name) for name in metric_names),
                format_count(trial.parameters),
                format_count(trial.macs),
            ]
            for trial in self.trials
        ]

    def to_csv(self) -> str:
        """Return the table with every validation metric and its standard deviation, unrounded."""
        parameter_names = self.parameter_names
        header = ["trial", *parameter_names]
        for name in Scores.model_fields:
            header += [f"val_{name}", f"val_{name}_sd"]
        header += ["epochs", "parameters", "macs"]
        rows = []
        for trial in self.trials:
            row: list[object] = [trial.trial, *_format_parameters(trial, parameter_names)]
            for name in Scores.model_fields:
                row += [getattr(trial.val, name), compute_score_stdev(trial.fits, name)]
            rows.append([*row, trial.epochs, trial.parameters, trial.macs])
        buffer = io.StringIO()
        write_csv(buffer, header, rows)
        return buffer.getvalue()

    def to_latex(self) -> str:
        """Return a `tabular` environment, which requires the LaTeX package booktabs."""
        header_line, *row_lines = (
            " & ".join(map(escape_latex, row)) + r" \\"
            for row in (self.header, *self.format_rows())
        )
        alignment = "r" + "l" * len(self.parameter_names) + "r" * (len(self.metric_names) + 2)
        lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header_line, r"\midrule"]
        return "\n".join([*lines, *row_lines, r"\bottomrule", r"\end{tabular}", ""])

    def build_placement_grid(self) -> PlacementGrid | None:
        """Return the grid of the searched `*_slot` settings, or None unless there are two."""
        slot_names = [name for name in self.parameter_names if name.endswith("_slot")]
        if len(slot_names) != 2:
            return None
        values_by_cell = defaultdict(list)
        for trial in self.trials:
            if trial.val and all(name in trial.params for name in slot_names):
                row, column = _format_parameters(trial, slot_names)
                values_by_cell[row, column].append(trial.val.get_objective_value(self.metric))
        means = {cell: fmean(values) for cell, values in values_by_cell.items()}
        return PlacementGrid(slot_names, means)


def _format_parameters(trial: TrialRecord, names: Sequence[str]) -> list[str]:
    return [format_level(trial.params[name]) if name in trial.params else "" for name in names]
