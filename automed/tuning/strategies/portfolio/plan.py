"""Dividing the time between linear probes and fine-tuning, from one measured model."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from automed.core.errors import InputError
from automed.execution.resources import BatchTooLargeError, WorkerAllocation
from automed.models.backbones import WeightsError
from automed.space.space import Candidate, Space
from automed.training.throughput import FORWARD_TIME_FRACTION
from automed.tuning.constraints import EXPORT_VIOLATION, ModelConstraints
from automed.tuning.cost_model import CostModel
from automed.tuning.planner_config import PlannerConfig
from automed.tuning.planning import PlanningContext

_PROFILING_RESOLUTION = 64
_EXPECTED_ENSEMBLE_SIZE = 5
_VALIDATION_FRACTION = 0.1  # of the search time, for predicting the validation images once
_MEMORY_CHECK_RESOLUTION = 128  # above it, the workers are allocated again for more memory


@dataclass(frozen=True)
class PortfolioPlan:
    """Linear probes run first, then rounds of fine-tuning. Deadlines are clock times."""

    context: PlanningContext
    cost_model: CostModel
    uses_ray: bool  # otherwise this process is the only worker
    reference_cost: float  # of the first initial configuration, at the reference resolution
    native_size: int  # the largest resolution that adds detail
    start_time: float
    deadline: float
    has_probes: bool
    has_fine_tunes: bool
    folds: int | None
    fixed_resolution: int | None
    excluded_groups: dict[str, str]  # speed group to reason

    @property
    def config(self) -> PlannerConfig:
        return self.context.config

    @property
    def workers(self) -> WorkerAllocation:
        return self.cost_model.workers

    @property
    def fit_count(self) -> int:
        return self.context.options.repeats * (self.folds or 1)

    @property
    def scoring_deadline(self) -> float:
        return self.deadline - self.config.portfolio_shutdown_seconds

    @property
    def max_scoring_seconds(self) -> float:
        return self.config.max_scoring_fraction * (self.scoring_deadline - self.start_time)

    @property
    def search_seconds(self) -> float:
        """The time for all trials, which leaves enough to score a typical ensemble."""
        cost = _EXPECTED_ENSEMBLE_SIZE * self.estimate_reference_cost(self._base_resolution)
        scoring_seconds = min(self.estimate_scoring_seconds(cost), self.max_scoring_seconds)
        return max(0, self.scoring_deadline - self.start_time - scoring_seconds)

    @property
    def probe_seconds(self) -> float:
        if not self.has_probes:
            return 0
        return self.search_seconds * (self.config.probe_fraction if self.has_fine_tunes else 1)

    @property
    def fine_tune_seconds(self) -> float:
        if math.isinf(self.search_seconds):
            return math.inf
        ray_seconds = self.config.ray_start_seconds if self.uses_ray else 0
        startup_seconds = ray_seconds + self.workers.startup_seconds
        return max(0, self.search_seconds - self.probe_seconds - startup_seconds)

    @property
    def train_image_count(self) -> int:
        """The number of training images in one fit."""
        splits = self.context.data.splits
        pooled_count = splits["train"] + splits["val"]
        return pooled_count - pooled_count // self.folds if self.folds else splits["train"]

    @property
    def val_image_count(self) -> int:
        """The maximum number of validation images in one fit."""
        seconds = _VALIDATION_FRACTION * self.search_seconds
        affordable = seconds / self._estimate_probe_image_seconds(self._base_resolution)
        return int(
            min(max(affordable, self.config.reliable_val_images), self.config.max_val_images)
        )

    @property
    def max_epochs(self) -> float:
        """Without a time limit, twice the required images, within 1 to 20 epochs."""
        if math.isfinite(self.search_seconds):
            return self.config.max_fine_tune_epochs
        epochs = 2 * self._count_required_images(self._base_resolution) / self.train_image_count
        return min(self.config.max_pretrained_epochs, max(1, epochs))

    @cached_property
    def round_count(self) -> int:
        """The number of fine-tuning trials that each worker runs."""
        if math.isinf(self.search_seconds):
            return 1
        affordable = self.fine_tune_seconds / self._estimate_required_seconds(self._base_resolution)
        round_count = max(1, int(affordable**self.config.round_count_exponent))
        if trial_count := self.context.options.trials:  # half of them are linear probes
            return min(round_count, math.ceil(trial_count / 2 / self.workers.concurrency))
        return round_count

    @property
    def round_seconds(self) -> float:
        return self.fine_tune_seconds / self.round_count

    @cached_property
    def fine_tune_resolution(self) -> int:
        return self._find_resolution(
            lambda r: self._estimate_required_seconds(r) <= self.round_seconds
        )

    @cached_property
    def probe_resolution(self) -> int:
        splits = self.context.data.splits
        image_count = splits["train"] + min(splits["val"], self.val_image_count)
        seconds = self.probe_seconds / self.config.min_probe_count
        return self._find_resolution(
            lambda resolution: (
                resolution <= self.config.min_probe_resolution
                or image_count * self._estimate_probe_image_seconds(resolution) <= seconds
            )
        )

    def estimate_reference_cost(self, resolution: int) -> float:
        """Return the compute cost of the reference model for one image."""
        return self.reference_cost * (resolution / self.config.reference_resolution) ** 2

    def estimate_training_seconds(self, cost: float, image_count: float) -> float:
        """Return a worker's time for the forward and backward passes of `image_count` images."""
        return image_count * self.cost_model.estimate_throughput(cost).train_seconds

    def estimate_forward_seconds(self, cost: float, image_count: int) -> float:
        """Return a worker's time for forward passes, in the training precision."""
        return self.estimate_training_seconds(cost, image_count) * FORWARD_TIME_FRACTION

    def estimate_scoring_seconds(self, cost: float) -> float:
        """Return the time to predict the test split in fp32, with no trial running."""
        seconds_per_image = self.cost_model.estimate_throughput(cost).predict_seconds
        return (
            self.context.data.splits["test"] * seconds_per_image / self.cost_model.exclusive_speedup
        )

    def can_fine_tune(self) -> bool:
        """Return whether there is time for a third of the required images."""
        seconds = self._estimate_required_seconds(self._base_resolution) / 3
        return self.fine_tune_seconds >= max(self.config.min_fine_tune_seconds, seconds)

    def should_cross_validate(self) -> bool:
        """Return whether the validation split is small, and folds are affordable."""
        config, splits = self.config, self.context.data.splits
        if math.isinf(self.search_seconds) or splits["val"] >= config.reliable_val_images:
            return False
        if splits["train"] + splits["val"] <= config.small_dataset_images:
            return True
        plan = replace(self, folds=config.fold_count)
        return plan._estimate_required_seconds(self._base_resolution) <= plan.fine_tune_seconds

    @property
    def _base_resolution(self) -> int:
        return self.fixed_resolution or self.config.reference_resolution

    def _find_resolution(self, is_affordable: Callable[[int], bool]) -> int:
        if self.fixed_resolution:
            return self.fixed_resolution
        config = self.config
        limit = max(
            config.reference_resolution, self.native_size if self.context.options.seconds else 0
        )
        affordable = [r for r in config.resolutions if r <= limit and is_affordable(r)]
        return max([config.min_resolution, *affordable])

    def _count_required_images(self, resolution: int) -> float:
        """Return the training images after which `resolution` outperforms a lower resolution."""
        image_count = min(max(2 * self.train_image_count, 3_000), 30_000)
        return image_count * (resolution / self._base_resolution) ** 2

    def _estimate_required_seconds(self, resolution: int) -> float:
        image_count = self.fit_count * self._count_required_images(resolution)
        return self.estimate_training_seconds(self.estimate_reference_cost(resolution), image_count)

    def _estimate_probe_image_seconds(self, resolution: int) -> float:
        seconds = self.estimate_forward_seconds(self.estimate_reference_cost(resolution), 1)
        return seconds / self.cost_model.exclusive_speedup


