"""Formats a dataset's summary for the terminal."""

from automed.core.errors import format_truncated_list
from automed.data.dataset import Dataset


def format_dataset_summary(dataset: Dataset) -> list[str]:
    """Return lines that describe the source, classes, images, groups and splits."""
    summary = dataset.summary
    class_counts = [f"{name} ({count:,})" for name, count in summary.classes.items()]
    split_counts = [f"{count:,} {split}" for split, count in summary.splits.items()]
    lines = [
        f"Data: {summary.display_name}",
        *dataset.notes,
        f"Classes: {format_truncated_list(class_counts, 12)}",
        f"Images: {len(dataset.records):,}, {_format_image_properties(dataset)}",
    ]
    if summary.group_column:
        example = next(filter(None, dataset.groups))
        lines.append(f"Groups: {summary.groups:,} by {summary.group_column}, such as {example}")
    lines.append(f"Splits: {', '.join(split_counts)}. {summary.split_method}")
    if summary.sided:
        lines.append(
            f"The classes depend on laterality, so {summary.sided} flips are disabled by default."
        )
    return lines


def _format_image_properties(dataset: Dataset) -> str:
    summary, sizes = dataset.summary, dataset.image_index.metadata["size"]
    areas = sizes.prod(axis=1)
    extreme_sizes = sizes[[areas.argmin(), areas.argmax()]]
    size_range = " to ".join(
        dict.fromkeys(f"{width} x {height}" for width, height in extreme_sizes)
    )
    text = f"{'grayscale' if summary.channels == 1 else 'RGB'}, {size_range} px"
    if window := summary.reading.window:
        text += f"; window centre {window.centre:g}, width {window.width:g}"
    if summary.value_range:
        low, high = summary.value_range
        text += f"; intensity range {low:g} to {high:g}, from the training images"
    return text
