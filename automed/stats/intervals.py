"""Test metrics with 95% confidence intervals, and the majority-class baseline."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import betaincinv, stdtrit

from automed.stats.bootstrap import FloatArray, GroupedPredictions, MetricArrays
from automed.stats.metrics import ClassScores, Evaluation, Interval, compute_evaluation

MAX_RESAMPLE_COUNT = 1000
_MIN_RESAMPLE_COUNT = 200
_MAX_BOOTSTRAP_COST = 3e9  # images times classes times resamples
# Patient-level metrics omit patients with several labels, and are not reported above this fraction.
_MAX_MIXED_PATIENT_FRACTION = 0.05
_CLASS_METRICS = ("sensitivity", "specificity", "precision", "f1", "auc", "average_precision")
_SKEWED_METRICS = ("log_loss", "brier")  # a few images contribute most of their value


def compute_resample_count(predictions: GroupedPredictions) -> int:
    """Return the number of bootstrap resamples, which is lower for a large test set."""
    affordable_count = _MAX_BOOTSTRAP_COST / predictions.probabilities.size
    return int(np.clip(affordable_count, _MIN_RESAMPLE_COUNT, MAX_RESAMPLE_COUNT))


def evaluate_with_intervals(
    predictions: GroupedPredictions,
    classes: Sequence[str],
    positive: str | None,
    has_patients: bool,
) -> Evaluation:
    """Return all metrics of `predictions`, with intervals from a bootstrap over its groups.

    Args:
        predictions: The test images' labels, probabilities and groups.
        classes: Class names, in the order of the probabilities.
        positive: The disease class. Without it there is no overall sensitivity or specificity.
        has_patients: The groups are patients, not only sets of duplicate images. The result then
            includes patient-level metrics, if they are defined.
    """
    point_estimates = compute_evaluation(
        predictions.labels, predictions.probabilities, classes, predictions.decision
    )
    group_count = predictions.group_count
    observed = predictions.compute_metrics()
    resampled = _bootstrap_with_correction(predictions)
    per_class = {
        name: _add_class_intervals(
            point_estimates.per_class[name], class_index, observed, resampled, group_count
        )
        for class_index, name in enumerate(classes)
    }
    metrics = _select_scalar_metrics(observed)
    intervals = {
        name: _compute_overall_interval(name, observed, resampled, group_count)
        for name in metrics
        if group_count > 1
    }
    majority_metrics = _create_majority_baseline(predictions).compute_metrics()
    baseline = _select_scalar_metrics(majority_metrics)
    if positive is not None:
        positive_scores = per_class[positive]
        for name in ("sensitivity", "specificity"):
            if (value := getattr(positive_scores, name)) is not None:
                metrics[name] = value
                baseline[name] = float(majority_metrics[f"class {name}"][classes.index(positive)])
                if name in positive_scores.intervals:
                    intervals[name] = positive_scores.intervals[name]

    by_patient = None
    if has_patients and (patient_predictions := _average_by_patient(predictions)):
        by_patient = evaluate_with_intervals(
            patient_predictions, classes, positive, has_patients=False
        )
    fields: dict[str, Any] = {
        **metrics,
        **point_estimates.model_dump(exclude_unset=True),
        "per_class": per_class,
        "positive": positive,
        "intervals": intervals,
        "baseline": baseline,
        "patients": group_count if has_patients else None,
        "by_patient": by_patient,
    }
    return Evaluation(**fields)


def _bootstrap_with_correction(predictions: GroupedPredictions) -> MetricArrays:
    """Return resampled metrics in which the areas under curves are spread by Student's t.

    The variance of such an area is estimated from the rarest class, which may have few groups.
    """
    resampled = predictions.bootstrap_metrics(compute_resample_count(predictions), prior_seed=0)
    correction = stdtrit(max(2, predictions.min_class_group_count), 0.975) / 1.96
    for name in ("auc", "average_precision"):
        mean = resampled[name].mean()
        resampled[name] = mean + (resampled[name] - mean) * correction
    return resampled


def _select_scalar_metrics(metrics: MetricArrays) -> dict[str, float]:
    """Return the metrics that are defined and are not per-class."""
    return {
        name: float(value)
        for name, value in metrics.items()
        if value.ndim == 0 and not np.isnan(value)
    }


def _add_class_intervals(
    scores: ClassScores,
    class_index: int,
    observed: MetricArrays,
    resampled: MetricArrays,
    group_count: int,
) -> ClassScores:
    """Return `scores` with intervals, and with the metrics that only the bootstrap computes."""
    values = {name: float(observed[f"class {name}"][class_index]) for name in _CLASS_METRICS}
    values = {name: value for name, value in values.items() if not math.isnan(value)}
    intervals = {
        name: _compute_proportion_interval(
            value, resampled[f"class {name}"][class_index], group_count
        )
        for name, value in values.items()
    }
    added = {name: values.get(name) for name in ("sensitivity", "specificity", "average_precision")}
    return scores.model_copy(update=added | {"intervals": intervals})


def _compute_overall_interval(
    name: str, observed: MetricArrays, resampled: MetricArrays, group_count: int
) -> Interval:
    value, samples = float(observed[name]), resampled[name]
    half_width = stdtrit(max(1, group_count - 1), 0.975) * samples.std()
    if name in _SKEWED_METRICS:  # symmetric on a logarithmic scale
        factor = math.exp(half_width / value) if value else 1
        return value / factor, value * factor
    if name == "calibration_error":  # biased upward: sampling noise gives every bin a residual
        noise = resampled["calibration residuals"] - observed["calibration residuals"][:, None]
        max_bias = float(np.quantile(np.abs(noise).sum(axis=0), 0.95))
        return max(0, value - max_bias), min(1, value + half_width)
    if name == "mcc":  # in [-1, 1]
        low, high = _compute_proportion_interval((value + 1) / 2, (samples + 1) / 2, group_count)
        return 2 * low - 1, 2 * high - 1
    return _compute_proportion_interval(value, samples, group_count)


def _compute_proportion_interval(value: float, samples: FloatArray, group_count: int) -> Interval:
    """Return Jeffreys' interval at the effective sample size implied by `samples`' variance.

    A percentile interval has too little coverage near 0 and 1, where it shrinks to a point.
    """
    value = min(max(value, 0), 1)
    mean, variance = float(samples.mean()), samples.var()
    sample_size = max(1, mean * (1 - mean) / variance - 1) if variance > 1e-12 else group_count
    alpha, beta = value * sample_size + 0.5, (1 - value) * sample_size + 0.5
    low, high = betaincinv(alpha, beta, [0.025, 0.975])
    return min(float(low), value), max(float(high), value)


def _create_majority_baseline(predictions: GroupedPredictions) -> GroupedPredictions:
    """Return a copy in which every image's probabilities are the class frequencies of `labels`."""
    counts = np.bincount(predictions.labels, minlength=predictions.probabilities.shape[1])
    frequencies = (counts / counts.sum()).astype(np.float32)
    probabilities = np.tile(frequencies, (len(predictions.labels), 1))
    return replace(predictions, probabilities=probabilities, decision=None)


def _average_by_patient(predictions: GroupedPredictions) -> GroupedPredictions | None:
    """Return one prediction for each single-label patient: the mean of its images' probabilities.

    Return None if every patient has one image, or if too many patients have several labels.
    """
    patient_ids, patient_count = predictions.group_ids, predictions.group_count
    labels = np.zeros(patient_count, np.int64)
    labels[patient_ids] = predictions.labels
    is_mixed = np.bincount(patient_ids, predictions.labels != labels[patient_ids]) > 0
    if patient_count == len(patient_ids) or is_mixed.mean() > _MAX_MIXED_PATIENT_FRACTION:
        return None
    image_counts = np.bincount(patient_ids)
    means = np.zeros((patient_count, predictions.probabilities.shape[1]))
    np.add.at(means, patient_ids, predictions.probabilities / image_counts[patient_ids, None])
    return GroupedPredictions.from_arrays(
        labels[~is_mixed], means[~is_mixed].astype(np.float32), predictions.decision
    )
