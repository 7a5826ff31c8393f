"""A run's stored predictions for its test images."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from automed.core.escaping import escape_csv_value
from automed.run_store.local_run import RunDirectory
from automed.run_store.schema import RunRecord
from automed.stats.metrics import Probabilities, predict_classes


@dataclass(frozen=True)
class TestPredictions:
    """The labels and predictions of the test split, with one entry per image."""

    image_names: list[str]
    labels: NDArray[np.int64]  # class indices
    probabilities: Probabilities  # (images, classes)
    predicted_labels: NDArray[np.int64]  # under the run's decision rule

    @classmethod
    def from_run(cls, run: RunDirectory, record: RunRecord) -> "TestPredictions":
        """Read the predictions file of a run that has a test result."""
        assert record.outcome
        rows = [row for row in run.read_table(run.predictions_file) if row["split"] == "test"]
        class_indices = {
            escape_csv_value(name): index for index, name in enumerate(record.data.classes)
        }
        columns = [f"p_{name}" for name in record.data.classes]
        probabilities = np.array([[row[column] for column in columns] for row in rows], np.float32)
        return cls(
            [row["image"] for row in rows],
            np.array([class_indices[row["label"]] for row in rows]),
            probabilities,
            predict_classes(probabilities, record.outcome.decision),
        )
