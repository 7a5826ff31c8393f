"""Distributed training between nodes whose hostname resolves to a loopback address."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

import automed
from automed.execution.settings import configure_ray_environment
from tests.helpers import ROOT

pytestmark = pytest.mark.slow

UNSHARE = ["unshare", "--net", "--uts", "--mount", "--pid", "--mount-proc", "--kill-child"]


@pytest.fixture
def namespace_support():
    try:
        check = [*UNSHARE, "ip", "link", "add", "type", "veth"]
        subprocess.run(check, check=True, capture_output=True, text=True)
    except (FileNotFoundError, subprocess.CalledProcessError) as error:
        cause = getattr(error, "stderr", error)
        pytest.skip(f"network namespaces need Linux, root, unshare and iproute2: {cause}")


def test_nodes_in_separate_network_namespaces_train_one_model(namespace_support, tmp_path):
    result = subprocess.run(
        [*UNSHARE, sys.executable, "-m", "tests.two_namespaces", "head", tmp_path],
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    run = automed.show(storage=tmp_path)
    assert [(row.state, round(row.epochs)) for row in run.table] == [("complete", 2)]
    assert list((tmp_path / "worker_cache").glob("downloads/*.npy"))


@pytest.mark.parametrize(
    ("node_address", "user_settings", "expected"),
    [
        ("192.0.2.1", {}, {"GLOO": "eth1", "NCCL": "=eth1"}),
        ("2001:db8::1", {}, {"GLOO": "eth1", "NCCL": "=eth1"}),
        ("localhost", {}, {"GLOO": "lo", "NCCL": "=lo"}),
        ("192.0.2.1", {"GLOO": "ib0"}, {"GLOO": "ib0", "NCCL": "=eth1"}),
        ("192.0.2.1", {"NCCL": "^docker"}, {"GLOO": "eth1", "NCCL": "^docker"}),
        ("192.0.2.99", {}, {}),  # behind NAT: torch's defaults apply
    ],
)
def test_interface_has_node_address_unless_user_sets_one(
    node_address, user_settings, expected, monkeypatch
):
    with configure_ray_environment():
        from automed.execution.rendezvous import _select_interface

    interfaces = {"lo": ["127.0.0.1"], "eth0": ["192.0.2.10"], "eth1": ["192.0.2.1", "2001:db8::1"]}
    table = {name: [SimpleNamespace(address=ip) for ip in ips] for name, ips in interfaces.items()}
    monkeypatch.setattr("psutil.net_if_addrs", lambda: table)
    variables = {f"{backend}_SOCKET_IFNAME": value for backend, value in user_settings.items()}
    with mock.patch.dict(os.environ, variables, clear=True):
        _select_interface(node_address)
        actual = {name.removesuffix("_SOCKET_IFNAME"): value for name, value in os.environ.items()}
    assert actual == expected


def test_rendezvous_failure_reports_cause():
    with configure_ray_environment():
        from ray.exceptions import RayTaskError
        from ray.train.v2.api.exceptions import ControllerError

        from automed.execution.ray_train import _translate_error

    task_error = RayTaskError("execute", "Traceback", RuntimeError("Connection refused"))
    error = _translate_error(ControllerError(task_error.as_instanceof_cause()))
    assert str(error) == "its workers failed (RuntimeError: Connection refused)"
