"""Writing an inspection as a self-contained HTML page."""

import hashlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from automed.core.console import logger
from automed.core.versions import get_package_versions
from automed.data.dataset import Dataset
from automed.data.validation import find_duplicate_sets
from automed.reporting.html_rendering import encode_jpeg_url, render_page
from automed.reporting.inspection.figure_cache import InspectionFigures
from automed.reporting.inspection.result import Inspection
from automed.storage.atomic_files import write_atomically
from automed.storage.cache import compute_cache_key, get_cached_file

_MAX_IMAGE_SIZE = 112  # px
_MAX_SAMPLES_PER_CLASS = 8
_MAX_SAMPLES = 240
_MAX_DUPLICATE_SETS = 12
_MAX_IMAGES_PER_DUPLICATE_SET = 4
_MAX_INVALID_IMAGES = 100


def write_inspection_page(dataset: Dataset, inspection: Inspection, path: Path) -> None:
    """Write the page to `path`, readable only by its owner since it contains patient images."""
    summary = dataset.summary
    preprocessing = summary.create_preprocessing(min(_MAX_IMAGE_SIZE, summary.native_size))

    def describe_image(index: int) -> dict[str, str]:
        return {
            "url": encode_jpeg_url(dataset.load_pixels(index, preprocessing)),
            "name": dataset.records[index].name,
            "label": dataset.records[index].label,
            "split": dataset.splits[index],
        }

    indices = np.random.default_rng(0).permutation(_select_displayed_indices(dataset))
    samples_per_class = max(1, min(_MAX_SAMPLES_PER_CLASS, _MAX_SAMPLES // len(dataset.classes)))
    samples = []
    for class_index in range(len(dataset.classes)):
        class_members = indices[dataset.labels[indices] == class_index]
        samples.append([describe_image(index) for index in class_members[:samples_per_class]])
    duplicate_sets = [
        [describe_image(index) for index in duplicate_set[:_MAX_IMAGES_PER_DUPLICATE_SET]]
        for duplicate_set in find_duplicate_sets(dataset)[:_MAX_DUPLICATE_SETS]
    ]
    html = render_page(
        "reporting/inspection/page.html",
        inspection=inspection,
        title=summary.display_name,
        samples=samples,
        duplicate_sets=duplicate_sets,
        invalid_images=inspection.unusable[:_MAX_INVALID_IMAGES],
        figures=_get_cached_figures(dataset, np.sort(indices)),
    )
    with write_atomically(path) as temporary_file:
        temporary_file.touch(mode=0o600)
        temporary_file.write_text(html, encoding="utf-8")


def _select_displayed_indices(dataset: Dataset) -> NDArray[np.int64]:
    """Return the training images. Held-out images are shown only if there are no others."""
    for split in ("train", "test"):
        if len(indices := dataset.get_split_indices(split)):
            return indices
    return dataset.get_split_indices("val")


def _get_cached_figures(dataset: Dataset, indices: NDArray[np.int64]) -> InspectionFigures:
    summary, labels = dataset.summary, dataset.labels[indices]
    class_count, channel_count = len(summary.classes), summary.channels
    thumbnails = dataset.image_index.get_thumbnails(summary.value_range)[indices]

    def write_figures(path: Path) -> None:
        from automed.reporting.inspection.figures import plot_inspection_figures  # slow to import

        logger.info("Plotting the data analysis")
        figures = plot_inspection_figures(thumbnails, labels, class_count, channel_count)
        path.write_text(figures.model_dump_json(), encoding="utf-8")

    content_hash = hashlib.sha256(thumbnails.tobytes() + labels.tobytes()).hexdigest()
    version = get_package_versions()["automed"]
    cache_key = compute_cache_key(content_hash, class_count, channel_count, version)
    cached_file = get_cached_file("figures", f"{cache_key}.json", write_figures)
    return InspectionFigures.model_validate_json(cached_file.read_bytes())
