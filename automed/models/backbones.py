"""Creation of timm models, and access to their pretrained weights."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.utils.tqdm import (
    are_progress_bars_disabled,
    disable_progress_bars,
    enable_progress_bars,
)
from timm.models import PretrainedCfg
from torch import nn

from automed.core.console import logger
from automed.core.errors import InputError, suggest_name

_WEIGHTS_FILE = "model.safetensors"
_FROM_SCRATCH_HINT = "--set pretrained=false trains from scratch instead."

_weights_override: ContextVar[tuple[str, Path] | None] = ContextVar("weights", default=None)


class WeightsError(InputError):
    """The pretrained weights are unavailable."""

    short_message = "no pretrained weights could be fetched, and --set pretrained=false needs none"


class WeightShapeError(WeightsError):
    """The pretrained weights need a different input resolution."""

    short_message = "the pretrained weights fit only another resolution"


def get_pretrained_config(name: str) -> PretrainedCfg:
    """Return timm's config for `name`, as MODEL or MODEL.TAG, or raise `ValueError`."""
    if not timm.is_model(name):
        raise ValueError(f"timm has no model '{name}'. {suggest_name(name, timm.list_models())}")
    try:
        config: PretrainedCfg | None = timm.models.get_pretrained_cfg(name)
    except RuntimeError:
        valid_names = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        raise ValueError(
            f"timm has no weights '{name}'. {suggest_name(name, valid_names)}"
        ) from None
    return config or PretrainedCfg()


def create_backbone(
    name: str, class_count: int, resolution: int, *, load_weights: bool
) -> nn.Module:
    """Create the timm model `name` for square inputs of `resolution` pixels."""
    options: dict[str, Any] = {}
    if get_pretrained_config(name).fixed_input_size:
        options["img_size"] = resolution
    if load_weights:
        options["pretrained_cfg_overlay"] = {"file": str(fetch_weights(name)), "custom_load": False}
    try:
        with warnings.catch_warnings(action="ignore"):  # timm warns when it resizes weights
            model: nn.Module = timm.create_model(
                name, load_weights, num_classes=class_count, **options
            )
    except RuntimeError as error:
        if "size mismatch" not in str(error):
            raise
        raise WeightShapeError(
            f"The pretrained weights of {name} do not fit {resolution} px. "
            f"--set resolution={get_pretrained_config(name).input_size[-1]} does."
        ) from error
    return model


def get_hub_location(name: str) -> tuple[str, str]:
    """Return the Hugging Face repository and file name of the pretrained weights of `name`."""
    repository = get_pretrained_config(name).hf_hub_id
    if not repository:
        raise WeightsError(f"timm publishes no pretrained weights for {name}. {_FROM_SCRATCH_HINT}")
    return repository, _WEIGHTS_FILE


@contextmanager
def use_weights_file(name: str, path: Path) -> Iterator[None]:
    """Load the pretrained weights of `name` from `path`, in models that are built in the block.

    This is for a remote worker, since the `ModelConfig.build` hook takes no file argument.
    """
    token = _weights_override.set((name, path))
    try:
        yield
    finally:
        _weights_override.reset(token)


def fetch_weights(name: str) -> Path:
    """Return the weights file. No request is made if it is in the Hugging Face cache."""
    override = _weights_override.get()
    if override and override[0] == name:
        return override[1]
    repository, filename = get_hub_location(name)
    if isinstance(cached_path := try_to_load_from_cache(repository, filename), str):
        return Path(cached_path)
    logger.info(f"Downloading the pretrained weights of {name}")
    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        with ExitStack() as stack:
            if not (logger.isEnabledFor(logging.INFO) or are_progress_bars_disabled()):
                disable_progress_bars()
                stack.callback(enable_progress_bars)
            return Path(hf_hub_download(repository, filename))
    except Exception as error:  # the hub's client raises its HTTP library's exception types
        raise WeightsError(
            f"The pretrained weights of {name} could not be fetched from huggingface.co "
            f"({type(error).__name__}). Check the connection, or copy a filled cache to HF_HOME. "
            + _FROM_SCRATCH_HINT
        ) from error
