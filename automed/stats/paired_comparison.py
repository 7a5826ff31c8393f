"""A paired bootstrap comparison of two models on the same images."""

import math

from pydantic import BaseModel
from scipy.special import stdtrit

from automed.stats.bootstrap import MACRO_METRICS, GroupedPredictions
from automed.stats.intervals import compute_resample_count
from automed.stats.metrics import METRIC_SPECS, Interval, get_metric_sign
from automed.stats.schema import NOT_SIGNIFICANT_VERDICT


class MetricDifference(BaseModel, frozen=True):
    """The difference between two models in one metric."""

    difference: float  # the second model's value minus the first model's
    interval: Interval  # simultaneous 95% CI over all compared metrics
    verdict: str


def compute_paired_differences(
    first: GroupedPredictions, second: GroupedPredictions
) -> dict[str, MetricDifference]:
    """Return the difference in each defined metric of `METRIC_SPECS`.

    `first` and `second` must have the same images and groups, in the same order.
    """
    resample_count = min(compute_resample_count(first), compute_resample_count(second))
    first_observed, second_observed = first.compute_metrics(), second.compute_metrics()
    first_resampled = first.bootstrap_metrics(resample_count, prior_seed=1)
    second_resampled = second.bootstrap_metrics(resample_count, prior_seed=2)
    quantile = 1 - 0.025 / len(METRIC_SPECS)  # Bonferroni correction
    differences: dict[str, MetricDifference] = {}
    for metric in METRIC_SPECS:
        difference = float(second_observed[metric] - first_observed[metric])
        if math.isnan(difference):  # the AUC is undefined if only one class occurs
            continue
        group_count = first.min_class_group_count if metric in MACRO_METRICS else first.group_count
        standard_error = (second_resampled[metric] - first_resampled[metric]).std()
        half_width = float(stdtrit(max(1, group_count - 1), quantile) * standard_error)
        if abs(difference) <= half_width or group_count < 2:
            verdict = NOT_SIGNIFICANT_VERDICT
        elif get_metric_sign(metric) * difference > 0:
            verdict = "the second is better"
        else:
            verdict = "the first is better"
        differences[metric] = MetricDifference(
            difference=difference,
            interval=(difference - half_width, difference + half_width),
            verdict=verdict,
        )
    return differences
