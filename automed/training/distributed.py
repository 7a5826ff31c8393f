"""Collective operations between the processes of one data-parallel training."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import distributed, nn


@dataclass(frozen=True)
class DistributedContext:
    """A rank in torch's default process group, which must also accept CPU tensors.

    With `world_size == 1`, no operation communicates, and no process group is needed.
    """

    rank: int = 0
    world_size: int = 1

    @classmethod
    def from_process_group(cls) -> Self:
        """Read the rank and world size of the initialized default process group."""
        return cls(distributed.get_rank(), distributed.get_world_size())

    @property
    def is_rank_zero(self) -> bool:
        """Whether this process is the one that writes files."""
        return self.rank == 0

    def get_shard_slice(self, item_count: int) -> slice:
        """Return this rank's part of `item_count` items. Shards are contiguous, in rank order."""
        start = item_count * self.rank // self.world_size
        return slice(start, item_count * (self.rank + 1) // self.world_size)

    def broadcast_values(self, *values: float) -> list[float]:
        """Return the values of rank 0, so that all ranks agree on a clock-dependent decision."""
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        distributed.broadcast(tensor, src=0)
        return tensor.tolist()

    def all_gather[Item](self, local_items: list[Item]) -> list[Item]:
        """Return the items of all ranks, concatenated in rank order."""
        if self.world_size == 1:
            return local_items
        items_by_rank: list[list[Item]] = [[]] * self.world_size
        distributed.all_gather_object(items_by_rank, local_items)
        return [item for items in items_by_rank for item in items]

    def broadcast_buffers(self, module: nn.Module) -> None:
        """Copy the buffers of rank 0, which are the saved ones, over each rank's own statistics."""
        if self.world_size > 1:
            for buffer in module.buffers():
                distributed.broadcast(buffer, src=0)


SINGLE_PROCESS = DistributedContext()
