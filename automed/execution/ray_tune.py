"""Runs a `TrialController`'s trials on Ray Tune, in reused actors."""

import gc
import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ray import tune
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from automed.core.errors import AutomedError, ServiceUnavailableError, WorkerDiedError
from automed.execution import ray_compat
from automed.execution.base import Decision, TrialController
from automed.execution.capacity import CapacityMonitor
from automed.execution.file_server import FileServerClient
from automed.execution.resources import WorkerAllocation
from automed.execution.settings import override_environment
from automed.execution.worker_task import WorkerTask
from automed.training.device import configure_training_process, release_memory

_TUNE_ENVIRONMENT = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new reporter prints to stdout even with verbose=0
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": str(10**9),
    "TUNE_RESULT_BUFFER_LENGTH": "1",
}
# The actor of a distributed trial reserves no CPU, so it cannot starve its own workers.
_COORDINATOR_RESOURCES: dict[str, float] = {"memory": 2**20}


def run_tune_trials(
    controller: TrialController[Any],
    workers: WorkerAllocation,
    scratch_directory: Path,
    file_server: FileServerClient | None = None,
    capacity_monitor: CapacityMonitor | None = None,
) -> None:
    """Run trials until the controller proposes none and none is active."""
    is_distributed = workers.world_size > 1
    bundle = {"CPU": workers.cpus_per_worker, "GPU": workers.gpus_per_worker}
    placement = tune.PlacementGroupFactory([_COORDINATOR_RESOURCES if is_distributed else bundle])
    adapter = _ControllerAdapter(controller, workers, file_server, capacity_monitor)
    # This logger would warn that the result files, which are disabled, are missing.
    logging.getLogger("ray.tune.analysis").setLevel(logging.ERROR)
    tuner = tune.Tuner(
        tune.with_resources(TrialActor, placement),
        tune_config=tune.TuneConfig(
            search_alg=_Searcher(adapter),
            scheduler=_Scheduler(adapter),
            num_samples=-1,
            max_concurrent_trials=workers.concurrency,
            reuse_actors=not is_distributed,  # Ray Train's workers are freed when the actor exits
            trial_name_creator=lambda trial: f"trial{trial.config['trial_id']}",
            trial_dirname_creator=lambda _: "trial",  # nothing is stored there
        ),
        run_config=tune.RunConfig(
            name="search",
            storage_path=str(scratch_directory),
            verbose=0,
            callbacks=[adapter],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )
    try:
        with override_environment(**_TUNE_ENVIRONMENT):
            tuner.fit()
    except Exception:
        if adapter.error:
            raise adapter.error from None
        raise


class _Payload[Value]:
    """Holds a large value in a config or result, which Tune copies often and retains."""

    def __init__(self, value: Value) -> None:
        self.value: Value | None = value

    def pop_value(self) -> Value:
        value, self.value = self.value, None
        assert value is not None
        return value

    def __deepcopy__(self, memo: object) -> "_Payload[Value]":
        return self


class TrialActor(tune.Trainable):
    """Runs trials one after another. For a distributed trial, it only relays the events."""

    def setup(self, config: dict[str, Any]) -> None:
        task: WorkerTask[Any] = config["task"].pop_value()
        gc.freeze()  # a collection that scans the libraries takes longer than a short trial
        self._process_settings = ExitStack()  # never closed, so device caches outlive a trial
        if task.workers.world_size == 1:
            self._process_settings.enter_context(
                configure_training_process(
                    task.workers.cpus_per_worker, task.workers.gpus_per_worker
                )
            )
        self._start_task(task)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        release_memory()
        self._start_task(new_config["task"].pop_value())
        return True

    def step(self) -> dict[str, Any]:
        try:
            event = next(self._events)
            if getattr(event, "is_final", False):
                self.cleanup()  # frees distributed workers before the driver plans the next trial
            return {"event": _Payload(event)}
        except (WorkerDiedError, ServiceUnavailableError) as error:
            return {"error": _Payload(error)}

    def cleanup(self) -> None:
        self._events.close()

    def _start_task(self, task: WorkerTask[Any]) -> None:
        self._events = task.run_job() if task.workers.world_size == 1 else task.run_distributed()


class _ControllerAdapter(tune.Callback):
    """Translates between Tune and the controller. A restarted trial is a new trial to Tune."""

    def __init__(
        self,
        controller: TrialController[Any],
        workers: WorkerAllocation,
        file_server: FileServerClient | None,
        capacity_monitor: CapacityMonitor | None,
    ) -> None:
        self.error: AutomedError | None = None  # the original, which Tune wraps in a `TuneError`
        self._controller, self._workers = controller, workers
        self._file_server, self._capacity_monitor = file_server, capacity_monitor
        self._active_tune_ids: set[str] = set()

    def suggest_config(self, tune_id: str) -> Any:
        """Return a trial's config, None to be polled again, or `Searcher.FINISHED`."""
        with self._record_error():
            is_full = len(self._active_tune_ids) >= self._poll_capacity()
            if is_full and self._controller.has_pending_trials():
                return None
            trial = self._controller.propose_trial()
        if trial is None:
            return None if self._active_tune_ids else Searcher.FINISHED
        self._active_tune_ids.add(tune_id)
        task = WorkerTask(trial.job, self._workers, trial.name, self._file_server)
        return {"trial_id": trial.trial_id, "name": trial.name, "task": _Payload(task)}

    def handle_result(self, trial: TuneTrial, result: dict[str, Any]) -> Decision:
        """Pass one result of `TrialActor.step` to the controller."""
        trial.config["task"].value = None  # the actor has its own copy
        with self._record_error():
            if "error" in result:
                error = result["error"].pop_value()
                if not isinstance(error, WorkerDiedError):
                    raise error
                self._report_worker_failure(trial, str(error))
                return Decision.STOP
            event = result["event"].pop_value()
            decision = self._controller.handle_event(trial.config["trial_id"], event)
        if decision is Decision.STOP:
            self._active_tune_ids.discard(trial.trial_id)
        return decision

    def on_step_begin(self, iteration: int, trials: list[TuneTrial], **info: Any) -> None:
        with self._record_error():
            self._poll_capacity()

    def on_trial_start(
        self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: Any
    ) -> None:
        ray_compat.set_trial_task_name(trial, trial.config["name"])

    def on_trial_complete(
        self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: Any
    ) -> None:
        ray_compat.clear_trial_statistics(trial)

    def on_trial_error(
        self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: Any
    ) -> None:
        with self._record_error():
            self._report_worker_failure(trial, WorkerDiedError.DEFAULT_MESSAGE)

    def _report_worker_failure(self, trial: TuneTrial, cause: str) -> None:
        if trial.trial_id in self._active_tune_ids:
            self._active_tune_ids.remove(trial.trial_id)
            self._controller.handle_worker_failure(trial.config["trial_id"], cause)

    def _poll_capacity(self) -> float:
        if self._capacity_monitor is None:
            return math.inf
        return self._capacity_monitor.poll_trial_capacity(self._controller.has_pending_trials())

    @contextmanager
    def _record_error(self) -> Iterator[None]:
        try:
            yield
        except AutomedError as error:
            self.error = error
            raise

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # Tune pickles callbacks into snapshots, which are never read: the run directory is the
        # source of truth.
        return object, ()


class _Searcher(Searcher):
    def __init__(self, adapter: _ControllerAdapter) -> None:
        super().__init__()
        self._adapter = adapter

    def suggest(self, trial_id: str) -> Any:
        return self._adapter.suggest_config(trial_id)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Do nothing: the adapter has already informed the controller."""

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).touch()


class _Scheduler(FIFOScheduler):
    def __init__(self, adapter: _ControllerAdapter) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._adapter = adapter

    def on_trial_result(
        self, tune_controller: Any, trial: TuneTrial, result: dict[str, Any]
    ) -> str:
        decision = self._adapter.handle_result(trial, result)
        return self.STOP if decision is Decision.STOP else self.CONTINUE
