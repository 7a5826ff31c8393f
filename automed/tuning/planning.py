"""The inputs of planning. A planner measures and reads the time only through these."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

from automed.core.config import SearchConfig
from automed.data.summary import DataSummary
from automed.execution.resources import ClusterResources, WorkerAllocation
from automed.space.space import Candidate
from automed.training.throughput import Throughput
from automed.tuning.constraints import ModelConstraints
from automed.tuning.planner_config import PlannerConfig
from automed.tuning.profiling import Profiler
from automed.tuning.request import ResumeState


@dataclass(frozen=True)
class PlanningContext:
    """`clock` returns seconds. `deadline` is the clock time at which --time ends, or infinity."""

    data: DataSummary
    options: SearchConfig
    resources: ClusterResources
    profiler: Profiler
    clock: Callable[[], float]
    deadline: float
    resume_state: ResumeState | None = None
    config: PlannerConfig = field(default_factory=PlannerConfig)

    @property
    def has_trials_left(self) -> bool:
        """False if a resumed run was interrupted after its trials had ended."""
        return not self.resume_state or self.resume_state.record.stage == "trials"

    def with_world_size(self, world_size: int) -> Self:
        """Return a copy that gives each training `world_size` processes."""
        return replace(self, resources=replace(self.resources, world_size=world_size))

    def create_constraints(self, resolution: int) -> ModelConstraints:
        """Return the user's limits at `resolution`."""
        return ModelConstraints(self.options, self.profiler, len(self.data.classes), resolution)

    def allocate_workers(
        self,
        trial_count: int,
        candidate: Candidate,
        constraints: ModelConstraints,
        batch_size: int = 0,
    ) -> WorkerAllocation:
        """Allocate workers for trials like `candidate`, by default at its own batch size."""
        complexity = constraints.compute_complexity(candidate)
        resolution = constraints.get_resolution(candidate)
        batch_size = batch_size or self._get_batch_size(candidate)
        return self.resources.allocate_workers(trial_count, complexity, resolution, batch_size)

    def measure_throughput(
        self, candidate: Candidate, constraints: ModelConstraints, cpus: int
    ) -> Throughput:
        """Profile `candidate` on one worker with `cpus` threads."""
        resolution, batch_size = (
            constraints.get_resolution(candidate),
            self._get_batch_size(candidate),
        )
        return self.profiler.measure_throughput(
            candidate, constraints.class_count, resolution, batch_size, cpus
        )

    def _get_batch_size(self, candidate: Candidate) -> int:
        return min(candidate.training_config.batch_size, self.data.splits["train"])
