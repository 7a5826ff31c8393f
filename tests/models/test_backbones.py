"""Errors in loading pretrained weights."""

import pytest

from automed import InputError
from automed.models import backbones
from automed.models.effpcnet import EffPCNetConfig
from automed.models.timm_model import TimmConfig


def test_download_failure_suggests_pretrained_false(monkeypatch):
    def raise_connection_error(*_):
        raise ConnectionError

    monkeypatch.setattr(backbones, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(backbones, "hf_hub_download", raise_connection_error)
    with pytest.raises(InputError, match="--set pretrained=false"):
        EffPCNetConfig().build(2, 64, load_weights=True)


def test_weight_shape_mismatch_names_required_resolution(monkeypatch, tmp_path):
    from safetensors.torch import save_file

    name = "mixer_s32_224"
    state_dict = backbones.create_backbone(name, 1000, 224, load_weights=False).state_dict()
    save_file(state_dict, tmp_path / "model.safetensors")
    monkeypatch.setattr(backbones, "fetch_weights", lambda _: tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"do not fit 64 px\. --set resolution=224"):
        TimmConfig(backbone=name).build(2, 64, load_weights=True)
