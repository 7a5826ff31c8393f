"""Groups images by patient, from table columns, DICOM tags, subdirectories or file names."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple

from automed.core.errors import format_truncated_list
from automed.data.classes import normalize_text
from automed.data.options import InapplicableOptionError
from automed.data.readers.columns import PER_PATIENT_ID_COLUMNS
from automed.data.readers.table_file import normalize_column_name
from automed.data.source_index import ImageRecord, SourceIndex
from automed.data.splits import compute_components

_PLACEHOLDER_ID = re.compile(r"|-+1?|\?|n/?a|nan|none|null|unknown|missing|anon(ym\w*\D)?")
_CANDIDATE_PATTERNS = (
    r"(?i)((?:patient|subject|sub|case)[-_]?\d+)/",  # a directory
    r"^(\D*\d+)[-_ ]",  # up to the first number
    r"^(.+)[-_ ]",  # up to the last separator
    r"^(.*?\d{3,})[-_ ]|^(.+)[-_ ]",  # up to the first long number, or else the last separator
)
# A group this many times the mean size comes from a word in many file names, not from a patient.
_MAX_RELATIVE_GROUP_SIZE = 50


class PatientGroups(NamedTuple):
    """The result of `find_groups`."""

    ids: list[str | None]  # each image's group name; None if it has no id
    origin: str | None  # the names of the id columns that were used
    notes: list[str]  # one message for each id column that was rejected


def find_groups(
    source_index: SourceIndex, records: Sequence[ImageRecord], dicom_patient_ids: list[str]
) -> PatientGroups:
    """Group the images that have any id in common, transitively. A group is named by its first id.

    `dicom_patient_ids` has each record's PatientID tag, or an empty string.
    """
    id_columns = _collect_id_columns(source_index, records, dicom_patient_ids)
    used_columns: dict[str, list[str | None]] = {}  # placeholder ids are None
    group_ids, notes = list(range(len(records))), []
    for column_name, values in id_columns.items():
        key_by_value = {value: normalize_id(value) for value in set(values)}
        keys = [key_by_value[value] for value in values]
        distinct_count = len(set(keys) - {None})
        merged_ids = compute_components(group_ids, keys)
        if not distinct_count or (distinct_count == 1 and keys.count(None) < len(keys) / 2):
            notes.append(f"{column_name} is blank or constant, so it identifies no patient.")
        elif (
            used_columns
            and normalize_column_name(column_name) in PER_PATIENT_ID_COLUMNS
            and _is_numbered_per_patient(group_ids, merged_ids, next(iter(used_columns.values())))
        ):
            notes.append(f"{column_name} repeats across patients, so it is not used.")
        elif len(set(merged_ids)) < len(set(group_ids)) or not used_columns:
            group_ids = merged_ids
            used_columns[column_name] = [
                value if key else None for key, value in zip(keys, values, strict=True)
            ]
    names = _name_groups(group_ids, used_columns.values())
    return PatientGroups(names, " and ".join(used_columns) or None, notes)


def suggest_group_pattern(records: Sequence[ImageRecord]) -> str | None:
    """Return a `--group-pattern` that forms many small groups, as patients do, if there is one."""
    image_count, class_count = len(records), len({record.label for record in records})
    ranks = {}
    for pattern in _CANDIDATE_PATTERNS:
        sizes = Counter(filter(None, _match_names(records, pattern))).values()
        grouped_count = sum(size for size in sizes if size > 1)
        if len(sizes) >= 3 * class_count and max(sizes) <= image_count / 5 <= grouped_count:
            max_size = _MAX_RELATIVE_GROUP_SIZE * image_count / len(sizes)
            ranks[pattern] = sum(size for size in sizes if size <= max_size), grouped_count
    return max(ranks, key=ranks.__getitem__, default=None)


def normalize_id(value: str) -> str | None:
    """Return a comparison key for a patient id, or None for a placeholder such as "unknown".

    Similar spellings get one key, because merging two patients cannot cause a leak.
    """
    key = normalize_text(value)
    return None if _PLACEHOLDER_ID.fullmatch(key) else key.lstrip("0") or "0"


def _collect_id_columns(
    source_index: SourceIndex, records: Sequence[ImageRecord], dicom_patient_ids: list[str]
) -> dict[str, list[str]]:
    """Return each image's id by column name, in order of precedence."""
    options = source_index.options
    if options.group_pattern:
        return {"patient in the file name": _extract_pattern_ids(records, options.group_pattern)}
    if options.is_ungrouped:
        return {}
    columns = {
        column_name: [record.groups[index] for record in records]
        for index, column_name in enumerate(source_index.group_columns)
    }
    if not options.group and any(dicom_patient_ids):
        return {"PatientID": dicom_patient_ids} | columns
    return columns


def _is_numbered_per_patient(
    group_ids: list[int], merged_ids: list[int], patient_ids: list[str | None]
) -> bool:
    """Detect ids that restart for each patient, such as lesions 1 and 2, and so merge all patients.

    The test applies only if some patient has several images, because an anonymizer may have given
    every image a unique patient id.
    """
    patient_count = len(set(compress(group_ids, patient_ids)))
    return len(set(merged_ids)) < patient_count / 2 and len(set(group_ids)) < len(group_ids)


def _extract_pattern_ids(records: Sequence[ImageRecord], pattern: str) -> list[str]:
    ids = _match_names(records, pattern)
    if len(set(ids)) < 2:
        result = f"gives '{ids[0]}' for every" if ids[0] else "matches no"
        examples = format_truncated_list([record.name.rpartition("/")[2] for record in records], 3)
        raise InapplicableOptionError(
            f"--group-pattern {pattern} {result} file name ({examples}). Put the patient id in a "
            "capture group (parentheses).",
            "group_pattern",
        )
    return ids


def _match_names(records: Sequence[ImageRecord], pattern: str) -> list[str]:
    """Return each name's captured groups, or else its whole match, or else an empty string.

    A `pattern` that contains a slash is searched in the relative path instead of the file name.
    """
    regex = re.compile(pattern)
    ids = []
    for record in records:
        match = regex.search(record.name if "/" in pattern else record.name.rpartition("/")[2])
        ids.append((" ".join(filter(None, match.groups())) or match[0]) if match else "")
    return ids


def _name_groups(group_ids: list[int], id_columns: Iterable[list[str | None]]) -> list[str | None]:
    """Return each image's group name. Patient 7 and a separate lesion 7 become "7" and "7 (2)"."""
    names: dict[int, str] = {}
    occurrences: Counter[str] = Counter()
    for values in id_columns:
        for group_id, value in zip(group_ids, values, strict=True):
            if value and group_id not in names:
                occurrences[value] += 1
                count = occurrences[value]
                names[group_id] = value if count == 1 else f"{value} ({count})"
    return [names.get(group_id) for group_id in group_ids]
