"""Probability calibration."""

import numpy as np

from automed.stats.calibration import apply_calibration, fit_calibration
from tests.simulated import sample_predictions
from tests.stats.helpers import IMBALANCED


def test_calibration_corrects_class_rebalancing():
    validation = sample_predictions(IMBALANCED, np.random.default_rng(0))
    rebalanced = validation.probabilities / np.sqrt(IMBALANCED.class_fractions)
    calibrated = apply_calibration(rebalanced, fit_calibration(rebalanced, validation.labels))
    class_frequencies = np.bincount(validation.labels) / 2000
    np.testing.assert_allclose(calibrated.mean(axis=0), class_frequencies, atol=0.005)
