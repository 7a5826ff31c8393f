"""`automed.export`, with the same tests for disk and S3."""

import csv

import pytest

import automed
from automed import AutomedError, InputError
from automed.exporting import build
from automed.storage import open_storage
from tests.helpers import read_csv, run_cli

BUNDLE_FILENAMES = {"bundle.json", "model.onnx", "model.safetensors", "model_card.md"}


def test_exported_bundle_reproduces_run_predictions_from_files(searched, image_directory, location):
    automed.export(run="tiny", to=location)
    assert open_storage(location).list_names() == BUNDLE_FILENAMES
    result = run_cli("predict", location, image_directory)
    predicted = {row.pop("path"): row for row in csv.DictReader(result.stdout.splitlines())}
    assert len(predicted) == 480
    for stored in read_csv(f"{automed.show('tiny').folder}/predictions.csv"):
        row = predicted[str(image_directory / stored["image"])]
        assert list(row) == ["prediction", "p_clear", "p_cyst", "p_nodule"]
        assert float(row["p_cyst"]) == pytest.approx(float(stored["p_cyst"]), abs=1e-4)


def test_existing_bundle_requires_overwrite(searched, location):
    second_trial = automed.show("tiny").table[1].trial
    automed.export(run="tiny", to=location)
    with pytest.raises(InputError, match="--overwrite"):
        automed.export(second_trial, run="tiny", to=location)
    assert automed.load(location).manifest.trial != second_trial
    automed.export(second_trial, run="tiny", to=location, overwrite=True)
    assert automed.load(location).manifest.trial == second_trial


def test_existing_user_file_requires_overwrite(searched, tmp_path):
    (tmp_path / "model.onnx").write_text("mine")
    with pytest.raises(InputError, match=r"already holds model\.onnx"):
        automed.export(run="tiny", to=tmp_path)
    assert (tmp_path / "model.onnx").read_text() == "mine"


@pytest.mark.parametrize("has_existing_bundle", [False, True])
def test_interrupted_export_preserves_destination_and_is_repeatable(
    searched, location, monkeypatch, has_existing_bundle
):
    storage_class = type(open_storage(location))
    put_file = storage_class.put_file

    def put_or_interrupt(self, file):
        if file.name == "model_card.md":
            raise KeyboardInterrupt
        put_file(self, file)

    if has_existing_bundle:
        automed.export(run="tiny", to=location)
    with monkeypatch.context() as patch:
        patch.setattr(storage_class, "put_file", put_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            automed.export(run="tiny", to=location, overwrite=has_existing_bundle)
    if has_existing_bundle:
        assert automed.load(location).manifest.run == "tiny"
    else:
        with pytest.raises(InputError, match="is not a bundle"):
            automed.load(location)
    automed.export(run="tiny", to=location, overwrite=has_existing_bundle)
    assert open_storage(location).list_names() == BUNDLE_FILENAMES


@pytest.mark.parametrize("name", ["model.onnx", "model.safetensors"])
def test_corrupted_payload_fails_checksum(searched, location, tmp_path, monkeypatch, name):
    monkeypatch.setenv("AUTOMED_CACHE", str(tmp_path / "cache"))
    automed.export(run="tiny", to=location)
    content = bytearray(open_storage(location).read_bytes(name))
    content[len(content) // 2] ^= 1
    (tmp_path / name).write_bytes(content)
    open_storage(location).put_file(tmp_path / name)
    with pytest.raises(InputError, match=f"{name} does not match its checksum"):
        automed.load(location)


def test_top_exports_best_trials_with_test_metrics_for_first_only(searched, location):
    exported = automed.export(run="tiny", to=location, top=2)
    top_trials = [row.trial for row in automed.show("tiny").table[:2]]
    expected = [f"{location}/rank{rank}-trial{trial}" for rank, trial in enumerate(top_trials, 1)]
    assert [result.location for result in exported] == expected
    assert [automed.load(path).manifest.test is None for path in expected] == [False, True]


def test_trial_without_weights_is_rejected(searched):
    pruned = next(row.trial for row in automed.show("tiny").table if row.state == "pruned")
    with pytest.raises(InputError, match="is pruned, so it has no weights"):
        automed.export(pruned, run="tiny")
    with pytest.raises(InputError, match="--top 4: give 1 to 3"):
        automed.export(run="tiny", top=4)


def test_export_fails_on_onnx_mismatch(searched, tmp_path, monkeypatch):
    reparameterize = build.reparameterize

    def reparameterize_incorrectly(network):
        fused = reparameterize(network)
        fused.temperature *= 3
        return fused

    monkeypatch.setattr(build, "reparameterize", reparameterize_incorrectly)
    with pytest.raises(AutomedError, match="differ from the trained model"):
        automed.export(run="tiny", to=tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_missing_bucket_raises_input_error(searched, bucket):
    with pytest.raises(InputError, match="NoSuchBucket"):
        automed.export(run="tiny", to=f"{bucket}-gone/model")
