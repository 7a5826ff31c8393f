"""Choosing the models, the resolution and the trial count of a comparison."""

import math
import sys
from dataclasses import replace
from functools import partial

from automed.core.errors import InputError
from automed.execution.resources import BatchTooLargeError
from automed.models.backbones import WeightsError
from automed.models.network import get_patch_settings
from automed.space.space import Candidate, Space
from automed.training.fusion_training import compute_feature_cache_size
from automed.training.throughput import Throughput
from automed.tuning.constraints import ModelConstraints
from automed.tuning.cost_model import CostModel, ThroughputSample
from automed.tuning.planning import PlanningContext
from automed.tuning.request import ResumeState
from automed.tuning.strategies.compare.plan import ComparePlan


def create_compare_plan(space: Space, context: PlanningContext) -> ComparePlan:
    """Plan a comparison. The time spent downloading weights is added to the deadline."""
    planner = _Planner(context)
    plan = planner.plan_shared_backbone(space) if space.shared_backbone else planner.plan(space)
    if context.resume_state:
        plan = _apply_stored_plan(plan, context.resume_state)
    else:
        _check_time_for_fits(plan.backbone_plan or plan)
    # Workers download nothing, and a backbone may have been measured without its weights.
    pretrained_models = {
        candidate.model.speed_group: candidate.model
        for candidate in space.all_candidates or space.boundary_candidates
        if candidate.model.pretrained and candidate.model.speed_group not in plan.excluded_groups
    }
    download_seconds = sum(map(context.profiler.download_weights, pretrained_models.values()))
    return replace(plan, deadline=plan.deadline + download_seconds)


