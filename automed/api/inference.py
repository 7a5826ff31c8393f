"""The functions that export, load, run and evaluate models."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Unpack

from automed.api.types import Location, SourceKeywords
from automed.core.gc_config import raise_gc_threshold

if TYPE_CHECKING:
    from automed.bundle import Manifest
    from automed.bundle.predictor import Predictions, Predictor
    from automed.data.imaging.pixels import ImageInput
    from automed.evaluation.result import ExternalEvaluation
    from automed.models.ensemble import Model


class ExportResult(NamedTuple):
    """The path or URL of an exported bundle, and its manifest."""

    location: str
    manifest: Manifest


@raise_gc_threshold()
def export(
    trial: str | int = "best",
    *,
    run: str | None = None,
    to: Location | None = None,
    top: int | None = None,
    overwrite: bool = False,
    int8: bool = False,
    storage: Location | None = None,
) -> list[ExportResult]:
    """Export models of a run as bundles, and return one result per bundle.

    Args:
        trial: "best", or a trial id.
        run: The run name. Defaults to the newest run.
        to: The output directory or s3:// prefix. Defaults to a directory in the run.
        top: Export this many best trials, each to a subdirectory of `to`.
        overwrite: Replace an existing bundle.
        int8: Add a quantised model, if it is faster and about as accurate.
        storage: As in `search`.
    """
    from automed.exporting.target_selection import select_export_targets
    from automed.run_store.store import RunStore

    run_directory = RunStore(storage).find_run(run)
    targets = select_export_targets(run_directory, trial, to, top, overwrite)

    from automed.exporting.build import export_trial
    from automed.exporting.quantization import QuantizationData

    quantization_data = QuantizationData.from_run(run_directory) if int8 else None
    return [
        ExportResult(
            str(target.destination), export_trial(run_directory, target, quantization_data)
        )
        for target in targets
    ]


def load(bundle: Location, *, int8: bool = False) -> Predictor:
    """Load and verify the bundle at a path or s3:// URL. `int8` selects its int8 model."""
    from automed.bundle.predictor import Predictor

    return Predictor(bundle, int8)


def load_torch(bundle: Location) -> Model:
    """Return the bundle's reparameterized model as a PyTorch module.

    The module maps uint8 images of shape (batch, height, width, channels) to logits.
    """
    from automed.bundle import WEIGHTS_FILENAME, fetch_bundle
    from automed.models.ensemble import build_model
    from automed.models.reparameterize import reparameterize
    from automed.storage import open_storage

    manifest, files = fetch_bundle(open_storage(bundle))
    model = build_model(manifest.family, manifest.model, len(manifest.classes), manifest.resolution)
    return reparameterize(model).load_weights(files[WEIGHTS_FILENAME])


def predict(bundle: Location, images: ImageInput | Iterable[ImageInput]) -> Predictions:
    """Load `bundle` and classify `images`: files, directories, Pillow images or arrays."""
    return load(bundle).predict(images)


def evaluate(
    bundle: Location,
    data: Location,
    *,
    second: Location | None = None,
    by: str | Sequence[str] = (),
    positive: str | int | None = None,
    storage: Location | None = None,
    **source_keywords: Unpack[SourceKeywords],
) -> ExternalEvaluation:
    """Compute the metrics of a bundle on external data.

    Args:
        bundle: The bundle's path or s3:// URL.
        data: The labelled source, as in `search`.
        second: Another bundle, for a paired comparison.
        by: The names of label table columns that define subgroups to evaluate separately.
        positive: The positive (disease) class.
        storage: The run storage in which to look up the bundle's training images.
        source_keywords: How to read `data`; see `SourceKeywords`.
    """
    from automed.data.options import SourceOptions
    from automed.evaluation.scoring import evaluate_bundles
    from automed.run_store.store import RunStore

    options = SourceOptions().apply_overrides(
        {**source_keywords, "by": (by,) if isinstance(by, str) else by}
    )
    bundles = [bundle, second] if second else [bundle]
    positive_class = None if positive is None else str(positive)
    return evaluate_bundles(bundles, data, options, positive_class, RunStore(storage))
