"""The metrics that a search can optimize, and their values as scikit-learn computes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from automed.core.config import Metric

Probabilities = NDArray[np.float32]  # (images, classes); each row sums to 1
Interval = tuple[float, float]  # lower and upper bound


@dataclass(frozen=True)
class MetricSpec:
    """The properties of a metric that can be the objective of a search.

    Attributes:
        higher_is_better: The direction of optimization.
        uses_predicted_class: The metric depends on the predicted classes, not on the
            probabilities, so decision weights can be fitted for it.
        is_macro_average: The metric gives every class the same weight, whatever its size.
    """

    higher_is_better: bool
    uses_predicted_class: bool
    is_macro_average: bool


METRIC_SPECS: Mapping[Metric, MetricSpec] = {
    "auc": MetricSpec(higher_is_better=True, uses_predicted_class=False, is_macro_average=True),
    "accuracy": MetricSpec(
        higher_is_better=True, uses_predicted_class=True, is_macro_average=False
    ),
    "balanced_accuracy": MetricSpec(
        higher_is_better=True, uses_predicted_class=True, is_macro_average=True
    ),
    "f1": MetricSpec(higher_is_better=True, uses_predicted_class=True, is_macro_average=True),
    "log_loss": MetricSpec(
        higher_is_better=False, uses_predicted_class=False, is_macro_average=False
    ),
}
# Replaces an objective that is undefined, such as the AUC of a split that has one class.
FALLBACK_METRIC: Metric = "log_loss"


def get_metric_sign(metric: Metric) -> int:
    """Return 1 if higher values of `metric` are better, and -1 if lower values are."""
    return 1 if METRIC_SPECS[metric].higher_is_better else -1


class Scores(BaseModel, frozen=True):
    """The value of each metric in `METRIC_SPECS`.

    `auc`, `balanced_accuracy` and `f1` are unweighted means over the classes that occur.
    """

    auc: float | None  # None unless at least two classes occur
    accuracy: float
    balanced_accuracy: float
    f1: float
    log_loss: float

    def get_objective_value(self, metric: Metric) -> float:
        """Return `metric`, or `FALLBACK_METRIC` if it is None, signed so that higher is better."""
        if getattr(self, metric) is None:
            metric = FALLBACK_METRIC
        value: float = getattr(self, metric)
        return get_metric_sign(metric) * value


class ClassScores(BaseModel, frozen=True):
    """One class's metrics. An undefined metric, such as the recall of an absent class, is None."""

    images: int
    precision: float | None
    recall: float | None
    f1: float | None
    auc: float | None
    sensitivity: float | None = None  # equal to recall
    specificity: float | None = None
    average_precision: float | None = None
    intervals: dict[str, Interval] = {}  # 95% CI by metric name


class Evaluation(Scores, frozen=True):
    """All metrics of one split. `evaluate_with_intervals` sets the fields that have defaults."""

    images: int
    per_class: dict[str, ClassScores]
    confusion_matrix: list[list[int]]  # one row for each true class

    average_precision: float | None = None
    mcc: float | None = None
    top3_accuracy: float | None = None  # only with more than three classes
    brier: float | None = None
    calibration_error: float | None = None
    positive: str | None = None  # the class that `sensitivity` and `specificity` refer to
    sensitivity: float | None = None
    specificity: float | None = None
    intervals: dict[str, Interval] = {}  # 95% CI by metric name
    baseline: dict[str, float] = {}  # the metrics of the majority-class baseline
    patients: int | None = None  # the number of resampled patients, if patient ids are known
    by_patient: "Evaluation | None" = None


def predict_classes(
    probabilities: Probabilities, decision_weights: Sequence[float] | None
) -> NDArray[np.int64]:
    """Return each image's class index: the argmax of `probabilities * decision_weights`."""
    weighted = probabilities * np.array(decision_weights or 1)
    class_indices: NDArray[np.int64] = weighted.argmax(axis=1)
    return class_indices


def compute_evaluation(
    labels: NDArray[np.int64],
    probabilities: Probabilities,
    classes: Sequence[str],
    decision_weights: Sequence[float] | None = None,
) -> Evaluation:
    """Return overall and per-class metrics without confidence intervals.

    Args:
        labels: Each image's true class, as an index into `classes`.
        probabilities: Shape (images, classes).
        classes: Class names, in the order of the columns of `probabilities`.
        decision_weights: See `predict_classes`.
    """
    from sklearn import metrics  # slow to import, and not needed to read stored metrics

    class_indices = np.arange(len(classes))
    predicted = predict_classes(probabilities, decision_weights)
    precision, recall, f1, image_counts = metrics.precision_recall_fscore_support(
        labels, predicted, labels=class_indices, average=None, zero_division=np.nan
    )
    is_present = image_counts > 0
    auc = np.full(len(classes), np.nan)
    for index in class_indices[is_present & (image_counts < len(labels))]:
        auc[index] = metrics.roc_auc_score(labels == index, probabilities[:, index])
    return Evaluation(
        auc=_convert_nan_to_none(auc[is_present].mean()),
        accuracy=metrics.accuracy_score(labels, predicted),
        balanced_accuracy=recall[is_present].mean(),
        f1=f1[is_present].mean(),
        log_loss=metrics.log_loss(labels, probabilities, labels=class_indices),
        images=len(labels),
        per_class={
            name: ClassScores(
                images=image_counts[index],
                precision=_convert_nan_to_none(precision[index]),
                recall=_convert_nan_to_none(recall[index]),
                f1=_convert_nan_to_none(f1[index]),
                auc=_convert_nan_to_none(auc[index]),
            )
            for index, name in enumerate(classes)
        },
        confusion_matrix=metrics.confusion_matrix(labels, predicted, labels=class_indices).tolist(),
    )


def compute_scores(
    labels: NDArray[np.int64],
    probabilities: Probabilities,
    decision_weights: Sequence[float] | None = None,
) -> Scores:
    """Return the `Scores` fields of `compute_evaluation`, which describes the parameters."""
    classes = [str(index) for index in range(probabilities.shape[1])]
    evaluation = compute_evaluation(labels, probabilities, classes, decision_weights)
    return Scores.model_validate(evaluation.model_dump())


def _convert_nan_to_none(value: float) -> float | None:
    return None if np.isnan(value) else float(value)
