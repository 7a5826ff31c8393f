"""`automed train`, and searches with several fits or a shared backbone."""

import json
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest

import automed
from automed import InputError
from automed.data.readers.demo import generate_demo
from automed.run_store.store import RunStore
from automed.space.space import Space
from automed.tuning.source_trial import read_source_trial
from tests.helpers import (
    TINY_SPACE,
    assert_predictions_match_run,
    patch_in_process_trials,
    read_csv,
    run_cli,
    trace_cli_imports,
)

pytestmark = pytest.mark.slow

FAST_SETTINGS = {"precision": "fp32", "resolution": 32}
TINY_BACKBONE = FAST_SETTINGS | {
    "trunk": "test_resnet",
    "pretrained": False,
    "lr": 5e-3,
    "epochs": 8,
}


def read_weights(run, trial):
    return Path(run.folder, "weights", f"trial{trial}.safetensors").read_bytes()


def test_single_configuration_trains_without_ray_and_exports(tmp_path):
    settings = ["--set", "activation=gelu", "--set", "epochs=8", "--storage", tmp_path]
    settings += ["--set", "resolution=28"]
    result, modules = trace_cli_imports(
        "train", "--space", "lightcnn_activation", *settings, "--json"
    )
    run = json.loads(result.stdout)
    assert "ray" not in modules
    assert run["trials"] == {
        "complete": 1,
        "pruned": 0,
        "failed": 0,
        "running": 0,
        "interrupted": 0,
    }
    assert run["best"]["params"]["activation"] == "gelu"
    assert run["best"]["epochs"] == pytest.approx(8, abs=0.1) and run["test"]["auc"] > 0.85
    bundle = run_cli("export", "best", "--storage", tmp_path).stdout.strip()
    assert_predictions_match_run(bundle, Path(run["folder"]))


def test_handcrafted_svm_trains_no_backbone(tmp_path):
    settings = TINY_BACKBONE | {"fusion": "svm_handcrafted"}
    run = automed.train("cnmp_fusion", set=settings, storage=tmp_path)
    assert (run.best.parameters, run.best.epochs) == (3 * 1025, 0)
    assert run.test.auc > 0.7
    assert_predictions_match_run(automed.export(storage=tmp_path)[0].location, Path(run.folder))


@pytest.fixture(scope="module")
def repeated_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("repeated")
    text = TINY_SPACE.replace("{log_uniform: [1e-5, 2e-2]}", "{choice: [5e-3, 1e-2, 2e-3, 1e-6]}")
    (directory / "four.yaml").write_text(text)
    options = {"repeats": 2, "folds": 2, "seed": 3, "set": FAST_SETTINGS | {"epochs": 4}}
    with patch_in_process_trials():
        return automed.search(directory / "four.yaml", time="10m", storage=directory, **options)


def test_repeated_fits_are_unpruned_and_ranked_by_mean(repeated_run):
    assert repeated_run.trials == {
        "complete": 4,
        "pruned": 0,
        "failed": 0,
        "running": 0,
        "interrupted": 0,
    }
    for row in repeated_run.table:
        assert [(fit.fold, fit.seed) for fit in row.fits] == [(0, 3), (0, 4), (1, 3), (1, 4)]
        assert len({fit.scores.log_loss for fit in row.fits}) == 4
    means = [fmean(fit.scores.auc for fit in row.fits) for row in repeated_run.table]
    assert [row.val.auc for row in repeated_run.table] == means == sorted(means, reverse=True)
    assert (
        repeated_run.best.val
        == RunStore(Path(repeated_run.folder).parent)
        .find_run(repeated_run.run)
        .read_trials()[0]
        .tuned.val
    )
    assert "mean ± SD of 4" in run_cli("show", "--storage", Path(repeated_run.folder).parent).stdout
    folds = {(row["split"], row["fold"]) for row in read_csv(f"{repeated_run.folder}/splits.csv")}
    assert folds == {("val", "0"), ("train", "1"), ("test", "")}


def test_repeats_give_intervals_and_follow_up_commands(repeated_run):
    assert [e.setting for e in repeated_run.effects if e.interval] == ["lr"] * 6
    assert all(e.winner or "--folds 2" in e.command for e in repeated_run.effects)


