"""The model families. To add one, write a `ModelConfig` subclass and list it in `FAMILIES`."""

from automed.models.auto import AutoConfig
from automed.models.base import ModelConfig
from automed.models.cnmp import CNMPConfig
from automed.models.effpcnet import EffPCNetConfig
from automed.models.hybrid import HybridConfig
from automed.models.lightcnn import LightCNNConfig
from automed.models.scaleddensenet import ScaledDenseNetConfig
from automed.models.shufflenet import ShuffleNetConfig
from automed.models.timm_model import TimmConfig

FAMILIES: dict[str, type[ModelConfig]] = {
    "auto": AutoConfig,
    "effpcnet": EffPCNetConfig,
    "scaleddensenet": ScaledDenseNetConfig,
    "shufflenet": ShuffleNetConfig,
    "lightcnn": LightCNNConfig,
    "cnmp": CNMPConfig,
    "hybrid": HybridConfig,
    "timm": TimmConfig,
}
