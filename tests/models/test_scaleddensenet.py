"""ScaledDenseNet's compound scaling, against the sizes in its paper."""

import pytest

from automed.models import FAMILIES
from automed.models.complexity import compute_model_complexity
from tests.models.helpers import build_meta_network, list_output_shapes


@pytest.mark.parametrize(
    ("base", "phi", "input_size", "block_depths", "transition_widths", "parameter_count", "macs"),
    [
        ("paper", 0, 128, [3, 6, 12, 8], [80, 136, 260], 2_313_403, 378_639_900),
        ("paper", 1, 137, [3, 6, 12, 8], [81, 138, 265], 2_360_050, 437_527_743),
        ("paper", 2, 148, [3, 6, 13, 8], [85, 146, 297], 2_643_010, 534_511_779),
        ("paper", 3, 160, [3, 6, 13, 9], [87, 149, 303], 2_816_583, 660_275_800),
        ("densenet121", 0, 224, [6, 12, 24, 16], [128, 256, 512], 6_961_031, 2_833_144_832),
        ("densenet121", 1, 241, [6, 12, 25, 16], [130, 261, 539], 7_359_850, 3_395_343_527),
        ("densenet121", 2, 259, [6, 13, 26, 17], [136, 291, 593], 8_457_337, 4_302_733_994),
        ("densenet121", 3, 280, [6, 13, 27, 18], [139, 298, 624], 9_138_823, 5_163_433_630),
    ],
)
def test_compound_scaling_matches_reference_sizes(
    base, phi, input_size, block_depths, transition_widths, parameter_count, macs
):
    config = FAMILIES["scaleddensenet"](base=base, phi=phi)
    assert config.input_side(128 if base == "paper" else 224) == input_size
    assert compute_model_complexity(config, 7, input_size)[:2] == (parameter_count, macs)
    layers = dict(build_meta_network("scaleddensenet", base=base, phi=phi).body.named_children())
    assert [len(layers[f"block{n}"]) for n in (1, 2, 3, 4)] == block_depths
    assert [layers[f"transition{n}"][2].out_channels for n in (1, 2, 3)] == transition_widths


def test_output_shapes_and_minimum_resolution():
    network = build_meta_network("scaleddensenet")
    assert list_output_shapes(network.body, 160) == [
        *[(67, 40), (166, 40), (87, 20), (285, 20), (149, 10), (578, 10), (303, 5), (600, 5)],
        *[(600,), (7,)],
    ]
    assert FAMILIES["scaleddensenet"](phi=0).input_side(28) == 29
    assert list_output_shapes(network.body, 29)[-1] == (7,)
