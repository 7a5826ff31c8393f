"""Detection of the CSV file that `predict --out` writes."""

import csv
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from automed.core.escaping import escape_csv_value
from automed.stats.metrics import predict_classes

_PROBABILITY_SUM_TOLERANCE = 1e-3


def is_predictions_table(path: Path, decision_weights: Sequence[float] | None) -> bool:
    """Return whether `path` is unedited output, without added columns or corrected labels.

    All labels must be the argmax of the probabilities, either without or with `decision_weights`.
    """
    try:
        with path.open(encoding="utf-8", errors="surrogateescape", newline="") as file:
            reader = csv.reader(file)
            header = next(reader, [])
            classes = [column.removeprefix("p_") for column in header[2:]]
            if not classes or header != ["path", "prediction", *(f"p_{name}" for name in classes)]:
                return False
            rows = list(reader)
        probabilities = np.array([row[2:] for row in rows], np.float32)
        probabilities = probabilities.reshape(len(rows), len(classes))
    except (csv.Error, ValueError):
        return False
    if not np.allclose(probabilities.sum(axis=1), 1, atol=_PROBABILITY_SUM_TOLERANCE):
        return False
    labels = [row[1] for row in rows]
    rules: list[Sequence[float] | None] = [None]
    if decision_weights and len(decision_weights) == len(classes):
        rules.append(decision_weights)
    escaped_classes = [escape_csv_value(name) for name in classes]
    return any(
        labels == [escaped_classes[index] for index in predict_classes(probabilities, rule)]
        for rule in rules
    )
