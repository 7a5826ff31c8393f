"""Finding and parsing space files. Does not import torch, so that listing them is fast."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from automed.core.errors import InputError, suggest_name
from automed.space.distributions import (
    Parameters,
    ParameterTree,
    ParameterValue,
    count_points,
    parse_tree,
)

Strategy = Literal["compare", "portfolio"]

_MAX_FOLLOW_UP_POINTS = 100
_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The directory is inside the package in a wheel, and next to the package in a checkout.
_BUILT_IN_DIRECTORY = next(
    directory
    for directory in (
        _PACKAGE_DIRECTORY / "search_spaces",
        _PACKAGE_DIRECTORY.parent / "search_spaces",
    )
    if directory.is_dir()
)


class _SpaceDocument(BaseModel):
    """The schema of a space file's top-level keys."""

    model_config = ConfigDict(extra="forbid")

    description: str = ""
    family: str
    strategy: Strategy = "compare"
    settings: dict[str, Any] = {}
    first: list[dict[str, Any]] = []
    then: dict[str, Any] = {}
    presets: dict[str, dict[str, Any]] = {}


@dataclass(frozen=True)
class Preset:
    """Named settings, selected with `--set preset=NAME`, that override those of the space."""

    settings: ParameterTree
    follow_up_tree: ParameterTree


@dataclass(frozen=True)
class SpaceFile:
    """A parsed space file, whose settings have not yet been validated against the family."""

    name: str
    origin: str  # the name or path that the user gave, for error messages
    text: str
    description: str
    family: str
    strategy: Strategy
    settings: ParameterTree
    initial_points: list[Parameters]  # the key `first`: the initial configurations
    follow_up_tree: ParameterTree  # the key `then`: a grid around the best point of `settings`
    presets: dict[str, Preset]

    def has_same_definition(self, other: "SpaceFile") -> bool:
        """Return whether `other` defines the same search.

        The name, description, comments and formatting are ignored. The order of the settings is
        not, since it determines the order in which values are sampled.
        """
        return self._serialize_definition() == other._serialize_definition()

    def _serialize_definition(self) -> str:
        # Unlike `==`, `repr` distinguishes the order of keys, and `1` from `true`.
        return repr(replace(self, name="", origin="", text="", description=""))


def list_built_in_spaces() -> dict[str, Path]:
    """Return the path of each built-in space by name, in alphabetical order."""
    return {path.stem: path for path in sorted(_BUILT_IN_DIRECTORY.glob("*.yaml"))}


def read_space(name_or_file: str | os.PathLike[str]) -> SpaceFile:
    """Parse a built-in space or a YAML file. A built-in name takes precedence over a path."""
    origin = str(name_or_file)
    path = list_built_in_spaces().get(origin, Path(name_or_file).expanduser())
    if not path.is_file():
        raise InputError(
            f"--space {origin}: neither a built-in space nor a file. "
            + suggest_name(origin, list_built_in_spaces())
        )
    text, content = read_yaml(path, origin)
    if not isinstance(content, dict):
        raise InputError(
            f"{origin} is not a space file. `automed spaces NAME` prints a built-in one to edit."
        )
    fields = {key: value for key, value in content.items() if value is not None}
    try:
        document = _SpaceDocument.model_validate(fields)
    except ValidationError as error:
        raise InputError(
            f"{origin}: {format_validation_error(error, list(_SpaceDocument.model_fields))}"
        ) from None
    return SpaceFile(
        name=path.stem,
        origin=origin,
        text=text,
        description=document.description,
        family=document.family,
        strategy=document.strategy,
        settings=parse_tree(document.settings, f"{origin}: settings"),
        initial_points=[
            validate_scalar_values(point, f"{origin}: first") for point in document.first
        ],
        follow_up_tree=_parse_follow_up_tree(document.then, f"{origin}: then"),
        presets={
            name: _parse_preset(preset, f"{origin}: presets.{name}")
            for name, preset in document.presets.items()
        },
    )


def read_yaml(path: Path, origin: str) -> tuple[str, Any]:
    """Return the text and the parsed content of `path`. `origin` names it in an `InputError`."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        return text, _load_yaml(text)
    except (OSError, UnicodeDecodeError, YAMLError, ValueError) as error:
        raise InputError(f"{origin} is not readable YAML in UTF-8: {error}") from None


def _parse_preset(content: dict[str, Any], location: str) -> Preset:
    settings = {key: node for key, node in content.items() if key != "then"}
    return Preset(
        parse_tree(settings, location),
        _parse_follow_up_tree(content.get("then", {}), f"{location}.then"),
    )


def _parse_follow_up_tree(content: object, location: str) -> ParameterTree:
    tree = parse_tree(content, location)
    if count_points(tree) > _MAX_FOLLOW_UP_POINTS:
        raise InputError(
            f"{location} is searched exhaustively, so it may have at most "
            f"{_MAX_FOLLOW_UP_POINTS} points."
        )
    return tree


def parse_assignments(assignments: Sequence[str]) -> Parameters:
    """Parse the `KEY=VALUE` arguments of `--set`. Each value is a YAML scalar."""
    values = {}
    for assignment in assignments:
        key, separator, text = assignment.partition("=")
        if not (key.strip() and separator and text.strip()):
            raise InputError(f"--set {assignment}: write KEY=VALUE, such as pretrained=false.")
        try:
            values[key.strip()] = _load_yaml(text)
        except (YAMLError, ValueError):
            raise InputError(
                f"--set {assignment}: give one number, string, boolean or null."
            ) from None
    return validate_scalar_values(values, "--set")


def validate_scalar_values(values: Mapping[str, object], location: str) -> Parameters:
    """Return `values`, or raise an `InputError` that names `location` if one is not a scalar."""
    point: Parameters = {}
    for key, value in values.items():
        if not isinstance(value, ParameterValue):
            raise InputError(
                f"{location}: {key} takes one number, string, boolean or null here; got {value}."
            )
        point[key] = value
    return point


def format_validation_error(error: ValidationError, known_keys: Sequence[str]) -> str:
    """Describe the first failure in `error`. For an unknown key, suggest one of `known_keys`."""
    first_error = error.errors()[0]
    key = ".".join(map(str, first_error["loc"]))
    if first_error["type"] == "extra_forbidden":
        return f"unknown key '{key}'. {suggest_name(key, known_keys)}"
    if first_error["type"] == "missing":
        return f"the key '{key}' is missing. Add it."
    cause = first_error["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{key}={first_error['input']!r}: {cause}." if key else f"{cause}."


def _load_yaml(text: str) -> Any:
    # YAML 1.2: 1e-4 is a number, `no` is a string, and a duplicate key is an error.
    return YAML(typ="safe", pure=True).load(text)
