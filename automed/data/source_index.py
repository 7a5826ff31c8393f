"""`SourceIndex`, which every source reader returns, and the parsing of split names."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from automed.data.imaging.pixels import Pixels, StoredArray
from automed.data.options import SourceOptions

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")

_SPLIT_SPELLINGS: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}


def parse_split_name(name: str) -> Split | None:
    """Return the split that a name such as "Training_set" denotes, or None."""
    stem = name.strip().lower()
    for suffix in ("set", "data", "images"):
        stem = stem.removesuffix(suffix).rstrip("_- ")
    return _SPLIT_SPELLINGS.get(stem)


def parse_sibling_splits(names: Collection[str]) -> dict[str, Split | None]:
    """Return the split of each of the sibling directories `names`.

    A name that only contains a split name, such as "OCT_train", is a split only if every sibling
    contains a different one, and "train" is among them.
    """
    contained_splits = {name: _find_contained_split(name) for name in names}
    splits = list(contained_splits.values())
    if "train" in splits and None not in splits and len(set(splits)) == len(splits) > 1:
        return contained_splits
    return {name: parse_split_name(name) for name in names}


def _find_contained_split(name: str) -> Split | None:
    splits = {parse_split_name(word) for word in re.split(r"[\W_\d]+", name)} - {None}
    return splits.pop() if len(splits) == 1 else None


@dataclass(frozen=True, slots=True)
class ImageRecord:
    """One labelled image, as its source describes it."""

    name: str  # unique in the source; shown in messages and predictions
    image: Path | Pixels | StoredArray
    label: str
    split: Split | None = None  # None if the source defines no splits
    groups: tuple[str, ...] = ()  # a value for each of `SourceIndex.group_columns`
    attributes: tuple[str, ...] = ()  # a value for each column in `SourceOptions.by`


class InvalidImage(NamedTuple):
    """An image that cannot be used."""

    name: str
    kind: Literal["missing", "unlabelled", "unreadable"]
    reason: str  # continues a sentence whose subject is `name`


@dataclass(frozen=True)
class SourceIndex:
    """The images of a source, before they are decoded. `read_source` sets `options`."""

    source: str
    records: Sequence[ImageRecord]
    group_columns: Sequence[str] = ()  # the names of the patient id columns, by precedence
    invalid_images: Sequence[InvalidImage] = ()
    notes: Sequence[str] = ()  # messages that tell the user what was inferred
    class_order: Sequence[str] = ()  # if the source defines one
    options: SourceOptions = field(default_factory=SourceOptions)
    synthetic: bool = False
    download_seconds: float = 0
