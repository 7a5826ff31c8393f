"""The state that a worker passes explicitly to the training functions."""

from dataclasses import dataclass

from automed.storage.artifact_store import LOCAL_STORE, ArtifactStore
from automed.training.distributed import SINGLE_PROCESS, DistributedContext


@dataclass(frozen=True)
class WorkerContext:
    """A worker's rank, and its access to the driver's files.

    `queue_seconds` is the time from the job's submission to its start, measured on the driver's
    clock and equal on all ranks. Node clocks may differ, so a job carries durations that count from
    its submission: it has `duration - queue_seconds` left when it starts.
    """

    distributed: DistributedContext = SINGLE_PROCESS
    artifact_store: ArtifactStore = LOCAL_STORE
    queue_seconds: float = 0.0


LOCAL_CONTEXT = WorkerContext()
