import ipaddress
import os
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import suppress

import psutil
import pytest
import torch
from safetensors.torch import load_file

import automed
from automed.execution import LocalRayCluster
from tests.helpers import build_cli_command, wait_for_exit, wait_until

pytestmark = pytest.mark.slow

DRIVER_SCRIPT = """
import sys, pathlib
import ray  # a user's program may have loaded it already
from automed.execution import LocalRayCluster

with LocalRayCluster(1, 0).connect_driver(pathlib.Path("ray.log")) as cluster:
    assert ray.get(ray.remote(lambda: 42).remote()) == 42
    print(cluster.dashboard_url, cluster.token_file, file=sys.__stdout__, flush=True)
    sys.stdin.read()
"""


def is_loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def get_http_status(url, headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return opener.open(urllib.request.Request(url, headers=headers)).status
    except urllib.error.HTTPError as error:
        return error.code


def test_cluster_binds_loopback_requires_token_and_sends_no_requests(tmp_path):
    # Ray's metadata probes and usage reports honor a proxy, so they would arrive here.
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        proxies = {"http_proxy": address, "https_proxy": address, "no_proxy": "127.0.0.1,localhost"}
        with subprocess.Popen(
            [sys.executable, "-c", DRIVER_SCRIPT],
            env=os.environ | proxies | {"HOME": str(tmp_path)},
            cwd=tmp_path,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as driver:
            url, token_file = driver.stdout.readline().split()
            with open(token_file) as file:
                auth_headers = {"Authorization": f"Bearer {file.read()}"}
            assert os.stat(token_file).st_mode & 0o077 == 0
            assert get_http_status(f"{url}/api/jobs/", {}) == 401
            assert get_http_status(f"{url}/api/jobs/", auth_headers) == 200

            root = psutil.Process(driver.pid)
            processes = [root, *root.children(recursive=True)]
            connections = [
                connection
                for process in processes
                for connection in process.net_connections("inet")
            ]
            assert sum(connection.status == psutil.CONN_LISTEN for connection in connections) >= 4
            endpoints = [
                endpoint
                for connection in connections
                for endpoint in (connection.laddr, connection.raddr)
                if endpoint
            ]
            assert [endpoint for endpoint in endpoints if not is_loopback(endpoint)] == []

        assert driver.returncode == 0
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert not os.path.exists(token_file)
    assert not (tmp_path / ".ray" / "auth_token").exists()


def test_close_during_startup_removes_processes_and_directory():
    cluster = LocalRayCluster(1, 0)
    head = psutil.Process(cluster._head_process.pid)
    processes = [head, *wait_until(lambda: head.children(recursive=True))]
    cluster.close()
    assert wait_for_exit(processes, 5) == [] and not cluster._ray_directory.exists()


def test_startup_failure_reports_cause(tmp_path):
    cluster = LocalRayCluster(cpu_count=0.5, gpu_count=0)
    with (
        pytest.raises(automed.AutomedError, match=r"Ray could not start\. .*whole numbers"),
        cluster.connect_driver(tmp_path / "ray.log"),
    ):
        pass
    assert "Traceback" in (tmp_path / "ray.log").read_text()


def test_two_workers_match_one_and_listen_on_loopback(tmp_path):
    settings = {"backbone": "test_convnext", "pretrained": False, "resolution": 32}
    settings |= {"epochs": 4, "batch_size": 33, "precision": "fp32", "optimizer": "sgd"}
    assignments = [f"--set={key}={value}" for key, value in settings.items()]
    arguments = ["train", "--space", "timm_finetune", *assignments, "--storage", tmp_path]
    listening_addresses = set()

    def poll_driver():
        with suppress(psutil.Error):
            for process in psutil.Process(driver.pid).children(recursive=True):
                if "RayTrainWorker" in " ".join(process.cmdline()):
                    connections = process.net_connections("inet")
                    listening_addresses.update(
                        connection.laddr
                        for connection in connections
                        if connection.status == psutil.CONN_LISTEN
                    )
        return driver.poll() is not None

    with subprocess.Popen(build_cli_command(*arguments, "--workers", 2, "--name", "two")) as driver:
        wait_until(poll_driver)
    assert driver.returncode == 0
    assert (
        len(listening_addresses) >= 5
    )  # Ray's and gloo's in each worker, and the rendezvous store
    assert [address for address in listening_addresses if not is_loopback(address)] == []

    single_run = automed.train("timm_finetune", set=settings, name="one", storage=tmp_path)
    weights = [load_file(tmp_path / run / "weights/trial1.safetensors") for run in ("one", "two")]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
    distributed_run = automed.show("two", storage=tmp_path)
    assert distributed_run.table[0].val.log_loss == pytest.approx(
        single_run.table[0].val.log_loss, abs=1e-4
    )
