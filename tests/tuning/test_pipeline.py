"""Whole searches, on a local Ray cluster."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, roc_auc_score

import automed
from automed.data.readers.demo import generate_demo
from tests.helpers import TINY_SPACE, read_csv, require_public_dataset, run_cli


def test_search_prints_one_json_document_and_plain_progress(searched):
    run = json.loads(searched.stdout)
    assert (run["run"], run["space"], run["state"]) == ("tiny", "tiny", "finished")
    assert list(run["trials"]) == ["complete", "pruned", "failed", "running", "interrupted"]
    assert run["trials"]["complete"] + run["trials"]["pruned"] == 10
    assert {"trial", "params", "parameters", "macs", "val"} <= set(run["best"])
    assert run["test"]["auc"] > 0.85
    assert "Dashboard: http://127.0.0.1:" in searched.stderr
    assert searched.stderr.count("left] trial ") == 10
    for noise in ("\x1b", "INFO", "WARNING", "Warning", "Traceback", "nanobind"):
        assert noise not in searched.stderr


def test_pruning_stops_weak_trials_but_no_initial_configuration(searched):
    table = sorted(automed.show("tiny").table, key=lambda row: row.trial)
    assert [row.params["lr"] for row in table[:3]] == [5e-3, 1e-2, 2e-3]
    assert {row.state for row in table[:3]} == {"complete"}
    assert any(row.state == "pruned" for row in table)


def test_selected_trial_is_best_complete_trial_on_validation(searched):
    run = automed.show("tiny")
    complete = {row.trial: row.val.auc for row in run.table if row.state == "complete"}
    assert complete[run.best.trial] == max(complete.values())
    assert len(list(Path(run.folder, "weights").glob("trial*"))) == 3


def test_stored_predictions_reproduce_test_metrics(searched):
    run = automed.show("tiny")
    classes = list(run.data.classes)
    rows = [r for r in read_csv(f"{run.folder}/predictions.csv") if r["split"] == "test"]
    test_images = [r["image"] for r in read_csv(f"{run.folder}/splits.csv") if r["split"] == "test"]
    assert [row["image"] for row in rows] == test_images
    labels = [row["label"] for row in rows]
    probabilities = [[float(row[f"p_{name}"]) for name in classes] for row in rows]
    assert roc_auc_score(labels, probabilities, multi_class="ovr") == pytest.approx(run.test.auc)
    assert accuracy_score(labels, [row["prediction"] for row in rows]) == run.test.accuracy


def test_search_writes_report(searched):
    run = automed.show("tiny")
    assert f"Report: {run.folder}/report.html" in searched.stderr
    assert "Grad-CAM heatmap" in Path(run.folder, "report.html").read_text()


def test_show_and_runs_list_the_search(searched):
    shown = json.loads(run_cli("show", "tiny", "--json").stdout)
    assert len(shown.pop("table")) == 10
    assert shown == json.loads(searched.stdout)
    assert f"Best: trial {shown['best']['trial']}" in run_cli("show", "tiny").stdout
    assert "tiny" in run_cli("runs").stdout


def test_effpcnet_search_on_real_images_predicts_from_s3(
    pretrained_weights, bucket, tmp_path, without_ray
):
    data = require_public_dataset("breastmnist/breastmnist.npz")
    settings = {"epochs": 0.5, "resolution": 48}
    run = automed.search("effpcnet_placement", data, trials=2, set=settings, storage=tmp_path)
    assert run.trials["complete"] == 2
    assert run.test.auc > 0.7
    automed.export("best", to=f"{bucket}/breast", storage=tmp_path)
    predictions = automed.predict(f"{bucket}/breast", np.load(data)["test_images"])
    stored = [row for row in read_csv(f"{run.folder}/predictions.csv") if row["split"] == "test"]
    expected = [float(row["p_1"]) for row in stored]
    np.testing.assert_allclose(predictions.probabilities[:, 1], expected, atol=1e-3)


def test_test_labels_do_not_affect_selection_or_weights(tmp_path, without_ray):
    (tmp_path / "tiny.yaml").write_text(TINY_SPACE)
    records = generate_demo().records
    images, labels = (
        np.stack([i.image for i in records]),
        np.array([i.label == "cyst" for i in records]) * 1,
    )
    runs = []
    for test_labels in (labels[1::2], labels[1::2][::-1]):
        train = {"train_images": images[::2], "train_labels": labels[::2]}
        np.savez(tmp_path / "data.npz", **train, test_images=images[1::2], test_labels=test_labels)
        options = {"trials": 2, "set": {"epochs": 3, "precision": "fp32"}, "storage": tmp_path}
        options |= {"metric": "balanced_accuracy"}
        runs.append(automed.search(tmp_path / "tiny.yaml", tmp_path / "data.npz", **options))
    first, second = (
        [p.read_bytes() for p in sorted(Path(r.folder).glob("weights/*"))] for r in runs
    )
    assert len(first) == 2
    assert first == second
    assert runs[0].best.trial == runs[1].best.trial
    assert runs[0].decision == runs[1].decision != [0.5, 0.5] and runs[0].decision
    assert [e.gain for e in runs[0].effects] == [e.gain for e in runs[1].effects] != []
    assert runs[0].test.auc != runs[1].test.auc
