"""The job that runs one trial on a worker."""

import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from automed.core.errors import ServiceUnavailableError, describe_error
from automed.models.base import ModelConfig
from automed.models.network import Network
from automed.run_store.schema import FitRecord, ValidationRecord
from automed.stats.metrics import Probabilities, Scores, compute_scores
from automed.training.checkpoint import CheckpointManager, save_weights
from automed.training.config import TrainingConfig
from automed.training.context import WorkerContext
from automed.training.device import get_default_device, get_native_precisions
from automed.training.image_dataset import ImageDataset
from automed.training.inference import (
    DivergedError,
    calibrate_network,
    fit_temperature,
    predict_probabilities,
)
from automed.training.linear_probe import fit_linear_probe
from automed.training.loop import TrainingProgress, create_network, train_network
from automed.tuning.shared_backbone import fit_head_on_backbone
from automed.tuning.training_splits import TrainingSplit

_TIMED_PIXELS = 2**18  # in the batch that measures the prediction time

type _Validation = tuple[TrainingSplit, TrainingProgress, Probabilities, Network]


@dataclass(frozen=True)
class TrialOptions:
    """What a strategy needs from each of its trials."""

    keep_all_fits: bool  # save the weights of every fit, rather than of the first
    validate_in_fp32: bool  # at the last validation; otherwise in the faster training precision
    refit_probe: bool  # fit a linear probe again on the training and validation images
    always_record_curve: bool  # validate during training even if the trial is not prunable


@dataclass(frozen=True)
class TrialSpec:
    """The inputs of one trial. Durations count from its submission."""

    trial_id: int
    model: ModelConfig
    training_config: TrainingConfig
    class_count: int
    resolution: int
    training_splits: list[TrainingSplit] = field(repr=False)  # one for each fit
    options: TrialOptions
    validation_count: int  # in each fit
    final_step: int  # the `validation_step` of the last result
    seconds: float  # until training must end
    max_start_seconds: float  # a longer wait for a worker is added to `seconds`
    max_seconds: float  # the limit of that extension
    weights_files: list[Path]  # of the first fits
    checkpoint_managers: list[CheckpointManager]  # one for each fit


@dataclass(frozen=True)
class TrialResult:
    """A trial's event: a validation, or a failure if `validation` is None."""

    seconds: float  # since the job started
    validation_step: int = 0
    validation: ValidationRecord | None = None
    precision: str | None = None
    error: str | None = None
    error_traceback: str = ""
    is_final: bool = True
    fits: list[FitRecord] = field(default_factory=list)  # if there are several
    val_probabilities: list[Probabilities] = field(default_factory=list)  # by fit, when final
    predict_seconds: float = 0  # for one image


def run_trial(spec: TrialSpec, context: WorkerContext) -> Iterator[TrialResult]:
    """Train and validate every fit. An error becomes a result, so that the worker is reusable.

    The first fit represents the trial, because choosing the best fit would bias its metrics.
    """
    start_time = time.time()
    extension = max(0, context.queue_seconds - spec.max_start_seconds)
    is_too_late = extension and context.queue_seconds > spec.max_seconds
    if is_too_late and not spec.checkpoint_managers[0].load_checkpoint(context=context):
        yield TrialResult(seconds=0, error="no worker became available within --time")
        return
    deadline = start_time - context.queue_seconds + min(spec.seconds + extension, spec.max_seconds)
    run_fits = _fit_probe if spec.model.is_probe else _train_fits
    weights_count = 1 if spec.model.is_probe else len(spec.weights_files)
    fits: list[FitRecord] = []
    val_probabilities = []
    try:
        for split, progress, probabilities, network in run_fits(spec, deadline, context):
            scores = compute_scores(split.val.labels, probabilities)
            record = ValidationRecord(
                epochs=progress.epochs, train_loss=progress.loss, scores=scores
            )
            if progress.number < spec.validation_count:
                seconds = time.time() - start_time
                yield TrialResult(
                    seconds, progress.number, record, progress.precision, is_final=False
                )
                continue
            if len(fits) < weights_count:
                save_weights(network, spec.weights_files[len(fits)], context)
            fits.append(FitRecord(seed=split.seed, fold=split.fold, **dict(record)))
            val_probabilities.append(probabilities)
        yield TrialResult(
            seconds=time.time() - start_time,
            validation_step=spec.final_step,
            validation=_average_fits(fits),
            precision=progress.precision,
            fits=fits if len(fits) > 1 else [],
            val_probabilities=val_probabilities,
            predict_seconds=_measure_predict_seconds(network, split.val, context),
        )
    except ServiceUnavailableError:
        raise
    except get_reportable_errors(context, Exception) as error:
        seconds, details = time.time() - start_time, traceback.format_exc()
        yield TrialResult(seconds, error=describe_error(error), error_traceback=details)


