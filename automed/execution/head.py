"""The process that owns the private Ray cluster, so that Ray starts while the driver plans."""

import json
import shutil
import sys
from pathlib import Path

import psutil

from automed.execution import ray_compat
from automed.execution.local_cluster import (
    ADDRESSES_FILE,
    LOOPBACK,
    apply_local_ray_settings,
    kill_descendants,
)
from automed.execution.settings import init_ray
from automed.storage.atomic_files import write_bytes

_OBJECT_STORE_BYTES = 128 * 2**20  # small, because workers share pixels by memory mapping


def run_head_process(temp_directory: str, cpu_count: int, gpu_count: int) -> None:
    """Start the cluster, write its addresses to `temp_directory`, and block until killed."""
    ray_directory = Path(temp_directory)
    with apply_local_ray_settings(ray_directory):
        with ray_compat.disable_log_monitor():
            context = init_ray(
                "local",
                num_cpus=cpu_count,
                num_gpus=gpu_count,
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=True,
                dashboard_host=LOOPBACK,
                _node_ip_address=LOOPBACK,
                _temp_dir=temp_directory,
                _system_config={"preload_python_modules": ["automed.execution.preload"]},
            )
        addresses = [context.address_info["gcs_address"], context.dashboard_url]
        write_bytes(ray_directory / ADDRESSES_FILE, json.dumps(addresses).encode())
        sys.stdin.read()  # returns only if the driver was killed
        process = psutil.Process()
        kill_descendants(process)
        shutil.rmtree(ray_directory, ignore_errors=True)
        process.kill()  # Ray's exit handler would wait for the node
