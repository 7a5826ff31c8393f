"""Estimates of any candidate's speed, extrapolated from a few measured models."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from automed.execution.resources import WorkerAllocation
from automed.models.base import ModelConfig
from automed.models.complexity import ModelComplexity
from automed.space.space import Candidate
from automed.training.throughput import Throughput


class ThroughputSample(NamedTuple):
    """The throughput of one candidate as a trial, beside the other concurrent trials."""

    candidate: Candidate
    compute_cost: float
    throughput: Throughput


@dataclass(frozen=True)
class CostModel:
    """Scales the most similar sample by compute cost: MACs plus weighted activations."""

    workers: WorkerAllocation
    core_exponent: float  # N times the cores are N**core_exponent times as fast
    macs_per_activation: float = 0
    samples: tuple[ThroughputSample, ...] = ()

    @property
    def exclusive_speedup(self) -> float:
        """The speed of one process with a whole GPU or all of a node's cores, over a trial's."""
        return float(self.workers.slowdown * self.workers.workers_per_node**self.core_exponent)

    def compute_cost(self, complexity: ModelComplexity) -> float:
        """Return the cost of one image, in MACs."""
        return complexity.macs + self.macs_per_activation * complexity.activation_count

    def add_measurement(
        self, candidate: Candidate, complexity: ModelComplexity, measured: Throughput
    ) -> Self:
        """Return a copy with one more sample. `measured` is from a process that ran alone."""
        throughput = self.workers.scale_throughput(measured)
        sample = ThroughputSample(candidate, self.compute_cost(complexity), throughput)
        return replace(self, samples=(*self.samples, sample))

    def find_nearest_sample(self, model: ModelConfig) -> ThroughputSample:
        """Prefer the same speed group, and then the fewest differing settings."""

        def compute_distance(sample: ThroughputSample) -> tuple[bool, int]:
            other = sample.candidate.model
            difference_count = sum(value != getattr(other, key) for key, value in model)
            return model.speed_group != other.speed_group, difference_count

        return min(self.samples, key=compute_distance)

    def estimate_throughput(self, cost: float, model: ModelConfig | None = None) -> Throughput:
        """Scale the sample nearest to `model`, or else the first, to `cost` MACs per image."""
        sample = self.find_nearest_sample(model) if model else self.samples[0]
        throughput, ratio = sample.throughput, cost / sample.compute_cost
        return replace(
            throughput,
            train_seconds=throughput.train_seconds * ratio,
            predict_seconds=throughput.predict_seconds * ratio,
        )
