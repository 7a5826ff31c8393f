"""The schema of run.json and trials/N.json. The field names are stored keys."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, JsonValue

from automed.core.config import Metric, SearchConfig
from automed.data.imaging.preprocessing import Preprocessing
from automed.data.summary import DataSummary
from automed.stats.metrics import Evaluation, Scores
from automed.stats.schema import Calibration, Effect, PostprocessingRecord

TrialState = Literal["complete", "pruned", "failed", "running"]


class ValidationRecord(BaseModel, frozen=True):
    """The validation metrics after `epochs` epochs of training."""

    epochs: float
    train_loss: float
    scores: Scores


class FitRecord(ValidationRecord, frozen=True):
    """The result of one of a trial's trainings, under `--repeats` or `--folds`."""

    seed: int
    fold: int | None


class LaunchRecord(BaseModel, frozen=True):
    """The values needed to restart a trial, and to replay it into a new Optuna study."""

    drawn: dict[str, JsonValue]  # the values sampled from the space's distributions
    recipe: dict[str, JsonValue]  # the space's training settings, without the plan's defaults
    prunable: bool
    seconds: float | None  # the trial's time limit


class TrialRecord(BaseModel):
    """The content of trials/N.json. `trial` is the trial id, and `recipe` the training config."""

    trial: int
    state: TrialState = "running"
    params: dict[str, JsonValue]  # the searched values
    model: dict[str, JsonValue]
    recipe: dict[str, JsonValue]
    resolution: int
    parameters: int
    macs: int
    history: list[ValidationRecord] = []  # with several fits, only their mean
    fits: list[FitRecord] = []
    seconds: float = 0
    precision: str | None = None
    error: str | None = None
    launch: LaunchRecord | None = None
    predict_seconds: float = 0  # per image, in batched inference
    ended: float | None = None  # seconds since the run's start
    tuned: PostprocessingRecord | None = None  # only if it was a top trial when it ended
    resampled: list[float] = []  # objective values over bootstrap samples of validation groups

    @property
    def val(self) -> Scores | None:
        """The latest validation metrics, if any."""
        return self.history[-1].scores if self.history else None

    @property
    def epochs(self) -> float:
        """The epoch count at the latest validation."""
        return self.history[-1].epochs if self.history else 0


class EnsembleMember(BaseModel, frozen=True):
    """One network of an ensemble. A cross-validated trial may contribute one per fold."""

    trial: int
    weight: float
    family: str
    model: dict[str, JsonValue]
    resolution: int


class EnsembleRecord(BaseModel, frozen=True):
    """An ensemble's members and total cost."""

    members: list[EnsembleMember]
    parameters: int
    macs: int
    latency: float | None  # seconds, under --max-latency
    held_out_images: int  # the image count for selection and calibration
    folds: int | None

    @property
    def trial_weights(self) -> dict[int, float]:
        """The normalised weight of each trial, by trial id, largest first."""
        total_weight = sum(member.weight for member in self.members)
        weights = dict.fromkeys((member.trial for member in self.members), 0.0)
        for member in self.members:
            weights[member.trial] += member.weight / total_weight
        return weights


class PlanRecord(BaseModel, frozen=True):
    """The first plan's decisions. A resumed run keeps them, so that its trials stay comparable."""

    settings: dict[str, JsonValue]  # the user's overrides, and those that the data requires
    single: bool  # whether `automed train` created the run
    notes: list[str]
    val_images: int
    folds: int | None = None
    resolution: int = 0
    epochs: float = 0
    trials: int = 0
    left_out: dict[str, str] = {}  # the reason for each excluded group of models
    most_patches: int | None = None  # the maximum patch count per image
    finish_seconds: float = 0  # reserved for the final fit, or for evaluating an ensemble


class RunResult(BaseModel, frozen=True):
    """The selected model, with its validation and test metrics."""

    scoring: int = 1  # the run's test evaluation count, including this one
    trial: int  # for an ensemble, the trial with the largest weight
    blend: EnsembleRecord | None = None
    calibration: Calibration | None = None  # an ensemble's is stored in its weights
    decision: list[float] | None = None  # class weights applied to probabilities before the argmax
    extra_epochs: float  # of the final fit; 0 if the trial's own weights were kept
    val: Scores
    test: Evaluation
    test_without_leaks: Evaluation | None = None  # if some but not all test images leaked
    seconds: float

    @property
    def trial_ids(self) -> set[int]:
        """The trials whose weights the model uses."""
        return set(self.blend.trial_weights) if self.blend else {self.trial}


class RunRecord(BaseModel):
    """The content of run.json."""

    format_version: int = 4
    created: datetime
    space: str
    family: str
    options: SearchConfig
    data: DataSummary
    preprocessing: Preprocessing
    search_val_images: int  # trials are ranked on a sample of a large validation split
    versions: dict[str, str]
    notes: list[str] = []  # the exclusions from the space, with reasons
    settled: PlanRecord | None = None
    effects: list[Effect] = []
    stage: Literal["trials", "finish"] | None = None  # the running or interrupted stage
    outcome: RunResult | None = None  # an extended run keeps it until a new model is better
    replaced: list[Scores] = []  # the `val` of earlier results, which identifies their bundles

    @property
    def is_finished(self) -> bool:
        """Whether the run has a result and no stage in progress."""
        return self.outcome is not None and self.stage is None

    @property
    def has_leak_list(self) -> bool:
        """Whether splits.csv marks the leaked images, as it does from format 3."""
        return self.format_version >= 3


def rank_trials(trials: list[TrialRecord], metric: Metric) -> list[TrialRecord]:
    """Sort best first. A pruned trial never outranks a complete one, and log-loss breaks ties."""

    def get_sort_key(trial: TrialRecord) -> tuple[float, ...]:
        state_rank = ("complete", "running", "pruned", "failed").index(trial.state)
        if trial.val is None:
            return state_rank, float("inf"), trial.trial
        return state_rank, -trial.val.get_objective_value(metric), trial.val.log_loss, trial.trial

    return sorted(trials, key=get_sort_key)
