"""A search in the style of Ray Tune's guides, with OptunaSearch, timm, ImageFolder and DataLoader.

It prints JSON with the best validation AUC (`val`), the time at which that was reached
(`seconds`), and the test AUC of that checkpoint (`test`).
"""

import argparse
import json
import math
import os
import tempfile
import time
from itertools import product
from pathlib import Path

# Libraries are imported inside the functions, so that the measured time includes the imports.
_START_TIME = time.time()

MODEL_NAMES = ("resnet18.a1_in1k", "shufflenet")
RESOLUTION = 64
# Without --seconds, each model trains with each of these learning rates.
FIXED_LEARNING_RATES = (2e-4, 4e-4, 6e-4, 1e-3, 2e-3, 3e-3)
FIXED_EPOCHS = 2
# With --seconds, the learning rate is sampled after each model's first trial.
INITIAL_LEARNING_RATE = 1e-3
LEARNING_RATE_RANGE = (2e-4, 3e-3)
_MAX_EPOCHS = 8
_CHECKPOINT_FILENAME = "model.pt"


def build_model(name: str, class_count: int, pretrained: bool):
    """Return the model `name`. ShuffleNet, which timm lacks, always has random weights."""
    import timm
    import torchvision

    if name == "shufflenet":
        return torchvision.models.shufflenet_v2_x1_0(num_classes=class_count)
    return timm.create_model(name, pretrained=pretrained, num_classes=class_count)


def create_loader(split_directory: Path, is_training: bool):
    """Return a DataLoader over class directories. `is_training` adds shuffling and augmentation."""
    from torch.utils.data import DataLoader
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import v2

    from benchmarks.speed.baselines import training

    transforms = [
        v2.Resize((RESOLUTION, RESOLUTION)),
        *(training.AUGMENTATION_TRANSFORMS if is_training else []),
        v2.ToImage(),
        *training.NORMALIZATION_TRANSFORMS,
    ]
    dataset = ImageFolder(split_directory, v2.Compose(transforms))
    # Every core runs a trial, so loader processes would only compete with the trials.
    return DataLoader(dataset, training.BATCH_SIZE, shuffle=is_training, drop_last=is_training)


def compute_auc(model, loader) -> float:
    """Return the one-vs-rest macro AUC of `model` on an unshuffled `loader`."""
    import torch
    from sklearn.metrics import roc_auc_score

    with torch.inference_mode():
        probabilities = torch.cat([model.eval()(pixels).softmax(dim=1) for pixels, _ in loader])
    scores = probabilities[:, 1] if probabilities.shape[1] == 2 else probabilities
    return float(roc_auc_score(loader.dataset.targets, scores, multi_class="ovr"))


def run_trial(config: dict, image_directory: Path, epoch_count: int) -> None:
    """Train one Tune trial. Report its validation AUC and a checkpoint after every epoch."""
    import torch
    from ray import tune

    from benchmarks.speed.baselines.training import run_training_step

    train_loader = create_loader(image_directory / "train", is_training=True)
    val_loader = create_loader(image_directory / "val", is_training=False)
    model = build_model(config["model"], len(val_loader.dataset.classes), pretrained=True)
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"])
    step_count = epoch_count * len(train_loader)
    lr_scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, config["lr"], step_count)
    for _ in range(epoch_count):
        model.train()
        for pixels, labels in train_loader:
            run_training_step(model, optimizer, pixels, labels)
            lr_scheduler.step()
        with tempfile.TemporaryDirectory() as checkpoint_directory:
            torch.save(model.state_dict(), Path(checkpoint_directory, _CHECKPOINT_FILENAME))
            metrics = {"auc": compute_auc(model, val_loader)}
            tune.report(metrics, checkpoint=tune.Checkpoint.from_directory(checkpoint_directory))


def run_search(image_directory: Path, budget_seconds: float | None, storage: Path) -> dict:
    """Search with ASHA for `budget_seconds`, or run the fixed trials if that is None."""
    import torch
    from ray import tune
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search.optuna import OptunaSearch

    epoch_count = _MAX_EPOCHS if budget_seconds else FIXED_EPOCHS
    learning_rates = [INITIAL_LEARNING_RATE] if budget_seconds else FIXED_LEARNING_RATES
    initial_configs = [
        {"model": name, "lr": lr} for lr, name in product(learning_rates, MODEL_NAMES)
    ]
    scheduler = ASHAScheduler(max_t=epoch_count, reduction_factor=2) if budget_seconds else None
    results = tune.Tuner(
        tune.with_parameters(run_trial, image_directory=image_directory, epoch_count=epoch_count),
        param_space={
            "model": tune.choice(MODEL_NAMES),
            "lr": tune.loguniform(*LEARNING_RATE_RANGE),
        },
        tune_config=tune.TuneConfig(
            metric="auc",
            mode="max",
            search_alg=OptunaSearch(points_to_evaluate=initial_configs, seed=0),
            scheduler=scheduler,
            num_samples=-1 if budget_seconds else len(initial_configs),
            time_budget_s=budget_seconds and budget_seconds - (time.time() - _START_TIME),
            max_concurrent_trials=count_cores(),
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(storage_path=str(storage), verbose=0),
    ).fit()

    best_trial = results.get_best_result(scope="all")
    best_epoch = best_trial.metrics_dataframe.sort_values("auc").iloc[-1]
    test_loader = create_loader(image_directory / "test", is_training=False)
    class_count = len(test_loader.dataset.classes)
    model = build_model(best_trial.config["model"], class_count, pretrained=False)
    checkpoint = best_trial.get_best_checkpoint("auc", "max")
    model.load_state_dict(torch.load(Path(checkpoint.path, _CHECKPOINT_FILENAME)))
    return {
        "val": best_epoch["auc"],
        "seconds": math.ceil(best_epoch["timestamp"] - _START_TIME),
        "test": compute_auc(model, test_loader),
    }


def count_cores() -> int:
    """Return the number of physical cores that this process may use."""
    import joblib

    return joblib.cpu_count(only_physical_cores=True)


def main() -> None:
    """Run the search on automed's loopback-only Ray cluster, and print the JSON result."""
    from automed.execution import LocalRayCluster

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="images in a SPLIT/CLASS layout")
    parser.add_argument(
        "--seconds", type=float, help="search with ASHA for this long, instead of 12 fixed trials"
    )
    options = parser.parse_args()
    with LocalRayCluster(count_cores(), 0).connect_driver(Path(os.devnull)) as cluster:
        summary = run_search(
            options.directory.absolute(), options.seconds, cluster.scratch_directory
        )
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
