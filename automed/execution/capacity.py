"""The current capacity of a connected cluster, and requests to its autoscaler."""

import time

import ray
from ray.util.placement_group import (
    PlacementGroup,
    placement_group,
    placement_group_table,
    remove_placement_group,
)

from automed.core.errors import ServiceUnavailableError
from automed.execution.nodes import Node, count_worker_slots, read_autoscaler_nodes

SCHEDULING_TIMEOUT_SECONDS = 600  # without capacity for any job
_POLL_INTERVAL_SECONDS = 2


def list_live_nodes() -> list[Node]:
    """Return the nodes that are up now."""
    return [Node.from_resources(node["Resources"]) for node in ray.nodes() if node["Alive"]]


def list_potential_nodes() -> list[Node]:
    """Return the live nodes or the autoscaler's maximum, whichever has more cores."""
    node_lists = (list_live_nodes(), read_autoscaler_nodes())
    return max(node_lists, key=lambda nodes: sum(node.cores for node in nodes))


def create_scheduling_timeout_error() -> ServiceUnavailableError:
    """Return the error for `SCHEDULING_TIMEOUT_SECONDS` without capacity."""
    return ServiceUnavailableError(
        f"Worker scheduling timed out after {SCHEDULING_TIMEOUT_SECONDS // 60} minutes: no node "
        "of the cluster had enough free CPUs and GPUs."
    )


class CapacityMonitor:
    """Limits trials to the live nodes, so that no trial spends its time waiting for a node."""

    def __init__(
        self,
        cpus_per_worker: int,
        gpus_per_worker: float,
        world_size: int,
        requested_concurrency: int,
    ) -> None:
        self._cpus_per_worker, self._gpus_per_worker = cpus_per_worker, gpus_per_worker
        self._world_size, self._requested_concurrency = world_size, requested_concurrency
        self._trial_capacity = 0
        self._last_poll_time, self._last_capacity_time = 0.0, time.time()
        self._placement_groups: list[PlacementGroup] = []

    def poll_trial_capacity(self, has_pending_trials: bool) -> int:
        """Return how many trials fit on the live nodes, and request nodes for the others."""
        now = time.time()
        if now - self._last_poll_time > _POLL_INTERVAL_SECONDS:
            self._last_poll_time = now
            slot_count = count_worker_slots(
                list_live_nodes(), self._cpus_per_worker, self._gpus_per_worker
            )
            self._trial_capacity = slot_count // self._world_size
            missing_count = max(0, self._requested_concurrency - self._trial_capacity)
            self._request_capacity(missing_count if has_pending_trials else 0)
            if self._trial_capacity:
                self._last_capacity_time = now
            elif now - self._last_capacity_time > SCHEDULING_TIMEOUT_SECONDS:
                raise create_scheduling_timeout_error()
        return self._trial_capacity

    def close(self) -> None:
        """Withdraw all requests to the autoscaler."""
        self._request_capacity(0)

    def _request_capacity(self, trial_count: int) -> None:
        """Keep `trial_count` placement groups pending.

        Unlike a call of `request_resources`, placement groups are removed when the driver exits.
        """
        pending_groups = [
            group
            for group in self._placement_groups
            if placement_group_table(group)["state"] == "PENDING"
        ][:trial_count]
        for group in self._placement_groups:
            if group not in pending_groups:
                remove_placement_group(group)
        bundles = [{"CPU": self._cpus_per_worker, "GPU": self._gpus_per_worker}] * self._world_size
        new_groups = [placement_group(bundles) for _ in range(trial_count - len(pending_groups))]
        self._placement_groups = pending_groups + new_groups
