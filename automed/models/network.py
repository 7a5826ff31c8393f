"""The module that is trained and exported: a family's model with its preprocessing and head."""

from pathlib import Path
from typing import Any, Self

import torch
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.nn import functional as F

from automed.models.backbones import get_pretrained_config
from automed.models.base import ModelConfig
from automed.models.fusion import Features, Fusion, FusionHead
from automed.models.handcrafted import compute_handcrafted_features
from automed.storage.atomic_files import write_bytes

# The R2 low-discrepancy sequence, which spreads any number of patches evenly over the image.
_PATCH_STEPS = (0.7548776662, 0.5698402910)


class SerializableModule(nn.Module):
    """A module whose weights are stored as safetensors, through the artifact store."""

    def save_weights(self, path: Path) -> None:
        """Write the state dict to `path`."""
        weights = {name: value.cpu().contiguous() for name, value in self.state_dict().items()}
        write_bytes(path, save(weights))

    def load_weights(self, path: Path) -> Self:
        """Load the state dict from `path`, and return this module."""
        self.load_state_dict(load(path.read_bytes()))
        return self


class Network(SerializableModule):
    """Maps uint8 images (batch, height, width, 1 or 3) to logits (batch, classes).

    The network crops patches, resizes them to `resolution` px, normalizes them, runs the body and
    the optional fusion head, and averages over the patches. Most models have one patch, the whole
    image. `load_weights` loads the backbone's pretrained weights.
    """

    mean: Tensor
    std: Tensor
    temperature: Tensor  # divides the logits, to calibrate them
    shift: Tensor  # the calibration bias of each class, which is set on export

    def __init__(
        self, config: ModelConfig, class_count: int, resolution: int, *, load_weights: bool = False
    ) -> None:
        super().__init__()
        self.config = config
        self.resolution = resolution
        self.patch_size, self.patch_count = get_patch_settings(config)
        self.backbone_only = False  # set while the backbone trains: one patch, and no fusion
        fusion = config if isinstance(config, Fusion) and config.fusion != "none" else None
        self.has_backbone = fusion is None or fusion.uses_backbone
        self.body: nn.Module = nn.Identity()
        if self.has_backbone:
            self.body = config.build(class_count, resolution, load_weights=load_weights)
        self.fusion = (
            FusionHead(fusion, self._get_deep_feature_count(), class_count) if fusion else None
        )

        self.register_buffer("mean", torch.zeros(1, 3, 1, 1))  # training may set mean and std
        self.register_buffer("std", torch.ones(1, 3, 1, 1))
        if config.scaling == "backbone" and config.backbone_name:
            backbone = get_pretrained_config(config.backbone_name)
            self.mean = torch.tensor(backbone.mean).view(1, -1, 1, 1)
            self.std = torch.tensor(backbone.std).view(1, -1, 1, 1)
        self.register_buffer("temperature", torch.ones(1))
        self.register_buffer("shift", torch.zeros(class_count))

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *arguments: Any
    ) -> None:
        # Weights that were saved before format 4 have no `shift`.
        state_dict.setdefault(f"{prefix}shift", torch.zeros_like(self.shift))
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def forward(self, images: Tensor) -> Tensor:
        if self.backbone_only or (self.fusion is None and self.patch_count == 1):
            logits = self.compute_body_logits(self.resize_images(self._crop_patch(images, 0)))
        else:
            logits = self.aggregate_patch_logits(self.extract_features(images, self.patch_count))
        return logits / self.temperature + self.shift

    def compute_body_logits(self, scaled: Tensor) -> Tensor:
        """Return uncalibrated logits for the output of `resize_images`.

        A grayscale channel is broadcast to RGB.
        """
        logits: Tensor = self.body(self._normalize_images(scaled))
        return logits

    def extract_features(self, images: Tensor, patch_count: int) -> Features:
        """Return the features of the first `patch_count` patches of the uint8 `images`."""
        patches = [self._crop_patch(images, patch_index) for patch_index in range(patch_count)]
        handcrafted = torch.cat([compute_handcrafted_features(patch) for patch in patches])
        deep = logits = handcrafted  # placeholders, which a head without a backbone ignores
        if self.has_backbone:
            scaled = torch.cat([self.resize_images(patch) for patch in patches])
            deep, logits = self._compute_features_and_logits(self._normalize_images(scaled))
        parts = (part.float() for part in (handcrafted, deep, logits))
        return Features(*(part.reshape(patch_count, -1, part.shape[1]) for part in parts))

    def aggregate_patch_logits(self, features: Features) -> Tensor:
        """Return logits (batch, classes) whose softmax is the patches' mean probability."""
        logits = features.logits if self.fusion is None else self.fusion(features)
        return logits.log_softmax(dim=2).logsumexp(dim=0)

    def _crop_patch(self, images: Tensor, patch_index: int) -> Tensor:
        is_whole_image = patch_index == 0 and getattr(self.config, "first_patch", None) == "whole"
        if self.patch_size == 1 or is_whole_image:
            return images
        image_size = int(images.shape[1])
        crop_size = max(2, round(image_size * self.patch_size))
        top, left = (
            round((0.5 + patch_index * step) % 1 * (image_size - crop_size))
            for step in _PATCH_STEPS
        )
        return images[:, top : top + crop_size, left : left + crop_size]

    def resize_images(self, images: Tensor) -> Tensor:
        """Convert uint8 images to floats in [0, 1], (batch, channels, resolution, resolution)."""
        return F.interpolate(scale_to_unit_range(images), (self.resolution,) * 2, mode="bilinear")

    def _normalize_images(self, scaled: Tensor) -> Tensor:
        normalized = (scaled - self.mean) / self.std
        if torch.onnx.is_in_onnx_export():
            return normalized
        return normalized.contiguous(memory_format=torch.channels_last)

    # Under a fusion head, the body is a timm model or a Sequential that ends in its classifier.

    def _get_deep_feature_count(self) -> int:
        body: Any = self.body
        if not self.has_backbone:
            return 0
        return int(body.head_hidden_size if _is_timm_model(body) else body[-1].in_features)

    def _compute_features_and_logits(self, normalized: Tensor) -> tuple[Tensor, Tensor]:
        body: Any = self.body
        if not _is_timm_model(body):
            deep = body[:-1](normalized)
            return deep, body[-1](deep)
        feature_maps = body.forward_features(normalized)
        return body.forward_head(feature_maps, pre_logits=True), body.forward_head(feature_maps)


def get_patch_settings(config: ModelConfig) -> tuple[float, int]:
    """Return the patch size as a fraction of the image size, and the patches per prediction."""
    return (config.patch_size, config.patches) if isinstance(config, Fusion) else (1, 1)


def _is_timm_model(body: nn.Module) -> bool:
    return hasattr(body, "forward_head")


def scale_to_unit_range(images: Tensor) -> Tensor:
    """Convert uint8 (batch, height, width, channels) to channels-first floats in [0, 1]."""
    return images.permute(0, 3, 1, 2).float() / 255
