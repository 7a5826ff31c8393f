"""Searched settings as categorical factors, with one level for each trial."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

_MAX_NUMERIC_LEVEL_COUNT = 9  # a numeric setting with more values is binned into terciles
_DISABLED_LEVELS = ("null", "none", "false")


class ParameterizedTrial(Protocol):
    """The part of a trial record that `find_factors` reads."""

    @property
    def params(self) -> Mapping[str, object]:
        """The value of each searched setting that applies to the trial."""


@dataclass(frozen=True)
class Factor:
    """A searched setting whose value differs between trials."""

    key: str
    trial_levels: list[str | None]  # each trial's level; None where the setting does not apply
    is_range: bool  # the levels are terciles of a numeric setting

    @property
    def levels(self) -> list[str]:
        """The distinct levels. The first is the reference: disabled, or else the first trial's."""
        distinct = dict.fromkeys(level for level in self.trial_levels if level is not None)
        return sorted(distinct, key=lambda level: level not in _DISABLED_LEVELS)


def format_level(value: object) -> str:
    """Return the level name of a setting's JSON `value`."""
    if isinstance(value, float):
        return f"{value:.5g}"
    return value if isinstance(value, str) else json.dumps(value)


def find_factors(trials: Sequence[ParameterizedTrial]) -> list[Factor]:
    """Return a factor for each setting that has at least two levels in `trials`."""
    keys = dict.fromkeys(key for trial in trials for key in trial.params)
    factors = [_create_factor(key, trials) for key in keys]
    return [factor for factor in factors if len(factor.levels) > 1]


def _create_factor(key: str, trials: Sequence[ParameterizedTrial]) -> Factor:
    values = [trial.params[key] for trial in trials if key in trial.params]
    numeric_values = [
        value for value in values if isinstance(value, int | float) and not isinstance(value, bool)
    ]
    distinct_count = len(set(numeric_values))
    is_range = len(numeric_values) == len(values) and (
        distinct_count > _MAX_NUMERIC_LEVEL_COUNT or distinct_count == len(values) > 5
    )
    level_by_value = {value: format_level(value) for value in values}
    if is_range:
        for tercile in np.array_split(np.unique(numeric_values), 3):
            level = f"{tercile[0]:.3g} to {tercile[-1]:.3g}"
            level_by_value |= dict.fromkeys(tercile.tolist(), level)
    trial_levels = [
        level_by_value[trial.params[key]] if key in trial.params else None for trial in trials
    ]
    return Factor(key, trial_levels, is_range)
