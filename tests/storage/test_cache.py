"""Cache reuse, invalidation, concurrency and clearing."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from automed import InputError, bundle
from automed.core import parallel
from automed.data import image_index
from automed.data.imaging import decoding
from automed.data.imaging.preprocessing import Preprocessing
from automed.run_store.store import RunStore
from automed.storage import cache, open_storage
from tests.helpers import (
    IMAGE_NAMES,
    ROOT,
    create_smooth_image,
    load_source_dataset,
    run_cli,
    write_images,
)

PREPROCESSING = Preprocessing(size=8, channels=1)
BUILD_SCRIPT = """
import os, sys
from automed.data.dataset import load_dataset
from automed.data.readers import read_source
from automed.data.image_index import ImageReference
dataset = load_dataset(read_source(sys.argv[1]), 0)
if sys.argv[2:]:
    ImageReference.load_pixels = lambda *_, **__: os.kill(os.getpid(), 9)
print(dataset.get_pixel_file(dataset.summary.create_preprocessing(8)))
"""


@pytest.fixture
def images(tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOMED_CACHE", str(tmp_path / "cache"))
    write_images(tmp_path / "images", IMAGE_NAMES)
    return tmp_path / "images"


@pytest.fixture
def decoded_files(monkeypatch):
    """The list of decoded files. Every file counts as old enough for its metadata to be cached."""
    calls, decode_source = [], decoding._decode_source
    monkeypatch.setattr(
        decoding,
        "_decode_source",
        lambda file, *rest: calls.append(file) or decode_source(file, *rest),
    )
    monkeypatch.setattr(image_index, "_TIMESTAMP_RESOLUTION_SECONDS", -1)
    return calls


def run_build(*arguments):
    command = [sys.executable, "-c", BUILD_SCRIPT, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_cache_is_private_and_reused(images, decoded_files):
    file = load_source_dataset(images).get_pixel_file(PREPROCESSING)
    decoded_files.clear()
    assert (load_source_dataset(images).get_pixel_file(PREPROCESSING), decoded_files) == (file, [])
    assert {
        namespace_directory.stat().st_mode & 0o077
        for namespace_directory in file.parents[1].iterdir()
    } == {0}


def test_edit_with_same_size_and_mtime_is_detected(images, decoded_files):
    path = images / "a/0.bmp"
    Image.new("L", (12, 12), 10).save(path)
    load_source_dataset(images).get_pixel_file(PREPROCESSING)
    original_status = path.stat()
    Image.new("L", (12, 12), 77).save(path)
    os.utime(path, ns=(original_status.st_atime_ns, original_status.st_mtime_ns))
    decoded_files.clear()
    dataset = load_source_dataset(images)
    assert decoded_files == [path]
    assert (np.load(dataset.get_pixel_file(PREPROCESSING))[0] == 77).all()


def test_edit_during_run_is_not_cached_under_old_digest(images):
    dataset = load_source_dataset(images)
    create_smooth_image(0).save(images / IMAGE_NAMES[3])
    with pytest.raises(InputError, match=r"3\.png changed while"):
        dataset.get_pixel_file(PREPROCESSING)
    assert not list((images.parent / "cache/pixels").glob("*.npy*"))


def test_large_image_is_decoded_once_and_matches_prediction_path(images, decoded_files):
    create_smooth_image(0, 1000).save(path := images / "a/0.jpg")
    dataset = load_source_dataset(images)
    sizes = [Preprocessing(size=size, channels=1) for size in (8, 224)]
    cached = [np.load(dataset.get_pixel_file(preprocessing))[0] for preprocessing in sizes]
    assert decoded_files.count(path) == 1
    for pixels, preprocessing in zip(cached, sizes, strict=True):
        np.testing.assert_array_equal(pixels, preprocessing(path))


def test_killed_build_leaves_no_entry_and_concurrent_builds_agree(images):
    namespace_directory = images.parent / "cache/pixels"
    assert run_build(images, "kill").returncode == -9
    assert not list(namespace_directory.glob("[!.]*.npy"))
    with ThreadPoolExecutor() as pool:
        [file] = {result.stdout.strip() for result in pool.map(run_build, [images] * 2)}
    np.testing.assert_array_equal(
        np.load(file), [PREPROCESSING(images / name) for name in IMAGE_NAMES]
    )
    assert not list(namespace_directory.glob(".*"))


def test_process_pool_matches_thread_pool_results_and_errors(images, monkeypatch):
    (images / "a/broken.png").write_text("no image")
    thread_dataset = load_source_dataset(images, skip_bad=True)
    pixels = np.load(thread_dataset.get_pixel_file(PREPROCESSING))
    monkeypatch.setenv("AUTOMED_CACHE", str(images.parent / "other cache"))
    monkeypatch.setattr(parallel, "_MIN_ITEMS_FOR_PROCESSES", 2)
    dataset = load_source_dataset(images, skip_bad=True)
    assert (dataset.summary, dataset.invalid_images) == (
        thread_dataset.summary,
        thread_dataset.invalid_images,
    )
    np.testing.assert_array_equal(np.load(dataset.get_pixel_file(PREPROCESSING)), pixels)
    create_smooth_image(0).save(images / IMAGE_NAMES[3])
    with pytest.raises(InputError, match=r"3\.png changed while"):
        dataset.get_pixel_file(Preprocessing(size=9, channels=1))


def test_clear_deletes_only_indexed_files(images):
    namespace_directory = load_source_dataset(images).get_pixel_file(PREPROCESSING).parent
    assert json.loads(run_cli("cache", "--json").stdout)["bytes"]["pixels"] > 20 * 8 * 8
    (namespace_directory / "mine.txt").touch()
    assert set(json.loads(run_cli("cache", "--clear", "--json").stdout)["bytes"].values()) == {0}
    assert [path.name for path in namespace_directory.iterdir()] == ["mine.txt"]


@pytest.mark.parametrize("is_created_first", [True, False])
def test_clear_keeps_and_reports_foreign_hexadecimal_names(images, is_created_first):
    root, digest = cache.get_cache_root(), "0123456789abcdef" * 2
    names = [f"pixels/{digest}.npy", f"pixels/.{digest}", f"surveys/{digest}/scan.dcm"]
    names += [f"downloads/{digest}.lock", f"runs/{digest}/notes.txt"]
    if not is_created_first:
        load_source_dataset(images).get_pixel_file(PREPROCESSING)
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("user")
    load_source_dataset(images).get_pixel_file(PREPROCESSING)
    messages = cache.clear_cache()
    assert {str(file.relative_to(root)) for file in root.rglob("*") if file.is_file()} == {*names}
    assert any(f"Kept 2 entries (0.0 MB) in {root}/pixels" in message for message in messages)


def test_clear_does_not_follow_symlinks(images, tmp_path):
    pixel_file, root = (
        load_source_dataset(images).get_pixel_file(PREPROCESSING),
        cache.get_cache_root(),
    )
    (pixel_file.parent / ("0" * 32)).symlink_to(tmp_path / "missing")
    pixel_file.unlink()
    pixel_file.symlink_to(images)
    (next((root / "surveys").iterdir()) / "link").symlink_to(images)
    (root / "downloads").symlink_to(images)
    result = run_cli("cache", "--clear", "--json")
    sizes = json.loads(result.stdout)["bytes"]
    assert [namespace for namespace, size in sizes.items() if size] == ["downloads"]
    assert f"Kept {root}/downloads: it is a symbolic link" in result.stderr
    assert [path.name for path in pixel_file.parent.iterdir()] == ["0" * 32]
    assert len(list(images.rglob("*.png"))) == len(IMAGE_NAMES)


def test_unindexed_cache_is_reported_and_indexed_on_use(images):
    pixel_file = load_source_dataset(images).get_pixel_file(PREPROCESSING)
    shutil.rmtree(cache.get_cache_root() / ".automed-index")  # as earlier releases left it
    assert ["earlier version" in message for message in cache.clear_cache()] == [True, True]
    inode = pixel_file.stat().st_ino
    assert load_source_dataset(images).get_pixel_file(PREPROCESSING).stat().st_ino == inode
    assert (cache.clear_cache(), set(cache.measure_cache_sizes().values())) == ([], {0})


def test_clear_deletes_partial_files_of_killed_build(images):
    assert run_build(images, "kill").returncode == -9
    assert list(cache.get_cache_root().glob("pixels/.*.partial"))
    assert cache.clear_cache() == []
    assert not list(cache.get_cache_root().glob("pixels/*"))


def test_clear_deletes_s3_bundles_and_keeps_working_copy(images, bucket):
    remote = open_storage(f"{bucket}/model")
    for file in (ROOT / "tests/samples/format4/bundle").iterdir():
        remote.put_file(file)
    graph = bundle.fetch_bundle(remote)[1][bundle.ONNX_FILENAME]
    run = RunStore(bucket).create_run("study", "")
    with contextlib.suppress(KeyboardInterrupt), run.open_writer(is_new=True) as working_copy:
        (record := working_copy.path / "run.json").write_text("not uploaded")
        raise KeyboardInterrupt
    [message] = cache.clear_cache()
    assert "automed resume study" in message
    assert not graph.exists()
    with RunStore(bucket).create_run("study", "").open_writer(is_new=False):
        assert record.read_text() == "not uploaded"
    assert open_storage(f"{bucket}/study").read_bytes("run.json") == b"not uploaded"
