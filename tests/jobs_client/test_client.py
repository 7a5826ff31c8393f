"""The job client against a mock dashboard, and the files of jobs/ run from the uploaded package."""

import hashlib
import io
import json
import os
import shlex
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
import numpy as np
import pytest
from ruamel.yaml import YAML

import automed
from tests.helpers import ROOT, create_smooth_image

pytestmark = pytest.mark.slow

TOKEN = "test-token"
JOB_FILES = sorted((ROOT / "jobs").glob("*.yaml"))
SMALLER_MODELS = {
    "auto": {"backbone": "resnet18.a1_in1k", "depth": 0.5},
    "cnmp": {"trunk": "test_resnet"},
    "scaleddensenet": {"base": "shallow"},
    "shufflenet": {"width": 0.5},
}

# One interpreter runs all entrypoints, because importing torch takes longer than most of the jobs.
RUN_ENTRYPOINTS = """
import json, os, sys
import automed
from automed.cli import app
from tests.helpers import patch_in_process_trials

assert os.path.samefile(automed.__path__[0], "automed"), automed.__path__
with patch_in_process_trials():
    for directory, arguments in json.loads(sys.argv[1]):
        os.chdir(directory)
        assert not app(arguments, standalone_mode=False)
"""


class MockHandler(BaseHTTPRequestHandler):
    """Serves `server.files`, and the part of Ray's Jobs API that automed calls."""

    def do_GET(self):
        if self.path in self.server.files:
            self.send_body(self.server.files[self.path])
        elif self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.send_error(401)
        elif self.path == "/api/version":
            self.send_json({"ray_version": "2.61.0"})
        elif self.path == "/api/jobs/":
            self.send_json(self.server.jobs)
        elif self.path.endswith("/logs"):
            self.send_json({"logs": self.server.logs})
        else:
            self.send_error(404)

    def do_PUT(self):
        self.server.package = self.read_body()
        self.send_body(b"")

    def do_POST(self):
        request = json.loads(self.read_body())
        job = {key: request[key] for key in ("entrypoint", "submission_id", "metadata")}
        self.server.jobs.append(job | {"type": "SUBMISSION", "status": "RUNNING"})
        self.send_json({"job_id": job["submission_id"], "submission_id": job["submission_id"]})

    def read_body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def send_json(self, content):
        self.send_body(json.dumps(content).encode())

    def send_body(self, body):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", TOKEN)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), MockHandler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.files, server.jobs, server.logs = {}, [], ""
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_job_logs_restores_environment_between_chunks(server, monkeypatch):
    job = {"type": "SUBMISSION", "submission_id": "study", "entrypoint": "", "status": "RUNNING"}
    server.jobs, server.logs = [job | {"metadata": {"automed_run": "study"}}], "first\n"
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")  # must not override the address argument
    assert automed.jobs(server.url)[0].job == "study"  # imports joblib, which sets a variable
    expected_environment = dict(os.environ)

    logs = automed.job_logs("study", server.url, follow=True)
    assert next(logs) == "first\n"
    assert {name for name, _ in os.environ.items() ^ expected_environment.items()} == set()

    monkeypatch.setenv("SET_BETWEEN_ITEMS", "1")
    server.jobs[0]["status"], server.logs = "SUCCEEDED", "first\nsecond\n"
    assert list(logs) == ["second\n"]
    assert os.environ.get("SET_BETWEEN_ITEMS") == "1"


def upload_images(bucket):
    """Upload the class directories and the HAM10000-style table that the job files name."""
    objects, rows = {}, ["lesion_id,image_id,dx"]
    for index in range(40):
        label, content = ("mel", "nv")[index % 2], io.BytesIO()
        create_smooth_image(index, image_size=32).convert("RGB").save(content, "JPEG")
        objects[f"images/{label}/{index}.jpg"] = content.getvalue()
        objects[f"ham10000/images/ISIC_{index:07}.jpg"] = content.getvalue()
        rows.append(f"HAM_{index:07},ISIC_{index:07},{label}")
    objects["ham10000/HAM10000_metadata.csv"] = "\n".join(rows).encode()
    client = boto3.Session().client("s3")
    for key, body in objects.items():
        client.put_object(Bucket=bucket.removeprefix("s3://"), Key=key, Body=body)


