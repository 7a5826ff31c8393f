from automed.training.config import TrainingConfig


def test_large_world_size_scales_only_default_batch_size():
    assert TrainingConfig().scale_to_world_size(2) == TrainingConfig()
    assert TrainingConfig().scale_to_world_size(8) == TrainingConfig(batch_size=128, lr_scale=2.0)
    assert TrainingConfig(batch_size=32).scale_to_world_size(8) == TrainingConfig()
