"""Training on a worker that reaches the driver's files only through its artifact store."""

from dataclasses import replace

import timm
import torch
from safetensors.torch import save_file

from automed.models.timm_model import TimmConfig
from automed.training.checkpoint import CheckpointManager, load_weights, save_weights
from automed.training.config import TrainingConfig
from automed.training.context import WorkerContext
from automed.training.distributed import DistributedContext
from automed.training.inference import predict_probabilities
from automed.training.loop import create_network
from tests.training.helpers import run_training


class InMemoryStore:
    def __init__(self, node_file=None):
        self.contents, self.node_file = {}, node_file

    def read_bytes(self, path):
        if path not in self.contents:
            raise FileNotFoundError(path)
        return self.contents[path]

    def write_bytes(self, path, content):
        self.contents[path] = content

    def fetch_file(self, path):
        return self.node_file

    def fetch_hub_file(self, repository, filename):
        return self.node_file


def test_training_reads_pixels_and_writes_checkpoint_through_store(train_images, tmp_path):
    context = WorkerContext(artifact_store=InMemoryStore(train_images.file))
    driver_images = replace(train_images, file=tmp_path / "only-on-driver.npy")
    manager = CheckpointManager(tmp_path / "checkpoint", interval_seconds=1000, save_at_end=True)
    network, _ = run_training(
        driver_images,
        TrainingConfig(epochs=0.1, patience=1, precision="fp32"),
        val=driver_images,
        checkpoint_manager=manager,
        context=context,
    )
    assert len(predict_probabilities(network, driver_images, context=context)) == len(train_images)
    assert set(manager.load_checkpoint(context)) == {"network", "end"}
    assert list(tmp_path.iterdir()) == []


def test_pretrained_weights_come_from_store(tmp_path):
    config = TimmConfig(backbone="test_resnet", pretrained=True)
    expected = timm.create_model(config.backbone)
    save_file(expected.state_dict(), tmp_path / "model.safetensors")
    context = WorkerContext(artifact_store=InMemoryStore(tmp_path / "model.safetensors"))
    network = create_network(config, 3, 32, torch.device("cpu"), seed=1, context=context)
    torch.testing.assert_close(network.body.layer1.state_dict(), expected.layer1.state_dict())


def test_only_rank_zero_saves_weights(tmp_path):
    store, module, path = InMemoryStore(), torch.nn.Linear(2, 2), tmp_path / "weights"
    save_weights(module, path, WorkerContext(DistributedContext(1, 2), store))
    assert store.contents == {}
    context = WorkerContext(DistributedContext(0, 2), store)
    save_weights(module, path, context)
    loaded = load_weights(torch.nn.Linear(2, 2), path, context)
    torch.testing.assert_close(loaded.state_dict(), module.state_dict())
