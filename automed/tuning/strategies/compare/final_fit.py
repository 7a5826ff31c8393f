"""The final fit: training the best trial further for the remaining time."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from automed.core.config import Metric
from automed.core.errors import WorkerDiedError, describe_error
from automed.execution.base import RetryPolicy
from automed.models.base import ModelConfig
from automed.models.network import Network
from automed.run_store.schema import TrialRecord
from automed.space.space import Candidate
from automed.stats.bootstrap import GroupedPredictions, get_objective_values
from automed.stats.calibration import apply_calibration
from automed.stats.metrics import Probabilities
from automed.stats.thresholds import fit_postprocessing
from automed.training.checkpoint import CheckpointManager, load_weights, save_weights
from automed.training.config import TrainingConfig
from automed.training.context import WorkerContext
from automed.training.device import get_default_device
from automed.training.image_dataset import ImageDataset
from automed.training.inference import calibrate_network, predict_probabilities
from automed.training.loop import move_to_device, train_network
from automed.tuning.progress import ProgressMessage
from automed.tuning.scoring import (
    SelectedModel,
    get_next_evaluation_number,
    is_better_than_previous,
)
from automed.tuning.strategies.base import SearchSession
from automed.tuning.strategies.compare.plan import ComparePlan
from automed.tuning.training_splits import RESAMPLE_COUNT, TrainingSplit
from automed.tuning.worker import get_reportable_errors

_PROGRESS_MESSAGE_COUNT = 4


@dataclass(frozen=True)
class ModelArtifact:
    """A network whose weights are stored in the run."""

    model: ModelConfig
    class_count: int
    resolution: int
    weights_file: Path

    def load_network(self, context: WorkerContext) -> Network:
        """Return the network on this worker's device, in evaluation mode."""
        network = Network(self.model, self.class_count, self.resolution)
        load_weights(network, self.weights_file, context)
        return move_to_device(network.eval(), get_default_device())

    def predict_images(self, images: ImageDataset, context: WorkerContext) -> Probabilities:
        """Return the network's class probabilities."""
        return predict_probabilities(self.load_network(context), images, context=context)


@dataclass(frozen=True)
class FinalFitAccepted:
    """The last event of a `FinalFitJob` whose result replaces the initial model."""

    model: ModelArtifact
    epochs: float


@dataclass(frozen=True)
class FinalFitJob:
    """Trains `initial_model` further, and discards a result that is significantly worse."""

    initial_model: ModelArtifact
    training_config: TrainingConfig
    split: TrainingSplit
    metric: Metric
    seconds: float  # from the submission
    checkpoint_manager: CheckpointManager
    weights_file: Path

    def __call__(self, context: WorkerContext) -> Iterator[ProgressMessage | FinalFitAccepted]:
        deadline = time.time() - context.queue_seconds + self.seconds
        network, val = self.initial_model.load_network(context), self.split.val
        before = predict_probabilities(network, val, context=context)
        try:
            for progress in train_network(
                network,
                self.training_config,
                self.split.train,
                seed=self.split.seed,
                report_count=_PROGRESS_MESSAGE_COUNT,
                deadline=deadline,
                val=val,
                warm_start=True,
                checkpoint_manager=self.checkpoint_manager,
                context=context,
            ):
                yield ProgressMessage(
                    f"{progress.epochs:.3g} more epochs, training loss {progress.loss:.3f}"
                )
            after = calibrate_network(network, val, context=context)
            if not is_significantly_worse(val.labels, after, before, self.metric):
                save_weights(network, self.weights_file, context)
                model = replace(self.initial_model, weights_file=self.weights_file)
                yield FinalFitAccepted(model, float(progress.epochs))
                return
            problem = "was worse on validation"
        except get_reportable_errors(context, RuntimeError, MemoryError) as error:
            problem = f"failed ({describe_error(error)})"
        yield ProgressMessage(f"The final fit {problem}, so the previous weights are kept")


