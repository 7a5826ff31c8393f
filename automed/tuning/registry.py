"""The state of a run's trials, and the retention of their weights."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from automed.core.config import Metric
from automed.run_store.local_run import RunWriter
from automed.run_store.schema import TrialRecord, TrialState, rank_trials
from automed.space.space import Candidate


@dataclass
class TrialRegistry:
    """Every trial of a run, by id. Ids count from 1."""

    metric: Metric
    trials: dict[int, TrialRecord] = field(default_factory=dict)
    candidates: dict[int, Candidate] = field(default_factory=dict)
    restart_queue: deque[int] = field(default_factory=deque)  # of interrupted trials
    started_count: int = 0  # by this command, like `SearchConfig.trials`

    @property
    def next_trial_id(self) -> int:
        return len(self.trials) + 1

    def add_trial(self, trial: TrialRecord, candidate: Candidate) -> None:
        """Register a new or restored trial."""
        self.trials[trial.trial], self.candidates[trial.trial] = trial, candidate
        self.started_count += trial.state == "running"

    def count_trials(self, *states: TrialState) -> int:
        """Return the number of trials in any of `states`."""
        return sum(trial.state in states for trial in self.trials.values())

    def rank_trials(self) -> list[TrialRecord]:
        """Return all trials, best first."""
        return rank_trials(list(self.trials.values()), self.metric)

    def list_best_ids(self, count: int, trial_ids: Iterable[int] | None = None) -> list[int]:
        """Return the `count` best completed trials among `trial_ids`, by default among all."""
        trials = [self.trials[i] for i in (self.trials if trial_ids is None else trial_ids)]
        ranked = rank_trials(trials, self.metric)[:count]
        return [trial.trial for trial in ranked if trial.state == "complete"]


@dataclass
class WeightRetention:
    """Keeps the weights of the `keep_count` best trials and of `protected_ids`."""

    run: RunWriter
    registry: TrialRegistry
    keep_count: int
    protected_ids: set[int] = field(default_factory=set)  # the model that was scored on test
    stored_ids: set[int] = field(default_factory=set)

    def is_retained(self, trial_id: int) -> bool:
        """Return whether a trial that has just ended ranks high enough to keep its weights."""
        return trial_id in self.registry.list_best_ids(
            self.keep_count, self.stored_ids | {trial_id}
        )

    def track_trial(self, trial_id: int) -> None:
        """Register the weights of an ended trial, if it has any."""
        if self.run.get_trial_weights_file(trial_id).exists():
            self.stored_ids.add(trial_id)

    def delete_outranked(self) -> None:
        """Delete the weights that are no longer retained."""
        retained = {
            *self.registry.list_best_ids(self.keep_count, self.stored_ids),
            *self.protected_ids,
        }
        for trial_id in self.stored_ids - retained:
            self.run.delete_weights(trial_id)
        self.stored_ids &= retained

    def finalize(self, keep_count: int, selected_ids: set[int]) -> None:
        """Keep every network of `selected_ids`, and the first network of the other best trials."""
        self.keep_count, self.protected_ids = keep_count, selected_ids
        self.delete_outranked()
        for trial_id in self.stored_ids - selected_ids:
            self.run.delete_weights(trial_id, keep_first=True)
