"""Decision weights, evaluated on simulated images that they were not fitted to."""

import numpy as np
import pytest

from automed.core.config import parse_search_config
from automed.stats.bootstrap import GroupedPredictions
from automed.stats.metrics import predict_classes
from automed.stats.thresholds import fit_decision_weights
from tests.simulated import ClassifierScenario, sample_predictions
from tests.stats.helpers import SMALL


@pytest.mark.parametrize("positive", [0, 1])
def test_sensitivity_threshold_generalizes(positive):
    rng, options = np.random.default_rng(0), parse_search_config(positive=positive, sensitivity=0.9)
    test = sample_predictions(SMALL._replace(patient_count=20_000), rng)
    sensitivities = []
    for _ in range(200):
        validation = sample_predictions(SMALL, rng)
        weights = fit_decision_weights(
            options, ["0", "1"], validation.labels, validation.probabilities
        )
        predicted = predict_classes(test.probabilities, weights)
        sensitivities.append(np.mean(predicted[test.labels == positive] == positive))
    assert 0.895 < np.mean(sensitivities) < 0.93


@pytest.mark.parametrize("metric", ["accuracy", "balanced_accuracy", "f1"])
def test_metric_threshold_corrects_biased_model(metric):
    rng, bias = np.random.default_rng(0), np.float32([1, 60])
    validation = sample_predictions(ClassifierScenario(400, [0.8, 0.2], 1.3), rng)
    test = sample_predictions(ClassifierScenario(20_000, [0.8, 0.2], 1.3), rng)
    fitted_weights = fit_decision_weights(
        parse_search_config(metric=metric), "ab", validation.labels, validation.probabilities * bias
    )

    def compute_test_metric(weights):
        biased = GroupedPredictions.from_arrays(test.labels, test.probabilities * bias, weights)
        return biased.compute_metrics()[metric]

    optimum = max(compute_test_metric([ratio, 1]) for ratio in np.geomspace(1, 1000, 15))
    assert compute_test_metric(None) + 0.02 < optimum - 0.015 < compute_test_metric(fitted_weights)


@pytest.mark.parametrize("metric", ["auc", "log_loss"])
def test_probability_metric_has_no_decision_weights(metric):
    validation = sample_predictions(SMALL, np.random.default_rng(0))
    options = parse_search_config(metric=metric)
    assert fit_decision_weights(options, "ab", validation.labels, validation.probabilities) is None
