"""Metrics and effects as text, shared by the terminal output, the report and the model card."""

from collections.abc import Sequence
from statistics import stdev
from typing import NamedTuple

from automed.core.config import Metric
from automed.run_store.schema import FitRecord
from automed.stats.metrics import Evaluation, Interval, Scores
from automed.stats.schema import Effect

_MAX_LISTED_EFFECTS = 6
METRIC_TITLES = {
    "auc": "macro AUC",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "positive_auc": "AUC",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "f1": "macro F1",
    "average_precision": "macro average precision",
    "mcc": "MCC",
    "top3_accuracy": "top-3 accuracy",
    "log_loss": "log-loss",
    "brier": "Brier score",
    "calibration_error": "calibration error",
}
TableData = tuple[list[str], list[list[str]]]  # (column names, rows)
_POSITIVE_CLASS_METRICS = ("positive_auc", "sensitivity", "specificity")
_PER_CLASS_METRICS = ("sensitivity", "specificity", "precision", "f1", "auc", "average_precision")
_CHANCE_AUC = 0.5


class MetricEstimate(NamedTuple):
    """One metric of an evaluation. `title` names its class, or marks it as a macro average."""

    title: str
    value: float | None
    interval: Interval | None
    baseline: float | None  # the majority-class baseline

    def format_with_interval(self) -> str:
        """Return the value, followed by its 95% CI in parentheses if it has one."""
        return _format_with_interval(self.value, self.interval)


def describe_effects(
    effects: Sequence[Effect], metric: Metric, include_commands: bool = True
) -> list[str]:
    """Return lines on the largest significant effects, and on the inconclusive settings.

    `include_commands` adds the follow-up command of the largest inconclusive effect.
    """
    by_magnitude = sorted(effects, key=lambda effect: -abs(effect.gain or 0))
    significant = [effect for effect in by_magnitude if effect.winner]
    lines = [_describe_gain(effect, metric) for effect in significant[:_MAX_LISTED_EFFECTS]]
    if omitted_count := len(significant) - len(lines):
        lines.append(f"The report's table has {omitted_count} more significant differences.")
    for verdict in dict.fromkeys(effect.verdict for effect in effects if not effect.winner):
        keys = dict.fromkeys(effect.setting for effect in effects if effect.verdict == verdict)
        mixed_keys = {effect.setting for effect in effects if effect.verdict != verdict}
        subjects = [f"the other comparisons of {key}" if key in mixed_keys else key for key in keys]
        lines.append(f"{verdict.capitalize()}: {', '.join(subjects)}.")
    follow_up = next((effect for effect in by_magnitude if effect.command), None)
    if include_commands and follow_up:
        lines.append(f"Follow-up search for {follow_up.setting}: {follow_up.command}")
    return lines


def _describe_gain(effect: Effect, metric: Metric) -> str:
    worse_value = effect.against if effect.winner == effect.value else effect.value
    interval = format_interval(sorted(map(abs, effect.interval or ())))
    return (
        f"{effect.setting}: {effect.winner} is better than {worse_value}, by "
        f"{abs(effect.gain or 0):.3f} in validation {metric} (95% CI {interval})."
    )


def describe_decision_rule(
    classes: Sequence[str], decision: Sequence[float] | None, positive_class: str | None
) -> str:
    """Return a sentence on how the predicted class follows from the probabilities.

    `decision` has a weight for each class, or is None for the plain argmax. Two weights are
    described as a threshold for `positive_class`, which defaults to the second class.
    """
    if not decision:
        return "The prediction is the most probable class."
    if len(classes) == 2:
        positive_index = 1 if positive_class is None else classes.index(positive_class)
        threshold = decision[1 - positive_index] / sum(decision)
        return (
            f"The prediction is {classes[positive_index]} if its probability exceeds "
            f"{threshold:.4g}, a threshold chosen on validation images."
        )
    weights = ", ".join(f"{weight:.4g}" for weight in decision)
    return f"The prediction is the class with the largest weighted probability (weights {weights})."


def get_metric_title(metric_name: str, class_count: int, positive_class: str | None = None) -> str:
    """Return the display name of a key of `METRIC_TITLES`, for `class_count` classes."""
    if metric_name in _POSITIVE_CLASS_METRICS:
        return f"{METRIC_TITLES[metric_name]} for {positive_class}"
    # With two classes, the macro AUC equals the AUC of either class.
    return "AUC" if metric_name == "auc" and class_count == 2 else METRIC_TITLES[metric_name]


def get_estimate(evaluation: Evaluation, metric_name: str) -> MetricEstimate:
    """Return the metric `metric_name`, a key of `METRIC_TITLES`.

    "positive_auc" is the positive class's one-versus-rest AUC. Its value is None with two classes,
    where it equals "auc".
    """
    title = get_metric_title(metric_name, len(evaluation.per_class), evaluation.positive)
    if metric_name != "positive_auc":
        return MetricEstimate(
            title,
            getattr(evaluation, metric_name),
            evaluation.intervals.get(metric_name),
            evaluation.baseline.get(metric_name),
        )
    if evaluation.positive is None or len(evaluation.per_class) == 2:
        return MetricEstimate(title, None, None, None)
    scores = evaluation.per_class[evaluation.positive]
    baseline = None if scores.auc is None else _CHANCE_AUC
    return MetricEstimate(title, scores.auc, scores.intervals.get("auc"), baseline)


