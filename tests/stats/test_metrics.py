"""Point estimates, against published values and scikit-learn."""

from typing import get_args

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from automed.core.config import Metric
from automed.stats.bootstrap import GroupedPredictions, get_objective_values
from automed.stats.metrics import METRIC_SPECS, Scores, compute_evaluation, compute_scores
from automed.tuning.strategies.compare.final_fit import is_significantly_worse


def evaluate_confusion_counts(counts):
    """`counts` is a 2 x 2 confusion matrix in row-major order."""
    labels, predicted = np.repeat([0, 0, 1, 1], counts), np.repeat([0, 1, 0, 1], counts)
    probabilities = np.eye(2, dtype=np.float32)[predicted]
    return compute_evaluation(labels, probabilities, ["negative", "positive"])


def sample_probabilities(labels, separation, rng):
    positive = expit(rng.normal(separation * (labels - 0.5)))
    return np.stack([1 - positive, positive], axis=1)


def test_skin_cancer_metrics_match_paper():
    result = evaluate_confusion_counts([324, 36, 23, 277])
    assert result.confusion_matrix == [[324, 36], [23, 277]]
    values = (result.accuracy, result.f1, result.balanced_accuracy)
    assert values == pytest.approx((0.9106, 0.9102, 0.9117), abs=5e-5)


def test_chest_xray_metrics_match_paper():
    positive = evaluate_confusion_counts([225, 17, 2, 396]).per_class["positive"]
    values = (positive.f1, positive.precision, positive.recall)
    assert values == pytest.approx((0.9766, 0.9588, 0.9950), abs=5e-5)


def test_auc_is_macro_averaged_one_vs_rest():
    rng = np.random.default_rng(0)
    labels, probabilities = rng.choice(3, 200, p=[0.7, 0.2, 0.1]), rng.dirichlet(np.ones(3), 200)
    expected = roc_auc_score(labels, probabilities, multi_class="ovr")
    assert compute_scores(labels, probabilities).auc == pytest.approx(expected)


def test_absent_class_is_undefined_and_excluded_from_averages():
    probabilities = np.array([[0.8, 0.1, 0.1], [0.1, 0.8, 0.1]])
    result = compute_evaluation(np.array([0, 1]), probabilities, ["a", "b", "c"])
    assert (result.auc, result.balanced_accuracy, result.f1) == (1, 1, 1)
    assert (result.per_class["c"].recall, result.per_class["c"].auc) == (None, None)


def test_every_metric_has_spec_and_scores_field():
    assert set(get_args(Metric)) == set(METRIC_SPECS) == set(Scores.model_fields)


@pytest.mark.parametrize("metric", METRIC_SPECS)
def test_objective_value_is_higher_for_better_model_and_matches_bootstrap(metric):
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], 100)
    worse, better = (sample_probabilities(labels, separation, rng) for separation in (0, 3))
    objective_value = compute_scores(labels, better).get_objective_value(metric)
    assert objective_value > compute_scores(labels, worse).get_objective_value(metric)
    metrics = GroupedPredictions.from_arrays(labels, better).compute_metrics()
    assert get_objective_values(metrics, metric) == pytest.approx(objective_value)


def test_undefined_auc_falls_back_to_negative_log_loss():
    labels, probabilities = np.array([0, 0]), np.array([[0.8, 0.2], [0.6, 0.4]])
    expected = pytest.approx(np.log([0.8, 0.6]).mean())
    assert compute_scores(labels, probabilities).get_objective_value("auc") == expected
    metrics = GroupedPredictions.from_arrays(labels, probabilities).compute_metrics()
    assert get_objective_values(metrics, "auc") == expected


def test_final_fit_is_rejected_only_if_significantly_worse():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], 40)
    equal_models = [sample_probabilities(labels, 2, rng) for _ in range(2)]
    worse, better = sorted(equal_models, key=lambda model: compute_scores(labels, model).auc)
    assert not is_significantly_worse(labels, better, worse, "auc")
    assert not is_significantly_worse(labels, worse, better, "auc")
    for metric in ("auc", "log_loss"):
        assert is_significantly_worse(labels, sample_probabilities(labels, 0, rng), better, metric)
