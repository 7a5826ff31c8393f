"""The MedMNIST reader, against a download server on the loopback interface."""

import functools
import http.server
import threading

import numpy as np
import pytest

from automed import AutomedError, InputError
from automed.data.readers import read_source
from tests.helpers import load_source_dataset, require_public_dataset


@pytest.fixture(autouse=True)
def mirror_directory(tmp_path, monkeypatch):
    """A directory that is served instead of MedMNIST's host. HOME is set to `tmp_path`."""
    directory = tmp_path / "mirror"
    directory.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("AUTOMED_MEDMNIST_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HOME", str(tmp_path))
        yield directory
        server.shutdown()


def test_official_archive_is_downloaded_once(mirror_directory):
    archive = mirror_directory / "breastmnist.npz"
    archive.symlink_to(require_public_dataset("breastmnist/breastmnist.npz"))
    assert read_source("medmnist:breastmnist").download_seconds > 0
    archive.unlink()
    summary = load_source_dataset("medmnist:Breast:28").summary
    assert summary.classes == {"malignant": 210, "normal, benign": 570}


def test_failed_download_leaves_no_file(tmp_path, mirror_directory):
    with pytest.raises(InputError, match=r"bloodmnist_64\.npz cannot be downloaded"):
        read_source("medmnist:bloodmnist:64")
    (mirror_directory / "bloodmnist_64.npz").write_text("corrupt")
    with pytest.raises(AutomedError, match="failed its MD5 check"):
        read_source("medmnist:bloodmnist:64")
    assert not list((tmp_path / ".medmnist").iterdir())


def test_local_archive_gets_official_class_names_and_order(tmp_path):
    (tmp_path / ".medmnist").mkdir()
    images = np.random.default_rng(0).integers(0, 256, (40, 28, 28), dtype=np.uint8)
    np.savez(tmp_path / ".medmnist/organamnist.npz", train_images=images, train_labels=[4, 3] * 20)
    summary = load_source_dataset("medmnist:organamnist").summary
    assert (list(summary.classes), summary.sided) == (["heart", "kidney-left"], "horizontal")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("chestmnist", "is multi-label"),
        ("organmnist3d", "contains volumes"),
        ("brestmnist", "Did you mean 'breastmnist'"),
        ("breastmnist:100", "28, 64, 128, 224"),
    ],
)
def test_unsupported_name_raises_input_error(name, message):
    with pytest.raises(InputError, match=message):
        read_source(f"medmnist:{name}")
