"""The commands that train models."""

from typing import Annotated

from typer import Context, Option

import automed
from automed.api.training import DEFAULT_KEEP, DEFAULT_SPACE
from automed.cli.options import (
    DATA_OPTION,
    PROCESS_START_TIME,
    SPACE_OPTION,
    AddressOption,
    FoldsOption,
    GpusOption,
    GroupOption,
    GroupPatternOption,
    ImageColumnOption,
    ImagesOption,
    JsonOption,
    LabelOption,
    OverridesOption,
    PositiveOption,
    RepeatsOption,
    RunArgument,
    RunNameOption,
    SensitivityOption,
    SkipBadOption,
    StorageOption,
    WindowOption,
    WorkersOption,
    get_source_keywords,
    print_run_summary,
)


def search(
    context: Context,
    space: Annotated[str, SPACE_OPTION] = DEFAULT_SPACE,
    data: Annotated[str, DATA_OPTION] = "demo",
    time: Annotated[
        str | None,
        Option(metavar="5m", help="Time budget of the command. [default: 10m; none with --trials]"),
    ] = None,
    trials: Annotated[int | None, Option(metavar="N", help="Maximum number of trials.")] = None,
    name: RunNameOption = None,
    seed: Annotated[
        int, Option(metavar="N", help="Seed for splits, trial proposals and training.")
    ] = 0,
    assignments: OverridesOption = None,
    repeats: RepeatsOption = 1,
    folds: FoldsOption = None,
    positive: PositiveOption = None,
    sensitivity: SensitivityOption = None,
    metric: Annotated[
        str,
        Option(
            metavar="NAME",
            help="Validation metric: auc, accuracy, balanced_accuracy, f1 or log_loss.",
        ),
    ] = "auc",
    max_params: Annotated[
        str | None, Option(metavar="5M", help="Maximum parameter count of a model.")
    ] = None,
    max_macs: Annotated[
        str | None, Option(metavar="600M", help="Maximum multiply-accumulate operations per image.")
    ] = None,
    max_latency: Annotated[
        str | None,
        Option(
            metavar="20ms", help="Maximum latency of the exported model for one image on one core."
        ),
    ] = None,
    keep: Annotated[
        int, Option(metavar="N", help="Number of top trials whose weights are retained.")
    ] = DEFAULT_KEEP,
    workers: WorkersOption = None,
    gpus: GpusOption = None,
    address: AddressOption = None,
    images: ImagesOption = None,
    image_column: ImageColumnOption = None,
    label: LabelOption = None,
    group: GroupOption = None,
    group_pattern: GroupPatternOption = None,
    window: WindowOption = None,
    skip_bad: SkipBadOption = False,
    storage: StorageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Search a space for the best model on your images, and evaluate that model."""
    from automed.space.file import parse_assignments

    summary = automed.search(
        space,
        data,
        time=time,
        trials=trials,
        name=name,
        seed=seed,
        set=parse_assignments(assignments or []),
        metric=metric,
        repeats=repeats,
        folds=folds,
        positive=positive,
        sensitivity=sensitivity,
        max_params=max_params,
        max_macs=max_macs,
        max_latency=max_latency,
        keep=keep,
        workers=workers,
        gpus=gpus,
        address=address,
        storage=storage,
        started=PROCESS_START_TIME,
        **get_source_keywords(context),
    )
    print_run_summary(as_json, summary)


def train(
    context: Context,
    space: Annotated[str | None, SPACE_OPTION] = None,
    from_run: Annotated[
        str | None,
        Option(
            "--from", metavar="RUN[:TRIAL]", help="Retrain a trial of a run, by default its best."
        ),
    ] = None,
    data: Annotated[str | None, DATA_OPTION] = None,
    time: Annotated[
        str | None,
        Option(
            metavar="5m", help="Time budget of the command. [default: 10m; none with epochs set]"
        ),
    ] = None,
    name: RunNameOption = None,
    seed: Annotated[
        int | None, Option(metavar="N", help="Random seed. [default: 0, or that of --from]")
    ] = None,
    assignments: OverridesOption = None,
    repeats: RepeatsOption = 1,
    folds: FoldsOption = None,
    positive: PositiveOption = None,
    sensitivity: SensitivityOption = None,
    metric: Annotated[
        str | None,
        Option(metavar="NAME", help="Validation metric. [default: auc, or that of --from]"),
    ] = None,
    workers: WorkersOption = None,
    gpus: GpusOption = None,
    address: AddressOption = None,
    images: ImagesOption = None,
    image_column: ImageColumnOption = None,
    label: LabelOption = None,
    group: GroupOption = None,
    group_pattern: GroupPatternOption = None,
    window: WindowOption = None,
    skip_bad: SkipBadOption = False,
    storage: StorageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Train and evaluate one configuration."""
    from automed.space.file import parse_assignments

    summary = automed.train(
        space,
        data,
        from_run=from_run,
        time=time,
        name=name,
        seed=seed,
        set=parse_assignments(assignments or []),
        metric=metric,
        repeats=repeats,
        folds=folds,
        positive=positive,
        sensitivity=sensitivity,
        workers=workers,
        gpus=gpus,
        address=address,
        storage=storage,
        started=PROCESS_START_TIME,
        **get_source_keywords(context),
    )
    print_run_summary(as_json, summary)


def resume(
    run: RunArgument = None,
    time: Annotated[
        str | None,
        Option(metavar="5m", help="Time budget of the command. [default: the remaining time]"),
    ] = None,
    trials: Annotated[
        int | None,
        Option(metavar="N", help="Number of additional trials. [default: the remaining trials]"),
    ] = None,
    data: Annotated[
        str | None,
        Option(metavar="SOURCE", help="New location of the run's data, if it has moved."),
    ] = None,
    images: ImagesOption = None,
    workers: WorkersOption = None,
    gpus: GpusOption = None,
    address: AddressOption = None,
    storage: StorageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Resume a stopped run, or extend a finished run."""
    summary = automed.resume(
        run,
        time=time,
        trials=trials,
        data=data,
        images=images,
        workers=workers,
        gpus=gpus,
        address=address,
        storage=storage,
        started=PROCESS_START_TIME,
    )
    print_run_summary(as_json, summary)
