"""Parsing, bounds and command-line form of the search options."""

import re

import pytest
from typer.main import get_command

from automed import InputError
from automed.cli import app
from automed.core.config import (
    USER_OPTIONS,
    SearchConfig,
    format_cli_arguments,
    parse_search_config,
)
from automed.space.file import parse_assignments

USER_VALUES = {
    "time": "5m",
    "trials": 7,
    "seed": 3,
    "metric": "f1",
    "max_params": "5M",
    "max_macs": "0.6G",
    "max_latency": "20ms",
    "keep": 2,
    "repeats": 2,
    "folds": 4,
    "workers": 2,
    "gpus": 2,
    "positive": 1,
    "sensitivity": 0.9,
}


def test_text_values_are_parsed():
    config = parse_search_config(**USER_VALUES)
    assert (config.seconds, config.max_latency) == (300, 0.02)
    assert (config.max_params, config.max_macs, config.positive) == (5e6, 6e8, "1")


def test_none_selects_default():
    assert parse_search_config(**dict.fromkeys(USER_VALUES)) == SearchConfig()


@pytest.mark.parametrize(
    ("user_values", "message"),
    [
        ({"trials": 0}, "--trials 0: expected an integer from 1"),
        ({"trials": 2.5}, "--trials 2.5: expected an integer"),
        ({"trials": "3"}, "--trials 3: expected an integer"),
        ({"seed": -1}, "--seed -1: expected an integer from 0"),
        ({"folds": 101}, "--folds 101: expected an integer from 2 to 100"),
        ({"max_params": "big"}, "--max-params big: not a count"),
        ({"gpus": 0.75}, "--gpus 0.75"),
        ({"gpus": 2, "workers": 3}, "--workers 3 with --gpus 2"),
        ({"sensitivity": 1, "positive": "a"}, "--sensitivity 1: expected a fraction"),
        ({"trails": 3}, "Did you mean 'trials'"),
    ],
)
def test_invalid_value_error_names_option(user_values, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse_search_config(**user_values)


def test_exhausted_budget_of_resumed_run_is_readable():
    assert SearchConfig.model_validate_json('{"trials": 0}').trials == 0


def test_cli_arguments_round_trip():
    assert set(USER_VALUES) == {option.name for option in USER_OPTIONS.values()}
    overrides = {"lr": 1e-5, "pretrained": False, "activation": "relu", "a": "null", "b": "1"}
    config = parse_search_config(**USER_VALUES).model_copy(update={"overrides": overrides})
    command = get_command(app).commands["search"]
    parsed = command.make_context("search", config.to_cli_arguments({*USER_VALUES, "set"})).params
    assert parse_assignments(parsed["assignments"]) == overrides
    reparsed = parse_search_config(**{name: parsed[name] for name in USER_VALUES})
    assert reparsed == config.model_copy(update={"overrides": {}})


def test_cli_arguments_omit_defaults_keep_and_unselected_options():
    config = parse_search_config(time=90, seed=0, keep=1, gpus=0)
    assert config.to_cli_arguments() == ["--time", "90s", "--gpus", "0.0"]
    assert config.to_cli_arguments({"time"}) == ["--time", "90s"]


def test_format_cli_arguments_writes_true_as_bare_flag():
    assert format_cli_arguments({"skip_bad": True, "label": 1}) == ["--skip-bad", "--label", "1"]
