"""The report, external validation and int8 export, which share one trained run.

The run has patient groups, and a class name with characters that need escaping.
"""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import automed
from automed import InputError
from automed.core.escaping import escape_latex
from automed.data.readers.demo import generate_demo
from automed.run_store.local_run import RunDirectory, RunWriter
from tests.helpers import ROOT, read_csv, run_cli
from tests.simulated import SearchScenario, simulate_search

pytestmark = pytest.mark.slow

DISEASE_CLASS = "=<b>ill&_"
TINY_SETTINGS = {
    "backbone": "test_resnet",
    "pretrained": False,
    "resolution": 32,
    "lr": 5e-3,
    "epochs": 12,
}


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A directory with images, `labels.csv`, the storage `runs` and the exported `bundle`."""
    directory = tmp_path_factory.mktemp("study")
    lines = ["image,label,patient_id,site"]
    for index, record in enumerate(
        sorted(generate_demo().records, key=lambda record: record.label)
    ):
        Image.fromarray(record.image).save(directory / f"secret-{index}.png")
        label = "well" if record.label == "clear" else DISEASE_CLASS
        site = ("North", "north", "South")[index % 3]
        lines.append(f"secret-{index}.png,{label},p{index // 2},{site}")
    (directory / "labels.csv").write_text("\n".join(lines))
    options = {
        "positive": DISEASE_CLASS.upper(),
        "sensitivity": 0.9,
        "name": "run",
        "storage": directory / "runs",
    }
    automed.train("timm_finetune", directory / "labels.csv", set=TINY_SETTINGS, **options)
    automed.export(to=directory / "bundle", storage=directory / "runs")
    return directory


def test_bundle_stores_threshold_and_confidence_intervals(workspace):
    run, model = automed.show(storage=workspace / "runs"), automed.load(workspace / "bundle")
    assert (run.test.positive, run.test_scorings) == (DISEASE_CLASS, 1)
    assert run.test.patients == run.test.by_patient.images
    assert (model.manifest.decision, model.manifest.test) == (run.decision, run.test)
    val_rows = [row for row in read_csv(f"{run.folder}/predictions.csv") if row["split"] == "val"]
    predictions = model.predict(
        [workspace / row["image"] for row in val_rows if row["label"] != "well"]
    )
    assert predictions.labels.count(DISEASE_CLASS) / len(predictions) >= 0.9
    low, high = run.test.intervals["sensitivity"]
    card = (workspace / "bundle/model_card.md").read_text()
    assert f"({low:.3f} to {high:.3f})" in card and "<b>" not in card and "secret" not in card
    assert "Validation: AUC" in card and "macro AUC" not in card  # there are two classes
    assert "trained on the validation split" not in card


def test_report_loads_offline_without_console_errors(workspace, tmp_path):
    page = Path(automed.report(storage=workspace / "runs"))
    html = page.read_text()
    assert "<b>ill" not in html and html.count("Grad-CAM heatmap") >= 4 and "secret-" in html
    assert not re.search(r'(src|href)="(?!data:)', html)
    if not shutil.which("chromium"):
        pytest.skip("chromium is not installed")
    browser_command = ["chromium", "--headless", "--no-sandbox", "--disable-gpu", "--no-first-run"]
    browser_command += [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-quic",
    ]
    browser_command += ["--host-resolver-rules=MAP * ~NOTFOUND", "--no-proxy-server"]
    browser_command += [f"--user-data-dir={tmp_path}", "--enable-logging=stderr", "--dump-dom"]

    def load_page(file):
        result = subprocess.run(
            [*browser_command, file.as_uri()], capture_output=True, text=True, timeout=90
        )
        return result.stdout, [line for line in result.stderr.splitlines() if "CONSOLE" in line]

    dom, messages = load_page(page)
    assert "Draft of a methods section" in dom and messages == []
    # Control: the Content-Security-Policy logs any request as a console error.
    (tmp_path / "leaky.html").write_text(html.replace("</body>", '<img src="absent.png"></body>'))
    assert load_page(tmp_path / "leaky.html")[1]


def test_s3_report_omits_images_and_file_names(workspace, bucket, tmp_path):
    from automed.storage import open_storage

    remote = open_storage(f"{bucket}/run")
    for file in (workspace / "runs/run").rglob("*"):
        if file.is_file() and file.name != "writer.json":
            with file.open("rb") as stream:
                remote.upload_stream(file.relative_to(workspace / "runs/run").as_posix(), stream)
    assert automed.report(storage=bucket) == f"{bucket}/run/report.html"
    assert not re.search(rb"secret-|image/jpeg", remote.read_bytes("report.html"))
    assert "image/jpeg" in Path(automed.report(out=tmp_path / "a.html", storage=bucket)).read_text()
    run_cli(
        "report", "--no-pictures", "--out", tmp_path / "a.html", "--storage", workspace / "runs"
    )
    assert not re.search("secret-|image/jpeg", (tmp_path / "a.html").read_text())


def test_placement_search_report_has_effects_tables_and_study(workspace, tmp_path):
    from optuna_dashboard._storage_url import get_storage

    run = RunWriter(shutil.copytree(workspace / "runs/run", tmp_path / "run"))
    choices = {"attention": ["none", "se"], "m2c_slot": [None, 1, 2], "repc_slot": [None, 4]}
    run.save_trial(run.read_trials()[0].model_copy(update={"resampled": []}))
    for trial in simulate_search(SearchScenario(choices, 2), 1, np.random.default_rng(0)):
        trial.trial += 1
        run.save_trial(trial)
    html = Path(automed.report(pictures=False, storage=tmp_path)).read_text()
    assert "attention: se is better than none" in html and "Block placement" in html
    assert "PED-ANOVA" in html and "Follow-up search for m2c_slot" in html
    assert len(read_csv(run.path / "ablation.csv")) == 13
    assert r"m2c\_slot" in (run.path / "ablation.tex").read_text()
    storage = get_storage(str(run.path / "study.log"))
    assert len(storage.get_all_trials(storage.get_study_id_from_name("run"))) == 13
    assert escape_latex("50% a_b\\") == r"50\% a\_b\textbackslash{}"


def test_run_command_reproduces_options(workspace):
    from automed.cli import app
    from automed.reporting.command_builder import build_run_command

    run = RunDirectory(workspace / "runs/run")
    arguments = shlex.split(build_run_command(run, run.read_record()))[1:]
    app(
        [*arguments, "--name", "again", "--storage", str(workspace / "more")], standalone_mode=False
    )
    assert RunDirectory(workspace / "more/again").read_record().options == run.read_record().options


def test_reproduction_command_with_inherited_splits_keeps_budget(workspace):
    from automed.reporting.command_builder import build_reproduction_command

    run = RunDirectory(workspace / "runs/run")
    record = run.read_record()
    option_overrides = {"seed": 5, "split_seed": 0, "seconds": 90, "repeats": 2, "folds": 3}
    record.options = record.options.model_copy(update=option_overrides)
    assert "--from run --time 90s --repeats 2 --folds 3" in build_reproduction_command(run, record)


def test_unrelated_run_with_same_name_is_not_bundle_source(workspace, tmp_path):
    from automed.jobs_client.idempotency import is_own_bundle
    from automed.run_store.store import RunStore

    assert is_own_bundle(str(workspace / "bundle"), "run", RunStore(workspace / "runs"))
    other_storage = shutil.copytree(ROOT / "tests/samples/format4", tmp_path / "other")
    for storage in (other_storage, tmp_path / "empty"):
        with pytest.raises(InputError, match="already holds a bundle"):
            is_own_bundle(str(workspace / "bundle"), "run", RunStore(storage))
    evaluation = automed.evaluate(
        ROOT / "tests/samples/format3/bundle", "demo", storage=other_storage
    )
    assert "was not checked" in evaluation.warnings[0]


@pytest.mark.parametrize("sample", ["format1", "format3"])
def test_older_run_format_has_report(sample, tmp_path):
    page = automed.report(
        out=tmp_path / "a.html",
        storage=shutil.copytree(ROOT / "tests/samples" / sample, tmp_path / "s"),
    )
    assert "Confusion matrix" in Path(page).read_text()
    assert ("No leak" in Path(page).read_text()) == (sample != "format1")


def test_evaluate_on_test_split_matches_run_metrics(workspace):
    rows = read_csv(workspace / "runs/run/splits.csv")
    lines = [
        ",".join([row["image"], row["label"].lstrip("'").upper(), row["group"], row["split"]])
        for row in rows
    ]
    (workspace / "split.csv").write_text("\n".join(["image,label,patient,split", *lines]))
    evaluation = automed.evaluate(
        workspace / "bundle", workspace / "split.csv", storage=workspace / "runs"
    )
    test = automed.show(storage=workspace / "runs").test
    assert (evaluation.split, evaluation.warnings, evaluation.test.confusion_matrix) == (
        "test",
        [],
        test.confusion_matrix,
    )
    assert evaluation.test.intervals["auc"] == pytest.approx(test.intervals["auc"], abs=1e-3)


def test_evaluate_reports_subgroups_comparison_and_overlap(workspace):
    bundles = [workspace / "bundle"] * 2
    arguments = ["evaluate", *bundles, "--data", workspace / "labels.csv", "--by", "site"]
    evaluation = json.loads(run_cli(*arguments, "--storage", workspace / "runs", "--json").stdout)
    assert {site: metrics["images"] for site, metrics in evaluation["by"]["site"].items()} == {
        "North": 320,
        "South": 160,
    }
    overlap_count = 480 - automed.show(storage=workspace / "runs").test.images
    assert [warning.split(" images ")[0] for warning in evaluation["warnings"]] == [
        f"{overlap_count} of 480"
    ] * 2
    assert evaluation["comparison"]["auc"]["verdict"] == "not distinguishable with this data"
    result_without_storage = run_cli(*arguments)
    assert (
        "second minus first" in result_without_storage.stdout
        and "was not checked" in result_without_storage.stderr
    )


def test_invalid_evaluation_options_raise_input_error(workspace):
    with pytest.raises(InputError, match="does not know: clear, cyst, nodule"):
        automed.evaluate(workspace / "bundle", "demo")
    with pytest.raises(InputError, match="--by patient_id: the column has 240 values"):
        automed.evaluate(workspace / "bundle", workspace / "labels.csv", by="patient_id")
    with pytest.raises(InputError, match="--by is for label tables"):
        automed.evaluate(workspace / "bundle", "demo", by="sex")
    with pytest.raises(InputError, match="between two classes"):
        automed.search(positive="cyst", sensitivity=0.9, trials=1)


@pytest.mark.parametrize(
    ("int8_latency", "max_auc_drop", "is_kept"), [(0.5, 1, True), (2, 1, False), (0.5, -1, False)]
)
def test_int8_is_kept_only_if_faster_and_within_auc_drop(
    workspace, monkeypatch, int8_latency, max_auc_drop, is_kept
):
    monkeypatch.setattr(
        "automed.exporting.quantization.measure_onnx_latency",
        lambda file, _: int8_latency if "int8" in file.name else 1,
    )
    monkeypatch.setattr("automed.exporting.quantization.MAX_AUC_DROP", max_auc_drop)
    [(bundle, manifest)] = automed.export(
        to=workspace / "int8", int8=True, overwrite=True, storage=workspace / "runs"
    )
    assert manifest.int8.kept == Path(bundle, "model.int8.onnx").exists() == is_kept
    assert manifest.int8.val_auc == pytest.approx(manifest.val.auc, abs=0.03)
    if is_kept:
        predictions = [
            automed.load(bundle, int8=use_int8).predict(workspace / "secret-0.png")
            for use_int8 in (True, False)
        ]
        assert 0 < np.abs(predictions[0].probabilities - predictions[1].probabilities).max() < 0.2
    else:
        with pytest.raises(InputError, match="has no int8 model"):
            automed.load(bundle, int8=True)


def test_int8_rejects_data_with_changed_labels(workspace):
    """The splits would differ from the run's, so test images could calibrate the int8 model."""
    original = (table := workspace / "labels.csv").read_text()
    table.write_text(original.replace(",well,", f",{DISEASE_CLASS},", 2))
    try:
        with pytest.raises(InputError, match=r"With another label: .* omit --int8"):
            automed.export(to=workspace / "never", int8=True, storage=workspace / "runs")
    finally:
        table.write_text(original)
    assert not (workspace / "never").exists()
