"""The data of a trial's fits. A fit is one training, and there is one per fold and seed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from automed.core.config import Metric, SearchConfig
from automed.data.dataset import Dataset
from automed.data.source_index import Split
from automed.stats.bootstrap import GroupedPredictions, get_objective_values
from automed.stats.metrics import Probabilities
from automed.stats.schema import PostprocessingRecord
from automed.stats.thresholds import fit_postprocessing
from automed.training.config import TrainingConfig
from automed.training.image_dataset import ImageDataset
from automed.training.loop import TrainingProgress
from automed.tuning.class_rebalancing import augment_minority_classes, select_instances

RESAMPLE_COUNT = 200  # of a bootstrap on the validation split


@dataclass(frozen=True)
class SharedBackbone:
    """A trained backbone, and its features of one fit's training and validation images."""

    weights_file: Path
    features_file: Path
    progress: TrainingProgress


@dataclass(frozen=True, eq=False)
class TrainingSplit:
    """The images of one fit. They never include the test split."""

    seed: int  # equal in all trials, so that trials differ in settings and not in batches
    fold: int | None
    train: ImageDataset
    val: ImageDataset
    backbone: SharedBackbone | None = None


class SplitProvider:
    """Creates the splits of each trial, and caches the instance selection of each fit."""

    def __init__(
        self, splits: list[TrainingSplit], group_ids: NDArray[np.int64], classes: list[str]
    ) -> None:
        # The first is the run's own training and validation split, with the run's seed.
        self.base_splits = splits
        self._group_ids, self._classes = group_ids, classes
        self._selections: dict[tuple[TrainingSplit, int], ImageDataset] = {}

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, pixel_file: Path, options: SearchConfig, val_image_count: int
    ) -> Self:
        """Create a split per fold and repeat, with at most `val_image_count` validation images."""
        splits = []
        for fold in range(options.folds) if options.folds else [None]:
            train, val = (
                ImageDataset(pixel_file, rows, dataset.labels[rows])
                for rows in dataset.get_fold_indices(fold)
            )
            val = val.sample_stratified(val_image_count, options.seed)
            splits += [
                TrainingSplit(options.seed + i, fold, train, val) for i in range(options.repeats)
            ]
        return cls(splits, dataset.group_ids, dataset.classes)

    def get_splits(self, config: TrainingConfig) -> list[TrainingSplit]:
        """Return the splits, with their training images rebalanced as `config` specifies."""
        return [replace(split, train=self._rebalance(split, config)) for split in self.base_splits]

    def get_images(self, dataset: Dataset, split: Split) -> ImageDataset:
        """Return all images of one of the dataset's own splits."""
        rows = dataset.get_split_indices(split)
        return ImageDataset(self.base_splits[0].val.file, rows, dataset.labels[rows])

    def bootstrap_objective(
        self, probabilities: Sequence[Probabilities], metric: Metric
    ) -> list[float]:
        """Return the mean objective over fits, for resamples of patients that all trials share."""
        values = []
        for split, fit_probabilities in zip(self.base_splits, probabilities, strict=True):
            predictions = GroupedPredictions.from_arrays(
                split.val.labels, fit_probabilities, group_ids=self._group_ids[split.val.rows]
            )
            metrics = predictions.bootstrap_metrics(RESAMPLE_COUNT, seed=split.fold or 0)
            values.append(get_objective_values(metrics, metric))
        return list(np.mean(values, axis=0).round(5).tolist())

    def fit_postprocessing(
        self, probabilities: Sequence[Probabilities], options: SearchConfig
    ) -> PostprocessingRecord:
        """Fit the calibration and decision rule of the first fit, which represents the trial."""
        labels = self.base_splits[0].val.labels
        return fit_postprocessing(options, self._classes, labels, probabilities[0])

    def attach_backbones(self, backbones: list[SharedBackbone]) -> None:
        """Give each split its backbone."""
        pairs = zip(self.base_splits, backbones, strict=True)
        self.base_splits = [replace(split, backbone=backbone) for split, backbone in pairs]

    def _rebalance(self, split: TrainingSplit, config: TrainingConfig) -> ImageDataset:
        images = split.train
        if config.kmeans_k and not split.backbone:
            key = (split, config.kmeans_k)
            if key not in self._selections:
                self._selections[key] = select_instances(images, config.kmeans_k, split.seed)
            images = self._selections[key]
        return augment_minority_classes(images, split.seed) if config.augment_smallest else images
