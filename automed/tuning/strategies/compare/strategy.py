"""Scheduling trials that share the time equally."""

import math
import tempfile
from collections import deque
from collections.abc import Generator
from pathlib import Path
from statistics import fmean
from typing import Self

from automed.core.errors import AutomedError, describe_error, format_truncated_list
from automed.data.dataset import Dataset
from automed.execution.base import Executor, RetryPolicy
from automed.models.network import get_patch_settings
from automed.reporting.terminal_tables import describe_params
from automed.run_store.schema import PlanRecord, TrialRecord
from automed.space.data_constraints import apply_data_constraints
from automed.space.space import Candidate, Space
from automed.stats.metrics import Probabilities
from automed.training.checkpoint import CheckpointManager
from automed.training.inference import DivergedError
from automed.tuning.planning import PlanningContext
from automed.tuning.progress import ProgressMessage
from automed.tuning.scoring import SelectedModel
from automed.tuning.shared_backbone import SharedBackboneJob
from automed.tuning.strategies.base import SearchStrategy, TrialPhase, TrialProposal
from automed.tuning.strategies.compare.final_fit import finalize_best_trial
from automed.tuning.strategies.compare.plan import ComparePlan
from automed.tuning.strategies.compare.plan_summary import describe_exclusions, log_plan_summary
from automed.tuning.strategies.compare.planner import create_compare_plan
from automed.tuning.worker import TrialOptions


