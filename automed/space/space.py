"""A space file with the user's overrides applied: the configurations that a search may train."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from pydantic import ValidationError

from automed.core.errors import InputError, suggest_name
from automed.models import FAMILIES
from automed.models.base import ModelConfig
from automed.models.fusion import Fusion
from automed.space.distributions import (
    Choice,
    Distribution,
    Parameters,
    ParameterTree,
    ParameterValue,
    Range,
    SuggestFunction,
    count_points,
    create_suggest_function,
    filter_choices,
    get_setting_key,
    iterate_boundary_points,
    iterate_distributions,
    iterate_grid_points,
    pin_parameters,
    sample_parameters,
)
from automed.space.file import Preset, SpaceFile, format_validation_error
from automed.training.config import TrainingConfig

_MAX_ENUMERATED_POINTS = 20_000
_MAX_UNPRUNED_CANDIDATES = 16  # a space up to this size is compared without pruning


@dataclass(frozen=True)
class Candidate:
    """One point of a space. Candidates with equal model and training configs are equal."""

    model: ModelConfig
    training_config: TrainingConfig
    # The searched settings that have an effect, by key, after constraints and validation.
    params: Parameters = field(compare=False)
    # The values that the sampler suggested, by qualified name.
    sampled_values: Parameters = field(compare=False)

    @property
    def settings(self) -> Parameters:
        """All model and training settings, defaults included."""
        return self.model.model_dump() | self.training_config.model_dump()

    @property
    def backbone_candidate(self) -> "Candidate":
        """This candidate without its fusion head: the part that the training loop trains."""
        if not isinstance(self.model, Fusion):
            return self
        return replace(self, model=self.model.get_backbone_config())


class Space:
    """The candidates of a space file, given a preset and overrides.

    Attributes:
        tree: The settings that are left after the overrides, with their distributions.
        follow_up_tree: The grid that is searched last, around the best point of `tree`.
        boundary_candidates: Candidates that cover every choice and both bounds of every range.
        initial_candidates: The initial configurations, which are trained first.
    """

    def __init__(
        self,
        file: SpaceFile,
        overrides: Mapping[str, ParameterValue],
        choice_filter: Callable[[str, ParameterValue], bool] = lambda key, value: True,
    ) -> None:
        """Validate the space, and raise `InputError` for an invalid key or value.

        `overrides` fixes settings by key; its key `preset` selects a preset. A value of a choice
        stays in the space only if `choice_filter(key, value)` is true.
        """
        if file.family not in FAMILIES:
            suggestion = suggest_name(file.family, FAMILIES)
            raise InputError(f"{file.origin}: unknown family '{file.family}'. {suggestion}")
        self.file, self.overrides = file, dict(overrides)
        self._config_class = FAMILIES[file.family]
        self._single_candidate: Candidate | None = None

        user_values = {key: value for key, value in overrides.items() if key != "preset"}
        preset = self._get_preset(overrides.get("preset"))
        preset_distributions: dict[str, Distribution] = {}
        preset_values: Parameters = {}
        for key, node in preset.settings.items():
            if isinstance(node, Choice | Range):
                preset_distributions[key] = node
            else:
                preset_values[key] = node
        self._pinned_values = preset_values | user_values
        tree = pin_parameters({**file.settings, **preset_distributions}, self._pinned_values)
        self.tree = filter_choices(tree, choice_filter)
        self.follow_up_tree = pin_parameters(
            preset.follow_up_tree or file.follow_up_tree, user_values
        )

        # Building these candidates validates every key and boundary value before training starts.
        self.boundary_candidates = self._build_candidates(iterate_boundary_points(self.tree))
        self.initial_candidates = self._build_candidates(
            map(self._validate_initial_point, file.initial_points)
        )
        self.list_follow_ups(self.boundary_candidates[0])

    def sample_candidate(self, suggest_value: SuggestFunction) -> Candidate:
        """Build the candidate whose searched values come from `suggest_value`."""
        if self._single_candidate:
            return self._single_candidate
        return self._build_candidate(self.tree, suggest_value, self._pinned_values)

    def list_follow_ups(self, best: Candidate) -> list[Candidate]:
        """Return the points of `follow_up_tree` but `best`, with all other settings from `best`."""
        if not self.follow_up_tree:
            return []
        follow_ups = []
        for point in iterate_grid_points(self.follow_up_tree):
            inherited_settings = {
                key: value
                for key, value in best.settings.items()
                if key not in self.follow_up_tree and key not in point
            }
            candidate = self._build_candidate(
                {**inherited_settings, **self.follow_up_tree}, create_suggest_function(point), {}
            )
            follow_ups.append(
                replace(candidate, params=best.params | candidate.params, sampled_values={})
            )
        return [candidate for candidate in dict.fromkeys(follow_ups) if candidate != best]

    def restrict_to_candidate(self, candidate: Candidate) -> "Space":
        """Return a space that contains only `candidate`, whose `params` are preserved."""
        space = Space(self.file, self.overrides | candidate.settings)
        space._single_candidate = candidate
        space.boundary_candidates = space.initial_candidates = space.all_candidates = [candidate]
        return space

    def restrict_to_initial_point(self) -> "Space":
        """Return a space that contains only the first initial configuration.

        The candidate's `params` are all settings that the file searches, overridden ones included.
        """
        candidate = (self.initial_candidates or self.boundary_candidates)[0]
        initial_point = self.file.initial_points[0] if self.file.initial_points else {}
        # With a preset, the initial configuration may be reachable only through `then`.
        for follow_up in self.list_follow_ups(candidate):
            settings = follow_up.settings
            if all(settings[key] == initial_point.get(key) for key in self.follow_up_tree):
                candidate = follow_up
        params = {
            key: candidate.settings[key]
            for _, key, _ in iterate_distributions(self.file.settings)
            if key not in candidate.model.unused()
        }
        return self.restrict_to_candidate(replace(candidate, params=params, sampled_values={}))

    @cached_property
    def all_candidates(self) -> list[Candidate] | None:
        """All distinct candidates, or None if the space is too large to enumerate."""
        if count_points(self.tree) > _MAX_ENUMERATED_POINTS:
            return None
        return self._build_candidates(iterate_grid_points(self.tree))

    @property
    def reference_candidates(self) -> list[Candidate]:
        """The candidates that the plan budgets for, and that are never pruned.

        These are all candidates of a small space or of a grid with follow-ups, and otherwise the
        initial configurations.
        """
        candidates = self.all_candidates
        if candidates and (len(candidates) <= _MAX_UNPRUNED_CANDIDATES or self.follow_up_tree):
            return candidates
        return self.initial_candidates

    @property
    def is_single_point(self) -> bool:
        """Whether the space has exactly one candidate."""
        return len(self.boundary_candidates) == 1 and not self.follow_up_tree

    @property
    def shared_backbone(self) -> Candidate | None:
        """The backbone of all candidates if several differ only in their heads, or else None."""
        if len(self.boundary_candidates) == 1 or self.follow_up_tree:
            return None
        backbones = {candidate.backbone_candidate for candidate in self.boundary_candidates}
        return backbones.pop() if len(backbones) == 1 else None

    def _build_candidate(
        self, tree: ParameterTree, suggest_value: SuggestFunction, pinned_values: Parameters
    ) -> Candidate:
        settings, sampled_values = sample_parameters(tree, suggest_value)
        searched_keys = [get_setting_key(name) for name in sampled_values]
        settings |= pinned_values
        settings |= self._config_class.constrain(settings, searched_keys)
        model, training_config = self._validate_settings(settings)
        validated_settings = model.model_dump() | training_config.model_dump()
        unused_keys = model.unused()
        params = {key: validated_settings[key] for key in searched_keys if key not in unused_keys}
        return Candidate(model, training_config, params, sampled_values)

    def _validate_settings(self, settings: Parameters) -> tuple[ModelConfig, TrainingConfig]:
        model_keys = self._config_class.model_fields
        model_settings = {key: value for key, value in settings.items() if key in model_keys}
        training_settings = {key: value for key, value in settings.items() if key not in model_keys}
        try:
            model = self._config_class.model_validate(model_settings)
            return model, TrainingConfig.model_validate(training_settings)
        except ValidationError as error:
            # An error without a location is a constraint across the model's settings.
            invalid_keys = error.errors()[0]["loc"][:1] or model_settings
            origin = "--set" if self.overrides.keys() & invalid_keys else self.file.origin
            known_keys = [*model_keys, *TrainingConfig.model_fields, "preset"]
            raise InputError(f"{origin}: {format_validation_error(error, known_keys)}") from None

    def _build_candidates(self, points: Iterable[Parameters]) -> list[Candidate]:
        """Build the candidates of `points` in order, without duplicates."""
        candidates = (self.sample_candidate(create_suggest_function(point)) for point in points)
        return list(dict.fromkeys(candidates))

    def _get_preset(self, name: ParameterValue) -> Preset:
        if name is None:
            return Preset({}, {})
        presets = self.file.presets
        if str(name) not in presets:
            suggestion = suggest_name(str(name), presets) if presets else "It defines no presets."
            raise InputError(
                f"--set preset={name}: {self.file.name} has no such preset. {suggestion}"
            )
        return presets[str(name)]

    def _validate_initial_point(self, point: Parameters) -> Parameters:
        """Return `point`, after checking that the file's distributions contain its values."""
        active_distributions: dict[str, Distribution] = {}
        suggest_value = create_suggest_function(point)

        def record_distribution(name: str, distribution: Distribution) -> ParameterValue:
            active_distributions[get_setting_key(name)] = distribution
            return suggest_value(name, distribution)

        sample_parameters(self.file.settings, record_distribution)
        for key, value in point.items():
            if key not in active_distributions or value not in active_distributions[key]:
                raise InputError(
                    f"{self.file.origin}: first lists {key}={value}, which settings does not "
                    "search. Add the value to its distribution, or remove it from first."
                )
        return point
