"""Starting, restarting, pruning and recording the trials that a strategy proposes."""

import math
from collections.abc import Callable
from functools import partial

from automed.execution.base import Decision, RetryPolicy, Trial
from automed.run_store.schema import LaunchRecord, TrialRecord
from automed.training.checkpoint import CheckpointManager
from automed.training.config import TrainingConfig
from automed.tuning.registry import WeightRetention
from automed.tuning.strategies.base import SearchStrategy, TrialPhase, TrialProposal
from automed.tuning.worker import TrialResult, TrialSpec, run_trial


class SearchController:
    """The executor's `TrialController`. `on_change` is called when a trial ends or restarts."""

    def __init__(self, strategy: SearchStrategy, on_change: Callable[[TrialRecord], None]) -> None:
        self._strategy, self._on_change = strategy, on_change
        self._registry, self._sampler = strategy.registry, strategy.sampler
        self._session, self._run = strategy.session, strategy.session.run
        keep_count = max(strategy.options.keep, strategy.min_keep_count)
        self.retention = WeightRetention(self._run, self._registry, keep_count)
        self._retry_policies: dict[int, RetryPolicy] = {}
        self._seconds_before_restart: dict[int, float] = {}
        self._accepts_new_trials, self._uses_tune = True, False

    def restore_trials(self, trials: list[TrialRecord], tested_trial_ids: set[int]) -> None:
        """Register the trials of earlier commands, and queue the unfinished ones for a restart."""
        for trial in sorted(trials, key=lambda trial: trial.trial):
            self._registry.add_trial(
                trial, self._sampler.restore_trial(trial, self._registry.metric)
            )
            if trial.state == "running":
                self._registry.restart_queue.append(trial.trial)
            else:
                self._close_trial(trial)
        self.retention.protected_ids = tested_trial_ids
        self.retention.delete_outranked()

    def run_phase(self, phase: TrialPhase) -> None:
        """Run trials until the strategy proposes none."""
        self._accepts_new_trials, self._uses_tune = True, phase.uses_tune
        if phase.uses_tune:
            self._session.executor.run_trials(self, phase.workers)
        else:
            while self._session.executor.run_next_trial(self, phase.workers):
                pass

    def has_pending_trials(self) -> bool:
        """Return whether `propose_trial` may return another trial."""
        is_exhausted = self._registry.started_count == self._strategy.options.trials
        return bool(self._registry.restart_queue) or (self._accepts_new_trials and not is_exhausted)

    def propose_trial(self) -> Trial[TrialResult] | None:
        """Return the next trial. After the first None, only restarts and deferred trials follow."""
        spec = self.start_next_trial()
        if spec is None:
            self._accepts_new_trials = self._strategy.has_deferred_trials
            return None
        name = f"{self._run.name} trial{spec.trial_id}"
        return Trial(spec.trial_id, name, partial(run_trial, spec))

    def start_next_trial(self) -> TrialSpec | None:
        """Restart an interrupted trial, or else register the strategy's next proposal."""
        while self._registry.restart_queue:
            if spec := self._restart_trial(self._registry.restart_queue.popleft()):
                return spec
        proposal = self._strategy.propose_trial() if self.has_pending_trials() else None
        return self._start_trial(proposal) if proposal else None

    def handle_event(self, trial_id: int, event: TrialResult) -> Decision:
        """Record a validation or a failure, and decide whether the trial continues."""
        trial = self._registry.trials[trial_id]
        if event.seconds:
            trial.seconds = self._seconds_before_restart.get(trial_id, 0) + event.seconds
        if (validation := event.validation) is None:
            trial.state, trial.error = "failed", event.error
            self._run.append_log(event.error_traceback)
        else:
            # A restarted trial may repeat a validation step.
            trial.history = [*trial.history[: event.validation_step - 1], validation]
            trial.precision, trial.fits = event.precision, event.fits
            trial.predict_seconds = event.predict_seconds
            if event.is_final:
                trial.state = "complete"
            elif self._should_prune(trial, event.validation_step):
                trial.state = "pruned"
        if trial.state != "running":
            self._end_trial(trial, event)
            return Decision.STOP
        self._run.save_trial(trial)
        if validation and not self._uses_tune:
            self._session.log_progress(
                f"{validation.epochs:.3g} epochs, training loss {validation.train_loss:.3f}"
            )
        return Decision.CONTINUE

    def handle_worker_failure(self, trial_id: int, cause: str) -> None:
        """Queue the trial to restart from its checkpoint, unless its retries are exhausted."""
        trial = self._registry.trials[trial_id]
        if trial.state != "running" or trial_id in self._registry.restart_queue:
            return
        if self._retry_policies[trial_id].should_retry():
            self._run.append_log(f"Trial {trial_id}: {cause}\n")
            self._registry.restart_queue.append(trial_id)
            self._on_change(trial)
        else:
            self.handle_event(trial_id, TrialResult(seconds=0, error=cause))

    def _should_prune(self, trial: TrialRecord, step: int) -> bool:
        """Every trial reports, since the unprunable ones set the thresholds for the others."""
        assert trial.launch and trial.val
        value = trial.val.get_objective_value(self._registry.metric)
        is_outranked = self._sampler.report_value(
            self._registry.candidates[trial.trial], step, value
        )
        return is_outranked and trial.launch.prunable and self._uses_tune

    def _end_trial(self, trial: TrialRecord, result: TrialResult) -> None:
        strategy, trial_id = self._strategy, trial.trial
        trial.ended = self._run.timer.create_heartbeat().seconds
        if result.val_probabilities:
            strategy.store_predictions(trial, result.val_probabilities)
        if not self.retention.is_retained(trial_id):
            self._run.delete_weights(trial_id)  # before saving the trial uploads them
        elif result.val_probabilities:
            splits = self._session.splits
            trial.tuned = splits.fit_postprocessing(result.val_probabilities, strategy.options)
        self._run.save_trial(trial)
        self._retry_policies.pop(trial_id, None)
        self._close_trial(trial)
        self.retention.delete_outranked()
        ran_once = trial.state == "complete" and trial_id not in self._seconds_before_restart
        if ran_once and (estimated_seconds := strategy.get_estimated_seconds(trial_id)):
            strategy.time_ratios.append(result.seconds / estimated_seconds)
        self._on_change(trial)

    def _close_trial(self, trial: TrialRecord) -> None:
        candidate = self._registry.candidates[trial.trial]
        if trial.state == "failed" or trial.val is None:
            self._sampler.mark_failed(candidate)
        elif trial.state == "pruned":
            self._sampler.mark_pruned(candidate)
        else:
            self._sampler.mark_complete(
                candidate, trial.val.get_objective_value(self._registry.metric)
            )
        self._run.delete_checkpoints(f"trial{trial.trial}")
        self.retention.track_trial(trial.trial)

    def _start_trial(self, proposal: TrialProposal) -> TrialSpec:
        candidate, constraints = proposal.candidate, proposal.constraints
        complexity = constraints.compute_complexity(candidate)
        seconds = proposal.deadline - self._strategy.clock()
        trial = TrialRecord(
            trial=self._registry.next_trial_id,
            params=dict(candidate.params),
            model=candidate.model.model_dump(),
            recipe=proposal.training_config.model_dump(),
            resolution=constraints.get_resolution(candidate),
            parameters=complexity.parameter_count,
            macs=complexity.macs,
            launch=LaunchRecord(
                drawn=dict(candidate.sampled_values),
                recipe=candidate.training_config.model_dump(exclude_unset=True),
                prunable=proposal.is_prunable,
                seconds=seconds if math.isfinite(seconds) else None,
            ),
        )
        self._registry.add_trial(trial, candidate)
        self._run.save_trial(trial)
        return self._create_spec(trial, proposal.deadline)

    def _restart_trial(self, trial_id: int) -> TrialSpec | None:
        strategy, trial = self._strategy, self._registry.trials[trial_id]
        assert trial.launch
        self._seconds_before_restart[trial_id] = trial.seconds
        start_time = strategy.clock() + strategy.config.worker_start_seconds
        latest_deadline = strategy.compute_latest_deadline(trial_id)
        has_checkpoint = self._run.get_checkpoint_file(f"trial{trial_id}").exists()
        if (
            start_time > latest_deadline
            and self._registry.count_trials("complete")
            and not has_checkpoint
        ):
            error = "the trial was interrupted, and no time was left to restart it"
            self.handle_event(trial_id, TrialResult(seconds=0, error=error))
            return None
        deadline = start_time + (trial.launch.seconds or math.inf)
        return self._create_spec(trial, min(deadline, latest_deadline))

    def _create_spec(self, trial: TrialRecord, deadline: float) -> TrialSpec:
        assert trial.launch
        strategy, trial_id, options = self._strategy, trial.trial, self._strategy.trial_options
        candidate = self._registry.candidates[trial_id]
        splits = self._session.splits.get_splits(candidate.training_config)
        files = [self._run.get_checkpoint_file(f"trial{trial_id}", i) for i in range(len(splits))]
        self._retry_policies.setdefault(trial_id, RetryPolicy(files))
        has_curve = len(splits) == 1 and (trial.launch.prunable or options.always_record_curve)
        weights_count = len(splits) if options.keep_all_fits else 1
        latest_deadline = max(deadline, strategy.compute_latest_deadline(trial_id))
        now = strategy.clock()
        return TrialSpec(
            trial_id=trial_id,
            model=candidate.model,
            training_config=TrainingConfig.model_validate(trial.recipe),
            class_count=len(strategy.context.data.classes),
            resolution=trial.resolution,
            training_splits=splits,
            options=options,
            validation_count=strategy.config.validations_per_trial if has_curve else 1,
            final_step=strategy.config.validations_per_trial,
            seconds=deadline - now,
            max_seconds=latest_deadline - now,
            max_start_seconds=strategy.config.max_start_seconds,
            weights_files=[
                self._run.get_trial_weights_file(trial_id, i) for i in range(weights_count)
            ],
            checkpoint_managers=[
                CheckpointManager.from_file(file, save_at_end=file != files[-1]) for file in files
            ],
        )
