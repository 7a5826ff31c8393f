"""Data leakage: held-out images whose patient or duplicate is in another split."""

from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from automed.data.source_index import Split

# Each held-out split, with the splits that it must be independent of.
_CHECKED_SPLITS: tuple[tuple[Split, tuple[Split, ...]], ...] = (
    ("test", ("train", "val")),
    ("test", ("train",)),
    ("val", ("train",)),
)


class Leak(BaseModel, frozen=True):
    """The number of images in `split` that are related to an image in the splits `seen_in`."""

    split: Split
    seen_in: tuple[Split, ...]
    same_group: int  # by patient id
    copies: int  # as duplicates
    either: int


def count_leaks(
    splits: Sequence[Split], groups: Sequence[str | None], duplicate_ids: Sequence[int]
) -> list[Leak]:
    """Return the nonzero leaks. Each argument has one element for each image."""
    leaks = []
    for split, other_splits in _CHECKED_SPLITS:
        group_mask = compute_leak_mask(groups, splits, split, other_splits)
        duplicate_mask = compute_leak_mask(duplicate_ids, splits, split, other_splits)
        leaks.append(
            Leak(
                split=split,
                seen_in=other_splits,
                same_group=group_mask.sum(),
                copies=duplicate_mask.sum(),
                either=(group_mask | duplicate_mask).sum(),
            )
        )
    return [leak for leak in leaks if leak.either]


def compute_leak_mask(
    keys: Sequence[Hashable | None],
    splits: Sequence[Split],
    split: Split,
    other_splits: Sequence[Split],
) -> NDArray[np.bool_]:
    """Return True for each image in `split` whose key, unless None, occurs in `other_splits`."""
    images = list(zip(keys, splits, strict=True))
    other_keys = {key for key, image_split in images if image_split in other_splits} - {None}
    return np.array([image_split == split and key in other_keys for key, image_split in images])
