"""The names of metrics and trial states in the terminal output and the report."""

import re
import shutil
from pathlib import Path

import pytest
from rich.console import Console

import automed
from automed.reporting.result_formatting import format_metric_rows, list_headline_estimates
from automed.reporting.terminal_tables import render_run_summary
from automed.run_store.local_run import RunWriter
from tests.helpers import ROOT, write_images

SAMPLE = ROOT / "tests/samples/format4"


def render_text(renderable):
    console = Console(width=250)
    with console.capture() as capture:
        console.print(renderable)
    return capture.get()


@pytest.fixture
def run_directory(tmp_path):
    return RunWriter(shutil.copytree(SAMPLE / "run", tmp_path / "run"))


def test_macro_auc_and_positive_class_auc_have_distinct_titles(run_directory, tmp_path):
    record = run_directory.read_record()
    test = record.outcome.test
    cyst = test.per_class["cyst"].model_copy(
        update={"auc": 0.871, "intervals": {"auc": (0.8, 0.9)}}
    )
    metric_overrides = {"auc": 0.909, "positive": "cyst", "sensitivity": 0.6, "specificity": 0.7}
    test = test.model_copy(update=metric_overrides | {"per_class": test.per_class | {"cyst": cyst}})
    record.outcome = record.outcome.model_copy(update={"test": test})
    run_directory.save_record(record)

    run = automed.show(storage=tmp_path)
    terminal = render_text(render_run_summary(run))
    assert "images: macro AUC 0.909" in terminal and run.test.auc == 0.909
    assert "AUC for cyst 0.871 (0.800 to 0.900), sensitivity for cyst 0.600" in terminal
    html = Path(automed.report(pictures=False, storage=tmp_path)).read_text()
    tiles = dict(re.findall(r'class="tile">([^<]+)<strong>([\d.]+)', html))
    assert (tiles["macro AUC"], tiles["AUC for cyst"]) == ("0.909", "0.871")
    rows = {row[0]: row[1:] for row in format_metric_rows(test)[1]}
    assert rows["AUC for cyst"] == ["0.871 (0.800 to 0.900)", "0.500"] and "AUC" not in rows


def test_two_classes_have_one_auc(run_directory):
    test = run_directory.read_record().outcome.test
    per_class = {name: test.per_class[name] for name in ("clear", "cyst")}
    test = test.model_copy(update={"per_class": per_class, "positive": "cyst"})
    titles = [estimate.title for estimate in list_headline_estimates(test)]
    assert titles == ["AUC", "accuracy", "sensitivity for cyst", "specificity for cyst"]


def test_subgroups_show_positive_class_auc_where_defined(tmp_path):
    rows = [
        (f"{index}.png", ("clear", "nodule", "cyst")[index % 3], "north") for index in range(12)
    ]
    rows += [(f"{index}.png", ("clear", "nodule")[index % 2], "south") for index in range(12, 16)]
    write_images(tmp_path, [row[0] for row in rows])
    (tmp_path / "labels.csv").write_text("\n".join(["image,label,site", *map(",".join, rows)]))
    result = automed.evaluate(
        SAMPLE / "bundle", tmp_path / "labels.csv", by="site", positive="cyst"
    )
    lines = render_text(result.render_tables()).splitlines()
    header, _, north, south = (re.split(r"\s{2,}", line.strip()) for line in lines[-4:])
    index = header.index("AUC for cyst")
    assert north[index].startswith(f"{result.by['site']['north'].per_class['cyst'].auc:.3f} (")
    assert south[index] == "-" and "macro AUC" in header


def test_unfinished_trial_of_stopped_run_is_interrupted(run_directory, tmp_path):
    record, trial = run_directory.read_record(), run_directory.read_trials()[0]
    record.stage = "trials"
    run_directory.save_record(record)
    run_directory.save_trial(trial.model_copy(update={"trial": 3, "state": "running"}))

    run = automed.show(storage=tmp_path)
    assert (run.state, run.trials["interrupted"], run.trials["failed"]) == ("stopped", 1, 0)
    terminal = render_text(render_run_summary(run))
    assert "1 interrupted" in terminal and "automed resume" in terminal
    html = Path(automed.report(pictures=False, storage=tmp_path)).read_text()
    assert "<td>interrupted</td>" in html and "1 had not finished and 0 failed" in html
    with run_directory.open_writer(is_new=False):
        counts = automed.show(storage=tmp_path).trials
    assert (counts["running"], counts["interrupted"]) == (1, 0)
