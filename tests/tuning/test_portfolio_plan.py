"""The plans of the portfolio strategy, on a simulated machine and clock."""

import math

from automed.core.config import SearchConfig
from automed.data.summary import DataSummary
from automed.execution.resources import ClusterResources, WorkerAllocation
from automed.space.file import read_space
from automed.space.space import Space
from automed.training.throughput import Throughput
from automed.tuning.planning import PlanningContext
from automed.tuning.strategies.portfolio.plan import create_portfolio_plan
from tests.tuning.simulation import SimulatedProfiler


class ProportionalProfiler(SimulatedProfiler):
    def measure_throughput(self, candidate, class_count, resolution, batch_size, cpus):
        complexity = self.compute_complexity(candidate.model, class_count, resolution)
        seconds = (complexity.macs + 100 * complexity.activation_count) / 5e10 / cpus
        return Throughput("fp32", seconds, seconds / 2)


def create_plan(seconds, train=7000, val=1000, native_size=600, cores=2, trials=None, **overrides):
    splits = {"train": train, "val": val, "test": 1000}
    data = DataSummary.model_construct(
        classes=dict.fromkeys("ab"), splits=splits, native_size=native_size
    )
    options = SearchConfig.model_construct(
        seconds=seconds, trials=trials, max_params=None, max_macs=None
    )
    resources, deadline = ClusterResources(cores, 0, 2**36, 2**36), seconds or math.inf
    context = PlanningContext(data, options, resources, ProportionalProfiler(), lambda: 0, deadline)
    return create_portfolio_plan(Space(read_space("auto"), overrides), context)


def test_longer_time_limit_raises_resolution_and_round_count():
    plans = [create_plan(seconds) for seconds in (60, 300, 1800, 36000)]
    resolutions = [plan.fine_tune_resolution for plan in plans]
    round_counts = [plan.round_count for plan in plans]
    assert resolutions == sorted(set(resolutions)) and resolutions[-1] >= 224
    assert round_counts == sorted(round_counts) and round_counts[-1] > 3
    assert [plan.uses_ray for plan in plans] == [False, True, True, True]
    assert create_plan(36000, native_size=28).fine_tune_resolution == 96
    assert not create_plan(60, train=150_000, cores=1).has_fine_tunes


def test_small_validation_split_is_cross_validated_if_affordable():
    assert create_plan(60, train=500, val=80).folds == create_plan(3600, val=200).folds == 4
    assert create_plan(60, val=200).folds is create_plan(3600).folds is None


def test_overrides_change_the_plan():
    assert not create_plan(300, pretrained=False).has_probes
    assert not create_plan(300, mode="probe").has_fine_tunes
    assert create_plan(300, resolution=40).fine_tune_resolution == 40
    fixed = Space(read_space("auto"), {"resolution": 64}).boundary_candidates
    assert {candidate.model.resolution_scale for candidate in fixed} == {1}
    assert create_plan(None, trials=4, cores=16).workers == WorkerAllocation(
        concurrency=2, cpus_per_worker=8, gpus_per_worker=0
    )
