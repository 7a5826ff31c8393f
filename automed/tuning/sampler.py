"""Sampling and pruning with Optuna's ask-and-tell interface."""

import random
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

import optuna
from optuna.pruners import SuccessiveHalvingPruner
from optuna.samplers import TPESampler
from optuna.trial import TrialState, create_trial

from automed.core.config import Metric
from automed.run_store.schema import TrialRecord
from automed.space.distributions import Choice, Distribution, Parameters, ParameterValue
from automed.space.file import validate_scalar_values
from automed.space.space import Candidate, Space
from automed.training.config import TrainingConfig

_TPE_ATTEMPTS = 8
_RANDOM_ATTEMPTS = 200


class TrialSampler:
    """Proposes each candidate at most once, and only if `is_allowed` accepts it."""

    def __init__(self, space: Space, is_allowed: Callable[[Candidate], bool], seed: int) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._space, self._is_allowed = space, is_allowed
        self._initial_candidates = deque(space.initial_candidates)
        self._random = random.Random(seed)
        self._seen: set[Candidate] = set()
        self._open_trials: dict[Candidate, optuna.Trial] = {}  # follow-ups have no Optuna trial
        self._reported_steps: dict[Candidate, int] = {}
        self.study = optuna.create_study(
            direction="maximize",
            sampler=TPESampler(seed=seed),
            pruner=SuccessiveHalvingPruner(min_resource=1, reduction_factor=2),
        )

    def propose_candidate(self) -> Candidate | None:
        """Return an initial configuration, else a sampled one. None means that none is left."""
        while self._initial_candidates:
            if candidate := self.request_candidate(
                self._initial_candidates.popleft().sampled_values
            ):
                return candidate
        return next(filter(None, map(self.request_candidate, self.iterate_requests())), None)

    def iterate_requests(self) -> Iterator[Parameters]:
        """Yield arguments for `request_candidate`: first empty ones for TPE, then random points."""
        yield from [{}] * _TPE_ATTEMPTS
        if (candidates := self._space.all_candidates) is not None:
            unseen = [candidate for candidate in candidates if candidate not in self._seen]
            yield from (c.sampled_values for c in self._random.sample(unseen, len(unseen)))
            return
        for _ in range(_RANDOM_ATTEMPTS):
            candidate = self._space.sample_candidate(
                lambda _, node: node.sample_value(self._random)
            )
            yield candidate.sampled_values

    def request_candidate(self, fixed_values: Parameters) -> Candidate | None:
        """Complete `fixed_values` with TPE. Return None for a duplicate or disallowed candidate."""
        trial, candidate = self._ask(fixed_values)
        if candidate in self._seen:
            self.study.tell(trial, state=TrialState.FAIL)  # TPE ignores failed trials
            return None
        self._seen.add(candidate)
        if not self._is_allowed(candidate):
            self.study.tell(trial, state=TrialState.PRUNED)  # TPE avoids pruned trials
            return None
        self._open_trials[candidate] = trial
        return candidate

    def restore_trial(self, record: TrialRecord, metric: Metric) -> Candidate:
        """Replay the proposal and the intermediate validations of an earlier command's trial."""
        assert record.launch
        candidate = Candidate(
            type(self._space.boundary_candidates[0].model).model_validate(record.model),
            TrainingConfig.model_validate(record.launch.recipe),
            validate_scalar_values(record.params, "params"),
            validate_scalar_values(record.launch.drawn, "drawn"),
        )
        self._seen.add(candidate)
        # With its original seed, TPE would repeat the earlier proposals.
        self.study.sampler = TPESampler(seed=self._random.getrandbits(32))
        if candidate.sampled_values:
            self._open_trials[candidate], _ = self._ask(candidate.sampled_values)
        history = record.history[:-1] if record.state == "complete" else record.history
        for step, validation in enumerate(history, start=1):
            self.report_value(candidate, step, validation.scores.get_objective_value(metric))
        return candidate

    def report_value(self, candidate: Candidate, step: int, objective_value: float) -> bool:
        """Report the validation at `step`, counted from 1. Return whether to prune the trial."""
        trial = self._open_trials.get(candidate)
        if trial is None or step <= self._reported_steps.get(candidate, 0):
            return False
        self._reported_steps[candidate] = step
        trial.report(objective_value, step)
        return trial.should_prune()

    def mark_complete(self, candidate: Candidate, objective_value: float) -> None:
        """End the candidate's trial with its final value."""
        if trial := self._open_trials.pop(candidate, None):
            self.study.tell(trial, objective_value)

    def mark_pruned(self, candidate: Candidate) -> None:
        """End the candidate's trial at its last reported value."""
        if trial := self._open_trials.pop(candidate, None):
            self.study.tell(trial, state=TrialState.PRUNED)

    def mark_failed(self, candidate: Candidate) -> None:
        """End the trial as pruned with no value, so that TPE avoids the cause of the failure."""
        if candidate in self._reported_steps and (trial := self._open_trials.pop(candidate, None)):
            # TPE would rank a pruned trial by its reported values, so a copy replaces it.
            self.study.tell(trial, state=TrialState.FAIL)
            self.study.add_trial(
                create_trial(
                    state=TrialState.PRUNED, params=trial.params, distributions=trial.distributions
                )
            )
        self.mark_pruned(candidate)

    def _ask(self, fixed_values: Parameters) -> tuple[optuna.Trial, Candidate]:
        if fixed_values:
            self.study.enqueue_trial(fixed_values)
        trial = self.study.ask()
        return trial, self._space.sample_candidate(partial(_suggest_value, trial))


def _suggest_value(trial: optuna.Trial, name: str, distribution: Distribution) -> ParameterValue:
    if isinstance(distribution, Choice):
        return trial.suggest_categorical(name, distribution.values)
    if distribution.is_integer:
        return trial.suggest_int(name, int(distribution.low), int(distribution.high))
    return trial.suggest_float(name, distribution.low, distribution.high, log=distribution.log)
