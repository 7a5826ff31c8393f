"""Properties of the stratified, grouped splits and folds."""

from collections import Counter

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from automed.data.source_index import SPLITS
from automed.data.splits import assign_folds, assign_splits, compute_components

# (label, group, duplicate id) for each image
IMAGES = st.lists(
    st.tuples(st.integers(0, 3), st.integers(0, 30), st.none() | st.integers(0, 60)), min_size=1
)


@given(IMAGES, st.integers(0, 9))
def test_groups_and_duplicates_stay_in_one_split_and_fold(images, seed):
    labels, groups, duplicate_ids = zip(*images, strict=True)
    labels, group_ids = np.array(labels), compute_components(groups, duplicate_ids)
    splits = assign_splits(labels, group_ids, [None] * len(images), seed)
    assert len(splits) == len(images) and set(splits) <= set(SPLITS)
    folds = assign_folds(labels, group_ids, splits, 3, seed)
    assert [fold is None for fold in folds] == [split == "test" for split in splits]
    for keys in (groups, duplicate_ids):
        assignments = set(zip(keys, splits, folds, strict=True))
        assert sum(key is not None for key, _, _ in assignments) == len(set(keys) - {None})


@given(IMAGES, st.data())
def test_source_test_split_is_preserved(images, data):
    labels, groups, _ = zip(*images, strict=True)
    source_splits = [data.draw(st.sampled_from(["train", "test"])) for _ in images] + ["test"]
    group_ids = compute_components([*groups, 0])
    splits = assign_splits(np.array([*labels, 0]), group_ids, source_splits, seed=0)
    assert [split == "test" for split in splits] == [split == "test" for split in source_splits]


@given(st.lists(st.integers(3, 200), min_size=2, max_size=6), st.integers(0, 9))
def test_splits_are_stratified_and_contain_every_class(class_sizes, seed):
    labels = np.repeat(range(len(class_sizes)), class_sizes)
    splits = assign_splits(labels, range(len(labels)), [None] * len(labels), seed)
    counts = Counter(zip(labels.tolist(), splits, strict=True))
    for label, class_size in enumerate(class_sizes):
        for split, fraction in (("train", 0.7), ("val", 0.15), ("test", 0.15)):
            assert counts[label, split] > 0
            assert abs(counts[label, split] - fraction * class_size) < 2


@given(st.integers(0, 99))
def test_oversized_group_is_assigned_to_training(seed):
    group_ids = [0] * 50 + list(range(1, 51))
    splits = assign_splits(np.zeros(100, int), group_ids, [None] * 100, seed)
    assert (splits[0], splits.count("train")) == ("train", 70)


def test_sampled_test_split_excludes_groups_of_source_validation_split():
    group_ids, source_splits = [*range(20), *range(10)], ["train"] * 20 + ["val"] * 10
    splits = assign_splits(np.zeros(30, int), group_ids, source_splits, seed=0)
    assert "test" in splits and "test" not in splits[:10]
