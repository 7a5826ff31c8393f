"""The plans and schedules of the compare strategy, on a simulated machine and clock."""

import pytest

from automed import InputError
from automed.execution.nodes import Node
from automed.execution.resources import ClusterResources, WorkerAllocation
from automed.models.backbones import WeightsError
from automed.run_store.schema import rank_trials
from automed.training.config import TrainingConfig
from automed.training.throughput import Throughput
from tests.helpers import create_space
from tests.tuning.simulation import load_space


@pytest.mark.parametrize("image_count", [800, 100_000])
@pytest.mark.parametrize("slowdown", [0.7, 1, 2])
def test_schedule_with_wrong_estimate_runs_eight_trials_in_time(simulation, image_count, slowdown):
    plan = simulation.create_plan(300, image_count)
    assert len(simulation.run_trials(slowdown)) >= 8
    assert simulation.now <= plan.training_deadline < 300


def test_longer_time_limit_raises_resolution_epochs_and_trial_count(simulation):
    short = simulation.create_plan(300, native_size=600)
    long = simulation.create_plan(8 * 3600, native_size=600)
    assert (short.constraints.resolution, long.constraints.resolution) == (64, 224)
    assert long.epochs > short.epochs
    assert len(simulation.run_trials()) > 16


def test_pinned_settings_are_kept_and_disable_final_fit(simulation):
    plan = simulation.create_plan(300, overrides={"epochs": 2, "resolution": 48})
    config = plan.resolve_training_config(plan.reference_candidates[0])
    assert (config.epochs, config.resolution, plan.final_fit_seconds) == (2, 48, 0)


def test_limits_apply_before_launch(simulation):
    simulation.create_plan(None, trials=12, max_params=20_230_000, max_macs=200_000_000)
    trials = simulation.run_trials()
    assert len(trials) == 12
    assert all(t.parameters <= 20_230_000 and t.macs <= 200_000_000 for t in trials)


def test_unsatisfiable_limit_raises(simulation):
    with pytest.raises(InputError, match="more than --max-params"):
        simulation.create_plan(300, max_params=5_000_000)


def test_large_trial_count_keeps_trials_informative(simulation):
    assert simulation.create_plan(600, trials=14).trial_count == 14
    plan = simulation.create_plan(300, trials=1000)
    assert plan.epochs * plan.train_image_count >= 640
    assert 8 < len(simulation.run_trials()) < 40


def test_short_time_limit_reduces_trial_count(simulation):
    plan = simulation.create_plan(60)
    assert plan.trial_count < 8
    assert plan.epochs * plan.train_image_count >= 640


def test_slow_candidate_does_not_end_search(simulation, tmp_path):
    text = """
    family: effpcnet
    settings: {epochs: {choice: [1, 300]}, lr: {log_uniform: [1e-5, 1e-3]}}
    first: [{epochs: 1}, {epochs: 1, lr: 1e-5}, {epochs: 300}]
    """
    simulation.create_plan(300, space=create_space(tmp_path, text))
    assert len(simulation.run_trials()) > 20


def test_final_fit_reserves_at_most_its_maximum_epochs(simulation):
    plan = simulation.create_plan(8 * 3600, overrides={"resolution": 64})
    assert plan.final_fit_seconds == pytest.approx(20 * 700 / 70 / 2**0.5, rel=0.01)


def test_plan_without_time_limit_trains_a_full_epoch(simulation):
    assert simulation.create_plan(None, image_count=200_000, trials=2).epochs == 1


def test_concurrency_is_limited_by_devices_and_memory(simulation):
    simulation.resources = ClusterResources(cores=64, gpus=16, memory=500e9, free_memory=500e9)
    assert simulation.create_plan(60).workers == WorkerAllocation(16, 4, gpus_per_worker=1)
    simulation.resources = ClusterResources(cores=12, gpus=0, memory=16e9, free_memory=11e9)
    assert simulation.create_plan(60).workers == WorkerAllocation(4, 3, gpus_per_worker=0)
    with pytest.raises(InputError, match="does not fit in memory"):
        simulation.create_plan(60, overrides={"resolution": 224, "batch_size": 512})


def test_cheap_model_does_not_exclude_affordable_model(simulation, tmp_path):
    text = """
family: auto
settings:
  backbone: {choice: [resnet18.a1_in1k, mobilenetv3_large_100.ra_in1k]}
  depth: 1.0
  resolution: 64
  lr: {log_uniform: [2e-4, 3e-3]}
first: [{backbone: resnet18.a1_in1k}, {backbone: mobilenetv3_large_100.ra_in1k}]
"""
    plan = simulation.create_plan(100, 10_000, space=create_space(tmp_path, text))
    assert plan.excluded_groups == {}


def test_baselines_run_affordable_models_and_report_the_others(simulation):
    simulation.create_plan(600, 10_000, space=load_space("baselines"))
    assert simulation.strategy.finalize_plan().notes == [
        f"Left out regnety_008.pycls_in1k: {WeightsError.short_message}.",
        "Left out mixer_b16_224.goog_in21k_ft_in1k: too slow for --time.",
    ]
    trials = simulation.run_trials()
    assert len(trials) == 8 and not simulation.strategy.describe_omissions()
    assert len({trial.recipe["epochs"] for trial in trials}) == 1


