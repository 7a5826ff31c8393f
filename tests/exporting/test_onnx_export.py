"""Both ONNX exporters, external data and int8 quantization."""

import getpass
import shutil
import sys
from functools import partial

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import automed
from automed import InputError, bundle
from automed.bundle.predictor import OnnxModel
from automed.exporting import onnx_export, quantization
from automed.exporting.latency import measure_latency
from automed.exporting.onnx_export import check_onnx_parity, export_onnx, write_onnx
from automed.models import FAMILIES
from automed.models.ensemble import Ensemble
from automed.models.network import Network
from automed.models.reparameterize import reparameterize
from tests.exporting.helpers import SmallClassifier
from tests.helpers import ROOT, assert_predictions_match_run, randomize_norm_layers

SHAPE = (32, 32, 3)
PIXELS = np.random.default_rng(0).integers(0, 256, (4, *SHAPE), dtype=np.uint8)


def build_network(family="timm", **settings):
    return Network(FAMILIES[family](pretrained=False, **settings), 3, 32).eval()


def build_small_network(operation):
    network = build_network(backbone="test_resnet")
    network.body = SmallClassifier(operation).eval()
    return network


def export_and_check(network, path):
    check_graph = partial(check_onnx_parity, network, pixels=PIXELS)
    return export_onnx(reparameterize(network), SHAPE, ["a", "b", "c"], path, check_graph)


def test_rms_norm_exports_silently_and_without_source_paths(tmp_path, capfd):
    network, path = build_small_network(nn.RMSNorm(8)), tmp_path / "model.onnx"
    assert export_and_check(network, path) < 1e-5
    assert capfd.readouterr() == ("", "")
    graph = onnx.load(path).graph
    signature = [
        (value.name, value.type.tensor_type.shape.dim[0].dim_param)
        for value in (*graph.input, *graph.output)
    ]
    assert signature == [("images", "batch"), ("probabilities", "batch")]
    assert OnnxModel(path).classes == ["a", "b", "c"]
    for text in (str(ROOT), sys.prefix, f"/{getpass.getuser()}/", '.py"', "stack_trace"):
        assert text.encode() not in path.read_bytes()
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]


def test_tensor_clamped_twice_exports_with_dynamo(tmp_path):
    """The projections of Gemma 4's vision encoder clamp their shared input in this way."""

    class ClampTwice(nn.Module):
        def __init__(self):
            super().__init__()
            for name, bound in {"low": -0.1, "high": 0.1, "lower": -0.3, "higher": 0.3}.items():
                self.register_buffer(name, torch.tensor(bound))

        def forward(self, x):
            return x.clamp(self.low, self.high) + x.clamp(self.lower, self.higher)

    network, path = build_small_network(ClampTwice()), tmp_path / "model.onnx"
    write_onnx(network, SHAPE, [], path, dynamo=True)
    assert check_onnx_parity(network, path, PIXELS) < 1e-5


def test_latency_is_measured_with_dynamo_fallback():
    assert 0 < measure_latency(build_small_network(nn.RMSNorm(8)), SHAPE) < 1


def test_trace_with_constant_batch_size_is_rejected(tmp_path, capfd):
    def reshape_by_python_int(x):
        return x.reshape(int(x.shape[0]) if torch.jit.is_tracing() else -1, 8)

    network = build_small_network(reshape_by_python_int)
    assert export_and_check(network, tmp_path / "model.onnx") < 1e-5
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("dynamo", [False, True])
def test_int8_excludes_heads_and_ensemble_sum(dynamo, tmp_path):
    fusion = build_network("cnmp", trunk="test_resnet", fusion="mlp")
    fusion.body = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AvgPool2d(30), nn.Flatten(), nn.Linear(8, 3)
    )
    fusion.fusion = type(fusion.fusion)(fusion.config, 8, 3)
    plain = build_small_network(nn.Identity())
    plain.body.head = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3))
    ensemble, path = Ensemble([fusion, plain], 3).eval(), tmp_path / "model.onnx"
    ensemble.weights.copy_(torch.tensor([0.3, 0.7]))
    ensemble.bias.normal_()
    write_onnx(ensemble, SHAPE, [], path, dynamo=dynamo)
    assert check_onnx_parity(ensemble, path, PIXELS) < 1e-5
    operators = {node.name: node.op_type for node in onnx.load(path).graph.node}
    selected = [operators[name] for name in quantization.select_nodes(path)]
    assert selected.count("Conv") == 2 and set(selected) <= {"Conv", "Relu"}
    assert selected.count("Relu") <= 1 < list(operators.values()).count("Relu")


