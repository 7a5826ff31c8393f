"""Runs a generator in lockstep on several Ray Train workers."""

import queue
import secrets
import tempfile
import threading
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.torch.torch_trainer import TorchTrainer
from torch import distributed

from automed.core.errors import ServiceUnavailableError, WorkerDiedError, describe_error
from automed.execution import ray_compat
from automed.execution.capacity import SCHEDULING_TIMEOUT_SECONDS, create_scheduling_timeout_error
from automed.execution.rendezvous import BoundTorchConfig
from automed.execution.resources import WorkerAllocation
from automed.execution.settings import override_environment

_POLL_SECONDS = 0.2
_WORKER_START_TIMEOUT_SECONDS = 60  # Ray Train's, for each attempt
_ENVIRONMENT = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5", "RAY_TRAIN_METRICS_ENABLED": "0"}


class EventChannel:
    """An actor through which rank 0 sends an event, and waits for the consumer's reply."""

    def __init__(self) -> None:
        self._events: queue.Queue[bytes] = queue.Queue()
        self._replies: queue.Queue[bool] = queue.Queue()

    def send_event(self, pickled_event: bytes) -> bool:
        """Block until the event is acknowledged, and return whether to continue."""
        self._events.put(pickled_event)
        return self._replies.get()

    def poll_event(self) -> bytes | None:
        with suppress(queue.Empty):
            return self._events.get(timeout=_POLL_SECONDS)
        return None

    def acknowledge_event(self, should_continue: bool) -> None:
        self._replies.put(should_continue)


def stream_distributed[Event](
    function: Callable[[], Iterable[Event]], name: str, workers: WorkerAllocation
) -> Generator[Event, None, None]:
    """Yield the events of rank 0. Closing the generator stops the workers and frees them."""
    options = {"num_cpus": 0, "max_concurrency": 3, "scheduling_strategy": "DEFAULT"}
    channel: Any = ray.remote(EventChannel).options(**options).remote()
    errors: list[Exception] = []
    with tempfile.TemporaryDirectory() as storage_path, override_environment(**_ENVIRONMENT):
        worker_loop = partial(_run_worker_loop, function, channel)
        trainer = _create_trainer(worker_loop, name, workers, storage_path)

        def run_trainer() -> None:
            try:
                trainer.fit()
            except Exception as error:
                errors.append(error)

        trainer_thread = threading.Thread(target=run_trainer, daemon=True)
        trainer_thread.start()
        try:
            while trainer_thread.is_alive():
                if (pickled_event := ray.get(channel.poll_event.remote())) is not None:
                    yield cloudpickle.loads(pickled_event)
                    channel.acknowledge_event.remote(True)
        except GeneratorExit:
            channel.acknowledge_event.remote(False)
            trainer_thread.join()
            raise
        except RayError as error:
            errors.append(error)
        finally:
            ray.kill(channel)
    if errors:
        raise _translate_error(errors[0]) from errors[0]


def _create_trainer(
    worker_loop: Callable[[], None], name: str, workers: WorkerAllocation, storage_path: str
) -> TorchTrainer:
    use_gpu = bool(workers.gpus_per_worker)
    gpu_resources = {"GPU": workers.gpus_per_worker} if use_gpu else {}
    # Only scheduling is retried here. The caller restarts a failed job with its remaining time.
    failure_config = FailureConfig(
        controller_failure_limit=SCHEDULING_TIMEOUT_SECONDS // _WORKER_START_TIMEOUT_SECONDS,
        max_preemption_failures=0,
    )
    return TorchTrainer(
        worker_loop,
        torch_config=BoundTorchConfig(backend="cpu:gloo,cuda:nccl" if use_gpu else "gloo"),
        scaling_config=ScalingConfig(
            num_workers=workers.world_size,
            use_gpu=use_gpu,
            resources_per_worker={"CPU": workers.cpus_per_worker, **gpu_resources},
        ),
        run_config=RunConfig(
            name=f"{name.replace(' ', '-')}-{secrets.token_hex(2)}",
            storage_path=storage_path,
            failure_config=failure_config,
        ),
    )


def _run_worker_loop(function: Callable[[], Iterable[object]], channel: Any) -> None:
    is_rank_zero = distributed.get_rank() == 0
    for event in function():
        reply = [is_rank_zero and ray.get(channel.send_event.remote(cloudpickle.dumps(event)))]
        distributed.broadcast_object_list(reply, src=0)
        if not reply[0]:
            return


def _translate_error(error: Exception) -> Exception:
    """Convert a Ray Train error to `ServiceUnavailableError` or the retryable `WorkerDiedError`.

    A rank cannot distinguish the death of a peer from its own error, so both are retryable.
    """
    failure: BaseException = getattr(error, "controller_failure", error)
    if ray_compat.is_worker_startup_timeout(failure):
        return create_scheduling_timeout_error()
    if isinstance(failure, RayTaskError):  # from init_process_group, for example
        failure = failure.cause
    causes = list(getattr(failure, "worker_failures", {}).values()) or [failure]
    for cause in causes:
        if isinstance(cause, ServiceUnavailableError):
            return cause
    return WorkerDiedError(f"its workers failed ({describe_error(causes[0])})")
