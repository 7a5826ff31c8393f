"""The run summary that `search`, `show` and `runs` return. The field names are JSON keys."""

from datetime import datetime
from typing import Literal, get_args

from pydantic import BaseModel, JsonValue

from automed.core.config import Metric
from automed.data.summary import DataSummary
from automed.run_store.local_run import RunDirectory, RunState
from automed.run_store.schema import FitRecord, TrialRecord, TrialState
from automed.stats.metrics import Evaluation, Scores
from automed.stats.schema import Effect

# "interrupted" is not stored: it is a trial recorded as "running" in a run that has no writer.
ReportedState = Literal[TrialState, "interrupted"]


class TrialRow(BaseModel):
    """One trial in the summary table."""

    trial: int
    state: ReportedState
    params: dict[str, JsonValue]
    parameters: int
    macs: int
    resolution: int
    epochs: float
    seconds: float
    val: Scores | None
    fits: list[FitRecord]  # empty for a single fit; otherwise `val` is their mean
    error: str | None

    @classmethod
    def from_record(cls, trial: TrialRecord) -> "TrialRow":
        """Copy the fields of the same names from `trial`."""
        return cls.model_validate(trial, from_attributes=True)


class BestModelSummary(TrialRow):
    """The selected model.

    For an ensemble, size and metrics are the ensemble's, and the other fields are those of the
    trial with the largest weight.
    """

    blend: dict[int, float] | None = None  # the ensemble weight of each trial
    latency: float | None = None


class RunSummary(BaseModel):
    """A run's state, data, trials and result. `folder` is its path or URL."""

    run: str
    space: str
    state: RunState
    created: datetime
    seconds: float | None
    folder: str
    metric: Metric
    data: DataSummary
    notes: list[str]
    trials: dict[ReportedState, int]
    best: BestModelSummary | None  # its epochs and metrics include the final fit
    test: Evaluation | None
    test_without_leaks: Evaluation | None
    decision: list[float] | None  # class weights applied to probabilities before the argmax
    test_scorings: int
    effects: list[Effect]
    table: list[TrialRow]  # best first, with the metrics from before the final fit


def summarize_run(run: RunDirectory) -> RunSummary:
    """Read the current summary of `run`, which may be in progress."""
    state, record = run.get_state(), run.read_record()
    table = [TrialRow.from_record(trial) for trial in run.read_trials()]
    for row in table:
        if row.state == "running" and state != "running":
            row.state, row.error = "interrupted", "the run stopped before this trial ended"
            if state == "stopped" and record.settled:
                row.error += "; `automed resume` continues it"
    best = next((BestModelSummary(**dict(row)) for row in table if row.state == "complete"), None)
    if result := record.outcome:
        best = BestModelSummary(**dict(next(row for row in table if row.trial == result.trial)))
        best.val, best.epochs = result.val, best.epochs + result.extra_epochs
        if ensemble := result.blend:
            best.blend, best.latency = ensemble.trial_weights, ensemble.latency
            best.parameters, best.macs = ensemble.parameters, ensemble.macs
    return RunSummary(
        run=run.name,
        space=record.space,
        state=state,
        created=record.created,
        seconds=result.seconds if result else None,
        folder=run.location,
        metric=record.options.metric,
        data=record.data,
        notes=record.notes,
        trials={name: sum(row.state == name for row in table) for name in get_args(ReportedState)},
        best=best,
        test=result.test if result else None,
        test_without_leaks=result.test_without_leaks if result else None,
        decision=result.decision if result else None,
        test_scorings=result.scoring if result else 0,
        effects=record.effects,
        table=table,
    )
