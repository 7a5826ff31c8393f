"""All access to Ray's private API. Check this module and its tests when upgrading Ray.

Each function imports Ray itself, because the caller must set Ray's environment variables first.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


@contextmanager
def _replace_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)  # fails if a Ray release removes the attribute
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


def reload_auth_token() -> None:
    """Discard the authentication mode and token that Ray cached for an earlier connection."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    Config.initialize("")  # first, or a gRPC thread may reload the token under the old mode
    AuthenticationTokenLoader.instance().reset_cache()


def disable_uv_runtime_env() -> AbstractContextManager[None]:
    """Prevent the upload of the working directory under `uv run`, even if Ray is already loaded."""
    from ray._private import ray_constants

    return _replace_attribute(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


def disable_sigterm_handler() -> AbstractContextManager[None]:
    """Prevent Ray from replacing the Python handler of SIGTERM, which saves the run's state."""
    from ray._private import utils

    return _replace_attribute(utils, "set_sigterm_handler", _do_nothing)


def force_loopback() -> AbstractContextManager[None]:
    """Stop Ray from rewriting 127.0.0.1 to the routable address, even if Ray is already loaded."""
    from ray._private import ray_constants

    return _replace_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False)


def decorate_dashboard_start(
    decorator: Callable[[Callable[..., Any]], Callable[..., Any]],
) -> AbstractContextManager[None]:
    """Apply `decorator` to the function that starts the dashboard process."""
    from ray._private import services

    return _replace_attribute(services, "start_api_server", decorator(services.start_api_server))


def disable_log_monitor() -> AbstractContextManager[None]:
    """Skip the process that only relays worker output, which automed reads from the log files."""
    from ray._private.node import Node

    return _replace_attribute(Node, "start_log_monitor", _do_nothing)


def set_trial_task_name(trial: Any, name: str) -> None:
    """Name a Tune trial's tasks in the dashboard. Its reused actor cannot carry a trial's name."""
    actor = trial.temporary_state.ray_actor
    vars(actor).pop("train", None)  # the previous trial's named method
    actor.train = actor.train.options(name=name)


def clear_trial_statistics(trial: Any) -> None:
    """Free a finished Tune trial's running metrics, which the driver would otherwise retain."""
    trial.run_metadata.metric_analysis.clear()
    trial.run_metadata.metric_n_steps.clear()


def get_torch_backend_class() -> Any:
    """Return the base class of Ray Train's torch backends."""
    from ray.train.torch.config import _TorchBackend

    return _TorchBackend


def is_worker_startup_timeout(error: BaseException) -> bool:
    """Return whether Ray Train failed because its workers could not be scheduled."""
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

    return isinstance(error, WorkerGroupStartupTimeoutError)
