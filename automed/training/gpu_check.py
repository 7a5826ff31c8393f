"""Checks that the visible GPUs can run this PyTorch build, before any work is planned."""

import warnings

import torch

from automed.core.errors import InputError, describe_error


def check_gpus() -> int:
    """Return the memory of the smallest visible GPU in bytes, or raise `InputError`.

    NVML, which PyTorch and Ray count GPUs with, also counts those that CUDA cannot use.
    """
    try:
        with warnings.catch_warnings(action="ignore"):  # they repeat the errors below
            torch.cuda.init()
            devices = list(map(torch.cuda.get_device_properties, range(torch.cuda.device_count())))
            for index, device in enumerate(devices):
                _check_capability(index, device.name, 10 * device.major + device.minor)
            torch.ones(1, device="cuda").item()
    except (RuntimeError, AssertionError) as error:  # a build without CUDA raises AssertionError
        raise InputError(
            f"A GPU is present, but PyTorch {torch.__version__} cannot use it "
            f"({describe_error(error)}). Update the NVIDIA driver, or install a PyTorch build for "
            "the driver's CUDA version. --gpus 0 trains on the CPU."
        ) from error
    return min(int(device.total_memory) for device in devices)


def _check_capability(index: int, name: str, capability: int) -> None:
    """`capability` is numbered as in `sm_75`. A ROCm build lists no such architectures."""
    architectures = [entry for entry in torch.cuda.get_arch_list() if entry.startswith("sm_")]
    minimum = min((int(entry[3:].rstrip("af")) for entry in architectures), default=0)
    if capability < minimum:
        raise InputError(
            f"GPU {index} ({name}) has compute capability sm_{capability}, and PyTorch "
            f"{torch.__version__} needs sm_{minimum} or later. Install a PyTorch build that "
            "supports it, or hide it with CUDA_VISIBLE_DEVICES. --gpus 0 trains on the CPU."
        )
