"""Identifies a table's label, split and patient columns. An ambiguous table raises an error."""

import re
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from automed.core.errors import InputError, format_truncated_list
from automed.data.options import SourceOptions
from automed.data.readers.table_file import Column, Table, normalize_column_name
from automed.data.source_index import Split, parse_split_name

IMPLIED_CLASS = "other"  # of the rows that have 0 in every one-hot column that `--label` names

# All column names here are in the form that `normalize_column_name` returns.
IMAGE_COLUMN_NAMES = [
    stem + suffix
    for stem in ("image", "img", "file", "imagefile", "scan", "photo")
    for suffix in ("", "s", "id", "name", "path", "index")
] + ["path"]
_LABEL_COLUMN_NAMES = [
    stem + suffix
    for stem in ("label", "class", "diagnosis", "target", "category", "finding")
    for suffix in ("", "s", "name", "id", "label", "labels")
] + ["dx", "classes", "classification", "pathology", "grade", "groundtruth", "benignmalignant"]
PER_PATIENT_ID_COLUMNS = ("studyid", "examid", "slideid", "lesionid")
# Coarsest grouping first: one patient may have several studies and lesions.
_GROUP_COLUMN_NAMES = [
    stem + suffix
    for stem in ("patient", "subject", "participant", "person", "case")
    for suffix in ("id", "", "no", "number", "code", "name")
] + ["pid", "mrn", "groupid", *PER_PATIENT_ID_COLUMNS]
_BINARY_VALUES = {"0": 0, "0.0": 0, "0,0": 0, "false": 0, "1": 1, "1.0": 1, "1,0": 1, "true": 1}
_MIN_GROUP_COUNT = 6  # a column named `group` with fewer values usually holds study arms
_MAX_SPLIT_VALUE_COUNT = 6  # distinct values in a column that is detected as the split column
_MAX_ALL_ZERO_FRACTION = 0.05  # of one-hot rows; more suggest a class that has no column


class LabelColumn(NamedTuple):
    """The result of `read_labels`."""

    values: list[str]  # each row's class name; empty for an unlabelled row
    origin: str  # names the source columns, for messages


def get_known_column_names(options: SourceOptions) -> set[str]:
    """Return the normalized column names that are recognized by default or named in `options`."""
    option_values = (options.image_column, options.label, options.group)
    requested = {normalize_column_name(value) for value in option_values if value}
    return {*IMAGE_COLUMN_NAMES, *_LABEL_COLUMN_NAMES, *_GROUP_COLUMN_NAMES, "split", *requested}


def find_group_columns(table: Table, options: SourceOptions) -> list[Column]:
    """Return the columns of patient, study or lesion ids, coarsest first."""
    if options.is_ungrouped or options.group_pattern:
        return []
    if options.group:
        return [table.get_column(options.group, "--group")]
    generic_columns = [
        column
        for column in table.find_columns(["group"])
        if len(set(column.values)) >= _MIN_GROUP_COUNT
    ]
    candidates = table.find_columns(_GROUP_COLUMN_NAMES) + generic_columns
    label_key = normalize_column_name(options.label or "")
    return [column for column in candidates if column.key != label_key]


def find_split_column(table: Table) -> Column | None:
    """Return the column named `split`, or else the one whose values are split names."""
    candidates = table.find_columns(["split"]) or list(filter(_has_split_names, table.columns))
    if len(candidates) > 1:
        raise InputError(
            f"{table.location} has several split columns ({_format_names(candidates)}). Rename the "
            "one to use to 'split'."
        )
    return candidates[0] if candidates else None


def read_splits(table: Table, column: Column) -> list[Split | None]:
    """Return each row's split from `column`. An unknown split name raises `InputError`."""
    split_by_value = {value: parse_split_name(value) for value in set(column.values)}
    for line, value in zip(table.line_numbers, column.values, strict=True):
        if split_by_value[value] is None:
            raise InputError(
                f"{table.location}, line {line} has the split '{value}'. Use train, val or test."
            )
    return [split_by_value[value] for value in column.values]


def read_labels(
    table: Table, label_option: str | None, used_columns: Sequence[Column]
) -> LabelColumn:
    """Return each row's class, from one column or from several one-hot columns.

    Args:
        table: The label table.
        label_option: The value of `--label`. If it is None, the columns are inferred.
        used_columns: The image, group and split columns, which inference ignores.
    """
    if not label_option:
        return _infer_labels(table, used_columns)
    if "," in label_option and all(label_option != column.name for column in table.columns):
        columns = [table.get_column(name.strip(), "--label") for name in label_option.split(",")]
        return _read_one_hot_labels(table, columns, IMPLIED_CLASS)
    # Fewer separators than in inference: a requested column may have the classes 3, 4 and 3+4.
    return _read_label_column(table, table.get_column(label_option, "--label"), separators=";,")


def _has_split_names(column: Column) -> bool:
    splits = [parse_split_name(value) for value in set(column.values)]
    if len(splits) > _MAX_SPLIT_VALUE_COUNT:
        return False
    return "train" in splits or len(set(splits) - {None}) > 1


