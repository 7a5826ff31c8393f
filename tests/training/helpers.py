"""Shared by the training tests, which run without Ray, Optuna or scikit-learn."""

import pytest
import torch

from automed.models.timm_model import TimmConfig
from automed.training.loop import create_network, train_network
from tests.helpers import needs_gpu

DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
TINY_MODEL = TimmConfig(backbone="test_resnet", pretrained=False)
MODEL_WITHOUT_BATCH_NORM = TimmConfig(backbone="test_convnext", pretrained=False)


def start_training(
    images, training_config, model=TINY_MODEL, device="cpu", resolution=32, seed=0, **options
):
    """Return a new network, and the iterator that trains it."""
    network = create_network(model, 3, resolution, torch.device(device), seed)
    return network, train_network(network, training_config, images, seed=seed, **options)


def run_training(*arguments, **options):
    """Return a trained network and its progress reports."""
    network, reports = start_training(*arguments, **options)
    return network, list(reports)
