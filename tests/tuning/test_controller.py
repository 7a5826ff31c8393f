"""Weight retention, restarts, pruning and resumption, on a simulated machine and clock."""

import os
import time
from types import SimpleNamespace

import pytest
from optuna.trial import TrialState

from automed.execution.base import Decision
from automed.training.context import WorkerContext
from automed.tuning.request import ResumeState
from automed.tuning.strategies.base import TrialPhase
from automed.tuning.worker import TrialResult, run_trial
from tests.helpers import TINY_SPACE, create_space
from tests.tuning.simulation import create_result


def create_resume_state(simulation):
    strategy = simulation.strategy
    trials = list(strategy.registry.trials.values())
    return ResumeState(simulation.run, None, strategy.finalize_plan(), trials, has_new_budget=True)


def run_scripted_trials(simulation, curves, uses_tune=True):
    """Run one trial per list of four scores, where None is a failure. Return their records."""
    curves = iter(curves)

    def run_next_trial(controller, workers):
        if (trial := controller.propose_trial()) is None:
            return False
        for step, score in enumerate(next(curves), start=1):
            event = create_result(1, score, step) if score else TrialResult(1, error="diverged")
            if controller.handle_event(trial.trial_id, event) is Decision.STOP:
                return True
        pytest.fail("the controller did not stop the trial at its last event")

    def run_trials(controller, workers):
        while run_next_trial(controller, workers):
            pass

    executor = SimpleNamespace(run_trials=run_trials, run_next_trial=run_next_trial)
    with simulation.open_controller(executor) as controller:
        controller.run_phase(TrialPhase(simulation.strategy.plan.workers, uses_tune))
    return list(simulation.strategy.registry.trials.values())


@pytest.fixture
def tiny_space(tmp_path):
    """It has three initial configurations."""
    return create_space(tmp_path, TINY_SPACE)


def test_retention_keeps_only_best_weights(simulation):
    simulation.create_plan(None, trials=9)
    assert len(simulation.run_trials()) == 9
    retained = sorted(path.stem for path in (simulation.run.path / "weights").iterdir())
    assert retained == ["trial4", "trial9"]


def test_worker_failure_restarts_trial_until_third_without_checkpoint(simulation):
    simulation.create_plan(None, trials=2)
    with simulation.open_controller() as controller:
        for _ in range(3):
            assert controller.start_next_trial().trial_id == 1
            controller.handle_worker_failure(1, "worker died")
        trial = simulation.strategy.registry.trials[1]
        assert (trial.state, trial.error) == ("failed", "worker died")
        for timestamp in range(5):  # a new checkpoint resets the failure count
            assert controller.start_next_trial().trial_id == 2
            (checkpoint_file := simulation.run.get_checkpoint_file("trial2")).touch()
            os.utime(checkpoint_file, (timestamp, timestamp))
            controller.handle_worker_failure(2, "node lost")


def test_extension_repeats_no_candidate_and_keeps_trial_length(simulation):
    simulation.create_plan(300, trials=9)
    earlier = simulation.run_trials()
    simulation.create_plan(36_000, trials=20, resume_state=create_resume_state(simulation))
    trials = simulation.run_trials()
    assert len({str(trial.params) for trial in trials}) == len(trials) == 29
    assert len({(trial.recipe["epochs"], trial.resolution) for trial in trials}) == 1
    replayed = simulation.strategy.sampler.study.get_trials(states=[TrialState.COMPLETE])
    assert [trial.params for trial in replayed[:9]] == [trial.launch.drawn for trial in earlier]


@pytest.mark.parametrize(
    ("uses_tune", "expected_steps"), [(True, [4, 4, 4, 1, 2, 4]), (False, [4] * 6)]
)
def test_pruning_stops_only_weak_sampled_trials(simulation, tiny_space, uses_tune, expected_steps):
    simulation.create_plan(None, space=tiny_space, trials=6)
    curves = [[0.8] * 4, [0.7] * 4, [0.1] * 4, [0.2] * 4, [0.9, 0.2, 0.2, 0.2], [0.95] * 4]
    trials = run_scripted_trials(simulation, curves, uses_tune)
    assert [len(trial.history) for trial in trials] == expected_steps
    assert [trial.state == "pruned" for trial in trials] == [steps < 4 for steps in expected_steps]


def test_pruning_after_resume_uses_earlier_trials(simulation, tiny_space):
    simulation.create_plan(None, space=tiny_space, trials=3)
    run_scripted_trials(simulation, [[0.8] * 4] * 3)
    resume_state = create_resume_state(simulation)
    simulation.create_plan(None, space=tiny_space, trials=1, resume_state=resume_state)
    assert run_scripted_trials(simulation, [[0.5] * 4])[-1].state == "pruned"


def test_trial_failing_after_validation_has_no_value_for_sampler(simulation, tiny_space):
    simulation.create_plan(None, space=tiny_space, trials=1)
    [trial] = run_scripted_trials(simulation, [[0.9, 0.9, None]])
    [pruned] = simulation.strategy.sampler.study.get_trials(states=[TrialState.PRUNED])
    assert (pruned.params, pruned.intermediate_values) == (trial.launch.drawn, {})


def test_queued_trial_keeps_its_duration_or_is_not_run(simulation, monkeypatch):
    remaining_seconds = []

    def record_deadline(spec, deadline, context):
        remaining_seconds.append(deadline - time.time())
        raise RuntimeError

    monkeypatch.setattr("automed.tuning.worker._train_fits", record_deadline)
    simulation.create_plan(3600)
    with simulation.open_controller() as controller:
        spec = controller.start_next_trial()
        for queue_seconds in (10, spec.max_start_seconds + 100, 3600):
            [result] = run_trial(spec, WorkerContext(queue_seconds=queue_seconds))
    expected = [spec.seconds - 10, spec.seconds - spec.max_start_seconds]
    assert remaining_seconds == pytest.approx(expected, abs=1)
    assert result.error == "no worker became available within --time"
