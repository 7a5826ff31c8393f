"""The heartbeat in writer.json: a run's current writer, and its elapsed and remaining time."""

import math
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from pydantic import BaseModel, Field

from automed.core.errors import AutomedError, InputError

HEARTBEAT_INTERVAL_SECONDS = 3


class Heartbeat(BaseModel):
    """The content of writer.json. The field names are stored keys."""

    host: str = Field(default_factory=socket.gethostname)
    pid: int = Field(default_factory=os.getpid)
    token: str = Field(default_factory=lambda: secrets.token_hex(8))  # unique per writer
    active: bool = True
    beat: float = 0  # the Unix time of the write
    seconds: float = 0  # elapsed, over all of the run's commands
    seconds_left: float | None = None  # remaining of --time

    def create_lock_error(self, run_name: str) -> InputError:
        """Return the error for a second writer, which names this one."""
        return InputError(
            f"The run {run_name} is being written by process {self.pid} on {self.host}. "
            "Wait for that process to end, or stop it."
        )


class BudgetTimer:
    """Continues the times of `previous_heartbeat`.

    It is paused until `start`, so a resume that fails early consumes none of the time budget.
    """

    def __init__(self, previous_heartbeat: Heartbeat | None) -> None:
        self.previous_heartbeat = previous_heartbeat or Heartbeat()
        self._initial_heartbeat = Heartbeat(
            seconds=self.previous_heartbeat.seconds,
            seconds_left=self.previous_heartbeat.seconds_left,
        )
        self._start_time = math.nan
        self._get_deadline: Callable[[], float] | None = None

    def start(self, start_time: float, get_deadline: Callable[[], float]) -> None:
        """Count from `start_time`. Both it and the result of `get_deadline` are Unix times."""
        self._start_time = start_time
        self._get_deadline = get_deadline

    def create_heartbeat(self, is_active: bool = True) -> Heartbeat:
        """Return a heartbeat with the current times. `is_active` false releases the run."""
        update: dict[str, object] = {"active": is_active, "beat": time.time()}
        if self._get_deadline:
            seconds_left = max(0, self._get_deadline() - time.time())
            update["seconds"] = self.previous_heartbeat.seconds + time.time() - self._start_time
            update["seconds_left"] = seconds_left if math.isfinite(seconds_left) else None
        return self._initial_heartbeat.model_copy(update=update)


@contextmanager
def run_periodically(action: Callable[[], object], timeout_seconds: float) -> Iterator[None]:
    """Call `action` in a thread at every heartbeat interval, and once more when the block ends.

    The last call is awaited for `timeout_seconds`. I/O errors are ignored here, because the run's
    next foreground write retries and reports them.
    """
    stop_event = threading.Event()

    def repeat_action() -> None:
        is_last = False
        while not is_last:
            is_last = stop_event.wait(HEARTBEAT_INTERVAL_SECONDS)
            with suppress(OSError, AutomedError):
                action()

    thread = threading.Thread(target=repeat_action, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join(timeout_seconds)
