"""A draft of a paper's methods paragraph, generated from a finished run."""

from collections import Counter
from collections.abc import Sequence

from automed.reporting.result_formatting import describe_decision_rule, get_metric_title
from automed.reporting.terminal_tables import describe_params
from automed.run_store.schema import EnsembleRecord, RunRecord, RunResult, TrialRecord


def format_methods_paragraph(
    record: RunRecord, result: RunResult, trials: Sequence[TrialRecord]
) -> str:
    """Describe the data, the search, the selected model and its evaluation, in plain text."""
    sentences = [*_describe_data(record), _describe_search(record, result, trials)]
    if result.blend:
        sentences += _describe_ensemble(result.blend, trials)
    else:
        sentences += _describe_single_model(record, result, trials)
    sentences += _describe_evaluation(record, result)
    return " ".join(filter(None, sentences))


def _describe_data(record: RunRecord) -> list[str]:
    data, preprocessing = record.data, record.preprocessing
    image_type = "synthetic images" if data.synthetic else "images"
    class_sizes = ", ".join(f"{name} {count:,}" for name, count in data.classes.items())
    groups = f", in {data.groups:,} groups by {data.group_column}" if data.group_column else ""
    color_mode = "grayscale" if preprocessing.channels == 1 else "RGB"
    bounds = preprocessing.window.bounds if preprocessing.window else preprocessing.value_range
    source_range = f" (from the range {bounds[0]:g} to {bounds[1]:g})" if bounds else ""
    return [
        f"We used {sum(data.classes.values()):,} {image_type} of {len(data.classes)} classes "
        f"({class_sizes}){groups}.",
        "The images were split into {train:,} for training, {val:,} for validation and {test:,} "
        "for testing.".format(**data.splits),
        data.split_description,
        f"Images were converted to 8-bit {color_mode}{source_range} and resized without cropping "
        f"to {preprocessing.size} x {preprocessing.size} px.",
    ]


def _describe_search(record: RunRecord, result: RunResult, trials: Sequence[TrialRecord]) -> str:
    options = record.options
    fold_count = result.blend.folds if result.blend else options.folds
    repetitions = []
    if options.repeats > 1:
        repetitions.append(f"{options.repeats} seeds")
    if fold_count:
        repetitions.append(f"{fold_count} folds")
    fits = f", each on {' and '.join(repetitions)}" if repetitions else ""
    subject = f"{len(trials)} configurations were" if len(trials) > 1 else "one configuration was"
    state_counts = Counter(trial.state for trial in trials)
    unfinished = f", {state_counts['running']} had not finished" if state_counts["running"] else ""
    software = ", ".join(f"{name} {version}" for name, version in record.versions.items())
    return (
        f"From the search space {record.space}, {subject} trained with seed {options.seed}{fits}: "
        f"{state_counts['complete']} completed, {state_counts['pruned']} were pruned by "
        f"successive halving{unfinished} and {state_counts['failed']} failed ({software})."
    )


def _describe_ensemble(ensemble: EnsembleRecord, trials: Sequence[TrialRecord]) -> list[str]:
    members = "; ".join(
        describe_params(trial.params) for trial in trials if trial.trial in ensemble.trial_weights
    )
    network_count = len(ensemble.members)
    if network_count > 1:
        model = f"an ensemble: a weighted sum of the logits of {network_count} networks"
    else:
        model = "a single network"
    return [
        f"The final model is {model} ({members}).",
        "The model was chosen by greedy ensemble selection on log-loss, and calibrated, using "
        f"held-out predictions for {ensemble.held_out_images:,} images.",
    ]


def _describe_single_model(
    record: RunRecord, result: RunResult, trials: Sequence[TrialRecord]
) -> list[str]:
    options = record.options
    best_trial = next(trial for trial in trials if trial.trial == result.trial)
    if len(trials) > 1:
        metric = get_metric_title(options.metric, len(record.data.classes))
        validation_data = (
            f"{options.folds} folds"
            if options.folds
            else f"{record.search_val_images:,} validation images"
        )
        selection = f"selected by its {metric.replace('AUC', 'ROC AUC')} on {validation_data}"
    else:
        selection = "the only one in the run"
    initialization = "pretrained" if best_trial.model.get("pretrained") else "random"
    training = best_trial.recipe
    calibration = " with a bias for each class" if result.calibration else ""
    return [
        f"The model ({describe_params(best_trial.params)}) was {selection}.",
        f"The model has {best_trial.parameters:,} parameters, and was trained from "
        f"{initialization} weights at {best_trial.resolution} px for "
        f"{best_trial.epochs + result.extra_epochs:.3g} epochs ({training['optimizer']}, batch "
        f"size {training['batch_size']}, flips: {training['flip']}, rotations of up to "
        f"{training['rotation']:g} degrees).",
        f"Probabilities were calibrated on validation images by temperature scaling{calibration}.",
    ]


def _describe_evaluation(record: RunRecord, result: RunResult) -> list[str]:
    options = record.options
    sentences = [
        describe_decision_rule(list(record.data.classes), result.decision, options.positive)
    ]
    if options.sensitivity:
        sentences.append(f"The threshold was chosen for a sensitivity of {options.sensitivity:g}.")
    frequency = "once"
    if result.scoring > 1:
        frequency = f"{result.scoring} times, as the search was extended"
    sentences.append(
        f"The test split influenced none of the software's choices, and was evaluated {frequency}."
    )
    if result.test.intervals:
        resampling_unit = record.data.group_column if result.test.patients else "image"
        sentences.append(
            "95% confidence intervals (CIs) are based on the variance of a Bayesian bootstrap by "
            f"{resampling_unit}, in Jeffreys' form for proportions and on the log scale for losses."
        )
    return sentences
