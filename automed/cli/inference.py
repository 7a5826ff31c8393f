"""The commands that export, run and evaluate models."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

import automed
from automed.cli.options import (
    DATA_OPTION,
    GroupOption,
    GroupPatternOption,
    ImageColumnOption,
    ImagesOption,
    JsonOption,
    LabelOption,
    OverwriteOption,
    PositiveOption,
    SkipBadOption,
    StorageOption,
    get_source_keywords,
    print_result,
)

_BUNDLE_HELP = "The bundle's directory or s3:// prefix."


def export(
    trial: Annotated[str, Argument(help="best, or a trial id.")] = "best",
    run: Annotated[
        str | None, Option(metavar="NAME", help="Run name. [default: the newest run]")
    ] = None,
    to: Annotated[
        str | None,
        Option(metavar="DIR|s3://..", help="Bundle location. [default: in the run directory]"),
    ] = None,
    top: Annotated[
        int | None, Option(metavar="K", help="Export the K best trials to subdirectories of --to.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing bundle.")] = False,
    int8: Annotated[
        bool, Option("--int8", help="Add an int8 model, if it is faster and about as accurate.")
    ] = False,
    storage: StorageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Reparameterize a model and export it as a bundle."""
    exported = automed.export(
        trial, run=run, to=to, top=top, overwrite=overwrite, int8=int8, storage=storage
    )
    manifest_fields = {"trial", "parameters", "macs", "onnx_max_difference", "int8"}
    bundles = [
        {"location": location, **manifest.model_dump(include=manifest_fields)}
        for location, manifest in exported
    ]
    document = {"run": exported[0].manifest.run, "bundles": bundles}
    print_result(as_json, document, "\n".join(result.location for result in exported))


def predict(
    bundle: Annotated[str, Argument(help=_BUNDLE_HELP)],
    paths: Annotated[list[str], Argument(help="Image files, or directories of images.")],
    out: Annotated[
        Path | None, Option(metavar="FILE.csv", help="Output file. [default: stdout]")
    ] = None,
    overwrite: OverwriteOption = False,
    int8: Annotated[bool, Option("--int8", help="Use the bundle's int8 model.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Classify images with a bundle."""
    from automed.cli.predictions_table import is_predictions_table
    from automed.core.console import logger
    from automed.storage.atomic_files import check_replaceable, save_table, validate_output_path

    out = out and validate_output_path(out, ".csv")
    model = automed.load(bundle, int8=int8)
    if out and not overwrite:
        check_replaceable(out, lambda file: is_predictions_table(file, model.manifest.decision))
    if model.manifest.synthetic_data:
        logger.info("This model was trained on synthetic demo images.")
    predictions = model.predict(paths)
    if out:
        save_table(out, predictions.columns, predictions.iterate_rows())
        logger.info(f"Wrote {len(predictions):,} predictions to {out}")
    if as_json:
        print_result(
            as_json, {"classes": predictions.classes, "predictions": predictions.to_records()}, ""
        )
    elif not out:
        predictions.write_csv(sys.stdout)


def evaluate(
    context: Context,
    bundle: Annotated[str, Argument(help=_BUNDLE_HELP)],
    data: Annotated[str, DATA_OPTION],
    second: Annotated[str | None, Argument(help="Second bundle, for a paired comparison.")] = None,
    by: Annotated[
        list[str] | None,
        Option(metavar="COL", help="Also evaluate each subgroup of this column. Repeatable."),
    ] = None,
    positive: PositiveOption = None,
    images: ImagesOption = None,
    image_column: ImageColumnOption = None,
    label: LabelOption = None,
    group: GroupOption = None,
    group_pattern: GroupPatternOption = None,
    skip_bad: SkipBadOption = False,
    storage: StorageOption = None,
    as_json: JsonOption = False,
) -> None:
    """Evaluate a bundle on external data, or compare two bundles."""
    evaluation = automed.evaluate(
        bundle,
        data,
        second=second,
        by=by or (),
        positive=positive,
        storage=storage,
        **get_source_keywords(context),
    )
    print_result(as_json, evaluation.model_dump(mode="json"), evaluation.render_tables())
