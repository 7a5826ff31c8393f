"""The functions that train."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from time import time as now
from typing import TYPE_CHECKING, Unpack

from automed.api.keywords import Location, Reading
from automed.api.using import report, show
from automed.collector import collecting_rarely
from automed.errors import InputError, describe_error
from automed.units import parse_duration

if TYPE_CHECKING:
    from automed.summary import RunSummary
    from automed.tuning.request import Request

DEFAULT_SPACE = "auto"
DEFAULT_TIME = "10m"
DEFAULT_KEEP = 5


@collecting_rarely()
def search(
    space: Location = DEFAULT_SPACE,
    data: Location = "demo",
    *,
    time: str | float | None = None,
    trials: int | None = None,
    name: str | None = None,
    seed: int = 0,
    set: Mapping[str, object] | None = None,
    metric: str = "auc",
    repeats: int = 1,
    folds: int | None = None,
    positive: str | int | None = None,
    sensitivity: float | None = None,
    max_params: str | int | None = None,
    max_macs: str | int | None = None,
    max_latency: str | float | None = None,
    keep: int = DEFAULT_KEEP,
    workers: int | None = None,
    gpus: float | None = None,
    address: str | None = None,
    storage: Location | None = None,
    started: float | None = None,
    **reading: Unpack[Reading],
) -> RunSummary:
    """Searches a space, picks the winner on validation, and scores it on test.

    `time` is like "5m", or seconds. It runs from this call, or from `started`, a `time.time()`.
    """
    started = started or now()
    from automed.cluster.joining import check_address
    from automed.data.dataset import load_dataset
    from automed.data.options import SourceOptions
    from automed.data.sources import read_source
    from automed.options import checked_options
    from automed.run.store import RunStore
    from automed.space.file import plain_values, read_space
    from automed.tuning.request import Request

    overrides = plain_values(set or {}, "--set")
    options = checked_options(
        time=DEFAULT_TIME if time is None and trials is None else time,
        trials=trials,
        seed=seed,
        metric=metric,
        repeats=repeats,
        folds=folds,
        keep=keep,
        max_params=max_params,
        max_macs=max_macs,
        max_latency=max_latency,
        positive=positive,
        sensitivity=sensitivity,
        workers=workers,
        gpus=gpus,
    ).model_copy(update={"overrides": overrides})
    check_address(address)
    store = RunStore(storage)
    store.check_new(name)
    file = read_space(space)
    listing = read_source(data, SourceOptions().updated(reading))
    dataset = load_dataset(listing, seed, folds)
    started += listing.download_seconds
    request = Request(file, overrides, overrides, dataset, options, store, name, address, started)
    return _reported(_carry_out(request), storage)


@collecting_rarely()
def resume(
    run: str | None = None,
    *,
    time: str | float | None = None,
    trials: int | None = None,
    data: Location | None = None,
    images: Location | None = None,
    workers: int | None = None,
    gpus: float | None = None,
    address: str | None = None,
    storage: Location | None = None,
    started: float | None = None,
) -> RunSummary:
    """Carries on a stopped run, or extends a finished one by `time` or `trials`."""
    started = started or now()
    from automed.cluster.joining import check_address
    from automed.console import say
    from automed.options import checked_options
    from automed.run.store import RunStore
    from automed.tuning.request import resumable
    from automed.tuning.resuming import check_resumable, resumed_request

    given = checked_options(time=time, trials=trials, workers=workers, gpus=gpus)
    asked = given.model_dump(include={"seconds", "trials", "workers", "gpus"}, exclude_none=True)
    check_address(address)
    store = RunStore(storage)
    found = store.find(run)
    if time is None and trials is None and found.state() == "finished":
        say(f"{found.name} is finished. --time or --trials extends it.")
    else:
        check_resumable(found.record(), found.name, trials)
        with resumable(store, found.name, address), found.writing(new=False) as folder:
            request = resumed_request(folder, store, asked, data, images, address, started)
            _carry_out(request)
        if not request.single:
            return _reported(found.name, storage)
    return show(found.name, storage=storage)


@collecting_rarely()
def train(
    space: Location | None = None,
    data: Location | None = None,
    *,
    from_run: str | None = None,
    time: str | float | None = None,
    name: str | None = None,
    seed: int | None = None,
    set: Mapping[str, object] | None = None,
    metric: str | None = None,
    repeats: int = 1,
    folds: int | None = None,
    positive: str | int | None = None,
    sensitivity: float | None = None,
    workers: int | None = None,
    gpus: float | None = None,
    address: str | None = None,
    storage: Location | None = None,
    started: float | None = None,
    **reading: Unpack[Reading],
) -> RunSummary:
    """Trains one configuration, and scores it on test. The run exports like a search's.

    It is the space's first known-good point, or the trial `from_run` ("RUN" or "RUN:TRIAL"), with
    `set` applied. `from_run` also gives the splits of the images and patients that it had, and
    the defaults of `data`, `seed`, `metric`, `positive`, `sensitivity` and the source's options.
    """
    started = started or now()
    from automed.cluster.joining import check_address
    from automed.data.classes import plain
    from automed.data.dataset import load_dataset
    from automed.data.options import SourceOptions
    from automed.data.sources import read_source
    from automed.options import checked_options
    from automed.run.store import RunStore
    from automed.space.file import plain_values, read_space
    from automed.tuning.inheriting import drop_inapplicable_targets, load_inherited_data
    from automed.tuning.request import Request
    from automed.tuning.single import read_origin

    check_address(address)
    store = RunStore(storage)
    store.check_new(name)
    overrides = by_user = plain_values(set or {}, "--set")
    targets = {"positive": positive, "sensitivity": sensitivity}
    origin, split_seed = None, None
    if from_run is None:
        file = read_space(space or DEFAULT_SPACE)
    elif space:
        raise InputError("--from takes the space from its run. Leave out --space.")
    else:
        origin = read_origin(store, from_run, overrides, timed=time is not None)
        file, overrides, inherited = origin.file, origin.settings, origin.record.options
        metric = metric or inherited.metric
        positive = inherited.positive if positive is None else positive
        if sensitivity is None and plain(str(positive)) == plain(str(inherited.positive)):
            sensitivity = inherited.sensitivity  # it was chosen for that class
        seed = inherited.seed if seed is None else seed
        # Another split would put images that chose this configuration into the test set.
        split_seed = inherited.seed_of_splits
    options = checked_options(
        time=time,
        seed=seed or 0,
        metric=metric or "auc",
        repeats=repeats,
        folds=folds,
        workers=workers,
        gpus=gpus,
        positive=positive,
        sensitivity=sensitivity,
    ).model_copy(update={"overrides": overrides, "split_seed": split_seed})
    if origin:
        source = data or origin.record.data.source
        dataset, notes, download_seconds = load_inherited_data(origin, source, reading, options)
        options, target_notes = drop_inapplicable_targets(origin, options, dataset.classes, targets)
        notes += target_notes
    else:
        listing = read_source(data or "demo", SourceOptions().updated(reading))
        dataset = load_dataset(listing, options.seed, folds)
        notes, download_seconds = [], listing.download_seconds
    started += download_seconds
    request = Request(
        file, overrides, by_user, dataset, options, store, name, address, started, True, notes
    )
    return show(_carry_out(request), storage=storage)


def _carry_out(request: Request) -> str:
    from automed.options import for_classes

    request = replace(request, options=for_classes(request.options, request.dataset.classes))
    positive = request.options.positive
    if request.options.sensitivity and positive and not request.dataset.counts("val")[positive]:
        raise InputError(
            f"--sensitivity: the validation split has no image of {positive}. Add some."
        )

    from automed.tuning.starting import carry_out

    return carry_out(request, parse_duration(DEFAULT_TIME, "--time"))


def _reported(run: str, storage: Location | None) -> RunSummary:
    from automed.console import say

    try:
        say(f"Report: {report(run, storage=storage)}")
    except Exception as error:  # the run is safe, and its result must still be printed
        say(f"The report could not be written: {describe_error(error)}", style="yellow")
    return show(run, storage=storage)