def create_dermamnist():
    """An archive in DermaMNIST's layout, with 7 classes and 14 random images in each split."""
    rng, arrays, content = np.random.default_rng(0), {}, io.BytesIO()
    for split in ("train", "val", "test"):
        arrays[f"{split}_images"] = rng.integers(0, 256, (14, 28, 28, 3), dtype=np.uint8)
        arrays[f"{split}_labels"] = np.arange(14)[:, None] % 7
    np.savez(content, **arrays)
    return content.getvalue()


def reduce_job(job_file, bucket):
    """The job with `bucket`, one short trial on the CPU, and no download of weights."""
    job = YAML(typ="safe").load(job_file.read_text().replace("s3://YOUR_BUCKET", bucket))
    settings = {"resolution": 32, "epochs": 1, "precision": "fp32", "pretrained": False}
    settings |= SMALLER_MODELS.get(job_file.stem, {})
    budget = {"time": None, "trials": 1, "gpus": 0}
    budget |= {key: 2 for key in ("repeats", "folds") if key in job}
    return job | budget | {"set": job.get("set", {}) | settings}


def test_every_job_file_trains_and_exports_from_uploaded_package(server, bucket, tmp_path):
    upload_images(bucket)
    server.files["/dermamnist.npz"] = dermamnist = create_dermamnist()
    entrypoints = []
    for job_file in JOB_FILES:
        (tmp_path / job_file.name).write_text(json.dumps(reduce_job(job_file, bucket)))
        automed.submit(tmp_path / job_file.name, server.url, name=job_file.stem)
        working_directory = tmp_path / job_file.stem
        zipfile.ZipFile(io.BytesIO(server.package)).extractall(working_directory)
        arguments = shlex.split(server.jobs[-1]["entrypoint"])
        assert arguments[:3] + arguments[-2:] == ["python", "-m", "automed", "--address", "auto"]
        entrypoints.append([str(working_directory), arguments[3:-2]])  # without --address

    # Only the uploaded catalog accepts the small archive, so a download proves that it was read.
    catalog_file = working_directory / "automed/data/readers/medmnist.json"
    catalog = json.loads(catalog_file.read_text())
    catalog["dermamnist"]["md5"]["28"] = hashlib.md5(dermamnist).hexdigest()
    catalog_file.write_text(json.dumps(catalog))

    environment = {"HOME": str(tmp_path), "AUTOMED_MEDMNIST_URL": server.url}
    environment |= {"PYTHONPATH": os.pathsep.join([str(working_directory), str(ROOT)])}
    subprocess.run(
        [sys.executable, "-c", RUN_ENTRYPOINTS, json.dumps(entrypoints)],
        cwd=working_directory,
        env=os.environ | environment | {"HF_HUB_OFFLINE": "1"},
        check=True,
    )

    assert (tmp_path / ".medmnist/dermamnist.npz").read_bytes() == dermamnist
    for job_file in JOB_FILES:
        run = automed.show(job_file.stem, storage=f"{bucket}/runs")
        assert (run.state, run.trials["complete"]) == ("finished", 1), job_file.name
        predictions = automed.predict(f"{bucket}/models/{job_file.stem}", [create_smooth_image(0)])
        is_medmnist = "medmnist:" in job_file.read_text()
        expected_classes = catalog["dermamnist"]["classes"] if is_medmnist else ["mel", "nv"]
        assert list(predictions.classes) == expected_classes
        assert np.sum(predictions.probabilities) == pytest.approx(1, abs=1e-4)
