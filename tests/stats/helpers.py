"""Scenarios and predictions for the tests of `automed.stats`."""

import numpy as np

from automed.stats.bootstrap import GroupedPredictions
from tests.simulated import CLASSIFIER_SCENARIOS

SMALL, GROUPED, IMBALANCED = CLASSIFIER_SCENARIOS.values()


def create_hard_predictions(labels, predicted):
    """Return binary predictions that give the classes `predicted` the probability 1."""
    return GroupedPredictions.from_arrays(labels, np.eye(2, dtype=np.float32)[predicted])
