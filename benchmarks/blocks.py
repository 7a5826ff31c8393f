"""Measures how much Eff-PCNet's inserted blocks learn in a short trial.

python benchmarks/blocks.py path/to/breastmnist.npz

For each layout, it prints each block's relative change to its input, |output - input| / |input|,
on validation images. It uses neither Ray nor the test split.
"""

import argparse

import torch
from splits import load_splits
from tables import print_header, print_row
from torch import Tensor, nn

from automed.models.base import InsertedBlock
from automed.models.network import Network
from automed.space.file import read_space
from automed.space.space import Space
from automed.stats.metrics import compute_scores
from automed.training.device import configure_training_process, get_default_device
from automed.training.inference import predict_probabilities
from automed.training.loop import create_network, train_network


def register_change_hooks(network: Network) -> dict[str, float]:
    """Return a dict that each forward pass updates with the relative change by block class name."""
    relative_changes: dict[str, float] = {}

    def record_change(block: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        relative_change = (output - inputs[0]).norm() / inputs[0].norm()
        relative_changes[type(block).__name__] = relative_change.item()

    for module in network.modules():
        if isinstance(module, InsertedBlock):
            module.register_forward_hook(record_change)
    return relative_changes


def main() -> None:
    """Train each initial configuration of `effpcnet_placement`, and print one row for it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--epochs", type=float, default=4)
    parser.add_argument("--resolution", type=int, default=64)
    options = parser.parse_args()

    dataset, split_provider = load_splits(options.data, options.resolution)
    class_count = len(dataset.classes)
    [split] = split_provider.base_splits
    space = Space(read_space("effpcnet_placement"), {"epochs": options.epochs})
    print_header("M2C slot", "Rep-C slot", "M2C's change", "Rep-C's change", "val AUC", "log-loss")
    for candidate in space.initial_candidates:
        with configure_training_process(torch.get_num_threads()):
            network = create_network(
                candidate.model, class_count, options.resolution, get_default_device(), seed=0
            )
            list(train_network(network, candidate.training_config, split.train, seed=0))
            changes = register_change_hooks(network)
            metrics = compute_scores(split.val.labels, predict_probabilities(network, split.val))
        print_row(
            *(str(candidate.params[setting]) for setting in ("m2c_slot", "repc_slot")),
            *(f"{changes[block]:.0%}" if block in changes else "" for block in ("M2C", "RepC")),
            f"{metrics.auc:.3f}",
            f"{metrics.log_loss:.3f}",
        )


if __name__ == "__main__":
    main()
