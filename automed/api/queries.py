"""The functions that describe data, runs and search spaces."""

from __future__ import annotations

from typing import TYPE_CHECKING, Unpack

from automed.api.types import Location, SourceKeywords
from automed.core.gc_config import raise_gc_threshold

if TYPE_CHECKING:
    from pathlib import Path

    from automed.reporting.inspection.result import Inspection
    from automed.run_store.summary import RunSummary
    from automed.space.file import SpaceFile


def inspect(
    source: Location = "demo",
    *,
    seed: int = 0,
    out: Location | None = None,
    overwrite: bool = False,
    page: bool = True,
    storage: Location | None = None,
    **source_keywords: Unpack[SourceKeywords],
) -> Inspection:
    """Describe the images, splits and problems of `source`, as a run would read it.

    Args:
        source: As `data` in `search`.
        seed: The seed for the splits.
        out: The HTML file to write. Defaults to a file in the local run storage.
        overwrite: Replace `out` even if it is not this function's unedited output.
        page: Whether to write the HTML page.
        storage: As in `search`.
        source_keywords: How to read `source`; see `SourceKeywords`.
    """
    from automed.core.config import parse_integer
    from automed.data.dataset import build_dataset
    from automed.data.options import SourceOptions
    from automed.data.readers import read_source
    from automed.reporting.inspection.page import write_inspection_page
    from automed.reporting.inspection.result import Inspection
    from automed.run_store.store import RunStore

    seed = parse_integer(seed, "--seed", min_value=0)
    path = _check_page_output(out, "automed inspect: ", overwrite or not page)
    dataset = build_dataset(
        read_source(source, SourceOptions().apply_overrides(source_keywords)), seed
    )
    inspection = Inspection.from_dataset(dataset)
    if page:
        path = path or RunStore(storage).get_inspection_file(inspection.source)
        write_inspection_page(dataset, inspection, path)
        inspection.page = str(path)
    return inspection


@raise_gc_threshold()
def report(
    run: str | None = None,
    *,
    out: Location | None = None,
    overwrite: bool = False,
    pictures: bool | None = None,
    storage: Location | None = None,
) -> str:
    """Write the HTML report of a run, and return its path or URL.

    Args:
        run: The run name. Defaults to the newest run.
        out: The HTML file to write. Defaults to a file in the run.
        overwrite: Replace `out` even if it is not this function's unedited output.
        pictures: Include patients' images and file names. Defaults to true, except in S3.
        storage: As in `search`.
    """
    from automed.run_store.store import RunStore

    run_directory = RunStore(storage).find_run(run)
    path = _check_page_output(out, "automed: ", overwrite)

    from automed.reporting.page import write_report

    return write_report(run_directory, path, pictures)


def show(run: str | None = None, *, storage: Location | None = None) -> RunSummary:
    """Return the summary of `run` in `storage`: by default the newest, even while in progress."""
    from automed.run_store.store import RunStore
    from automed.run_store.summary import summarize_run

    return summarize_run(RunStore(storage).find_run(run))


def runs(*, storage: Location | None = None) -> list[RunSummary]:
    """Return the summaries of all runs in `storage`, newest first."""
    from automed.run_store.store import RunStore
    from automed.run_store.summary import summarize_run

    return [summarize_run(run_directory) for run_directory in RunStore(storage).list_runs()]


def spaces(name: Location | None = None) -> list[SpaceFile]:
    """Return all built-in search spaces, or only the space with the name or path `name`."""
    from automed.space.file import list_built_in_spaces, read_space

    return [read_space(space) for space in ([name] if name else list_built_in_spaces())]


def _check_page_output(out: Location | None, title_prefix: str, overwrite: bool) -> Path | None:
    from automed.reporting.html_rendering import is_rendered_page
    from automed.storage.atomic_files import check_replaceable, validate_output_path

    path = validate_output_path(out, ".html") if out else None
    if path and not overwrite:
        check_replaceable(path, lambda file: is_rendered_page(file, title_prefix))
    return path
