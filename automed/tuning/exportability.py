"""Checking that an architecture exports to ONNX, before it is trained."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch

from automed import bundle
from automed.core.console import logger
from automed.core.errors import describe_error
from automed.models import FAMILIES
from automed.models.base import ModelConfig
from automed.models.complexity import count_parameters
from automed.models.network import Network
from automed.models.reparameterize import reparameterize

# By family, the speed groups whose architectures the tests export: all of the built-in spaces'.
TESTED_ARCHITECTURES = {
    "auto": {
        "convnext_tiny.fb_in22k_ft_in1k",
        "densenet121.ra_in1k",
        "efficientnet_b0.ra_in1k",
        "mobilenetv3_large_100.ra_in1k",
        "resnet18.a1_in1k",
        "tf_efficientnetv2_s.in21k_ft_in1k",
        "vit_base_patch14_dinov2.lvd142m",
        "vit_small_patch14_dinov2.lvd142m",
        "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        "effpcnet",
        "lightcnn",
        "scaleddensenet",
        "shufflenet",
    },
    "cnmp": {"CNMPConfig", "resnet18.a1_in1k"},
    "effpcnet": {"tf_efficientnetv2_s.in21k_ft_in1k"},
    "hybrid": {"HybridConfig"},
    "lightcnn": {"LightCNNConfig"},
    "scaleddensenet": {"ScaledDenseNetConfig"},
    "shufflenet": {"ShuffleNetConfig"},
    "timm": {
        "densenet121.ra_in1k",
        "efficientnet_b0.ra_in1k",
        "fasternet_t0.in1k",
        "mixer_b16_224.goog_in21k_ft_in1k",
        "mobilenetv3_large_100.ra_in1k",
        "regnety_008.pycls_in1k",
        "repvgg_a0.rvgg_in1k",
        "resnet18.a1_in1k",
        "swin_tiny_patch4_window7_224.ms_in1k",
        "test_resnet",
        "tf_efficientnetv2_s.in21k_ft_in1k",
        "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    },
}
_EXPORT_BYTES_PER_PARAMETER = 14  # peak memory: about 3.5 copies of the fp32 weights

# By config class and speed group. None for an architecture that exports.
_export_errors: dict[tuple[type[ModelConfig], str], str | None] = {
    (FAMILIES[family], group): None
    for family, groups in TESTED_ARCHITECTURES.items()
    for group in groups
}


def find_export_error(config: ModelConfig, class_count: int, resolution: int) -> str | None:
    """Return why the architecture cannot be exported, or None. Each one is checked once."""
    key = type(config), config.speed_group
    if key not in _export_errors:
        _export_errors[key] = error = _run_export_check(config, class_count, resolution)
        if error:
            logger.warning(f"{config.speed_group} will not be trained. {error}")
    return _export_errors[key]


def _run_export_check(config: ModelConfig, class_count: int, resolution: int) -> str | None:
    required = _EXPORT_BYTES_PER_PARAMETER * count_parameters(config, class_count, resolution)
    if required > (total := psutil.virtual_memory().total):
        return (
            f"ONNX export needs about {required / 1e9:.0f} GB of memory, and this machine has "
            f"{total / 1e9:.0f} GB."
        )
    logger.info(f"Checking that {config.speed_group} exports to ONNX")
    try:
        export_untrained(config, class_count, resolution)
    except OSError:
        raise
    except Exception as error:  # reparameterization runs the architecture's own code
        return describe_error(error)
    return None


def export_untrained(config: ModelConfig, class_count: int, resolution: int) -> float:
    """Export random weights as a bundle would. Return the largest difference in probability."""
    from automed.exporting.onnx_export import check_onnx_parity, export_onnx  # slow to import

    shape = (resolution, resolution, 3)
    pixels = np.random.default_rng(0).integers(0, 256, (4, *shape), dtype=np.uint8)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        network = Network(config, class_count, resolution).eval()
        # Untrained logits may be huge or tiny. At unit scale, the tolerance is a relative one.
        network.temperature.fill_(network(torch.from_numpy(pixels)).abs().max().item() or 1)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / bundle.ONNX_FILENAME
        check_graph = partial(check_onnx_parity, network, pixels=pixels)
        return export_onnx(reparameterize(network), shape, [], path, check_graph)
