"""The options of a search. Each is declared once, as a field of `SearchConfig`."""

import json
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, JsonValue

from automed.core.errors import InputError, suggest_name
from automed.core.units import parse_count, parse_duration, parse_latency

Metric = Literal["auc", "accuracy", "balanced_accuracy", "f1", "log_loss"]

_MAX_INTEGER = 2**31 - 1


@dataclass(frozen=True)
class UserOption:
    """Field metadata that makes a `SearchConfig` field an option that users can set.

    Attributes:
        input_type: The type of the value on the command line and in a job file.
        parse_value: Maps (user value, CLI flag) to the field value, or raises `InputError`.
        format_value: Maps the field value to text that `parse_value` accepts.
        name: The API keyword and job file key. Defaults to the field name.
    """

    input_type: type
    parse_value: Callable[[Any, str], object]
    format_value: Callable[[Any], str] = str
    name: str = ""


def parse_integer(value: Any, flag: str, min_value: int, max_value: int = _MAX_INTEGER) -> int:
    """Return the `value` of the CLI option `flag` as an integer in [min_value, max_value]."""
    if isinstance(value, str) or not min_value <= value <= max_value or value % 1:
        raise InputError(f"{flag} {value}: expected an integer from {min_value} to {max_value}.")
    return int(value)


def _declare_integer(min_value: int, max_value: int = _MAX_INTEGER) -> UserOption:
    return UserOption(int, partial(parse_integer, min_value=min_value, max_value=max_value))


def _parse_metric(value: str, flag: str) -> str:
    if value not in get_args(Metric):
        raise InputError(f"{flag} {value}: unknown metric. {suggest_name(value, get_args(Metric))}")
    return value


def _parse_gpus(value: float, flag: str) -> float:
    if value and not (0.05 <= value <= 0.5 or (value >= 1 and float(value).is_integer())):
        raise InputError(
            f"{flag} {value:g}: expected the GPU count per training, as an integer from 0 or a "
            "fraction from 0.05 to 0.5."
        )
    return value


def _parse_sensitivity(value: float, flag: str) -> float:
    if not 0 < value < 1:
        raise InputError(f"{flag} {value:g}: expected a fraction between 0 and 1, e.g. 0.95.")
    return value


_TIME = UserOption(str, parse_duration, lambda seconds: f"{seconds:.0f}s", name="time")
_LATENCY = UserOption(str, parse_latency, lambda seconds: f"{1000 * seconds:g}ms")
_COUNT = UserOption(str, parse_count)
_CLASS_NAME = UserOption(str, lambda value, _flag: str(value))


