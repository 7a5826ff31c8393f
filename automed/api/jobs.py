"""The functions that submit and manage jobs on a Ray cluster."""

from __future__ import annotations

import os
from collections.abc import Iterator
from time import time as now
from typing import TYPE_CHECKING

from automed.api.inference import export
from automed.api.training import resume, search
from automed.api.types import Location

if TYPE_CHECKING:
    from automed.jobs_client.client import JobState
    from automed.run_store.summary import RunSummary


def submit(
    file: Location,
    address: str,
    *,
    name: str | None = None,
    data: str | None = None,
    storage: str | None = None,
    to: str | None = None,
) -> JobState:
    """Submit a job file to a cluster, and return the new job.

    Args:
        file: The job file.
        address: The URL of the cluster's dashboard.
        name: The run name; an existing run is resumed. Defaults to the file name and the time.
        data: Overrides the file's `data`.
        storage: Overrides the file's `storage`.
        to: Overrides the file's `export`.
    """
    from automed.jobs_client.client import connect_job_client
    from automed.jobs_client.job import JobConfig

    run_name = _resolve_run_name(file, name)
    job = JobConfig.from_file(file, data=data, storage=storage, export=to)
    with connect_job_client(address) as client:
        return client.submit_job(job, run_name)


def jobs(address: str) -> list[JobState]:
    """Return the jobs of the cluster with the dashboard URL `address`, newest first."""
    from automed.jobs_client.client import connect_job_client

    with connect_job_client(address) as client:
        return client.list_jobs()


def job_logs(job: str, address: str, *, follow: bool = False) -> Iterator[str]:
    """Yield the output of the job with the id `job` in chunks; with `follow`, until it ends."""
    from automed.jobs_client.client import connect_job_client

    with connect_job_client(address) as client:
        yield from client.stream_logs(job, follow)


def stop_job(job: str, address: str) -> JobState:
    """Stop the job with the id `job`, and return its state. Its run can be resumed."""
    from automed.jobs_client.client import connect_job_client

    with connect_job_client(address) as client:
        return client.stop_job(job)


def run_job(
    file: Location,
    *,
    name: str | None = None,
    address: str | None = None,
    started: float | None = None,
) -> RunSummary:
    """Run the search and the export of the job `file` in this process.

    An existing run called `name` is resumed. `address` and `started` are as in `search`.
    """
    started = started or now()
    from automed.core.console import logger
    from automed.jobs_client.idempotency import check_same_run, is_own_bundle
    from automed.jobs_client.job import JobConfig
    from automed.run_store.store import RunStore

    job = JobConfig.from_file(file)
    name = _resolve_run_name(file, name)
    bundle_location = job.export and job.export.replace("{run}", name)
    store = RunStore(job.storage)
    overwrite = bool(bundle_location and is_own_bundle(bundle_location, name, store))
    if store.has_run(name):
        check_same_run(job, store.find_run(name))
        config = job.get_search_config()
        summary = resume(
            name,
            workers=config.workers,
            gpus=config.gpus,
            address=address,
            storage=job.storage,
            started=started,
        )
    else:
        summary = search(**job.search_keywords, name=name, address=address, started=started)
    if bundle_location:
        [exported] = export(run=name, to=bundle_location, overwrite=overwrite, storage=job.storage)
        logger.info(f"Bundle: {exported.location}")
    return summary


def _resolve_run_name(job_file: Location, name: str | None) -> str:
    from automed.run_store.store import append_timestamp, check_run_name

    name = name or append_timestamp(os.path.splitext(os.path.basename(job_file))[0])
    check_run_name(name)
    return name
