"""The software versions that a run or a bundle records."""

import platform
from importlib.metadata import version

VERSION = "0.1.0"  # defined here, because a job uploads the code without package metadata


def get_package_versions(*packages: str) -> dict[str, str]:
    """Return the versions of Python, automed, torch, timm, Pillow and `packages`, by name."""
    versions = {name: version(name) for name in ("torch", "timm", "pillow", *packages)}
    return {"python": platform.python_version(), "automed": VERSION, **versions}
