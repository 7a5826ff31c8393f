"""The interface of a model family."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator
from torch import nn

# The normalization of pixel values in [0, 1]:
#   backbone  with the mean and standard deviation of the backbone's pretraining
#   unit      none
#   centred   subtract the mean of the training images
#   standard  subtract that mean, and divide by the standard deviation of the training images
type Scaling = Literal["backbone", "unit", "centred", "standard"]


class ModelConfig(BaseModel, ABC):
    """An architecture, whose fields are search settings. Equal configs build the same model.

    A subclass must implement `build`. The other members have defaults that suit a plain network.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, strict=True)

    # The number of images for the linear probe that initializes a pretrained model's head.
    min_probe_image_count: ClassVar[int] = 256

    pretrained: bool = True  # always false for a model without `backbone_name`

    @abstractmethod
    def build(self, classes: int, resolution: int, *, load_weights: bool) -> nn.Module:
        """Build a module from normalized images (batch, 3, height, width) to logits.

        Args:
            classes: The number of logits per image.
            resolution: The height and width of the input, in pixels.
            load_weights: Whether to load the pretrained weights of `backbone_name`.
        """

    @property
    def backbone_name(self) -> str | None:
        """The timm model that does most of the computation, whose weights `pretrained` loads."""
        return None

    @property
    def features_key(self) -> object:
        """A value that is equal for configs that compute the same features before training."""
        return self.backbone_name

    @property
    def is_probe(self) -> bool:
        """Whether the model is a linear probe: only a linear head is fitted, on frozen features."""
        return False

    def get_training_defaults(self) -> dict[str, Any]:
        """Return the `TrainingConfig` defaults that this model overrides, by field name."""
        return {}

    @property
    def speed_group(self) -> str:
        """The name shared by models whose run time is roughly proportional to their MACs.

        A plan includes or excludes a group as a whole.
        """
        return self.backbone_name or type(self).__name__

    @property
    def scaling(self) -> Scaling:
        """The normalization that the module expects of its input."""
        return "backbone" if self.backbone_name else "standard"

    @property
    def resolutions(self) -> tuple[int, ...]:
        """The resolutions in pixels that a plan chooses from, in ascending order."""
        return (64, 96, 128, 160, 224)

    def input_side(self, resolution: int) -> int:
        """Return the model's input size in pixels, given the training config's `resolution`."""
        return resolution

    def unused(self) -> set[str]:
        """Return the names of the fields that have no effect, given the values of the others."""
        return set()

    @classmethod
    def constrain(cls, settings: Mapping[str, Any], drawn: Collection[str]) -> dict[str, Any]:
        """Return replacements for sampled values that would violate a joint constraint.

        `settings` has a point's values before validation. Only those whose keys are in `drawn`
        were sampled, and may be replaced.
        """
        return {}

    @model_validator(mode="after")
    def _reset_unused_settings(self) -> Self:
        """Reset unused fields to their defaults, so that equivalent configs compare equal."""
        defaults = {key: type(self).model_fields[key].default for key in self.unused()}
        if self.backbone_name is None:
            if self.pretrained and "pretrained" in self.model_fields_set:
                raise ValueError("pretrained=true: this model has no pretrained weights")
            defaults["pretrained"] = False
        self.__dict__.update(defaults)
        return self


class InsertedBlock(nn.Module):
    """A block that is inserted into a backbone, and initialized to the identity function.

    In a pretrained backbone it gets a higher learning rate, and its batch norms are never frozen.
    """

    def get_gates(self) -> list[nn.Parameter]:
        """Return the parameters, initially near zero, that scale the block's residual branch."""
        raise NotImplementedError