class _Planner:
    """Evaluates alternative plans, and measures no model twice."""

    def __init__(self, context: PlanningContext) -> None:
        self.context, self.config, self.deadline = context, context.config, context.deadline
        self.stored_plan = context.resume_state.plan_record if context.resume_state else None
        self.throughputs: dict[tuple[Candidate, int, int], Throughput] = {}
        # The work that follows the training of a shared backbone.
        self.reserved_seconds, self.feature_image_count = 0.0, 0

    def plan(self, space: Space) -> ComparePlan:
        """Take the highest resolution at which each planned trial trains for long enough."""
        context = self.context
        lowest, *higher = self._list_resolutions(space)
        excluded_groups = self.stored_plan.left_out if self.stored_plan else {}
        plan = self._select_models(space, context.create_constraints(lowest), excluded_groups)
        for resolution in higher:
            required_epochs = plan.estimate_sufficient_epochs()
            if plan.constraints.resolution >= context.data.native_size:
                required_epochs *= self.config.upsampling_epoch_factor
            # On a CPU, time grows at least linearly with resolution. A GPU may be underutilized.
            slowdown = 1 if context.resources.gpus else resolution / plan.constraints.resolution
            if plan.estimate_affordable_epochs() / slowdown < required_epochs:
                break
            constraints = context.create_constraints(resolution)
            if constraints.find_violation(plan.reference_candidates[0]):
                continue
            try:
                larger = self._select_models(space, constraints, plan.excluded_groups)
            except BatchTooLargeError:
                break
            excludes_more = larger.excluded_groups != plan.excluded_groups
            if excludes_more or larger.estimate_affordable_epochs() < required_epochs:
                break
            plan = larger
        return plan.allocate_time(_count_candidates(space, plan.excluded_groups))

    def plan_shared_backbone(self, space: Space) -> ComparePlan:
        """Give the heads and the patches a bounded fraction of the time, the backbone the rest."""
        context, config, backbone = self.context, self.config, space.shared_backbone
        assert backbone
        options, splits = context.options, context.data.splits
        backbone_space = space.restrict_to_candidate(backbone)
        seconds = self.deadline - context.clock()
        constraints = context.create_constraints(self._list_resolutions(backbone_space)[0])
        head_count = min(options.trials or sys.maxsize, _count_candidates(space, {}) or sys.maxsize)
        # A head needs little memory besides the weights of its backbone.
        workers = context.with_world_size(1).allocate_workers(head_count, backbone, constraints, 1)
        round_count = math.ceil(head_count / workers.concurrency)
        head_seconds = round_count * options.fit_count * config.head_fit_seconds
        head_seconds = min(head_seconds, config.max_head_fraction * seconds)
        self.reserved_seconds = config.ray_start_seconds + head_seconds

        patch_counts = {get_patch_settings(c.model)[1] for c in space.boundary_candidates}
        if self.stored_plan:
            patch_counts = {self.stored_plan.most_patches or 1}
        for patch_count in sorted(patch_counts, reverse=True):
            scored_count = (patch_count - 1) * (splits["val"] + splits["test"])
            cache_size = compute_feature_cache_size(0)
            for _ in range(2):  # the feature cache grows with the backbone's epochs
                cached_count = options.fit_count * (cache_size + patch_count * splits["val"])
                self.feature_image_count = cached_count + scored_count
                plan = self.plan(backbone_space)
                epochs = min(plan.fixed_epochs or plan.epochs, plan.estimate_affordable_epochs())
                cache_size = compute_feature_cache_size(epochs * splits["train"])
            if plan.feature_seconds <= config.max_patch_fraction * seconds:
                break
        return replace(
            plan,
            backbone_plan=plan,
            max_patches=patch_count,
            cost_model=replace(plan.cost_model, workers=workers),
            trial_count=workers.concurrency,
            deadline=self.deadline,
            feature_image_count=0,
        )

    def _list_resolutions(self, space: Space) -> list[int]:
        """Return the resolutions to measure, lowest first. Without --time, there is only one."""
        if self.stored_plan:
            return [self.stored_plan.resolution]
        context, has_time_limit = self.context, self.context.options.seconds is not None
        points = [*space.initial_candidates, *space.boundary_candidates]
        candidates = list({(c.model, c.training_config.resolution): c for c in points}.values())
        supported = points[0].model.resolutions
        native = next((r for r in supported if r >= context.data.native_size), supported[-1])
        if has_time_limit:  # small images gain from upsampling into a network made for large ones
            preferred = [r for r in supported if r <= max(native, 2 * supported[0])]
        else:
            preferred = [r for r in reversed(supported) if r <= native]

        # Counting MACs is slow, so only one model is checked at the other resolutions.
        constraints = context.create_constraints(preferred[0])
        candidate = next((c for c in candidates if not constraints.find_violation(c)), None)
        candidate = candidate or min(candidates, key=constraints.count_parameters)
        small = [r for r in reversed(self.config.resolutions) if r <= self.config.min_resolution]
        for lowest in dict.fromkeys([*preferred, *small, *supported]):
            if not context.create_constraints(lowest).find_violation(candidate):
                break
        else:
            violation = context.create_constraints(min(supported[0], *small)).find_violation(
                candidate
            )
            raise InputError(
                f"No model of {space.file.name} can be launched: the smallest {violation}. Raise "
                "the limit, --set another resolution or backbone, or choose another --space."
            )
        if not has_time_limit or all(c.training_config.resolution for c in candidates):
            return [lowest]
        return [lowest, *(r for r in preferred if r > lowest)]

    def _select_models(
        self, space: Space, constraints: ModelConstraints, excluded_groups: dict[str, str]
    ) -> ComparePlan:
        """Add speed groups, cheapest first, if they fit the time. The epochs remain undecided."""
        groups, violations = _group_reference_candidates(space, constraints, excluded_groups)
        excluded_groups = excluded_groups | violations
        create_plan = partial(self._create_plan, space, constraints, excluded_groups)
        selected: list[Candidate] = []
        errors: list[InputError] = []
        for name in sorted(groups, key=lambda n: constraints.compute_complexity(groups[n][0]).macs):
            extended = selected + groups[name]
            try:
                if selected and not self.stored_plan:
                    # A model that fails an optimistic estimate is neither downloaded nor measured.
                    current = create_plan(selected)
                    estimate = _estimate_best_case(groups[name][0].backbone_candidate, current)
                    plans = (create_plan(extended, samples) for samples in ((estimate,), ()))
                    if not all(_can_extend(current, plan, space) for plan in plans):
                        excluded_groups[name] = "too slow for --time"
                        continue
                create_plan(extended)
                selected = extended
            except (WeightsError, BatchTooLargeError) as error:
                if self.stored_plan:
                    raise
                excluded_groups[name] = error.short_message
                errors.append(error)
        if not selected:
            raise errors[0]
        ordered = [c for group in groups.values() for c in group if c in selected]
        return create_plan(ordered).limit_trial_count()

    def _create_plan(
        self,
        space: Space,
        constraints: ModelConstraints,
        excluded_groups: dict[str, str],
        candidates: list[Candidate],
        assumed_samples: tuple[ThroughputSample, ...] = (),
    ) -> ComparePlan:
        """Plan one trial for each of `candidates`, and as many more as the space calls for."""
        context, config = self.context, self.config
        trial_count = context.options.trials or max(
            config.default_trial_count,
            len(space.reference_candidates) + len(space.list_follow_ups(candidates[0])),
            context.resources.max_concurrent_trials,
        )
        trial_count = min(trial_count, _count_candidates(space, excluded_groups) or sys.maxsize)
        backbones = [candidate.backbone_candidate for candidate in candidates]
        allocations = [context.allocate_workers(trial_count, c, constraints) for c in backbones]
        workers = min(allocations, key=lambda allocation: allocation.concurrency)
        costs = CostModel(workers, config.compare_core_exponent, samples=assumed_samples)
        for candidate in backbones:
            model, measured = candidate.model, [sample.candidate.model for sample in costs.samples]
            # On a CPU, MACs underestimate the activation and attention layers of a small model.
            needs_own_sample = not (
                context.resources.gpus or model.backbone_name or model in measured
            )
            if needs_own_sample or all(model.speed_group != m.speed_group for m in measured):
                throughput = self._measure(candidate, constraints, workers.cpus_per_worker)
                complexity = constraints.compute_complexity(candidate)
                costs = costs.add_measurement(candidate, complexity, throughput)
        return ComparePlan(
            context=context,
            constraints=constraints,
            cost_model=costs,
            reference_candidates=candidates,
            val_image_count=context.data.splits["val"],
            trial_count=trial_count,
            deadline=self.deadline - self.reserved_seconds,
            startup_seconds=0 if space.is_single_point else config.ray_start_seconds,
            has_final_fit=not space.is_single_point,
            excluded_groups=dict(excluded_groups),
            feature_image_count=self.feature_image_count,
        )

    def _measure(
        self, candidate: Candidate, constraints: ModelConstraints, cpus: int
    ) -> Throughput:
        key = (candidate, constraints.get_resolution(candidate), cpus)
        if key not in self.throughputs:
            self.deadline += self.context.profiler.download_weights(candidate.model)
            self.throughputs[key] = self.context.measure_throughput(candidate, constraints, cpus)
        return self.throughputs[key]


