"""Publishing and fetching a bundle's files, on disk and in S3."""

import errno
import os
import shutil
from contextlib import contextmanager
from functools import cache
from itertools import count
from pathlib import Path

import pytest

from automed import InputError, bundle
from automed.storage import LocalStorage, open_storage
from tests.helpers import ROOT

SAMPLE_MANIFEST = bundle.Manifest.model_validate_json(
    (ROOT / "tests/samples/format4/bundle/bundle.json").read_bytes()
)
MANIFEST_UPDATES = {
    "int8": {
        "int8": bundle.QuantizationResult(
            kept=True, latency=1, fp32_latency=2, val_auc=1, fp32_val_auc=1
        )
    },
    "large": {"format_version": 5, "external_data": True},
    "plain": {},
}
PLAIN_FILES = {"bundle.json", "model.onnx", "model.safetensors", "model_card.md"}


class SimulatedKill(BaseException):
    pass


@pytest.fixture
def destination(location):
    return open_storage(location)


@pytest.fixture
def publish_model(tmp_path_factory):
    """Each payload file holds the run's name and its own, so a mixture of models is detected."""

    @cache
    def build_model(run):
        source_directory = tmp_path_factory.mktemp(run)
        manifest = SAMPLE_MANIFEST.model_copy(
            update={"run": run, "int8": None} | MANIFEST_UPDATES[run]
        )
        for name in manifest.payload_filenames:
            (source_directory / name).write_text(f"{run} {name}")
        return source_directory, manifest

    return lambda destination, run: bundle.publish_bundle(*build_model(run), destination)


@pytest.fixture
def put_user_file(tmp_path_factory):
    def put_file(destination, name):
        (file := tmp_path_factory.mktemp("user") / name).write_text("user")
        destination.put_file(file)

    return put_file


def fetch_run_name(destination):
    manifest, paths = bundle.fetch_bundle(destination)
    assert {path.name: path.read_text() for path in paths.values()} == {
        name: f"{manifest.run} {name}" for name in manifest.payload_filenames
    }
    assert len({path.parent for path in paths.values()}) == 1
    return manifest.run


def list_recursively(destination):
    if isinstance(destination, LocalStorage):
        return {str(path.relative_to(destination.path)) for path in destination.path.rglob("*")}
    return set(destination.list_versions())


@contextmanager
def inject_failure(destination, operation_index, mode):
    """Fail one system call or S3 request that writes. Yield a list of the failures raised.

    In the mode "kill", every later operation fails too, so no clean-up code has an effect.
    In the mode "lost response", the operation takes effect before it fails.
    """
    indices, failures = count(), []

    def wrap_operation(operation):
        def call_operation(*arguments, **keywords):
            if str(arguments[0]).startswith(("Get", "Head", "List")):
                return operation(*arguments, **keywords)
            index = next(indices)
            if index < operation_index or (index > operation_index and mode != "kill"):
                return operation(*arguments, **keywords)
            failures.append(index)
            if mode == "lost response":
                operation(*arguments, **keywords)
            raise (
                SimulatedKill
                if mode == "kill"
                else OSError(errno.ENOSPC, "No space left on device")
            )

        return call_operation

    if isinstance(destination, LocalStorage):
        targets = [(os, name) for name in ("mkdir", "replace", "unlink", "rmdir", "fsync")]
        targets.append((shutil, "copyfile"))
    else:
        targets = [(destination._client, "_make_api_call")]
    with pytest.MonkeyPatch.context() as patch:
        for owner, name in targets:
            patch.setattr(owner, name, wrap_operation(getattr(owner, name)))
        try:
            yield failures
        except (SimulatedKill, OSError, InputError):
            if not failures:
                raise


def test_external_data_is_fetched_into_graph_directory(destination, publish_model):
    publish_model(destination, "large")
    assert fetch_run_name(destination) == "large"
    assert bundle.ONNX_DATA_FILENAME in bundle.fetch_bundle(destination)[1]


@pytest.mark.parametrize(
    ("location", "mode"),
    [("disk", "error"), ("disk", "kill"), ("s3", "lost response"), ("s3", "kill")],
    indirect=["location"],
)
def test_failure_at_any_operation_leaves_old_or_new_bundle(
    destination, publish_model, put_user_file, mode
):
    put_user_file(destination, "notes.txt")
    publish_model(destination / "rank1-best", "plain")
    other_files = list_recursively(destination)
    results = []
    for operation_index in count():
        publish_model(destination, "int8")
        assert list_recursively(destination) == other_files | PLAIN_FILES | {bundle.INT8_FILENAME}
        with inject_failure(destination, operation_index, mode) as failures:
            publish_model(destination, "large")
        results.append(fetch_run_name(destination))
        with pytest.raises(InputError, match="already holds a bundle"):
            bundle.check_destination(destination, overwrite=False)
        if not failures:
            break
    assert results.count("int8") >= 4 and results.count("large") >= 4
    assert list_recursively(destination) == other_files | PLAIN_FILES | {bundle.ONNX_DATA_FILENAME}
    assert destination.read_bytes("notes.txt") == b"user"
    assert fetch_run_name(destination / "rank1-best") == "plain"


