"""Inference with a bundle, through ONNX Runtime. Imports neither torch nor Ray."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import onnxruntime
from PIL import Image

from automed.bundle.manifest import INPUT_NAME, INT8_FILENAME, MANIFEST_FILENAME, ONNX_FILENAME
from automed.bundle.publishing import fetch_bundle
from automed.core.console import logger
from automed.core.errors import InputError, format_truncated_list
from automed.core.escaping import write_csv
from automed.core.parallel import THREAD_COUNT, map_in_threads
from automed.data.imaging.file_types import SUPPORTED_FORMATS, is_image, iterate_file_names
from automed.data.imaging.pixels import ImageInput, InvalidImageError, Pixels, StoredArray
from automed.stats.metrics import Probabilities, predict_classes
from automed.storage import open_storage

_MAX_PIXELS_PER_BATCH = 2**18


@dataclass(frozen=True)
class Predictions:
    """The class probabilities of a sequence of images."""

    paths: list[str]  # for an in-memory image, its index
    classes: list[str]
    probabilities: Probabilities  # shape (image_count, class_count)
    decision: list[float] | None = None  # class weights applied before the argmax

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def labels(self) -> list[str]:
        """The predicted class of each image: the argmax, after the `decision` weights."""
        return [self.classes[index] for index in predict_classes(self.probabilities, self.decision)]

    @property
    def columns(self) -> list[str]:
        """The column names of `iterate_rows`."""
        return ["path", "prediction", *(f"p_{name}" for name in self.classes)]

    def iterate_rows(self) -> Iterator[list[str | float]]:
        """Yield the path, the predicted class and the class probabilities of each image."""
        for path, label, row in zip(self.paths, self.labels, self.probabilities, strict=True):
            # Converting through str keeps the float32's shortest decimal representation.
            yield [path, label, *(float(str(probability)) for probability in row)]

    def to_records(self) -> list[dict[str, str | float]]:
        """Return one dictionary per image, keyed by column name."""
        return [dict(zip(self.columns, row, strict=True)) for row in self.iterate_rows()]

    def write_csv(self, file: TextIO) -> None:
        """Write a header and one row per image to `file`."""
        write_csv(file, self.columns, self.iterate_rows())


class OnnxModel:
    """A CPU session for an ONNX file or serialized graph. `thread_count` 0 uses all cores."""

    def __init__(self, graph: Path | bytes, thread_count: int = 0) -> None:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = thread_count
        options.log_severity_level = 4  # fatal only: errors are raised as exceptions
        # Spin-waiting between batches would take CPU time from the decoding threads.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session: Any = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])

    @property
    def classes(self) -> list[str]:
        """The class names in the graph's metadata, in output order."""
        return list(json.loads(self._session.get_modelmeta().custom_metadata_map["classes"]))

    def __call__(self, pixels: Pixels) -> Probabilities:
        """Map uint8 pixels (batch, height, width, channels) to probabilities (batch, classes)."""
        probabilities: Probabilities = self._session.run(None, {INPUT_NAME: pixels})[0]
        return probabilities


