"""A bundle's model card, in Markdown. The card contains no image, file path or patient ID."""

from collections.abc import Iterable, Sequence

from automed.bundle import (
    INPUT_NAME,
    INT8_FILENAME,
    ONNX_FILENAME,
    OUTPUT_NAME,
    Manifest,
    QuantizationResult,
)
from automed.core.escaping import escape_markdown
from automed.core.units import format_count
from automed.data.imaging.preprocessing import Preprocessing
from automed.data.summary import DataSummary
from automed.models.ensemble import ENSEMBLE_FAMILY
from automed.reporting.result_formatting import (
    describe_decision_rule,
    format_class_rows,
    format_metric_rows,
    format_score,
    get_metric_title,
)
from automed.stats.metrics import Scores


def render_model_card(
    manifest: Manifest,
    data: DataSummary,
    network_descriptions: Sequence[str],
    may_train_on_val: bool,
) -> str:
    """Return the model card of the bundle that `manifest` describes.

    Args:
        data: The dataset of the bundle's run.
        network_descriptions: One line of Markdown for each architecture in the model.
        may_train_on_val: Whether the model may have been trained on the validation split.
    """
    title = f"# {escape_markdown(manifest.run)}"
    if manifest.family != ENSEMBLE_FAMILY:
        title += f", trial {manifest.trial}"
    split_sizes = ", ".join(f"{count:,} {split}" for split, count in data.splits.items())
    paragraphs = [
        title,
        "An image classifier **for research use. It is not a medical device.**",
        "The model was trained on **synthetic** demo images." if data.synthetic else "",
        "## Model",
        f"{_describe_model_type(manifest)}, with {format_count(manifest.parameters)} parameters "
        f"and {format_count(manifest.macs)} MACs after reparameterization.",
        "\n".join(f"- {description}" for description in network_descriptions),
        "## Metrics",
        f"Images: {split_sizes}. {escape_markdown(data.split_description)}",
        *_describe_validation(manifest, may_train_on_val),
        *_format_test_tables(manifest),
        "## Usage",
        "    automed predict BUNDLE images/",
        _describe_onnx_signature(manifest),
        escape_markdown(
            describe_decision_rule(manifest.classes, manifest.decision, manifest.positive)
        ),
        _describe_int8_model(manifest.int8),
        _describe_intensity_scaling(manifest.preprocessing),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _describe_model_type(manifest: Manifest) -> str:
    if manifest.family != ENSEMBLE_FAMILY:
        return f"A network of the family `{manifest.family}`"
    members = manifest.model["members"]
    assert isinstance(members, list)
    return f"An ensemble of {len(members)} networks" if len(members) > 1 else "A single network"


def _describe_validation(manifest: Manifest, may_train_on_val: bool) -> list[str]:
    metrics = ", ".join(
        f"{get_metric_title(name, len(manifest.classes))} {format_score(manifest.val, name)}"
        for name in Scores.model_fields
    )
    paragraphs = [
        f"Validation: {metrics}. These {manifest.val_images:,} images were used for model "
        "selection, so the validation metrics are optimistic."
    ]
    if may_train_on_val:
        paragraphs.append(
            "The validation metrics come from held-out predictions. The exported model may have "
            "been trained on the validation split, so evaluate it only on other images."
        )
    return paragraphs


def _describe_onnx_signature(manifest: Manifest) -> str:
    image_size, _, channel_count = manifest.preprocessing.shape
    color_mode = "grayscale" if channel_count == 1 else "RGB"
    return (
        f"`{ONNX_FILENAME}` also runs in any ONNX runtime. Its input `{INPUT_NAME}` is uint8 with "
        f"the shape (batch, {image_size}, {image_size}, {channel_count}): each image upright, in "
        f"{color_mode}, and resized without cropping to {image_size} x {image_size} with Pillow's "
        f"bilinear filter. Its output `{OUTPUT_NAME}` has one column per class, in this order: "
        f"{', '.join(map(escape_markdown, manifest.classes))}. "
        "The probabilities are calibrated on held-out images."
    )


def _describe_int8_model(result: QuantizationResult | None) -> str:
    if not (result and result.kept):
        return ""
    return (
        f"`{INT8_FILENAME}` is a quantized version of the model. Its latency was "
        f"{1000 * result.latency:.2f} ms per image (fp32: {1000 * result.fp32_latency:.2f} ms), "
        f"and its validation AUC {result.val_auc:.4f} (fp32: {result.fp32_val_auc:.4f}). "
        "The metrics above are those of the fp32 model."
    )


def _describe_intensity_scaling(preprocessing: Preprocessing) -> str:
    if preprocessing.window:
        low, high = preprocessing.window.bounds
        window_rule = "regardless of the window that it stores"
    elif preprocessing.value_range:
        low, high = preprocessing.value_range
        window_rule = "unless it stores its own window"
    else:
        return ""
    return (
        f"An image with more than 8 bits per channel is first scaled so that {low:g} maps to 0 and "
        f"{high:g} maps to 255. A grayscale DICOM image is scaled in the same way after its "
        f"modality transform, {window_rule}."
    )


def _format_test_tables(manifest: Manifest) -> list[str]:
    if not manifest.test:
        return ["This model has no test metrics: a run evaluates only its best model on test."]
    return [
        _format_table(*format_metric_rows(manifest.test, manifest.test_without_leaks)),
        _format_table(*format_class_rows(manifest.test)),
    ]


def _format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    all_rows = (header, ["---"] * len(header), *rows)
    return "\n".join(f"| {' | '.join(map(escape_markdown, row))} |" for row in all_rows)
