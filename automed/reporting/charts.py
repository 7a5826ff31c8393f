"""The report's charts, as SVG.

Class names and other user text appear only in the page's legends, where HTML escaping applies.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullFormatter
from sklearn.metrics import precision_recall_curve, roc_curve

from automed.core.config import Metric
from automed.reporting.html_rendering import PLOT_STYLE, get_class_color, render_svg
from automed.reporting.predictions import TestPredictions
from automed.run_store.schema import TrialRecord
from automed.stats.bootstrap import compute_confidence_bins
from automed.stats.metrics import get_metric_sign

MAX_CURVES = 12
_HIGHLIGHTED_TRIAL_COUNT = 5
_MIN_LOG_AXIS_RATIO = 20  # of the largest cost to the smallest
_GRAY, _BLUE = "#b4bcc8", get_class_color(0)


def select_curve_classes(predictions: TestPredictions, positive_index: int | None) -> list[int]:
    """Return the indices of the classes that get a ROC and a precision-recall curve.

    These are the `MAX_CURVES` most frequent classes that have positive and negative test images.
    Of two such classes, only `positive_index` is returned, if it is one of them.
    """
    counts = np.bincount(predictions.labels)
    class_indices = [
        int(index)
        for index in np.argsort(-counts, kind="stable")
        if 0 < counts[index] < counts.sum()
    ]
    if positive_index in class_indices and len(class_indices) == 2:
        return [positive_index]
    return sorted(class_indices[:MAX_CURVES])


def plot_test_charts(predictions: TestPredictions, class_indices: list[int]) -> dict[str, str]:
    """Return SVG documents by caption: curves for `class_indices`, and a reliability diagram."""
    return {
        "ROC curves, one class versus the rest": _plot_roc(predictions, class_indices),
        "Precision-recall curves": _plot_precision_recall(predictions, class_indices),
        "Reliability diagram. Marker area shows the image count": _plot_reliability(predictions),
    }


def plot_search_charts(trials: Sequence[TrialRecord], metric: Metric) -> dict[str, str]:
    """Return SVG documents by caption: learning curves and Pareto fronts.

    `trials` is ordered best first.
    """
    completed = [trial for trial in trials if trial.state == "complete" and trial.val]
    if not completed:
        return {}
    learning_curves = _plot_learning_curves(trials, metric)
    if len(completed) == 1:
        return {"Learning curve": learning_curves}

    def plot_front(costs: Sequence[float], axis_label: str, allow_log_axis: bool = True) -> str:
        return _plot_pareto_front(completed, metric, costs, axis_label, allow_log_axis)

    end_minutes = [trial.ended / 60 for trial in completed if trial.ended]
    if len(end_minutes) == len(completed):
        progress = plot_front(end_minutes, "minutes", allow_log_axis=False)
    else:  # older formats store no end times
        progress = plot_front([trial.trial for trial in completed], "trial", allow_log_axis=False)
    parameter_counts = [trial.parameters for trial in completed]
    charts = {
        "Optimization history": progress,
        f"Learning curves, with the {_HIGHLIGHTED_TRIAL_COUNT} best in blue": learning_curves,
        "Pareto front: parameters": plot_front(parameter_counts, "parameters"),
        "Pareto front: MACs": plot_front([trial.macs for trial in completed], "MACs per image"),
    }
    if all(trial.predict_seconds for trial in completed):
        latencies_ms = [1000 * trial.predict_seconds for trial in completed]
        caption = "Pareto front: latency, measured in batches on each trial's worker"
        charts[caption] = plot_front(latencies_ms, "ms per image")
    return charts


def _plot_roc(predictions: TestPredictions, class_indices: list[int]) -> str:
    with _create_chart() as (figure, axes):
        _draw_diagonal(axes)
        for index in class_indices:
            false_positive_rate, true_positive_rate, _ = roc_curve(
                predictions.labels == index, predictions.probabilities[:, index]
            )
            color = get_class_color(index)
            axes.plot(false_positive_rate, true_positive_rate, color=color, linewidth=1.4)
        axes.set(xlabel="1 - specificity", ylabel="sensitivity")
        return render_svg(figure)


def _plot_precision_recall(predictions: TestPredictions, class_indices: list[int]) -> str:
    with _create_chart() as (figure, axes):
        for index in class_indices:
            precision, recall, _ = precision_recall_curve(
                predictions.labels == index,
                predictions.probabilities[:, index],
                drop_intermediate=True,
            )
            axes.step(recall, precision, where="post", color=get_class_color(index), linewidth=1.4)
        axes.set(xlabel="sensitivity (recall)", ylabel="precision", ylim=(0, 1.03))
        return render_svg(figure)


def _plot_reliability(predictions: TestPredictions) -> str:
    confidence = predictions.probabilities.max(axis=1)
    is_correct = predictions.probabilities.argmax(axis=1) == predictions.labels
    _, bin_indices, bin_sizes = np.unique(
        compute_confidence_bins(confidence), return_inverse=True, return_counts=True
    )
    mean_confidence = np.bincount(bin_indices, confidence) / bin_sizes
    accuracy = np.bincount(bin_indices, is_correct) / bin_sizes
    with _create_chart() as (figure, axes):
        _draw_diagonal(axes)
        axes.plot(mean_confidence, accuracy, color=_BLUE, linewidth=1)
        axes.scatter(mean_confidence, accuracy, 8 + 160 * bin_sizes / bin_sizes.sum(), color=_BLUE)
        axes.set(xlabel="confidence (highest probability)", ylabel="accuracy")
        return render_svg(figure)


def _plot_learning_curves(trials: Sequence[TrialRecord], metric: Metric) -> str:
    sign = get_metric_sign(metric)
    with _create_chart() as (figure, axes):
        for rank, trial in reversed(list(enumerate(trials))):  # the best is drawn last, on top
            if not trial.history:
                continue
            epochs = [point.epochs for point in trial.history]
            values = [sign * point.scores.get_objective_value(metric) for point in trial.history]
            color = _BLUE if rank < _HIGHLIGHTED_TRIAL_COUNT else _GRAY
            axes.plot(epochs, values, color=color, marker=".", linewidth=1, markersize=3)
        axes.set(xlabel="epochs", ylabel=f"validation {metric}")
        return render_svg(figure)


def _plot_pareto_front(
    trials: Sequence[TrialRecord],
    metric: Metric,
    costs: Sequence[float],
    axis_label: str,
    allow_log_axis: bool,
) -> str:
    """Plot each trial's final `metric` over its cost, and the best value up to each cost."""
    objectives = np.array(
        [trial.history[-1].scores.get_objective_value(metric) for trial in trials]
    )
    order = np.lexsort((-objectives, np.array(costs)))
    sorted_costs, running_best = np.array(costs)[order], np.maximum.accumulate(objectives[order])
    is_on_front = np.append(True, np.diff(running_best) > 0)
    sign = get_metric_sign(metric)
    best_values = sign * running_best
    min_cost, max_cost = sorted_costs[0], sorted_costs[-1]
    with _create_chart() as (figure, axes):
        axes.plot(sorted_costs, sign * objectives[order], "o", color=_GRAY, markersize=4)
        axes.step(sorted_costs, best_values, where="post", color=_BLUE, linewidth=1.2)
        axes.plot(
            sorted_costs[is_on_front], best_values[is_on_front], "o", color=_BLUE, markersize=4.5
        )
        axes.set(xlabel=axis_label, ylabel=f"validation {metric}")
        if allow_log_axis and min_cost > 0 and max_cost > _MIN_LOG_AXIS_RATIO * min_cost:
            axes.set_xscale("log")
            axes.xaxis.set_minor_formatter(NullFormatter())
        else:
            axes.xaxis.set_major_locator(MaxNLocator(4))
        if max_cost >= 10_000:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        return render_svg(figure)


def _draw_diagonal(axes: Axes) -> None:
    axes.plot([0, 1], [0, 1], color=_GRAY, linewidth=1, linestyle=":")


@contextmanager
def _create_chart() -> Iterator[tuple[Figure, Axes]]:
    """Yield an empty chart. `PLOT_STYLE` applies only within the context, so render it there."""
    with matplotlib.rc_context(PLOT_STYLE):  # type: ignore[arg-type]
        figure = Figure((3.7, 3))
        figure.subplots_adjust(left=0.19, right=0.96, top=0.96, bottom=0.15)
        yield figure, figure.subplots()
