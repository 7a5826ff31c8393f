"""Restricting a space to the settings that suit a dataset."""

import numpy as np
import pytest

from automed.data.dataset import load_dataset
from automed.data.readers import read_source
from automed.data.summary import DataSummary
from automed.space.data_constraints import apply_data_constraints, create_flip_safe_space
from automed.space.file import read_space
from automed.space.space import Space
from tests.helpers import create_space


@pytest.mark.parametrize("is_color", [True, False])
def test_choices_without_effect_on_dataset_are_dropped(tmp_path, is_color):
    labels = np.repeat([0, 1], [500, 100 if is_color else 500])
    images = np.random.default_rng(0).integers(0, 256, (len(labels), 8, 8, 3), dtype=np.uint8)
    if not is_color:
        images[:] = images[..., :1]  # grayscale, but stored as RGB
    np.savez(tmp_path / "data.npz", images=images, labels=labels)
    dataset = load_dataset(read_source(tmp_path / "data.npz"), seed=0)
    space, messages = apply_data_constraints(Space(read_space("lightcnn_activation"), {}), dataset)
    assert (
        messages[not is_color]
        == "Dropped kmeans_k=1000: no class has more than 350 training images."
    )
    assert {candidate.training_config.kmeans_k for candidate in space.all_candidates} == {None, 250}
    if is_color:
        assert (len(messages), len(space.all_candidates)) == (1, 3 * 3 * 2 * 2)
    else:
        assert messages[0] == "Dropped channels=RG, RB: the images are grayscale."
        assert {tuple(candidate.params) for candidate in space.all_candidates} == {
            ("activation", "kmeans_k")
        }


@pytest.mark.parametrize(
    ("laterality", "user_settings", "expected"),
    [
        (None, {}, ("both", True)),
        ("horizontal", {}, ("none", False)),
        ("vertical", {}, ("horizontal", False)),
        (None, {"flip": "none"}, ("none", False)),
        ("horizontal", {"flip": "both", "augment_smallest": True}, ("both", True)),
    ],
)
def test_flips_respect_laterality_and_user_settings(tmp_path, laterality, user_settings, expected):
    text = "family: lightcnn\nsettings: {flip: both, augment_smallest: true}"
    data = DataSummary.model_construct(sided=laterality)
    [candidate] = create_flip_safe_space(
        create_space(tmp_path, text).file, user_settings, data, user_settings
    ).all_candidates
    assert (candidate.training_config.flip, candidate.training_config.augment_smallest) == expected
