"""AutoML and architecture search for medical image classification."""

import os

# ONNX Runtime reads this variable on import, and sends usage telemetry without it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from automed.api.inference import evaluate, export, load, load_torch, predict
from automed.api.jobs import job_logs, jobs, run_job, stop_job, submit
from automed.api.queries import inspect, report, runs, show, spaces
from automed.api.training import resume, search, train
from automed.core.errors import AutomedError, InputError

__all__ = [
    "AutomedError",
    "InputError",
    "evaluate",
    "export",
    "inspect",
    "job_logs",
    "jobs",
    "load",
    "load_torch",
    "predict",
    "report",
    "resume",
    "run_job",
    "runs",
    "search",
    "show",
    "spaces",
    "stop_job",
    "submit",
    "train",
]
