"""The parameter tree of a space file: parsing, filtering, sampling and enumeration."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from random import Random
from typing import Any

from automed.core.errors import InputError, suggest_name

ParameterValue = bool | int | float | str | None
type Parameters = dict[str, ParameterValue]
type ParameterTree = Mapping[str, "ParameterValue | Distribution"]


@dataclass(frozen=True)
class Choice:
    """A categorical distribution, whose values may have conditional settings."""

    values: tuple[ParameterValue, ...]
    branches: tuple[ParameterTree, ...]  # the conditional settings of each value

    def get_branch(self, value: ParameterValue) -> ParameterTree:
        """Return the settings that apply only with `value`; empty for an unlisted value."""
        return self.branches[self.values.index(value)] if value in self.values else {}

    def __contains__(self, value: ParameterValue) -> bool:
        return value in self.values

    def sample_value(self, rng: Random) -> ParameterValue:
        """Return one of `values`, each with equal probability."""
        return rng.choice(self.values)


@dataclass(frozen=True)
class Range:
    """A uniform or log-uniform distribution on the closed interval [`low`, `high`]."""

    low: float
    high: float
    log: bool = False
    is_integer: bool = False

    def __contains__(self, value: ParameterValue) -> bool:
        return isinstance(value, int | float) and self.low <= value <= self.high

    def get_quantile(self, fraction: float) -> float:
        """Return the value at `fraction` in [0, 1], rounded if the range is of integers."""
        low, high = self.low, self.high
        value = low * (high / low) ** fraction if self.log else low + (high - low) * fraction
        return round(value) if self.is_integer else value

    def sample_value(self, rng: Random) -> ParameterValue:
        """Return a random value, consuming one number from `rng`."""
        return self.get_quantile(rng.random())


type Distribution = Choice | Range
# Returns a value for a distribution, given its qualified name: the setting's key, prefixed with
# the choices that it is conditional on, as in `optimizer=sgd/lr`.
type SuggestFunction = Callable[[str, Distribution], ParameterValue]

_RANGE_KINDS = ("uniform", "log_uniform", "int")


def parse_tree(settings: object, location: str) -> ParameterTree:
    """Parse a YAML mapping of settings. `location` names it in an `InputError`."""
    if not isinstance(settings, dict):
        raise InputError(f"{location} must be a mapping, such as {{lr: 0.001}}.")
    return {str(key): _parse_node(node, f"{location}.{key}") for key, node in settings.items()}


def _parse_node(node: Any, location: str) -> ParameterValue | Distribution:
    if isinstance(node, ParameterValue):
        return node
    if not isinstance(node, dict) or len(node) != 1:
        raise InputError(
            f"{location} must be one value or one distribution, such as {{choice: [a, b]}}."
        )
    [(kind, spec)] = node.items()
    if kind == "choice":
        return _parse_choice(spec, location)
    if kind in _RANGE_KINDS:
        return _parse_range(kind, spec, location)
    suggestion = suggest_name(str(kind), ["choice", *_RANGE_KINDS])
    raise InputError(f"{location}: '{kind}' is not a distribution. {suggestion}")


def _parse_choice(spec: Any, location: str) -> Choice:
    """Parse a list of values, or a mapping from each value to its conditional settings."""
    if not (
        spec
        and isinstance(spec, list | dict)
        and all(isinstance(value, ParameterValue) for value in spec)
    ):
        raise InputError(f"{location}: choice takes a list of values, such as [a, b].")
    settings_by_value = spec if isinstance(spec, dict) else dict.fromkeys(spec)
    branches = tuple(
        parse_tree(settings or {}, f"{location}.{value}")
        for value, settings in settings_by_value.items()
    )
    return Choice(tuple(settings_by_value), branches)


def _parse_range(kind: str, bounds: Any, location: str) -> Range:
    is_log, is_integer = kind == "log_uniform", kind == "int"
    allowed_types = (int,) if is_integer else (int, float)
    if not (
        isinstance(bounds, list)
        and len(bounds) == 2
        and all(type(bound) in allowed_types and math.isfinite(bound) for bound in bounds)
        and (0 if is_log else -math.inf) < bounds[0] < bounds[1]
    ):
        number_type = "integers" if is_integer else "numbers"
        order = "0 < low < high" if is_log else "low < high"
        raise InputError(
            f"{location}: {kind} takes [low, high], {number_type} with {order}; got {bounds}."
        )
    return Range(bounds[0], bounds[1], is_log, is_integer)


def pin_parameters(tree: ParameterTree, pinned: Mapping[str, ParameterValue]) -> ParameterTree:
    """Return `tree` without the keys of `pinned`.

    A pinned choice is replaced by the conditional settings of its pinned value.
    """
    result: dict[str, ParameterValue | Distribution] = {}
    promoted_settings: dict[str, ParameterValue | Distribution] = {}
    for key, node in tree.items():
        if isinstance(node, Choice):
            node = Choice(
                node.values, tuple(pin_parameters(branch, pinned) for branch in node.branches)
            )
        if key not in pinned:
            result[key] = node
        elif isinstance(node, Choice):
            promoted_settings.update(node.get_branch(pinned[key]))
    return result | promoted_settings


def filter_choices(
    tree: ParameterTree, predicate: Callable[[str, ParameterValue], bool]
) -> ParameterTree:
    """Return `tree` with only the choice values for which `predicate(key, value)` is true.

    A choice keeps its first value if all are rejected. A choice that is reduced to one value
    becomes a constant, and is no longer searched.
    """
    result: dict[str, ParameterValue | Distribution] = {}
    promoted_settings: dict[str, ParameterValue | Distribution] = {}
    for key, node in tree.items():
        result[key] = node
        if isinstance(node, Choice):
            values = (
                tuple(value for value in node.values if predicate(key, value)) or node.values[:1]
            )
            branches = tuple(filter_choices(node.get_branch(value), predicate) for value in values)
            result[key] = Choice(values, branches)
            if len(values) == 1 and len(node.values) > 1:
                result[key] = values[0]
                promoted_settings.update(branches[0])
    return result | promoted_settings


def sample_parameters(
    tree: ParameterTree, suggest_value: SuggestFunction, prefix: str = ""
) -> tuple[Parameters, Parameters]:
    """Sample one point of `tree`, taking each searched value from `suggest_value`.

    Returns all settings by key, and the sampled values by qualified name, which starts with
    `prefix`.
    """
    settings: Parameters = {}
    sampled_values: Parameters = {}
    branch_samples = []
    for key, node in tree.items():
        if isinstance(node, Choice | Range):
            value = settings[key] = sampled_values[prefix + key] = suggest_value(prefix + key, node)
            if isinstance(node, Choice):
                branch_samples.append(
                    sample_parameters(
                        node.get_branch(value), suggest_value, f"{prefix}{key}={value}/"
                    )
                )
        else:
            settings[key] = node
    for branch_settings, branch_sampled_values in branch_samples:
        settings |= branch_settings
        sampled_values |= branch_sampled_values
    return settings, sampled_values


def get_setting_key(name: str) -> str:
    """Return the key in a qualified name: `lr` for `optimizer=sgd/lr`."""
    return name.rpartition("/")[2]


def create_suggest_function(values: Mapping[str, ParameterValue]) -> SuggestFunction:
    """Create a function that suggests `values`, by key, where they are in the distribution.

    Other settings get the first value of a choice, or the median of a range.
    """

    def suggest_value(name: str, node: Distribution) -> ParameterValue:
        key = get_setting_key(name)
        if key in values and values[key] in node:
            return values[key]
        return node.values[0] if isinstance(node, Choice) else node.get_quantile(0.5)

    return suggest_value


def iterate_distributions(tree: ParameterTree) -> Iterator[tuple[Parameters, str, Distribution]]:
    """Yield (enclosing choices, key, distribution) for every distribution, at any depth."""
    for key, node in tree.items():
        if isinstance(node, Choice | Range):
            yield {}, key, node
        if isinstance(node, Choice):
            for value, branch in zip(node.values, node.branches, strict=True):
                for conditions, inner_key, inner_distribution in iterate_distributions(branch):
                    yield {key: value, **conditions}, inner_key, inner_distribution


def collect_keys(tree: ParameterTree) -> set[str]:
    """Return the keys of all settings in `tree`, conditional ones included."""
    keys = set(tree)
    for node in tree.values():
        if isinstance(node, Choice):
            keys.update(*map(collect_keys, node.branches))
    return keys


def iterate_boundary_points(tree: ParameterTree) -> Iterator[Parameters]:
    """Yield partial points that together cover every choice and both bounds of every range."""
    yield {}
    for bound_index in (0, -1):
        yield {
            key: _list_boundary_values(node)[bound_index]
            for _, key, node in iterate_distributions(tree)
        }
    for conditions, key, node in iterate_distributions(tree):
        for value in _list_boundary_values(node):
            yield {**conditions, key: value}


def _list_boundary_values(node: Distribution) -> tuple[ParameterValue, ...]:
    return node.values if isinstance(node, Choice) else (node.low, node.high)


def count_points(tree: ParameterTree) -> float:
    """Return the number of points in `tree`, which is infinite if a range is continuous."""
    point_count = 1.0
    for node in tree.values():
        if isinstance(node, Choice):
            point_count *= sum(map(count_points, node.branches))
        elif isinstance(node, Range):
            point_count *= node.high - node.low + 1 if node.is_integer else math.inf
    return point_count


def iterate_grid_points(tree: ParameterTree) -> Iterator[Parameters]:
    """Yield the searched values, by key, of every point of a finite `tree`."""
    axes: list[list[Parameters]] = []
    for key, node in tree.items():
        if isinstance(node, Choice):
            axes.append(
                [
                    {key: value, **branch_point}
                    for value in node.values
                    for branch_point in iterate_grid_points(node.get_branch(value))
                ]
            )
        elif isinstance(node, Range):
            axes.append([{key: value} for value in range(int(node.low), int(node.high) + 1)])
    for parts in itertools.product(*axes):
        yield {key: value for part in parts for key, value in part.items()}
