"""Job files: the options of a search, and the locations of its run and its bundle."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model

from automed.core.config import USER_OPTIONS, SearchConfig, parse_search_config
from automed.core.errors import InputError
from automed.data.options import SourceOptions
from automed.data.readers.medmnist import MEDMNIST_PREFIX
from automed.space.file import (
    format_validation_error,
    list_built_in_spaces,
    read_space,
    read_yaml,
    validate_scalar_values,
)

_BUCKET_PLACEHOLDER = "YOUR_BUCKET"  # an invalid bucket name, so it cannot be another account's


def _coerce_number(value: object) -> object:
    return str(value) if type(value) in (int, float) else value


# YAML parses `time: 90` and `label: 2024` as numbers. They are treated as on a command line.
CoercedString = Annotated[str, BeforeValidator(_coerce_number)]

# The unparsed value of each `SearchConfig` option. A job is uploaded as its author wrote it.
_SEARCH_FIELDS: dict[str, Any] = {
    option.name: ((CoercedString if option.input_type is str else option.input_type) | None, None)
    for option in USER_OPTIONS.values()
}
if TYPE_CHECKING:
    _SearchOptions = BaseModel
else:
    _SearchOptions = create_model("_SearchOptions", **_SEARCH_FIELDS)


class JobConfig(_SearchOptions):
    """The content of a job file: the options of `automed search`, `description` and `export`."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    description: CoercedString = ""
    space: str = "auto"
    data: str
    storage: str
    export: str | None = None  # the bundle's location; {run} is replaced by the run name
    set: dict[str, Any] = Field(default_factory=dict)

    images: str | None = None
    image_column: CoercedString | None = None
    label: CoercedString | None = None
    group: CoercedString | None = None
    group_pattern: str | None = None
    window: str | None = None
    skip_bad: bool | None = None

    @classmethod
    def from_file(cls, file: str | os.PathLike[str], **overrides: str | None) -> Self:
        """Read `file`, apply the `overrides` that are not None, and validate without a cluster."""
        path = Path(file).expanduser()
        _, content = read_yaml(path, str(file))
        if not isinstance(content, dict):
            raise InputError(f"{file} is not a job. docs/clusters.md lists a job's keys.")
        entries = [*content.items(), *overrides.items()]
        try:
            job = cls.model_validate({key: value for key, value in entries if value is not None})
            if job.space not in list_built_in_spaces():
                job = job.model_copy(update={"space": str(path.parent / job.space)})
            job._check_values()
        except ValidationError as error:
            raise InputError(
                f"{file}: {format_validation_error(error, list(cls.model_fields))}"
            ) from None
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
        return job

    @property
    def search_keywords(self) -> dict[str, Any]:
        """The keyword arguments for `automed.search`."""
        return self.model_dump(exclude={"description", "export"}, exclude_none=True)

    def get_source_options(self) -> SourceOptions:
        """Return the validated options for reading `data`."""
        return SourceOptions().apply_overrides(
            self.model_dump(include={*SourceOptions.model_fields})
        )

    def get_search_config(self) -> SearchConfig:
        """Return the parsed and validated search options."""
        config = parse_search_config(**self.model_dump(include={*_SEARCH_FIELDS}))
        return config.model_copy(update={"overrides": validate_scalar_values(self.set, "set")})

    def _check_values(self) -> None:
        for key in ("data", "images", "storage", "export"):
            _check_location(key, getattr(self, key))
        if self.search_keywords.keys().isdisjoint({"time", "trials"}):
            raise InputError("the job has no budget. Set time, trials, or both.")
        self.get_source_options()
        self.get_search_config()
        space_file = read_space(self.space)

        from automed.space.space import Space  # imports torch

        Space(space_file, self.set)


def _check_location(key: str, location: str | None) -> None:
    if location is None or (
        key == "data" and (location == "demo" or location.startswith(MEDMNIST_PREFIX))
    ):
        return
    if _BUCKET_PLACEHOLDER in location:
        option = {"export": "--to"}.get(key, f"--{key}")
        raise InputError(f"{key} is {location}. Set your own bucket name, or pass {option}.")
    if not location.startswith(("s3://", "/")):
        raise InputError(
            f"{key} is {location}, but local files are not uploaded. Expected s3://BUCKET/... "
            "or an absolute path on the head node."
        )