def get_reportable_errors(
    context: WorkerContext, *error_types: type[Exception]
) -> tuple[type[Exception], ...]:
    """Return the errors that a job may catch. With several ranks, only those that all raise."""
    return (DivergedError,) if context.distributed.world_size > 1 else (DivergedError, *error_types)


def _create_network(spec: TrialSpec, split: TrainingSplit, context: WorkerContext) -> Network:
    arguments = (spec.model, spec.class_count, spec.resolution, get_default_device(), split.seed)
    return create_network(*arguments, load_weights=not split.backbone, context=context)


def _train_fits(spec: TrialSpec, deadline: float, context: WorkerContext) -> Iterator[_Validation]:
    for index, split in enumerate(spec.training_splits):
        now = time.time()
        fit_deadline = now + (deadline - now) / (len(spec.training_splits) - index)
        network = _create_network(spec, split, context)
        if split.backbone:
            balance = spec.training_config.class_balance
            probabilities = fit_head_on_backbone(network, split, balance, context)
            yield split, split.backbone.progress, probabilities, network
            continue
        for progress in train_network(
            network,
            spec.training_config,
            split.train,
            seed=split.seed,
            report_count=spec.validation_count,
            deadline=fit_deadline,
            val=split.val,
            checkpoint_manager=spec.checkpoint_managers[index],
            context=context,
        ):
            uses_fp32 = spec.options.validate_in_fp32 and progress.number == spec.validation_count
            precision = "fp32" if uses_fp32 else progress.precision
            probabilities = calibrate_network(network, split.val, precision, context=context)
            yield split, progress, probabilities, network


def _fit_probe(spec: TrialSpec, deadline: float, context: WorkerContext) -> Iterator[_Validation]:
    splits, config = spec.training_splits, spec.training_config
    network = _create_network(spec, splits[0], context)
    fastest = get_native_precisions(network.mean.device)[-1]
    precision = config.precision or ("fp32" if spec.options.validate_in_fp32 else fastest)
    pairs, refit = [(split.train, split.val) for split in splits], spec.options.refit_probe
    probe = fit_linear_probe(
        network, pairs, config.class_balance, precision, deadline, refit=refit, context=context
    )
    labels = np.concatenate([split.val.labels for split in splits])
    probabilities = fit_temperature(network, torch.cat(probe.logits), labels)
    offsets = np.cumsum([len(split.val) for split in splits])[:-1]
    progress = TrainingProgress(spec.validation_count, probe.epochs, probe.loss, precision)
    for split, split_probabilities in zip(splits, np.split(probabilities, offsets), strict=True):
        yield split, progress, split_probabilities, network


def _measure_predict_seconds(
    network: Network, images: ImageDataset, context: WorkerContext
) -> float:
    image_count = min(len(images), max(4, _TIMED_PIXELS // network.resolution**2))
    batch, timestamps = images.select_subset(np.arange(image_count)), [time.perf_counter()]
    for _ in range(2):  # the first pass includes kernel selection
        predict_probabilities(network, batch, context=context)
        timestamps.append(time.perf_counter())
    return float(np.diff(timestamps).min() / image_count)


def _average_fits(fits: list[FitRecord]) -> ValidationRecord:
    columns = {name: [getattr(fit.scores, name) for fit in fits] for name in Scores.model_fields}
    means = {name: None if None in values else fmean(values) for name, values in columns.items()}
    return ValidationRecord(
        epochs=fmean(fit.epochs for fit in fits),
        train_loss=fmean(fit.train_loss for fit in fits),
        scores=Scores.model_validate(means),
    )
