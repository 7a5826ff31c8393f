"""Backward compatibility with the runs and bundles of released format versions."""

import shutil

import pytest

import automed
from tests.helpers import ROOT, assert_predictions_match_run

SAMPLES = ROOT / "tests" / "samples"


@pytest.fixture(
    params=sorted(run.parent for run in SAMPLES.glob("*/run")), ids=lambda path: path.name
)
def sample(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "sample")


def test_stored_run_shows_and_exports(sample):
    run = automed.show("run", storage=sample)
    assert (run.state, run.trials["complete"], run.test.images) == ("finished", 2, 73)
    [exported] = automed.export(run="run", storage=sample)
    assert_predictions_match_run(exported.location, sample / "run", ["test"])


def test_stored_bundle_predicts_and_loads_in_torch(sample):
    assert_predictions_match_run(sample / "bundle", sample / "run", ["test"])
    assert automed.load_torch(sample / "bundle").resolution == 32


def test_stored_bundle_with_external_data_predicts_and_loads_in_torch():
    """Format 5 changed only bundles. This one was exported from the run of format 4."""
    bundle = SAMPLES / "format5" / "bundle"
    manifest = automed.load(bundle).manifest
    assert (manifest.format_version, manifest.external_data) == (5, True)
    assert_predictions_match_run(bundle, SAMPLES / "format4" / "run", ["test"])
    assert automed.load_torch(bundle).resolution == 32


def test_stored_run_is_extended(tmp_path):
    sample = shutil.copytree(ROOT / "tests/samples/format4", tmp_path / "sample")
    original = automed.show("run", storage=sample)
    run = automed.resume("run", trials=1, time=80, storage=sample)
    assert run.trials["complete"] == 3 and all(row in run.table for row in original.table)


def test_corrupted_run_is_skipped_in_listing(sample, capsys):
    (sample / "damaged").mkdir()
    (sample / "damaged" / "run.json").write_text("{")
    assert [run.run for run in automed.runs(storage=sample)] == ["run"]
    assert "run.json is damaged" in capsys.readouterr().err