class Predictor:
    """A loaded bundle from a directory or an s3:// `location`. `int8` selects its int8 model."""

    def __init__(self, location: str | os.PathLike[str], int8: bool = False) -> None:
        self.manifest, files = fetch_bundle(open_storage(location))
        self.classes = self.manifest.classes
        if int8 and INT8_FILENAME not in files:
            raise InputError(
                f"{location} has no int8 model. `export --int8` adds one if it is faster "
                "without a loss of AUC."
            )
        path = files[INT8_FILENAME if int8 else ONNX_FILENAME]
        # ONNX Runtime resolves external data relative to the graph's path.
        self._graph = path if self.manifest.external_data and not int8 else path.read_bytes()
        self._model = OnnxModel(self._graph)
        # No checksum covers the manifest, so a changed class order would otherwise go undetected.
        if self._model.classes != self.classes:
            raise InputError(
                f"{location}: {MANIFEST_FILENAME} does not describe {ONNX_FILENAME}, whose "
                f"classes are {format_truncated_list(self._model.classes)}. Copy or export the "
                "bundle again."
            )

    def predict(self, images: ImageInput | Iterable[ImageInput]) -> Predictions:
        """Classify files, directories (searched recursively), Pillow images or arrays.

        An array of shape (height, width) or (height, width, 1, 3 or 4) is one image. Any other
        array is a batch.
        """
        sources = list(_expand_directories(_to_sequence(images)))
        # One thread per batch is faster than all threads on one batch, and overlaps with decoding.
        model = self._single_threaded_model if len(sources) >= THREAD_COUNT > 1 else self._model
        max_batch_size = _MAX_PIXELS_PER_BATCH // self.manifest.resolution**2
        batch_size = max(1, min(max_batch_size, len(sources) // THREAD_COUNT))
        batches = [
            sources[start : start + batch_size] for start in range(0, len(sources), batch_size)
        ]
        results = list(map_in_threads(partial(self._predict_batch, model), batches, "Predicting"))
        probabilities = [np.empty((0, len(self.classes)), np.float32)]
        probabilities += [batch_probabilities for batch_probabilities, _ in results]
        if unscaled_count := sum(count for _, count in results):
            logger.warning(
                f"{unscaled_count:,} images have more than 8 bits and no window, unlike the "
                "training images. Each was scaled from its minimum to its maximum value."
            )
        paths = [
            str(source if isinstance(source, Path) else index)
            for index, source in enumerate(sources)
        ]
        return Predictions(
            paths, self.classes, np.concatenate(probabilities), self.manifest.decision
        )

    @cached_property
    def _single_threaded_model(self) -> OnnxModel:
        # A second session would load external data again, unverified and at twice the memory.
        return (
            self._model if isinstance(self._graph, Path) else OnnxModel(self._graph, thread_count=1)
        )

    def _predict_batch(
        self, model: OnnxModel, sources: Sequence[ImageInput]
    ) -> tuple[Probabilities, int]:
        pixels, unscaled_flags = zip(*map(self._preprocess_image, sources), strict=True)
        return model(np.stack(pixels)), sum(unscaled_flags)

    def _preprocess_image(self, source: ImageInput) -> tuple[Pixels, bool]:
        """Return the model input, and whether the bundle lacks a value range for the image."""
        preprocessing = self.manifest.preprocessing
        try:
            values = preprocessing.decode_pixels(source)
        except InvalidImageError as error:
            name = source if isinstance(source, Path) else "An image"
            raise InputError(f"{name} {error}.") from None
        is_unscaled = values.dtype != np.uint8 and not preprocessing.value_range
        # The range of such an array is ambiguous: 0 to 1, 0 to 255, or normalised.
        if is_unscaled and isinstance(source, np.ndarray):
            raise InputError(
                f"An image array is {source.dtype}, and this model was trained on 8-bit images. "
                "Convert it to uint8."
            )
        return preprocessing.resize_to_square(values), is_unscaled


def _to_sequence(images: ImageInput | Iterable[ImageInput]) -> Sequence[ImageInput]:
    if isinstance(images, np.ndarray):
        return [images] if images.shape[2:] in {(), (1,), (3,), (4,)} else list(images)
    if isinstance(images, str | os.PathLike | Image.Image | StoredArray):
        return [images]
    return list(images)


def _expand_directories(images: Iterable[ImageInput]) -> Iterator[ImageInput]:
    for image in images:
        if not isinstance(image, str | os.PathLike):
            yield image
        elif (path := Path(image).expanduser()).is_dir():
            yield from _list_images(path)
        elif path.exists():
            yield path
        else:
            raise InputError(f"{image} does not exist. Expected an image file or a directory.")


def _list_images(directory: Path) -> list[Path]:
    image_files: list[Path] = []
    other_names = []
    for name in iterate_file_names(directory):
        if is_image(file := directory / name):
            image_files.append(file)
        else:
            other_names.append(file.name)
    if not image_files:
        raise InputError(f"{directory} has no {SUPPORTED_FORMATS} image. Check the path.")
    if other_names:
        logger.info(
            f"Skipped {len(other_names):,} files that are not images: "
            f"{format_truncated_list(other_names, 3)}"
        )
    return image_files
