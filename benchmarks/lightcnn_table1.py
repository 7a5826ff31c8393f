"""Reruns Table 1 of the lightweight-CNN paper: each activation with each set of colour channels.

python benchmarks/lightcnn_table1.py path/to/derma28.npz --seeds 5

Each row is a configuration of `lightcnn_activation` with `preset=paper`. The test metrics are only
reported, and select nothing. The script does not use Ray.
"""

import argparse
import time
from statistics import fmean, stdev

import torch
from splits import load_splits
from tables import print_header, print_row

from automed.space.file import read_space
from automed.space.space import Candidate, Space
from automed.stats.metrics import compute_scores
from automed.training.device import configure_training_process, get_default_device
from automed.training.image_dataset import ImageDataset
from automed.training.inference import predict_probabilities
from automed.training.loop import create_network, train_network
from automed.tuning.training_splits import TrainingSplit

_RESOLUTION = 28
_RESULT_COLUMNS = ("accuracy, %", "balanced accuracy, %", "AUC, %", "epochs")


def train_and_evaluate(
    candidate: Candidate, split: TrainingSplit, test_images: ImageDataset, class_count: int
) -> tuple[float, float, float, float]:
    """Train `candidate` on `split`, and return the values of `_RESULT_COLUMNS`."""
    with configure_training_process(torch.get_num_threads()):
        network = create_network(
            candidate.model, class_count, _RESOLUTION, get_default_device(), split.seed
        )
        [progress] = train_network(
            network, candidate.training_config, split.train, seed=split.seed, val=split.val
        )
        metrics = compute_scores(test_images.labels, predict_probabilities(network, test_images))
    assert metrics.auc is not None, "The test split must have at least two classes."
    accuracy, balanced_accuracy = metrics.accuracy, metrics.balanced_accuracy
    return 100 * accuracy, 100 * balanced_accuracy, 100 * metrics.auc, progress.epochs


def main() -> None:
    """Print one row per configuration, with the mean and standard deviation over seeds."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--seeds", type=int, default=5, help="the number of seeds")
    options = parser.parse_args()

    start_time = time.perf_counter()
    dataset, split_provider = load_splits(options.data, _RESOLUTION, seed_count=options.seeds)
    class_count = len(dataset.classes)
    test_images = split_provider.get_images(dataset, "test")
    candidates = Space(read_space("lightcnn_activation"), {"preset": "paper"}).all_candidates
    assert candidates, "The paper preset must be a finite space."
    print_header("activation", "channels", "training images", *_RESULT_COLUMNS, "best accuracy, %")
    for candidate in candidates:
        splits = split_provider.get_splits(candidate.training_config)
        results = [
            train_and_evaluate(candidate, split, test_images, class_count) for split in splits
        ]
        columns = list(zip(*results, strict=True))
        print_row(
            *map(str, candidate.params.values()),
            str(len(splits[-1].train)),
            *(f"{fmean(values):.2f} ± {stdev(values):.2f}" for values in columns),
            f"{max(columns[0]):.2f}",
        )
    print(f"{time.perf_counter() - start_time:.0f} s on {get_default_device()}")


if __name__ == "__main__":
    main()