def list_headline_estimates(evaluation: Evaluation) -> list[MetricEstimate]:
    """Return AUC, accuracy, and the positive class's metrics or else the balanced accuracy."""
    names = ["auc", "accuracy"]
    if not evaluation.positive:
        names.append("balanced_accuracy")
    elif len(evaluation.per_class) > 2:
        names += ["positive_auc", "sensitivity", "specificity"]
    else:
        names += ["sensitivity", "specificity"]
    return [get_estimate(evaluation, name) for name in names]


def describe_test(evaluation: Evaluation) -> str:
    """Return the headline metrics with their 95% CIs, on one line."""
    return ", ".join(
        f"{estimate.title} {estimate.format_with_interval()}"
        for estimate in list_headline_estimates(evaluation)
    )


def describe_baseline(evaluation: Evaluation) -> str:
    """Return the headline metrics of the majority-class baseline, on one line."""
    return ", ".join(
        f"{estimate.title} {format_value(estimate.baseline)}"
        for estimate in list_headline_estimates(evaluation)
    )


def describe_validation(scores: Scores | None, class_count: int) -> str:
    """Return the AUC, accuracy and balanced accuracy of `scores`, on one line."""
    return ", ".join(
        f"{get_metric_title(name, class_count)} {format_score(scores, name)}"
        for name in ("auc", "accuracy", "balanced_accuracy")
    )


def format_metric_rows(
    evaluation: Evaluation, without_leaks: Evaluation | None = None
) -> TableData:
    """Return a table with a row for each defined metric.

    The columns are all images, the images `without_leaks` and the patient-level metrics where these
    exist, and the majority-class baseline.
    """
    columns = {f"{evaluation.images:,} images (95% CI)": evaluation}
    if without_leaks:
        columns[f"{without_leaks.images:,} without leaks"] = without_leaks
    if evaluation.by_patient:
        columns[f"{evaluation.by_patient.images:,} patients or groups"] = evaluation.by_patient
    rows = [
        [
            estimate.title,
            *(get_estimate(column, name).format_with_interval() for column in columns.values()),
            format_value(estimate.baseline),
        ]
        for name in METRIC_TITLES
        if (estimate := get_estimate(evaluation, name)).value is not None
    ]
    return ["", *columns, "majority-class baseline"], rows


def format_class_rows(evaluation: Evaluation, include_intervals: bool = True) -> TableData:
    """Return a table with a row of one-versus-rest metrics for each class."""
    format_metric = format_score_with_interval if include_intervals else format_score
    rows = []
    for class_name, stored_scores in evaluation.per_class.items():
        # Older formats store the sensitivity only as `recall`.
        scores = stored_scores.model_copy(update={"sensitivity": stored_scores.recall})
        values = [format_metric(scores, name) for name in _PER_CLASS_METRICS]
        rows.append([class_name, f"{scores.images:,}", *values])
    titles = [METRIC_TITLES.get(name, name).removeprefix("macro ") for name in _PER_CLASS_METRICS]
    return ["class", "images", *titles], rows


def format_score_with_interval(scores: object, metric_name: str) -> str:
    """Format the attribute `metric_name` of `scores`, with its 95% CI if `scores` has one."""
    interval = getattr(scores, "intervals", {}).get(metric_name)
    return _format_with_interval(getattr(scores, metric_name, None), interval)


def _format_with_interval(value: float | None, interval: Interval | None) -> str:
    return format_value(value) + (f" ({format_interval(interval)})" if interval else "")


def compute_score_stdev(fits: Sequence[FitRecord], metric_name: str) -> float | None:
    """Return the sample standard deviation over `fits`, or None without a value from each."""
    values = [getattr(fit.scores, metric_name) for fit in fits]
    return stdev(values) if values and None not in values else None


def format_score_with_stdev(
    mean_scores: object, fits: Sequence[FitRecord], metric_name: str
) -> str:
    """Format the attribute `metric_name` of `mean_scores` as "mean ± SD" over `fits`, if any."""
    standard_deviation = compute_score_stdev(fits, metric_name)
    return format_score(mean_scores, metric_name) + (
        "" if standard_deviation is None else f" ± {standard_deviation:.3f}"
    )


def format_interval(interval: Sequence[float] | None, sign: str = "") -> str:
    """Return "low to high", or "-" for None. With `sign="+"`, positive bounds are signed too."""
    return " to ".join(f"{bound:{sign}.3f}" for bound in interval) if interval else "-"


def format_score(scores: object, metric_name: str) -> str:
    """Format the attribute `metric_name` of `scores`, or return "-" if there is none."""
    return format_value(getattr(scores, metric_name, None))


def format_value(value: float | None) -> str:
    """Return `value` with three decimals, or "-" for None."""
    return "-" if value is None else f"{value:.3f}"
