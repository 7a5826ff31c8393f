"""What a run remembers about its data."""

from typing import Literal

from pydantic import BaseModel

from automed.data.leaks import Leak
from automed.data.listing import Split
from automed.data.options import SourceOptions
from automed.data.sides import Axis
from automed.images.preprocessing import Preprocessing


class DataSummary(BaseModel, frozen=True):
    source: str
    reading: SourceOptions = SourceOptions()
    synthetic: bool
    digest: str  # of every image's bytes, in order
    test_digest: str | None = None
    classes: dict[str, int]  # image counts, in the order of the model's outputs
    splits: dict[Split, int]
    given_splits: list[Split]
    splits_from: str | None = None  # the run whose splits were kept, if the seed gives others
    source_run: str | None = None  # the nearest `train --from` ancestor with images that this lacks
    folds: int | None = None
    group_column: str | None  # or whatever else named the patients
    groups: int = 0
    ungrouped_images: int = 0
    skipped_images: int = 0
    leaked_test_images: int
    leaks: list[Leak] = []
    native_size: int  # the median of the images' longer sides
    channels: Literal[1, 3]
    value_range: tuple[float, float] | None = None
    sided: Axis | None = None  # the flip that would change an image's class

    def preprocessing(self, size: int) -> Preprocessing:
        return Preprocessing(
            size=size,
            channels=self.channels,
            window=self.reading.window,
            value_range=self.value_range,
        )

    @property
    def title(self) -> str:
        return f"{self.source} (synthetic)" if self.synthetic else self.source

    @property
    def how_split(self) -> str:
        level = self.group_column or "image, since no patient ids were given"
        if self.group_column and self.ungrouped_images:
            level += f", and by image for the {self.ungrouped_images:,} that have none"
        if "test" not in self.given_splits:
            note = f"The test split was drawn by {level}."
        elif self.folds:
            note = "The test split is the source's own."
        elif "val" not in self.given_splits:
            note = f"The test split is the source's own; validation was drawn by {level}."
        elif self.group_column:
            note = "The splits are the source's own."
        else:
            note = (
                "The splits are the source's own. With no patient ids, leaks are sought by image."
            )
        if self.folds:
            note += (
                f" The other images form {self.folds} folds by {self.group_column or 'image'}, "
                "and the first is the validation split."
            )
        if self.splits_from:
            note += f" Splits are inherited from the run {self.splits_from}."
        return note

    @property
    def split_note(self) -> str:
        """How far the test split is independent of the others. Names no image or patient."""
        note = self.how_split
        if self.leaked_test_images:
            relation = f"{self.group_column} or picture" if self.group_column else "picture"
            note += (
                f" Test images with the same {relation} as a training or validation image, which "
                f"flatter the scores: {self.leaked_test_images:,} of {self.splits['test']:,}."
            )
        if self.skipped_images:
            note += f" Images that could not be used, and were skipped: {self.skipped_images:,}."
        return note
