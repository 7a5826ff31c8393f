"""Computes the metrics of one or two bundles on a source, overall and by subgroup."""

from collections.abc import Sequence
from functools import partial
from os import PathLike

import numpy as np
from numpy.typing import NDArray

from automed.bundle.predictor import Predictor
from automed.core.console import logger
from automed.core.errors import InputError
from automed.data.classes import normalize_text, resolve_class_name
from automed.data.dataset import Dataset
from automed.data.options import SourceOptions
from automed.evaluation.external_dataset import (
    collect_overlap_warnings,
    map_labels_to_model,
    read_external_dataset,
)
from automed.evaluation.result import BundleScores, ExternalEvaluation
from automed.run_store.store import RunStore
from automed.stats.bootstrap import GroupedPredictions
from automed.stats.intervals import evaluate_with_intervals
from automed.stats.paired_comparison import compute_paired_differences

_MAX_SUBGROUP_COUNT = 30  # for each `--by` column

_Subgroups = dict[str, dict[str, NDArray[np.int64]]]  # image indices by column name, then by value


def evaluate_bundles(
    bundles: Sequence[str | PathLike[str]],
    source: str | PathLike[str],
    options: SourceOptions,
    positive_class: str | None,
    store: RunStore,
) -> ExternalEvaluation:
    """Evaluate `bundles` on the test split of `source`, or on all its images if it has none.

    Args:
        bundles: The location of one bundle, or of two for a paired comparison.
        source: Any source that `read_source` accepts.
        options: How to read `source`. `options.by` names the subgroup columns.
        positive_class: Overrides the disease class in each bundle's manifest.
        store: Is searched for each bundle's run, to check for overlap with its training data.
    """
    if options.window:
        raise InputError("--window: a bundle has its own preprocessing. Remove the option.")
    predictors = [Predictor(bundle) for bundle in bundles]
    positive_classes = [
        resolve_class_name(positive_class or predictor.manifest.positive, predictor.classes)
        for predictor in predictors
    ]
    dataset, is_test_split = read_external_dataset(source, options)
    labels = [map_labels_to_model(predictor.manifest, dataset) for predictor in predictors]
    subgroups = _find_subgroups(dataset)
    warnings = _collect_warnings(predictors, dataset, store)
    for warning in warnings:
        logger.warning(warning)

    images = [record.image for record in dataset.records]
    group_ids, has_patients = dataset.group_ids, bool(dataset.summary.group_column)
    scores, all_predictions = [], []
    for bundle, predictor, model_labels, positive in zip(
        bundles, predictors, labels, positive_classes, strict=True
    ):
        probabilities = predictor.predict(images).probabilities
        predictions = GroupedPredictions.from_arrays(
            model_labels, probabilities, predictor.manifest.decision, group_ids
        )
        evaluate = partial(
            evaluate_with_intervals,
            classes=predictor.classes,
            positive=positive,
            has_patients=has_patients,
        )
        by_subgroup = {
            column_name: {
                value: evaluate(predictions.select_images(indices))
                for value, indices in indices_by_value.items()
            }
            for column_name, indices_by_value in subgroups.items()
        }
        scores.append(BundleScores(bundle=str(bundle), test=evaluate(predictions), by=by_subgroup))
        all_predictions.append(predictions)
    is_comparison = len(bundles) > 1
    return ExternalEvaluation(
        source=dataset.summary.display_name,
        split="test" if is_test_split else "all",
        warnings=warnings,
        **dict(scores[0]),
        second=scores[1] if is_comparison else None,
        comparison=compute_paired_differences(*all_predictions) if is_comparison else None,
    )


def _collect_warnings(
    predictors: Sequence[Predictor], dataset: Dataset, store: RunStore
) -> list[str]:
    warnings = []
    for predictor in predictors:
        warnings += collect_overlap_warnings(predictor.manifest, dataset, store)
    if dataset.invalid_images:
        warnings.append(f"Skipped {len(dataset.invalid_images):,} images that cannot be used.")
    return list(dict.fromkeys(warnings))  # two bundles of one run give the same warnings


def _find_subgroups(dataset: Dataset) -> _Subgroups:
    """Group the images by each `--by` column. Equivalent values take their first spelling."""
    subgroups = {}
    for column_index, column_name in enumerate(dataset.summary.reading.by):
        values = [record.attributes[column_index] or "(blank)" for record in dataset.records]
        spellings = {normalize_text(value): value for value in reversed(values)}
        if len(spellings) > _MAX_SUBGROUP_COUNT:
            raise InputError(
                f"--by {column_name}: the column has {len(spellings):,} values. Add a column that "
                f"bins them into at most {_MAX_SUBGROUP_COUNT} groups."
            )
        keys = np.array([normalize_text(value) for value in values])
        subgroups[column_name] = {
            spellings[key]: np.flatnonzero(keys == key) for key in sorted(spellings)
        }
    return subgroups
