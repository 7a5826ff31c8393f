"""The commands that describe data, runs, search spaces and the cache."""

from typing import Annotated

from typer import Argument, Context, Option

import automed
from automed.cli.options import (
    SOURCE_HELP,
    GroupOption,
    GroupPatternOption,
    ImageColumnOption,
    ImagesOption,
    JsonOption,
    LabelOption,
    OverwriteOption,
    RunArgument,
    SkipBadOption,
    StorageOption,
    WindowOption,
    get_source_keywords,
    print_result,
)


def inspect(
    context: Context,
    source: Annotated[str, Argument(help=SOURCE_HELP)] = "demo",
    images: ImagesOption = None,
    image_column: ImageColumnOption = None,
    label: LabelOption = None,
    group: GroupOption = None,
    group_pattern: GroupPatternOption = None,
    window: WindowOption = None,
    skip_bad: SkipBadOption = False,
    seed: Annotated[int, Option(metavar="N", help="Seed for the splits.")] = 0,
    out: Annotated[
        str | None, Option(metavar="FILE.html", help="Output file. [default: in the run storage]")
    ] = None,
    overwrite: OverwriteOption = False,
    no_page: Annotated[bool, Option("--no-page", help="Do not write the HTML page.")] = False,
    storage: StorageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Summarize a source's images, splits and problems, and write an HTML page."""
    from automed.reporting.terminal_tables import render_inspection

    inspection = automed.inspect(
        source,
        seed=seed,
        out=out,
        overwrite=overwrite,
        page=not no_page,
        storage=storage,
        **get_source_keywords(context),
    )
    print_result(as_json, inspection.model_dump(), render_inspection(inspection))


def report(
    run: RunArgument = None,
    out: Annotated[
        str | None, Option(metavar="FILE.html", help="Output file. [default: in the run directory]")
    ] = None,
    overwrite: OverwriteOption = False,
    pictures: Annotated[
        bool | None,
        Option(help="Include patients' images and file names. [default: yes, except in S3]"),
    ] = None,
    storage: StorageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Write a run's report as one HTML file."""
    location = automed.report(run, out=out, overwrite=overwrite, pictures=pictures, storage=storage)
    print_result(as_json, {"report": location}, location)


def runs(storage: StorageOption = None, as_json: JsonOption = False) -> None:
    """List the runs, newest first."""
    from automed.reporting.terminal_tables import build_run_table

    summaries = automed.runs(storage=storage)
    document = {"runs": [run.model_dump(mode="json", exclude={"table"}) for run in summaries]}
    print_result(as_json, document, build_run_table(summaries) if summaries else "No runs yet.")


def show(
    run: RunArgument = None,
    storage: StorageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a run's trials and metrics, even while it is in progress."""
    from automed.reporting.terminal_tables import render_run_summary

    summary = automed.show(run, storage=storage)
    print_result(as_json, summary.model_dump(mode="json"), render_run_summary(summary))


def spaces(
    name: Annotated[str | None, Argument(help="Name or path of a space to print.")] = None,
    as_json: JsonOption = False,
) -> None:
    """List the search spaces, or print one."""
    from automed.reporting.terminal_tables import build_table

    space_files = automed.spaces(name)
    rows = [
        {"name": space.name, "description": space.description, "yaml": space.text}
        for space in space_files
    ]
    if name:
        print_result(as_json, rows[0], space_files[0].text.rstrip())
    else:
        table = build_table(
            ["space", "description"], ([space.name, space.description] for space in space_files)
        )
        print_result(as_json, {"spaces": rows}, table)


def cache(
    clear: Annotated[
        bool, Option("--clear", help="Delete cached files. No run may be in progress.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Show the location and size of the cache, or clear it."""
    from automed.core.console import logger
    from automed.storage.cache import clear_cache, get_cache_root, measure_cache_sizes

    for message in clear_cache() if clear else ():
        logger.warning(message)
    sizes = measure_cache_sizes()
    lines = [f"{namespace:<10}{size / 1e6:>10,.1f} MB" for namespace, size in sizes.items()]
    print_result(
        as_json,
        {"folder": str(get_cache_root()), "bytes": sizes},
        "\n".join([str(get_cache_root()), *lines]),
    )
