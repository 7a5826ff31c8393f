import pytest
import torch
from torch.nn import functional as F

from automed.training.augment import augment_batch
from automed.training.config import TrainingConfig
from automed.training.distributed import DistributedContext

NO_AUGMENTATION = TrainingConfig(flip="none", rotation=0, zoom=0, shift=0, lighting=0)


def create_generator():
    return torch.Generator().manual_seed(0)


def test_disabled_augmentation_equals_inference_resize():
    images = torch.rand(3, 1, 28, 28)
    expected = F.interpolate(images, (64, 64), mode="bilinear")
    actual = augment_batch(images, 64, NO_AUGMENTATION, torch.Generator())
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "variant_count"),
    [
        ({"flip": "horizontal"}, 2),
        ({"flip": "both"}, 4),
        *[({key: 0.5}, 64) for key in ("rotation", "zoom", "shift", "lighting")],
    ],
)
def test_images_are_augmented_independently(settings, variant_count):
    duplicates = torch.rand(1, 3, 16, 16).expand(64, -1, -1, -1)
    config = NO_AUGMENTATION.model_copy(update=settings)
    augmented = augment_batch(duplicates, 16, config, create_generator())
    assert len(augmented.unique(dim=0)) == variant_count


def test_crop_has_requested_size_and_random_position():
    ramp = torch.linspace(0, 1, 64).expand(200, 1, 64, 64)
    crops = augment_batch(ramp, 32, NO_AUGMENTATION, create_generator(), crop_fraction=0.5)
    rows = crops[:, 0, 0]
    torch.testing.assert_close(rows[:, -1] - rows[:, 0], torch.full((200,), 31 / 63))
    assert rows[:, 0].min() < 0.02 and rows[:, -1].max() > 0.98


def test_sharded_augmentation_equals_single_process():
    images, config, shards = torch.rand(7, 3, 16, 16), TrainingConfig(), []
    for rank in range(3):
        distributed = DistributedContext(rank, world_size=3)
        shard = images[distributed.get_shard_slice(7)]
        shards.append(augment_batch(shard, 16, config, create_generator(), 1, 7, distributed))
    expected = augment_batch(images, 16, config, create_generator())
    torch.testing.assert_close(torch.cat(shards), expected)
