import csv
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

import automed
from automed.data.readers.demo import DEMO_CLASSES, generate_demo

ROOT = Path(__file__).parents[1]
needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

IMAGE_NAMES = [f"{label}/{number}.png" for label in ("a", "b") for number in range(10)]
TINY_SPACE = """
family: timm
settings:
  backbone: test_resnet
  pretrained: false
  resolution: 32
  lr: {log_uniform: [1e-5, 2e-2]}
first:
  - {lr: 5e-3}
  - {lr: 1e-2}
  - {lr: 2e-3}
"""


def build_cli_command(*arguments):
    return [sys.executable, "-m", "automed", *map(str, arguments)]


def run_cli(*arguments, **options):
    return subprocess.run(build_cli_command(*arguments), capture_output=True, text=True, **options)


def trace_cli_imports(*arguments, env=os.environ, **options):
    """Return the command's result and the modules that it imported."""
    result = run_cli(*arguments, env={**env, "PYTHONPROFILEIMPORTTIME": "1"}, **options)
    pattern = re.compile(r"^import time:.*\| +(\S+)\n", re.MULTILINE)
    modules, result.stderr = set(pattern.findall(result.stderr)), pattern.sub("", result.stderr)
    return result, modules


def patch_in_process_trials():
    """Run trials sequentially and unpruned, for tests that do not depend on Ray."""
    from automed.tuning.strategies.base import TrialPhase

    def run_trials(executor, controller, workers):
        controller.run_phase(TrialPhase(workers, uses_tune=False))

    return mock.patch.multiple(
        "automed.execution.local.LocalExecutor", run_trials=run_trials, prestart_ray=mock.DEFAULT
    )


def wait_until(condition):
    for _ in range(600):
        if result := condition():
            return result
        time.sleep(0.2)
    pytest.fail("the condition was not met within 120 seconds")


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_for_exit(processes, timeout_seconds):
    deadline = time.time() + timeout_seconds
    while (
        alive := [each for each in processes if not has_exited(each)]
    ) and time.time() < deadline:
        time.sleep(0.1)
    return alive


def require_public_dataset(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the public data set {name} is not in ../shared/data")
    return path


def read_csv(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def write_images(root, names, size=(12, 12), mode="L"):
    """Write a different random image for each name."""
    rng = np.random.default_rng(0)
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 256, (size[1], size[0], 3), dtype=np.uint8)
        Image.fromarray(pixels).convert(mode).save(root / name)


def load_source_dataset(source, seed=0, folds=None, **source_keywords):
    from automed.data.dataset import load_dataset
    from automed.data.options import SourceOptions
    from automed.data.readers import read_source

    return load_dataset(
        read_source(source, SourceOptions().apply_overrides(source_keywords)), seed, folds
    )


def create_smooth_image(seed, image_size=96):
    """Return a random image with the low spatial frequencies of real images."""
    coarse = np.random.default_rng(seed).integers(30, 226, (8, 8), dtype=np.uint8)
    return Image.fromarray(coarse).resize((image_size, image_size), Image.Resampling.BICUBIC)


def write_dicom(path, pixels, bits=16, photometric="MONOCHROME2", **tags):
    from pydicom import Dataset, uid

    file = Dataset()
    file.SOPClassUID, file.SOPInstanceUID = uid.SecondaryCaptureImageStorage, "1.2.3"
    file.set_pixel_data(pixels, photometric, bits, generate_instance_uid=False)
    for name, value in tags.items():
        setattr(file, name, value)
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)
    return path


def create_demo_splits(directory):
    """Return the demo set as (train, val) image datasets."""
    from automed.training.image_dataset import ImageDataset

    records = generate_demo().records
    np.save(directory / "demo.npy", np.stack([record.image[..., None] for record in records]))
    labels = np.array([DEMO_CLASSES.index(record.label) for record in records])
    images = ImageDataset(directory / "demo.npy", np.arange(len(records)), labels)
    is_val = np.arange(len(records)) % 4 == 0
    train_indices, val_indices = np.flatnonzero(~is_val), np.flatnonzero(is_val)
    return images.select_subset(train_indices), images.select_subset(val_indices)


def create_space(directory, text, **overrides):
    from automed.space.file import read_space
    from automed.space.space import Space

    (directory / "space.yaml").write_text(text)
    return Space(read_space(directory / "space.yaml"), overrides)


def count_module_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def randomize_norm_layers(module):
    """Default statistics and zero scales would hide an incorrect layer fusion."""
    from torch import nn

    from automed.models.effpcnet import M2C

    torch.manual_seed(0)
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            nn.init.uniform_(layer.weight, 0.3, 0.9)
            nn.init.normal_(layer.bias, std=0.2)
            nn.init.normal_(layer.running_mean, std=0.2)
            nn.init.uniform_(layer.running_var, 0.7, 1.5)
        if isinstance(layer, M2C):
            nn.init.normal_(layer.scale)
    return module.eval()


def assert_predictions_match_run(bundle, run_directory, splits=("val", "test")):
    images = {record.name: record.image for record in generate_demo().records}
    stored = [row for row in read_csv(run_directory / "predictions.csv") if row["split"] in splits]
    predictions = automed.predict(bundle, [images[row["image"]] for row in stored])
    expected = [[float(row[f"p_{name}"]) for name in predictions.classes] for row in stored]
    np.testing.assert_allclose(predictions.probabilities, expected, atol=1e-3)
    return predictions, stored
