"""The CLI's imports, exit codes and error messages."""

import json
import os

import pytest

from tests.helpers import run_cli, trace_cli_imports, write_images


def test_help_imports_no_heavy_library():
    result, imported_modules = trace_cli_imports("--help")
    assert "search" in result.stdout
    assert not imported_modules & {"numpy", "pydantic", "torch", "ray"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("search --data nowhere", "nowhere does not exist"),
        ("search --data one", "only one class"),
        ("search --space effpcnet_placment", "Did you mean 'effpcnet_placement'"),
        ("search --set pretraind=false", "Did you mean 'pretrained'"),
        ("search --set pretrained", "write KEY=VALUE"),
        ("search --time 5", "e.g. 90s, 5m"),
        ("search --max-latency 20m", "e.g. 20ms"),
        ("search --trials 0", "--trials 0"),
        ("search --metric acuracy", "Did you mean 'accuracy'"),
        ("search --name ../up", "--name ../up"),
        ("search --storage one/a/0.png", "not a writable directory"),
        ("search --max-params 5K --set pretrained=false", "more than --max-params"),
        ("search", "--set pretrained=false"),
        ("search --folds 1", "--folds 1: expected an integer from 2"),
        ("train --repeats 0", "--repeats 0"),
        ("train --from nothing", "There is no run"),
        ("train --from nothing --space hybrid", "Omit --space"),
        ("search --workers 9999", "--workers 9999"),
        ("search --address http://head:8265", "automed submit"),
        ("jobs list --address head:6379", "expected the dashboard's URL"),
        ("search --sensitivity 0.95", "needs --positive"),
        ("search --positive cist", "Did you mean 'cyst'"),
        ("resume", "There is no run"),
        ("export best", "Start one with `automed search`"),
        ("show", "There is no run"),
        ("predict one one", "is not a bundle"),
        ("predict s3://models/x one", "Could not connect"),
    ],
)
def test_invalid_input_exits_2_without_ray_or_run_directory(tmp_path, arguments, message):
    write_images(tmp_path, [f"one/a/{index}.png" for index in range(5)])
    settings = {"AUTOMED_STORAGE": "runs", "AWS_MAX_ATTEMPTS": "1"}
    offline_settings = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")}
    environment = os.environ | settings | offline_settings
    result, imported_modules = trace_cli_imports(*arguments.split(), cwd=tmp_path, env=environment)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert "ray" not in imported_modules
    assert not (tmp_path / "runs").exists()


def test_spaces_lists_built_in_spaces_and_prints_editable_yaml(tmp_path):
    listed_spaces = json.loads(run_cli("spaces", "--json").stdout)["spaces"]
    assert "effpcnet_placement" in [space["name"] for space in listed_spaces]
    (tmp_path / "mine.yaml").write_text(run_cli("spaces", "effpcnet_placement").stdout)
    result, imported_modules = trace_cli_imports("spaces", "mine.yaml", "--json", cwd=tmp_path)
    assert json.loads(result.stdout)["name"] == "mine"
    assert "torch" not in imported_modules
