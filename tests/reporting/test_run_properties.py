"""The properties that reports and exports derive from a run's record, in every format."""

import shutil
from pathlib import Path

import pytest

import automed
from automed.reporting.run_properties import has_comparable_trials, may_have_trained_on_val
from automed.run_store.local_run import RunDirectory
from tests.helpers import ROOT

SAMPLES = ROOT / "tests/samples"
VALIDATION_CAVEAT = "may have been trained on the validation split"
NO_COMPARISON_MESSAGE = "their settings cannot be compared"


def render_card_and_report(storage):
    [(bundle, _)] = automed.export(storage=storage, to=storage / "exported")
    report = automed.report(storage=storage, pictures=False)
    return Path(bundle, "model_card.md").read_text(), Path(report).read_text()


@pytest.mark.parametrize("is_finished", [True, False])
@pytest.mark.parametrize(("version", "is_ensemble"), [(1, False), (2, False), (3, True), (4, True)])
def test_only_ensemble_runs_may_have_trained_on_val(version, is_ensemble, is_finished):
    record = RunDirectory(SAMPLES / f"format{version}/run").read_record()
    if not is_finished:
        record.outcome = None
    assert may_have_trained_on_val(record) == is_ensemble
    if record.outcome or version != 3:  # format 3 stores neither a plan nor data for a comparison
        assert has_comparable_trials(record) == (not is_ensemble)


def test_ensemble_card_and_report_have_caveats(tmp_path):
    shutil.copytree(SAMPLES / "format4/run", tmp_path / "run")
    card, report = render_card_and_report(tmp_path)
    assert VALIDATION_CAVEAT in card and NO_COMPARISON_MESSAGE in report


def test_train_run_of_portfolio_space_has_no_ensemble_caveats(tmp_path):
    automed.train(SAMPLES / "format4/run/space.yaml", "demo", storage=tmp_path, name="run")
    card, report = render_card_and_report(tmp_path)
    assert VALIDATION_CAVEAT not in card and NO_COMPARISON_MESSAGE not in report
    assert "A comparison needs at least 2 completed trials; this run has 1." in report

    unfinished = RunDirectory(tmp_path / "run").read_record().model_copy(update={"outcome": None})
    assert has_comparable_trials(unfinished) and not may_have_trained_on_val(unfinished)
