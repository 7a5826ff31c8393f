"""Connection to a running Ray cluster, from one of its nodes."""

import logging
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from automed.core.errors import InputError, describe_error
from automed.execution.packaging import stage_package
from automed.execution.settings import check_not_connected, configure_ray_environment, init_ray

PACKAGE_UPLOADED_VARIABLE = "AUTOMED_SHIPPED"  # set in a Ray job that uploaded the package
_CONNECT_TIMEOUT_SECONDS = 5


def check_address(address: str | None) -> None:
    """Raise `InputError` for an invalid or unreachable address, which Ray retries for minutes."""
    if address and "://" in address:
        raise InputError(
            f"--address {address}: give `auto` or the head's HOST:PORT, on one of the cluster's "
            "nodes. From another machine, `automed submit` sends a job to the dashboard's URL."
        )
    if address not in (None, "auto"):
        try:
            parts = urlsplit(f"//{address}")
            if not (parts.hostname and parts.port):
                raise ValueError("not HOST:PORT")
            socket.create_connection((parts.hostname, parts.port), _CONNECT_TIMEOUT_SECONDS).close()
        except (OSError, ValueError) as error:
            raise InputError(
                f"--address {address}: no cluster answers ({error}). Give `auto`, or the head's "
                "HOST:PORT."
            ) from None


@contextmanager
def connect_cluster(address: str) -> Iterator[Path]:
    """Connect to `address`, upload only the automed package, and yield a scratch directory."""
    with configure_ray_environment(), tempfile.TemporaryDirectory(prefix="automed") as scratch:
        import ray

        check_not_connected()
        runtime_env = None
        if PACKAGE_UPLOADED_VARIABLE not in os.environ:
            runtime_env = {"py_modules": [str(stage_package(Path(scratch)))]}
        logging.getLogger("ray").setLevel(logging.ERROR)
        try:
            try:
                init_ray(address, runtime_env=runtime_env)
            except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
                raise InputError(
                    f"--address {address}: could not join ({describe_error(error)}). Run this on "
                    "one of the cluster's nodes, with its token in RAY_AUTH_TOKEN."
                ) from error
            yield Path(scratch)
        finally:
            ray.shutdown()
