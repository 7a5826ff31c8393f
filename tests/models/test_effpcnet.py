"""Eff-PCNet's blocks and their placements, against the sizes in its paper."""

import hashlib

import pytest
import torch

from automed.models.complexity import compute_model_complexity
from automed.models.effpcnet import M2C, SLOT_WIDTHS, EffPCNetConfig, RepC
from automed.models.network import Network
from automed.space.file import read_space
from automed.space.space import Space
from tests.helpers import count_module_parameters


@pytest.mark.parametrize(
    ("m2c_slot", "repc_slot", "parameter_count", "macs"),
    [
        (None, None, 20_186_455, 2_848_624_832),
        (3, None, 20_220_007, 2_874_509_376),
        (None, 4, 20_361_079, 2_875_602_112),
        (3, 4, 20_394_631, 2_901_486_656),
        (2, 4, 20_380_099, 2_933_988_160),
        (5, 4, 20_567_839, 2_915_864_432),
        (3, 2, 20_247_091, 2_939_843_136),
        (3, 5, 20_489_487, 2_916_269_376),
    ],
)
def test_paper_placements_match_reference_sizes(m2c_slot, repc_slot, parameter_count, macs):
    complexity = compute_model_complexity(
        EffPCNetConfig(m2c_slot=m2c_slot, repc_slot=repc_slot), class_count=7, resolution=224
    )
    assert (complexity.parameter_count, complexity.macs) == (parameter_count, macs)


def test_all_71_placements_build_and_are_distinct():
    candidates = Space(read_space("effpcnet_placement"), {}).all_candidates
    module_orders = set()
    for config in (candidate.model for candidate in candidates):
        with torch.device("meta"):
            model = config.build(7, 32, load_weights=False).eval()
        expected = 20_186_455
        if config.m2c_slot is not None:
            width = SLOT_WIDTHS[config.m2c_slot]
            expected += 8 * width**2 + 8 * width + 34 * (width // 8)
        if config.repc_slot is not None:
            width = SLOT_WIDTHS[config.repc_slot]
            expected += 10 * width**2 + 84.25 * width
        assert count_module_parameters(model) == expected
        module_orders.add(tuple(name for name, _ in model.blocks.named_children()))
        if config.order:  # the same-slot placements cover each block in each slot
            assert model(torch.empty(2, 3, 32, 32, device="meta")).shape == (2, 7)
    assert len(candidates) == len(module_orders) == 71


@pytest.mark.parametrize("block_class", [M2C, RepC])
def test_block_is_initialized_to_identity(block_class):
    x = torch.randn(4, 24, 9, 9)
    torch.testing.assert_close(block_class(24)(x), x, atol=1e-5, rtol=0)


def test_inserted_blocks_preserve_pretrained_features(pretrained_weights):
    import timm

    config = EffPCNetConfig(m2c_slot=0, repc_slot=6)
    model = config.build(2, 64, load_weights=True).eval()
    reference = timm.create_model(config.backbone_name, pretrained=True).eval()
    x = torch.rand(2, 3, 64, 64)
    torch.testing.assert_close(
        model.forward_features(x), reference.forward_features(x), atol=1e-3, rtol=0
    )


def test_default_state_dict_keys_match_stored_runs():
    with torch.device("meta"):
        names = sorted(Network(EffPCNetConfig(), 2, 64).state_dict().keys() - {"shift"})
    assert hashlib.sha256(" ".join(names).encode()).hexdigest()[:16] == "48d94771c1df6655"
