"""Whole portfolio searches, with their linear probes and ensembles."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch

import automed
from automed.data.readers.demo import generate_demo
from automed.models.auto import AutoConfig
from automed.models.backbones import get_pretrained_config
from automed.space.file import read_space
from automed.space.space import Space
from automed.training.inference import compute_logits
from automed.training.linear_probe import fit_linear_probe
from automed.training.loop import create_network
from automed.tuning.profiling import ExecutorProfiler
from automed.tuning.strategies.portfolio.strategy import PortfolioStrategy
from tests.helpers import (
    IMAGE_NAMES,
    assert_predictions_match_run,
    count_module_parameters,
    create_demo_splits,
    read_csv,
    write_images,
)

pytestmark = pytest.mark.slow

SMALL_PORTFOLIO = """
family: auto
strategy: portfolio
settings:
  backbone: {choice: [test_resnet, test_convnext, test_vit]}
  pretrained: false
  resolution: 32
  epochs: 3
  lr: 5e-3
first: [{backbone: test_resnet}, {backbone: test_convnext}, {backbone: test_vit}]
"""


def test_linear_probe_predicts_validation_images_without_their_labels(tmp_path):
    train, val = create_demo_splits(tmp_path)

    def fit_probe(val, refit):
        config = AutoConfig(backbone="test_resnet", pretrained=False, mode="probe")
        network = create_network(config, 3, 32, torch.device("cpu"), seed=0)
        before = [p.clone() for p in network.body.backbone.parameters()]
        [logits] = fit_linear_probe(network, [(train, val)], 0.5, "fp32", math.inf, refit).logits
        assert all(map(torch.equal, before, network.body.backbone.parameters()))
        return logits, compute_logits(network, val)

    held_out, network_logits = fit_probe(val, refit=False)
    torch.testing.assert_close(held_out, network_logits, atol=1e-3, rtol=0)
    assert (held_out.argmax(dim=1).numpy() == val.labels).mean() > 0.6
    again, refitted = fit_probe(val, refit=True)
    assert torch.equal(again, held_out) and not torch.allclose(refitted, network_logits, atol=1e-3)


def test_backbones_have_permissive_licenses():
    candidates = Space(read_space("auto"), {}).boundary_candidates
    names = {candidate.model.backbone_name for candidate in candidates} - {None}
    assert {get_pretrained_config(name).license.lower() for name in names} <= {"apache-2.0", "mit"}


def test_scoring_time_of_best_trial_is_reserved(tmp_path, monkeypatch):
    monkeypatch.setattr(PortfolioStrategy, "estimate_scoring_seconds", lambda self, trial_id: 78)
    (tmp_path / "space.yaml").write_text(SMALL_PORTFOLIO)
    run = automed.search(tmp_path / "space.yaml", time=80, set={"mode": "probe"}, storage=tmp_path)
    assert run.trials["complete"] == 1


def assert_bundle_matches_test_predictions(bundle, run):
    predictions, stored = assert_predictions_match_run(bundle, Path(run.folder), ["test"])
    assert predictions.labels == [row["prediction"] for row in stored]


def test_cross_validated_ensemble_exports_as_scored(tmp_path):
    (tmp_path / "space.yaml").write_text(SMALL_PORTFOLIO)
    run = automed.search(tmp_path / "space.yaml", time=80, metric="f1", keep=2, storage=tmp_path)
    assert run.trials["complete"] == 3 and sum(run.best.blend.values()) == pytest.approx(1)
    assert len(read_csv(f"{run.folder}/predictions.csv")) == 480  # every image was validated once
    retained_ids = {*run.best.blend, *(row.trial for row in run.table[:2])}
    first_fit_files = (tmp_path / run.run / "weights").glob("trial?.safetensors")
    assert {file.stem for file in first_fit_files} == {
        f"trial{trial_id}" for trial_id in retained_ids
    }

    best, single = automed.export(top=2, to=tmp_path / "top", storage=tmp_path)
    assert len(best.manifest.model["members"]) == 4 * len(run.best.blend)
    assert best.manifest.decision and best.manifest.test == run.test
    assert_bundle_matches_test_predictions(best.location, run)
    assert count_module_parameters(automed.load_torch(best.location)) == best.manifest.parameters
    assert (single.manifest.trial, single.manifest.test) == (run.table[0].trial, None)

    again = automed.train(from_run=run.run, storage=tmp_path)
    assert again.best.epochs == pytest.approx(run.table[0].epochs, abs=0.2)


def test_ensemble_over_latency_limit_is_reduced(tmp_path, monkeypatch):
    def measure_latency(ensemble, shape):
        return 0.6 * len(ensemble.members)

    monkeypatch.setattr(
        "automed.tuning.strategies.portfolio.ensemble_builder.measure_latency", measure_latency
    )
    (tmp_path / "space.yaml").write_text(SMALL_PORTFOLIO)
    options = {"time": 80, "trials": 1, "max_latency": "1.5s", "storage": tmp_path}
    assert automed.search(tmp_path / "space.yaml", **options).best.latency == 0.6


def test_test_labels_do_not_affect_weights(tmp_path):
    (tmp_path / "space.yaml").write_text(SMALL_PORTFOLIO)
    records = generate_demo().records
    images, labels = np.stack([i.image for i in records]), np.array([i.label for i in records])
    weights = []
    for name, order in (("true", 1), ("shuffled", -1)):
        parts = {"train_images": images[1::2], "train_labels": labels[1::2]}
        parts |= {"test_images": images[::2], "test_labels": labels[::2][::order]}
        np.savez(tmp_path / f"{name}.npz", **parts)
        settings = {"mode": "probe", "precision": "fp32"}
        space, data = tmp_path / "space.yaml", tmp_path / f"{name}.npz"
        automed.search(space, data, time=80, set=settings, name=name, storage=tmp_path)
        weights.append((tmp_path / name / "weights/final.safetensors").read_bytes())
    assert weights[0] == weights[1]


def test_default_search_satisfies_limits(tmp_path, pretrained_weights, without_ray):
    run = automed.search(
        trials=4, set={"epochs": 0.5}, max_params="4M", max_latency="15ms", storage=tmp_path
    )
    assert [row.params["mode"] for row in run.table].count("probe") == 2 and run.test.auc > 0.9
    [(bundle, manifest)] = automed.export(storage=tmp_path)
    assert manifest.parameters <= run.best.parameters <= 4e6 and run.best.latency <= 0.015
    assert_bundle_matches_test_predictions(bundle, run)
    assert json.loads(run.model_dump_json())["best"]["blend"]


def test_tiny_dataset_gives_a_model(tmp_path, pretrained_weights):
    write_images(tmp_path / "data", IMAGE_NAMES[2:-2], size=(40, 30), mode="RGB")
    run = automed.search(
        data=tmp_path / "data", time=60, trials=2, set={"epochs": 2}, storage=tmp_path
    )
    assert (run.trials["complete"], run.test.images) == (2, 2)


@pytest.mark.parametrize("backbone", ["test_resnet", "test_convnext"])
def test_unexportable_backbone_is_stored_in_notes(tmp_path, monkeypatch, backbone):
    """The planner checks the first backbone, and the scheduler checks the second."""

    def find_export_error(profiler, model, class_count, resolution):
        return "unsupported operator" if model.backbone_name == backbone else None

    monkeypatch.setattr(ExecutorProfiler, "find_export_error", find_export_error)
    (tmp_path / "space.yaml").write_text(SMALL_PORTFOLIO)
    run = automed.search(tmp_path / "space.yaml", trials=2, set={"mode": "probe"}, storage=tmp_path)
    assert f"Left out {backbone}: cannot be exported to ONNX." in run.notes
    assert backbone not in {row.params["backbone"] for row in run.table}
