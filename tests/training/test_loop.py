import itertools
import time

import numpy as np
import pytest

from automed.models.base import InsertedBlock
from automed.models.effpcnet import EffPCNetConfig
from automed.models.shufflenet import ShuffleNetConfig
from automed.training.config import TrainingConfig
from automed.training.image_dataset import ImageDataset
from automed.training.inference import DivergedError, predict_probabilities
from automed.training.loop import _compute_lr_multiplier
from tests.helpers import needs_gpu
from tests.training.helpers import run_training


def compute_accuracy(network, images):
    return (predict_probabilities(network, images).argmax(axis=1) == images.labels).mean()


@pytest.mark.parametrize(
    ("device", "settings"),
    [
        ("cpu", {"lr": 5e-3}),
        ("cpu", {"optimizer": "sgd", "schedule": "cosine", "lr": 0.2}),
        pytest.param("cuda", {"lr": 5e-3}, marks=needs_gpu),
        pytest.param("cuda", {"lr": 5e-3, "precision": "fp16"}, marks=needs_gpu),
    ],
)
def test_training_reaches_minimum_accuracy(train_images, val_images, device, settings):
    config = TrainingConfig(epochs=20, **settings)
    network, reports = run_training(train_images, config, device=device, report_count=4)
    assert [report.number for report in reports] == [1, 2, 3, 4]
    assert reports[-1].epochs == pytest.approx(20, abs=0.1)
    assert compute_accuracy(network, val_images) > 0.75


def test_seed_determines_predictions(train_images, val_images):
    config = TrainingConfig(epochs=1, precision="fp32")
    first, same_seed, other_seed = (
        predict_probabilities(run_training(train_images, config, seed=seed)[0], val_images)
        for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, same_seed)
    assert not np.allclose(first, other_seed)


@pytest.mark.parametrize("image_count", [2, 33])
def test_small_dataset_has_no_single_image_batch(train_images, image_count):
    # At 32 px the last feature map is one pixel, where batch norm rejects a batch of one image.
    indices = np.linspace(0, len(train_images) - 1, image_count).astype(int)
    _, reports = run_training(train_images.select_subset(indices), TrainingConfig(epochs=3))
    assert reports[-1].epochs == pytest.approx(3, abs=0.2)


def test_short_training_updates_inserted_blocks(train_images, val_images, pretrained_weights):
    config = TrainingConfig(epochs=4)
    network, _ = run_training(train_images, config, EffPCNetConfig(), resolution=48)
    relative_changes = []

    def record_change(block, inputs, output):
        relative_changes.append((output - inputs[0]).norm() / inputs[0].norm())

    for module in network.modules():
        if isinstance(module, InsertedBlock):
            module.register_forward_hook(record_change)
    assert compute_accuracy(network, val_images) > 0.85
    assert len(relative_changes) >= 2
    assert min(relative_changes) > 0.01  # M2C starts at 1e-6 and Rep-C at 0


def test_few_steps_preserve_pretrained_accuracy(train_images, val_images, pretrained_weights):
    config = TrainingConfig(epochs=0.3)
    network, _ = run_training(train_images, config, EffPCNetConfig(), resolution=64)
    assert compute_accuracy(network, val_images) > 0.85


def test_deadline_compresses_schedule(train_images, monkeypatch):
    monkeypatch.setattr(time, "time", itertools.count().__next__)  # one second per call
    _, reports = run_training(train_images, TrainingConfig(epochs=100), report_count=4, deadline=20)
    assert [report.number for report in reports] == [1, 2, 3, 4]
    assert reports[-1].epochs < 2


def test_expired_deadline_yields_final_report(train_images):
    _, reports = run_training(train_images, TrainingConfig(epochs=100), report_count=4, deadline=0)
    assert [report.number for report in reports] == [4]


def test_divergence_raises_error(train_images):
    with pytest.raises(DivergedError):
        run_training(train_images, TrainingConfig(epochs=1, lr=1e30))


def test_wave_schedule_has_period_of_twenty_epochs():
    config = TrainingConfig(schedule="wave", warmup=0)
    multipliers = [_compute_lr_multiplier(config, 0.5, epochs) for epochs in (0.9, 5, 10, 20)]
    assert multipliers == pytest.approx([1, 0.5, 0, 1])


def test_early_stopping_restores_best_weights(train_images, val_images):
    # The loss on these labels rises as the model learns.
    mislabeled = ImageDataset(val_images.file, val_images.rows, (val_images.labels + 1) % 3)
    config = TrainingConfig(
        epochs=50, lr=5e-3, patience=3, schedule="constant", warmup=0, precision="fp32"
    )
    network, [report] = run_training(train_images, config, val=mislabeled)
    assert report.epochs < 5
    truncated_config = config.model_copy(update={"epochs": report.epochs, "patience": None})
    expected_network, _ = run_training(train_images, truncated_config)
    np.testing.assert_allclose(
        predict_probabilities(network, val_images),
        predict_probabilities(expected_network, val_images),
        atol=1e-6,
    )


def test_untrained_network_uses_training_set_normalization(train_images):
    network, _ = run_training(train_images, TrainingConfig(epochs=0.1), ShuffleNetConfig(width=0.5))
    pixels = train_images.read_pixels() / 255
    assert network.mean.flatten().tolist() == pytest.approx([pixels.mean()] * 3, abs=1e-4)
    assert network.std.flatten().tolist() == pytest.approx([pixels.std()] * 3, abs=1e-4)