class CompareStrategy(SearchStrategy):
    """Samples trials, then runs the space's follow-ups for the best, then trains it further."""

    trial_options = TrialOptions(
        keep_all_fits=False, validate_in_fp32=True, refit_probe=False, always_record_curve=True
    )

    def __init__(self, space: Space, context: PlanningContext) -> None:
        super().__init__(space, context)
        self.plan = create_compare_plan(space, context)
        self.has_deferred_trials = bool(space.follow_up_tree)
        self._data_notes: list[str] = []
        self._rejections: list[str] = []
        self._is_sampling = True
        self._follow_ups: deque[Candidate] = deque()
        self._unprunable = list(space.reference_candidates)

    @classmethod
    def create(
        cls, space: Space, context: PlanningContext, dataset: Dataset, executor: Executor
    ) -> Self:
        """Give a single trial every GPU. Otherwise drop the choices that do not suit the data."""
        notes: list[str] = []
        if not space.is_single_point:
            space, notes = apply_data_constraints(space, dataset)
        if space.is_single_point:
            workers = context.resources.allocate_exclusive(
                space.boundary_candidates[0].training_config,
                context.data.splits["train"],
                context.options.seconds or math.inf,
                executor.list_live_nodes(),
            )
            context = context.with_world_size(workers.world_size)
        elif not space.shared_backbone and context.has_trials_left:
            executor.prestart_ray()
        strategy = cls(space, context)
        strategy._data_notes = notes
        return strategy

    @property
    def deadline(self) -> float:
        return self.plan.deadline

    def compute_stored_size(self) -> int:
        space, plan = self.space, self.plan
        points = (*space.initial_candidates, *space.boundary_candidates)
        candidates = [c for c in points if c.model.speed_group not in plan.excluded_groups]
        candidates += [follow_up for c in candidates for follow_up in space.list_follow_ups(c)]
        return round(
            max(
                plan.constraints.get_resolution(c) / get_patch_settings(c.model)[0]
                for c in candidates
            )
        )

    def finalize_plan(self) -> PlanRecord:
        plan = self.plan
        return PlanRecord(
            settings={},
            single=False,
            notes=[*self._data_notes, *describe_exclusions(plan, self.space)],
            val_images=plan.val_image_count,
            resolution=plan.constraints.resolution,
            epochs=plan.epochs,
            trials=plan.trial_count,
            left_out=plan.excluded_groups,
            most_patches=plan.max_patches,
            finish_seconds=plan.final_fit_seconds,
        )

    def update_plan_record(self, stored: PlanRecord) -> PlanRecord:
        return stored.model_copy(update={"finish_seconds": self.plan.final_fit_seconds})

    def log_plan(self, notes: list[str]) -> None:
        log_plan_summary(self.plan, notes)

    def iterate_phases(self) -> Generator[TrialPhase, None, None]:
        # Inside the run directory, because a backbone's features are as private as the images.
        with tempfile.TemporaryDirectory(".partial", ".", self.session.run.path) as directory:
            if self.plan.backbone_plan:
                self._train_shared_backbones(self.plan.backbone_plan, Path(directory))
            yield TrialPhase(self.plan.workers, uses_tune=not self.space.is_single_point)

    def is_allowed(self, candidate: Candidate) -> bool:
        violation = self.plan.find_violation(candidate)
        is_reported = candidate.model.speed_group in self.plan.excluded_groups
        if violation and not is_reported and self.plan.constraints.find_violation(candidate):
            self._rejections.append(f"{describe_params(candidate.params)} {violation}")
        return not violation

    def propose_trial(self) -> TrialProposal | None:
        candidate = self._sample_candidate() if self._is_sampling else None
        self._is_sampling = candidate is not None
        if not (candidate := candidate or self._pop_follow_up()):
            return None
        splits = self.session.splits.get_splits(candidate.training_config)
        config = self.plan.resolve_training_config(candidate, len(splits[0].train))
        is_prunable = len(splits) == 1 and candidate not in self._unprunable
        deadline = self._allocate_deadline(candidate)
        return TrialProposal(candidate, config, self.plan.constraints, is_prunable, deadline)

    def compute_latest_deadline(self, trial_id: int) -> float:
        candidate = self.registry.candidates[trial_id]
        return self._compute_end_time(candidate) - self._estimate_validation_seconds(candidate)

    def get_estimated_seconds(self, trial_id: int) -> float:
        return self.plan.estimate_trial_seconds(self.registry.candidates[trial_id])

    def store_predictions(self, trial: TrialRecord, probabilities: list[Probabilities]) -> None:
        trial.resampled = self.session.splits.bootstrap_objective(
            probabilities, self.options.metric
        )

    def describe_omissions(self) -> list[str]:
        notes = []
        if rejections := self._rejections:
            notes.append(f"Not launched: {len(rejections)}. For example, {rejections[0]}.")
        started = set(self.registry.candidates.values())
        missed = [
            c for c in self._unprunable if c not in started and not self.plan.find_violation(c)
        ]
        if missed:
            option = "--trials" if self.registry.started_count == self.options.trials else "--time"
            points = format_truncated_list([f"[{describe_params(c.params)}]" for c in missed], 10)
            notes.append(f"Not reached within {option}: {points}.")
        return notes

    def select_model(self) -> SelectedModel | None:
        trial = self.registry.rank_trials()[0]
        return finalize_best_trial(
            self.session, self.plan, trial, self.registry.candidates[trial.trial]
        )

    def _train_shared_backbones(self, plan: ComparePlan, output_directory: Path) -> None:
        session, [candidate] = self.session, plan.reference_candidates
        splits = session.splits.get_splits(candidate.training_config)
        # The checkpoints stay with the run, because an extension's heads need the same backbones.
        files = [session.run.get_checkpoint_file("trunk", index) for index in range(len(splits))]
        job = SharedBackboneJob(
            model=candidate.model,
            training_config=plan.resolve_training_config(candidate),
            class_count=plan.constraints.class_count,
            resolution=plan.constraints.get_resolution(candidate),
            patch_count=self.plan.max_patches or 1,
            report_count=plan.validation_count,
            training_splits=splits,
            checkpoint_managers=[CheckpointManager.from_file(f, save_at_end=True) for f in files],
            training_seconds=plan.training_deadline - self.clock(),
            feature_seconds=plan.feature_seconds,
            output_directory=output_directory,
        )
        name = f"{session.run.name}-backbone"
        try:
            for event in session.executor.run_job(job, plan.workers, name, RetryPolicy(files)):
                if isinstance(event, ProgressMessage):
                    session.log_progress(event.text)
                else:
                    session.splits.attach_backbones(event.backbones)
        except (DivergedError, RuntimeError, MemoryError) as error:
            message = f"The shared backbone could not be trained: {describe_error(error)}."
            raise AutomedError(message) from error

    def _sample_candidate(self) -> Candidate | None:
        """Skip a candidate that is too slow, as long as a faster one is known to fit the time."""
        if self.has_only_failures() or self._must_start_follow_ups():
            return None
        for _ in range(self.config.max_rejected_proposals):
            candidate = self.sampler.propose_candidate()
            if candidate is None or self._has_time_for(candidate):
                return candidate
            self.sampler.mark_failed(candidate)
            if not any(map(self._has_time_for, self.registry.candidates.values())):
                break
        return None

    def _must_start_follow_ups(self) -> bool:
        """Return whether the follow-ups need all of the remaining time or trials."""
        plan, best = self.plan, self._get_best_candidate()
        follow_ups = self._list_new_follow_ups(best or plan.reference_candidates[0])
        if follow_ups and best:
            durations = [
                self._estimate_seconds(c) for c in follow_ups if not plan.find_violation(c)
            ]
            seconds = max([*durations, sum(durations) / plan.workers.concurrency])
            if self.clock() + self._estimate_seconds(best) + seconds > plan.training_deadline:
                return True
        max_sampled_count = (self.options.trials or math.inf) - len(follow_ups)
        return bool(self.registry.trials) and self.registry.started_count >= max_sampled_count

    def _pop_follow_up(self) -> Candidate | None:
        if self.has_deferred_trials and not self.registry.count_trials("running"):
            self.has_deferred_trials = False
            if best := self._get_best_candidate():
                follow_ups = self._list_new_follow_ups(best)
                self._unprunable += follow_ups
                self._follow_ups.extend(filter(self.is_allowed, follow_ups))
        while self._follow_ups:
            if self._has_time_for_half(candidate := self._follow_ups.popleft()):
                return candidate
        return None

    def _list_new_follow_ups(self, best: Candidate) -> list[Candidate]:
        started = self.registry.candidates.values()
        return [c for c in self.space.list_follow_ups(best) if c not in started]

    def _get_best_candidate(self) -> Candidate | None:
        best_ids = self.registry.list_best_ids(1)
        return self.registry.candidates[best_ids[0]] if best_ids else None

    def _has_time_for(self, candidate: Candidate) -> bool:
        plan, registry = self.plan, self.registry
        if not registry.count_trials("complete", "running"):  # any model is better than none
            return not registry.trials or self.clock() < plan.training_deadline
        if registry.started_count >= plan.trial_count:
            end_time = self._compute_end_time(candidate) - plan.final_fit_seconds
            return self.clock() + self._estimate_seconds(candidate) <= end_time
        # A planned trial may use the time of the final fit, and be shortened by up to half.
        return registry.started_count < plan.workers.concurrency or self._has_time_for_half(
            candidate
        )

    def _has_time_for_half(self, candidate: Candidate) -> bool:
        return self.clock() + self._estimate_seconds(candidate) / 2 <= self._compute_end_time(
            candidate
        )

    def _allocate_deadline(self, candidate: Candidate) -> float:
        """Leave the remaining planned trials their proportion of the time."""
        plan, started_count = self.plan, self.registry.started_count
        start_time, end_time = self.clock(), self._compute_end_time(candidate)
        if started_count < plan.workers.concurrency:
            start_time = min(start_time + self.config.worker_start_seconds, end_time)
        later_rounds = (plan.trial_count - started_count - 1) // plan.workers.concurrency
        if later_rounds > 0 and self._is_sampling and not candidate.training_config.epochs:
            seconds = plan.estimate_trial_seconds(candidate)
            round_seconds = fmean(map(plan.estimate_trial_seconds, plan.reference_candidates))
            fraction = seconds / (seconds + later_rounds * round_seconds)
            end_time = start_time + (end_time - start_time) * fraction
        return end_time - self._estimate_validation_seconds(candidate)

    def _compute_end_time(self, candidate: Candidate) -> float:
        """Leave time to score `candidate` or the best trial, which may be slower than planned."""
        candidates = (candidate, self._get_best_candidate() or candidate)
        return min(
            self.plan.training_deadline, *map(self.plan.compute_training_deadline, candidates)
        )

    def _estimate_seconds(self, candidate: Candidate) -> float:
        return self.correct_estimate(self.plan.estimate_trial_seconds(candidate))

    def _estimate_validation_seconds(self, candidate: Candidate) -> float:
        return self.plan.val_image_count * self.plan.estimate_throughput(candidate).predict_seconds
