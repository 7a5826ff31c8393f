"""The result of `automed evaluate`, and its terminal tables."""

from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel
from rich.console import RenderableType

from automed.reporting.result_formatting import (
    format_class_rows,
    format_interval,
    format_metric_rows,
    get_metric_title,
    list_headline_estimates,
)
from automed.reporting.terminal_tables import build_table, render_unwrapped
from automed.stats.metrics import Evaluation
from automed.stats.paired_comparison import MetricDifference


class BundleScores(BaseModel):
    """One bundle's metrics, on all evaluated images and on each subgroup."""

    bundle: str
    test: Evaluation
    by: dict[str, dict[str, Evaluation]]  # by `--by` column name, then by value


class ExternalEvaluation(BundleScores):
    """The first bundle's metrics and, if a second bundle was given, the comparison with it."""

    source: str
    split: Literal["test", "all"]  # "all" if the source has no test split
    warnings: list[str]
    second: BundleScores | None
    comparison: dict[str, MetricDifference] | None  # by metric name

    def render_tables(self) -> RenderableType:
        """Return the result as `automed evaluate` prints it."""
        subset = "the test split" if self.split == "test" else "all"
        blocks: list[RenderableType] = [f"{self.test.images:,} images: {subset} of {self.source}"]
        blocks += _render_bundle_scores(self)
        if self.second:
            blocks += _render_bundle_scores(self.second)
        if self.comparison:
            blocks += ["", _render_comparison(self.comparison, len(self.test.per_class))]
        return render_unwrapped(blocks)


def _render_bundle_scores(scores: BundleScores) -> list[RenderableType]:
    blocks: list[RenderableType] = ["", scores.bundle]
    blocks += [build_table(*format_metric_rows(scores.test))]
    blocks += ["", build_table(*format_class_rows(scores.test))]
    metric_names = [estimate.title for estimate in list_headline_estimates(scores.test)]
    for column_name, subgroups in scores.by.items():
        rows = [_format_subgroup_row(value, evaluation) for value, evaluation in subgroups.items()]
        blocks += ["", build_table([column_name, "images", *metric_names], rows)]
    return blocks


def _format_subgroup_row(value: str, evaluation: Evaluation) -> list[str]:
    metrics = [estimate.format_with_interval() for estimate in list_headline_estimates(evaluation)]
    return [value, f"{evaluation.images:,}", *metrics]


def _render_comparison(
    comparison: Mapping[str, MetricDifference], class_count: int
) -> RenderableType:
    rows = [
        [
            get_metric_title(metric, class_count),
            f"{result.difference:+.3f}",
            format_interval(result.interval, "+"),
            result.verdict,
        ]
        for metric, result in comparison.items()
    ]
    return build_table(["paired", "second minus first", "95% CI", "verdict"], rows)
