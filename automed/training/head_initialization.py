"""Initialization of the head by logistic regression on the pretrained features.

A random head sends noisy gradients into the backbone for most of a short training.
"""

import torch
from torch import Tensor, nn

from automed.models.multistage import MultiStageHead
from automed.models.network import Network
from automed.training.config import Precision, TrainingConfig
from automed.training.context import WorkerContext
from automed.training.image_dataset import ImageDataset
from automed.training.inference import compute_outputs
from automed.training.linear import compute_standardization, fit_linear

_PENALTY = 1000.0  # strong, since only the direction of the weights matters

# Trials on one backbone start from the same features, so a process fits each head once.
_fitted_head_cache: dict[object, tuple[Tensor, Tensor, Tensor, Tensor]] = {}


def initialize_head_from_probe(
    network: Network, images: ImageDataset, training_config: TrainingConfig, context: WorkerContext
) -> None:
    """Fit the head on `images`. A head that is not a single linear layer is left unchanged."""
    head = network.body.get_classifier()  # type: ignore[operator]
    if not isinstance(head, nn.Linear) or head.bias is None:
        return
    precision, class_balance = training_config.precision or "fp32", training_config.class_balance
    model_key = (
        network.config.features_key,
        network.resolution,
        network.patch_size,
        head.weight.shape,
    )
    key = (model_key, precision, class_balance, images.cache_key)
    if key not in _fitted_head_cache:
        features = extract_head_inputs(network, images, precision, context)
        labels = torch.from_numpy(images.labels).to(features.device)
        mean, std = compute_head_standardization(head, features)
        # Class weights match the sampling in training, or its first gradients would be biased.
        parameters = fit_linear(
            (features - mean) / std,
            labels,
            head.out_features,
            class_balance=class_balance,
            penalty=_PENALTY,
        )
        _fitted_head_cache[key] = (*parameters, mean, std)
    load_head_parameters(head, *_fitted_head_cache[key])


def extract_head_inputs(
    network: Network, images: ImageDataset, precision: Precision, context: WorkerContext
) -> Tensor:
    """Return the inputs of the network's classifier, with the shape (images, features)."""
    head_inputs: list[Tensor] = []
    head = network.body.get_classifier()  # type: ignore[operator]

    def compute_batch(pixels: Tensor) -> list[Tensor]:
        head_inputs.clear()
        network(pixels)
        return head_inputs[-1:]

    with head.register_forward_pre_hook(lambda _, inputs: head_inputs.append(inputs[0].flatten(1))):
        return compute_outputs(
            network, images, compute_batch, precision, patch_count=1, context=context
        )[0]


def compute_head_standardization(head: nn.Linear, features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and std, per stage: stages differ in scale by orders of magnitude."""
    widths = head.widths if isinstance(head, MultiStageHead) else [head.in_features]
    means, stds = zip(*map(compute_standardization, features.split(widths, dim=1)), strict=True)
    return torch.cat(means), torch.cat(stds)


def load_head_parameters(
    head: nn.Linear, weight: Tensor, bias: Tensor, mean: Tensor, std: Tensor
) -> None:
    """Load `weight` and `bias`, which apply to features standardized by `mean` and `std`."""
    if isinstance(head, MultiStageHead):
        head.load_state_dict({"weight": weight, "bias": bias, "centre": mean, "spread": std})
    else:
        head.load_state_dict({"weight": weight / std, "bias": bias - (weight / std) @ mean})
