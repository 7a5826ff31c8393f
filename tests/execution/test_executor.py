"""The `Executor` contract, with jobs that train nothing."""

import itertools
import os
import time
from collections import deque
from contextlib import closing

import pytest

from automed.core.config import parse_search_config
from automed.core.errors import WorkerDiedError
from automed.execution.base import Decision, RetryPolicy, Trial
from automed.execution.local import LocalExecutor
from automed.execution.resources import WorkerAllocation

pytestmark = pytest.mark.slow

ONE_WORKER = WorkerAllocation(concurrency=1, cpus_per_worker=1, gpus_per_worker=0)


@pytest.fixture
def executor():
    with closing(LocalExecutor(parse_search_config(gpus=0))) as executor:
        yield executor


def count_events(context):
    yield from itertools.count(1)


def fail_after_first_event(context):
    yield 1
    raise WorkerDiedError("simulated failure")


def exit_process(context):
    os._exit(1)


class RecordingController:
    """Stops each trial at the event that equals its `trial_id`."""

    def __init__(self, jobs):
        self.pending = deque(Trial(key, f"run trial{key}", job) for key, job in jobs.items())
        self.events, self.failures = [], []

    def has_pending_trials(self):
        return bool(self.pending)

    def propose_trial(self):
        return self.pending.popleft() if self.pending else None

    def handle_event(self, trial_id, event):
        self.events.append((trial_id, event))
        return Decision.STOP if event == trial_id else Decision.CONTINUE

    def handle_worker_failure(self, trial_id, cause):
        self.failures.append((trial_id, cause))


@pytest.mark.parametrize("uses_tune", [False, True])
def test_controller_stops_trials_and_receives_failures(executor, uses_tune):
    jobs = {2: count_events, 5: fail_after_first_event, 1: count_events}
    expected_failures = [(5, "simulated failure")]
    if uses_tune:
        jobs[6] = exit_process
        expected_failures.append((6, WorkerDiedError.DEFAULT_MESSAGE))
    controller = RecordingController(jobs)
    if uses_tune:
        executor.run_trials(controller, ONE_WORKER)
    else:
        while executor.run_next_trial(controller, ONE_WORKER):
            pass
    assert controller.events == [(2, 1), (2, 2), (5, 1), (1, 1)]
    assert controller.failures == expected_failures


def test_job_is_attempted_three_times_without_new_checkpoint(executor):
    events = []
    with pytest.raises(WorkerDiedError):
        events.extend(executor.run_job(fail_after_first_event, ONE_WORKER, "job", RetryPolicy([])))
    assert events == [1, 1, 1]


def test_new_checkpoint_resets_failure_count(tmp_path):
    policy = RetryPolicy([tmp_path / "checkpoint"])
    assert [policy.should_retry(), policy.should_retry()] == [True, True]
    (tmp_path / "checkpoint").touch()
    assert [policy.should_retry() for _ in range(3)] == [True, True, False]


def test_queue_seconds_count_from_submission(executor, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 100.0)
    events = executor.run_job(lambda context: [context.queue_seconds], ONE_WORKER, "job")
    monkeypatch.setattr(time, "time", lambda: 107.0)
    assert list(events) == [7]
