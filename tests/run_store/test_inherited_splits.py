"""`train --from` on other data: which splits and options the new run inherits."""

import shlex
import shutil
from collections import Counter
from pathlib import Path

import pytest

import automed
from automed import InputError
from automed.cli import app
from automed.core.config import parse_search_config
from automed.data.readers import read_source
from automed.exporting.quantization import QuantizationData
from automed.reporting.command_builder import build_reproduction_command
from automed.run_store.local_run import RunDirectory, RunWriter
from automed.run_store.split_table import load_run_dataset, save_splits
from automed.tuning.inherited_data import drop_inapplicable_targets, load_inherited_data
from automed.tuning.source_trial import SourceTrial
from tests.helpers import ROOT, create_smooth_image, load_source_dataset, read_csv

pytestmark = pytest.mark.slow

TINY_SETTINGS = {"backbone": "test_resnet", "pretrained": False, "resolution": 32, "epochs": 0.5}
OLD_COUNT, TOTAL_COUNT = 120, 200


def create_rows(indices):
    """Each patient has two images."""
    return [
        {"image": f"{index}.png", "label": "ab"[index // 2 % 2], "patient_id": f"p{index // 2}"}
        for index in indices
    ]


def write_table(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(map(",".join, [rows[0], *(row.values() for row in rows)])))
    return path


def write_smooth_images(directory, indices, seed_offset=0):
    directory.mkdir(exist_ok=True)
    for index in indices:
        create_smooth_image(index + seed_offset, 32).save(directory / f"{index}.png")
    return directory


def create_source_trial(directory, source, folds=None, options=None, **source_keywords):
    """A run with the splits and options of `source`, without the cost of training."""
    dataset = load_source_dataset(source, folds=folds, **source_keywords)
    run = RunWriter(directory / "old")
    run.path.mkdir()
    record = RunDirectory(ROOT / "tests/samples/format4/run").read_record()
    record.data, record.options = dataset.summary, parse_search_config(folds=folds, **options or {})
    run.save_record(record)
    save_splits(run, dataset)
    return SourceTrial(run, record, None, {})


def load_with_inherited_splits(source_trial, source, folds=None, **source_keywords):
    dataset, notes, _ = load_inherited_data(
        source_trial, source, source_keywords, parse_search_config(folds=folds)
    )
    splits = {
        record.name: split for record, split in zip(dataset.records, dataset.splits, strict=True)
    }
    return dataset, splits, " ".join(notes)


def read_splits(run_path):
    return {row["image"]: row["split"] for row in read_csv(Path(run_path, "splits.csv"))}


def find_image(splits, split):
    return next(name for name in splits if splits[name] == split)


@pytest.fixture
def images(tmp_path):
    return write_smooth_images(tmp_path / "images", range(TOTAL_COUNT))


@pytest.fixture
def old_table(tmp_path):
    return write_table(tmp_path / "tables/old.csv", create_rows(range(OLD_COUNT)))


@pytest.fixture
def new_table(tmp_path):
    return write_table(tmp_path / "tables/new.csv", create_rows(reversed(range(TOTAL_COUNT))))


@pytest.fixture
def source_trial(tmp_path, images, old_table):
    return create_source_trial(tmp_path, old_table, images=images)


@pytest.fixture
def old_splits(source_trial):
    return read_splits(source_trial.run.path)


def test_known_images_keep_split_and_new_images_restore_proportions(
    source_trial, old_splits, new_table
):
    dataset, splits, notes = load_with_inherited_splits(source_trial, new_table)
    assert old_splits.items() <= splits.items() and not dataset.summary.leaks
    assert dataset.summary.splits == pytest.approx({"train": 140, "val": 30, "test": 30}, abs=4)
    assert notes == "120 of 200 images kept their split from old; 80 are new."


def test_unchanged_data_gives_same_dataset_without_note(source_trial, old_table):
    dataset, _, notes = load_with_inherited_splits(source_trial, old_table)
    assert (dataset.summary, notes) == (source_trial.record.data, "")


def test_renamed_images_with_new_patient_ids_keep_split(source_trial, old_splits, images):
    rows = create_rows(range(TOTAL_COUNT))
    for index, row in enumerate(rows):
        row |= {"image": f"={(index + 7) % 200}.png", "patient_id": f"p{99 - index // 2}"}
        (images / f"{index}.png").rename(images / row["image"])
    _, splits, _ = load_with_inherited_splits(source_trial, write_table(images / "new.csv", rows))
    assert [splits[row["image"]] for row in rows[:OLD_COUNT]] == list(old_splits.values())


def test_new_images_inherit_patient_split_without_old_images(source_trial, old_splits, new_table):
    rows = create_rows(range(0, OLD_COUNT, 2))[::-1]
    renamed = [row | {"image": f"{OLD_COUNT + index}.png"} for index, row in enumerate(rows)]
    _, splits, notes = load_with_inherited_splits(source_trial, write_table(new_table, renamed))
    assert list(splits.values()) == [old_splits[row["image"]] for row in rows]
    assert "(60 by patient id" in notes


def test_near_duplicates_inherit_split(source_trial, old_splits, images, new_table):
    rows = create_rows(range(TOTAL_COUNT))
    for index in range(0, 40, 2):
        create_smooth_image(index, 32).save(images / f"copy{index}.jpg", quality=95)
        rows.append(rows[index] | {"image": f"copy{index}.jpg", "patient_id": f"q{index}"})
    _, splits, _ = load_with_inherited_splits(source_trial, write_table(new_table, rows))
    assert all(
        splits[f"copy{index}.jpg"] == old_splits[f"{index}.png"] for index in range(0, 40, 2)
    )


def test_converted_images_are_matched_by_name(tmp_path, images, old_table):
    source_trial = create_source_trial(tmp_path, old_table, images=images, group="none")
    for index, row in enumerate(create_rows(range(TOTAL_COUNT))):
        (tmp_path / "jpeg" / row["label"]).mkdir(parents=True, exist_ok=True)
        create_smooth_image(index, 32).save(tmp_path / "jpeg" / row["label"] / f"{index}.jpg")
    _, splits, notes = load_with_inherited_splits(source_trial, tmp_path / "jpeg")
    by_stem = {f"{Path(name).stem}.png": split for name, split in splits.items()}
    assert read_splits(source_trial.run.path).items() <= by_stem.items()
    assert "(120 by file name)" in notes and f"--images {images} of old is not used" in notes


def test_given_splits_cannot_move_test_images_of_run_without_digests(source_trial, new_table):
    rows = read_csv(source_trial.run.splits_file)
    columns = ("image", "label", "split")
    write_table(source_trial.run.splits_file, [{key: row[key] for key in columns} for row in rows])
    splits = ["train", "train", "val", "test"]
    rows = [
        row | {"split": splits[index // 4 % 4]} for index, row in enumerate(read_csv(new_table))
    ]
    with pytest.raises(InputError, match="into or out of the test split"):
        load_with_inherited_splits(source_trial, write_table(new_table, rows))


def test_validation_images_linked_to_training_move_to_training(source_trial, old_splits, new_table):
    linked = (find_image(old_splits, "val"), find_image(old_splits, "train"))
    rows = [
        row | {"patient_id": "x"} if row["image"] in linked else row for row in read_csv(new_table)
    ]
    dataset, splits, _ = load_with_inherited_splits(source_trial, write_table(new_table, rows))
    assert splits.items() >= (old_splits | {linked[0]: "train"}).items()
    assert not dataset.summary.leaks


def test_run_chain_keeps_splits_of_all_ancestors(tmp_path, images, old_table, new_table):
    storage, rows = tmp_path / "runs", create_rows(range(OLD_COUNT, TOTAL_COUNT))
    options = {"positive": "b", "sensitivity": 0.8, "images": images, "storage": storage}
    first = automed.train("timm_finetune", old_table, set=TINY_SETTINGS, **options)
    only_new = write_table(tmp_path / "tables/only_new.csv", rows)
    second = automed.train(data=only_new, from_run=first.run, name="second", storage=storage)
    third = automed.train(data=new_table, from_run="second", positive="a", storage=storage)
    assert read_splits(third.folder) == read_splits(first.folder) | read_splits(second.folder)
    runs = [RunDirectory(Path(run.folder)) for run in (second, third)]
    assert [run.read_record().options.sensitivity for run in runs] == [0.8, None]


def test_run_without_digests_is_matched_by_name(source_trial, old_splits, new_table):
    rows = [{"image": name, "label": "a", "split": split} for name, split in old_splits.items()]
    write_table(source_trial.run.splits_file, rows)
    _, splits, notes = load_with_inherited_splits(source_trial, new_table)
    assert old_splits.items() <= splits.items() and notes.startswith("120 of 200 images kept")

    linked = (find_image(old_splits, "test"), find_image(old_splits, "train"))
    rows = [
        row | {"patient_id": "x"} if row["image"] in linked else row for row in read_csv(new_table)
    ]
    _, splits, notes = load_with_inherited_splits(source_trial, write_table(new_table, rows))
    assert splits[linked[0]] == "train" and "1 are in another split" in notes


@pytest.mark.parametrize(
    ("coincidence", "expected_note"),
    [
        ("names", "names are not followed"),
        ("names and ids", "120 by file name"),
        ("training ids", "reassigned"),
        ("own splits", "are in another split"),
    ],
)
def test_unrelated_data_with_same_names_or_ids_is_accepted(
    source_trial, old_splits, tmp_path, coincidence, expected_note
):
    rows = create_rows(range(OLD_COUNT))
    if coincidence == "names":
        rows = [row | {"patient_id": f"q{index % 40}"} for index, row in enumerate(rows)]
    elif coincidence == "training ids":
        rows = [row for row in rows if old_splits[row["image"]] == "train"]
    elif coincidence == "own splits":
        rows = [
            row | {"split": "test" if index < 20 else "train"} for index, row in enumerate(rows)
        ]
    directory = write_smooth_images(tmp_path / "other", range(OLD_COUNT), seed_offset=1000)
    dataset, splits, notes = load_with_inherited_splits(
        source_trial, write_table(directory / "labels.csv", rows)
    )
    assert {record.image.parent for record in dataset.records} == {directory}
    assert Counter(splits.values())["test"] / len(rows) == pytest.approx(0.15, abs=0.06)
    assert not dataset.summary.leaks and "--images" in notes
    assert expected_note in notes


@pytest.mark.parametrize("link", ["patient id", "duplicate"])
def test_link_between_test_and_training_image_is_rejected(
    source_trial, old_splits, images, new_table, link
):
    rows = {row["image"]: row for row in create_rows(range(TOTAL_COUNT))}
    test_name, train_name = find_image(old_splits, "test"), find_image(old_splits, "train")
    if link == "duplicate":
        create_smooth_image(int(Path(test_name).stem), 32).save(images / "copy.jpg", quality=95)
        rows["copy.jpg"] = rows[train_name] | {"image": "copy.jpg"}
    else:
        rows[test_name]["patient_id"] = rows[train_name]["patient_id"]
    with pytest.raises(InputError, match=rf"link \d test images .*: {test_name} with"):
        load_with_inherited_splits(source_trial, write_table(new_table, list(rows.values())))


@pytest.mark.parametrize(
    ("old_split", "new_split"), [("test", "train"), ("train", "test"), ("val", "test")]
)
def test_split_column_cannot_cross_test_boundary(
    source_trial, old_splits, new_table, old_split, new_split
):
    def write_with_splits(splits):
        rows = create_rows(range(TOTAL_COUNT))
        return write_table(
            new_table, [row | {"split": splits.get(row["image"], "train")} for row in rows]
        )

    assert (
        old_splits.items()
        <= load_with_inherited_splits(source_trial, write_with_splits(old_splits))[1].items()
    )
    name = find_image(old_splits, old_split)
    with pytest.raises(InputError, match=rf"{name} \({old_split} to {new_split}\)"):
        load_with_inherited_splits(source_trial, write_with_splits(old_splits | {name: new_split}))


def test_existing_leak_is_still_reported(tmp_path, images, old_table, new_table):
    rows = create_rows(range(OLD_COUNT))
    write_table(
        old_table,
        [row | {"split": "test" if index < 21 else "train"} for index, row in enumerate(rows)],
    )
    source_trial = create_source_trial(tmp_path, old_table, images=images)
    dataset, splits, _ = load_with_inherited_splits(source_trial, new_table)
    assert read_splits(source_trial.run.path).items() <= splits.items()
    assert dataset.summary.leaked_test_images == 1


def test_data_without_source_test_images_is_rejected(source_trial, old_splits, new_table):
    rows = [row for row in create_rows(range(OLD_COUNT)) if old_splits[row["image"]] != "test"]
    with pytest.raises(InputError, match=r"test split .* patients of old keep their split"):
        load_with_inherited_splits(source_trial, write_table(new_table, rows))


@pytest.mark.parametrize(("old_folds", "new_folds"), [(2, 2), (2, None), (None, 3), (3, 2)])
def test_fold_change_keeps_test_split(tmp_path, images, old_table, new_table, old_folds, new_folds):
    source_trial = create_source_trial(tmp_path, old_table, old_folds, images=images)
    dataset, splits, _ = load_with_inherited_splits(source_trial, new_table, new_folds)
    old_splits = read_splits(source_trial.run.path)
    assert all((splits[name] == "test") == (split == "test") for name, split in old_splits.items())
    assert (old_splits.items() <= splits.items()) == (old_folds == new_folds)
    expected = 170 / new_folds if new_folds else 30
    assert dataset.summary.splits["val"] == pytest.approx(expected, abs=5)
    assert not dataset.summary.leaks

    source_trial.record.data, source_trial.record.options = (
        dataset.summary,
        parse_search_config(folds=new_folds),
    )
    source_trial.run.save_record(source_trial.record)
    save_splits(source_trial.run, dataset)
    reloaded = load_run_dataset(
        source_trial.run, read_source(new_table, dataset.summary.reading), ""
    )
    assert (reloaded.summary, reloaded.folds) == (dataset.summary, dataset.folds)


def test_applicable_source_options_are_inherited(tmp_path, images, old_table, new_table):
    def rename_columns(count):
        return [
            {"file": row["image"], "truth": row["label"], "who": row["patient_id"], "label": "x"}
            for row in create_rows(range(count))
        ]

    source_keywords = {"images": images, "image_column": "file", "label": "truth", "group": "who"}
    source_trial = create_source_trial(
        tmp_path, write_table(old_table, rename_columns(OLD_COUNT)), **source_keywords
    )
    dataset, _, notes = load_with_inherited_splits(source_trial, new_table)
    assert dataset.summary.group_column == "patient_id"
    assert all(
        f"{option} of old is not used" in notes
        for option in ("-column file", "truth", "--group who")
    )

    dataset, _, notes = load_with_inherited_splits(
        source_trial, write_table(new_table, rename_columns(TOTAL_COUNT))
    )
    assert dataset.summary.reading == source_trial.record.data.reading and "not used" not in notes
    assert (
        load_with_inherited_splits(source_trial, new_table, group="none")[0].summary.group_column
        is None
    )
    with pytest.raises(InputError, match=r"--label absent: .* has no such column"):
        load_with_inherited_splits(source_trial, new_table, label="absent")
    shutil.rmtree(images)
    with pytest.raises(InputError, match=r"not a directory.* of old is inherited by --from"):
        load_with_inherited_splits(source_trial, old_table)


def test_inapplicable_window_and_pattern_are_noted(source_trial):
    source_options = source_trial.record.data.reading.apply_overrides(
        {"window": "40,400", "group_pattern": r"pt(\d+)"}
    )
    source_trial.record.data = source_trial.record.data.model_copy(
        update={"reading": source_options}
    )
    notes = load_with_inherited_splits(source_trial, "demo")[2]
    assert "--window 40,400 of old is not used" in notes and r"pt(\d+) of old is not used" in notes


@pytest.mark.parametrize(
    ("classes", "expected", "note_count"),
    [(["A", "b"], ("a", 0.9), 0), (["a", "b", "c"], ("a", None), 1), (["x", "y"], (None, None), 2)],
)
def test_applicable_positive_and_sensitivity_are_inherited(tmp_path, classes, expected, note_count):
    source_trial = create_source_trial(
        tmp_path, "demo", options={"positive": "a", "sensitivity": 0.9}
    )
    user_options = {"positive": None, "sensitivity": None}
    options, notes = drop_inapplicable_targets(
        source_trial, source_trial.record.options, classes, user_options
    )
    assert ((options.positive, options.sensitivity), len(notes)) == (expected, note_count)


def test_derived_run_is_resumable_reproducible_and_inheritable(
    tmp_path, images, old_table, new_table
):
    storage = tmp_path / "runs"
    options = {"positive": "b", "sensitivity": 0.8, "metric": "f1", "images": images}
    old = automed.train("timm_finetune", old_table, set=TINY_SETTINGS, storage=storage, **options)
    new = automed.train(data=new_table, from_run=old.run, name="new", storage=storage)
    run, splits = RunDirectory(storage / "new"), read_splits(new.folder)
    assert read_splits(old.folder).items() <= splits.items()
    assert (new.metric, new.test.positive, run.read_record().options.sensitivity) == (
        "f1",
        "b",
        0.8,
    )
    assert new.decision and new.notes[0].startswith("120 of 200 images kept their split")

    shutil.rmtree(old.folder)
    quantization_data = QuantizationData.from_run(run)  # as `export --int8` reads it
    assert len(quantization_data.val_labels) == new.data.splits["val"]
    app(
        [*shlex.split(build_reproduction_command(run, run.read_record()))[1:], "--name", "again"],
        standalone_mode=False,
    )
    assert read_splits(storage / "again") == splits
    assert RunDirectory(storage / "again").read_record().options == run.read_record().options
    assert automed.resume("new", time="5s", storage=storage).data == new.data

    write_table(new_table, create_rows(range(TOTAL_COUNT - 1)))
    with pytest.raises(InputError, match=r"Missing: 199\.png"):
        automed.resume("new", time="5s", storage=storage)


@pytest.mark.parametrize("format_version", [1, 2, 3, 4])
def test_stored_run_of_each_format_supplies_test_split(format_version):
    run = RunDirectory(ROOT / f"tests/samples/format{format_version}/run")
    other_seed = parse_search_config(seed=99)
    dataset = load_inherited_data(
        SourceTrial(run, run.read_record(), None, {}), "demo", {}, other_seed
    )[0]
    expected = {name for name, split in read_splits(run.path).items() if split == "test"}
    assert {dataset.records[index].name for index in dataset.get_split_indices("test")} == expected
