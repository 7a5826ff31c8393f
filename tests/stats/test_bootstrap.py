"""The weighted metrics of the bootstrap, against scikit-learn."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn import metrics

from tests.simulated import sample_predictions
from tests.stats.helpers import GROUPED, IMBALANCED


@pytest.mark.parametrize("scenario", [GROUPED, IMBALANCED])
def test_weighted_metrics_match_scikit_learn(scenario):
    rng = np.random.default_rng(0)
    predictions = sample_predictions(scenario, rng)
    probabilities = predictions.probabilities.round(1).astype(np.float64) + 0.01  # creates ties
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    predictions = replace(predictions, probabilities=probabilities)
    weights = rng.exponential(size=(predictions.group_count, 1))
    labels, predicted = predictions.labels, probabilities.argmax(axis=1)
    one_hot = np.eye(probabilities.shape[1])[labels]
    weighting = {"sample_weight": weights[predictions.group_ids, 0]}
    expected = {
        "auc": metrics.roc_auc_score(one_hot, probabilities, **weighting),
        "average_precision": metrics.average_precision_score(one_hot, probabilities, **weighting),
        "accuracy": metrics.accuracy_score(labels, predicted, **weighting),
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted, **weighting),
        "f1": metrics.f1_score(labels, predicted, average="macro", **weighting),
        "mcc": metrics.matthews_corrcoef(labels, predicted, **weighting),
        "log_loss": metrics.log_loss(labels, probabilities, **weighting),
        "brier": metrics.brier_score_loss(labels, probabilities, **weighting),
    }
    if probabilities.shape[1] > 3:
        expected["top3_accuracy"] = metrics.top_k_accuracy_score(
            labels, probabilities, k=3, **weighting
        )
    actual = predictions.compute_weighted_metrics(weights)
    assert {name: actual[name][0] for name in expected} == pytest.approx(expected)
