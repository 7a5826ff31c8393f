"""The result of `automed inspect`."""

from pydantic import BaseModel

from automed.data.dataset import Dataset
from automed.data.leaks import Leak
from automed.data.source_index import SPLITS, Split
from automed.data.summary_formatting import format_dataset_summary
from automed.data.validation import collect_errors, collect_warnings, find_duplicate_sets


class InvalidImageSummary(BaseModel):
    """An image that cannot be used, with the type and a description of its defect."""

    name: str
    kind: str
    reason: str


class Inspection(BaseModel):
    """A dataset's statistics and problems. The fields are the keys of `inspect --json`."""

    source: str
    synthetic: bool
    images: int
    classes: dict[str, int]
    splits: dict[Split, int]
    classes_by_split: dict[Split, dict[str, int]]
    imbalance_index: float  # smallest class size / largest class size, in the training split
    groups: int | None
    group_column: str | None
    notes: list[str]
    problems: list[str]  # errors, which prevent training, and then warnings
    ready: bool  # whether there are no errors
    leaks: list[Leak]
    duplicates: list[list[str]]  # sets of image names
    unusable: list[InvalidImageSummary]
    page: str | None = None  # the path of the HTML page

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> "Inspection":
        """Summarize and validate `dataset`. Its errors are listed, not raised."""
        data, errors = dataset.summary, collect_errors(dataset)
        counts_by_split = {split: dataset.get_class_counts(split) for split in SPLITS}
        train_counts = counts_by_split["train"].values()
        return cls(
            source=data.source,
            synthetic=data.synthetic,
            images=len(dataset.records),
            classes=data.classes,
            splits=data.splits,
            classes_by_split=counts_by_split,
            imbalance_index=min(train_counts) / max(*train_counts, 1),
            groups=data.groups or None,
            group_column=data.group_column,
            notes=format_dataset_summary(dataset),
            problems=errors + collect_warnings(dataset),
            ready=not errors,
            leaks=data.leaks,
            duplicates=[
                [dataset.records[index].name for index in indices]
                for indices in find_duplicate_sets(dataset)
            ],
            unusable=[InvalidImageSummary(**image._asdict()) for image in dataset.invalid_images],
        )
