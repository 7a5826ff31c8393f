"""A clustered Bayesian bootstrap that computes every metric for many resamples at once.

scikit-learn would need one call for each metric, class and resample. Here each metric is a function
of weighted counts, and the counts of all resamples are one sparse matrix product. Tests compare
the results with scikit-learn's.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from automed.core.config import Metric
from automed.stats.metrics import FALLBACK_METRIC, Probabilities, get_metric_sign, predict_classes

FloatArray = NDArray[np.float64]
# Values by metric name; the last axis indexes the resamples. A per-class metric has the key
# "class NAME", and its first axis indexes the classes.
MetricArrays = dict[str, FloatArray]

CALIBRATION_BIN_COUNT = 10
_MAX_WEIGHTS_PER_CHUNK = 10_000_000  # groups times resamples; limits memory use
# Each macro-averaged metric, with the per-class metric that it averages.
MACRO_METRICS = {
    "balanced_accuracy": "sensitivity",
    "f1": "f1",
    "auc": "auc",
    "average_precision": "average_precision",
}


@dataclass(frozen=True)
class WeightedAggregator:
    """Sums per-image values, weighting each image by its group's weight in each resample.

    Attributes:
        group_ids: Each image's row in `weights`.
        weights: Shape (groups, resamples).
    """

    group_ids: NDArray[np.int64]
    weights: FloatArray

    def sum_by_key(
        self, keys: NDArray[np.int64], key_count: int, values: NDArray[np.generic] | None = None
    ) -> FloatArray:
        """Return sums of `values` (default: ones) by key, with shape (key_count, resamples)."""
        float_values = np.ones(len(keys)) if values is None else values.astype(np.float64)
        nonzero = np.flatnonzero(float_values)
        sums_by_group = csr_array(
            (float_values[nonzero], (keys[nonzero], self.group_ids[nonzero])),
            (key_count, len(self.weights)),
        )
        sums: FloatArray = sums_by_group @ self.weights
        return sums

    def sum_values(self, values: NDArray[np.generic]) -> FloatArray:
        """Return the sum of `values` over all images, with shape (resamples,)."""
        sums: FloatArray = self.sum_by_key(np.zeros(len(values), np.int64), 1, values)[0]
        return sums


@dataclass(frozen=True)
class GroupedPredictions:
    """A model's predictions for images that are resampled in groups, such as patients.

    Attributes:
        labels: Each image's true class index.
        probabilities: Shape (images, classes).
        decision: The `decision_weights` of `predict_classes`.
        group_ids: Each image's group. The ids are consecutive and start at 0.
    """

    labels: NDArray[np.int64]
    probabilities: Probabilities
    decision: Sequence[float] | None
    group_ids: NDArray[np.int64]

    @classmethod
    def from_arrays(
        cls,
        labels: NDArray[np.int64],
        probabilities: Probabilities,
        decision: Sequence[float] | None = None,
        group_ids: Sequence[Hashable] | NDArray[np.int64] | None = None,
    ) -> "GroupedPredictions":
        """Renumber arbitrary `group_ids`. Without them, each image is its own group."""
        keys = np.arange(len(labels)) if group_ids is None else np.asarray(group_ids)
        return cls(labels, probabilities, decision, np.unique(keys, return_inverse=True)[1])

    @property
    def group_count(self) -> int:
        """The number of groups."""
        return int(self.group_ids.max()) + 1

    @property
    def min_class_group_count(self) -> int:
        """The number of groups in the rarest class that occurs."""
        return min(
            len(np.unique(self.group_ids[self.labels == label])) for label in np.unique(self.labels)
        )

    def select_images(self, indices: NDArray[np.int64]) -> "GroupedPredictions":
        """Return the predictions for the images at `indices`."""
        return self.from_arrays(
            self.labels[indices],
            self.probabilities[indices],
            self.decision,
            self.group_ids[indices],
        )

    def compute_metrics(self) -> MetricArrays:
        """Return the observed metrics. The arrays have no resample axis."""
        metrics = self.compute_weighted_metrics(np.ones((self.group_count, 1)))
        return {name: values[..., 0] for name, values in metrics.items()}

    def bootstrap_metrics(
        self, resample_count: int, seed: int = 0, prior_seed: int | None = None
    ) -> MetricArrays:
        """Return the metrics of `resample_count` resamples.

        Equal `group_ids` and `seed` give equal resamples, so two models' results are paired.

        With `prior_seed`, each class also gets half a correct and half an incorrect pseudo-image
        (Jeffreys' prior). Without the prior, a rare class that has no errors would have none in any
        resample.
        """
        prior_rng = np.random.default_rng([1, prior_seed or 0])
        chunks = []
        for weights in _sample_weight_chunks(self.group_count, resample_count, seed):
            prior_shape = 2 * len(np.unique(self.labels)), weights.shape[1]
            prior_weights = None if prior_seed is None else prior_rng.gamma(0.5, 1, prior_shape)
            chunks.append(self.compute_weighted_metrics(weights, prior_weights))
        return {
            name: np.concatenate([chunk[name] for chunk in chunks], axis=-1) for name in chunks[0]
        }

    def compute_weighted_metrics(
        self, weights: FloatArray, prior_weights: FloatArray | None = None
    ) -> MetricArrays:
        """Return every metric under each column of `weights`.

        Args:
            weights: Shape (groups, resamples).
            prior_weights: The weights of the pseudo-images that `bootstrap_metrics` describes.
                Shape (2 * classes that occur, resamples).
        """
        aggregator = WeightedAggregator(self.group_ids, weights)
        predicted = predict_classes(self.probabilities, self.decision)
        metrics = self._compute_probability_metrics(aggregator)
        total_weight = aggregator.sum_values(np.ones(len(predicted)))
        metrics["accuracy"] = aggregator.sum_values(predicted == self.labels) / total_weight
        if prior_weights is None:
            return metrics | self._compute_class_metrics(aggregator, predicted)
        extended, pseudo_predicted = self._append_pseudo_images()
        return metrics | extended._compute_class_metrics(
            WeightedAggregator(extended.group_ids, np.concatenate([weights, prior_weights])),
            np.append(predicted, pseudo_predicted),
        )

    def _append_pseudo_images(self) -> tuple["GroupedPredictions", NDArray[np.int64]]:
        """Return a copy with two more images for each class, and their predicted classes.

        One image has the class's mean probabilities, and the other has another class's.
        """
        present = np.unique(self.labels)
        means = np.array(
            [self.probabilities[self.labels == label].mean(axis=0) for label in present]
        )
        incorrect = np.roll(present, 1) if len(present) > 1 else (present + 1) % means.shape[1]
        extended = GroupedPredictions(
            np.concatenate([self.labels, present, present]),
            np.concatenate([self.probabilities, means, np.roll(means, 1, axis=0)]),
            self.decision,
            np.append(self.group_ids, self.group_count + np.arange(2 * len(present))),
        )
        return extended, np.append(present, incorrect)

    @np.errstate(divide="ignore", invalid="ignore")
    def _compute_class_metrics(
        self, aggregator: WeightedAggregator, predicted: NDArray[np.int64]
    ) -> MetricArrays:
        """Return the per-class metrics, their macro averages, and the Matthews correlation."""
        class_count = self.probabilities.shape[1]
        true_counts = aggregator.sum_by_key(self.labels, class_count)
        predicted_counts = aggregator.sum_by_key(predicted, class_count)
        true_positives = aggregator.sum_by_key(self.labels, class_count, predicted == self.labels)
        false_positives = predicted_counts - true_positives
        total = true_counts.sum(axis=0)
        areas = np.array(
            [self._compute_curve_areas(aggregator, label) for label in range(class_count)]
        )
        class_metrics = {
            "sensitivity": true_positives / true_counts,
            "specificity": np.clip(1 - false_positives / (total - true_counts), 0, 1),
            "precision": true_positives / predicted_counts,
            "f1": 2 * true_positives / (true_counts + predicted_counts),
            "auc": areas[:, 0],
            "average_precision": areas[:, 1],
        }
        present = np.unique(self.labels)
        metrics = {
            name: class_metrics[class_metric][present].mean(axis=0)
            for name, class_metric in MACRO_METRICS.items()
        }
        true_variance = total**2 - np.square(true_counts).sum(axis=0)
        predicted_variance = total**2 - np.square(predicted_counts).sum(axis=0)
        variance_product = true_variance * predicted_variance
        chance_agreement = (true_counts * predicted_counts).sum(axis=0)
        covariance = true_positives.sum(axis=0) * total - chance_agreement
        metrics["mcc"] = np.where(variance_product > 0, covariance / np.sqrt(variance_product), 0)
        return metrics | {f"class {name}": values for name, values in class_metrics.items()}

    def _compute_curve_areas(
        self, aggregator: WeightedAggregator, label: int
    ) -> tuple[FloatArray, FloatArray]:
        """Return the one-vs-rest ROC AUC and average precision of the class `label`."""
        scores, is_positive = self.probabilities[:, label], self.labels == label
        thresholds = np.unique(scores[is_positive])
        # Bin 2k + 1 holds the scores equal to thresholds[k], and bin 2k holds those just below it.
        bins = np.searchsorted(thresholds, scores, "left")
        bins += np.searchsorted(thresholds, scores, "right")
        bin_count = 2 * len(thresholds) + 1
        positives = aggregator.sum_by_key(bins, bin_count, is_positive)[1::2]
        negatives = aggregator.sum_by_key(bins, bin_count, ~is_positive)
        negatives_below, negatives_tied = negatives.cumsum(axis=0)[:-1:2], negatives[1::2]
        positive_total, negative_total = positives.sum(axis=0), negatives.sum(axis=0)
        concordant_pairs = (positives * (negatives_below + negatives_tied / 2)).sum(axis=0)
        true_positives = positives[::-1].cumsum(axis=0)[::-1]
        precision = true_positives / (true_positives + negative_total - negatives_below)
        return (
            concordant_pairs / (positive_total * negative_total),
            (positives * precision).sum(axis=0) / positive_total,
        )

    def _compute_probability_metrics(self, aggregator: WeightedAggregator) -> MetricArrays:
        """Return the metrics that are sums over the images' probabilities."""
        probabilities = self.probabilities.astype(np.float64)
        image_count, class_count = probabilities.shape
        total = aggregator.sum_values(np.ones(image_count))
        true_probability = probabilities[np.arange(image_count), self.labels]
        epsilon = np.finfo(self.probabilities.dtype).eps
        losses = -np.log(true_probability.clip(epsilon, 1 - epsilon))
        squared_errors = np.square(probabilities).sum(axis=1) - 2 * true_probability + 1
        if class_count == 2:  # the binary Brier score counts one class's error
            squared_errors /= 2
        confidence = probabilities.max(axis=1)
        residuals = (probabilities.argmax(axis=1) == self.labels) - confidence
        bins = compute_confidence_bins(confidence)
        bin_residuals = aggregator.sum_by_key(bins, CALIBRATION_BIN_COUNT, residuals) / total
        metrics = {
            "log_loss": aggregator.sum_values(losses) / total,
            "brier": aggregator.sum_values(squared_errors) / total,
            "calibration_error": np.abs(bin_residuals).sum(axis=0),
            "calibration residuals": bin_residuals,
        }
        if class_count > 3:
            top_classes = np.argsort(probabilities, axis=1, kind="stable")[:, -3:]
            is_in_top = (top_classes == self.labels[:, None]).any(axis=1)
            metrics["top3_accuracy"] = aggregator.sum_values(is_in_top) / total
        return metrics


def get_objective_values(metrics: MetricArrays, metric: Metric) -> FloatArray:
    """Return `Scores.get_objective_value` for each resample in `metrics`."""
    if np.isnan(metrics[metric]).any():
        metric = FALLBACK_METRIC
    return get_metric_sign(metric) * metrics[metric]


def compute_confidence_bins(confidence: NDArray[np.floating]) -> NDArray[np.int64]:
    """Return each value's index among `CALIBRATION_BIN_COUNT` equal-width bins over [0, 1]."""
    bins = np.minimum(confidence * CALIBRATION_BIN_COUNT, CALIBRATION_BIN_COUNT - 1)
    return np.asarray(bins, np.int64)


def _sample_weight_chunks(group_count: int, resample_count: int, seed: int) -> Iterator[FloatArray]:
    """Yield weights for Rubin's Bayesian bootstrap, whose resamples never omit a rare class."""
    rng = np.random.default_rng(seed)
    chunk_size = max(1, _MAX_WEIGHTS_PER_CHUNK // group_count)
    for start in range(0, resample_count, chunk_size):
        yield rng.standard_exponential((group_count, min(chunk_size, resample_count - start)))
