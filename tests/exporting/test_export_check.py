"""The export check that precedes training, and the architectures that are exempt from it."""

import json
from types import SimpleNamespace

import pytest
import timm
import torch
from torch import nn

import automed
from automed import InputError
from automed.models import FAMILIES, timm_model
from automed.space.file import list_built_in_spaces, read_space
from automed.space.space import Space
from automed.tuning import exportability
from automed.tuning.exportability import TESTED_ARCHITECTURES, export_untrained, find_export_error
from tests.exporting.helpers import SmallClassifier


def list_built_in_configs():
    """Return one config for each family and speed group of the built-in spaces and presets."""
    configs = {("timm", "test_resnet"): FAMILIES["timm"](backbone="test_resnet")}
    for file in map(read_space, list_built_in_spaces()):
        for preset in (None, *file.presets):
            space = Space(file, {"preset": preset})
            for candidate in (*space.initial_candidates, *space.boundary_candidates):
                configs.setdefault((file.family, candidate.model.speed_group), candidate.model)
    return configs


@pytest.fixture(scope="module")
def built_in_configs():
    return list_built_in_configs()


TESTED_GROUPS = sorted(
    (family, group) for family, groups in TESTED_ARCHITECTURES.items() for group in groups
)


def test_built_in_spaces_skip_export_check(built_in_configs, monkeypatch):
    assert sorted(built_in_configs) == TESTED_GROUPS
    monkeypatch.setattr(exportability, "_run_export_check", lambda *_: "checked")
    assert not any(find_export_error(config, 3, 64) for config in built_in_configs.values())


# tests/models or another case here exports these architectures, at this or a smaller size.
EXPORTED_ELSEWHERE = {
    "auto": ("densenet", "vit_base"),
    "effpcnet": ("tf_efficientnetv2",),
    "timm": (
        "densenet",
        "fasternet",
        "mixer",
        "mobilenetv3",
        "regnety",
        "repvgg",
        "resnet",
        "swin",
    ),
}


BACKBONE_CASES = [
    (family, group)
    for family, group in TESTED_GROUPS
    if timm.is_model(group) and not group.startswith(EXPORTED_ELSEWHERE.get(family, ()))
]


@pytest.mark.parametrize(("family", "speed_group"), BACKBONE_CASES)
def test_backbone_exempt_from_check_exports(family, speed_group, built_in_configs):
    """The papers' networks are exported in test_families.py."""
    config = built_in_configs[family, speed_group]
    assert export_untrained(config, 3, config.input_side(32)) < 1e-4


@pytest.fixture
def checked_backbones(monkeypatch):
    """Make test_vit unexportable and test_convnext small, and record the checked backbones."""
    operations = {"test_vit": torch.special.bessel_j0, "test_convnext": nn.Identity()}
    checked_names = []

    def create_backbone(name, class_count, *_, **__):
        return SmallClassifier(operations[name], class_count)

    def record_and_export(config, *arguments):
        checked_names.append(config.backbone)
        return export_untrained(config, *arguments)

    monkeypatch.setattr(timm_model, "create_backbone", create_backbone)
    monkeypatch.setattr(exportability, "export_untrained", record_and_export)
    monkeypatch.setattr(exportability, "_export_errors", {})
    return checked_names


def write_space(directory, backbones, family="timm", strategy="compare"):
    settings = {"backbone": {"choice": backbones}, "lr": {"choice": [0.01, 0.02]}}
    settings |= {"pretrained": False, "resolution": 32, "epochs": 1}
    path = directory / "space.yaml"
    path.write_text(json.dumps({"family": family, "strategy": strategy, "settings": settings}))
    return path


def test_train_rejects_unexportable_backbone(checked_backbones, tmp_path, capfd):
    space = write_space(tmp_path, ["test_vit", "test_convnext"])
    with pytest.raises(InputError, match="cannot be exported to ONNX"):
        automed.train(space=space, data="demo", storage=tmp_path / "runs")
    output = capfd.readouterr()
    assert "test_vit will not be trained" in output.err and "bessel_j0" in output.err
    assert not output.out and "Traceback" not in output.err
    assert checked_backbones == ["test_vit"] and not list(tmp_path.glob("runs/*/run.json"))


def test_search_omits_unexportable_backbone(checked_backbones, without_ray, tmp_path, capsys):
    space = write_space(tmp_path, ["test_vit", "test_convnext"])
    run = automed.search(space=space, data="demo", trials=4, storage=tmp_path / "runs")
    assert run.trials["complete"] == 2
    assert "Left out test_vit: cannot be exported to ONNX." in capsys.readouterr().err
    assert sorted(checked_backbones) == ["test_convnext", "test_vit"]


def test_oversized_model_is_rejected_without_export(checked_backbones, monkeypatch):
    monkeypatch.setattr(exportability.psutil, "virtual_memory", lambda: SimpleNamespace(total=1000))
    assert "GB of memory" in find_export_error(FAMILIES["timm"](backbone="test_convnext"), 3, 32)
    assert not checked_backbones


def test_portfolio_omits_unexportable_backbone(without_ray, tmp_path, monkeypatch, capsys):
    def export_or_fail(config, *_):
        if config.backbone == "test_vit":
            raise RuntimeError("unsupported operator")

    monkeypatch.setattr(exportability, "export_untrained", export_or_fail)
    monkeypatch.setattr(exportability, "_export_errors", {})
    space = write_space(
        tmp_path, ["test_vit", "test_convnext"], family="auto", strategy="portfolio"
    )
    run = automed.search(space=space, data="demo", trials=2, storage=tmp_path / "runs")
    trials = [json.loads(file.read_text()) for file in tmp_path.glob("runs/*/trials/*.json")]
    assert run.state == "finished"
    assert {trial["model"]["backbone"] for trial in trials} == {"test_convnext"}
    message = "test_vit will not be trained. RuntimeError: unsupported operator"
    assert capsys.readouterr().err.count(message) == 1