@pytest.mark.parametrize(("decision_weights", "is_kept"), [(None, True), ([1.0, 4.0], False)])
def test_int8_agreement_follows_decision_rule(decision_weights, is_kept, tmp_path, monkeypatch):
    """Both models have the same argmax and AUC, but 0.19 and 0.21 straddle the threshold 0.2."""

    def predict_probabilities(file, _pixels):
        positive = np.array([0.05, 0.21 if "int8" in file.name else 0.19, 0.8, 0.9])
        return np.stack([1 - positive, positive], axis=1)

    monkeypatch.setattr(quantization, "_predict_probabilities", predict_probabilities)
    monkeypatch.setattr(
        quantization, "measure_onnx_latency", lambda file, _: 1 if "int8" in file.name else 2
    )
    fp32_file, int8_file = tmp_path / bundle.ONNX_FILENAME, tmp_path / bundle.INT8_FILENAME
    write_onnx(build_small_network(nn.Identity()), SHAPE, [], fp32_file)
    quantization_data = quantization.QuantizationData(PIXELS, PIXELS, np.array([0, 0, 1, 1]))
    result = quantization.quantize_model(
        fp32_file, int8_file, quantization_data, True, decision_weights
    )
    assert result.kept == int8_file.exists() == is_kept


@pytest.mark.parametrize(
    ("max_bytes", "version"), [(onnx_export.MAX_EMBEDDED_BYTES, 4), (300_000, 5)]
)
def test_external_data_is_used_only_above_size_limit(
    max_bytes, version, location, tmp_path, monkeypatch
):
    sample = shutil.copytree(ROOT / "tests/samples/format4", tmp_path / "sample")
    monkeypatch.setattr(onnx_export, "MAX_EMBEDDED_BYTES", max_bytes)
    [(_, manifest)] = automed.export(run="run", to=location, storage=sample)
    assert (manifest.format_version, manifest.external_data) == (version, version == 5)
    assert (bundle.ONNX_DATA_FILENAME in automed.load(location).manifest.files) == (version == 5)
    assert_predictions_match_run(location, sample / "run", ["test"])


def test_int8_and_latency_work_with_external_data(tmp_path, monkeypatch):
    network = randomize_norm_layers(build_network(backbone="test_resnet"))
    monkeypatch.setattr(onnx_export, "MAX_EMBEDDED_BYTES", 1_000_000)
    assert measure_latency(network, SHAPE) > 0
    fp32_file, int8_file = tmp_path / bundle.ONNX_FILENAME, tmp_path / bundle.INT8_FILENAME
    export_and_check(network, fp32_file)
    graph_stat, data_stat = fp32_file.stat(), (tmp_path / bundle.ONNX_DATA_FILENAME).stat()
    assert graph_stat.st_size < 100_000 < data_stat.st_size
    assert graph_stat.st_mode == data_stat.st_mode
    monkeypatch.setattr(
        quantization, "measure_onnx_latency", lambda file, _: 1 if "int8" in file.name else 2
    )
    monkeypatch.setattr(quantization, "MAX_AUC_DROP", 2)
    quantization_data = quantization.QuantizationData(PIXELS, PIXELS, np.array([0, 1, 2, 0]))
    assert quantization.quantize_model(fp32_file, int8_file, quantization_data, False, None).kept
    assert {file.name for file in tmp_path.iterdir()} == {
        bundle.ONNX_FILENAME,
        bundle.ONNX_DATA_FILENAME,
        bundle.INT8_FILENAME,
    }
    actual = OnnxModel(int8_file.read_bytes())(PIXELS)
    np.testing.assert_allclose(actual, OnnxModel(fp32_file)(PIXELS), atol=0.02)

    monkeypatch.setattr(onnx_export, "MAX_EMBEDDED_BYTES", 1_000)
    with pytest.raises(InputError, match="Omit --int8"):
        quantization.quantize_model(fp32_file, int8_file, quantization_data, False, None)
