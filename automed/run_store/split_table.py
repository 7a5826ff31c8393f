"""A run's splits.csv: one row per image, with its label, split, group and digest."""

import io
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from automed.core.errors import InputError, format_truncated_list
from automed.core.escaping import escape_csv_value, read_csv, write_csv
from automed.data.dataset import Dataset, build_dataset, check_trainable, resplit_dataset
from automed.data.source_index import SourceIndex, Split
from automed.data.splits import SplitAssignment
from automed.data.validation import find_duplicate_sets
from automed.run_store.local_run import RunDirectory
from automed.storage.atomic_files import save_table

_CHANGE_DESCRIPTIONS = {
    "digest": "With other content",
    "label": "With another label",
    "group": "With another patient",
    "split": "With another split",
}


def save_splits(run: RunDirectory, dataset: Dataset) -> None:
    """Write splits.csv, and skipped.csv if `dataset` has invalid images."""
    columns = _build_columns(dataset)
    save_table(run.splits_file, list(columns), zip(*columns.values(), strict=True))
    if dataset.invalid_images:
        save_table(run.skipped_file, ["image", "problem", "reason"], dataset.invalid_images)


def load_run_dataset(run: RunDirectory, source_index: SourceIndex, error_hint: str) -> Dataset:
    """Build the dataset of `source_index` with the run's splits and folds.

    Raises `InputError`, ending with `error_hint`, if the data differs in any way from the run's.
    """
    record = run.read_record()
    options = record.options
    stored_rows = run.read_table(run.splits_file)
    dataset = build_dataset(source_index, options.effective_split_seed, options.folds)
    if source_run := record.data.splits_from:  # the seed alone does not give these splits
        assignments = {row["image"]: parse_assignment(row) for row in stored_rows}
        names = (str(escape_csv_value(image.name)) for image in dataset.records)
        fixed = {
            index: assignments[name] for index, name in enumerate(names) if name in assignments
        }
        dataset = resplit_dataset(dataset, options.effective_split_seed, fixed, source_run)
    check_trainable(dataset)
    columns, text = _build_columns(dataset), io.StringIO(newline="")
    write_csv(text, list(columns), zip(*columns.values(), strict=True))
    current_rows = read_csv(text.getvalue())
    change = _describe_change(stored_rows, current_rows)
    if not change and dataset.summary.digest != record.data.digest:
        change = "Its images have other content"
    if change:
        raise InputError(
            f"{dataset.summary.source} has changed since the run {run.name} began. {change}. "
            + error_hint
        )
    return replace(dataset, folds=[parse_assignment(row).fold for row in stored_rows])


def parse_assignment(row: dict[str, str]) -> SplitAssignment:
    """Return the split and fold of a row of splits.csv."""
    return SplitAssignment(cast(Split, row["split"]), int(row["fold"]) if row.get("fold") else None)


def _describe_change(
    stored_rows: list[dict[str, str]], current_rows: list[dict[str, str]]
) -> str | None:
    old_rows = {row["image"]: row for row in stored_rows}
    new_rows = {row["image"]: row for row in current_rows}
    changes = {
        "Missing": [name for name in old_rows if name not in new_rows],
        "New": [name for name in new_rows if name not in old_rows],
    }
    for column, description in _CHANGE_DESCRIPTIONS.items():
        if column == "digest" and column not in stored_rows[0]:  # formats 1 to 3
            continue
        changes[description] = [
            name
            for name, row in new_rows.items()
            if name in old_rows and row.get(column) != old_rows[name].get(column)
        ]
    for description, names in changes.items():
        if names:
            return f"{description}: {format_truncated_list(names)}"
    is_same_order = [row["image"] for row in stored_rows] == [row["image"] for row in current_rows]
    return None if is_same_order else "Its images are in another order"


def _build_columns(dataset: Dataset) -> dict[str, Sequence[object]]:
    columns: dict[str, Sequence[object]] = {
        "image": [record.name for record in dataset.records],
        "label": [record.label for record in dataset.records],
        "split": dataset.splits,
    }
    if dataset.summary.group_column:
        columns["group"] = dataset.groups
    if duplicate_sets := find_duplicate_sets(dataset):
        original_names = {
            index: dataset.records[indices[0]].name
            for indices in duplicate_sets
            for index in indices[1:]
        }
        columns["copy_of"] = [original_names.get(index) for index in range(len(dataset.records))]
    if dataset.leak_mask.any():
        columns["leaked"] = dataset.leak_mask.astype(int).tolist()
    if any(dataset.folds):
        columns["fold"] = dataset.folds
    columns["digest"] = dataset.short_digests
    return columns
