"""Mutual exclusion for a run in S3. The writer renews writer.json with conditional writes."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from automed.core.console import logger
from automed.core.errors import AutomedError, InputError
from automed.core.serialization import parse_document
from automed.run_store.heartbeat import (
    HEARTBEAT_INTERVAL_SECONDS,
    BudgetTimer,
    Heartbeat,
    run_periodically,
)
from automed.run_store.local_run import HEARTBEAT_FILENAME
from automed.storage import S3Storage, VersionedObject

LEASE_TIMEOUT_SECONDS = 30


def get_lease_holder(remote: S3Storage, stale_token: str | None = None) -> Heartbeat | None:
    """Return the heartbeat of the lease holder, unless it is the dead writer `stale_token`."""
    stored = remote.read_versioned(HEARTBEAT_FILENAME)
    if stored and _is_held(remote, stored, stale_token):
        return _parse_heartbeat(remote, stored)
    return None


def _parse_heartbeat(remote: S3Storage, stored: VersionedObject) -> Heartbeat:
    return parse_document(Heartbeat, stored.content, f"{remote}/{HEARTBEAT_FILENAME}")


def _is_held(remote: S3Storage, stored: VersionedObject, stale_token: str | None) -> bool:
    heartbeat = _parse_heartbeat(remote, stored)
    is_expired = stored.age_seconds >= LEASE_TIMEOUT_SECONDS
    return heartbeat.active and not is_expired and heartbeat.token != stale_token


class Lease:
    """The exclusive right to write the run at `remote`. Obtain it with `Lease.acquire`."""

    def __init__(self, remote: S3Storage, run_name: str, timer: BudgetTimer) -> None:
        self.timer = timer
        self._remote = remote
        self._run_name = run_name
        self._lock = threading.Lock()
        self._renewal_time = time.time()
        self._is_active = True

    @classmethod
    @contextmanager
    def acquire(
        cls, remote: S3Storage, run_name: str, stale_token: str | None
    ) -> Iterator["Lease"]:
        """Hold and renew the lease inside the block.

        If the lease is held, wait until it expires, and raise `InputError` if its holder renews it.
        The lease of `stale_token`, a writer that is known to be dead, is taken over immediately.
        """
        initial = stored = remote.read_versioned(HEARTBEAT_FILENAME)
        if stored and _is_held(remote, stored, stale_token):
            logger.info(
                f"Waiting up to {LEASE_TIMEOUT_SECONDS} s for the previous writer's lease to expire"
            )
        while initial and stored and _is_held(remote, stored, stale_token):
            if stored.etag != initial.etag:
                raise _parse_heartbeat(remote, stored).create_lock_error(run_name)
            time.sleep(1)
            stored = remote.read_versioned(HEARTBEAT_FILENAME)
        lease = cls(remote, run_name, BudgetTimer(stored and _parse_heartbeat(remote, stored)))
        if not lease._write_heartbeat(expected=stored):
            raise (get_lease_holder(remote) or Heartbeat()).create_lock_error(run_name)
        with run_periodically(lease.renew, timeout_seconds=3):
            try:
                yield lease
            finally:
                lease._is_active = False

    def confirm_ownership(self) -> None:
        """Renew if a renewal was missed: during an outage, another writer may have taken over."""
        if time.time() - self._renewal_time > 2 * HEARTBEAT_INTERVAL_SECONDS:
            self.renew()

    def renew(self) -> None:
        """Write a new heartbeat. Raises `AutomedError` if another writer holds the lease."""
        with self._lock:
            request_time = time.time()
            stored = self._remote.read_versioned(HEARTBEAT_FILENAME)
            if stored and (holder := _parse_heartbeat(self._remote, stored)).token != self.token:
                raise AutomedError(
                    f"Process {holder.pid} on {holder.host} has taken over the run "
                    f"{self._run_name}."
                )
            if not self._write_heartbeat(expected=stored):
                raise InputError(f"{self._remote}/{HEARTBEAT_FILENAME} was modified concurrently.")
            self._renewal_time = request_time

    @property
    def token(self) -> str:
        """The identifier of this writer."""
        return self.timer.create_heartbeat().token

    def _write_heartbeat(self, expected: VersionedObject | None) -> bool:
        content = self.timer.create_heartbeat(self._is_active).model_dump_json().encode()
        return self._remote.compare_and_swap(HEARTBEAT_FILENAME, content, expected)
