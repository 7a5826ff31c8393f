"""The external data set: reading it, mapping its classes, and checking it for training overlap."""

from dataclasses import replace
from itertools import compress
from os import PathLike

import numpy as np
from numpy.typing import NDArray

from automed.bundle import Manifest
from automed.core.errors import InputError, format_truncated_list
from automed.core.escaping import escape_csv_value
from automed.data.classes import normalize_text
from automed.data.dataset import Dataset, build_dataset
from automed.data.options import SourceOptions
from automed.data.readers import read_source
from automed.data.validation import get_invalid_image_error
from automed.run_store.store import RunStore


def read_external_dataset(
    source: str | PathLike[str], options: SourceOptions
) -> tuple[Dataset, bool]:
    """Return the test split of `source` and True, or all its images and False if it has none."""
    source_index = read_source(source, options, test_only=True)
    test_records = [record for record in source_index.records if record.split == "test"]
    records = test_records or [replace(record, split="test") for record in source_index.records]
    dataset = build_dataset(replace(source_index, records=records), seed=0)
    if message := get_invalid_image_error(dataset):
        raise InputError(message)
    return dataset, bool(test_records)


def map_labels_to_model(manifest: Manifest, dataset: Dataset) -> NDArray[np.int64]:
    """Return each image's label as an index into the model's outputs, matching classes by name."""
    output_indices = {normalize_text(name): index for index, name in enumerate(manifest.classes)}
    if unknown := [name for name in dataset.classes if normalize_text(name) not in output_indices]:
        raise InputError(
            f"{dataset.summary.source} has classes that the model of {manifest.run} does not know: "
            f"{format_truncated_list(unknown)}. The model's classes are "
            f"{format_truncated_list(manifest.classes, 20)}. Rename the unknown classes, or remove "
            "their images."
        )
    mapping = np.array([output_indices[normalize_text(name)] for name in dataset.classes])
    labels: NDArray[np.int64] = mapping[dataset.labels]
    return labels


def collect_overlap_warnings(manifest: Manifest, dataset: Dataset, store: RunStore) -> list[str]:
    """Warn about images and patients in `dataset` that the model was trained or validated on.

    A bundle lists no images, so the check needs the bundle's run to be in `store`.
    """
    run = store.find_source_run(manifest.run, manifest.val)
    rows = run.read_table(run.splits_file) if run else []
    if not (rows and "digest" in rows[0]):
        return [
            f"Overlap with the training data of {manifest.run} was not checked, because {store} "
            "has no record of that run's images. Set --storage to the run's location."
        ]
    development_rows = [row for row in rows if row["split"] != "test"]
    digests = {row.get("digest") for row in development_rows} - {None, ""}
    groups = {row.get("group") for row in development_rows} - {None, ""}
    overlap_masks = {
        "are exact duplicates of": [digest in digests for digest in dataset.short_digests],
        "have the patient id of": [escape_csv_value(group) in groups for group in dataset.groups],
    }
    warnings = []
    for relation, mask in overlap_masks.items():
        if names := [record.name for record in compress(dataset.records, mask)]:
            warnings.append(
                f"{len(names):,} of {len(mask):,} images {relation} images that {manifest.run} was "
                "trained or validated on, which inflates the metrics: "
                f"{format_truncated_list(names, 3)}"
            )
    return warnings
