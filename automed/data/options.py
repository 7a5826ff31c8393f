"""The options that override what a reader infers about a source."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from automed.core.errors import InputError, suggest_name
from automed.data.imaging.pixels import Window

NO_GROUP = "none"  # the value of `--group` that disables grouping


class InapplicableOptionError(InputError):
    """The source cannot be read with `option`, a field of `SourceOptions`."""

    def __init__(self, message: str, option: str = "") -> None:
        super().__init__(message)
        self.option = option


class SourceOptions(BaseModel, frozen=True):
    """How to read a source. Each field is the command-line option of the same name."""

    images: str | None = None  # the directory or S3 prefix that holds a table's images
    image_column: str | None = None
    label: str | None = None  # a column name, or one-hot column names separated by commas
    group: str | None = None  # the patient id column, or `NO_GROUP`
    group_pattern: str | None = None  # a regular expression for the patient id in a file name
    window: Window | None = None
    skip_bad: bool = False  # skip invalid images instead of raising an error
    by: tuple[str, ...] = Field((), exclude=True)  # the columns that define evaluation subgroups

    @property
    def is_ungrouped(self) -> bool:
        """Whether the user disabled grouping."""
        return (self.group or "").lower() == NO_GROUP

    def apply_overrides(self, keywords: Mapping[str, Any]) -> "SourceOptions":
        """Return a validated copy with the values in `keywords` that are not None or False."""
        field_names = type(self).model_fields
        if unknown := next((key for key in keywords if key not in field_names), None):
            raise InputError(
                f"There is no option '{unknown}'. {suggest_name(unknown, field_names)}"
            )
        overrides = {key: value for key, value in keywords.items() if value not in (None, False)}
        if "group" in overrides and "group_pattern" in overrides:
            raise InputError(
                "--group and --group-pattern both define the patient id. Give one of the two."
            )
        if "group" in overrides or "group_pattern" in overrides:  # either one replaces both
            overrides = {"group": None, "group_pattern": None} | overrides
        if pattern := overrides.get("group_pattern"):
            _check_group_pattern(pattern)
        if "window" in overrides:
            overrides["window"] = _parse_window(overrides["window"])
        if "images" in overrides and "://" not in (images := os.fspath(overrides["images"])):
            overrides["images"] = str(Path(images).expanduser().absolute())
        try:
            return SourceOptions(**dict(self) | overrides)
        except ValidationError as error:
            detail = error.errors()[0]
            raise InputError(f"{detail['loc'][0]}={detail['input']!r}: {detail['msg']}.") from None


def _check_group_pattern(pattern: str) -> None:
    try:
        re.compile(pattern)
    except re.error as error:
        raise InputError(
            f"--group-pattern {pattern}: {error}. Give a regular expression, like '(patient\\d+)_'."
        ) from None


def _parse_window(value: Any) -> Window:
    """Parse "CENTRE,WIDTH" or a pair of numbers."""
    try:
        window = Window(*map(float, value.split(",") if isinstance(value, str) else value))
        if window.width > 0 and math.isfinite(window.centre + window.width):
            return window
    except (TypeError, ValueError):
        pass
    raise InputError(f"--window {value}: give a centre and a positive width, like 40,400.")
