"""Building and publishing one bundle."""

import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import torch

from automed import bundle
from automed.core.console import logger
from automed.core.units import format_count
from automed.core.versions import get_package_versions
from automed.exporting.model_card import render_model_card
from automed.exporting.onnx_export import check_onnx_parity, export_onnx, has_external_data
from automed.exporting.quantization import QuantizationData, quantize_model
from automed.exporting.target_selection import ExportTarget
from automed.models.backbones import get_pretrained_config
from automed.models.complexity import measure_complexity
from automed.models.ensemble import ENSEMBLE_FAMILY, Model, build_model, list_networks
from automed.models.network import Network
from automed.models.reparameterize import reparameterize
from automed.reporting.run_properties import may_have_trained_on_val
from automed.reporting.terminal_tables import describe_params
from automed.run_store.local_run import RunDirectory


def export_trial(
    run: RunDirectory, target: ExportTarget, quantization_data: QuantizationData | None
) -> bundle.Manifest:
    """Export the trial or ensemble of `target`, and publish the bundle at its destination.

    With `quantization_data`, the bundle also gets an int8 model if `quantize_model` keeps it.
    Raises `ExportError`, and publishes nothing, if the ONNX model fails the parity check.
    """
    record, trial, ensemble = run.read_record(), target.trial, target.ensemble
    result = record.outcome
    if result and (result.trial, result.blend) != (trial.trial, ensemble):
        result = None  # its test metrics and postprocessing belong to another model
    classes = list(record.data.classes)
    check_pixels = np.load(run.fetch_file(run.check_images_file))
    model_name = "the best model" if ensemble else f"trial {trial.trial}"
    logger.info(f"Exporting {model_name} of {run.name}, trained on {record.data.display_name}")

    if ensemble and result:
        family, settings = ENSEMBLE_FAMILY, ensemble.model_dump(include={"members", "folds"})
        weights_file = run.get_final_weights_file(result.scoring)
    else:
        family, settings = record.family, trial.model
        weights_file = run.get_weights_file(record, trial)
    trained_model = build_model(family, settings, len(classes), trial.resolution)
    trained_model.load_weights(run.fetch_file(weights_file)).eval()
    postprocessing = result or trial.tuned
    if postprocessing and postprocessing.calibration and isinstance(trained_model, Network):
        trained_model.temperature /= postprocessing.calibration.scale
        trained_model.shift.copy_(torch.tensor(postprocessing.calibration.bias))
    decision_weights = postprocessing.decision if postprocessing else None
    may_train_on_val = may_have_trained_on_val(record)
    fused_model = reparameterize(trained_model)
    complexity = measure_complexity(fused_model, torch.from_numpy(check_pixels[:1]))

    with tempfile.TemporaryDirectory() as temporary_directory:
        staging_directory = Path(temporary_directory)
        onnx_file = staging_directory / bundle.ONNX_FILENAME
        check_graph = partial(check_onnx_parity, trained_model, pixels=check_pixels)
        max_difference = export_onnx(
            fused_model, record.preprocessing.shape, classes, onnx_file, check_graph
        )
        external_data = has_external_data(onnx_file)
        logger.info(
            f"Reparameterized to {format_count(complexity.parameter_count)} parameters. "
            f"ONNX Runtime agrees within {max_difference:.1e} on {len(check_pixels)} validation "
            "images."
        )
        quantization_result = None
        if quantization_data:
            int8_file = staging_directory / bundle.INT8_FILENAME
            quantization_result = quantize_model(
                onnx_file, int8_file, quantization_data, may_train_on_val, decision_weights
            )
        # Of a trial with several fits, the first fit's weights are the ones that are exported.
        validation = trial.fits[0] if trial.fits else trial.history[-1]
        val_image_count = record.data.splits["val"] if result else record.search_val_images
        manifest = bundle.Manifest(
            # The lowest version that describes the bundle, so that older releases can read it.
            format_version=5 if external_data else 4,
            external_data=external_data,
            classes=classes,
            preprocessing=record.preprocessing,
            decision=decision_weights,
            positive=record.options.positive,
            family=family,
            model=settings,
            recipe=trial.recipe,
            epochs=validation.epochs + (result.extra_epochs if result else 0),
            resolution=trained_model.resolution,
            parameters=complexity.parameter_count,
            macs=complexity.macs,
            run=run.name,
            trial=trial.trial,
            synthetic_data=record.data.synthetic,
            val=postprocessing.val if postprocessing else validation.scores,
            val_images=ensemble.held_out_images if ensemble else val_image_count,
            test=result.test if result else None,
            test_without_leaks=result.test_without_leaks if result else None,
            onnx_max_difference=max_difference,
            int8=quantization_result,
            versions=get_package_versions("onnx", "onnxruntime"),
        )
        fused_model.save_weights(staging_directory / bundle.WEIGHTS_FILENAME)
        model_card = render_model_card(
            manifest, record.data, _describe_networks(trained_model), may_train_on_val
        )
        (staging_directory / bundle.MODEL_CARD_FILENAME).write_text(model_card, encoding="utf-8")
        bundle.publish_bundle(staging_directory, manifest, target.destination)
    return manifest


def _describe_networks(model: Model) -> list[str]:
    """Return one line of Markdown for each distinct architecture in `model`."""
    network_counts = Counter(map(_describe_network, list_networks(model)))
    return [
        f"{count} networks of {description}" if count > 1 else description
        for description, count in network_counts.items()
    ]


def _describe_network(network: Network) -> str:
    config = network.config
    settings = {key: value for key, value in config if key not in config.unused()}
    architecture = f"`{describe_params(settings)}` at {network.resolution} px"
    if not (config.pretrained and config.backbone_name and network.has_backbone):
        return f"{architecture}. Trained from scratch."
    weights_license = (
        get_pretrained_config(config.backbone_name).license or "see its page on huggingface.co"
    )
    method = "A linear probe on" if config.is_probe else "Fine-tuned from"
    return f"{architecture}. {method} timm's `{config.backbone_name}` (license: {weights_license})."
