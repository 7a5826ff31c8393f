"""How a run's trials were trained, as far as reports and exports depend on it.

These properties are derived from `run.json` alone, for every format version.
"""

from automed.run_store.schema import RunRecord

_FIRST_FORMAT_WITH_ENSEMBLES = 3


def has_comparable_trials(record: RunRecord) -> bool:
    """Return whether the trials had equal budgets, so that their metrics compare their settings.

    Ensemble candidates do not: each has its own resolution and training time.
    """
    return not _trains_ensemble_candidates(record)


def may_have_trained_on_val(record: RunRecord) -> bool:
    """Return whether the run's stored weights may have been trained on its validation split.

    Ensemble candidates may: they are cross-validated on all non-test images, and a linear probe is
    refitted on them. The result is also true if the record is inconclusive.
    """
    return _trains_ensemble_candidates(record) is not False


def _trains_ensemble_candidates(record: RunRecord) -> bool | None:
    """Return None for an unfinished run that stores no plan but whose format has ensembles."""
    if record.outcome:
        return record.outcome.blend is not None
    if record.settled:
        has_common_resolution = record.settled.resolution > 0
        return not has_common_resolution
    return None if record.format_version >= _FIRST_FORMAT_WITH_ENSEMBLES else False
