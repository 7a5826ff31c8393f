"""The data and the options that `train --from` takes from its source run."""

from collections.abc import Mapping
from os import PathLike
from os.path import dirname
from typing import Any, NamedTuple

from automed.core.config import SearchConfig
from automed.core.errors import InputError
from automed.data.classes import normalize_text
from automed.data.dataset import Dataset, build_dataset
from automed.data.options import InapplicableOptionError, SourceOptions
from automed.data.readers import normalize_source_name, read_source
from automed.data.source_index import SourceIndex
from automed.run_store.inherited_splits import inherit_splits
from automed.tuning.source_trial import SourceTrial


class InheritedData(NamedTuple):
    """A dataset with the source run's splits, and notes on the options that did not apply."""

    dataset: Dataset
    notes: list[str]
    download_seconds: float


def load_inherited_data(
    source_trial: SourceTrial,
    source: str | PathLike[str],
    source_keywords: Mapping[str, Any],
    options: SearchConfig,
) -> InheritedData:
    """Read `source` with `source_keywords`, and with the run's other options where they apply."""
    explicit = SourceOptions().apply_overrides(source_keywords)
    name = normalize_source_name(source)
    effective, notes = source_trial.record.data.reading.apply_overrides(source_keywords), []
    try:
        while True:
            try:
                source_index = read_source(source, effective)
                inherits_images = effective.images and not explicit.images
                if inherits_images and _has_own_images(source_trial, source_index):
                    raise InapplicableOptionError("The table has its own images.", "images")
                dataset = build_dataset(source_index, options.effective_split_seed, options.folds)
                break
            except InapplicableOptionError as error:
                if getattr(explicit, error.option) or not getattr(effective, error.option):
                    raise
                option = _format_option(source_trial, error.option)
                # The option applied to this source before, so the data has changed.
                if name == source_trial.record.data.source:
                    raise InputError(f"{error} {option} is inherited by --from.") from None
                effective = effective.model_copy(update={error.option: None})
                notes.append(f"{option} is not used: it does not apply to {name}.")
        dataset, split_notes = inherit_splits(
            source_trial.run, dataset, options.effective_split_seed, source_trial.ancestors
        )
    except InputError as error:
        raise InputError("\n".join([str(error), *notes])) from None
    return InheritedData(dataset, notes + split_notes, source_index.download_seconds)


def drop_inapplicable_targets(
    source_trial: SourceTrial,
    options: SearchConfig,
    classes: list[str],
    user_options: Mapping[str, object],
) -> tuple[SearchConfig, list[str]]:
    """Remove an inherited `positive` or `sensitivity` that `classes` cannot have.

    `user_options` holds the value that the user gave for each of the two, or None.
    """
    reasons = {}
    inherited = options.positive if user_options["positive"] is None else None
    if inherited is not None and normalize_text(inherited) not in map(normalize_text, classes):
        reasons["positive"] = "the data has no such class"
    if options.sensitivity and user_options["sensitivity"] is None:
        if reasons:
            reasons["sensitivity"] = "it needs --positive"
        elif len(classes) != 2:
            reasons["sensitivity"] = f"it needs two classes, and the data has {len(classes)}"
    elif options.sensitivity and reasons:
        raise InputError(
            f"--sensitivity needs --positive CLASS: the data has no class '{options.positive}', "
            f"the positive class of {source_trial.run.name}."
        )
    notes = [
        f"{_format_option(source_trial, key)} is not used: {text}." for key, text in reasons.items()
    ]
    return options.model_copy(update=dict.fromkeys(reasons)), notes


def _has_own_images(source_trial: SourceTrial, source_index: SourceIndex) -> bool:
    """Return whether a table in another directory than the run's has most of its images there.

    `source_index` was read with the run's --images, which may hold other images of the same names.
    """
    if dirname(source_index.source) == dirname(source_trial.record.data.source):
        return False
    local_options = source_index.options.model_copy(update={"images": None})
    try:
        local_index = read_source(source_index.source, local_options)
    except InputError:
        return False
    missing_count = sum(image.kind == "missing" for image in local_index.invalid_images)
    local_images = [record.image for record in local_index.records]
    is_different = local_images != [record.image for record in source_index.records]
    return is_different and len(local_images) > missing_count


def _format_option(source_trial: SourceTrial, option: str) -> str:
    value = (dict(source_trial.record.data.reading) | dict(source_trial.record.options))[option]
    text = "{:g},{:g}".format(*value) if option == "window" else value
    return f"--{option.replace('_', '-')} {text} of {source_trial.run.name}"
