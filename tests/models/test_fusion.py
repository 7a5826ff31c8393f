"""CNMP's fusion heads."""

import numpy as np
import pytest
import torch
from sklearn.metrics.pairwise import rbf_kernel

from automed.models.cnmp import CNMPConfig
from automed.models.fusion import Features, FusionHead
from automed.training.fusion_training import FeatureCache, fit_fusion_head

FUSION_METHODS = ["lambda", "mlp", "svm_handcrafted", "svm_both", "kpca"]


def test_fourier_features_approximate_rbf_kernel():
    torch.manual_seed(0)
    head, x = FusionHead(CNMPConfig(fusion="svm_both"), 256, 2), 0.6 * torch.randn(20, 273)
    mapped = head.mapping(x)
    np.testing.assert_allclose(mapped @ mapped.T, rbf_kernel(x, gamma=1 / 273), atol=0.12)


def create_synthetic_features(image_count, seed):
    """Encode one bit of the class in small handcrafted features, and one in large deep features."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(image_count) % 4
    handcrafted, deep = (
        torch.randn(1, image_count, width, generator=generator) for width in (17, 24)
    )
    handcrafted[..., :6] += 3 * (labels % 2)[:, None]
    handcrafted[..., -1] = 0.5
    deep[..., :6] += 3 * (labels // 2)[:, None]
    return FeatureCache(Features(1e-3 * handcrafted, 50 * deep, deep), labels)


@pytest.mark.parametrize("fusion", FUSION_METHODS)
def test_head_learns_from_its_input_features(fusion):
    config = CNMPConfig(fusion=fusion)
    head, held_out = (
        FusionHead(config, 24 * config.uses_backbone, 4),
        create_synthetic_features(400, seed=1),
    )
    initial_shapes = {name: value.shape for name, value in head.state_dict().items()}
    fit_fusion_head(head, create_synthetic_features(601, seed=0), class_balance=0.5, seed=0)
    predicted = head(held_out.features)[0].argmax(dim=1)
    assert (predicted % 2 == held_out.labels % 2).float().mean() > 0.95
    deep_bit_accuracy = (predicted // 2 == held_out.labels // 2).float().mean()
    assert deep_bit_accuracy > 0.95 if config.uses_backbone else deep_bit_accuracy < 0.65
    # No tensor grows with the training set, so the head stores no training image's features.
    assert {name: value.shape for name, value in head.state_dict().items()} == initial_shapes


def test_lambda_weights_handcrafted_against_deep_features():
    def compute_handcrafted_norm_ratio(fusion_lambda):
        head = FusionHead(CNMPConfig(fusion="lambda", fusion_lambda=fusion_lambda), 24, 4)
        fit_fusion_head(head, create_synthetic_features(600, seed=0), class_balance=0, seed=0)
        effective_weights = head.mapping(head.output.weight)
        return (effective_weights[:, :17].norm() / effective_weights[:, 17:].norm()).item()

    assert compute_handcrafted_norm_ratio(0.1) < 0.5 < 2 < compute_handcrafted_norm_ratio(0.9)
