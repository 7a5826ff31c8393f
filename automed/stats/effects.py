"""The effect of each searched setting on the validation objective, with a significance test.

A linear model of the completed trials' objective values expresses each comparison as a weighted sum
of those values. Its variance has two components: training noise, estimated from repeated fits or
from the model's residuals, and the sampling of validation patients, estimated from bootstrap
resamples that are the same for all trials.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import stdtrit

from automed.core.config import Metric
from automed.stats.bootstrap import FloatArray
from automed.stats.factors import Factor, ParameterizedTrial, find_factors
from automed.stats.metrics import Scores
from automed.stats.schema import Effect

_MAX_PAIRWISE_LEVEL_COUNT = 6  # with more levels, each is compared only with the reference level
_MIN_COMPLETED_FRACTION = 0.8  # of its planned epochs, for a trial to be comparable
_MIN_DEGREES_OF_FREEDOM = 2
_MIN_REPEATS, _MAX_REPEATS = 3, 10  # suggested for a follow-up search
_DETECTABLE_STANDARD_ERRORS = 2.8  # an effect of this size is detected with 80% power


class _Validation(Protocol):
    @property
    def scores(self) -> Scores: ...


class _Launch(Protocol):
    @property
    def prunable(self) -> bool: ...


class ScoredTrial(ParameterizedTrial, Protocol):
    """The part of `automed.run_store.schema.TrialRecord` that `estimate_effects` reads."""

    @property
    def trial(self) -> int:
        """The trial id."""

    @property
    def state(self) -> str:
        """Only trials in the state "complete" are compared."""

    @property
    def recipe(self) -> Mapping[str, object]:
        """The training configuration, of which `epochs` and `patience` are read."""

    @property
    def epochs(self) -> float:
        """The number of epochs that were trained."""

    @property
    def history(self) -> Sequence[_Validation]:
        """The validation results, in chronological order."""

    @property
    def fits(self) -> Sequence[_Validation]:
        """The final validation result of each repeat and fold; empty for a single fit."""

    @property
    def resampled(self) -> Sequence[float]:
        """The objective value in each bootstrap resample of the validation patients."""

    @property
    def launch(self) -> _Launch | None:
        """Whether the trial was subject to pruning, if that is known."""


class VarianceEstimate(NamedTuple):
    """The training noise in one trial's mean objective value."""

    variance: float
    degrees_of_freedom: int


def estimate_effects(
    trials: Sequence[ScoredTrial], metric: Metric, has_shared_backbone: bool = False
) -> list[Effect]:
    """Return one effect for each compared pair of levels of each searched setting.

    Args:
        trials: All trials of a run. Pruned and shortened trials are ignored.
        metric: The objective of the search.
        has_shared_backbone: The trials are heads on one trained backbone. They give no evidence
            on how another backbone would rank them, so effects have intervals only with repeats.
    """
    trials = _select_comparable_trials(trials)
    if not (factors := find_factors(trials)):
        return []
    objective_values = np.array([_get_objective_values(trial, metric) for trial in trials])
    resampled = np.array([trial.resampled for trial in trials])
    terms = [(factor, level) for factor in factors for level in factor.levels]
    # A covariate for survivorship bias: trials that pruning did not stop score higher by chance.
    survived_pruning = [bool(trial.launch and trial.launch.prunable) for trial in trials]
    indicators = [_create_indicator(factor, level) for factor, level in terms]
    design = np.column_stack([*indicators, survived_pruning, np.ones(len(trials))])
    pseudoinverse = np.linalg.pinv(design, rcond=1e-9)
    noise = None
    if not has_shared_backbone or objective_values.shape[1] > 1:
        noise = _estimate_training_noise(objective_values, design, pseudoinverse)
    comparisons = [(factor, *pair) for factor in factors for pair in _list_level_pairs(factor)]

    effects = []
    for factor, reference, level in comparisons:
        contrast = np.zeros(len(pseudoinverse))
        contrast[terms.index((factor, level))] = 1
        contrast[terms.index((factor, reference))] = -1
        trial_weights = contrast @ pseudoinverse
        effect = Effect(setting=factor.key, value=level, against=reference, repeats=_MIN_REPEATS)
        # A contrast is not estimable if its setting only changed together with another one.
        if np.allclose(trial_weights @ design, contrast, atol=1e-6):
            effect = _add_estimate(
                effect, trial_weights, objective_values, resampled, noise, len(comparisons)
            )
        effects.append(effect)
    return effects


def _select_comparable_trials(trials: Sequence[ScoredTrial]) -> list[ScoredTrial]:
    """Return trials in id order, omitting those that pruning or the time budget stopped early."""
    completed = [trial for trial in trials if trial.state == "complete" and trial.resampled]
    max_fraction = min(1, max(map(_compute_completed_fraction, completed), default=1))
    min_fraction = _MIN_COMPLETED_FRACTION * max_fraction
    selected = [trial for trial in completed if _compute_completed_fraction(trial) >= min_fraction]
    return sorted(selected, key=lambda trial: trial.trial)


