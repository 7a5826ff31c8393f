"""Writing a run's HTML report, with its ablation table and Optuna study."""

import tempfile
from pathlib import Path

from automed.core.units import format_count, format_duration
from automed.reporting import charts, result_formatting, terminal_tables
from automed.reporting.ablation import AblationTable
from automed.reporting.command_builder import (
    build_reproduction_command,
    build_storage_command,
    compute_run_effects,
)
from automed.reporting.examples import build_examples
from automed.reporting.html_rendering import encode_data_url, render_page
from automed.reporting.methods import format_methods_paragraph
from automed.reporting.predictions import TestPredictions
from automed.reporting.run_properties import has_comparable_trials
from automed.reporting.study import MIN_TRIALS_FOR_IMPORTANCE, write_study
from automed.run_store.local_run import RunDirectory
from automed.run_store.schema import RunRecord, TrialRecord
from automed.run_store.summary import summarize_run
from automed.storage import open_storage
from automed.storage.atomic_files import write_atomically

REPORT_FILENAME, STUDY_FILENAME = "report.html", "study.log"


def write_report(
    run_directory: RunDirectory, output_file: Path | None, include_images: bool | None
) -> str:
    """Write the report, and return its path or URL.

    Args:
        output_file: Where to write the page alone. If None, the page, the ablation tables and the
            study are written to the run's own location.
        include_images: Whether to embed test images and their file names. If None, they are
            embedded unless the page is written to S3.
    """
    if include_images is None:
        include_images = output_file is not None or "://" not in run_directory.location
    record, trials = run_directory.read_record(), run_directory.read_trials()
    summary, metric = summarize_run(run_directory), record.options.metric
    ablation = AblationTable([trial for trial in trials if trial.state == "complete"], metric)
    table_files = {"ablation.csv": ablation.to_csv(), "ablation.tex": ablation.to_latex()}
    is_comparable = has_comparable_trials(record)
    source_trial = f"{summary.run}:{summary.best.trial}" if summary.best else summary.run

    with tempfile.TemporaryDirectory() as temporary_directory:
        staging_directory = Path(temporary_directory)
        html = render_page(
            "reporting/page.html",
            run=summary,
            record=record,
            terminal_tables=terminal_tables,
            formatting=result_formatting,
            format_count=format_count,
            format_duration=format_duration,
            reproduction_command=build_reproduction_command(run_directory, record),
            retrain_command=build_storage_command(run_directory, "train", "--from", source_trial),
            local_report_command=build_storage_command(
                run_directory, "report", summary.run, "--out", REPORT_FILENAME
            ),
            has_comparable_trials=is_comparable,
            effects=compute_run_effects(run_directory, record, trials) if is_comparable else [],
            search_charts=charts.plot_search_charts(trials, metric),
            importances=write_study(
                summary.run, trials, metric, staging_directory / STUDY_FILENAME
            ),
            min_trials_for_importance=MIN_TRIALS_FOR_IMPORTANCE,
            ablation=ablation,
            download_urls={
                name: encode_data_url("text/plain;charset=utf-8", content.encode())
                for name, content in table_files.items()
            },
            **_build_test_context(run_directory, record, trials, include_images),
        )
        if output_file:
            with write_atomically(output_file) as temporary_file:
                temporary_file.touch(mode=0o600)  # the page may contain patient images
                temporary_file.write_text(html, encoding="utf-8")
            return str(output_file)
        for name, content in (table_files | {REPORT_FILENAME: html}).items():
            (staging_directory / name).write_text(content, encoding="utf-8", newline="")
        storage = open_storage(run_directory.location)
        for name in (STUDY_FILENAME, *table_files, REPORT_FILENAME):
            storage.put_file(staging_directory / name)
    return f"{run_directory.location}/{REPORT_FILENAME}"


def _build_test_context(
    run: RunDirectory, record: RunRecord, trials: list[TrialRecord], include_images: bool
) -> dict[str, object]:
    """Return the template variables of the sections that need a model with test metrics."""
    if not (result := record.outcome):
        return {}
    predictions = TestPredictions.from_run(run, record)
    classes, positive_class = list(record.data.classes), record.options.positive
    positive_index = None if positive_class is None else classes.index(positive_class)
    curve_indices = charts.select_curve_classes(predictions, positive_index)
    best_trial = next(trial for trial in trials if trial.trial == result.trial)
    examples = build_examples(run, record, best_trial, predictions) if include_images else None
    return {
        "decision_rule": result_formatting.describe_decision_rule(
            classes, result.decision, positive_class
        ),
        "curve_classes": {index: classes[index] for index in curve_indices},
        "test_charts": charts.plot_test_charts(predictions, curve_indices),
        "examples": examples,
        "methods_paragraph": format_methods_paragraph(record, result, trials),
    }
