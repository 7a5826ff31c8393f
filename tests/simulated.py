"""Simulated classifiers and searches whose true metrics are known."""

from collections import defaultdict
from itertools import product
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, softmax

from automed.run_store.schema import FitRecord, TrialRecord, ValidationRecord
from automed.stats.bootstrap import GroupedPredictions
from automed.stats.effects import estimate_effects
from automed.stats.intervals import evaluate_with_intervals
from automed.stats.metrics import Scores


class ClassifierScenario(NamedTuple):
    """A test set and a classifier whose class means are `separation` standard deviations apart."""

    patient_count: int
    class_fractions: list[float]
    separation: float
    images_per_patient: float = 1  # the mean; most of the noise is common to a patient's images


CLASSIFIER_SCENARIOS = {
    "2 classes, 156 images": ClassifierScenario(156, [0.73, 0.27], 1.3),
    "2 classes, 200 patients with 3 images": ClassifierScenario(200, [0.6, 0.4], 1.3, 3),
    "7 uneven classes, 2,000 images": ClassifierScenario(
        2000, [0.67, 0.11, 0.11, 0.05, 0.035, 0.015, 0.01], 2
    ),
}


def sample_predictions(scenario, rng):
    """Return an overconfident classifier's predictions for a random test set."""
    patient_count, class_fractions, separation, images_per_patient = scenario
    class_count = len(class_fractions)
    image_counts = 1 + rng.poisson(images_per_patient - 1, patient_count)
    group_ids = np.arange(patient_count).repeat(image_counts)
    labels = rng.choice(class_count, patient_count, p=class_fractions)[group_ids]
    noise = 0.8 * rng.normal(size=(patient_count, class_count))[group_ids]
    noise += 0.6 * rng.normal(size=noise.shape)
    features = separation * np.eye(class_count)[labels] + noise
    logits = separation * features + np.log(class_fractions)
    probabilities = softmax(1.3 * logits, axis=1).astype(np.float32)
    return GroupedPredictions.from_arrays(labels, probabilities, None, group_ids)


def estimate_coverage(scenario, run_count):
    """Return, by metric, the fraction of `run_count` intervals that contain the true value."""
    rng = np.random.default_rng(0)
    classes = list("abcdefg"[: len(scenario.class_fractions)])
    population = sample_predictions(scenario._replace(patient_count=300_000), rng)
    true_metrics = population.compute_metrics()
    is_covered = defaultdict(list)
    for _ in range(run_count):
        predictions = sample_predictions(scenario, rng)
        evaluation = evaluate_with_intervals(predictions, classes, None, has_patients=False)
        for name, (low, high) in evaluation.intervals.items():
            is_covered[name].append(low <= true_metrics[name] <= high)
        for name, (low, high) in evaluation.per_class["b"].intervals.items():
            is_covered[f"a class's {name}"].append(low <= true_metrics[f"class {name}"][1] <= high)
    return {name: fmean(results) for name, results in is_covered.items()}


class SearchScenario(NamedTuple):
    """A grid search over `choices` with `repeats` seeds and `image_count` validation images."""

    choices: dict[str, list]
    repeats: int
    image_count: int = 300


SEARCH_SCENARIOS = {
    "3 choices, 3 repeats": SearchScenario({"attention": ["none", "se", "sk"]}, 3),
    "18 configurations, one seed": SearchScenario(
        {"attention": ["none", "se", "sk"], "width": [1, 2, 3], "reduction": [4, 16]}, 1
    ),
}
_BASE_SEPARATION = 1.2
_SEED_STANDARD_DEVIATION = 0.08


def simulate_search(scenario, effect_size, rng):
    """Return trial records in which `attention: se` adds `effect_size` to the class separation.

    Part of the noise on each image is specific to the configuration.
    """
    choices, repeats, image_count = scenario
    labels = np.arange(image_count) % 2
    common_noise = rng.normal(size=image_count)
    noise_by_choice = {
        (key, value): rng.normal(size=image_count) for key in choices for value in choices[key]
    }
    weights = np.random.default_rng(0).standard_exponential((image_count, 201))
    weights[:, 0] = 1  # the first column gives the observed AUC, and the others are resamples
    trials = []
    for trial_id, values in enumerate(product(*choices.values()), start=1):
        params = dict(zip(choices, values, strict=True))
        trial_noise = sum(noise_by_choice[choice] for choice in params.items()) / len(params) ** 0.5
        mean_separation = _BASE_SEPARATION + effect_size * (params["attention"] == "se")
        fits, resampled = [], []
        for seed in range(repeats):
            separation = mean_separation + rng.normal(0, _SEED_STANDARD_DEVIATION)
            seed_noise = rng.normal(size=image_count)
            noise = 0.84**0.5 * common_noise + 0.3 * trial_noise + 0.07**0.5 * seed_noise
            logits = np.stack([np.zeros(image_count), separation * labels + noise], axis=1)
            predictions = GroupedPredictions.from_arrays(labels, softmax(logits, axis=1))
            auc, *resampled_aucs = predictions.compute_weighted_metrics(weights)["auc"]
            scores = Scores(**dict.fromkeys(Scores.model_fields, auc))
            fits.append(FitRecord(seed=seed, fold=None, epochs=1, train_loss=1, scores=scores))
            resampled.append(resampled_aucs)
        mean_resampled = np.mean(resampled, axis=0).tolist()
        trials.append(create_trial_record(trial_id, params, fits, mean_resampled))
    return trials


def create_trial_record(trial_id, params, fits, resampled):
    """Return the record of a completed trial."""
    return TrialRecord(
        trial=trial_id,
        state="complete",
        params=params,
        model={},
        recipe={},
        resolution=32,
        parameters=1000 * trial_id,
        macs=10**6 + 9999 * trial_id,
        history=[ValidationRecord(**fits[0].model_dump())],
        fits=fits if len(fits) > 1 else [],
        resampled=resampled,
    )


class DetectionRates(NamedTuple):
    """Fractions of simulated searches."""

    any: float  # in which any effect is significant
    detection_rate: float  # in which `se` is significantly better than `none`
    coverage: float  # in which the interval of `se` against `none` contains the true effect


def estimate_detection_rates(scenario, effect_size, run_count):
    """Simulate `run_count` searches and compare their estimated effects with the true one."""
    rng = np.random.default_rng(0)
    scale = (2 + _SEED_STANDARD_DEVIATION**2) ** 0.5
    true_gain = ndtr((_BASE_SEPARATION + effect_size) / scale) - ndtr(_BASE_SEPARATION / scale)
    results = []
    for _ in range(run_count):
        effects = estimate_effects(simulate_search(scenario, effect_size, rng), "auc")
        intervals = {(effect.value, effect.against): effect.interval for effect in effects}
        low, high = intervals["se", "none"]
        results.append(
            (any(effect.winner for effect in effects), low > 0, low <= true_gain <= high)
        )
    return DetectionRates(*np.mean(results, axis=0))
