"""Restricting a search space to the settings that suit the dataset."""

import numpy as np

from automed.data.dataset import Dataset
from automed.data.summary import DataSummary
from automed.space.distributions import Choice, Parameters, ParameterValue, iterate_distributions
from automed.space.file import SpaceFile
from automed.space.space import Space

# The smallest classes are balanced if the smallest has this fraction of the third smallest's size.
_BALANCED_SIZE_RATIO = 0.95


def apply_data_constraints(space: Space, dataset: Dataset) -> tuple[Space, list[str]]:
    """Remove the choices that have no effect on `dataset`.

    Returns the restricted space, and a message for each setting that lost values.
    """
    class_sizes = np.bincount(dataset.labels[dataset.get_split_indices("train")])
    is_grayscale = dataset.summary.channels == 1
    is_balanced = class_sizes.min() >= _BALANCED_SIZE_RATIO * np.sort(class_sizes)[:3].max()

    def find_violation(key: str, value: ParameterValue) -> str | None:
        if key == "channels" and is_grayscale and str(value).upper() != "RGB":
            return "the images are grayscale"
        if key == "kmeans_k" and isinstance(value, int) and value >= class_sizes.max():
            return f"no class has more than {class_sizes.max():,} training images"
        if key == "augment_smallest" and value and is_balanced:
            return "the smallest classes are already balanced"
        return None

    choices = dict.fromkeys(
        (key, value)
        for _, key, distribution in iterate_distributions(space.tree)
        if isinstance(distribution, Choice)
        for value in distribution.values
    )
    dropped_values: dict[tuple[str, str], list[str]] = {}
    for key, value in choices:
        if reason := find_violation(key, value):
            dropped_values.setdefault((key, reason), []).append(str(value).replace("True", "true"))
    messages = [
        f"Dropped {key}={', '.join(values)}: {reason}."
        for (key, reason), values in dropped_values.items()
    ]
    restricted_space = Space(
        space.file, space.overrides, lambda key, value: not find_violation(key, value)
    )
    return restricted_space, messages


def create_flip_safe_space(
    file: SpaceFile, overrides: Parameters, data: DataSummary, user_settings: Parameters
) -> Space:
    """Create the space without the flips that would turn an image into another class.

    Such flips exist if the class names encode laterality. `user_settings`, the part of `overrides`
    that the user gave explicitly, is never changed.
    """
    space = Space(file, overrides)
    training_configs = [candidate.training_config for candidate in space.boundary_candidates]
    safe_settings: Parameters = {}
    if "flip" not in user_settings:
        if data.sided == "horizontal":
            safe_settings["flip"] = "none"
        elif data.sided and any(config.flip == "both" for config in training_configs):
            safe_settings["flip"] = "horizontal"
    # augment_smallest adds flipped images, whatever the value of `flip`.
    adds_flipped_images = "augment_smallest" not in user_settings and any(
        config.augment_smallest for config in training_configs
    )
    if adds_flipped_images and (data.sided or user_settings.get("flip") == "none"):
        safe_settings["augment_smallest"] = False
    return Space(file, overrides | safe_settings) if safe_settings else space
