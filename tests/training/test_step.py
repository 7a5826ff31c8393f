import operator

import numpy as np
import pytest
import torch

from automed.models.network import Network
from automed.training import step
from automed.training.config import TrainingConfig
from automed.training.inference import predict_probabilities
from tests.helpers import needs_gpu
from tests.training.helpers import DEVICES, MODEL_WITHOUT_BATCH_NORM, run_training, start_training


@pytest.mark.parametrize("device", DEVICES)
def test_out_of_memory_uses_microbatches_with_same_result(
    train_images, val_images, device, monkeypatch
):
    def train_and_predict():
        config = TrainingConfig(epochs=2, precision="fp32")
        network, _ = run_training(train_images, config, MODEL_WITHOUT_BATCH_NORM, device)
        return predict_probabilities(network, val_images)

    expected = train_and_predict()
    compute_body_logits, max_batch_size = Network.compute_body_logits, 9

    def compute_with_memory_limit(network, scaled_images):
        if len(scaled_images) > max_batch_size:
            raise torch.OutOfMemoryError
        return compute_body_logits(network, scaled_images)

    monkeypatch.setattr(Network, "compute_body_logits", compute_with_memory_limit)
    actual = train_and_predict()
    np.testing.assert_allclose(actual, expected, atol=1e-4 if device == "cpu" else 1e-2)
    max_batch_size = 1
    with pytest.raises(torch.OutOfMemoryError):
        train_and_predict()


@pytest.mark.parametrize(
    "optimizer", [pytest.param(name, marks=needs_gpu) for name in ("adamw", "sgd")]
)
def test_cuda_graph_matches_eager_steps(train_images, val_images, optimizer, monkeypatch):
    config = TrainingConfig(epochs=2, optimizer=optimizer, precision="fp32")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    replay, replays = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    graph_network, _ = run_training(train_images, config, device="cuda", report_count=2)
    monkeypatch.setattr(step, "StepGraph", lambda _: operator.call)
    eager_network, _ = run_training(train_images, config, device="cuda", report_count=2)
    assert len(replays) > 15
    np.testing.assert_allclose(
        predict_probabilities(graph_network, val_images),
        predict_probabilities(eager_network, val_images),
        atol=1e-4,
    )


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=needs_gpu)])
def test_synchronizing_model_trains_eagerly(train_images, device):
    config = TrainingConfig(epochs=32 * 20 / len(train_images))
    network, reports = start_training(train_images, config, device=device)
    output_sums = []
    network.body.register_forward_hook(
        lambda module, inputs, output: output_sums.append(output.sum().item())
    )
    list(reports)
    assert len(output_sums) == 20