def test_from_run_reproduces_trial(repeated_run):
    storage, row = Path(repeated_run.folder).parent, repeated_run.table[1]
    retrained = automed.train(from_run=f"{repeated_run.run}:{row.trial}", folds=2, storage=storage)
    assert (retrained.space, retrained.best.params) == ("four", row.params)
    assert retrained.table[0].fits[0].scores.log_loss == pytest.approx(
        row.fits[0].scores.log_loss, rel=0.05
    )


def test_from_run_with_new_seed_keeps_test_split(repeated_run):
    storage = Path(repeated_run.folder).parent
    run = repeated_run
    for seed in (8, 9):  # the second run inherits from the first
        run = automed.train(from_run=run.run, seed=seed, set={"epochs": 1}, storage=storage)
        test_images = [
            [row["image"] for row in read_csv(f"{r.folder}/splits.csv") if row["split"] == "test"]
            for r in (run, repeated_run)
        ]
        assert test_images[0] == test_images[1]
        assert run.best.params == repeated_run.best.params
    with pytest.raises(InputError, match=r"no such trial.* 1, 2, 3, 4"):
        automed.train(from_run=f"{repeated_run.run}:7", storage=storage)


def test_heads_share_one_backbone_per_seed_and_export(tmp_path, without_ray):
    from safetensors.numpy import load

    run = automed.search(
        "cnmp_fusion", trials=6, repeats=2, keep=6, set=TINY_BACKBONE, storage=tmp_path
    )
    assert len({row.params["fusion"] for row in run.table}) == run.trials["complete"] == 6
    assert len({tuple(fit.train_loss for fit in row.fits) for row in run.table}) == 1
    assert len({fit.train_loss for fit in run.table[0].fits}) == 2
    stems = [load(read_weights(run, row.trial)).get("body.conv1.0.weight") for row in run.table]
    assert len({stem.tobytes() for stem in stems if stem is not None}) == 1
    assert not [path for path in Path(run.folder).iterdir() if path.name.startswith("tmp")]

    records = {record.name: record for record in generate_demo().records}
    val = [records[r["image"]] for r in read_csv(f"{run.folder}/splits.csv") if r["split"] == "val"]
    for row, exported in zip(run.table, automed.export(top=6, storage=tmp_path), strict=True):
        predictions = automed.predict(exported.location, [record.image for record in val])
        labels = [predictions.classes.index(record.label) for record in val]
        log_loss = -np.log(predictions.probabilities[np.arange(len(val)), labels]).mean()
        assert log_loss == pytest.approx(exported.manifest.val.log_loss, abs=1e-3)
        assert log_loss <= row.fits[0].scores.log_loss + 1e-3  # calibration can only lower it
        assert row.val.auc > 0.7


def test_follow_ups_wait_for_grid_on_ray(tmp_path):
    (tmp_path / "two.yaml").write_text(TINY_SPACE + "then: {flip: {choice: [none, both]}}")
    options = {"trials": 5, "set": FAST_SETTINGS | {"epochs": 2}, "storage": tmp_path}
    rows = sorted(automed.search(tmp_path / "two.yaml", **options).table, key=lambda r: r.trial)
    best = max(rows[:3], key=lambda row: (row.val.auc, -row.val.log_loss))
    assert [row.params for row in rows[3:]] == [best.params | {"flip": f} for f in ("none", "both")]


def test_overrides_take_precedence_over_source_trial(tmp_path):
    first = TINY_BACKBONE | {"fusion": "lambda", "epochs": 0.5}
    del first["lr"]
    run = automed.train("cnmp_fusion", set=first, storage=tmp_path)

    def resolve_settings(has_time_limit=False, **overrides):
        source_trial = read_source_trial(RunStore(tmp_path), run.run, overrides, has_time_limit)
        return (
            Space(source_trial.space_file, source_trial.settings)
            .restrict_to_initial_point()
            .initial_candidates[0]
            .settings
        )

    assert (resolve_settings()["epochs"], resolve_settings(has_time_limit=True)["epochs"]) == (
        0.5,
        None,
    )
    assert (resolve_settings()["pretrained"], resolve_settings()["trunk"]) == (False, "test_resnet")
    paper = resolve_settings(preset="paper")
    keys = ("fusion", "trunk", "optimizer", "lr", "epochs")
    assert [paper[key] for key in keys] == ["lambda", "coding_network", "sgd", 0.01, 45]