def _infer_labels(table: Table, used_columns: Sequence[Column]) -> LabelColumn:
    named_columns = [
        column for column in table.find_columns(_LABEL_COLUMN_NAMES) if column not in used_columns
    ]
    if named_columns:
        candidates = [column for column in named_columns if any(column.values)] or named_columns[:1]
        if all(_have_equal_partitions(candidates[0], other) for other in candidates[1:]):
            return _read_label_column(table, candidates[0])
    else:
        candidates = [
            column
            for column in table.columns
            if column not in used_columns and any(column.values) and not column.is_row_counter
        ]
        binary_columns = list(filter(_is_binary, candidates))
        if _are_one_hot_labels(binary_columns, candidates):
            return _read_one_hot_labels(table, binary_columns, implied_class=None)
        if len(candidates) == 1 and len(set(candidates[0].values)) < table.row_count:
            return _read_label_column(table, candidates[0])
    raise InputError(
        f"{table.location}: the label column is ambiguous. Name it with --label. "
        f"Columns: {_format_names(candidates or table.columns)}."
    )


def _are_one_hot_labels(binary_columns: list[Column], candidates: list[Column]) -> bool:
    """Next to a categorical column, `sex_F` and `sex_M` are more likely a covariate than labels."""
    has_categorical_column = any(
        column not in binary_columns and 1 < len(set(column.values)) <= len(column.values) / 3
        for column in candidates
    )
    prefixes = {column.name.partition("_")[0] for column in binary_columns}
    may_be_covariate = len(binary_columns) == 2 or len(prefixes) == 1
    return len(binary_columns) > 1 and not (has_categorical_column and may_be_covariate)


def _read_label_column(table: Table, column: Column, separators: str = ";,+/ ") -> LabelColumn:
    """Return the values of `column`, unless one of them joins several labels with `separators`."""
    labels = set(column.values)

    def is_multi_label(value: str) -> bool:
        parts = [part.strip(" '\"") for part in re.split(f"[{separators}]", value.strip("[]"))]
        parts = [part for part in parts if part]
        is_list = value.startswith("[") or ";" in value or labels.issuperset(parts)
        return "|" in value or (len(parts) > 1 and is_list)

    multi_labels = set(filter(is_multi_label, labels))
    for row_index, value in enumerate(column.values):
        if value in multi_labels:
            raise _create_multi_label_error(table, row_index, f"'{value}' in {column.name}")
    return LabelColumn(column.values, f"'{column.name}'")


def _read_one_hot_labels(
    table: Table, columns: list[Column], implied_class: str | None
) -> LabelColumn:
    """Label each row with the name of its column that is 1, or `implied_class` if all are 0."""
    if non_binary := [column for column in columns if not _is_binary(column)]:
        raise InputError(
            f"--label: {_format_names(non_binary)} must contain only 0 and 1 to be one-hot."
        )
    if implied_class and any(column.key == implied_class for column in columns):
        implied_class = f"none of {len(columns)}"
    names = [column.name for column in columns]
    labels, all_zero_count = [], 0
    for row_index, values in enumerate(zip(*(column.values for column in columns), strict=True)):
        active = list(compress(names, (_BINARY_VALUES.get(value.lower()) for value in values)))
        if len(active) > 1:
            evidence = f"a 1 in both {active[0]} and {active[1]}"
            raise _create_multi_label_error(table, row_index, evidence)
        if active:
            labels.append(active[0])
        elif all(values):
            labels.append(implied_class or "")
            all_zero_count += 1
        else:  # a value is missing
            labels.append("")
    if not implied_class and all_zero_count / len(labels) > _MAX_ALL_ZERO_FRACTION:
        raise InputError(
            f"{table.location}: {all_zero_count:,} of {len(labels):,} rows have 0 in every one-hot "
            f"column. If these rows are a separate class, add --label '{','.join(names)}', which "
            f"names that class '{IMPLIED_CLASS}'. For one class against the rest, name its column "
            "with --label."
        )
    origin = f"the one-hot columns {_format_names(columns)}"
    if empty_columns := [column for column in columns if column.name not in labels]:
        origin += f" (no row has {_format_names(empty_columns)})"
    return LabelColumn(labels, origin)


def _create_multi_label_error(table: Table, row_index: int, evidence: str) -> InputError:
    return InputError(
        f"{table.location} is a multi-label table: line {table.line_numbers[row_index]} has "
        f"{evidence}. automed supports one class for each image. Name a single-label column with "
        "--label."
    )


def _is_binary(column: Column) -> bool:
    return all(value.lower() in _BINARY_VALUES for value in set(column.values) if value)


def _have_equal_partitions(first: Column, second: Column) -> bool:
    """Return whether the columns' values correspond one to one."""
    pairs = set(zip(first.values, second.values, strict=True))
    return len(pairs) == len(set(first.values)) == len(set(second.values))


def _format_names(columns: Sequence[Column]) -> str:
    return format_truncated_list([column.name for column in columns], 12)
