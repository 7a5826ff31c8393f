"""Ensembles of networks, and building a network or an ensemble from its stored settings."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from automed.models import FAMILIES
from automed.models.network import Network, SerializableModule

ENSEMBLE_FAMILY = "blend"  # the `family` of an ensemble in bundle.json


class Ensemble(SerializableModule):
    """A weighted sum of its members' logits, and a bias for each class."""

    weights: Tensor
    bias: Tensor

    def __init__(self, members: Sequence[Network], class_count: int) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.resolution = max(member.resolution for member in members)
        self.register_buffer("weights", torch.ones(len(members)))
        self.register_buffer("bias", torch.zeros(class_count))

    def forward(self, images: Tensor) -> Tensor:
        """Map uint8 images (batch, height, width, 1 or 3) to logits (batch, classes)."""
        return self.combine_logits([member(images) for member in self.members])

    def combine_logits(self, logits: Sequence[Tensor]) -> Tensor:
        """Combine the logits of the members, each (batch, classes), into the ensemble's."""
        return torch.stack(list(logits), dim=2) @ self.weights + self.bias


type Model = Network | Ensemble


def list_networks(model: Model) -> list[Network]:
    """Return the members of an ensemble, or a single network as a list of one."""
    return [module for module in model.modules() if isinstance(module, Network)]


def build_model(
    family: str, settings: Mapping[str, Any], class_count: int, resolution: int
) -> Model:
    """Build an untrained network, or an ensemble if `family` is `ENSEMBLE_FAMILY`.

    An ensemble's `settings["members"]` has each member's family, model settings and resolution.
    """
    if family != ENSEMBLE_FAMILY:
        return build_network(family, settings, class_count, resolution)
    members = [
        build_network(member["family"], member["model"], class_count, member["resolution"])
        for member in settings["members"]
    ]
    return Ensemble(members, class_count)


def build_network(
    family: str, settings: Mapping[str, Any], class_count: int, resolution: int
) -> Network:
    """Build an untrained network of `family`, whose config has the fields in `settings`."""
    return Network(FAMILIES[family].model_validate(settings), class_count, resolution)
