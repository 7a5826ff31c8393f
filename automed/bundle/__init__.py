"""Bundles: exported models with a manifest. `bundle.predictor` runs them with ONNX Runtime."""

from automed.bundle.manifest import (
    INPUT_NAME,
    INT8_FILENAME,
    MANIFEST_FILENAME,
    MODEL_CARD_FILENAME,
    ONNX_DATA_FILENAME,
    ONNX_FILENAME,
    OUTPUT_NAME,
    WEIGHTS_FILENAME,
    Manifest,
    QuantizationResult,
    read_manifest,
)
from automed.bundle.publishing import check_destination, fetch_bundle, find_conflict, publish_bundle

__all__ = [
    "INPUT_NAME",
    "INT8_FILENAME",
    "MANIFEST_FILENAME",
    "MODEL_CARD_FILENAME",
    "ONNX_DATA_FILENAME",
    "ONNX_FILENAME",
    "OUTPUT_NAME",
    "WEIGHTS_FILENAME",
    "Manifest",
    "QuantizationResult",
    "check_destination",
    "fetch_bundle",
    "find_conflict",
    "publish_bundle",
    "read_manifest",
]
