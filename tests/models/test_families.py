"""Checks that apply to every model family. These tests need neither Ray nor Optuna."""

import hashlib

import numpy as np
import pytest
import torch

from automed.exporting.onnx_export import check_onnx_parity, write_onnx
from automed.models import FAMILIES
from automed.models.complexity import compute_model_complexity
from automed.models.network import Network
from automed.models.reparameterize import reparameterize
from automed.training.config import TrainingConfig
from automed.training.image_dataset import ImageDataset
from automed.training.loop import create_network, train_network
from tests.helpers import count_module_parameters, needs_gpu
from tests.models.helpers import build_meta_network

TINY_BACKBONE = {"trunk": "test_resnet", "pretrained": False, "patch_size": 0.8}
# Together these cover every type of layer and head that a family can have.
VARIANTS = [
    ("effpcnet", {"pretrained": False, "m2c_share": 1, "m2c_band_kernel": 7}),
    ("scaleddensenet", {"base": "shallow"}),
    ("shufflenet", {"width": 0.5, "attention": "se"}),
    ("shufflenet", {"width": 0.5, "attention": "sk"}),
    ("lightcnn", {"activation": "gelu", "channels": "RB"}),
    ("cnmp", {"trunk": "coding_network", "fusion": "mlp", "patch_size": 2 / 3}),
    *[
        ("cnmp", TINY_BACKBONE | {"fusion": fusion, "patches": 3})
        for fusion in ("none", "lambda", "mlp", "svm_handcrafted", "svm_both", "kpca")
    ],
    ("cnmp", TINY_BACKBONE | {"trunk": "test_vit", "fusion": "lambda"}),
    ("hybrid", {"base": "shallow", "attention": "sk", "activation": "elu", "fusion": "mlp"}),
    ("hybrid", {"base": "shallow", "attention": "se", "m2c_slot": 4, "m2c_mlp_ratio": 0}),
    ("timm", {"backbone": "test_efficientnet", "pretrained": False}),
    *[
        ("auto", {"backbone": backbone, "pretrained": False})
        for backbone in (
            "test_efficientnet",
            "test_vit",
            "test_convnext",
            "densenet121",
            "lightcnn",
        )
    ],
]


def test_variants_cover_all_families():
    assert {family for family, _ in VARIANTS} == set(FAMILIES)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(
    "variant_index", range(len(VARIANTS)), ids=lambda index: f"{index}-{VARIANTS[index][0]}"
)
def test_family_trains_fuses_and_matches_onnx(variant_index, device, tmp_path):
    family, settings = VARIANTS[variant_index]
    config = FAMILIES[family](**settings)
    # Alternate small grayscale images of 2 classes and large color images of 100 classes.
    shape, class_count = [((28, 28, 1), 2), ((224, 224, 3), 100)][variant_index % 2]
    is_slow = settings.get("trunk") == "coding_network" and device == "cpu"
    rng = np.random.default_rng(0)
    image_count = 6 if is_slow else 12 + class_count
    np.save(tmp_path / "pixels.npy", rng.integers(0, 256, (image_count, *shape), dtype=np.uint8))
    data = ImageDataset(
        tmp_path / "pixels.npy", np.arange(image_count), np.arange(image_count) % class_count
    )

    network = create_network(
        config, class_count, config.input_side(32), torch.device(device), seed=0
    )
    initial_parameters = [parameter.detach().clone() for parameter in network.parameters()]
    step_count = 1 if is_slow else 16 if device == "cuda" else 3
    training_config = TrainingConfig(
        epochs=step_count * 4 / image_count,
        batch_size=4,
        precision=None if device == "cuda" else "fp32",
    )
    assert [
        progress.number for progress in train_network(network, training_config, data, seed=0)
    ] == [1]
    is_changed = [
        not torch.equal(*pair)
        for pair in zip(initial_parameters, network.parameters(), strict=True)
    ]
    assert np.mean(is_changed) > 0.9

    network.save_weights(tmp_path / "weights")
    trained = (
        Network(config, class_count, network.resolution).load_weights(tmp_path / "weights").eval()
    )
    fused, pixels = reparameterize(trained), data.read_pixels()[:4]
    assert count_module_parameters(fused) <= count_module_parameters(trained)
    write_onnx(fused, shape, list(map(str, range(class_count))), tmp_path / "model.onnx")
    assert check_onnx_parity(trained, tmp_path / "model.onnx", pixels) < 1e-4
    # Reload the fused weights as `load_torch` does.
    fused.save_weights(tmp_path / "fused")
    loaded = reparameterize(Network(config, class_count, network.resolution)).load_weights(
        tmp_path / "fused"
    )
    torch.testing.assert_close(loaded(torch.from_numpy(pixels)), fused(torch.from_numpy(pixels)))


