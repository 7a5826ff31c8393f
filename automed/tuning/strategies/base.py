"""The interface between the pipeline and a search strategy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from dataclasses import dataclass
from statistics import median
from typing import ClassVar, NamedTuple, Self

from automed.data.dataset import Dataset
from automed.execution.base import Executor
from automed.execution.resources import WorkerAllocation
from automed.run_store.local_run import RunWriter
from automed.run_store.schema import PlanRecord, TrialRecord
from automed.space.space import Candidate, Space
from automed.stats.metrics import Probabilities
from automed.training.config import TrainingConfig
from automed.tuning.constraints import ModelConstraints
from automed.tuning.planning import PlanningContext
from automed.tuning.registry import TrialRegistry
from automed.tuning.sampler import TrialSampler
from automed.tuning.scoring import SelectedModel
from automed.tuning.training_splits import SplitProvider
from automed.tuning.worker import TrialOptions


@dataclass(frozen=True)
class SearchSession:
    """What exists once the run is open."""

    run: RunWriter
    dataset: Dataset
    splits: SplitProvider
    executor: Executor
    log_progress: Callable[[str], None]


class TrialPhase(NamedTuple):
    """Trials that run until the strategy proposes none."""

    workers: WorkerAllocation
    uses_tune: bool  # otherwise they run one at a time, and none is pruned


class TrialProposal(NamedTuple):
    """A new trial. `deadline` is the clock time at which its training must end."""

    candidate: Candidate
    training_config: TrainingConfig  # the candidate's, with the planned values filled in
    constraints: ModelConstraints
    is_prunable: bool
    deadline: float


class SearchStrategy(ABC):
    """Plans a search, proposes its trials and selects its model.

    The methods are defined in the order of their first call. The pipeline sets `session` before it
    calls `iterate_phases`. A subclass must set `trial_options`.
    """

    trial_options: ClassVar[TrialOptions]
    min_keep_count: ClassVar[int] = 0  # trials that keep their weights until the selection
    has_deferred_trials = False  # whether more proposals follow when the running trials end
    session: SearchSession

    def __init__(self, space: Space, context: PlanningContext) -> None:
        self.space, self.context = space, context
        self.options, self.config, self.clock = context.options, context.config, context.clock
        self.registry = TrialRegistry(context.options.metric)
        self.sampler = TrialSampler(space, self.is_allowed, context.options.seed)
        self.time_ratios: list[float] = []  # measured over estimated seconds, of completed trials

    @classmethod
    def create(
        cls, space: Space, context: PlanningContext, dataset: Dataset, executor: Executor
    ) -> Self:
        """Plan the search. An override may first adapt the space or prepare the executor."""
        return cls(space, context)

    @property
    @abstractmethod
    def deadline(self) -> float:
        """The clock time at which the command must end. Downloads postpone it."""

    def assign_folds(self, dataset: Dataset) -> Dataset:
        """Return the dataset of a new run, with any folds that the plan adds."""
        return dataset

    @abstractmethod
    def compute_stored_size(self) -> int:
        """Return the largest image size, in pixels, that a trial of a new run can use."""

    @abstractmethod
    def finalize_plan(self) -> PlanRecord:
        """Return the decisions to store, now that the images are decoded."""

    def update_plan_record(self, stored: PlanRecord) -> PlanRecord:
        """Return the plan record of a resumed run."""
        return stored

    @abstractmethod
    def log_plan(self, notes: list[str]) -> None:
        """Describe the plan of a new run, with the notes of its plan record."""

    @abstractmethod
    def iterate_phases(self) -> Generator[TrialPhase, None, None]:
        """Yield each phase when the previous phase has ended."""

    @abstractmethod
    def is_allowed(self, candidate: Candidate) -> bool:
        """Return whether the sampler may propose `candidate`."""

    @abstractmethod
    def propose_trial(self) -> TrialProposal | None:
        """Return the next trial, or None if the time, the trial count or the space is exhausted."""

    @abstractmethod
    def compute_latest_deadline(self, trial_id: int) -> float:
        """Return the latest end of a trial's training with which the run still ends in time."""

    @abstractmethod
    def get_estimated_seconds(self, trial_id: int) -> float | None:
        """Return the estimated duration of a trial, if its error should correct later estimates."""

    @abstractmethod
    def store_predictions(self, trial: TrialRecord, probabilities: list[Probabilities]) -> None:
        """Keep what the selection needs of a completed trial's validation predictions, by fit."""

    @abstractmethod
    def describe_omissions(self) -> list[str]:
        """Return notes on the candidates that the search did not train."""

    @abstractmethod
    def select_model(self) -> SelectedModel | None:
        """Return the run's model, or None if the previous model of an extended run is as good."""

    def correct_estimate(self, seconds: float) -> float:
        """Scale an estimated duration by the median error of the completed trials."""
        return seconds * median(self.time_ratios or [1])

    def has_only_failures(self) -> bool:
        """Return whether so many trials have failed, with none completed, that proposing stops."""
        has_many = self.registry.count_trials("failed") >= self.config.max_failures_without_success
        return has_many and not self.registry.count_trials("complete")
