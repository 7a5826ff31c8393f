"""`automed inspect`, and a run on data with leaks and invalid images."""

import json
import re
from html.parser import HTMLParser

import numpy as np
import pytest

import automed
from automed.data.readers.demo import generate_demo
from tests.helpers import (
    IMAGE_NAMES,
    TINY_SPACE,
    read_csv,
    trace_cli_imports,
    write_dicom,
    write_images,
)

MARKUP_CLASS_NAME = "<script>alert(1)<b> $x^$ [red]"


class TagCollector(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))


def test_inspect_lists_errors_and_escapes_user_text(tmp_path):
    markup_file_name = 'a/"><img onerror=x>\x1b[2J.png'
    names = [*IMAGE_NAMES, markup_file_name, *(f"{MARKUP_CLASS_NAME}/{n}.png" for n in range(5))]
    write_images(tmp_path / "data", names, mode="RGB")
    (tmp_path / "data/b/copy.png").write_bytes((tmp_path / "data" / markup_file_name).read_bytes())
    (tmp_path / "data/b/broken.png").touch()

    result, imported_modules = trace_cli_imports(
        "inspect", "data", "--out", "page.html", "--json", cwd=tmp_path
    )
    inspection = json.loads(result.stdout)
    assert not imported_modules & {"torch", "ray"}
    assert (inspection["images"], inspection["classes"]) == (
        27,
        {MARKUP_CLASS_NAME: 5, "a": 11, "b": 11},
    )
    assert (sum(inspection["splits"].values()), inspection["groups"], inspection["ready"]) == (
        27,
        None,
        False,
    )
    assert (
        "b/broken.png" in inspection["problems"][0] and "conflicting" in inspection["problems"][2]
    )
    assert inspection["duplicates"] == [[markup_file_name, "b/copy.png"]]

    page = tmp_path / "page.html"
    tags = TagCollector(page.read_text()).tags
    assert page.stat().st_mode & 0o077 == 0
    assert not {"script", "b", "link"} & {tag for tag, _ in tags}
    images = [attributes for tag, attributes in tags if tag == "img"]
    assert all(image["src"].startswith("data:") and "onerror" not in image for image in images)
    assert sum("svg" in image["src"][:20] for image in images) >= 8

    text_result, imported_modules = trace_cli_imports(
        "inspect", "data", "--out", "page.html", cwd=tmp_path
    )
    assert (
        MARKUP_CLASS_NAME in text_result.stdout
        and "\x1b" not in text_result.stdout + text_result.stderr
    )
    assert not imported_modules & {"matplotlib", "sklearn"}  # the figures are cached


def test_page_has_embeddings_before_and_after_selection(tmp_path):
    inspection = automed.inspect("demo", storage=tmp_path)
    assert inspection.ready and inspection.imbalance_index == pytest.approx(90 / 240, abs=0.01)
    [page] = tmp_path.glob("*.html")
    assert re.findall(r"<figcaption>(.*?) \(", page.read_text()) == [
        f"{method}, {stage} selection"
        for method in ("t-SNE", "Isomap")
        for stage in ("before", "after")
    ]
    assert "synthetic" in page.read_text()


@pytest.mark.parametrize(
    "names", [IMAGE_NAMES[:1], IMAGE_NAMES[9:11], [f"test/{n}" for n in IMAGE_NAMES]]
)
def test_untrainable_data_can_be_inspected(tmp_path, names):
    write_images(tmp_path / "data", names, mode="RGB")
    inspection = automed.inspect(tmp_path / "data", storage=tmp_path)
    assert (inspection.images, inspection.ready) == (len(names), False)


@pytest.mark.parametrize("window", [None, "1000,1600"])
def test_dicom_table_with_leaks_trains_exports_and_predicts(tmp_path, window):
    rows = ["image,finding,split", "gone,cyst-left,train"]
    for index, record in enumerate(generate_demo().records[:390:3]):
        split = ("train", "train", "val", "train", "test")[index % 5]
        patient = "twice" if index in (0, 4, 9) else f"secret-{index}"
        write_dicom(tmp_path / f"scans/={index}", record.image * np.uint16(8), PatientID=patient)
        label = record.label.replace("cyst", "cyst-left")
        if split != "val" or label == "clear":
            rows.append(f"={index},{label},{split}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    (tmp_path / "space.yaml").write_text(TINY_SPACE)

    run = automed.train(
        tmp_path / "space.yaml",
        tmp_path / "labels.csv",
        set={"epochs": 4},
        window=window,
        skip_bad=True,
        storage=tmp_path,
        name="run",
    )
    assert (run.test.images, run.test_without_leaks.images, run.best.val.auc) == (26, 24, None)
    assert [row["image"] for row in read_csv(tmp_path / "run/skipped.csv")] == ["gone"]
    leaked_images = [
        row["image"] for row in read_csv(tmp_path / "run/splits.csv") if row["leaked"] == "1"
    ]
    assert leaked_images == ["scans/=4", "scans/=9"]

    prediction_rows = read_csv(tmp_path / "run/predictions.csv")
    leak_free_rows = [
        row
        for row in prediction_rows
        if row["split"] == "test" and row["image"] not in leaked_images
    ]
    expected_accuracy = np.mean([row["label"] == row["prediction"] for row in leak_free_rows])
    assert run.test_without_leaks.accuracy == pytest.approx(expected_accuracy)

    [(bundle, manifest)] = automed.export(storage=tmp_path, to=tmp_path / "bundle")
    assert manifest.recipe["flip"] == "none"
    assert (manifest.preprocessing.value_range is None) == bool(window)
    predictions = automed.predict(bundle, [tmp_path / row["image"] for row in prediction_rows])
    expected = [float(row["p_clear"]) for row in prediction_rows]
    np.testing.assert_allclose(predictions.probabilities[:, 0], expected, atol=1e-3)
    assert len(automed.predict(bundle, tmp_path / "scans")) == 130
    assert not any(b"secret" in file.read_bytes() for file in (tmp_path / "bundle").iterdir())

    retrained_run = automed.train(from_run="run", set={"epochs": 0.1}, storage=tmp_path)
    assert (retrained_run.data.reading, retrained_run.notes) == (run.data.reading, [])