def test_unreached_initial_configurations_are_reported(simulation):
    simulation.create_plan(None, trials=7)
    simulation.run_trials()
    expected = ["Not reached within --trials: [m2c_slot=3 repc_slot=5]."]
    assert simulation.strategy.describe_omissions() == expected


@pytest.mark.parametrize(
    ("seconds", "trial_count", "grid_count"), [(None, 6, 4), (3600, None, 27), (150, None, None)]
)
def test_follow_ups_run_after_grid_for_its_best_point(simulation, seconds, trial_count, grid_count):
    space = load_space("scaleddensenet_compound", preset="grid")
    simulation.create_plan(seconds, 10_000, space=space, trials=trial_count)
    *grid, second, third = simulation.run_trials()
    assert {trial.params["phi"] for trial in grid} == {1}
    assert len(grid) == (grid_count or len(grid))
    best = rank_trials(grid, "auc")[0]
    assert [second.params, third.params] == [best.params | {"phi": phi} for phi in (2, 3)]


@pytest.mark.parametrize("options", [{"repeats": 3}, {"folds": 2, "repeats": 2}])
def test_repeats_and_folds_divide_the_epochs(simulation, options):
    space = load_space("shufflenet_attention", width=1.0, reduction=16)
    single_fit = simulation.create_plan(300, 50_000, space=space)
    plan = simulation.create_plan(300, 50_000, space=space, **options)
    assert plan.epochs == pytest.approx(single_fit.epochs / plan.fit_count, rel=0.3)
    assert len(simulation.run_trials()) == 3
    assert simulation.now <= plan.training_deadline


def test_shared_backbone_reserves_head_time_and_limits_patches(simulation):
    plan = simulation.create_plan(180, 20_000, space=load_space("cnmp_fusion"))
    notes = simulation.strategy.finalize_plan().notes
    assert notes == ["Left out patches above 4: too slow for --time."]
    assert plan.backbone_plan.workers == WorkerAllocation(1, 2, 0)
    assert plan.workers == WorkerAllocation(2, 1, 0)
    assert len(simulation.run_trials()) == 17 * 3
    candidates = simulation.strategy.registry.candidates.values()
    assert simulation.now + max(map(plan.estimate_scoring_seconds, candidates)) < 180


def test_models_over_limit_are_reported_and_not_downloaded(simulation):
    simulation.create_plan(600, space=load_space("baselines"), max_macs=50_000_000)
    expected = {"mobilenetv3_large_100.ra_in1k", "fasternet_t0.in1k"}
    assert simulation.profiler.downloaded_backbones == expected
    notes = simulation.strategy.finalize_plan().notes
    assert [" more than --max-macs" in note for note in notes] == [True] * 8


def test_unaffordable_fit_count_raises(simulation):
    with pytest.raises(InputError, match="too short to train a configuration 25 times"):
        simulation.create_plan(60, repeats=5, folds=5)


def test_shared_backbones_with_folds_get_most_of_the_time(simulation):
    plan = simulation.create_plan(
        180, 10_000, space=load_space("cnmp_fusion"), folds=5
    ).backbone_plan
    assert plan.estimate_trial_seconds(plan.reference_candidates[0]) > 1.9 * plan.feature_seconds


def test_gpu_setup_time_reduces_trial_count(simulation):
    simulation.resources = ClusterResources(cores=16, gpus=1, memory=100e9, free_memory=100e9)
    plans = []
    for setup_seconds in (0, 10):
        simulation.profiler.fixed_throughput = Throughput("bf16", 1e-3, 1e-4, setup_seconds)
        plans.append(simulation.create_plan(120, 10_000, space=load_space("shufflenet_attention")))
    assert plans[0].trial_count == 14 and plans[1].trial_count < 7
    assert len(simulation.run_trials()) >= plans[1].trial_count


def test_only_small_trials_share_a_gpu(simulation):
    simulation.resources = ClusterResources(16, 2, memory=100e9, free_memory=100e9, gpu_memory=40e9)

    def allocate_workers(resolution, **options):
        return simulation.create_plan(600, overrides={"resolution": resolution}, **options).workers

    assert allocate_workers(64) == WorkerAllocation(8, 2, gpus_per_worker=0.25)
    assert allocate_workers(224) == WorkerAllocation(2, 8, gpus_per_worker=1)
    assert allocate_workers(64, trials=2).gpus_per_worker == 1


def test_long_single_training_gets_every_gpu():
    allocate = ClusterResources(32, 8, memory=100e9, free_memory=100e9).allocate_exclusive
    assert allocate(TrainingConfig(), 10_000, seconds=600) == WorkerAllocation(
        1, 4, 1, world_size=8
    )
    assert allocate(TrainingConfig(), 10_000, seconds=30).world_size == 1
    assert allocate(TrainingConfig(batch_size=32), 10_000, seconds=600).world_size == 2


def test_distributed_workers_fit_the_cluster_nodes(simulation):
    nodes = (Node(3, 0, 2**35), Node(3, 0, 2**35))
    simulation.resources = ClusterResources(6, 0, 2**36, 2**36, cluster_nodes=nodes, world_size=3)
    expected = WorkerAllocation(1, 1, 0, world_size=3, node_count=2)
    assert simulation.create_plan(None, trials=1).workers == expected
    assert simulation.create_plan(None, trials=9).workers.concurrency == 2
