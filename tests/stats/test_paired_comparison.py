"""The paired comparison of two models."""

from dataclasses import replace

import numpy as np

from automed.stats.paired_comparison import compute_paired_differences
from tests.simulated import sample_predictions
from tests.stats.helpers import GROUPED, create_hard_predictions


def test_only_different_models_differ_significantly():
    better = sample_predictions(GROUPED, np.random.default_rng(0))
    noise = np.random.default_rng(1).dirichlet([1, 1], len(better.labels))
    worse = replace(better, probabilities=(better.probabilities + noise) / 2)
    assert compute_paired_differences(worse, better)["auc"].verdict == "the second is better"
    assert compute_paired_differences(better, worse)["log_loss"].verdict != "the second is better"
    verdicts = {result.verdict for result in compute_paired_differences(better, better).values()}
    assert verdicts == {"not distinguishable with this data"}


def test_difference_in_single_image_class_is_not_significant():
    labels = np.repeat([0, 1], [200, 1])
    incorrect = create_hard_predictions(labels, np.zeros_like(labels))
    correct = create_hard_predictions(labels, labels)
    result = compute_paired_differences(incorrect, correct)["balanced_accuracy"]
    assert (result.difference, result.verdict) == (0.5, "not distinguishable with this data")
