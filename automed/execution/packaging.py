"""Staging of automed's own package for upload to a cluster."""

import shutil
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# Data files are matched by name, because a user's reports and labels have the same suffixes.
# clusters/Dockerfile.dockerignore has the same patterns.
_PACKAGE_PATTERNS = ("**/*.py", "**/page.html", "reporting/base.html", "data/readers/medmnist.json")
_SPACE_PATTERN = "search_spaces/*.yaml"


def stage_package(staging_directory: Path) -> Path:
    """Copy the files that a wheel contains, and no others. Return the new package directory."""
    package_directory = staging_directory / _PACKAGE.name
    space_root = _PACKAGE if (_PACKAGE / "search_spaces").is_dir() else _PACKAGE.parent
    patterns = dict.fromkeys(_PACKAGE_PATTERNS, _PACKAGE) | {_SPACE_PATTERN: space_root}
    for pattern, root in patterns.items():
        for file in root.glob(pattern):
            destination = package_directory / file.relative_to(root)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, destination)
    return package_directory
