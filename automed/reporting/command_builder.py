"""Shell commands that reproduce a run, or that follow up on its results."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from automed.core.config import SearchConfig, format_cli_arguments
from automed.run_store.local_run import RunDirectory
from automed.run_store.schema import RunRecord, TrialRecord
from automed.run_store.store import DEFAULT_STORAGE
from automed.space.file import list_built_in_spaces, read_space
from automed.stats.effects import estimate_effects
from automed.stats.factors import find_factors
from automed.stats.schema import Effect

# Of a follow-up search, which varies one setting.
_FOLLOW_UP_FOLD_COUNT = 5
_FOLLOW_UP_RANGE_TRIAL_COUNT = 12
_FOLLOW_UP_CHOICE_TRIAL_COUNT = 100  # an upper bound: the search ends after the last value

# The options that `train --from` does not inherit from its source run.
_NON_INHERITED_OPTIONS = {"time", "repeats", "folds", "workers", "gpus"}


def build_run_command(run: RunDirectory, record: RunRecord) -> str:
    """Return the `search` or `train` command that has the run's space, data and options."""
    return shlex.join([*_build_base_arguments(run, record), *record.options.to_cli_arguments()])


def build_reproduction_command(run: RunDirectory, record: RunRecord) -> str:
    """Return the command that repeats the run on the same splits.

    Splits that were inherited from another run can be reproduced only with `train --from`.
    """
    options = record.options
    if not record.data.splits_from and options.effective_split_seed == options.seed:
        return build_run_command(run, record)
    arguments = options.to_cli_arguments(_NON_INHERITED_OPTIONS)
    if options.seconds and (epochs := options.overrides.get("epochs")):
        arguments += ["--set", f"epochs={epochs}"]  # with --time, --from does not inherit epochs
    return build_storage_command(run, "train", "--from", run.name, *arguments)


def build_storage_command(run: RunDirectory, *arguments: str) -> str:
    """Return `automed ARGUMENTS`, with `--storage` unless `run` is in the default storage."""
    storage = run.location[: -len(run.name) - 1]
    is_default = storage == str(Path(DEFAULT_STORAGE).absolute())
    return shlex.join(["automed", *arguments, *([] if is_default else ["--storage", storage])])


def compute_run_effects(
    run: RunDirectory, record: RunRecord, trials: Sequence[TrialRecord]
) -> list[Effect]:
    """Estimate the effect of each searched setting from `trials`, which are ordered best first.

    An inconclusive effect gets the command of a follow-up search, which varies only its setting,
    with more seeds or folds.
    """
    has_shared_backbone = bool(record.settled and record.settled.most_patches)
    effects = estimate_effects(trials, record.options.metric, has_shared_backbone)
    if all(effect.winner for effect in effects):
        return effects
    base_arguments = _build_base_arguments(run, record)
    range_keys = {factor.key for factor in find_factors(trials) if factor.is_range}

    def add_command(effect: Effect) -> Effect:
        best_trial = next(trial for trial in trials if effect.setting in trial.params)
        options = _create_follow_up_options(
            record.options, effect, best_trial, is_range=effect.setting in range_keys
        )
        command = shlex.join([*base_arguments, *options.to_cli_arguments()])
        return effect.model_copy(update={"command": command})

    return [effect if effect.winner else add_command(effect) for effect in effects]


def _create_follow_up_options(
    options: SearchConfig, effect: Effect, best_trial: TrialRecord, is_range: bool
) -> SearchConfig:
    """Return `options` with all settings but that of `effect` fixed to those of `best_trial`."""
    epochs = best_trial.recipe.get("epochs")
    settings = {
        "epochs": float(f"{epochs:.3g}") if isinstance(epochs, float) else epochs,
        "resolution": best_trial.recipe.get("resolution"),
        **best_trial.params,
    }
    settings.pop(effect.setting, None)
    min_repeats, folds = options.repeats, options.folds
    if effect.needs_more_images:
        folds = folds or _FOLLOW_UP_FOLD_COUNT
    else:
        min_repeats += 1
    return options.model_copy(
        update={
            "overrides": options.overrides | settings,
            "repeats": max(effect.repeats, min_repeats),
            "folds": folds,
            "trials": _FOLLOW_UP_RANGE_TRIAL_COUNT if is_range else _FOLLOW_UP_CHOICE_TRIAL_COUNT,
            "seconds": None,
        }
    )


def _build_base_arguments(run: RunDirectory, record: RunRecord) -> list[str]:
    """Return the command up to its search options: the subcommand, the space and the data."""
    subcommand = "train" if record.settled and record.settled.single else "search"
    source_options = record.data.reading.model_dump(exclude_defaults=True)
    if window := record.data.reading.window:
        source_options["window"] = f"{window.centre:g},{window.width:g}"
    values = {"space": _get_space_argument(run, record), "data": record.data.source}
    return ["automed", subcommand, *format_cli_arguments(values | source_options)]


def _get_space_argument(run: RunDirectory, record: RunRecord) -> str:
    """Return the built-in space's name if the run used it, and otherwise the run's space file."""
    if record.space in list_built_in_spaces():
        stored_space = read_space(run.fetch_file(run.space_file))
        if stored_space.has_same_definition(read_space(record.space)):
            return record.space
    is_remote = "://" in run.location  # --space takes no URL
    return f"{record.space}.yaml" if is_remote else str(run.space_file)
