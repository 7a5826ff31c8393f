"""Fitting a fusion head on the features of a trained backbone."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from automed.models.fusion import Features, FusionHead
from automed.models.handcrafted import HANDCRAFTED_FEATURE_COUNT
from automed.models.network import Network
from automed.training.config import Precision
from automed.training.context import LOCAL_CONTEXT, WorkerContext
from automed.training.image_dataset import ImageDataset
from automed.training.inference import extract_features
from automed.training.linear import (
    compute_cross_entropy,
    compute_sample_weights,
    compute_squared_hinge,
    compute_standardization,
    fit_linear,
)

_MIN_CACHE_ROWS, _MAX_CACHE_ROWS = 512, 8192
_LAMBDA_PENALTY = 30.0
_KPCA_PENALTY = 0.3
_MLP_MAX_STEPS, _MLP_BATCH_SIZE, _MLP_LR, _MLP_WEIGHT_DECAY = 300, 64, 1e-3, 0.1
_MARGIN_SCALES = (1, 1.5, 2, 3, 4, 6)


class FeatureCache(NamedTuple):
    """A fusion head's training data: patch features, and one label per image."""

    features: Features
    labels: Tensor


def compute_feature_cache_size(trained_image_count: float) -> int:
    """Return a row count whose extraction takes a small part of the backbone's training time."""
    return int(min(max(trained_image_count / 2, _MIN_CACHE_ROWS), _MAX_CACHE_ROWS))


def build_feature_cache(
    network: Network,
    images: ImageDataset,
    row_count: int,
    patch_count: int,
    seed: int,
    precision: Precision,
    context: WorkerContext = LOCAL_CONTEXT,
) -> FeatureCache:
    """Extract about `row_count` patches: one per image first, then up to `patch_count` each."""
    sample = images.sample_stratified(row_count, seed)
    patch_count = min(patch_count, max(1, row_count // len(sample)))
    features = extract_features(network, sample, patch_count, precision, context)
    return FeatureCache(features, torch.tensor(sample.labels, device=network.mean.device))


@torch.no_grad()
def fit_fusion_head(
    head: FusionHead, feature_cache: FeatureCache, class_balance: float, seed: int
) -> None:
    """Fit the standardization and the classifier of `head` in place."""
    config, class_count = head.config, head.output.out_features
    features = Features(*(part[: config.patches].flatten(0, 1) for part in feature_cache.features))
    labels = feature_cache.labels.repeat(len(features.handcrafted) // len(feature_cache.labels))

    head.mean.copy_(head.concatenate_features(features).mean(dim=0))
    # Handcrafted features differ in scale by orders of magnitude, so each has its own divisor.
    std = features.handcrafted.std(dim=0)
    min_std = 1e-3 * head.mean[:HANDCRAFTED_FEATURE_COUNT].abs() + 1e-4
    head.spread[:HANDCRAFTED_FEATURE_COUNT] = torch.where(std > 1e-6, std.maximum(min_std), 1)
    if config.uses_backbone:
        head.spread[HANDCRAFTED_FEATURE_COUNT:] = compute_standardization(features.deep)[1]
    inputs = head.standardize_features(features)
    if config.fusion == "mlp":
        _fit_mlp(nn.Sequential(head.mapping, head.output), inputs, labels, class_balance, seed)
        return

    mapped = head.mapping(inputs)
    mapped_mean = mapped.mean(dim=0)
    mapped -= mapped_mean
    if config.fusion == "lambda":
        weight, bias = fit_linear(
            mapped, labels, class_count, class_balance=class_balance, penalty=_LAMBDA_PENALTY
        )
    elif config.fusion == "kpca":
        torch.manual_seed(seed)
        *_, components = torch.svd_lowrank(mapped, q=min(config.kpca_components, len(mapped)))
        weight, bias = fit_linear(
            mapped @ components,
            labels,
            class_count,
            class_balance=class_balance,
            penalty=_KPCA_PENALTY,
        )
        weight = weight @ components.T  # folds the projection into the weight
    else:
        weight, bias = _fit_svm(mapped, labels, class_count, class_balance, config.svm_c)
    head.output.load_state_dict({"weight": weight, "bias": bias - weight @ mapped_mean})


def _fit_svm(
    features: Tensor, labels: Tensor, class_count: int, class_balance: float, c: float
) -> tuple[Tensor, Tensor]:
    """Fit a linear SVM, and scale its margins, which are not logits, to maximize the likelihood."""
    weight, bias = fit_linear(
        features,
        labels,
        class_count,
        class_balance=class_balance,
        penalty=1 / c,
        loss=compute_squared_hinge,
    )
    margins = features @ weight.T + bias
    sample_weights = compute_sample_weights(labels, class_balance)
    scale = min(
        _MARGIN_SCALES,
        key=lambda value: float(compute_cross_entropy(value * margins, labels) @ sample_weights),
    )
    return scale * weight, scale * bias


@torch.enable_grad()
def _fit_mlp(
    mlp: nn.Module, inputs: Tensor, labels: Tensor, class_balance: float, seed: int
) -> None:
    generator = torch.Generator(inputs.device).manual_seed(seed)
    step_count = min(_MLP_MAX_STEPS, 20 * len(labels) // _MLP_BATCH_SIZE + 20)
    sample_weights = compute_sample_weights(labels, class_balance)
    sampled_rows = torch.multinomial(
        sample_weights, step_count * _MLP_BATCH_SIZE, replacement=True, generator=generator
    )
    optimizer = torch.optim.AdamW(
        mlp.parameters(), _MLP_LR, weight_decay=_MLP_WEIGHT_DECAY, fused=True
    )
    for step, rows in enumerate(sampled_rows.view(step_count, _MLP_BATCH_SIZE)):
        optimizer.param_groups[0]["lr"] = _MLP_LR * (1 - step / step_count)
        compute_cross_entropy(mlp(inputs[rows]), labels[rows]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
