"""Settings for every Ray cluster that automed connects to."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from automed.core.errors import AutomedError
from automed.execution import ray_compat

_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # would upload the working directory, with patient data
    "RAY_ENABLE_AUTO_CONNECT": "0",  # a stray call after shutdown would start an unconfigured Ray
    "TUNE_DISABLE_AUTO_INIT": "1",
}


@contextmanager
def override_environment(**variables: str) -> Iterator[None]:
    """Set environment variables. On exit, also revert every change that the block made."""
    original = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - original.keys():
            del os.environ[name]
        os.environ.update(original)


@contextmanager
def configure_ray_environment(**environment: str) -> Iterator[None]:
    """Import Ray with automed's settings and `environment`, which apply until the block ends."""
    auth_mode = {"RAY_AUTH_MODE": os.environ.get("RAY_AUTH_MODE", "token")}
    with (
        override_environment(**(_ENVIRONMENT | auth_mode | environment)),
        ray_compat.disable_uv_runtime_env(),
        ray_compat.disable_sigterm_handler(),
    ):
        ray_compat.reload_auth_token()
        yield


def init_ray(address: str, **options: Any) -> Any:
    """Call `ray.init` without log forwarding, and keep this process's SIGTERM handler.

    Ray's native handler would abort the process three seconds into a graceful stop.
    """
    import ray

    handler = signal.getsignal(signal.SIGTERM)
    try:
        return ray.init(address, configure_logging=False, log_to_driver=False, **options)
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def check_not_connected() -> None:
    """Raise `AutomedError` if this process already has a connection to Ray."""
    import ray

    if ray.is_initialized():
        raise AutomedError(
            "This process is already connected to Ray, and automed makes its own connection. "
            "Call ray.shutdown() first, and give `address` to use that cluster."
        )
