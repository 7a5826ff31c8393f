"""A real Ray cluster of two nodes on loopback, with a cache for each, and a real bucket."""

import json
import os
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path
from unittest import mock

import pytest

import automed
from automed import InputError
from automed.execution import apply_local_ray_settings, create_ray_directory
from automed.models.backbones import fetch_weights
from automed.storage import open_storage
from tests.conftest import find_free_port
from tests.helpers import assert_predictions_match_run, build_cli_command, run_cli, wait_until

pytestmark = pytest.mark.slow

BACKBONE = "mobilenetv3_large_100.ra_in1k"
PORTFOLIO_SPACE = f"""
family: auto
strategy: portfolio
settings:
  backbone: {BACKBONE}
  depth: 0.5
  resolution: 32
  epochs: 30
  mode: {{choice: {{fine_tune: {{lr_scale: {{choice: [1, 2]}}}}, probe: null}}}}
first: [{{lr_scale: 1}}, {{lr_scale: 2}}, {{mode: probe}}]
"""
PRUNING_SPACE = """
family: timm
settings:
  backbone: test_convnext
  pretrained: false
  resolution: 32
  epochs: 4
  optimizer: {choice: {adamw: {lr: 1e-3}, sgd: {lr: {log_uniform: [1e-9, 1e-8]}}}}
first: [{optimizer: adamw}]
"""


