"""A job's package and the Docker image contain the files of the wheel, and no user files."""

import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from docker.utils.build import PatternMatcher

from automed.execution import packaging
from tests.helpers import ROOT

USER_FILES = [
    "patients.csv",
    "automed/patients.csv",
    "automed/labels.json",
    "automed/cluster.yaml",
    "automed/report.html",
    "automed/data/labels.json",
    "automed/data/images/scan.png",
    "automed/automed-runs/study/report.html",
    "automed/automed-runs/study/space.yaml",
    "search_spaces/automed-runs/study/space.yaml",
]


def list_files(directory):
    return {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}


def install_wheel(source_directory, output_directory):
    """Build and extract a wheel. Return the package directory."""
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", output_directory]
    subprocess.run(build, cwd=source_directory, check=True)
    [wheel] = output_directory.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(output_directory)
    return output_directory / "automed"


@pytest.fixture(scope="module")
def installed_package(tmp_path_factory):
    package = install_wheel(ROOT, tmp_path_factory.mktemp("wheel"))
    assert {"data/readers/medmnist.json", "search_spaces/auto.yaml"} < list_files(package)
    return package


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy of the sources, with `USER_FILES` added."""
    root = tmp_path_factory.mktemp("checkout")
    for name in ("automed", "search_spaces"):
        shutil.copytree(ROOT / name, root / name)
    for path in filter(lambda path: path.is_file(), ROOT.iterdir()):
        shutil.copy(path, root)
    for name in USER_FILES:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("private")
    return root


@pytest.mark.parametrize("layout", ["checkout", "wheel"])
def test_staged_package_equals_wheel(layout, checkout, installed_package, tmp_path, monkeypatch):
    source = checkout / "automed" if layout == "checkout" else installed_package
    monkeypatch.setattr(packaging, "_PACKAGE", source)
    staged = packaging.stage_package(tmp_path)
    assert list_files(staged) == list_files(installed_package)
    for name in list_files(staged):
        assert (staged / name).read_bytes() == (installed_package / name).read_bytes()


def test_docker_build_context_builds_same_wheel(checkout, installed_package, tmp_path):
    lines = (ROOT / "clusters/Dockerfile.dockerignore").read_text().splitlines()
    ignored = PatternMatcher([line for line in lines if not line.startswith("#")])
    context = {name for name in list_files(checkout) if not ignored.matches(name)}
    assert context.isdisjoint(USER_FILES)

    copies = re.findall(r"^COPY (.*) \S+$", (ROOT / "clusters/Dockerfile").read_text(), re.M)
    copied_names = " ".join(copies).split()
    for name in context:
        if name.partition("/")[0] in copied_names:
            (tmp_path / "src" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(checkout / name, tmp_path / "src" / name)
    assert sorted(path.name for path in (tmp_path / "src").iterdir()) == sorted(copied_names)
    package = install_wheel(tmp_path / "src", tmp_path / "wheel")
    assert list_files(package) == list_files(installed_package)
