"""Scheduling a portfolio: the next trial, its resolution and its deadline."""

import io
import math
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import replace
from itertools import chain, takewhile

import numpy as np

from automed.core.console import logger
from automed.core.units import format_duration
from automed.data.dataset import Dataset
from automed.data.splits import assign_folds
from automed.models.backbones import WeightsError
from automed.run_store.schema import PlanRecord, TrialRecord
from automed.space.distributions import Parameters
from automed.space.space import Candidate, Space
from automed.stats.metrics import Probabilities
from automed.storage.atomic_files import write_bytes
from automed.tuning.constraints import ModelConstraints
from automed.tuning.planning import PlanningContext
from automed.tuning.scoring import SelectedModel
from automed.tuning.strategies.base import SearchStrategy, TrialPhase, TrialProposal
from automed.tuning.strategies.portfolio.ensemble_builder import EnsembleBuilder
from automed.tuning.strategies.portfolio.plan import (
    check_candidate,
    create_portfolio_plan,
    list_constraints,
)
from automed.tuning.worker import TrialOptions


class PortfolioStrategy(SearchStrategy):
    """Runs linear probes one at a time, then fine-tunes on all workers, then builds an ensemble."""

    trial_options = TrialOptions(
        keep_all_fits=True, validate_in_fp32=False, refit_probe=True, always_record_curve=False
    )
    min_keep_count = 32

    def __init__(self, space: Space, context: PlanningContext) -> None:
        super().__init__(space, context)
        self.plan = create_portfolio_plan(space, context)
        self._is_probing = self.plan.has_probes
        self._initial_candidates: deque[Candidate] = deque()  # of the current phase
        self._excluded_groups = dict(self.plan.excluded_groups)
        self._estimated_probe_seconds: dict[int, float] = {}
        self._fine_tune_count = 0

    @property
    def deadline(self) -> float:
        return self.plan.deadline

    def assign_folds(self, dataset: Dataset) -> Dataset:
        """Keep the splits. Cancel cross-validation if a fold would lack a class."""
        fold_count, labels = self.plan.folds, dataset.labels
        if not fold_count or self.options.folds:
            return dataset
        group_ids = dataset.group_ids.tolist()
        folds = assign_folds(labels, group_ids, dataset.splits, fold_count, self.options.seed)
        pairs = {pair for pair in zip(labels.tolist(), folds, strict=True) if pair[1] is not None}
        if len(pairs) < fold_count * len(dataset.classes):
            self.plan = replace(self.plan, folds=None)
            return dataset
        return replace(dataset, folds=folds)

    def compute_stored_size(self) -> int:
        plan, space = self.plan, self.space
        probe = plan.probe_resolution if plan.has_probes else 0
        fine_tune = plan.fine_tune_resolution if plan.has_fine_tunes else 0
        models = [c.model for c in space.initial_candidates[:2] or space.boundary_candidates]
        sizes = [model.input_side(probe if model.is_probe else fine_tune) for model in models]
        return max(probe, fine_tune, *sizes)

    def finalize_plan(self) -> PlanRecord:
        """Divide the time that remains after decoding."""
        self.plan = plan = replace(self.plan, start_time=self.clock())
        note = (
            f"The validation split is small, so trials are cross-validated on {plan.folds} folds "
            "of all the non-test images."
        )
        return PlanRecord(
            settings={},
            single=False,
            notes=[note] if plan.folds and not self.options.folds else [],
            val_images=plan.val_image_count,
            folds=plan.folds,
            left_out=plan.excluded_groups,
            finish_seconds=plan.max_scoring_seconds if self.options.seconds else 0,
        )

    def log_plan(self, notes: list[str]) -> None:
        def describe_phase(name: str, resolution: int, seconds: float) -> str:
            duration = f" for about {format_duration(seconds)}" if math.isfinite(seconds) else ""
            return f"{name} at about {resolution} px{duration}"

        plan, phases = self.plan, []
        if plan.has_probes:
            phases.append(
                describe_phase("linear probes", plan.probe_resolution, plan.probe_seconds)
            )
        if plan.has_fine_tunes:
            phase = describe_phase("fine-tuning", plan.fine_tune_resolution, plan.fine_tune_seconds)
            phases.append(f"{phase}, {plan.workers.concurrency} at a time")
        logger.info("\n".join([f"Plan: {'; then '.join(phases)}; then an ensemble", *notes]))

    def iterate_phases(self) -> Generator[TrialPhase, None, None]:
        for trial_id in self.registry.restart_queue:
            model = self.registry.candidates[trial_id].model
            self.context.profiler.download_weights(model)
            self._fine_tune_count += not model.is_probe
        if self.plan.has_probes:
            self._start_phase(is_probing=True)
            yield TrialPhase(self.context.resources.single_worker, uses_tune=False)
        if self.plan.has_fine_tunes:
            self._start_phase(is_probing=False)
            yield TrialPhase(self.plan.workers, self.plan.uses_ray)

    def is_allowed(self, candidate: Candidate) -> bool:
        model = candidate.model
        if model.speed_group in self._excluded_groups or model.is_probe != self._is_probing:
            return False
        return self._find_constraints(candidate) is not None

    def propose_trial(self) -> TrialProposal | None:
        max_count = self.options.trials or math.inf
        if self.options.trials and self._is_probing and self.plan.has_fine_tunes:
            max_count //= 2
        if self.registry.started_count >= max_count or self.has_only_failures():
            return None
        for attempt, candidate in enumerate(self._iterate_candidates(), start=1):
            constraints = self._find_constraints(candidate)
            assert constraints
            cost = self.plan.cost_model.compute_cost(constraints.compute_complexity(candidate))
            schedule = self._schedule_probe if self._is_probing else self._schedule_fine_tune
            deadline = schedule(candidate, cost)
            if deadline is not None and (delay := self._download_weights(candidate)) is not None:
                self._fine_tune_count += not self._is_probing
                return self._create_proposal(candidate, constraints, deadline + delay)
            self.sampler.mark_failed(candidate)
            if attempt >= self.config.max_rejected_proposals:
                break
        return None

    def compute_latest_deadline(self, trial_id: int) -> float:
        candidate, class_count = self.registry.candidates[trial_id], len(self.context.data.classes)
        resolution = self.registry.trials[trial_id].resolution
        complexity = self.context.profiler.compute_complexity(
            candidate.model, class_count, resolution
        )
        cost = self.plan.cost_model.compute_cost(complexity)
        end_time = self._compute_end_time(self.plan.estimate_scoring_seconds(cost))
        return end_time - self._estimate_validation_seconds(cost)

    def get_estimated_seconds(self, trial_id: int) -> float | None:
        return self._estimated_probe_seconds.get(trial_id)

    def store_predictions(self, trial: TrialRecord, probabilities: list[Probabilities]) -> None:
        np.save(content := io.BytesIO(), np.concatenate(probabilities))
        write_bytes(self.session.run.get_held_out_file(trial.trial), content.getvalue())

    def describe_omissions(self) -> list[str]:
        return [f"Left out {group}: {reason}." for group, reason in self._excluded_groups.items()]

    def select_model(self) -> SelectedModel | None:
        seconds = max(0, self.plan.scoring_deadline - self.clock())
        if (resume_state := self.context.resume_state) and not self.context.has_trials_left:
            # An interruption during scoring must not shrink the ensemble.
            seconds = max(seconds, resume_state.plan_record.finish_seconds)
        builder = EnsembleBuilder(
            self.session, self.registry, self.plan, self.estimate_scoring_seconds, seconds
        )
        return builder.select_ensemble()

    def estimate_scoring_seconds(self, trial_id: int) -> float:
        """Return the time for one network of a completed trial to predict the test split."""
        seconds = self.context.data.splits["test"] * self.registry.trials[trial_id].predict_seconds
        if self.registry.candidates[trial_id].model.is_probe:  # it was measured on all cores
            return seconds
        return seconds / self.plan.cost_model.exclusive_speedup

    def _start_phase(self, is_probing: bool) -> None:
        self._is_probing = is_probing
        candidates = self.space.initial_candidates
        self._initial_candidates = deque(c for c in candidates if c.model.is_probe == is_probing)

    def _iterate_candidates(self) -> Iterator[Candidate]:
        """Yield the initial configurations of this phase, and in the last phase sampled ones."""
        plan, initial = self.plan, self._initial_candidates
        requests: Iterator[Parameters] = (
            initial.popleft().sampled_values for _ in range(len(initial))
        )
        if not (self._is_probing and plan.has_fine_tunes):
            is_searched = any("mode" in c.sampled_values for c in self.space.boundary_candidates)
            mode = {"mode": "probe" if self._is_probing else "fine_tune"} if is_searched else {}
            requests = chain(
                requests, (values | mode for values in self.sampler.iterate_requests())
            )
        phase_deadline = plan.start_time + plan.probe_seconds if self._is_probing else math.inf
        for values in requests:
            end_time = min(self._compute_end_time(0), phase_deadline)
            has_time = self.clock() + 2 * self.config.probe_head_seconds < end_time
            if not has_time and self.registry.count_trials("complete"):
                return
            if candidate := self.sampler.request_candidate(values):
                yield candidate

    def _find_constraints(self, candidate: Candidate) -> ModelConstraints | None:
        """Take the planned resolution, or the highest below it that satisfies the user's limits."""

        def is_valid(constraints: ModelConstraints) -> bool:
            return not check_candidate(candidate, constraints, self._excluded_groups)

        plan = self.plan
        resolution = (
            plan.probe_resolution if candidate.model.is_probe else plan.fine_tune_resolution
        )
        descending = list_constraints(self.context, resolution)
        if is_valid(descending[0]):
            return descending[0]
        # Ascending, because most candidates that fail at the planned resolution fail at every one.
        valid = list(takewhile(is_valid, reversed(descending)))
        return valid[-1] if valid else None

    def _download_weights(self, candidate: Candidate) -> float | None:
        """Return the seconds by which the download postponed the plan, or None if it failed."""
        try:
            seconds = self.context.profiler.download_weights(candidate.model)
        except WeightsError as error:
            self._excluded_groups[candidate.model.speed_group] = error.short_message
            return None
        if seconds <= 1:  # the weights were cached
            return 0
        start_time, deadline = self.plan.start_time + seconds, self.plan.deadline + seconds
        self.plan = replace(self.plan, start_time=start_time, deadline=deadline)
        return seconds

    def _schedule_probe(self, candidate: Candidate, cost: float) -> float | None:
        """Return the linear probe's deadline, or None if there is no time for it."""
        plan, config = self.plan, self.config
        split = self.session.splits.get_splits(candidate.training_config)[0]
        forward_seconds = plan.estimate_forward_seconds(cost, len(split.train) + len(split.val))
        estimate = forward_seconds / plan.cost_model.exclusive_speedup + config.probe_head_seconds
        seconds = self.correct_estimate(estimate)
        end_time = self._compute_end_time(plan.estimate_scoring_seconds(cost))
        if plan.has_fine_tunes:
            end_time = min(end_time, plan.start_time + plan.probe_seconds + seconds / 3)
        if self.registry.count_trials("complete"):
            if self.clock() + 0.75 * seconds > end_time:  # a probe on most images is still useful
                return None
        elif self.options.seconds and self.options.trials != 1:
            max_seconds = min(plan.probe_seconds / 2, config.first_probe_seconds)
            end_time = min(end_time, self.clock() + max_seconds)
        self._estimated_probe_seconds[self.registry.next_trial_id] = estimate
        return end_time - config.probe_head_seconds

    def _schedule_fine_tune(self, candidate: Candidate, cost: float) -> float | None:
        """Return the fine-tuning trial's deadline, or None if there is no time for it."""
        plan, config, concurrency = self.plan, self.config, self.plan.workers.concurrency
        round_index, start_time = self._fine_tune_count // concurrency, self.clock()
        if plan.uses_ray and round_index == 0:
            start_time += config.worker_start_seconds
        # The concurrent trials will have to be scored too.
        own_seconds = plan.estimate_scoring_seconds(cost)
        round_scoring = own_seconds * plan.fit_count * min(concurrency, config.max_ensemble_trials)
        end_time = self._compute_end_time(
            max(own_seconds, min(round_scoring, plan.max_scoring_seconds))
        )
        if round_index < plan.round_count:
            seconds = (end_time - start_time) / (plan.round_count - round_index)
        else:  # an extra trial gets no more time than a planned trial
            seconds = min(end_time - start_time, plan.round_seconds)

        if self.registry.count_trials("complete", "running"):
            epochs = candidate.training_config.epochs or plan.max_epochs
            image_count = plan.fit_count * epochs * plan.train_image_count
            full_seconds = plan.estimate_training_seconds(cost, image_count)
            max_cost = config.max_relative_cost * plan.estimate_reference_cost(
                plan.fine_tune_resolution
            )
            is_too_short = seconds < min(
                config.min_slot_fraction * plan.round_seconds, full_seconds
            )
            if is_too_short or (cost > max_cost and seconds < full_seconds / 3):
                return None
        deadline = end_time if candidate.training_config.epochs else start_time + seconds
        return deadline - self._estimate_validation_seconds(cost)

    def _estimate_validation_seconds(self, cost: float) -> float:
        """Return the time between the end of a trial's training and its last result."""
        image_count = len(self.session.splits.base_splits[0].val)
        return self.config.fit_overhead_seconds + self.plan.estimate_forward_seconds(
            cost, image_count
        )

    def _compute_end_time(self, own_scoring_seconds: float) -> float:
        """Return when a trial must end, so that it and the best trials so far can be scored."""
        best_ids = self.registry.list_best_ids(self.config.max_ensemble_trials // 2)
        ensemble_seconds = own_scoring_seconds + sum(
            self.estimate_scoring_seconds(i) * len(self.session.run.list_weights_files(i))
            for i in best_ids
        )
        # An ensemble shrinks to fit the time, but its first member is always scored.
        return self.plan.scoring_deadline - max(
            min(ensemble_seconds, self.plan.max_scoring_seconds),
            own_scoring_seconds,
            *map(self.estimate_scoring_seconds, best_ids[:1]),
        )

    def _create_proposal(
        self, candidate: Candidate, constraints: ModelConstraints, deadline: float
    ) -> TrialProposal:
        plan = self.plan
        config = candidate.training_config.scale_to_world_size(plan.workers.world_size)
        config = config.with_model_defaults(candidate.model)
        config = config.with_defaults(resolution=constraints.resolution, epochs=plan.max_epochs)
        is_sampled = candidate not in self.space.initial_candidates
        is_prunable = is_sampled and not self._is_probing and plan.fit_count == 1
        return TrialProposal(candidate, config, constraints, is_prunable, deadline)
