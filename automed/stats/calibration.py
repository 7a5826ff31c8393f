"""Probability calibration: one logit scale, and one bias for each class."""

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from automed.stats.metrics import Probabilities
from automed.stats.schema import Calibration

Logits = NDArray[np.float64]  # (images, classes)
Labels = NDArray[np.int64]  # each image's class index

_PRIOR_IMAGE_COUNT = 2  # the weight of the prior (scale 1, biases 0), as a number of images
_SCALE_BOUNDS = (0.05, 1.5)


def fit_calibration(probabilities: Probabilities, labels: Labels) -> Calibration:
    """Return the calibration that minimizes the log-loss of held-out `probabilities`.

    The biases are needed because training oversamples rare classes, which temperature scaling
    alone cannot correct.
    """
    sample_weights = np.full(len(labels), 1 / len(labels))
    logits = compute_log_probabilities(probabilities)
    scale, bias, _ = fit_scale_and_bias(logits, labels, sample_weights)
    return Calibration(scale=scale, bias=bias.tolist())


def apply_calibration(probabilities: Probabilities, calibration: Calibration) -> Probabilities:
    """Return calibrated probabilities with the shape of `probabilities`."""
    logits = calibration.scale * compute_log_probabilities(probabilities) + calibration.bias
    return np.asarray(softmax(logits, axis=1), np.float32)


def compute_log_probabilities(probabilities: Probabilities) -> Logits:
    """Return natural logarithms, which are finite even where a probability is 0."""
    return np.asarray(np.log(np.maximum(probabilities, 1e-38), dtype=np.float64))


def fit_scale_and_bias(
    logits: Logits, labels: Labels, sample_weights: NDArray[np.float64]
) -> tuple[float, NDArray[np.float64], Logits]:
    """Minimize the regularized log-loss under `sample_weights`, which sum to 1.

    Returns:
        The scale, the bias of each class, and the calibrated log-probabilities.
    """
    class_count = logits.shape[1]
    prior_weight = _PRIOR_IMAGE_COUNT / len(labels)
    prior_mean = np.append(1.0, np.zeros(class_count))  # the scale, then the biases
    one_hot = np.eye(class_count)[labels]

    def calibrate_logits(parameters: NDArray[np.float64]) -> Logits:
        calibrated: Logits = log_softmax(parameters[0] * logits + parameters[1:], axis=1)
        return calibrated

    def compute_loss_and_gradient(
        parameters: NDArray[np.float64],
    ) -> tuple[float, NDArray[np.float64]]:
        log_probabilities = calibrate_logits(parameters)
        residuals = (np.exp(log_probabilities) - one_hot) * sample_weights[:, None]
        loss = -(log_probabilities * one_hot).sum(axis=1) @ sample_weights
        gradient = np.append((residuals * logits).sum(), residuals.sum(axis=0))
        offset = parameters - prior_mean
        return loss + prior_weight / 2 * np.square(offset).sum(), gradient + prior_weight * offset

    # If a class is absent from `labels`, class frequencies cannot be estimated: the biases stay 0.
    bias_bounds = (None, None) if one_hot.any(axis=0).all() else (0, 0)
    bounds = [_SCALE_BOUNDS, *[bias_bounds] * class_count]
    solution = minimize(
        compute_loss_and_gradient, prior_mean, jac=True, method="L-BFGS-B", bounds=bounds
    ).x
    return float(solution[0]), solution[1:], calibrate_logits(solution)
