"""Greedy ensemble selection from validation predictions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from automed.core.config import Metric
from automed.stats.calibration import Labels, Logits, fit_scale_and_bias
from automed.stats.metrics import METRIC_SPECS, Probabilities

_ITERATION_COUNT = 16
_MAX_LOGIT_COUNT = 60_000  # images times classes, in the sample that guides the selection
_LOGIT_SCALES = (0.8, 1, 1.2, 1.5)
_MIN_RELATIVE_GAIN = 0.002  # the fraction of the loss that one more network must save


@dataclass(frozen=True)
class EnsembleWeights:
    """The ensemble's logits are the weighted sum of its trials' log probabilities, plus `bias`."""

    weights: dict[int, float]  # by trial id, largest first
    bias: NDArray[np.float64]  # by class
    probabilities: Probabilities  # of the validation images


def select_ensemble_weights(
    predictions: Mapping[int, Probabilities],
    labels: Labels,
    metric: Metric,
    is_allowed: Callable[[list[int]], bool],
) -> EnsembleWeights:
    """Add trials greedily, with replacement (Caruana et al. 2004), while `is_allowed` accepts them.

    The criterion is log loss, which is less noisy than `metric`, with the classes weighted as in
    `metric`. A single trial is always allowed.
    """
    logits = {i: np.log(np.maximum(p, 1e-6), dtype=np.float64) for i, p in predictions.items()}
    class_counts = np.bincount(labels, minlength=next(iter(logits.values())).shape[1])
    rows = np.random.default_rng(0).permutation(len(labels))[
        : _MAX_LOGIT_COUNT // len(class_counts)
    ]
    exponent = -0.5 if METRIC_SPECS[metric].is_macro_average else 0
    image_weights = class_counts[labels[rows]].astype(np.float64) ** exponent
    image_weights /= image_weights.sum()
    # Calibration removes the differences that come only from each trial's class balancing.
    calibrated = {
        trial_id: fit_scale_and_bias(values[rows], labels[rows], image_weights)[2]
        for trial_id, values in logits.items()
    }

    def compute_loss(mean_logits: Logits) -> float:
        true_classes = np.arange(len(rows)), labels[rows]
        return min(
            float(-log_softmax(scale * mean_logits, axis=1)[true_classes] @ image_weights)
            for scale in _LOGIT_SCALES
        )

    selected: list[int] = []
    total: Logits = np.zeros(1)
    best_loss = np.inf
    for size in range(1, _ITERATION_COUNT + 1):
        losses = {
            i: compute_loss((total + values) / size)
            * (1 + _MIN_RELATIVE_GAIN * (i not in selected))
            for i, values in calibrated.items()
            if not selected or i in selected or is_allowed([*dict.fromkeys(selected), i])
        }
        selected.append(min(losses, key=losses.__getitem__))
        total = total + calibrated[selected[-1]]
        loss = compute_loss(total / size) * (1 + _MIN_RELATIVE_GAIN * len(set(selected)))
        if loss < best_loss:
            best_loss, best = loss, list(selected)

    fractions = {
        i: best.count(i) / len(best) for i in sorted(set(best), key=best.count, reverse=True)
    }
    mean = np.sum([fraction * logits[i] for i, fraction in fractions.items()], axis=0)
    scale, bias, final = fit_scale_and_bias(mean, labels, np.full(len(labels), 1 / len(labels)))
    weights = {trial_id: scale * fraction for trial_id, fraction in fractions.items()}
    return EnsembleWeights(weights, bias, np.exp(final).astype(np.float32))
