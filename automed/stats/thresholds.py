"""Decision weights, which turn probabilities into a class, fitted on validation images."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

from automed.core.config import Metric, SearchConfig
from automed.stats.calibration import (
    Labels,
    apply_calibration,
    compute_log_probabilities,
    fit_calibration,
)
from automed.stats.metrics import METRIC_SPECS, Probabilities, compute_scores
from automed.stats.schema import PostprocessingRecord

_CANDIDATE_THRESHOLD_COUNT = 201
_LOG_ODDS_MARGIN = 0.01  # exceeds the rounding error of an exported model


def fit_postprocessing(
    options: SearchConfig, classes: Sequence[str], labels: Labels, probabilities: Probabilities
) -> PostprocessingRecord:
    """Fit the calibration, then the decision weights, to one network's validation predictions."""
    calibration = fit_calibration(probabilities, labels)
    calibrated = apply_calibration(probabilities, calibration)
    decision_weights = fit_decision_weights(options, classes, labels, calibrated)
    return PostprocessingRecord(
        calibration=calibration,
        decision=decision_weights,
        val=compute_scores(labels, calibrated, decision_weights),
    )


def fit_decision_weights(
    options: SearchConfig, classes: Sequence[str], labels: Labels, probabilities: Probabilities
) -> list[float] | None:
    """Return the `decision_weights` of `predict_classes`, or None for the unweighted argmax.

    The weights reach `options.sensitivity` if it is set, and otherwise maximize `options.metric`.
    """
    if not (METRIC_SPECS[options.metric].uses_predicted_class or options.sensitivity):
        return None
    has_all_classes = np.bincount(labels, minlength=len(classes)).all()
    if len(classes) > 2:
        if not has_all_classes:
            return None
        return _fit_multiclass_weights(labels, probabilities, options.metric)
    log_probabilities = compute_log_probabilities(probabilities)
    log_odds = log_probabilities[:, 1] - log_probabilities[:, 0]
    if options.sensitivity and options.positive is not None:
        positive_index = classes.index(options.positive)
        sign = 1 if positive_index else -1
        positive_log_odds = sign * log_odds[labels == positive_index]
        threshold = sign * _find_sensitivity_threshold(positive_log_odds, options.sensitivity)
    elif has_all_classes:
        threshold = _find_metric_threshold(log_odds, labels, options.metric)
    else:
        return None
    return [float(expit(threshold)), float(expit(-threshold))]


def compute_min_positive_count(sensitivity: float) -> int:
    """Return how many positive validation images a threshold for `sensitivity` in (0, 1) needs."""
    return math.ceil(sensitivity / (1 - sensitivity) - 1e-9)


def _find_sensitivity_threshold(log_odds: NDArray[np.float64], sensitivity: float) -> float:
    """Return the highest threshold whose expected sensitivity on new images is `sensitivity`.

    `log_odds` holds n positive images' values. A new positive image is equally likely to fall into
    each of the n + 1 intervals between them.
    """
    count_above = min(len(log_odds), math.ceil(sensitivity * (len(log_odds) + 1) - 1e-9))
    return float(np.sort(log_odds)[-count_above]) - _LOG_ODDS_MARGIN


def _find_metric_threshold(log_odds: NDArray[np.float64], labels: Labels, metric: Metric) -> float:
    """Return the log-odds threshold that maximizes `metric` for two classes.

    The counts are smoothed with a logistic kernel, so that single images do not set the threshold.
    """
    class_log_odds = [log_odds[labels == label] for label in (0, 1)]
    within_class_deviation = np.mean([values.std() for values in class_log_odds])
    bandwidth = max(within_class_deviation * len(log_odds) ** -0.2 / 2, 1e-3)
    low, high = np.quantile(log_odds, [0.005, 0.995])
    thresholds = np.linspace(low, high, _CANDIDATE_THRESHOLD_COUNT)
    # In this order, argmax resolves a tie in favour of the probability nearest to 0.5.
    thresholds = np.append(0, thresholds[np.argsort(np.abs(thresholds))])
    true_counts = np.bincount(labels)[:, None]
    counts_above = np.array(
        [
            [expit((values - threshold) / bandwidth).sum() for threshold in thresholds]
            for values in class_log_odds
        ]
    )
    correct_counts = np.array([true_counts[0] - counts_above[0], counts_above[1]])
    total_above = counts_above.sum(axis=0)
    predicted_counts = np.array([len(log_odds) - total_above, total_above])
    # Shape (classes, thresholds). The sum over the classes is proportional to the metric.
    class_terms = {
        "accuracy": correct_counts,
        "balanced_accuracy": correct_counts / true_counts,
        "f1": correct_counts / (true_counts + predicted_counts),
    }
    return float(thresholds[class_terms[metric].sum(axis=0).argmax()])


def _fit_multiclass_weights(
    labels: Labels, probabilities: Probabilities, metric: Metric
) -> list[float] | None:
    """Return the class frequencies raised to the negative exponent that maximizes `metric`.

    The optimal exponent is 0 for accuracy and 1 for balanced accuracy. For others it is searched.
    """
    if metric == "accuracy":
        return None
    frequencies = np.bincount(labels) / len(labels)
    exponents = [1.0] if metric == "balanced_accuracy" else [0.5, 0.25, 0.75, 0, 1]
    candidates: list[list[float]] = [(frequencies**-exponent).tolist() for exponent in exponents]

    def compute_objective_value(decision_weights: list[float]) -> float:
        return compute_scores(labels, probabilities, decision_weights).get_objective_value(metric)

    return max(candidates, key=compute_objective_value)