class TwoNodeCluster:
    def __init__(self, cluster, directory):
        self.cluster, self.directory, self.address = cluster, directory, cluster.address
        self.dashboard = f"http://{cluster.head_node.webui_url}"

    def add_worker(self):
        """Add a node with an empty cache and invalid S3 credentials."""
        self.cache = self.directory / f"cache{len(list(self.directory.iterdir()))}"
        self.cache.mkdir()
        environment = {"AUTOMED_CACHE": str(self.cache), "HF_HUB_CACHE": str(self.cache / "hub")}
        temp_dir = f"{os.environ['RAY_TMPDIR']}/{self.cache.name[-1]}"
        with mock.patch.dict(os.environ, environment, AWS_SECRET_ACCESS_KEY="none"):
            self.worker = self.cluster.add_node(
                num_cpus=1, node_ip_address="127.0.0.1", temp_dir=temp_dir
            )

    def list_resources(self, resource):
        """Return the entries of `resource` from the dashboard's state API."""
        headers = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
        request = urllib.request.Request(f"{self.dashboard}/api/v0/{resource}", headers=headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return json.load(response)["data"]["result"]["result"]

    def list_placement_groups(self, state):
        return [
            group for group in self.list_resources("placement_groups") if group["state"] == state
        ]


@pytest.fixture(scope="module")
def nodes(s3_endpoint, pretrained_weights, tmp_path_factory):
    fetch_weights(BACKBONE)
    directory = tmp_path_factory.mktemp("nodes")
    with (
        create_ray_directory() as home,
        apply_local_ray_settings(home),
        socket.socket() as closed_socket,
    ):
        from ray.cluster_utils import Cluster

        # This start-up path sends one usage report, so direct it to a closed loopback port.
        closed_socket.bind(("127.0.0.1", 0))
        (home / "ray").mkdir()
        os.environ.update(
            RAY_USAGE_STATS_REPORT_URL=f"http://127.0.0.1:{closed_socket.getsockname()[1]}",
            RAY_TMPDIR=str(home),
            PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            AWS_ENDPOINT_URL=s3_endpoint,
            AUTOMED_CHECKPOINT_SECONDS="0.5",
        )
        head = {
            "num_cpus": 1,
            "node_ip_address": "127.0.0.1",
            "temp_dir": str(home / "ray"),  # where a job finds this cluster's address
            "include_dashboard": True,
            "dashboard_host": "127.0.0.1",
            "dashboard_port": find_free_port(),
            "dashboard_agent_listen_port": find_free_port(),
            "_system_config": {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0},
        }
        with mock.patch.dict(os.environ, AUTOMED_CACHE=str(directory / "head")):
            cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            two_nodes = TwoNodeCluster(cluster, directory)
            two_nodes.add_worker()
            yield two_nodes
        finally:
            cluster.shutdown()


def test_job_survives_node_loss_and_stop_and_exports_to_bucket(nodes, bucket, tmp_path):
    (tmp_path / "mine.yaml").write_text(PORTFOLIO_SPACE)
    (tmp_path / "patients.csv").write_text("not to be sent")
    job = f"space: mine.yaml\ndata: demo\ntrials: 3\nstorage: {bucket}\nexport: {bucket}/m/{{run}}"
    (tmp_path / "job.yaml").write_text(job)
    address_option, stored = ["--address", nodes.dashboard], open_storage(f"{bucket}/study")
    assert automed.submit(tmp_path / "job.yaml", nodes.dashboard, name="study").job == "study"

    def read_logs():
        return "".join(automed.job_logs("study", nodes.dashboard))

    def wait_while_running(condition):
        wait_until(lambda: condition() or automed.jobs(nodes.dashboard)[0].is_terminal)
        assert not automed.jobs(nodes.dashboard)[0].is_terminal, read_logs()

    wait_while_running(lambda: len((stored / "checkpoints").list_names()) == 2)
    tasks = {task["name"] for task in nodes.list_resources("tasks")}
    nodes.cluster.remove_node(nodes.worker, allow_graceful=False)
    assert {"study trial2", "study trial3"} <= tasks
    cached_suffixes = sorted(file.suffix for file in nodes.cache.glob("downloads/*"))
    assert cached_suffixes == [".lock", ".lock", ".npy", ".safetensors"]
    wait_while_running(lambda: "lost its worker" in read_logs())
    assert automed.show(storage=bucket).state == "running"
    assert "study stopped" in run_cli("jobs", "stop", "study", *address_option).stdout
    assert (
        f"automed resume study --storage {bucket}"
        in run_cli("jobs", "logs", "study", *address_option).stdout
    )
    stopped = automed.show(storage=bucket)
    finished = [row for row in stopped.table if row.state == "complete"]
    assert stopped.state == "stopped" and 1 <= len(finished) < 3

    nodes.add_worker()
    resumed_job_id = automed.submit(tmp_path / "job.yaml", nodes.dashboard, name="study").job
    output = "".join(automed.job_logs(resumed_job_id, nodes.dashboard, follow=True))
    assert f"Bundle: {bucket}/m/study" in output, output
    listed_jobs = json.loads(run_cli("jobs", "list", *address_option, "--json").stdout)["jobs"]
    assert [(job["job"], job["state"]) for job in listed_jobs] == [
        (resumed_job_id, "succeeded"),
        ("study", "stopped"),
    ]
    run = automed.show(storage=bucket)
    assert (run.trials["complete"], len(run.table)) == (3, 3) and run.test.auc > 0.9
    assert all(row in run.table for row in finished)
    (tmp_path / "predictions.csv").write_bytes(stored.read_bytes("predictions.csv"))
    assert_predictions_match_run(f"{bucket}/m/study", tmp_path, ["test"])

    for name in stored.list_versions():
        for secret in ("AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN"):
            assert os.environ[secret].encode() not in stored.read_bytes(name)
    uploaded_files = Path(os.environ["RAY_TMPDIR"]).glob(
        "ray/session_latest/runtime_resources/*_files/*/*"
    )
    assert {path.name for path in uploaded_files} == {"automed", "job.yaml", "space"}
    (tmp_path / "job.yaml").write_text(job + "\nseed: 1")
    with pytest.raises(InputError, match="differs from this job in seed"):
        automed.run_job(tmp_path / "job.yaml", name="study")


def test_pruned_trial_releases_workers_on_both_nodes(nodes, tmp_path):
    (tmp_path / "space.yaml").write_text(PRUNING_SPACE)
    options = {"trials": 2, "workers": 2, "metric": "log_loss", "storage": tmp_path}
    run = automed.search(tmp_path / "space.yaml", address=nodes.address, **options)
    assert [(row.state, round(row.epochs)) for row in run.table] == [("complete", 4), ("pruned", 1)]
    train_workers = [
        actor for actor in nodes.list_resources("actors") if actor["class_name"] == "RayTrainWorker"
    ]
    assert (len(train_workers), len({actor["node_id"] for actor in train_workers})) == (4, 2)
    assert {actor["state"] for actor in train_workers} == {"DEAD"}
    assert nodes.list_placement_groups("CREATED") == nodes.list_placement_groups("PENDING") == []


def test_unsatisfiable_resources_raise_input_error(nodes, tmp_path):
    for options in ({"workers": 3}, {"gpus": 0.25}):
        with pytest.raises(InputError, match="The cluster has at most 2 cores and 0 GPUs"):
            automed.search(address=nodes.address, storage=tmp_path, **options)


def test_missing_nodes_are_requested_from_autoscaler(nodes, monkeypatch):
    from automed.execution import connect_cluster

    with connect_cluster(nodes.address):
        from automed.execution.capacity import CapacityMonitor, list_potential_nodes

        monkeypatch.setenv("AUTOMED_NODES", "nodes=3,cpus=2,gpus=0")
        assert [node.cores for node in list_potential_nodes()] == [2, 2, 2]
        monitor = CapacityMonitor(
            cpus_per_worker=2, gpus_per_worker=0, world_size=1, requested_concurrency=3
        )
        assert monitor.poll_trial_capacity(has_pending_trials=True) == 0
        wait_until(lambda: len(nodes.list_placement_groups("PENDING")) == 3)
    wait_until(lambda: not nodes.list_placement_groups("PENDING"))


def test_invalid_token_is_rejected(nodes):
    environment = os.environ | {"RAY_AUTH_TOKEN": "wrong"}
    arguments = build_cli_command("jobs", "list", "--address", nodes.dashboard)
    result = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    assert (result.returncode, "requires a valid token" in result.stderr) == (2, True)