def test_second_kill_preserves_partially_installed_bundle(destination, publish_model):
    move_from = type(destination).move_from

    def move_until_weights(self, source, name, local_copy):
        if name == bundle.WEIGHTS_FILENAME:
            raise SimulatedKill
        move_from(self, source, name, local_copy)

    publish_model(destination, "int8")
    results = []
    for operation_index in count():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(type(destination), "move_from", move_until_weights)
            with pytest.raises(SimulatedKill):
                publish_model(destination, "large")
        assert fetch_run_name(destination) == "large"
        with inject_failure(destination, operation_index, "kill"):
            publish_model(destination, "plain")
        results.append(fetch_run_name(destination))
        publish_model(destination, "plain")
        assert list_recursively(destination) == PLAIN_FILES
        if results[-1] == "plain":
            break
    assert set(results[:-1]) == {"large"}


def test_killed_first_export_is_repeatable_without_overwrite(destination, publish_model):
    results = set()
    for operation_index in count():
        new_destination = destination / str(operation_index)
        with inject_failure(new_destination, operation_index, "kill"):
            publish_model(new_destination, "int8")
        if bundle.MANIFEST_FILENAME in new_destination.list_names():
            break
        try:
            results.add(fetch_run_name(new_destination))
        except InputError as error:
            results.add(str(error).removeprefix(f"{new_destination} ").partition(":")[0])
        bundle.check_destination(new_destination, overwrite=False)
        publish_model(new_destination, "plain")
        assert list_recursively(new_destination) == PLAIN_FILES
    assert results == {"is not a bundle", "int8"}


def test_full_disk_deletes_staged_files(tmp_path, publish_model, monkeypatch):
    destination, copyfile = open_storage(tmp_path), shutil.copyfile

    def copy_until_full(source, target):
        copyfile(source, target)
        if Path(source).name == bundle.MODEL_CARD_FILENAME:
            raise OSError(errno.ENOSPC, "No space left on device")

    publish_model(destination, "plain")
    monkeypatch.setattr(shutil, "copyfile", copy_until_full)
    with pytest.raises(InputError, match="No space left"):
        publish_model(destination, "large")
    assert (fetch_run_name(destination), list_recursively(destination)) == ("plain", PLAIN_FILES)


@pytest.mark.parametrize("name", [bundle.INT8_FILENAME, bundle.ONNX_DATA_FILENAME])
def test_user_file_with_optional_payload_name_is_preserved(
    destination, publish_model, put_user_file, name
):
    put_user_file(destination, name)
    with pytest.raises(InputError, match=f"already holds {name}"):
        bundle.check_destination(destination, overwrite=False)
    for _ in range(2):
        publish_model(destination, "plain")
        assert destination.read_bytes(name) == b"user"


def test_corrupted_manifest_is_overwritten(destination, publish_model, put_user_file):
    publish_model(destination, "int8")
    put_user_file(destination, bundle.MANIFEST_FILENAME)
    publish_model(destination, "plain")
    assert (fetch_run_name(destination), list_recursively(destination)) == ("plain", PLAIN_FILES)


def test_unfinished_export_of_previous_release_is_repeatable(
    destination, publish_model, put_user_file
):
    for name in (".automed-unfinished", bundle.ONNX_FILENAME, bundle.INT8_FILENAME):
        put_user_file(destination, name)
    with pytest.raises(InputError, match="export was interrupted"):
        bundle.fetch_bundle(destination)
    bundle.check_destination(destination, overwrite=False)
    publish_model(destination, "plain")
    assert list_recursively(destination) == PLAIN_FILES


def test_s3_export_needs_only_list_put_and_delete(bucket, publish_model):
    destination, operations = open_storage(bucket), set()
    destination._client.meta.events.register(
        "before-call.s3", lambda model, **_: operations.add(model.name)
    )
    for run in ("plain", "int8"):
        bundle.check_destination(destination, overwrite=run == "int8")
        publish_model(destination, run)
    assert operations == {"ListObjectsV2", "PutObject", "DeleteObject"}
