"""The images of each fit: folds, instance selection and minority-class augmentation."""

import numpy as np
import pytest

from automed import InputError
from automed.core.config import SearchConfig
from automed.data.dataset import load_dataset
from automed.data.imaging.preprocessing import Preprocessing
from automed.data.readers import read_source
from automed.training.config import TrainingConfig
from automed.training.image_dataset import ImageDataset
from automed.tuning import training_splits
from automed.tuning.class_rebalancing import augment_minority_classes, select_instances
from automed.tuning.training_splits import SplitProvider
from tests.helpers import require_public_dataset, write_images


def create_provider(dataset, size, **options):
    pixels = dataset.get_pixel_file(Preprocessing(size=size, channels=dataset.summary.channels))
    return SplitProvider.from_dataset(
        dataset, pixels, SearchConfig.model_construct(seed=0, **options), val_image_count=10**6
    )


def save_images(directory, pixels, labels):
    np.save(directory / "pixels.npy", pixels.astype(np.uint8))
    return ImageDataset(directory / "pixels.npy", np.arange(len(labels)), np.array(labels))


@pytest.fixture
def patients(tmp_path):
    """Forty patients with three images each. A fifth of them are ill."""
    rows = [(f"{p}-{n}.png", "well" if p % 5 else "ill", p) for p in range(40) for n in range(3)]
    write_images(tmp_path, [row[0] for row in rows])
    lines = ["image,label,patient_id", *(",".join(map(str, row)) for row in rows)]
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    return read_source(tmp_path / "labels.csv")


def test_folds_partition_non_test_images_by_patient(patients):
    plain, dataset = load_dataset(patients, seed=0), load_dataset(patients, seed=0, fold_count=3)
    assert dataset.get_split_indices("test").tolist() == plain.get_split_indices("test").tolist()
    splits = create_provider(dataset, 12, folds=3, repeats=2).get_splits(TrainingConfig())
    assert [(split.fold, split.seed) for split in splits] == [
        (f, s) for f in range(3) for s in range(2)
    ]
    non_test = sorted({*plain.get_split_indices("train"), *plain.get_split_indices("val")})
    assert sorted(np.concatenate([split.val.rows for split in splits[::2]])) == non_test
    for split in splits:
        assert sorted([*split.train.rows, *split.val.rows]) == non_test
        assert not set(split.train.rows // 3) & set(split.val.rows // 3)
        assert (split.val.labels == 0).mean() == pytest.approx(0.2, abs=0.06)
    # The selected model is calibrated on the run's validation split, so it must not train on it.
    assert splits[0].val.rows.tolist() == dataset.get_split_indices("val").tolist()


def test_more_folds_than_patients_in_a_class_raises(patients):
    with pytest.raises(InputError, match=r"--folds 9: too few patient_id groups .* class ill"):
        load_dataset(patients, seed=0, fold_count=9)


def test_instance_selection_runs_once_per_fold_and_seed(patients, monkeypatch):
    calls = []
    monkeypatch.setattr(
        training_splits,
        "select_instances",
        lambda *args: calls.append(1) or select_instances(*args),
    )
    provider = create_provider(load_dataset(patients, seed=0, fold_count=2), 12, folds=2, repeats=2)
    full_splits = provider.get_splits(TrainingConfig())
    for config in (
        TrainingConfig(kmeans_k=20),
        TrainingConfig(kmeans_k=20, lr=0.1, augment_smallest=True),
    ):
        for split, before in zip(provider.get_splits(config), full_splits, strict=True):
            assert np.bincount(split.train.labels)[1] == 20
            assert set(split.train.rows) < set(before.train.rows)
            assert split.val is before.val
    assert len(calls) == 4


def test_instance_selection_keeps_cluster_centers(tmp_path):
    levels = [center + offset for center in (30, 120, 220) for offset in (-9, -3, 0, 3, 9)]
    pixels = np.array([*levels, 1, 2])[:, None, None, None] * np.ones((1, 40, 40, 3))
    selected = select_instances(save_images(tmp_path, pixels, [0] * 15 + [1] * 2), k=3, seed=0)
    assert selected.read_pixels()[:, 0, 0, 0].tolist() == [30, 120, 220, 1, 2]


def test_instance_selection_keeps_one_of_each_duplicate(tmp_path):
    pixels = np.repeat([0, 255], 5)[:, None, None, None] * np.ones((1, 4, 4, 1))
    assert len(select_instances(save_images(tmp_path, pixels, [0] * 10), k=3, seed=0)) == 2


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([9, 3, 20, 5], [9, 9, 20, 9]),
        ([4, 10], [10, 10]),
        ([1, 30], [8, 30]),
        ([3, 3, 3], [3, 3, 3]),
    ],
)
def test_minority_classes_gain_distinct_orientations(tmp_path, before, after):
    labels = np.repeat(np.arange(len(before)), before)
    images = save_images(
        tmp_path, np.random.default_rng(0).integers(0, 256, (len(labels), 5, 5, 3)), labels
    )
    augmented = augment_minority_classes(images, seed=0)
    assert np.bincount(augmented.labels).tolist() == after
    assert len(np.unique(augmented.read_pixels(), axis=0)) == len(augmented)
    originals = images.read_pixels()[augmented.rows]
    np.testing.assert_array_equal(
        augmented.read_pixels().sum(axis=(1, 2)), originals.sum(axis=(1, 2))
    )


def test_derma28_image_counts_match_paper():
    provider = create_provider(
        load_dataset(read_source(require_public_dataset("derma28/derma28.npz")), seed=0), 28
    )
    configs = (TrainingConfig(kmeans_k=1000), TrainingConfig(kmeans_k=1000, augment_smallest=True))
    assert [len(provider.get_splits(config)[0].train) for config in configs] == [3314, 3591]
