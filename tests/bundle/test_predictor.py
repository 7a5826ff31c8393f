"""Loading a bundle and predicting with it."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import automed
from automed import InputError
from tests.helpers import ROOT, read_csv, run_cli, trace_cli_imports


@pytest.fixture(scope="module")
def bundle(searched):
    result = run_cli("export", "best", "--run", "tiny")
    assert result.returncode == 0, result.stderr
    return Path(result.stdout.strip())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "Upgrade automed"),
        ({"classes": ["nodule", "cyst", "clear"]}, "does not describe"),
        ({"files": {"../secret": {"sha256": "0" * 64}}}, "is damaged"),
    ],
)
def test_invalid_manifest_is_rejected(bundle, tmp_path, change, message):
    manifest = shutil.copytree(bundle, tmp_path / "copy") / "bundle.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(InputError, match=message):
        automed.load(manifest.parent)


def test_bundle_contains_no_patient_names_or_paths(bundle, image_directory):
    for file in bundle.iterdir():
        for private_text in ("patient-", str(image_directory.parent), str(ROOT), sys.prefix):
            assert private_text.encode() not in file.read_bytes()
    assert "not a medical device" in (bundle / "model_card.md").read_text()


def test_predict_imports_neither_torch_nor_ray(bundle, image_directory, tmp_path):
    _, imported_modules = trace_cli_imports(
        "predict", bundle, image_directory / "cyst", "--out", tmp_path / "out.csv"
    )
    assert "onnxruntime" in imported_modules
    assert not imported_modules & {"torch", "ray", "timm", "sklearn", "boto3"}
    assert len(read_csv(tmp_path / "out.csv")) == 150


def test_all_input_types_and_torch_model_agree(bundle, image_directory):
    model, path = automed.load(bundle), image_directory / "clear" / "patient-0.png"
    expected = model.predict(path).probabilities
    with Image.open(path) as image:
        array = np.asarray(image)
        for image_input in (image, image.convert("RGB"), array, [array], array[None]):
            np.testing.assert_allclose(
                model.predict(image_input).probabilities, expected, atol=1e-6
            )
    pixels = torch.tensor(model.manifest.preprocessing(path)[None])
    np.testing.assert_allclose(automed.load_torch(bundle)(pixels).softmax(1), expected, atol=1e-5)


def test_formula_file_name_is_escaped_in_csv(bundle, image_directory, tmp_path):
    shutil.copy(image_directory / "clear" / "patient-0.png", tmp_path / "=1+1.png")
    assert "\n'=1+1.png," in run_cli("predict", bundle, "=1+1.png", cwd=tmp_path).stdout


def test_invalid_image_fails_and_preserves_existing_output(bundle, tmp_path):
    (tmp_path / "broken.png").write_text("no image")
    (tmp_path / "out.csv").write_text("old")
    result = run_cli("predict", bundle, tmp_path, "--out", tmp_path / "out.csv", "--overwrite")
    assert (result.returncode, (tmp_path / "out.csv").read_text()) == (2, "old")
    assert "broken.png is not a JPEG" in result.stderr