def list_constraints(context: PlanningContext, max_resolution: int) -> list[ModelConstraints]:
    """Return the constraints at `max_resolution` and at each lower resolution, descending."""
    lower = [r for r in reversed(context.config.resolutions) if r < max_resolution]
    return [context.create_constraints(resolution) for resolution in (max_resolution, *lower)]


def check_candidate(
    candidate: Candidate, constraints: ModelConstraints, excluded_groups: dict[str, str]
) -> str | None:
    """Return the candidate's violation. Add it to `excluded_groups` if no resolution avoids it."""
    violation = constraints.find_violation(candidate)
    if violation == EXPORT_VIOLATION:
        excluded_groups[candidate.model.speed_group] = violation
    return violation


def create_portfolio_plan(space: Space, context: PlanningContext) -> PortfolioPlan:
    """Plan a portfolio. The time spent downloading weights is added to the deadline."""
    config, options, resume_state = context.config, context.options, context.resume_state
    excluded_groups: dict[str, str] = {}
    reference, constraints, download_seconds = _find_reference(space, context, excluded_groups)
    max_ray_seconds = config.max_ray_start_fraction * (context.deadline - context.clock())
    requires_ray = bool(context.resources.cluster_nodes) or (context.resources.world_size or 1) > 1
    uses_ray = not space.is_single_point and (
        requires_ray or max_ray_seconds >= config.ray_start_seconds
    )
    models = [c.model for c in space.initial_candidates or space.boundary_candidates]
    has_fine_tunes = not all(model.is_probe for model in models)
    has_probes = not has_fine_tunes or any(model.is_probe and model.pretrained for model in models)
    fine_tune_count = math.ceil((options.trials or 2**31) / (1 + has_probes)) if uses_ray else 1
    workers = context.allocate_workers(fine_tune_count, reference, constraints)
    throughput = context.measure_throughput(reference, constraints, workers.cpus_per_worker)
    complexity = constraints.compute_complexity(reference)

    def create_cost_model(workers: WorkerAllocation) -> CostModel:
        costs = CostModel(workers, config.portfolio_core_exponent, config.macs_per_activation)
        return costs.add_measurement(reference, complexity, throughput)

    cost_model = create_cost_model(workers)
    input_size = reference.model.input_side(config.reference_resolution)
    area_ratio = (input_size / constraints.get_resolution(reference)) ** 2
    plan = PortfolioPlan(
        context=context,
        cost_model=cost_model,
        uses_ray=uses_ray,
        reference_cost=cost_model.compute_cost(complexity) * area_ratio,
        native_size=context.data.native_size,
        start_time=context.clock(),
        deadline=context.deadline + download_seconds,
        has_probes=has_probes,
        has_fine_tunes=has_fine_tunes,
        folds=options.folds,
        fixed_resolution=reference.training_config.resolution,
        excluded_groups=excluded_groups,
    )
    if resume_state:
        is_fine_tuning = any(t.model.get("mode") != "probe" for t in resume_state.pending_trials)
        plan = replace(
            plan,
            native_size=resume_state.record.preprocessing.size,
            folds=resume_state.plan_record.folds,
            has_probes=has_probes and not is_fine_tuning,
        )
    elif not plan.folds and plan.should_cross_validate():
        plan = replace(plan, folds=config.fold_count)
    if plan.has_probes and plan.has_fine_tunes:
        if not plan.can_fine_tune():
            plan = replace(plan, has_fine_tunes=False)
        elif options.trials == 1:
            plan = replace(plan, has_probes=False)
    if workers.concurrency > 1 and plan.fine_tune_resolution > _MEMORY_CHECK_RESOLUTION:
        # The reference model's memory at 1.5 times the resolution also covers the larger models.
        enlarged = context.create_constraints(round(1.5 * plan.fine_tune_resolution))
        with suppress(BatchTooLargeError):
            workers = context.allocate_workers(workers.concurrency, reference, enlarged)
            plan = replace(plan, cost_model=create_cost_model(workers))
    return plan


def _find_reference(
    space: Space, context: PlanningContext, excluded_groups: dict[str, str]
) -> tuple[Candidate, ModelConstraints, float]:
    """Return the first valid candidate in fine-tuning mode, its constraints and download time."""
    weights_error: WeightsError | None = None
    violations = []
    for candidate in dict.fromkeys([*space.initial_candidates, *space.boundary_candidates]):
        model = candidate.model
        if weights_error and not model.pretrained:
            continue  # a model without pretraining is no substitute for a failed download
        for constraints in list_constraints(context, _PROFILING_RESOLUTION):
            if violation := check_candidate(candidate, constraints, excluded_groups):
                violations.append(violation)
                continue
            try:
                download_seconds = context.profiler.download_weights(model)
            except WeightsError as error:
                weights_error = error
                break
            trainable = model.model_copy(update={"mode": "fine_tune"}) if model.is_probe else model
            return replace(candidate, model=trainable), constraints, download_seconds
    raise weights_error or InputError(
        f"No model of {space.file.name} can be launched: the first {violations[0]}. "
        "Raise the limit, or --set another resolution."
    )
