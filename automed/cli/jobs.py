"""The commands that submit and manage jobs on a Ray cluster."""

from typing import Annotated

import typer
from typer import Argument, Option

import automed
from automed.cli.options import (
    PROCESS_START_TIME,
    AddressOption,
    JsonOption,
    print_result,
    print_run_summary,
)

jobs_app = typer.Typer(help="List, follow and stop a cluster's jobs.", no_args_is_help=True)

DashboardOption = Annotated[str, Option(metavar="URL", help="URL of the cluster's dashboard.")]
JobFileArgument = Annotated[str, Argument(metavar="JOB.yaml", help="Job file.")]
JobNameArgument = Annotated[str, Argument(metavar="JOB", help="Job id, from `automed jobs list`.")]
JobRunNameOption = Annotated[
    str | None, Option(metavar="RUN", help="Run name. An existing run is resumed.")
]


def submit(
    file: JobFileArgument,
    address: DashboardOption,
    name: JobRunNameOption = None,
    data: Annotated[
        str | None, Option(metavar="SOURCE", help="Override the job file's `data`.")
    ] = None,
    storage: Annotated[
        str | None, Option(metavar="s3://..", help="Override the job file's `storage`.")
    ] = None,
    to: Annotated[
        str | None, Option(metavar="s3://..", help="Override the job file's `export`.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Submit a job file to a cluster."""
    from automed.core.console import logger

    job = automed.submit(file, address, name=name, data=data, storage=storage, to=to)
    logger.info(f"Follow its output with: automed jobs logs {job.job} --follow --address {address}")
    print_result(as_json, job.model_dump(mode="json"), job.job)


@jobs_app.command("list")
def list_jobs(address: DashboardOption, as_json: JsonOption = False) -> None:
    """List the jobs, newest first."""
    from automed.reporting.terminal_tables import build_table

    rows = [job.model_dump(mode="json") for job in automed.jobs(address)]
    keys = ["job", "state", "started", "run", "storage"]
    table = build_table(keys, ([job[key] or "-" for key in keys] for job in rows))
    print_result(as_json, {"jobs": rows}, table if rows else "No jobs yet.")


@jobs_app.command()
def logs(
    job: JobNameArgument,
    address: DashboardOption,
    follow: Annotated[
        bool, Option("--follow", help="Stream the output until the job ends.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Print a job's output."""
    from automed.core.escaping import escape_control_characters

    chunks = automed.job_logs(job, address, follow=follow)
    if as_json:
        print_result(as_json, {"job": job, "logs": "".join(chunks)}, "")
    for chunk in chunks:
        print(escape_control_characters(chunk), end="", flush=True)


@jobs_app.command()
def stop(job: JobNameArgument, address: DashboardOption, as_json: JsonOption = False) -> None:
    """Stop a job. Its run is kept, and can be resumed."""
    state = automed.stop_job(job, address)
    line = f"{state.job} {state.state}. `automed submit JOB.yaml --name {state.run}` resumes it."
    print_result(as_json, state.model_dump(mode="json"), line)


@jobs_app.command()
def run(
    file: JobFileArgument,
    name: JobRunNameOption = None,
    address: AddressOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a job file on this machine, as a cluster's head node does."""
    print_run_summary(
        as_json, automed.run_job(file, name=name, address=address, started=PROCESS_START_TIME)
    )
