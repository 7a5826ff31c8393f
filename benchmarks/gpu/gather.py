"""Gathers the packages, weights and data that `benchmarks.gpu.run` needs on an offline machine.

python -m benchmarks.gpu.gather PARTS --search-data breastmnist.npz --auto-data ham/split.csv
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from packaging.utils import canonicalize_name

from automed.models.backbones import fetch_weights
from automed.space.file import read_space
from automed.space.space import Space
from benchmarks.gpu.archive import write_parts
from benchmarks.gpu.run import CHECKOUT, PACKAGES, SOURCES_FILE, SPACES, WEIGHTS

_PART_BYTES = 52 * 2**20  # one part and the checkout together stay under 64 MiB
_TEST_PACKAGES = ("hypothesis", "pytest", "pytest-timeout", "pytest-xdist", "scikit-image")
# The machine has its own PyTorch, and the benchmark reads no DICOM file, spreadsheet or bucket.
_EXCLUDED_PACKAGES = re.compile(
    "torch|torchvision|triton|nvidia-.*|cuda-.*"
    "|imagecodecs|pylibjpeg.*|python-gdcm|python-calamine|boto3|botocore|s3transfer"
)
_EXCLUDED_DIRECTORIES = ("ray/jars", "ray/rllib")


def parse_package_name(requirement: str) -> str:
    return canonicalize_name(requirement.partition("==")[0].strip())


def gather_packages(directory: Path, target_options: list[str], installed: set[str]) -> None:
    """Unpack the wheels of the pinned dependencies, except those named in `installed`."""
    uv = [sys.executable, "-m", "uv", "--quiet", "pip"]
    constraints = ["--constraint", str(CHECKOUT / "constraints.txt")]
    resolve = [*uv, "compile", str(CHECKOUT / "pyproject.toml"), "-", *constraints]
    pins = subprocess.check_output(
        [*resolve, *target_options, "--no-header", "--no-annotate", "--no-config"],
        input="\n".join(_TEST_PACKAGES),
        text=True,
    ).split()
    missing = [
        pin
        for pin, name in zip(pins, map(parse_package_name, pins), strict=True)
        if name not in installed and not _EXCLUDED_PACKAGES.fullmatch(name)
    ]
    install = [*uv, "install", "--no-deps", "--target", str(directory), *target_options]
    subprocess.run([*install, *missing], check=True)
    for name in _EXCLUDED_DIRECTORIES:
        shutil.rmtree(directory / name, ignore_errors=True)


def list_initial_backbones() -> list[str]:
    spaces = (Space(read_space(name), {}) for name in SPACES.values())
    models = (candidate.model for space in spaces for candidate in space.initial_candidates)
    return list(dict.fromkeys(model.backbone_name for model in models if model.pretrained))


def gather_weights(hub_cache: Path, backbones: list[str]) -> None:
    """Link each backbone's snapshot into `hub_cache`, in Hugging Face's cache layout."""
    for backbone in backbones:
        weights_file = fetch_weights(backbone)
        repository = weights_file.parents[2]
        for path in (weights_file, repository / "refs"):
            link = hub_cache / path.relative_to(repository.parent)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)


def gather_source(directory: Path, source: Path) -> Path:
    """Link `source` into `directory`, and return its path there. A table brings its directory."""
    root = source.parent if source.is_file() and source.suffix != ".npz" else source
    directory.mkdir(parents=True)
    (directory / root.name).symlink_to(root)
    return directory / source.relative_to(root.parent)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path, help="must not exist")
    parser.add_argument("--search-data", type=Path, required=True)
    parser.add_argument("--auto-data", type=Path, required=True)
    parser.add_argument("--backbones", nargs="+", help="default: all that the spaces start with")
    parser.add_argument(
        "--installed", type=Path, help="the machine's `pip freeze`; these packages are left out"
    )
    parser.add_argument("--python-version", default="3.12", help="of the machine")
    parser.add_argument("--platform", default="x86_64-manylinux_2_28", help="of the machine")
    options = parser.parse_args()
    if options.output_directory.exists():
        parser.error(f"{options.output_directory} exists. Give a new directory.")

    lines = options.installed.read_text().splitlines() if options.installed else []
    target_options = ["--python-version", options.python_version, "--only-binary", ":all:"]
    target_options += ["--python-platform", options.platform]
    with tempfile.TemporaryDirectory() as temporary_directory:
        staging = Path(temporary_directory)
        sources = {
            step: gather_source(staging / "data" / step, source.resolve(strict=True))
            for step, source in {"search": options.search_data, "auto": options.auto_data}.items()
        }
        relative_paths = {step: str(path.relative_to(staging)) for step, path in sources.items()}
        (staging / SOURCES_FILE).write_text(json.dumps(relative_paths))
        gather_packages(staging / PACKAGES, target_options, set(map(parse_package_name, lines)))
        gather_weights(staging / WEIGHTS, options.backbones or list_initial_backbones())
        for part in write_parts(staging, options.output_directory, _PART_BYTES):
            print(f"{part}  {part.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
