"""Checkpoints from which an interrupted training resumes, and weights files."""

import json
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from automed.training.context import LOCAL_CONTEXT, WorkerContext

_MAX_OVERHEAD_FRACTION = 0.05  # of the training time
_DEFAULT_INTERVAL_SECONDS = 60
_METADATA_KEY = "numbers"  # the tensor that holds the JSON metadata of all components


def save_tensors(tensors: Mapping[str, Tensor], path: Path, context: WorkerContext) -> None:
    """Write a safetensors file to the artifact store. Only rank 0 writes."""
    if context.distributed.is_rank_zero:
        cpu_tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        context.artifact_store.write_bytes(path, save(cpu_tensors))


def load_tensors(path: Path, context: WorkerContext) -> dict[str, Tensor]:
    """Read a safetensors file from the artifact store into CPU memory."""
    return load(context.artifact_store.read_bytes(path))


def save_weights(module: nn.Module, path: Path, context: WorkerContext) -> None:
    """Write the module's state dict to the artifact store. Only rank 0 writes."""
    save_tensors(module.state_dict(), path, context)


def load_weights[Module: nn.Module](
    module: Module, path: Path, context: WorkerContext, strict: bool = True
) -> Module:
    """Load a state dict from the artifact store into `module`, and return `module`."""
    module.load_state_dict(load_tensors(path, context), strict=strict)
    return module


class ComponentState(NamedTuple):
    """One component's part of a checkpoint. `metadata` must be JSON-serializable."""

    metadata: dict[str, Any]
    tensors: dict[str, Tensor]


@dataclass(frozen=True)
class CheckpointManager:
    """The location and the interval of one training's checkpoints."""

    file: Path
    interval_seconds: float
    save_at_end: bool  # for a job that may be interrupted before it stores this training's result

    @classmethod
    def from_file(cls, file: Path, save_at_end: bool) -> Self:
        """Take the interval from $AUTOMED_CHECKPOINT_SECONDS, or use the default."""
        interval = os.environ.get("AUTOMED_CHECKPOINT_SECONDS") or _DEFAULT_INTERVAL_SECONDS
        return cls(file, float(interval), save_at_end)

    def load_checkpoint(self, context: WorkerContext = LOCAL_CONTEXT) -> dict[str, ComponentState]:
        """Return the states by component name, or an empty dict if there is no checkpoint."""
        try:
            tensors = load_tensors(self.file, context)
        except FileNotFoundError:
            return {}
        metadata = json.loads(tensors.pop(_METADATA_KEY).numpy().tobytes())
        states = {component: ComponentState(values, {}) for component, values in metadata.items()}
        for key, tensor in tensors.items():
            component, _, name = key.partition("/")
            states[component].tensors[name] = tensor
        return states

    def save_checkpoint(
        self, states: dict[str, ComponentState], context: WorkerContext = LOCAL_CONTEXT
    ) -> float:
        """Replace the checkpoint, and return the `time.time()` at which the next one is due."""
        start_time = time.time()
        tensors = {
            f"{component}/{name}": tensor
            for component, state in states.items()
            for name, tensor in state.tensors.items()
        }
        metadata = json.dumps({component: state.metadata for component, state in states.items()})
        tensors[_METADATA_KEY] = torch.frombuffer(bytearray(metadata.encode()), dtype=torch.uint8)
        save_tensors(tensors, self.file, context)
        min_interval_seconds = (time.time() - start_time) / _MAX_OVERHEAD_FRACTION
        return time.time() + max(self.interval_seconds, min_interval_seconds)
