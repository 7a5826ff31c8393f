"""Parsing and validation of job files."""

import inspect
import re

import pytest

import automed
from automed import InputError
from automed.api.types import SourceKeywords
from automed.jobs_client.job import JobConfig
from tests.helpers import ROOT, TINY_SPACE

LOCATION_OVERRIDES = {"data": "demo", "storage": "s3://mine/runs", "export": "s3://mine/{run}"}
MINIMAL_JOB = "data: demo\nstorage: /runs\ntime: 5m\n"


def test_example_jobs_are_valid_and_cover_every_paper():
    jobs = [
        JobConfig.from_file(file, **LOCATION_OVERRIDES) for file in (ROOT / "jobs").glob("*.yaml")
    ]
    studies = {job.space.partition("_")[0] for job in jobs}
    assert studies == {"auto", "effpcnet", "scaleddensenet", "shufflenet", "lightcnn", "cnmp"}
    with pytest.raises(InputError, match="Set your own bucket name, or pass --data"):
        JobConfig.from_file(ROOT / "jobs" / "auto.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL_JOB + "trails: 3", "Did you mean 'trials'"),
        (MINIMAL_JOB + "trials: yes", "trials='yes'"),
        (MINIMAL_JOB + "time: 1h", "duplicate key"),
        (MINIMAL_JOB + "set: {pretraind: false}", "Did you mean 'pretrained'"),
        (MINIMAL_JOB + "gpus: 1.5", "--gpus 1.5"),
        (MINIMAL_JOB + "gpus: 0.25\nworkers: 2", "one whole GPU"),
        (MINIMAL_JOB + "space: nowhere.yaml", "neither a built-in space nor a file"),
        (MINIMAL_JOB.replace("5m", "90"), "not a duration"),
        (MINIMAL_JOB.replace("time: 5m", ""), "no budget"),
        (MINIMAL_JOB.replace("demo", "my_images"), "local files are not uploaded"),
        (MINIMAL_JOB.replace("storage: /runs", ""), "'storage' is missing"),
        ("- a list", "is not a job"),
    ],
)
def test_invalid_job_error_names_file_and_cause(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(InputError, match=f"(?s)job.yaml.*{re.escape(message)}"):
        JobConfig.from_file(tmp_path / "job.yaml")


def test_job_with_bom_and_crlf_resolves_relative_space(tmp_path):
    (tmp_path / "mine.yaml").write_text(TINY_SPACE)
    text = MINIMAL_JOB + "space: mine.yaml\nlabel: 2024\nmax_params: 500000\n"
    (tmp_path / "job.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    job = JobConfig.from_file(tmp_path / "job.yaml")
    assert job.space == str(tmp_path / "mine.yaml")
    assert (job.get_source_options().label, job.get_search_config().max_params) == ("2024", 500_000)


def test_job_keys_are_the_search_keywords():
    search_keywords = {
        *inspect.signature(automed.search).parameters,
        *SourceKeywords.__annotations__,
    }
    invocation_keywords = {"name", "address", "started", "source_keywords"}
    assert (
        set(JobConfig.model_fields) - {"description", "export"}
        == search_keywords - invocation_keywords
    )
