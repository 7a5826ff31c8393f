"""Confidence intervals, the majority-class baseline and patient-level metrics."""

import numpy as np
import pytest

from automed.stats.bootstrap import GroupedPredictions
from automed.stats.intervals import evaluate_with_intervals
from tests.simulated import estimate_coverage, sample_predictions
from tests.stats.helpers import GROUPED, SMALL, create_hard_predictions


def test_positive_class_defines_sensitivity_and_specificity():
    counts = [225, 17, 2, 396]  # the paper's chest X-ray confusion matrix
    labels, predicted = np.repeat([0, 0, 1, 1], counts), np.repeat([0, 1, 0, 1], counts)
    probabilities = (np.eye(2)[predicted] * 0.8 + 0.1).astype(np.float32)
    predictions = GroupedPredictions.from_arrays(labels, probabilities)
    result, swapped, without_positive = (
        evaluate_with_intervals(predictions, ["normal", "pneumonia"], positive, has_patients=False)
        for positive in ("pneumonia", "normal", None)
    )
    assert (result.sensitivity, result.specificity) == pytest.approx((396 / 398, 225 / 242))
    assert (swapped.specificity, swapped.sensitivity) == pytest.approx((396 / 398, 225 / 242))
    assert (result.auc, result.calibration_error) == pytest.approx((0.9624, 0.0703), abs=5e-5)
    names = ("accuracy", "auc", "sensitivity", "specificity", "mcc")
    assert [result.baseline[name] for name in names] == pytest.approx([398 / 640, 0.5, 1, 0, 0])
    assert without_positive.sensitivity is None


@pytest.mark.parametrize("scenario", [SMALL, GROUPED])
def test_coverage_is_near_95_percent(scenario):
    coverage = estimate_coverage(scenario, 400)
    assert coverage.pop("calibration_error") >= 0.92  # conservative by design
    assert {name: rate for name, rate in coverage.items() if not 0.92 <= rate <= 0.98} == {}


def test_perfect_predictions_on_few_images_have_wide_intervals():
    labels = np.arange(20) % 2
    predictions = create_hard_predictions(labels, labels)
    result = evaluate_with_intervals(predictions, "ab", "b", has_patients=False)
    for name in ("auc", "accuracy", "sensitivity"):
        low, high = result.intervals[name]
        assert 0.7 < low < 0.95 and high == 1


def test_rare_class_without_errors_has_wide_intervals():
    labels = np.repeat([0, 1], [200, 10])
    perfect_recall = create_hard_predictions(labels, np.repeat([0, 1], [180, 30]))
    result = evaluate_with_intervals(perfect_recall, "ab", "b", has_patients=False)
    assert result.intervals["balanced_accuracy"][0] < 0.88
    perfect_precision = create_hard_predictions(labels, np.repeat([0, 1], [209, 1]))
    result = evaluate_with_intervals(perfect_precision, "ab", "b", has_patients=False)
    assert result.per_class["b"].intervals["precision"][0] < 0.4


def test_patient_is_unit_of_resampling_and_of_patient_metrics():
    predictions = sample_predictions(SMALL, np.random.default_rng(0))
    repeated_predictions = predictions.select_images(np.arange(156).repeat(5))
    single = evaluate_with_intervals(predictions, "ab", None, has_patients=True)
    repeated = evaluate_with_intervals(repeated_predictions, "ab", None, has_patients=True)
    assert repeated.intervals["auc"] == pytest.approx(single.intervals["auc"], abs=0.005)
    assert (single.by_patient, repeated.by_patient.images, repeated.patients) == (None, 156, 156)
    assert repeated.by_patient.auc == pytest.approx(single.auc)
    mixed_labels = GroupedPredictions.from_arrays(
        predictions.labels, predictions.probabilities, group_ids=np.arange(156) // 4
    )
    assert evaluate_with_intervals(mixed_labels, "ab", None, has_patients=True).by_patient is None
