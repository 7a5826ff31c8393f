"""Seeded, stratified splits and folds that keep each group of related images together."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from automed.data.source_index import SPLITS, Split

HELD_OUT_FRACTION = 0.15  # for validation, and again for test


class SplitAssignment(NamedTuple):
    """An image's split, and its fold under cross-validation."""

    split: Split
    fold: int | None


def compute_components(
    *keys: Sequence[Hashable | None], pairs: Sequence[Sequence[int]] = ()
) -> list[int]:
    """Return, for each image, the lowest image index in its connected component.

    Args:
        keys: Sequences with one key for each image. Equal keys, except None, connect images.
        pairs: Further connections, as pairs of image indices.
    """
    edges, image_count = list(pairs), len(keys[0])
    for column in keys:
        first_indices: dict[Hashable, int] = {}
        for index, key in enumerate(column):
            if key is not None and (first_index := first_indices.setdefault(key, index)) != index:
                edges.append((index, first_index))
    endpoints = np.array(edges, dtype=np.int64).reshape(-1, 2).T
    graph = coo_array((np.ones(len(edges)), tuple(endpoints)), shape=(image_count, image_count))
    _, components = connected_components(graph, directed=False)
    _, lowest_indices = np.unique(components, return_index=True)
    component_ids: list[int] = lowest_indices[components].tolist()
    return component_ids


def assign_splits(
    labels: NDArray[np.int64],
    group_ids: Sequence[int],
    source_splits: Sequence[Split | None],
    seed: int,
    fixed_assignments: Mapping[int, SplitAssignment] | None = None,
) -> list[Split]:
    """Keep the source's validation and test splits, and sample a missing one from training images.

    Args:
        labels: Each image's class index.
        group_ids: Images with equal ids are sampled together.
        source_splits: Each image's split in the source. None is treated as "train".
        seed: Seeds the sampling.
        fixed_assignments: Images, by index, that are not sampled. They get the stated split if
            `source_splits` permits it.
    """
    splits: list[Split] = [split or "train" for split in source_splits]
    missing_splits: list[Split] = [split for split in SPLITS[1:] if split not in splits]
    if not missing_splits:
        return splits
    target_splits: list[Split] = ["train", *missing_splits]
    fractions = [HELD_OUT_FRACTION] * len(missing_splits)
    fractions.insert(0, 1 - HELD_OUT_FRACTION * len(missing_splits))
    validation_groups = {group_ids[index] for index, split in enumerate(splits) if split == "val"}
    indices = [
        index
        for index, split in enumerate(splits)
        if split == "train" and group_ids[index] not in validation_groups
    ]
    fixed_partitions = {
        index: target_splits.index(split) if split in target_splits else 0
        for index, (split, _) in (fixed_assignments or {}).items()
    }
    partitions = _partition_images(indices, labels, group_ids, fractions, seed, fixed_partitions)
    for index, partition in partitions.items():
        splits[index] = target_splits[partition]
    return splits


def assign_folds(
    labels: NDArray[np.int64],
    group_ids: Sequence[int],
    splits: Sequence[Split],
    fold_count: int,
    seed: int,
    fixed_assignments: Mapping[int, SplitAssignment] | None = None,
) -> list[int | None]:
    """Return the fold in which each image is held out, or None for a test image.

    `splits` is the result of `assign_splits`, which describes the other parameters.
    """
    indices = [index for index, split in enumerate(splits) if split != "test"]
    fixed_folds = {
        index: fold for index, (_, fold) in (fixed_assignments or {}).items() if fold is not None
    }
    fractions = [1 / fold_count] * fold_count
    folds = _partition_images(indices, labels, group_ids, fractions, seed, fixed_folds)
    return [folds.get(index) for index in range(len(splits))]


def _partition_images(
    indices: list[int],
    labels: NDArray[np.int64],
    group_ids: Sequence[int],
    fractions: list[float],
    seed: int,
    fixed_partitions: Mapping[int, int],
) -> dict[int, int]:
    """Map each image in `indices` to a partition, which is an index into `fractions`."""
    partitions = {index: fixed_partitions[index] for index in indices if index in fixed_partitions}
    free_indices = [index for index in indices if index not in fixed_partitions]
    if not free_indices:
        return partitions
    class_count = labels.max() + 1
    partition_counts = np.zeros((len(fractions), class_count))
    for index, partition in partitions.items():
        partition_counts[partition, labels[index]] += 1
    _, group_indices = np.unique(np.asarray(group_ids)[free_indices], return_inverse=True)
    group_counts = np.zeros((group_indices.max() + 1, class_count), dtype=np.int64)
    np.add.at(group_counts, (group_indices, labels[free_indices]), 1)
    group_partitions = _partition_groups(group_counts, np.array(fractions), seed, partition_counts)
    partitions.update(zip(free_indices, group_partitions[group_indices].tolist(), strict=True))
    return partitions


def _partition_groups(
    group_counts: NDArray[np.int64],
    fractions: NDArray[np.float64],
    seed: int,
    partition_counts: NDArray[np.float64],
) -> NDArray[np.int64]:
    """Greedily assign each group to the partition that is furthest below its target count.

    The count is that of the group's rarest class. Every partition gets one group of a class before
    any gets a second, so a class with three groups occurs in all three splits. scikit-learn's
    grouped splitters guarantee neither that nor unequal `fractions`.

    Args:
        group_counts: Image counts with the shape (groups, classes).
        fractions: The target fraction of each partition.
        seed: Seeds the order of the groups.
        partition_counts: The images that are already assigned, with the shape
            (partitions, classes). Updated in place.
    """
    group_count = len(group_counts)
    class_totals = group_counts.sum(axis=0) + partition_counts.sum(axis=0)
    rarest_class = np.where(group_counts > 0, class_totals, np.inf).argmin(axis=1)
    rarest_total = class_totals[rarest_class]
    # A group too large for the smallest partition is assigned first, and thus to the largest.
    sizes = group_counts[np.arange(group_count), rarest_class]
    priority = np.where(sizes > fractions.min() * rarest_total, sizes, 0)
    order = np.random.default_rng(seed).permutation(group_count)
    order = order[np.lexsort((-priority[order], rarest_class[order], rarest_total[order]))]
    partitions = np.empty(group_count, dtype=np.int64)
    for group in order:
        partitions[group] = (partition_counts[:, rarest_class[group]] / fractions).argmin()
        partition_counts[partitions[group]] += group_counts[group]
    return partitions