class SearchConfig(BaseModel, frozen=True):
    """The options of a run, as stored under `options` in run.json.

    Create it from user input with `parse_search_config`, which enforces the bounds. The constructor
    checks only types, because a resumed run stores its remaining budget, which can be 0.

    Attributes:
        seconds: The time budget. None means no limit.
        trials: The maximum trial count. None means no limit.
        seed: The seed for splits, trial proposals and training.
        metric: The validation metric that ranks trials.
        overrides: The settings that `--set` fixes.
        max_params: The maximum parameter count of a model.
        max_macs: The maximum multiply-accumulate count for one image.
        max_latency: The maximum latency in seconds, for one image on one core.
        keep: The number of top trials whose weights are retained.
        repeats: The number of seeds per configuration.
        folds: The number of cross-validation folds.
        split_seed: The source run's split seed, if the splits are inherited.
        workers: The number of distributed workers per training.
        gpus: The GPU count per training; a fraction shares one GPU between trials.
        positive: The name of the positive (disease) class.
        sensitivity: The target sensitivity for the decision threshold.
    """

    seconds: Annotated[float | None, _TIME] = None
    trials: Annotated[int | None, _declare_integer(1)] = None
    seed: Annotated[int, _declare_integer(0)] = 0
    metric: Annotated[Metric, UserOption(str, _parse_metric)] = "auc"
    overrides: dict[str, JsonValue] = {}
    max_params: Annotated[int | None, _COUNT] = None
    max_macs: Annotated[int | None, _COUNT] = None
    max_latency: Annotated[float | None, _LATENCY] = None
    keep: Annotated[int, _declare_integer(1)] = 5
    repeats: Annotated[int, _declare_integer(1, 1000)] = 1
    folds: Annotated[int | None, _declare_integer(2, 100)] = None
    split_seed: int | None = None
    workers: Annotated[int | None, _declare_integer(1, 4096)] = None
    gpus: Annotated[float | None, UserOption(float, _parse_gpus)] = None
    positive: Annotated[str | None, _CLASS_NAME] = None
    sensitivity: Annotated[float | None, UserOption(float, _parse_sensitivity)] = None

    @property
    def effective_split_seed(self) -> int:
        """The seed that generated the splits."""
        return self.seed if self.split_seed is None else self.split_seed

    @property
    def world_size(self) -> int | None:
        """The worker count per training that `workers` or `gpus` requests, if either does."""
        return self.workers or (int(self.gpus) if self.gpus and self.gpus >= 1 else None)

    @property
    def fit_count(self) -> int:
        """The number of times that each configuration is trained."""
        return self.repeats * (self.folds or 1)

    def to_cli_arguments(self, option_names: Container[str] | None = None) -> list[str]:
        """Return the command-line arguments for the options that differ from their defaults.

        `option_names` selects options by keyword, such as "time" or "set". The default is all but
        "keep", which affects no result and which `automed train` does not accept.
        """
        if option_names is None:
            option_names = {"set", *(option.name for option in USER_OPTIONS.values())} - {"keep"}
        arguments = []
        for field_name, option in USER_OPTIONS.items():
            value = getattr(self, field_name)
            if (
                option.name in option_names
                and value != SearchConfig.model_fields[field_name].default
            ):
                arguments += [format_flag(option.name), option.format_value(value)]
        if "set" in option_names:
            for key, value in self.overrides.items():
                arguments += ["--set", f"{key}={_format_override(value)}"]
        return arguments


# By field name. `overrides` is absent: its values are validated against the search space.
USER_OPTIONS: Mapping[str, UserOption] = {
    field_name: replace(metadata, name=metadata.name or field_name)
    for field_name, field in SearchConfig.model_fields.items()
    for metadata in field.metadata
    if isinstance(metadata, UserOption)
}


def parse_search_config(**user_values: object) -> SearchConfig:
    """Parse and validate options by keyword, such as `time="5m"`. None selects the default."""
    field_names = {option.name: field_name for field_name, option in USER_OPTIONS.items()}
    field_values = {}
    for name, value in user_values.items():
        if name not in field_names:
            raise InputError(f"There is no option '{name}'. {suggest_name(name, field_names)}")
        if value is not None:
            option = USER_OPTIONS[field_names[name]]
            field_values[field_names[name]] = option.parse_value(value, format_flag(name))
    config = SearchConfig.model_validate(field_values)
    _check_compatibility(config)
    return config


def _check_compatibility(config: SearchConfig) -> None:
    if config.gpus and config.workers and config.workers != max(config.gpus, 1):
        raise InputError(
            f"--workers {config.workers} with --gpus {config.gpus:g}: each worker uses one whole "
            "GPU, or none. Specify only one of the two options."
        )
    if config.sensitivity and config.positive is None:
        raise InputError(
            "--sensitivity needs --positive CLASS: the positive class is never inferred."
        )


def format_flag(option_name: str) -> str:
    """Return the CLI flag for an API keyword: "max_params" gives "--max-params"."""
    return f"--{option_name.replace('_', '-')}"


def format_cli_arguments(values: Mapping[str, object]) -> list[str]:
    """Return command-line arguments for `values`, by API keyword. True gives a bare flag."""
    arguments = []
    for name, value in values.items():
        arguments += [format_flag(name)] if value is True else [format_flag(name), str(value)]
    return arguments


def _format_override(value: JsonValue) -> str:
    """Return JSON, except for a string that YAML parses as a string without quotes."""
    if isinstance(value, str) and value[:1].isalpha() and value not in ("null", "true", "false"):
        return value
    return json.dumps(value)