def _apply_stored_plan(plan: ComparePlan, resume_state: ResumeState) -> ComparePlan:
    """Keep the length of the trials. A new budget gives even a single trial a final fit."""
    stored, trial_count = resume_state.plan_record, len(resume_state.pending_trials)
    if resume_state.has_new_budget:
        extended = replace(plan, has_final_fit=not plan.backbone_plan)
        final_fit_seconds = extended.compute_final_fit_seconds()
    else:
        trial_count += max(0, stored.trials - len(resume_state.trials))
        final_fit_seconds = stored.finish_seconds
    return replace(
        plan,
        epochs=stored.epochs,
        val_image_count=stored.val_images,
        trial_count=trial_count,
        final_fit_seconds=final_fit_seconds,
        backbone_plan=plan.backbone_plan and replace(plan.backbone_plan, epochs=stored.epochs),
    )


def _check_time_for_fits(plan: ComparePlan) -> None:
    """One fit can always be shortened, but each additional fit has a fixed overhead."""
    min_epochs = plan.config.min_images_per_fit / plan.train_image_count
    min_epochs = min(min_epochs, plan.estimate_sufficient_epochs())
    if (
        plan.fit_count > 1
        and replace(plan, trial_count=1).estimate_affordable_epochs() < min_epochs
    ):
        raise InputError(
            f"--time is too short to train a configuration {plan.fit_count} times. Raise --time, "
            "or lower --repeats or --folds."
        )


def _group_reference_candidates(
    space: Space, constraints: ModelConstraints, excluded_groups: dict[str, str]
) -> tuple[dict[str, list[Candidate]], dict[str, str]]:
    """Return each speed group's valid candidates, and the violation of each group that has none.

    A group has its initial configurations, or else its first valid boundary candidate.
    """
    groups: dict[str, list[Candidate]] = {}
    violations: dict[str, str] = {}
    for candidate in dict.fromkeys([*space.initial_candidates, *space.boundary_candidates]):
        name = candidate.model.speed_group
        if name in excluded_groups or (
            name in groups and candidate not in space.initial_candidates
        ):
            continue
        if violation := constraints.find_violation(candidate):
            violations[name] = violation
        else:
            groups.setdefault(name, []).append(candidate)
    return groups, {name: reason for name, reason in violations.items() if name not in groups}


def _count_candidates(space: Space, excluded_groups: dict[str, str]) -> int | None:
    if space.all_candidates is None:
        return None
    count = sum(c.model.speed_group not in excluded_groups for c in space.all_candidates)
    return count + len(space.list_follow_ups(space.boundary_candidates[0]))


def _estimate_best_case(candidate: Candidate, plan: ComparePlan) -> ThroughputSample:
    """Assume twice the highest MAC rate of any measured model."""
    samples = plan.cost_model.samples
    seconds_per_mac = min(each.throughput.train_seconds / each.compute_cost for each in samples) / 2
    cost = plan.cost_model.compute_cost(plan.constraints.compute_complexity(candidate))
    seconds = seconds_per_mac * cost
    return ThroughputSample(candidate, cost, Throughput("fp32", seconds, seconds / 4))


def _can_extend(current: ComparePlan, extended: ComparePlan, space: Space) -> bool:
    """All models train for the same epochs, so adding a slow model shortens every trial.

    If the sampler chooses among models, the new one may replace repeated trials of the others.
    """

    def limit_to_references(plan: ComparePlan) -> ComparePlan:
        return replace(plan, trial_count=min(plan.trial_count, len(plan.reference_candidates)))

    is_exhaustive = space.reference_candidates == space.all_candidates
    baseline = limit_to_references(current) if is_exhaustive else current.limit_trial_count()
    extended = limit_to_references(extended)
    epochs, sufficient = (
        extended.estimate_affordable_epochs(),
        extended.estimate_sufficient_epochs(),
    )
    if epochs >= sufficient or extended.fixed_epochs:
        return True
    baseline_epochs = min(baseline.estimate_affordable_epochs(), sufficient)
    min_epochs = current.config.min_retained_epoch_fraction * baseline_epochs
    return extended.has_informative_trials() and epochs >= min_epochs
