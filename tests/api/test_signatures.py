"""The explicit API and CLI signatures agree with `SearchConfig`."""

import inspect
from typing import get_args, get_type_hints

import pytest

import automed
from automed.api.types import SourceKeywords
from automed.cli import training
from automed.core.config import USER_OPTIONS, Metric, SearchConfig

DEFAULTS = {
    option.name: SearchConfig.model_fields[field_name].default
    for field_name, option in USER_OPTIONS.items()
}
OTHER_KEYWORDS = {"space", "data", "name", "set", "address", "storage", "started"}


def get_defaults(function):
    parameters = inspect.signature(function).parameters.values()
    return {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.default is not parameter.empty
    }


def test_search_has_exactly_the_config_options_and_defaults():
    defaults = get_defaults(automed.search)
    assert {name: defaults[name] for name in defaults.keys() - OTHER_KEYWORDS} == DEFAULTS


@pytest.mark.parametrize("function", [automed.train, automed.resume])
def test_train_and_resume_default_to_config_default_or_none(function):
    defaults = get_defaults(function)
    for name in defaults.keys() - OTHER_KEYWORDS - {"from_run", "run", "images"}:
        assert defaults[name] in (DEFAULTS[name], None), name


@pytest.mark.parametrize("name", ["search", "train", "resume"])
def test_cli_command_matches_api_function(name):
    command = getattr(training, name)
    api_defaults, cli_defaults = get_defaults(getattr(automed, name)), get_defaults(command)
    assert api_defaults.keys() - cli_defaults.keys() <= {"set", "started"}
    cli_only_names = {"assignments", "as_json", *SourceKeywords.__annotations__}
    assert cli_defaults.keys() - api_defaults.keys() <= cli_only_names
    for keyword in api_defaults.keys() & cli_defaults.keys():
        assert cli_defaults[keyword] == api_defaults[keyword], keyword
    types = get_type_hints(command)
    for option in USER_OPTIONS.values():
        if option.name in types:
            assert types[option.name] in (option.input_type, option.input_type | None), option.name


def test_metric_help_lists_every_metric():
    _, option = get_args(get_type_hints(training.search, include_extras=True)["metric"])
    assert set(get_args(Metric)) <= set(option.help.replace(",", "").rstrip(".").split())
