"""Checks for a job that runs again under the same name, as after a cluster failure."""

from automed.bundle import find_conflict, read_manifest
from automed.core.errors import InputError
from automed.data.classes import resolve_positive_class
from automed.data.readers import normalize_source_name
from automed.jobs_client.job import JobConfig
from automed.run_store.local_run import RunDirectory
from automed.run_store.store import RunStore
from automed.space.file import read_space
from automed.storage import open_storage


def check_same_run(job: JobConfig, run: RunDirectory) -> None:
    """Raise `InputError` if `job` differs from `run` in anything but budget and resources."""
    record = run.read_record()
    stored_values = record.options.model_dump()
    job_config = resolve_positive_class(job.get_search_config(), list(record.data.classes))
    job_values = job_config.model_dump(exclude={"seconds", "trials", "workers", "gpus", "keep"})
    stored_space = read_space(run.fetch_file(run.space_file))
    is_equal = {key: value == stored_values[key] for key, value in job_values.items()} | {
        "space": read_space(job.space).has_same_definition(stored_space),
        "data": (normalize_source_name(job.data), job.get_source_options())
        == (record.data.source, record.data.reading),
    }
    differing_keys = [key.replace("overrides", "set") for key in is_equal if not is_equal[key]]
    if differing_keys:
        raise InputError(
            f"{run.location} exists, and differs from this job in {', '.join(differing_keys)}. "
            "Choose another --name."
        )


def is_own_bundle(location: str, run_name: str, store: RunStore) -> bool:
    """Return whether the run `run_name` exported the bundle at `location`.

    Raises `InputError` if an export would replace other files, so a job fails before its search.
    """
    destination = open_storage(location)
    manifest = read_manifest(destination)
    if manifest and manifest.run == run_name and store.find_source_run(run_name, manifest.val):
        return True
    if conflict := find_conflict(destination):
        raise InputError(
            f"{destination} already holds {conflict}. Choose another `export` in the job file, or "
            "another --to."
        )
    return False