def _compute_completed_fraction(trial: ScoredTrial) -> float:
    """Return trained over planned epochs, or 1 if the trial has no fixed length."""
    planned_epochs = trial.recipe.get("epochs")
    uses_early_stopping = bool(trial.recipe.get("patience"))
    if uses_early_stopping or not trial.epochs or not isinstance(planned_epochs, int | float):
        return 1
    return trial.epochs / planned_epochs


def _get_objective_values(trial: ScoredTrial, metric: Metric) -> list[float]:
    """Return one value for each fit."""
    return [fit.scores.get_objective_value(metric) for fit in trial.fits or trial.history[-1:]]


def _create_indicator(factor: Factor, level: str) -> FloatArray:
    """Return the design column of `level`.

    The column is centred over the trials that the setting applies to, so that the parent of a
    conditional setting is estimated at that setting's average.
    """
    is_applicable = np.array([value is not None for value in factor.trial_levels])
    has_level = np.array([value == level for value in factor.trial_levels], np.float64)
    return np.where(is_applicable, has_level - has_level[is_applicable].mean(), 0)


def _list_level_pairs(factor: Factor) -> list[tuple[str, str]]:
    """Return the (reference, level) pairs to compare."""
    levels = factor.levels
    if len(levels) <= _MAX_PAIRWISE_LEVEL_COUNT:
        return list(combinations(levels, 2))
    return [(levels[0], level) for level in levels[1:]]


def _estimate_training_noise(
    objective_values: FloatArray, design: FloatArray, pseudoinverse: FloatArray
) -> VarianceEstimate | None:
    """Return the larger of the estimates from repeated fits and from the model's residuals.

    The residuals also contain the model's lack of fit. `objective_values` has the shape
    (trials, fits). Return None if neither estimate has enough degrees of freedom.
    """
    trial_count, fit_count = objective_values.shape
    trial_means, fit_means = objective_values.mean(axis=1), objective_values.mean(axis=0)
    # All trials use the same seeds and folds, so the main effect of a seed or fold is not noise.
    interactions = objective_values - trial_means[:, None] - fit_means + objective_values.mean()
    projection = design @ pseudoinverse
    residuals = trial_means - projection @ trial_means
    sums_of_squares = [
        (np.square(interactions).sum() / fit_count, (trial_count - 1) * (fit_count - 1)),
        (np.square(residuals).sum(), trial_count - round(projection.trace())),
    ]
    estimates = [
        VarianceEstimate(sum_of_squares / degrees_of_freedom, degrees_of_freedom)
        for sum_of_squares, degrees_of_freedom in sums_of_squares
        if degrees_of_freedom >= _MIN_DEGREES_OF_FREEDOM
    ]
    return max(estimates, default=None)


def _add_estimate(
    effect: Effect,
    trial_weights: FloatArray,
    objective_values: FloatArray,
    resampled: FloatArray,
    noise: VarianceEstimate | None,
    comparison_count: int,
) -> Effect:
    """Return `effect` with its gain and, if `noise` is known, its interval and sample size."""
    gain = float(trial_weights @ objective_values.mean(axis=1))
    if noise is None:
        return effect.model_copy(update={"gain": gain})
    fit_count, resample_count = objective_values.shape[1], resampled.shape[1]
    training_variance = noise.variance * np.square(trial_weights).sum()
    if fit_count > 1:  # a seed may shift all trials of one level together
        between_fit_variance = (trial_weights @ objective_values).var(ddof=1) / fit_count
        training_variance = max(training_variance, between_fit_variance)
    sampling_variance = (trial_weights @ resampled).var()
    variance = max(training_variance + sampling_variance, 1e-18)
    # Satterthwaite's degrees of freedom, and Bonferroni's significance level.
    degrees_of_freedom = variance**2 / (
        training_variance**2 / noise.degrees_of_freedom
        + sampling_variance**2 / resample_count
        + 1e-40
    )
    critical_value = float(stdtrit(degrees_of_freedom, 1 - 0.025 / comparison_count))
    half_width = critical_value * math.sqrt(variance)
    # The largest training variance at which a gain of this size would be detected.
    max_variance = gain**2 / _DETECTABLE_STANDARD_ERRORS**2 - sampling_variance
    repeats = 2 * noise.variance * fit_count / max_variance if max_variance > 0 else 0
    return effect.model_copy(
        update={
            "gain": gain,
            "interval": (gain - half_width, gain + half_width),
            "repeats": int(np.clip(math.ceil(repeats), _MIN_REPEATS, _MAX_REPEATS)),
            "needs_more_images": bool(max_variance <= 0),
        }
    )
