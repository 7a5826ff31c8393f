"""The pipeline of every search: plan, open the run, run the trials, select a model, score it."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np

from automed.core.console import logger, redirect_library_output
from automed.core.errors import AutomedError, InputError
from automed.core.units import format_duration
from automed.core.versions import get_package_versions
from automed.data.dataset import Dataset
from automed.data.imaging.preprocessing import Preprocessing
from automed.data.summary_formatting import format_dataset_summary
from automed.data.validation import collect_warnings
from automed.execution.base import Executor
from automed.execution.factory import open_executor
from automed.reporting.command_builder import compute_run_effects
from automed.run_store.local_run import RunWriter
from automed.run_store.schema import PlanRecord, RunRecord
from automed.run_store.split_table import save_splits
from automed.space.data_constraints import create_flip_safe_space
from automed.space.file import Strategy
from automed.space.space import Space
from automed.storage.atomic_files import retry_with_backoff
from automed.training.image_dataset import ImageDataset
from automed.tuning.controller import SearchController
from automed.tuning.planning import PlanningContext
from automed.tuning.profiling import ExecutorProfiler
from automed.tuning.progress import ProgressReporter
from automed.tuning.request import RunRequest, report_resume_command
from automed.tuning.scoring import keep_previous_result, score_model
from automed.tuning.strategies.base import SearchSession, SearchStrategy
from automed.tuning.strategies.compare.strategy import CompareStrategy
from automed.tuning.strategies.portfolio.strategy import PortfolioStrategy
from automed.tuning.training_splits import SplitProvider

STRATEGIES: dict[Strategy, type[SearchStrategy]] = {
    "compare": CompareStrategy,
    "portfolio": PortfolioStrategy,
}
_SINGLE_TRIAL_STRATEGY: Strategy = "compare"  # of `automed train`, whatever its space specifies
_CHECK_IMAGE_COUNT = 32  # stored with the run, so that export needs neither source nor cache


def execute_request(request: RunRequest, default_seconds: float) -> str:
    """Run or resume a search, and return the run's name.

    `default_seconds` limits a single training that has neither a time limit nor an epoch count.
    """
    data, options = request.dataset.summary, request.options
    space = create_flip_safe_space(
        request.space_file, request.overrides, data, request.user_overrides
    )
    overrides, strategy_name = space.overrides, request.space_file.strategy
    if request.is_single_trial:
        space, strategy_name = space.restrict_to_initial_point(), _SINGLE_TRIAL_STRATEGY
        if not (options.seconds or space.initial_candidates[0].training_config.epochs):
            options = options.model_copy(update={"seconds": default_seconds})
    _check_batch_sizes(space, options.world_size or 1, data.splits["train"])
    request = replace(request, overrides=overrides, options=options)
    _log_request(request)
    with open_executor(options, request.address) as executor:
        request = replace(request, start_time=request.start_time + executor.startup_wait_seconds)
        context = PlanningContext(
            data=data,
            options=options,
            resources=executor.resources,
            profiler=ExecutorProfiler(executor),
            clock=time.time,
            deadline=request.start_time + (options.seconds or math.inf),
            resume_state=request.resume_state,
        )
        strategy = STRATEGIES[strategy_name].create(space, context, request.dataset, executor)
        return _run_search(request, strategy, executor)


def _run_search(request: RunRequest, strategy: SearchStrategy, executor: Executor) -> str:
    dataset, options, resume_state = request.dataset, request.options, request.resume_state
    if resume_state:
        preprocessing = resume_state.record.preprocessing
    else:
        dataset = strategy.assign_folds(dataset)
        size = min(dataset.summary.native_size, strategy.compute_stored_size())
        preprocessing = request.dataset.summary.create_preprocessing(size)
    pixel_file = dataset.get_pixel_file(preprocessing)
    plan_record = _finalize_plan(request, strategy)
    fold_options = options.model_copy(update={"folds": plan_record.folds or options.folds})
    splits = SplitProvider.from_dataset(dataset, pixel_file, fold_options, plan_record.val_images)

    val_images = splits.base_splits[0].val
    with _open_run(request, strategy, dataset, plan_record, preprocessing, val_images) as run:
        executor.log_file = run.log_file
        progress = ProgressReporter(strategy.registry, lambda: strategy.deadline - strategy.clock())
        strategy.session = SearchSession(run, dataset, splits, executor, progress.log_progress)
        controller = SearchController(strategy, progress.log_trial_change)
        if resume_state:
            controller.restore_trials(resume_state.trials, resume_state.tested_trial_ids)
        with progress.show_leaderboard():
            if strategy.context.has_trials_left:
                with closing(strategy.iterate_phases()) as phases:
                    for phase in phases:
                        controller.run_phase(phase)
                _end_trial_stage(run, strategy)
            if model := strategy.select_model():
                result = score_model(run, dataset, model, splits.get_images(dataset, "test"))
            else:
                result = keep_previous_result(run)
        controller.retention.finalize(options.keep, result.trial_ids)
    return run.name


def _finalize_plan(request: RunRequest, strategy: SearchStrategy) -> PlanRecord:
    plan_record = strategy.finalize_plan()
    if request.resume_state:
        return strategy.update_plan_record(request.resume_state.plan_record)
    notes = [*request.notes, *plan_record.notes]
    strategy.log_plan(notes)
    return plan_record.model_copy(
        update={
            "settings": dict(request.overrides),
            "single": request.is_single_trial,
            "notes": notes,
        }
    )


@contextmanager
def _open_run(
    request: RunRequest,
    strategy: SearchStrategy,
    dataset: Dataset,
    plan_record: PlanRecord,
    preprocessing: Preprocessing,
    val_images: ImageDataset,
) -> Iterator[RunWriter]:
    with ExitStack() as stack:
        if request.resume_state:
            run, record = request.resume_state.run, request.resume_state.record
            record.settled = plan_record
        else:
            new_run = request.store.create_run(request.run_name, request.space_file.name)
            stack.enter_context(report_resume_command(request.store, new_run.name, request.address))
            run = stack.enter_context(new_run.open_writer(is_new=True))
            run.space_file.write_text(request.space_file.text, encoding="utf-8")
            save_splits(run, dataset)
            check_images = val_images.sample_stratified(_CHECK_IMAGE_COUNT, seed=0)
            np.save(run.check_images_file, check_images.read_pixels())
            record = RunRecord(
                created=datetime.now(UTC),
                space=request.space_file.name,
                family=request.space_file.family,
                options=request.options,
                data=dataset.summary,
                preprocessing=preprocessing,
                search_val_images=len(val_images),
                versions=get_package_versions("ray", "optuna", "scikit-learn"),
                notes=plan_record.notes,
                settled=plan_record,
                stage="trials",
            )
        run.timer.start(request.start_time, lambda: strategy.deadline)
        retry_with_backoff(run.write_heartbeat, run.location)
        run.save_record(record)
        logger.info(f"Run: {run.location}")
        with redirect_library_output(run.log_file):
            yield run


def _end_trial_stage(run: RunWriter, strategy: SearchStrategy) -> None:
    """Store the omissions and the effects. Raise `AutomedError` if no trial completed."""
    record, trials = run.read_record(), strategy.registry.rank_trials()
    assert record.settled
    omissions, has_model = strategy.describe_omissions(), strategy.registry.count_trials("complete")
    record.notes = record.settled.notes + omissions
    record.effects = compute_run_effects(run, record, trials)
    record.stage = "finish" if has_model else "trials"
    run.save_record(record)
    if not trials:
        raise AutomedError(f"No trial could start. {' '.join(omissions)}")
    if not has_model:
        raise AutomedError(
            f"No trial completed. Trial {trials[0].trial}: {trials[0].error or trials[0].state}. "
            f"The details are in {run.get_file_location(run.log_file)}."
        )


def _check_batch_sizes(space: Space, world_size: int, train_image_count: int) -> None:
    configs = [c.training_config.scale_to_world_size(world_size) for c in space.boundary_candidates]
    batch_size = min(train_image_count, *(config.batch_size for config in configs))
    if world_size > 1 and batch_size < 2 * world_size:
        raise InputError(
            f"A batch of {batch_size} images gives fewer than two to each of {world_size} workers. "
            "Lower --workers, or raise --set batch_size."
        )


def _log_request(request: RunRequest) -> None:
    options, resume_state = request.options, request.resume_state
    if not resume_state:
        logger.info("\n".join(format_dataset_summary(request.dataset)))
        for warning in collect_warnings(request.dataset):
            logger.warning(warning)
        return
    pending_count = len(resume_state.pending_trials)
    parts = [
        f"{len(resume_state.trials) - pending_count} trials are kept, and {pending_count} restart"
    ]
    if options.trials is not None:
        parts.append(f"up to {max(0, options.trials - pending_count)} more follow")
    if options.seconds:
        parts.append(f"the time limit is {format_duration(options.seconds)}")
    logger.info(f"Resuming {resume_state.run.name}: {'; '.join(parts)}.")