@pytest.mark.parametrize(
    ("family", "settings", "class_count", "resolution", "parameter_count", "macs"),
    [
        ("effpcnet", {"repc_hidden_ratio": 3, "repc_se_ratio": 0.75}, 7, 224, 20_400_711, None),
        ("effpcnet", {"repc_hidden_ratio": 3, "repc_se_ratio": 0.75}, 2, 224, 20_394_306, None),
        ("effpcnet", {"repc_slot": None, "m2c_mlp_ratio": 0}, 7, 224, 20_186_455 + 272, None),
        ("shufflenet", {}, 5, 224, 1_258_729, 143_889_112),
        ("shufflenet", {"attention": "se"}, 5, 224, 1_301_309, 143_929_480),
        ("shufflenet", {"attention": "sk"}, 5, 224, 1_483_169, 147_772_792),
        ("shufflenet", {"width": 0.5}, 5, 224, 346_917, None),
        ("shufflenet", {"width": 0.5, "attention": "se"}, 5, 224, 354_937, None),
        ("shufflenet", {"width": 0.5, "attention": "sk"}, 5, 224, 440_389, None),
        ("lightcnn", {}, 7, 28, 471_303, 12_842_624),
        ("lightcnn", {"channels": "RG"}, 7, 28, 470_727, 12_453_248),
        ("lightcnn", {"width3": 128}, 7, 28, 290_695, 11_482_752),
        ("lightcnn", {"width3": 128, "padding": "same"}, 7, 28, 552_839, 23_359_360),
        ("lightcnn", {}, 7, 224, 471_303, None),
        ("cnmp", {"trunk": "coding_network"}, 4, 140, 7_677_540, 2_703_530_368),
        ("cnmp", {"trunk": "coding_network"}, 2, 140, 7_677_026, None),
        ("cnmp", {"trunk": "coding_network", "fusion": "mlp"}, 4, 140, 7_677_540 + 142_340, None),
        ("cnmp", {"trunk": "coding_network", "fusion": "lambda"}, 4, 140, 7_677_540 + 1_096, None),
        ("hybrid", {"m2c_slot": None, "repc_slot": None}, 7, 160, 2_816_583, 660_275_800),
    ],
)
def test_parameter_and_mac_counts_match_reference(
    family, settings, class_count, resolution, parameter_count, macs
):
    complexity = compute_model_complexity(FAMILIES[family](**settings), class_count, resolution)
    assert (complexity.parameter_count, complexity.macs) == (
        parameter_count,
        macs or complexity.macs,
    )


def test_configs_differing_in_unused_settings_are_equal():
    for family, settings, unused_settings in [
        ("shufflenet", {"reduction": 4}, {}),
        ("shufflenet", {"attention": "sk", "width": 0.5, "reduction": 4}, {"reduction": 16}),
        ("effpcnet", {"m2c_slot": None, "m2c_mlp_ratio": 2}, {"m2c_mlp_ratio": 6}),
        ("cnmp", {"fusion": "mlp", "fusion_lambda": 0.1}, {"fusion_lambda": 0.9}),
    ]:
        assert (
            len({FAMILIES[family](**settings), FAMILIES[family](**settings | unused_settings)}) == 1
        )


def test_state_dict_keys_match_stored_runs():
    state_dicts = (
        build_meta_network(family, **settings).state_dict() for family, settings in VARIANTS
    )
    # Older runs have no `shift`, and load without it.
    names = [sorted(state_dict.keys() - {"shift"}) for state_dict in state_dicts]
    assert hashlib.sha256(str(names[:16]).encode()).hexdigest()[:16] == "3adfb093913c1de7"
