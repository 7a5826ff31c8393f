"""Parsing and comparing space files."""

import pytest

from automed import InputError
from automed.space.file import parse_assignments, read_space
from tests.helpers import create_space


def test_parse_assignments_reads_yaml_scalars():
    values = parse_assignments(["lr=1e-4", "pretrained=False", "flip=none", "m2c_slot = null"])
    assert values == {"lr": 1e-4, "pretrained": False, "flip": "none", "m2c_slot": None}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not a space"),
        ("family: [", "not readable YAML"),
        ("family: timm\nfamily: timm", "duplicate key"),
        ("settings: {}", "'family' is missing"),
        ("family: tim", "Did you mean 'timm'"),
        ("family: timm\nsetting: {}", "Did you mean 'settings'"),
        ("family: timm\nsettings: {lr: [1, 2]}", "settings.lr must be one value or one distrib"),
        ("family: timm\nsettings: {lr: {loguniform: [1, 2]}}", "Did you mean 'log_uniform'"),
        ("family: timm\nsettings: {lr: {log_uniform: [0, 2]}}", "0 < low < high"),
        ("family: timm\nsettings: {zoom: {uniform: [0, 2]}}", "space.yaml: zoom=2"),
        ("family: timm\nsettings: {backbone: {choice: [resnet18, resnt34]}}", "mean 'resnet34'"),
        ("family: timm\nsettings: {lr: {choice: [1, 2]}}\nfirst: [{lr: 3}]", "first lists lr=3"),
    ],
)
def test_invalid_space_file_raises_input_error(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        create_space(tmp_path, text)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("description: One", "# A comment.\ndescription: Another", True),
        ("[0.001, 0.01]", "[1e-3,   1e-2]", True),
        ("[0.001, 0.01]", "[0.001, 0.02]", False),
        ("[0.001, 0.01]", "[0.01, 0.001]", False),
        ("zoom: 0, shift: 0", "shift: 0, zoom: 0", False),
        ("family: timm", "family: timm\nstrategy: portfolio", False),
        ("first: [{lr: 0.01}]", "first: []", False),
        ("epochs: 9", "epochs: 10", False),
    ],
)
def test_has_same_definition_ignores_only_wording_and_formatting(tmp_path, old, new, expected):
    text = (
        "description: One\nfamily: timm\n"
        "settings: {lr: {choice: [0.001, 0.01]}, zoom: 0, shift: 0}\n"
        "first: [{lr: 0.01}]\npresets: {long: {epochs: 9}}\n"
    )
    assert old in text
    (tmp_path / "original.yaml").write_text(text)
    (tmp_path / "edited.yaml").write_text(text.replace(old, new))
    original, edited = read_space(tmp_path / "original.yaml"), read_space(tmp_path / "edited.yaml")
    assert original.has_same_definition(edited) == expected
