"""The nodes that jobs can run on."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from automed.core.errors import InputError

_DEFAULT_BYTES_PER_CORE = 4 * 2**30  # for a node that is not up yet and reports no memory


class Node(NamedTuple):
    """The resources of one machine. `memory` is in bytes."""

    cores: int
    gpus: int
    memory: int

    @classmethod
    def from_resources(cls, resources: Mapping[str, float]) -> "Node":
        """Convert a Ray resource mapping, with the keys CPU, GPU and memory."""
        cores, gpus = int(resources.get("CPU", 0)), int(resources.get("GPU", 0))
        return cls(cores, gpus, int(resources.get("memory") or cores * _DEFAULT_BYTES_PER_CORE))


def count_worker_slots(nodes: Sequence[Node], cpus_per_worker: int, gpus_per_worker: float) -> int:
    """Return the maximum number of concurrent workers. `gpus_per_worker` is in [0, 1]."""
    slot_count = 0
    for node in nodes:
        node_slot_count = node.cores // cpus_per_worker
        if gpus_per_worker:
            node_slot_count = min(node_slot_count, node.gpus * int(1 / gpus_per_worker))
        slot_count += node_slot_count
    return slot_count


def read_autoscaler_nodes() -> list[Node]:
    """Parse $AUTOMED_NODES: the nodes that an autoscaler may start, which Ray does not expose."""
    if not (text := os.environ.get("AUTOMED_NODES")):
        return []
    if not (match := re.fullmatch(r"nodes=(\d{1,4}),cpus=(\d+),gpus=(\d+)", text.replace(" ", ""))):
        raise InputError(f"AUTOMED_NODES={text}: write it like nodes=8,cpus=4,gpus=1.")
    return [Node.from_resources({"CPU": int(match[2]), "GPU": int(match[3])})] * int(match[1])
