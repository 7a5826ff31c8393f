"""Greedy ensemble selection and its calibration."""

import numpy as np
import pytest
from scipy.special import softmax

from automed.core.config import parse_search_config
from automed.stats.metrics import predict_classes
from automed.stats.thresholds import fit_decision_weights
from automed.tuning.ensemble_selection import select_ensemble_weights


def fit_decision(probabilities, labels, metric):
    return fit_decision_weights(parse_search_config(metric=metric), "abc", labels, probabilities)


def create_noisy_predictions(labels, seed, noise=1.5, bias=0.0):
    rng = np.random.default_rng(seed)
    logits = 2 * np.eye(3)[labels] + rng.normal(0, noise, (len(labels), 3)) + bias
    return softmax(logits, axis=1).astype(np.float32)


def test_selection_takes_diverse_trials_and_skips_duplicates_and_noise():
    labels = np.arange(1500) % 3
    predictions = {
        1: create_noisy_predictions(labels, 1),
        2: create_noisy_predictions(labels, 1),
        3: create_noisy_predictions(labels, 3),
    }
    predictions[4] = create_noisy_predictions(np.random.default_rng(0).permutation(labels), 4)
    selection = select_ensemble_weights(predictions, labels, "auc", lambda trial_ids: True)
    assert set(selection.weights) == {1, 3}
    assert selection.weights[1] == pytest.approx(selection.weights[3], rel=0.35)
    assert (
        len(select_ensemble_weights(predictions, labels, "auc", lambda trial_ids: False).weights)
        == 1
    )


def test_selection_is_calibrated_to_class_proportions():
    labels = np.repeat([0, 1, 2], [1600, 300, 100])
    selection = select_ensemble_weights(
        {1: create_noisy_predictions(labels, 0, bias=[0, 1, 2])}, labels, "auc", lambda _: True
    )
    np.testing.assert_allclose(selection.probabilities.mean(axis=0), [0.8, 0.15, 0.05], atol=0.01)
    assert fit_decision(selection.probabilities, labels, "auc") is None

    def compute_mean_recall(rule):
        predicted = predict_classes(selection.probabilities, rule)
        return np.mean([np.mean(predicted[labels == n] == n) for n in range(3)])

    rule = fit_decision(selection.probabilities, labels, "balanced_accuracy")
    assert compute_mean_recall(rule) > compute_mean_recall(None) + 0.05


def test_class_missing_from_validation_gets_no_bias():
    labels = np.arange(200) % 2
    assert not select_ensemble_weights(
        {1: create_noisy_predictions(labels, 0)}, labels, "auc", lambda _: True
    ).bias.any()
    assert fit_decision(create_noisy_predictions(labels, 0), labels, "balanced_accuracy") is None
