"""Each use of Ray's private API, so that a Ray upgrade fails here. No test starts a cluster."""

import ast
import inspect
import os
import signal
from types import SimpleNamespace

import pytest

from automed.execution import apply_local_ray_settings, create_ray_directory, ray_compat
from automed.execution.settings import configure_ray_environment, override_environment
from tests.helpers import ROOT


@pytest.fixture(autouse=True, scope="module")
def import_ray():
    with configure_ray_environment():
        pass


def list_dotted_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and "(" not in ast.unparse(node):
            yield ast.unparse(node)


def test_only_ray_compat_uses_private_ray_names():
    files = {
        file.relative_to(ROOT).as_posix()
        for file in (ROOT / "automed").rglob("*.py")
        for name in list_dotted_names(file.read_text(encoding="utf-8"))
        if name.startswith("ray.") and "._" in name.replace(".__", ".")
    }
    assert files == {"automed/execution/ray_compat.py"}


def test_reload_auth_token_discards_cached_token():
    from ray._raylet import AuthenticationTokenLoader

    for token in ("a" * 64, "b" * 64):
        with configure_ray_environment(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token):
            assert AuthenticationTokenLoader.instance().get_raw_token() == token


def test_uv_runtime_env_is_disabled_after_import(monkeypatch):
    from ray._private import ray_constants, worker

    assert "ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV" in inspect.getsource(worker)
    monkeypatch.setattr(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", True)
    with configure_ray_environment():
        assert not ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV
    assert ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV


def test_sigterm_handler_is_not_replaced():
    from ray._private import utils, worker

    assert "utils.set_sigterm_handler(" in inspect.getsource(worker)
    handler = signal.getsignal(signal.SIGTERM)
    with configure_ray_environment():
        utils.set_sigterm_handler(lambda *_: None)
    assert signal.getsignal(signal.SIGTERM) is handler


def test_loopback_is_forced_after_import(monkeypatch):
    from ray._private import ray_constants, services

    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(services)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    with ray_compat.force_loopback():
        assert not ray_constants.ENABLE_RAY_CLUSTER


def test_dashboard_starts_with_private_home(monkeypatch):
    from ray._private import node, services

    assert "services.start_api_server(" in inspect.getsource(node)
    monkeypatch.setattr(services, "start_api_server", lambda: os.environ["HOME"])
    with create_ray_directory() as ray_directory, apply_local_ray_settings(ray_directory):
        assert services.start_api_server() == str(ray_directory) != os.environ.get("HOME")
        assert (ray_directory / "ray_bootstrap_config.yaml").exists()


def test_log_monitor_is_disabled_within_block():
    from ray._private.node import Node

    assert "self.start_log_monitor()" in inspect.getsource(Node)
    original = Node.start_log_monitor
    with ray_compat.disable_log_monitor():
        assert Node.start_log_monitor(None) is None  # the original would access the node
    assert Node.start_log_monitor is original


def create_tune_trial():
    from ray.tune.experiment import Trial

    return Trial("unregistered", stub=True)


def test_task_name_replaces_that_of_previous_trial():
    class Actor:
        train = SimpleNamespace(options=lambda name: name)

    trial = create_tune_trial()
    trial.set_ray_actor(None)
    assert trial.temporary_state.ray_actor is None
    trial.temporary_state.ray_actor = actor = Actor()
    for name in ("run trial1", "run trial2"):
        ray_compat.set_trial_task_name(trial, name)
        assert actor.train == name


def test_trial_statistics_are_cleared():
    trial = create_tune_trial()
    trial.run_metadata.update_metric("score", 1.0)
    assert trial.metric_analysis and trial.metric_n_steps
    ray_compat.clear_trial_statistics(trial)
    assert not trial.metric_analysis and not trial.metric_n_steps


def test_torch_backend_class_is_default_backend():
    from ray.train.torch import TorchConfig

    backend_class = ray_compat.get_torch_backend_class()
    assert backend_class is TorchConfig().backend_cls
    parameters = list(inspect.signature(backend_class.on_start).parameters)
    assert parameters == ["self", "worker_group", "backend_config"]


def test_worker_startup_timeout_is_recognized():
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

    assert ray_compat.is_worker_startup_timeout(WorkerGroupStartupTimeoutError(num_workers=2))
    assert not ray_compat.is_worker_startup_timeout(TimeoutError())


def test_override_environment_reverts_all_changes(monkeypatch):
    monkeypatch.setenv("AUTOMED_DELETED", "1")
    expected = dict(os.environ)
    with override_environment(AUTOMED_OVERRIDDEN="1"):
        assert os.environ["AUTOMED_OVERRIDDEN"] == "1"
        os.environ["AUTOMED_ADDED"] = os.environ.pop("AUTOMED_DELETED")
    assert dict(os.environ) == expected
