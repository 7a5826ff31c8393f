"""The most confident correct and incorrect test predictions, with their Grad-CAM heatmaps."""

import io
from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from numpy.typing import NDArray
from PIL import Image

from automed.reporting.html_rendering import encode_jpeg_url
from automed.reporting.predictions import TestPredictions
from automed.run_store.local_run import RunDirectory
from automed.run_store.schema import RunRecord, TrialRecord

_DISPLAY_SIZE = (160, 160)  # px


@dataclass(frozen=True)
class PredictionExample:
    """One test image of the report. The URLs are data URLs of JPEG images."""

    name: str
    label: str
    prediction: str
    probability: float  # of `prediction`
    image_url: str
    heatmap_url: str | None  # None if the model has no spatial feature map


def build_examples(
    run: RunDirectory, record: RunRecord, trial: TrialRecord, predictions: TestPredictions
) -> list[PredictionExample]:
    """Return the example images that `run` stores, with heatmaps from the network of `trial`."""
    if not run.has_file(run.examples_file):
        return []
    import torch  # slow to import, and nothing else in a report needs it

    from automed.models.ensemble import build_network
    from automed.models.grad_cam import compute_grad_cam

    arrays = np.load(io.BytesIO(run.read_bytes(run.examples_file)))
    test_indices, images = arrays["places"], arrays["pixels"]
    classes = list(record.data.classes)
    network = build_network(record.family, trial.model, len(classes), trial.resolution)
    network.load_weights(run.fetch_file(run.get_weights_file(record, trial)))

    examples = []
    # One image at a time, since the autograd graph of a large network needs much memory.
    for index, pixels in zip(test_indices, images, strict=True):
        predicted_label = int(predictions.predicted_labels[index])
        heatmaps = compute_grad_cam(
            network, torch.from_numpy(pixels[None]), torch.tensor([predicted_label])
        )
        image = _resize_for_display(pixels)
        heatmap_url = None
        if heatmaps is not None:
            heatmap_url = encode_jpeg_url(_overlay_heatmap(image, heatmaps[0].numpy()))
        examples.append(
            PredictionExample(
                name=predictions.image_names[index],
                label=classes[predictions.labels[index]],
                prediction=classes[predicted_label],
                probability=float(predictions.probabilities[index, predicted_label]),
                image_url=encode_jpeg_url(image),
                heatmap_url=heatmap_url,
            )
        )
    return examples


def _resize_for_display(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Convert (height, width, 1 or 3) to RGB at `_DISPLAY_SIZE`."""
    image = Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3)).copy())
    return np.asarray(image.resize(_DISPLAY_SIZE, Image.Resampling.BICUBIC))


def _overlay_heatmap(image: NDArray[np.uint8], heatmap: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Alpha-blend `heatmap`, of any size and in [0, 1], over a grayscale version of `image`."""
    resized = np.asarray(Image.fromarray(heatmap).resize(_DISPLAY_SIZE, Image.Resampling.BILINEAR))
    colors = 255 * colormaps["inferno"](resized)[..., :3]
    grayscale = image.mean(axis=2, keepdims=True)
    overlay: NDArray[np.uint8] = (0.45 * grayscale + 0.55 * colors).astype(np.uint8)
    return overlay
