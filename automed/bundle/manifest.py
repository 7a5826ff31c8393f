"""The bundle format: its file names, its ONNX interface and the schema of bundle.json."""

from typing import Literal

from pydantic import BaseModel, Field, JsonValue

from automed.core.serialization import parse_document
from automed.data.imaging.preprocessing import Preprocessing
from automed.stats.metrics import Evaluation, Scores
from automed.storage import Storage

MANIFEST_FILENAME = "bundle.json"
ONNX_FILENAME = "model.onnx"
ONNX_DATA_FILENAME = "model.onnx.data"
INT8_FILENAME = "model.int8.onnx"
WEIGHTS_FILENAME = "model.safetensors"
MODEL_CARD_FILENAME = "model_card.md"

INPUT_NAME = "images"
OUTPUT_NAME = "probabilities"

PayloadFilename = Literal[
    "model.onnx", "model.onnx.data", "model.int8.onnx", "model.safetensors", "model_card.md"
]


class Checksum(BaseModel, frozen=True):
    """The digest of one payload file."""

    sha256: str = Field(pattern="^[0-9a-f]{64}$")


class QuantizationResult(BaseModel, frozen=True):
    """The int8 model compared with the fp32 model, on the validation split."""

    kept: bool  # whether the bundle contains the int8 model
    latency: float  # seconds for one image, on one core
    fp32_latency: float
    val_auc: float
    fp32_val_auc: float


class Manifest(BaseModel, frozen=True):
    """The content of bundle.json. The field names are stored keys."""

    format_version: int = 5  # the default is the newest readable version
    classes: list[str]  # in the order of the model's outputs
    preprocessing: Preprocessing
    decision: list[float] | None = None  # class weights applied to probabilities before the argmax
    positive: str | None = None  # the positive (disease) class
    family: str
    model: dict[str, JsonValue]
    recipe: dict[str, JsonValue]
    epochs: float  # including the final fit
    resolution: int
    parameters: int
    macs: int
    run: str
    trial: int
    synthetic_data: bool
    val: Scores
    val_images: int
    test: Evaluation | None  # only a run's best model is evaluated on the test split
    test_without_leaks: Evaluation | None = None
    onnx_max_difference: float  # between the probabilities of ONNX Runtime and PyTorch
    versions: dict[str, str]
    int8: QuantizationResult | None = None
    external_data: bool = False  # weights are in model.onnx.data, as protobuf allows 2 GB
    files: dict[PayloadFilename, Checksum] = {}

    @property
    def payload_filenames(self) -> list[str]:
        """The files of this bundle, other than the manifest."""
        optional = {
            ONNX_DATA_FILENAME: self.external_data,
            INT8_FILENAME: self.int8 and self.int8.kept,
        }
        return [
            ONNX_FILENAME,
            WEIGHTS_FILENAME,
            MODEL_CARD_FILENAME,
            *(name for name, is_present in optional.items() if is_present),
        ]


def read_manifest(storage: Storage) -> Manifest | None:
    """Return the manifest in `storage`, or None if there is none."""
    if MANIFEST_FILENAME not in storage.list_names():
        return None
    return parse_document(
        Manifest, storage.read_bytes(MANIFEST_FILENAME), f"{storage}/{MANIFEST_FILENAME}"
    )
