"""The training hyperparameters."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from automed.models.base import ModelConfig

Precision = Literal["fp32", "bf16", "fp16"]
Fraction = Annotated[float, Field(ge=0, le=1)]

_MIN_IMAGES_PER_RANK = 16  # in one step, unless batch_size is set explicitly
_MIN_STEPS_PER_EPOCH = 8


class TrainingConfig(BaseModel):
    """A field left as None is derived from the time budget, or from the model's config."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, strict=True)

    resolution: Annotated[int, Field(ge=16, le=2048)] | None = None
    epochs: PositiveFloat | None = None
    batch_size: Annotated[int, Field(ge=2)] = 32
    precision: Precision | None = None

    optimizer: Literal["adamw", "sgd"] = "adamw"
    lr: PositiveFloat | None = None
    lr_scale: PositiveFloat = 1.0
    block_lr_scale: PositiveFloat | None = None
    weight_decay: NonNegativeFloat = 0.01
    schedule: Literal["linear", "cosine", "wave", "constant"] = "linear"
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.15
    clip_norm: NonNegativeFloat = 1.0
    freeze_norms: bool | None = None
    class_balance: Fraction = 0.5
    label_smoothing: Fraction = 0.0
    patience: PositiveInt | None = None

    kmeans_k: PositiveInt | None = None
    augment_smallest: bool = False

    flip: Literal["none", "horizontal", "both"] = "horizontal"
    rotation: Annotated[float, Field(ge=0, le=180)] = 15
    zoom: Fraction = 0.15
    shift: Fraction = 0.05
    lighting: Fraction = 0.15

    def with_defaults(self, **defaults: object) -> Self:
        """Return a copy in which `defaults` replace the fields that are None."""
        unset = {key: value for key, value in defaults.items() if getattr(self, key) is None}
        return self.model_copy(update=unset)

    def scale_to_world_size(self, world_size: int) -> Self:
        """Grow the default global batch size, and the lr with it, for a large `world_size`."""
        growth = world_size * _MIN_IMAGES_PER_RANK / self.batch_size
        if growth <= 1 or "batch_size" in self.model_fields_set:
            return self
        scaled_fields = {
            "batch_size": world_size * _MIN_IMAGES_PER_RANK,
            "lr_scale": self.lr_scale * growth**0.5,
        }
        return self.model_copy(update=scaled_fields)

    def compute_max_world_size(self, image_count: int) -> int:
        """Return the largest world size that still speeds up training on `image_count` images."""
        batch_size = self.batch_size
        if "batch_size" not in self.model_fields_set:
            batch_size = max(batch_size, image_count // _MIN_STEPS_PER_EPOCH)
        return max(1, min(batch_size, image_count) // _MIN_IMAGES_PER_RANK)

    def with_model_defaults(self, model: ModelConfig) -> Self:
        """Return a copy with `lr`, `block_lr_scale` and `freeze_norms` resolved for `model`."""
        pretrained, model_defaults = model.pretrained, model.get_training_defaults()
        adamw_lr = model_defaults.get("lr", 2e-4 if pretrained else 1e-3)
        return self.with_defaults(
            lr=adamw_lr if self.optimizer == "adamw" else 50 * adamw_lr,
            block_lr_scale=20.0 if pretrained else 1.0,
            freeze_norms=model_defaults.get("freeze_norms", pretrained),
        )
