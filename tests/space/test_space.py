"""The candidates of a space, under presets, overrides and constraints."""

import itertools
import random

import numpy as np
import pytest

from automed import InputError
from automed.models import FAMILIES
from automed.space.file import list_built_in_spaces, read_space
from automed.space.space import Space
from automed.training.config import TrainingConfig
from automed.tuning.sampler import TrialSampler
from tests.helpers import ROOT, TINY_SPACE, create_space

CONDITIONAL_SPACE = """
family: timm
settings:
  optimizer:
    choice:
      adamw: {lr: {choice: [1e-4, 1e-3]}}
      sgd: {lr: {choice: [0.01, 0.1]}, batch_size: {int: [8, 9]}}
first:
  - {optimizer: sgd, lr: 0.1}
"""


def create_placement_space(**overrides):
    return Space(read_space("effpcnet_placement"), overrides)


def collect_proposals(
    space, compute_objective=lambda _: 0.5, is_allowed=lambda _: True, max_count=200, seed=0
):
    """Return the sampler's proposals, reporting `compute_objective(candidate)` for each."""
    sampler, proposals = TrialSampler(space, is_allowed, seed), []
    while len(proposals) < max_count and (candidate := sampler.propose_candidate()):
        sampler.mark_complete(candidate, compute_objective(candidate))
        proposals.append(candidate)
    return proposals


@pytest.mark.parametrize("name", list_built_in_spaces())
def test_built_in_space_and_presets_are_valid(name):
    file = read_space(name)
    assert file.description
    assert len(Space(file, {}).initial_candidates) == len(file.initial_points) > 0
    assert "paper" in file.presets or name in ("auto", "timm_finetune")
    for preset in file.presets:
        assert Space(file, {"preset": preset}).initial_candidates


def test_initial_configurations_come_first_and_no_candidate_repeats():
    proposals = collect_proposals(create_placement_space())
    slots = [(candidate.model.m2c_slot, candidate.model.repc_slot) for candidate in proposals]
    assert slots[:8] == [(3, 4), (None, None), (3, None), (None, 4), (2, 4), (5, 4), (3, 2), (3, 5)]
    assert (
        len({tuple(candidate.params.values()) for candidate in proposals}) == len(proposals) == 71
    )


def test_disallowed_candidate_is_never_proposed():
    proposals = collect_proposals(
        create_placement_space(), is_allowed=lambda candidate: candidate.model.repc_slot is None
    )
    assert {candidate.model.m2c_slot for candidate in proposals} == {None, *range(7)}
    assert len(proposals) == 8


def test_tpe_concentrates_near_optimum(tmp_path):
    proposals = collect_proposals(
        create_space(tmp_path, TINY_SPACE),
        lambda candidate: -abs(candidate.training_config.lr - 1e-4),
        max_count=50,
    )
    # Random sampling would put a quarter of the candidates in this range.
    assert sum(4e-5 < candidate.training_config.lr < 2.5e-4 for candidate in proposals[30:]) >= 10


def test_override_pins_searched_key_and_takes_precedence_over_preset():
    space = create_placement_space(m2c_slot=None, preset="paper", epochs=2)
    assert len(space.all_candidates) == 8
    assert [candidate.model.repc_slot for candidate in space.initial_candidates] == [4, None, 2, 5]
    initial_candidate = space.initial_candidates[0]
    assert "m2c_slot" not in initial_candidate.params
    assert (
        initial_candidate.training_config.epochs,
        initial_candidate.training_config.lr,
        initial_candidate.model.pretrained,
    ) == (2, 1e-4, False)


def test_conditional_settings_apply_only_with_parent_value(tmp_path):
    proposals = [
        candidate.params
        for candidate in collect_proposals(create_space(tmp_path, CONDITIONAL_SPACE))
    ]
    assert proposals[0] == {"optimizer": "sgd", "lr": 0.1, "batch_size": 8}
    assert len(proposals) == 6
    assert {"optimizer": "adamw", "lr": 1e-4} in proposals
    pinned_proposals = collect_proposals(
        create_space(tmp_path, CONDITIONAL_SPACE, optimizer="adamw")
    )
    assert [candidate.params for candidate in pinned_proposals] == [{"lr": 1e-4}, {"lr": 1e-3}]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"epocs": 2}, "--set: unknown key 'epocs'. Did you mean 'epochs'"),
        ({"m2c_slot": 7}, "--set: m2c_slot=7: .* less than 7"),
        ({"lr": True}, "--set: lr=True"),
        ({"preset": "papr"}, "Did you mean 'paper'"),
    ],
)
def test_invalid_override_raises_input_error(overrides, message):
    with pytest.raises(InputError, match=message):
        create_placement_space(**overrides)


