"""Normalizes the class names of a source, and orders them."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from automed.core.config import SearchConfig
from automed.core.errors import InputError, suggest_name
from automed.core.escaping import escape_control_characters
from automed.data.source_index import ImageRecord, SourceIndex


class ClassEncoding(NamedTuple):
    """The result of `encode_classes`."""

    names: list[str]  # in the order of the model's outputs
    labels: NDArray[np.int64]  # each image's index into `names`
    notes: list[str]  # one message for each spelling that was replaced


def encode_classes(source_index: SourceIndex, records: Sequence[ImageRecord]) -> ClassEncoding:
    """Assign a class index to each of `records`.

    Labels that `normalize_text` treats as equal become one class, named by the most frequent
    spelling. The order is `source_index.class_order`, or else numbers by value and then text.
    """
    spellings = defaultdict(list)
    for label, _ in Counter(record.label for record in records).most_common():
        spellings[normalize_text(label)].append(label)
    name_by_label = {
        label: unicodedata.normalize("NFC", labels[0]).strip()
        for labels in spellings.values()
        for label in labels
    }
    notes = [
        f"Read '{label}' as '{name}'."
        for label, name in name_by_label.items()
        if unicodedata.normalize("NFC", label) != name
    ]
    source_order = {name: index for index, name in enumerate(source_index.class_order)}
    names = sorted(
        set(name_by_label.values()),
        key=lambda name: (source_order.get(name, 0), _parse_numeric_name(name), name),
    )
    _check_class_names(source_index.source, names)
    index_by_label = {label: names.index(name) for label, name in name_by_label.items()}
    class_indices = np.array([index_by_label[record.label] for record in records], np.int64)
    return ClassEncoding(names, class_indices, notes)


def resolve_class_name(name: str | None, classes: Sequence[str]) -> str | None:
    """Return the element of `classes` that `name`, the value of `--positive`, refers to."""
    if name is None:
        return None
    for class_name in classes:
        if normalize_text(class_name) == normalize_text(name):
            return class_name
    raise InputError(f"--positive {name}: there is no such class. {suggest_name(name, classes)}")


def resolve_positive_class(options: SearchConfig, classes: Sequence[str]) -> SearchConfig:
    """Return `options` with `positive` spelled as in `classes`, after checking `sensitivity`."""
    if options.sensitivity and len(classes) != 2:
        raise InputError(
            f"--sensitivity sets a threshold between two classes, and the data has {len(classes)}. "
            "Remove the option, or merge classes."
        )
    return options.model_copy(update={"positive": resolve_class_name(options.positive, classes)})


def normalize_text(text: str) -> str:
    """Return a key that ignores case, extra whitespace, Unicode form and an integer's ".0"."""
    normalized = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return re.sub(r"^(-?\d+)\.0$", r"\1", normalized)


def _parse_numeric_name(name: str) -> float:
    """Return the value of a numeric `name`, or infinity, which sorts text after numbers."""
    return float(name) if re.fullmatch(r"-?\d+(\.\d+)?", name) else float("inf")


def _check_class_names(source: str, names: list[str]) -> None:
    name_by_key: dict[str, str] = {}
    for name in names:
        if escape_control_characters(name) != name or "\n" in name:
            raise InputError(f"{source}: the class {name!r} has control characters. Remove them.")
        similar_name = name_by_key.setdefault(normalize_text(name).rstrip("."), name)
        if similar_name != name:
            raise InputError(
                f"{source} has the classes '{similar_name}' and '{name}', whose names are nearly "
                "identical. Use one spelling if they are one class, or else distinct names."
            )
