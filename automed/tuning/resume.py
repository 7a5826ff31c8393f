"""The request that resumes or extends a stored run. This module does not import torch."""

from dataclasses import replace
from os import PathLike
from typing import Any

from automed.core.config import SearchConfig
from automed.core.errors import InputError
from automed.data.readers import read_source
from automed.run_store.local_run import RunWriter
from automed.run_store.schema import RunRecord
from automed.run_store.split_table import load_run_dataset
from automed.run_store.store import RunStore
from automed.space.file import read_space, validate_scalar_values
from automed.tuning.request import ResumeState, RunRequest

_RESTART_SECONDS = 20  # added to the remaining --time, for starting up again


def check_resumable(record: RunRecord, run_name: str, trial_count: int | None) -> None:
    """Raise `InputError` if the run cannot be resumed with `trial_count` more trials."""
    if record.settled is None:
        raise InputError(
            f"The run {run_name} has format {record.format_version}, which stores too little "
            f"to resume. `automed train --from {run_name}` trains its best trial again."
        )
    if record.settled.single and trial_count:
        raise InputError(f"--trials: {run_name} trains one configuration. Give --time, or neither.")


def create_resume_request(
    run: RunWriter,
    store: RunStore,
    user_options: dict[str, Any],
    source: str | PathLike[str] | None,
    images: str | PathLike[str] | None,
    address: str | None,
    start_time: float,
) -> RunRequest:
    """Override the stored options with `user_options`, whose time and trials are increments."""
    record, trials = run.read_record(), run.read_trials()
    assert record.settled
    stored, heartbeat = record.options, run.timer.previous_heartbeat
    ended_count = sum(trial.state != "running" for trial in trials)
    seconds, trial_count = user_options.get("seconds"), user_options.get("trials")
    if trial_count:
        trial_count += len(trials) - ended_count
    if not record.is_finished:
        if stored.seconds and not (seconds or trial_count):
            seconds = (heartbeat.seconds_left or 0) + _RESTART_SECONDS
        if stored.trials and not trial_count:
            trial_count = max(0, stored.trials - ended_count)
    if user_options.keys() & {"workers", "gpus"}:
        user_options = {"workers": None, "gpus": None} | user_options
    options = SearchConfig(
        **dict(stored) | user_options | {"seconds": seconds, "trials": trial_count}
    )

    has_new_budget = bool(user_options.keys() & {"seconds", "trials"})
    totals = {"seconds": stored.seconds, "trials": stored.trials}
    if has_new_budget:
        record.stage = "trials"
        totals["seconds"] = seconds and heartbeat.seconds + seconds
        totals["trials"] = None if trial_count is None else ended_count + trial_count
    record.options = options.model_copy(update=totals)

    source_options = record.data.reading.apply_overrides({"images": images})
    source_index = read_source(source or record.data.source, source_options)
    dataset = load_run_dataset(
        run, source_index, "Restore it, give a copy with --data, or search again."
    )
    record.data = dataset.summary
    settings = validate_scalar_values(record.settled.settings, run.name)
    return RunRequest(
        space_file=replace(read_space(run.space_file), name=record.space),
        overrides=settings,
        user_overrides=settings,
        dataset=dataset,
        options=options,
        store=store,
        run_name=run.name,
        address=address,
        start_time=start_time + source_index.download_seconds,
        is_single_trial=record.settled.single,
        resume_state=ResumeState(run, record, record.settled, trials, has_new_budget),
    )
