"""The argument types that several API functions share."""

import os
from typing import TypedDict

type Location = str | os.PathLike[str]


class SourceKeywords(TypedDict, total=False):
    """Options for reading a source. Each overrides automatic detection.

    Attributes:
        images: The directory of a label table's images. Defaults to the table's directory.
        image_column: The table column with image paths or names.
        label: The table column with classes, or comma-separated one-hot columns.
        group: The table column with patient ids, or "none".
        group_pattern: A regular expression that extracts the patient id from a file name.
        window: The centre and width of the intensity window for CT and 16-bit images.
        skip_bad: Skip missing, unlabelled and unreadable images instead of failing.
    """

    images: Location | None
    image_column: str | None
    label: str | None
    group: str | None
    group_pattern: str | None
    window: str | tuple[float, float] | None
    skip_bad: bool
