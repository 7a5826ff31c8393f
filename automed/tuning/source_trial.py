"""The configuration that `automed train --from` trains. This module does not import torch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from automed.core.console import logger
from automed.core.errors import InputError, format_truncated_list
from automed.reporting.run_properties import has_comparable_trials
from automed.run_store.local_run import RunDirectory
from automed.run_store.schema import RunRecord
from automed.run_store.store import RunStore
from automed.space.distributions import Parameters, collect_keys
from automed.space.file import SpaceFile, read_space, validate_scalar_values

# A trial stores the values that were derived for its model and machine, so they are derived again.
_DERIVED_SETTINGS = {"lr", "block_lr_scale", "freeze_norms", "precision", "pretrained"}


@dataclass(frozen=True)
class SourceTrial:
    """A trial of another run. `settings` pin `space_file` to its configuration."""

    run: RunDirectory
    record: RunRecord
    space_file: SpaceFile
    settings: Parameters
    ancestors: tuple[RunDirectory, ...] = ()  # by `train --from`, nearest first


def read_source_trial(
    store: RunStore, run_and_trial: str, overrides: Parameters, has_time_limit: bool
) -> SourceTrial:
    """Read `RUN[:TRIAL]` and apply `overrides`. The default trial is the best completed one."""
    name, _, trial_text = run_and_trial.partition(":")
    run = store.find_run(name or None)
    record, trials = run.read_record(), run.read_trials()
    if trial_text in ("", "best"):
        complete = [trial for trial in trials if trial.state == "complete"]
        # A linear probe gains nothing from more time.
        trial = min(complete, key=lambda trial: trial.model.get("mode") == "probe", default=None)
    else:
        trial = next((trial for trial in trials if str(trial.trial) == trial_text), None)
    if trial is None:
        trial_ids = format_truncated_list(sorted(trial.trial for trial in trials), 20) or "none"
        raise InputError(
            f"--from {run_and_trial}: {run.name} has no {'such' if trial_text else 'complete'} "
            f"trial. Write RUN or RUN:TRIAL. Its trials: {trial_ids}."
        )
    space_file = replace(read_space(run.fetch_file(run.space_file)), name=record.space)
    stored = trial.model | trial.recipe
    trial_settings = {key: stored[key] for key in stored if key not in _DERIVED_SETTINGS}
    if trial.launch and "batch_size" not in trial.launch.recipe:  # derived from the world size
        del trial_settings["batch_size"]
        trial_settings["lr_scale"] = trial.launch.recipe.get("lr_scale", 1.0)
    if not has_comparable_trials(record) and trial.epochs:  # its configured epochs are a limit
        trial_settings["epochs"] = trial.epochs
    settings = record.options.overrides | trial_settings
    preset = space_file.presets.get(str(overrides.get("preset")))
    preset_keys = collect_keys(preset.settings) if preset else set()
    inherited = {key: settings[key] for key in settings if key not in preset_keys} | trial.params
    if has_time_limit:
        inherited.pop("epochs", None)
    final_settings = validate_scalar_values(inherited, run.name) | overrides
    ancestors = tuple(iterate_ancestors(store, record))
    return SourceTrial(run, record, space_file, final_settings, ancestors)


def iterate_ancestors(store: RunStore, record: RunRecord) -> Iterator[RunDirectory]:
    """Yield the runs that `record` descends from by `train --from`, nearest first."""
    while name := record.data.source_run:
        ancestor = store.find_run(name) if store.has_run(name) else None
        if ancestor is None or ancestor.read_record().created >= record.created:  # a reused name
            logger.warning(
                f"The earlier run {name} is no longer in {store}. Images that only that run had "
                "count as new, and may change their split."
            )
            return
        yield ancestor
        record = ancestor.read_record()
