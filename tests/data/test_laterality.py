"""Detection of classes that a flip would exchange."""

import numpy as np
import pytest

from tests.data.helpers import build_array_dataset


@pytest.mark.parametrize(
    ("lesion_positions", "classes", "expected_axis"),
    [
        ([(14, 4), (14, 22)], "ab", "horizontal"),
        ([(4, 14), (22, 14)], "ab", "vertical"),
        ([(14, 4), None], "ab", None),  # a flip does not remove the lesion
        ([None, None], ["LeftEye", "RightEye"], "horizontal"),
        ([None, None], ["bright", "cleft"], None),
    ],
)
def test_laterality_is_detected_from_images_or_names(lesion_positions, classes, expected_axis):
    images = np.random.default_rng(0).integers(0, 120, (60, 32, 32), dtype=np.uint8)
    for index, image in enumerate(images):
        if position := lesion_positions[index % 2]:
            top, left = position
            image[top : top + 6, left : left + 6] += 100
    assert build_array_dataset(images, classes).summary.sided == expected_axis
