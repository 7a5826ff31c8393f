"""A run's trials as an Optuna study, for hyperparameter importance and for optuna-dashboard."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState, create_trial

from automed.core.config import Metric
from automed.run_store.schema import TrialRecord
from automed.stats.factors import find_factors
from automed.stats.metrics import get_metric_sign

MIN_TRIALS_FOR_IMPORTANCE = 8  # completed trials
_MIN_LOG_SCALE_RATIO = 10  # of a setting's largest value to its smallest
_OPTUNA_STATES = {
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
    "running": TrialState.RUNNING,
}
_STATES_WITH_VALUE = ("complete", "pruned")


def write_study(
    study_name: str, trials: Sequence[TrialRecord], metric: Metric, file: Path
) -> dict[str, float]:
    """Write `trials` to the Optuna journal `file`, and return each setting's importance.

    The importances sum to 1. There are none below `MIN_TRIALS_FOR_IMPORTANCE` completed trials.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    direction = StudyDirection.MAXIMIZE if get_metric_sign(metric) > 0 else StudyDirection.MINIMIZE
    storage = JournalStorage(JournalFileBackend(str(file)))
    study = optuna.create_study(study_name=study_name, storage=storage, direction=direction)
    study.add_trials(_convert_trials(sorted(trials, key=lambda trial: trial.trial), metric))
    if sum(trial.state == "complete" for trial in trials) < MIN_TRIALS_FOR_IMPORTANCE:
        return {}
    with warnings.catch_warnings(action="ignore"):
        return optuna.importance.get_param_importances(study)


def _convert_trials(trials: Sequence[TrialRecord], metric: Metric) -> list[FrozenTrial]:
    """Convert to Optuna's trials, with distributions that are inferred from the observed values."""
    params_by_trial: list[dict[str, object]] = [{} for _ in trials]
    distributions: dict[str, BaseDistribution] = {}
    for factor in find_factors(trials):
        key = factor.key
        values = (
            [trial.params.get(key) for trial in trials] if factor.is_range else factor.trial_levels
        )
        for params, value in zip(params_by_trial, values, strict=True):
            if value is not None:
                params[key] = value
        if numbers := [value for value in values if isinstance(value, int | float)]:
            low, high = min(numbers), max(numbers)
            is_log = low > 0 and high > _MIN_LOG_SCALE_RATIO * low
            distributions[key] = FloatDistribution(low, high, log=is_log)
        else:
            distributions[key] = CategoricalDistribution(factor.levels)

    sign = get_metric_sign(metric)
    optuna_trials = []
    for trial, params in zip(trials, params_by_trial, strict=True):
        history = [sign * point.scores.get_objective_value(metric) for point in trial.history]
        optuna_trial = create_trial(
            state=_OPTUNA_STATES[trial.state],
            value=history[-1] if history and trial.state in _STATES_WITH_VALUE else None,
            params=params,
            distributions={key: distributions[key] for key in params},
            intermediate_values=dict(enumerate(history, start=1)),
            user_attrs={"trial": trial.trial, "parameters": trial.parameters, "macs": trial.macs},
        )
        optuna_trials.append(optuna_trial)
    return optuna_trials
