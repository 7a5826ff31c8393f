"""Scoring the selected model on the test split, and storing the run's result."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from automed.data.dataset import Dataset
from automed.run_store.local_run import RunWriter
from automed.run_store.schema import EnsembleRecord, RunRecord, RunResult
from automed.stats.bootstrap import GroupedPredictions
from automed.stats.intervals import evaluate_with_intervals
from automed.stats.metrics import Probabilities, Scores, compute_scores, predict_classes
from automed.stats.schema import Calibration
from automed.stats.thresholds import compute_min_positive_count
from automed.storage.atomic_files import retry_with_backoff, save_table, write_atomically
from automed.training.image_dataset import ImageDataset

_EXAMPLE_COUNT = 4  # of correct predictions, and again of incorrect predictions


@dataclass(frozen=True)
class SelectedModel:
    """A single network or an ensemble, chosen without the test split."""

    trial_id: int  # in an ensemble, the trial with the largest weight
    predict: Callable[[ImageDataset], Probabilities]  # calibrated
    val_rows: NDArray[np.int64]  # the dataset indices of the images that it was selected on
    val_probabilities: Probabilities
    decision: list[float] | None  # class weights of the decision rule
    calibration: Calibration | None = None
    ensemble: EnsembleRecord | None = None
    extra_epochs: float = 0  # of final fits


def get_next_evaluation_number(record: RunRecord) -> int:
    """Return the number, from 1, of the next model that the run scores on its test split."""
    return record.outcome.scoring + 1 if record.outcome else 1


def is_better_than_previous(record: RunRecord, val_scores: Scores) -> bool:
    """Return whether `val_scores` beat the run's previous model, if any. Log loss breaks ties."""
    if record.outcome is None:
        return True
    new, old = (
        (scores.get_objective_value(record.options.metric), -scores.log_loss)
        for scores in (val_scores, record.outcome.val)
    )
    return new > old


def keep_previous_result(run: RunWriter) -> RunResult:
    """Finish an extended run without scoring the test split again."""
    record = run.read_record()
    assert record.outcome
    record.notes.append(
        "The extension found no better model on validation, so the previous model is kept."
    )
    return _finish_run(run, record, record.outcome)


def score_model(
    run: RunWriter, dataset: Dataset, model: SelectedModel, test_images: ImageDataset
) -> RunResult:
    """Predict `test_images`, store the predictions and metrics, and finish the run."""
    test_rows, val_labels = test_images.rows, dataset.labels[model.val_rows]
    probabilities = model.predict(test_images)
    test = GroupedPredictions.from_arrays(
        test_images.labels, probabilities, model.decision, dataset.group_ids[test_rows]
    )
    parts = [(model.val_rows, model.val_probabilities), (test_rows, probabilities)]
    save_predictions = partial(_save_predictions, run, dataset, parts, model.decision)
    retry_with_backoff(save_predictions, run.predictions_file)
    retry_with_backoff(partial(_save_examples, run, test_images, test), run.examples_file)

    record = run.read_record()
    evaluate = partial(
        evaluate_with_intervals,
        classes=dataset.classes,
        positive=record.options.positive,
        has_patients=bool(record.data.group_column),
    )
    leak_free = np.flatnonzero(~dataset.leak_mask[test_rows])
    has_some_leaks = 0 < len(leak_free) < len(test_rows)
    result = RunResult(
        scoring=get_next_evaluation_number(record),
        trial=model.trial_id,
        blend=model.ensemble,
        calibration=model.calibration,
        decision=model.decision,
        extra_epochs=model.extra_epochs,
        val=compute_scores(val_labels, model.val_probabilities, model.decision),
        test=evaluate(test),
        test_without_leaks=evaluate(test.select_images(leak_free)) if has_some_leaks else None,
        seconds=0,
    )
    if record.outcome:
        record.replaced.append(record.outcome.val)
        record.notes.append(f"The run has now scored {result.scoring} models on its test split.")
    if sensitivity := record.options.sensitivity:
        count = sum(dataset.records[row].label == record.options.positive for row in model.val_rows)
        if count < (min_count := compute_min_positive_count(sensitivity)):
            record.notes.append(
                f"--sensitivity {sensitivity:g} takes {min_count} positive validation images, and "
                f"there are {count}. Expect about {count / (count + 1):.2f}."
            )
    return _finish_run(run, record, result)


def _finish_run(run: RunWriter, record: RunRecord, result: RunResult) -> RunResult:
    record.outcome = result.model_copy(update={"seconds": run.timer.create_heartbeat().seconds})
    record.stage = None
    run.save_record(record)
    run.delete_checkpoints("final")
    uses_final_weights = result.blend or result.extra_epochs
    for number in range(1, result.scoring + 2):
        if not (uses_final_weights and number == result.scoring):
            run.get_final_weights_file(number).unlink(missing_ok=True)
    return record.outcome


def _save_examples(run: RunWriter, images: ImageDataset, test: GroupedPredictions) -> None:
    """Store the most confident correct and incorrect predictions, alternating between classes."""
    predicted, indices = predict_classes(test.probabilities, test.decision), []
    by_confidence = np.argsort(
        -test.probabilities[np.arange(len(predicted)), predicted], kind="stable"
    )
    for is_correct in (True, False):
        pool = by_confidence[(predicted == test.labels)[by_confidence] == is_correct]
        labels = test.labels[pool]
        by_class = [pool[labels == label][:_EXAMPLE_COUNT] for label in dict.fromkeys(labels)]
        interleaved = [i for group in zip_longest(*by_class) for i in group if i is not None]
        indices += interleaved[:_EXAMPLE_COUNT]
    pixels = np.load(images.file, mmap_mode="r")[images.rows[indices]]
    with write_atomically(run.examples_file) as temporary_file, temporary_file.open("wb") as file:
        np.savez(file, places=indices, pixels=pixels)


def _save_predictions(
    run: RunWriter,
    dataset: Dataset,
    parts: list[tuple[NDArray[np.int64], Probabilities]],
    decision: list[float] | None,
) -> None:
    classes, records = dataset.classes, dataset.records
    header = ["image", "split", "label", "prediction", *(f"p_{name}" for name in classes)]
    table_rows = (
        [records[row].name, dataset.splits[row], records[row].label, classes[predicted], *values]
        for rows, probabilities in parts
        for row, predicted, values in zip(
            rows, predict_classes(probabilities, decision), probabilities, strict=True
        )
    )
    save_table(run.predictions_file, header, table_rows)
