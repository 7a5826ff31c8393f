"""Static int8 quantization of an ONNX model, kept only if it is faster and as accurate."""

import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnxruntime import quantization

from automed.bundle import INPUT_NAME, QuantizationResult
from automed.bundle.predictor import OnnxModel
from automed.core.console import logger
from automed.core.errors import InputError
from automed.data.imaging.pixels import Pixels
from automed.data.readers import read_source
from automed.exporting.latency import measure_onnx_latency
from automed.exporting.onnx_export import disable_logging, fits_in_one_file, has_external_data
from automed.run_store.local_run import RunDirectory
from automed.run_store.split_table import load_run_dataset
from automed.stats.metrics import Probabilities, compute_scores, predict_classes
from automed.training.image_dataset import ImageDataset

MAX_AUC_DROP = 0.005
_MIN_PREDICTION_AGREEMENT = 0.98
_CALIBRATION_IMAGE_COUNT = 128
_VAL_IMAGE_COUNT = 2000
_BATCH_SIZE = 8
_QUANTIZED_OPERATORS = ("Conv", "MatMul", "Add", "Relu", "MaxPool")
# Nodes of a head, and nodes other than convolutions directly in a network or an ensemble.
_EXCLUDED_NODE_PATTERN = re.compile(r"/(fusion|head)[/.]|/(network|members\.\d+)/(?!Conv)[^/]*$")


@dataclass(frozen=True)
class QuantizationData:
    """Training images that calibrate the int8 model, and validation images that evaluate it."""

    calibration_pixels: Pixels
    val_pixels: Pixels
    val_labels: NDArray[np.int64]

    @classmethod
    def from_run(cls, run: RunDirectory) -> "QuantizationData":
        """Sample the images from the run's data source, since a run stores too few of them."""
        record = run.read_record()
        try:
            source_index = read_source(record.data.source, record.data.reading)
        except InputError as error:
            raise InputError(f"--int8 needs the run's data. {error}") from None
        dataset = load_run_dataset(run, source_index, "Restore the data, or omit --int8.")
        pixel_file = dataset.get_pixel_file(record.preprocessing)
        train, val = (
            ImageDataset(pixel_file, indices, dataset.labels[indices])
            for indices in dataset.get_fold_indices(None)
        )
        val_sample = val.sample_stratified(_VAL_IMAGE_COUNT, seed=0)
        calibration_sample = train.sample_stratified(_CALIBRATION_IMAGE_COUNT, seed=0)
        return cls(calibration_sample.read_pixels(), val_sample.read_pixels(), val_sample.labels)


class _CalibrationReader(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, pixels: Pixels) -> None:
        self._batches = _iterate_batches(pixels)

    def get_next(self) -> dict[str, Any] | None:
        batch = next(self._batches, None)
        return None if batch is None else {INPUT_NAME: batch}


def select_nodes(onnx_file: Path) -> list[str]:
    """Return the names of the backbone nodes to quantize. A name starts with its module path.

    Heads and an ensemble's sum are excluded: they take negligible time, and in 8 bits they would
    turn close logits into ties.
    """
    graph = onnx.load(onnx_file, load_external_data=False).graph
    return [
        node.name
        for node in graph.node
        if node.op_type in _QUANTIZED_OPERATORS and not _EXCLUDED_NODE_PATTERN.search(node.name)
    ]


def quantize_model(
    fp32_file: Path,
    int8_file: Path,
    quantization_data: QuantizationData,
    may_train_on_val: bool,
    decision_weights: list[float] | None,
) -> QuantizationResult:
    """Write `int8_file`, and keep it only if it is faster and loses under `MAX_AUC_DROP` of AUC.

    Args:
        may_train_on_val: Whether the model may have been trained on the validation images. Their
            AUC then understates the degradation, so the two models' predictions must also agree.
        decision_weights: The bundle's decision rule, under which the predictions are compared.
    """
    node_names = select_nodes(fp32_file)
    _write_int8_model(fp32_file, int8_file, node_names, quantization_data.calibration_pixels)

    pixels, labels = quantization_data.val_pixels, quantization_data.val_labels
    fp32_probabilities = _predict_probabilities(fp32_file, pixels)
    int8_probabilities = _predict_probabilities(int8_file, pixels)
    fp32_auc = compute_scores(labels, fp32_probabilities).auc
    int8_auc = compute_scores(labels, int8_probabilities).auc
    if fp32_auc is None or int8_auc is None:
        raise InputError("--int8 needs at least two classes in the validation split. Omit --int8.")
    fp32_predictions = predict_classes(fp32_probabilities, decision_weights)
    int8_predictions = predict_classes(int8_probabilities, decision_weights)
    agreement = float(np.mean(fp32_predictions == int8_predictions))
    fp32_latency = measure_onnx_latency(fp32_file, pixels[:1])
    int8_latency = measure_onnx_latency(int8_file, pixels[:1])

    is_kept = (
        bool(node_names)
        and int8_latency < fp32_latency
        and fp32_auc - int8_auc < MAX_AUC_DROP
        and (not may_train_on_val or agreement >= _MIN_PREDICTION_AGREEMENT)
    )
    caveat = " on images that it may have been trained on" if may_train_on_val else ""
    logger.info(
        f"int8 model: {1000 * int8_latency:.2f} ms per image (fp32: {1000 * fp32_latency:.2f} ms), "
        f"validation AUC {int8_auc:.4f} (fp32: {fp32_auc:.4f}){caveat}, and {agreement:.1%} "
        f"identical predictions. The int8 model is {'kept' if is_kept else 'not kept'}."
    )
    if not is_kept:
        int8_file.unlink()
    return QuantizationResult(
        kept=is_kept,
        latency=int8_latency,
        fp32_latency=fp32_latency,
        val_auc=int8_auc,
        fp32_val_auc=fp32_auc,
    )


def _write_int8_model(
    fp32_file: Path, int8_file: Path, node_names: list[str], calibration_pixels: Pixels
) -> None:
    """Write a single file, since a bundle has no external data for its int8 model."""
    # The quantizer logs advice to preprocess the graph, which reparameterization has already done.
    with tempfile.TemporaryDirectory() as directory, disable_logging():
        output_file = Path(directory) / "quantized.onnx"
        quantization.quantize_static(
            fp32_file,
            output_file,
            _CalibrationReader(calibration_pixels),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            op_types_to_quantize=list(_QUANTIZED_OPERATORS),
            nodes_to_quantize=node_names or ["none"],  # an empty list would select every node
            use_external_data_format=has_external_data(fp32_file),
        )
        model = onnx.load(output_file)
    if not fits_in_one_file(model):
        raise InputError("The int8 model exceeds the 2 GB limit of one ONNX file. Omit --int8.")
    onnx.save(model, int8_file)


def _predict_probabilities(onnx_file: Path, pixels: Pixels) -> Probabilities:
    model = OnnxModel(onnx_file)
    return np.concatenate([model(batch) for batch in _iterate_batches(pixels)])


def _iterate_batches(pixels: Pixels) -> Iterator[Pixels]:
    return (pixels[start : start + _BATCH_SIZE] for start in range(0, len(pixels), _BATCH_SIZE))
