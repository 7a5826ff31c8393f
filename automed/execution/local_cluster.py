"""The private local Ray cluster: bound to loopback, token-protected, without outbound requests.

Start Ray only through `LocalRayCluster`. With its defaults, Ray binds every interface and probes
the cloud providers' metadata addresses.
"""

import json
import os
import secrets
import shutil
import site
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from automed.core.console import redirect_library_output
from automed.core.errors import AutomedError
from automed.execution import ray_compat
from automed.execution.settings import (
    check_not_connected,
    configure_ray_environment,
    init_ray,
    override_environment,
)

LOOPBACK = "127.0.0.1"
ADDRESSES_FILE = "addresses.json"
_TOKEN_FILE, _HEAD_LOG_FILE = "token", "head.log"
_MAX_TEMP_ROOT_LENGTH = 20  # Ray adds about 64 bytes, and macOS limits a socket path to 103
_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"

_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, forces loopback on Linux too
    "RAY_GRAFANA_HOST": "DISABLED",
    "RAY_AUTH_MODE": "token",
    "GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",  # only the driver fetches weights
}


@dataclass(frozen=True)
class ClusterInfo:
    """How to reach a started `LocalRayCluster`."""

    dashboard_url: str
    token_file: Path
    scratch_directory: Path  # private, and deleted with the cluster


class LocalRayCluster:
    """A one-node Ray cluster. It starts immediately in the background, and runs until `close`."""

    def __init__(self, cpu_count: int, gpu_count: int) -> None:
        with ExitStack() as stack:
            self._ray_directory = ray_directory = stack.enter_context(create_ray_directory())
            program = (
                f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; "
                "from automed.execution.head import run_head_process; "
                f"run_head_process({str(ray_directory)!r}, {cpu_count!r}, {gpu_count!r})"
            )
            with (ray_directory / _HEAD_LOG_FILE).open("wb") as log:
                self._head_process = stack.enter_context(
                    subprocess.Popen(
                        [sys.executable, "-c", program],
                        stdin=subprocess.PIPE,
                        stdout=log,
                        stderr=log,
                        start_new_session=True,  # only the driver receives Ctrl-C
                    )
                )
            stack.callback(self._kill_processes)
            self.close = stack.pop_all().close

    @contextmanager
    def connect_driver(self, log_file: Path) -> Iterator[ClusterInfo]:
        """Connect this process, with Ray's output in `log_file`. On exit, stop the cluster."""
        with ExitStack() as stack:
            stack.callback(self.close)
            stack.enter_context(apply_local_ray_settings(self._ray_directory))
            stack.enter_context(redirect_library_output(log_file))
            stack.callback(self._copy_error_logs, log_file)
            import ray

            gcs_address, dashboard_address = self._wait_for_addresses()
            stack.callback(ray.shutdown)
            init_ray(gcs_address, _node_ip_address=LOOPBACK, _temp_dir=str(self._ray_directory))
            yield ClusterInfo(
                f"http://{dashboard_address}",
                self._ray_directory / _TOKEN_FILE,
                self._ray_directory,
            )

    def _wait_for_addresses(self) -> list[str]:
        while not (self._ray_directory / ADDRESSES_FILE).exists():
            if self._head_process.poll() is not None:
                head_output = (
                    (self._ray_directory / _HEAD_LOG_FILE).read_text(errors="replace").strip()
                )
                raise AutomedError(f"Ray could not start. {head_output.rpartition(os.linesep)[2]}")
            time.sleep(0.02)
        return list(json.loads((self._ray_directory / ADDRESSES_FILE).read_bytes()))

    def _copy_error_logs(self, log_file: Path) -> None:
        worker_logs = sorted(self._ray_directory.glob("session_latest/logs/worker-*.err"))
        with suppress(OSError), log_file.open("ab") as log:
            for path in (self._ray_directory / _HEAD_LOG_FILE, *worker_logs):
                log.write(path.read_bytes())

    def _kill_processes(self) -> None:
        """Ray's own shutdown misses busy workers, and the processes of an interrupted start."""
        if self._head_process.poll() is None:
            head = psutil.Process(self._head_process.pid)
            try:
                head.suspend()  # so that it starts no more processes
                kill_descendants(head)
            finally:  # even after a second Ctrl-C, since Ray's processes exit with the head
                head.kill()


@contextmanager
def create_ray_directory() -> Iterator[Path]:
    """Yield a temporary directory for Ray that contains a new authentication token."""
    root = tempfile.gettempdir()
    if len(root) > _MAX_TEMP_ROOT_LENGTH:
        root = "/tmp"
    ray_directory = Path(tempfile.mkdtemp(prefix="am", dir=root))
    try:
        (ray_directory / _TOKEN_FILE).touch(mode=0o600)
        (ray_directory / _TOKEN_FILE).write_text(secrets.token_hex(32))
        # The dashboard skips its metadata probe only if this file is in $HOME.
        (ray_directory / "ray_bootstrap_config.yaml").write_text("{}")
        yield ray_directory
    finally:
        shutil.rmtree(ray_directory, ignore_errors=True)


@contextmanager
def apply_local_ray_settings(ray_directory: Path) -> Iterator[None]:
    """Apply the private settings to nodes that start in the block, and to their driver."""
    with configure_ray_environment(
        **_ENVIRONMENT, RAY_AUTH_TOKEN=(ray_directory / _TOKEN_FILE).read_text()
    ):
        check_not_connected()
        override_home = override_environment(
            HOME=str(ray_directory), PYTHONUSERBASE=site.getuserbase()
        )
        with ray_compat.force_loopback(), ray_compat.decorate_dashboard_start(override_home):
            yield


def kill_descendants(root: psutil.Process) -> None:
    """Kill every descendant of `root`, but not `root` itself."""
    for process in root.children(recursive=True):
        with suppress(psutil.Error):
            process.kill()