def is_significantly_worse(
    labels: np.ndarray, new: Probabilities, old: Probabilities, metric: Metric
) -> bool:
    """Return whether `new` trails `old` by more than two standard errors of a paired bootstrap.

    The best trial's score is the maximum of several noisy scores, so a small drop is expected.
    """
    pair = [GroupedPredictions.from_arrays(labels, probabilities) for probabilities in (new, old)]
    observed = [get_objective_values(each.compute_metrics(), metric) for each in pair]
    resampled = [
        get_objective_values(each.bootstrap_metrics(RESAMPLE_COUNT), metric) for each in pair
    ]
    return bool(observed[0] - observed[1] < -2 * (resampled[0] - resampled[1]).std())


def finalize_best_trial(
    session: SearchSession, plan: ComparePlan, trial: TrialRecord, candidate: Candidate
) -> SelectedModel | None:
    """Train and calibrate the best trial. Return None if the run's previous model is as good."""
    dataset, record = session.dataset, session.run.read_record()
    weights_file = session.run.get_weights_file(record, trial)
    model = ModelArtifact(candidate.model, len(dataset.classes), trial.resolution, weights_file)
    extra_epochs = 0.0
    if accepted := _run_final_fit(session, plan, trial, candidate, model):
        model, extra_epochs = accepted.model, accepted.epochs

    def predict(images: ImageDataset) -> Probabilities:
        return session.executor.call_function(partial(model.predict_images, images))

    val = session.splits.get_images(dataset, "val")
    probabilities = predict(val)
    postprocessing = fit_postprocessing(record.options, dataset.classes, val.labels, probabilities)
    if record.outcome and record.outcome.trial == trial.trial:
        if not extra_epochs:
            return None
        extra_epochs += record.outcome.extra_epochs
    elif not is_better_than_previous(record, postprocessing.val):
        return None
    return SelectedModel(
        trial_id=trial.trial,
        predict=lambda images: apply_calibration(predict(images), postprocessing.calibration),
        val_rows=val.rows,
        val_probabilities=apply_calibration(probabilities, postprocessing.calibration),
        decision=postprocessing.decision,
        calibration=postprocessing.calibration,
        extra_epochs=extra_epochs,
    )


def _run_final_fit(
    session: SearchSession,
    plan: ComparePlan,
    trial: TrialRecord,
    candidate: Candidate,
    model: ModelArtifact,
) -> FinalFitAccepted | None:
    if not plan.final_fit_seconds or candidate.model.is_probe:
        return None
    run, executor, options = session.run, session.executor, plan.context.options
    number = get_next_evaluation_number(run.read_record())
    checkpoint_file = run.get_checkpoint_file(f"final-{number}", trial.trial)
    split = session.splits.get_splits(candidate.training_config)[0]
    seconds = plan.compute_training_deadline(candidate) - plan.context.clock()
    workers = executor.resources.allocate_exclusive(
        candidate.training_config, len(split.train), seconds, executor.list_live_nodes()
    )
    # Much less time than the trial had is too little to warm up and anneal again.
    min_seconds = min(trial.seconds / plan.fit_count, plan.final_fit_seconds) / 2
    if seconds - workers.startup_seconds <= min_seconds and not checkpoint_file.exists():
        return None
    session.log_progress(f"Training trial {trial.trial}, the best on validation, further")
    plan = replace(plan, cost_model=replace(plan.cost_model, workers=workers))
    config = plan.resolve_training_config(candidate)
    job = FinalFitJob(
        initial_model=model,
        training_config=config.model_copy(update={"epochs": plan.max_epochs}),
        split=replace(split, seed=split.seed + options.repeats + number - 1),  # an unused seed
        metric=options.metric,
        seconds=seconds,
        checkpoint_manager=CheckpointManager.from_file(checkpoint_file, save_at_end=True),
        weights_file=run.get_final_weights_file(number),
    )
    accepted = None
    try:
        for event in executor.run_job(
            job, workers, f"{run.name}-final", RetryPolicy([checkpoint_file])
        ):
            if isinstance(event, ProgressMessage):
                session.log_progress(event.text)
            else:
                accepted = event
    except WorkerDiedError as error:
        session.log_progress(f"The final fit failed: {error}")
    return accepted
