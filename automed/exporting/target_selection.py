"""Selecting the models to export and their destinations.

This module does not import torch, so that invalid arguments are reported at once.
"""

import os
from dataclasses import dataclass

from automed.bundle import check_destination
from automed.core.errors import InputError, format_truncated_list
from automed.run_store.local_run import RunDirectory
from automed.run_store.schema import EnsembleRecord, TrialRecord
from automed.storage import Storage, open_storage


@dataclass(frozen=True)
class ExportTarget:
    """One bundle to write. If `ensemble` is set, `trial` is its member with the largest weight."""

    trial: TrialRecord
    destination: Storage
    ensemble: EnsembleRecord | None = None


def select_export_targets(
    run: RunDirectory,
    trial_selector: str | int,
    destination: str | os.PathLike[str] | None,
    top_count: int | None,
    overwrite: bool,
) -> list[ExportTarget]:
    """Return the bundles to write, best first, after checking that each destination is free.

    Args:
        trial_selector: "best", or a trial ID.
        destination: A directory or S3 URL; by default, the run's directory of bundles.
        top_count: With "best", the number of models to export, each to its own subdirectory.
        overwrite: Whether an existing bundle may be replaced.
    """
    parent_storage = open_storage(destination or run.bundles_location)
    result = run.read_record().outcome
    models: list[tuple[str, TrialRecord, EnsembleRecord | None]] = []
    if str(trial_selector) == "best" and result and result.blend:
        main_trial = next(trial for trial in run.read_trials() if trial.trial == result.trial)
        models.append(("best", main_trial, result.blend))
    if not models or top_count not in (None, 1):
        trials = _select_trials(run, str(trial_selector), top_count, ensemble_count=len(models))
        models += [(f"trial{trial.trial}", trial, None) for trial in trials]

    targets = []
    for rank, (name, trial, ensemble) in enumerate(models, start=1):
        if top_count:
            storage = parent_storage / f"rank{rank}-{name}"
        else:
            storage = parent_storage if destination else parent_storage / name
        check_destination(storage, overwrite)
        targets.append(ExportTarget(trial, storage, ensemble))
    return targets


def _select_trials(
    run: RunDirectory, trial_selector: str, top_count: int | None, ensemble_count: int
) -> list[TrialRecord]:
    """Return the selected trials. Ensembles take the first `ensemble_count` of the top ranks."""
    record, trials = run.read_record(), run.read_trials()
    if (result := record.outcome) and not result.blend:
        # The tested trial stays first: a later trial may outrank it without beating its final fit.
        trials.sort(key=lambda trial: trial.trial != result.trial)
    exportable_ids = [
        trial.trial
        for trial in trials
        if trial.state == "complete" and run.has_file(run.get_weights_file(record, trial))
    ]
    if not exportable_ids:
        raise InputError(
            f"The run {run.name} has no complete trial with weights. Wait for a trial to complete, "
            "continue a stopped run with `automed resume`, or select another run with --run."
        )
    hint = f"Trials with weights, best first: {format_truncated_list(exportable_ids, 10)}."

    if trial_selector == "best":
        max_count = len(exportable_ids) + ensemble_count
        if top_count is not None and not 1 <= top_count <= max_count:
            raise InputError(
                f"--top {top_count}: give 1 to {max_count}. {hint} A search with `--keep N` keeps "
                "the weights of N trials."
            )
        best_trials = trials[: (top_count or 1) - ensemble_count]
        missing_ids = [trial.trial for trial in best_trials if trial.trial not in exportable_ids]
        if missing_ids:
            raise InputError(
                f"The weights of trial {format_truncated_list(missing_ids)} are missing. {hint}"
            )
        return best_trials

    if top_count is not None:
        raise InputError("--top applies to `best`, not to a trial number. Omit one of the two.")
    trial = next((trial for trial in trials if str(trial.trial) == trial_selector), None)
    if trial is None:
        raise InputError(
            f"{run.name} has no trial '{trial_selector}'. Give `best` or a trial number. {hint}"
        )
    if trial.trial not in exportable_ids:
        state = "not among the --keep best trials" if trial.state == "complete" else trial.state
        raise InputError(f"Trial {trial_selector} is {state}, so it has no weights. {hint}")
    return [trial]
