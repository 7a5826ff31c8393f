"""The effects of settings, estimated from simulated searches."""

import numpy as np

from automed.run_store.schema import LaunchRecord
from automed.stats.effects import estimate_effects
from tests.simulated import SEARCH_SCENARIOS, estimate_detection_rates, simulate_search

REPEATED, FACTORIAL = SEARCH_SCENARIOS.values()


def test_false_positive_rate_and_power():
    assert estimate_detection_rates(REPEATED, 0, 200).any <= 0.05
    assert estimate_detection_rates(REPEATED, 0.6, 30).detection_rate >= 0.9


def test_pruned_and_shortened_trials_are_ignored():
    trials = simulate_search(FACTORIAL, 0.6, np.random.default_rng(0))
    expected = estimate_effects(trials, "auc")
    assert [effect.verdict for effect in expected if effect.winner] == ["se is better"] * 2
    stopped_trials = simulate_search(FACTORIAL, -1, np.random.default_rng(1))
    for index, trial in enumerate(stopped_trials):
        trial.trial += 100
        trial.history = [trial.history[0].model_copy(update={"epochs": 0.5})]
        trial.state, trial.recipe = ("pruned", {}) if index % 2 else ("complete", {"epochs": 1})
    assert estimate_effects(trials + stopped_trials, "auc") == expected


def test_unreplicated_confounded_and_prunable_trials_give_no_verdict():
    rng = np.random.default_rng(0)
    unreplicated = simulate_search(REPEATED._replace(repeats=1), 2, rng)
    effects = estimate_effects(unreplicated, "auc")
    assert {(effect.verdict, effect.repeats) for effect in effects} == {
        ("too few trials to tell", 3)
    }

    confounded = simulate_search(REPEATED, 2, rng)
    for trial in confounded:
        trial.params["width"] = trial.trial
    effects = estimate_effects(confounded, "auc")
    assert {(effect.gain, effect.interval) for effect in effects} == {(None, None)}

    prunable = simulate_search(REPEATED, 2, rng)
    prunable[1].launch = LaunchRecord(drawn={}, recipe={}, prunable=True, seconds=None)
    assert not any(effect.winner for effect in estimate_effects(prunable, "auc"))
