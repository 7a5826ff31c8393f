import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from automed.models.lightcnn import LightCNNConfig
from automed.training.checkpoint import CheckpointManager
from automed.training.config import TrainingConfig
from automed.training.inference import predict_probabilities
from automed.training.step import TrainingStep
from tests.training.helpers import (
    DEVICES,
    MODEL_WITHOUT_BATCH_NORM,
    TINY_MODEL,
    run_training,
    start_training,
)

SHORT_CONFIG = TrainingConfig(epochs=2, precision="fp32")


@pytest.fixture
def lr_multipliers(monkeypatch):
    """The `lr_multiplier` of every step that is taken."""
    multipliers, take_step = [], TrainingStep.__call__

    def record_step(training_step, pixels, labels, lr_multiplier):
        multipliers.append(lr_multiplier)
        return take_step(training_step, pixels, labels, lr_multiplier)

    monkeypatch.setattr(TrainingStep, "__call__", record_step)
    return multipliers


@pytest.fixture
def manager(tmp_path, monkeypatch):
    """Saves a checkpoint after every step."""
    monkeypatch.setattr("automed.training.checkpoint._MAX_OVERHEAD_FRACTION", math.inf)
    return CheckpointManager(tmp_path / "state", interval_seconds=0, save_at_end=False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("model", "settings"),
    [(TINY_MODEL, {"optimizer": "sgd", "lr": 0.01}), (LightCNNConfig(), {"patience": 1})],
)
def test_resumed_training_matches_uninterrupted_training(
    train_images, val_images, manager, lr_multipliers, device, model, settings
):
    arguments = train_images, SHORT_CONFIG.model_copy(update=settings), model, device
    options = {"val": val_images, "report_count": 4}
    expected_network, _ = run_training(*arguments, **options)
    expected_multipliers = lr_multipliers.copy()
    lr_multipliers.clear()
    _, interrupted = start_training(*arguments, checkpoint_manager=manager, **options)
    assert [next(interrupted).number for _ in range(3)] == [1, 2, 3]

    network, reports = run_training(*arguments, checkpoint_manager=manager, **options)
    assert [report.number for report in reports] == [4]
    assert lr_multipliers == expected_multipliers
    tolerance = 0 if device == "cpu" else 0.02
    torch.testing.assert_close(
        network.state_dict(), expected_network.state_dict(), atol=tolerance, rtol=0
    )


def test_resumed_training_keeps_remaining_time(train_images, manager, lr_multipliers, monkeypatch):
    monkeypatch.setattr("time.time", lambda: len(lr_multipliers))
    arguments = train_images, TrainingConfig(epochs=1000), MODEL_WITHOUT_BATCH_NORM
    options = {"report_count": 2, "checkpoint_manager": manager}
    next(start_training(*arguments, deadline=20, **options)[1])
    assert len(lr_multipliers) == 10
    run_training(*arguments, **options)
    assert len(lr_multipliers) == 20 and lr_multipliers[-1] < 0.1


def test_final_checkpoint_skips_training(train_images, val_images, manager, lr_multipliers):
    manager = replace(manager, interval_seconds=1000, save_at_end=True)
    arguments = train_images, SHORT_CONFIG, MODEL_WITHOUT_BATCH_NORM
    expected_network, expected_reports = run_training(*arguments, checkpoint_manager=manager)
    lr_multipliers.clear()
    network, reports = run_training(*arguments, checkpoint_manager=manager)
    assert (reports, lr_multipliers) == (expected_reports, [])
    np.testing.assert_array_equal(
        predict_probabilities(expected_network, val_images),
        predict_probabilities(network, val_images),
    )