def test_docs_example_is_valid_and_docs_list_all_settings(tmp_path):
    page = (ROOT / "docs" / "spaces.md").read_text()
    space = create_space(tmp_path, page.split("```yaml")[1].split("```")[0], preset="long")
    assert space.initial_candidates[0].training_config.lr == 3e-4
    assert [name for name in list_built_in_spaces() if f"`{name}`" not in page] == []
    page = (ROOT / "docs" / "settings.md").read_text()
    for config in (TrainingConfig, *FAMILIES.values()):
        assert [key for key in config.model_fields if f"`{key}`" not in page] == []


def create_compound_space(**overrides):
    return Space(read_space("scaleddensenet_compound"), overrides)


def compute_scaling_cost(candidate):
    return candidate.model.alpha * candidate.model.beta**2 * candidate.model.gamma**2


@pytest.mark.parametrize("name", ["scaleddensenet_compound", "hybrid"])
def test_compound_scaling_samples_respect_and_cover_cost_limit(name):
    space, rng = Space(read_space(name), {}), random.Random(0)
    samples = [space.sample_candidate(lambda _, node: node.sample_value(rng)) for _ in range(500)]
    assert all(
        compute_scaling_cost(candidate) <= 2 and candidate.params["alpha"] == candidate.model.alpha
        for candidate in samples + space.boundary_candidates
    )
    assert (
        np.histogram([compute_scaling_cost(candidate) for candidate in samples], 5, (1, 2))[0].min()
        >= 3
    )
    assert (
        max(candidate.model.alpha for candidate in samples) > 1.5
        and max(candidate.model.gamma for candidate in samples) > 1.25
    )


def test_pinned_coefficient_leaves_remaining_cost_to_others():
    proposals = collect_proposals(create_compound_space(alpha=1.8), max_count=30)
    assert {candidate.model.alpha for candidate in proposals} == {1.8}
    assert 1.95 < max(map(compute_scaling_cost, proposals)) <= 2


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"alpha": 1.5, "beta": 1.2}, r"--set: alpha \* beta\^2 \* gamma\^2 is 2.160"),
        ({"alpha": 0.9}, "alpha=0.9: .* greater than or equal to 1"),
        ({"gamma": "big"}, "gamma='big'"),
        ({"pretrained": True}, "--set: pretrained=true: this model has no pretrained weights"),
    ],
)
def test_invalid_compound_scaling_raises_input_error(overrides, message):
    with pytest.raises(InputError, match=message):
        create_compound_space(**overrides)


def test_paper_scaling_is_initial_configuration_and_last_follow_up():
    model = create_compound_space().initial_candidates[0].model
    assert (model.alpha, model.beta, model.gamma, model.phi) == (1.05, 1.0165, 1.0773, 3)
    grid = create_compound_space(preset="paper")
    assert {
        (candidate.model.base, candidate.training_config.resolution, candidate.model.phi)
        for candidate in grid.all_candidates
    } == {
        ("paper", 128, 1),
        ("densenet121", 224, 1),
    }
    follow_up = grid.list_follow_ups(grid.initial_candidates[0])[-1]
    assert (
        follow_up.model == model
        and follow_up.model.input_side(follow_up.training_config.resolution) == 160
    )


def test_lightcnn_paper_preset_has_nine_configurations():
    candidates = Space(read_space("lightcnn_activation"), {"preset": "paper"}).all_candidates
    assert sorted(tuple(candidate.params.values()) for candidate in candidates) == sorted(
        itertools.product(["relu", "elu", "gelu"], ["RGB", "RG", "RB"])
    )


def test_backbone_is_shared_only_if_no_searched_setting_affects_it(tmp_path):
    text = read_space("cnmp_fusion").text
    assert create_space(tmp_path, text).shared_backbone.model.fusion == "none"
    text_with_lr = text.replace(
        "patch_size: 0.85", "patch_size: 0.85\n  lr: {choice: [1e-4, 1e-3]}"
    )
    assert create_space(tmp_path, text_with_lr).shared_backbone is None
    assert Space(read_space("hybrid"), {}).shared_backbone is None


def test_preset_pinning_choice_keeps_conditional_settings(tmp_path):
    space = create_space(
        tmp_path, CONDITIONAL_SPACE + "presets: {plain: {optimizer: adamw}}", preset="plain"
    )
    assert [candidate.params for candidate in space.all_candidates] == [{"lr": 1e-4}, {"lr": 1e-3}]


def test_small_space_has_all_candidates_as_references():
    space = Space(read_space("lightcnn_activation"), {"preset": "paper"})
    assert (len(space.initial_candidates), len(space.reference_candidates)) == (5, 9)


def test_initial_point_of_paper_preset_uses_follow_up_phi():
    [candidate] = create_compound_space(preset="paper").restrict_to_initial_point().all_candidates
    assert candidate.model.input_side(candidate.training_config.resolution) == 160
