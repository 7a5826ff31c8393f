"""A client for Ray's Jobs API, which a cluster's dashboard serves."""

import logging
import shlex
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from automed.core.errors import InputError, describe_error, suggest_name
from automed.execution.connection import PACKAGE_UPLOADED_VARIABLE
from automed.execution.packaging import stage_package
from automed.execution.settings import configure_ray_environment
from automed.jobs_client.job import JobConfig
from automed.run_store.store import find_unused_name
from automed.space.file import read_space

_STOP_TIMEOUT_SECONDS = 20  # between SIGTERM and SIGKILL
_POLL_INTERVAL_SECONDS = 1
_TERMINAL_STATES = ("succeeded", "failed", "stopped")


class JobState(BaseModel):
    """A submitted job: its id, its state, and the name and storage of its run."""

    job: str
    state: str  # pending, running, succeeded, failed or stopped
    run: str
    storage: str
    started: datetime | None

    @property
    def is_terminal(self) -> bool:
        """Whether the job has ended."""
        return self.state in _TERMINAL_STATES


class JobClient:
    """Manages automed's jobs through `client`, a Ray `JobSubmissionClient`."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def submit_job(self, job: JobConfig, run_name: str) -> JobState:
        """Upload the package, the space file and `job`, and start the run `run_name`."""
        job_id = find_unused_name(
            run_name, {info.submission_id for info in self._client.list_jobs()}
        )
        for other_job in self.list_jobs():
            if other_job.run == run_name and not other_job.is_terminal:
                raise InputError(
                    f"The job {other_job.job} is still {other_job.state}. Choose another --name."
                )
        with tempfile.TemporaryDirectory() as staging_directory:
            stage_package(Path(staging_directory))
            space = read_space(job.space)
            space_file = Path(staging_directory, "space", f"{space.name}.yaml")
            space_file.parent.mkdir()
            space_file.write_text(space.text, encoding="utf-8")
            uploaded_job = job.model_copy(update={"space": f"space/{space_file.name}"})
            Path(staging_directory, "job.yaml").write_text(
                uploaded_job.model_dump_json(), encoding="utf-8"
            )
            command = ["python", "-m", "automed", "jobs", "run", "job.yaml", "--name", run_name]
            self._client.submit_job(
                entrypoint=shlex.join([*command, "--address", "auto"]),
                submission_id=job_id,
                runtime_env={
                    "working_dir": staging_directory,
                    "env_vars": {
                        PACKAGE_UPLOADED_VARIABLE: "1",
                        "RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_TIMEOUT_SECONDS),
                    },
                },
                metadata={"automed_run": run_name, "automed_storage": job.storage},
            )
        return self.find_job(job_id)

    def list_jobs(self) -> list[JobState]:
        """Return the jobs that automed submitted, newest first."""
        own_jobs = [
            job for job in self._client.list_jobs() if "automed_run" in (job.metadata or {})
        ]
        return [
            JobState(
                job=job.submission_id,
                state=job.status.value.lower(),
                run=job.metadata["automed_run"],
                storage=job.metadata.get("automed_storage", ""),
                started=job.start_time and datetime.fromtimestamp(job.start_time // 1000, UTC),
            )
            for job in sorted(own_jobs, key=lambda job: -(job.start_time or 0))
            if job.submission_id
        ]

    def find_job(self, job_id: str) -> JobState:
        """Return the job `job_id`. Raises `InputError` if the cluster does not have it."""
        jobs = {job.job: job for job in self.list_jobs()}
        if job_id not in jobs:
            suggestion = suggest_name(job_id, jobs) if jobs else "`automed submit` starts one."
            raise InputError(f"The cluster has no job '{job_id}'. {suggestion}")
        return jobs[job_id]

    def stream_logs(self, job_id: str, follow: bool) -> Iterator[str]:
        """Yield the job's output in chunks. With `follow`, poll until the job ends."""
        offset, is_complete = 0, False
        while not is_complete:
            is_complete = self.find_job(job_id).is_terminal or not follow
            text = self._client.get_job_logs(job_id)
            yield text[offset:]
            offset = len(text)
            time.sleep(0 if is_complete else _POLL_INTERVAL_SECONDS)

    def stop_job(self, job_id: str) -> JobState:
        """Request a stop, wait with a timeout for the job to end, and return its state."""
        self._client.stop_job(self.find_job(job_id).job)
        deadline = time.time() + 2 * _STOP_TIMEOUT_SECONDS
        while not (job := self.find_job(job_id)).is_terminal and time.time() < deadline:
            time.sleep(_POLL_INTERVAL_SECONDS)
        return job


@contextmanager
def connect_job_client(address: str) -> Iterator[JobClient]:
    """Yield a client for the dashboard URL `address`. Connection errors raise `InputError`."""
    if not address.startswith(("http://", "https://")):
        raise InputError(
            f"--address {address}: expected the dashboard's URL, e.g. http://127.0.0.1:8265."
        )
    with configure_ray_environment():
        from ray.exceptions import AuthenticationError
        from ray.job_submission import JobSubmissionClient

    for module in ("dashboard.modules.dashboard_sdk", "_private.runtime_env.packaging"):
        logging.getLogger(f"ray.{module}").setLevel(logging.WARNING)
    try:
        # Ray would let either variable override the address. The client stores the address and the
        # token, so os.environ is restored before the caller's block runs.
        with configure_ray_environment(RAY_API_SERVER_ADDRESS=address.rstrip("/"), RAY_ADDRESS=""):
            client = JobSubmissionClient(address)
        yield JobClient(client)
    except AuthenticationError as error:
        raise InputError(
            f"{address} requires a valid token. Set RAY_AUTH_TOKEN to the token, or "
            "RAY_AUTH_TOKEN_PATH to its file."
        ) from error
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"{address}: {describe_error(error)}. Check that the dashboard's port is forwarded."
        ) from error
