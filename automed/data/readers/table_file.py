"""Parses a CSV, TSV, Excel or Parquet file into named columns of strings."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from automed.core.errors import InputError, format_truncated_list, suggest_name
from automed.data.options import InapplicableOptionError

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", *_WORKBOOK_SUFFIXES)
_DELIMITERS = "\t;,|"
_HEADER_SAMPLE_ROWS = 100
_DELIMITER_SAMPLE_CHARACTERS = 20_000

NumberedRows = list[tuple[int, list[str]]]  # each non-empty row's line number and values


@dataclass(frozen=True)
class Column:
    """A table column. A missing value is an empty string."""

    name: str
    values: list[str]

    @property
    def key(self) -> str:
        """The normalized `name`."""
        return normalize_column_name(self.name)

    @property
    def is_row_counter(self) -> bool:
        """Whether the values are consecutive integers from 0 or 1."""
        count = len(self.values)
        return any(self.values == list(map(str, range(first, first + count))) for first in (0, 1))

    @property
    def is_index(self) -> bool:
        """Whether this is a row index that pandas or R wrote."""
        return bool(re.fullmatch(r"(column|unnamed)\d+|index|x", self.key)) and self.is_row_counter


@dataclass(frozen=True)
class Table:
    """A parsed table. `location` and each row's line number are used in messages."""

    location: str
    columns: list[Column]
    line_numbers: list[int]

    @property
    def row_count(self) -> int:
        """The number of rows, excluding the header."""
        return len(self.line_numbers)

    def find_columns(self, keys: Iterable[str]) -> list[Column]:
        """Return the columns whose normalized name is in `keys`, in the order of `keys`."""
        matches = [column for key in keys for column in self.columns if column.key == key]
        for key, count in Counter(column.key for column in matches).items():
            if count > 1:
                raise InputError(f"{self.location} has two columns named '{key}'. Rename one.")
        return matches

    def get_column(self, column_name: str, option: str) -> Column:
        """Return the column that the command-line `option` names. An exact match has priority."""
        matches = [column for column in self.columns if column.name == column_name]
        if len(matches) != 1:
            matches = self.find_columns([normalize_column_name(column_name)])
        if matches:
            return matches[0]
        suggestion = suggest_name(column_name, [column.name for column in self.columns])
        raise InapplicableOptionError(
            f"{option} {column_name}: {self.location} has no such column. {suggestion}",
            option.removeprefix("--").replace("-", "_"),
        )


def normalize_column_name(column_name: str) -> str:
    """Return `column_name` in lower case, with letters and digits only."""
    return re.sub(r"[\W_]", "", column_name.casefold())


def read_table_file(path: Path, location: str, is_column_name: Callable[[str], bool]) -> Table:
    """Parse a table, skipping any preamble above its header.

    Args:
        path: The local file.
        location: The table's path or URL. Its suffix selects the format.
        is_column_name: Recognizes likely column names, which identify the header row.
    """
    if location.lower().endswith(".parquet"):
        rows = _read_parquet(path, location)
    elif location.lower().endswith(_WORKBOOK_SUFFIXES):
        rows = _read_workbook(path, location, is_column_name)
    else:
        rows = _read_delimited_text(path, location)
    if len(rows) < 2:
        raise InputError(f"{location} has no rows. Expected a header, and a row for each image.")
    header_index = _find_header_index(rows, is_column_name)
    _, header = rows[header_index]
    body = [(line, values) for line, values in rows[header_index + 1 :] if values != header]
    if all(len(values) == len(header) + 1 and values[-1] for _, values in body):
        header = ["", *header]  # R writes no column name for its row names
    for line, values in body:
        if any(values[len(header) :]):
            raise InputError(
                f"{location}, line {line} has more values than the header has columns. Quote "
                "values that contain commas."
            )
    columns = []
    for index, column_name in enumerate(header):
        column_values = [values[index] if index < len(values) else "" for _, values in body]
        if column_name or any(column_values):
            columns.append(Column(column_name or f"column {index + 1}", column_values))
    if len(columns) < 2 or not body:
        raise InputError(
            f"{location} needs a header with at least two columns, such as image,label, and a row "
            "for each image. Separate values with commas, semicolons or tabs."
        )
    return Table(location, columns, [line for line, _ in body])


def _find_header_index(rows: NumberedRows, is_column_name: Callable[[str], bool]) -> int:
    """Return the index of the row with the most known column names, or of the first full row."""
    sample = [[value for value in values if value] for _, values in rows[:_HEADER_SAMPLE_ROWS]]
    modal_width = _find_modal_width(sample)
    first_full_index = next(
        index for index, values in enumerate(sample) if len(values) >= modal_width
    )
    # A preamble can be as wide as a narrow table, so later rows are candidates too. A repeated
    # value, such as the class `case`, is not a column name.
    value_counts = Counter(chain(*sample))
    name_counts = {
        index: sum(is_column_name(value) and value_counts[value] == 1 for value in values)
        for index, values in enumerate(sample[: min(len(sample) - 1, first_full_index + 10)])
        if len(values) >= modal_width - 1 and (len(values) > 1 or index == first_full_index)
    }
    best_index = max(name_counts, key=name_counts.__getitem__, default=first_full_index)
    min_name_count = 2 if best_index > first_full_index + 2 else 1
    return best_index if name_counts.get(best_index, 0) >= min_name_count else first_full_index


def _find_modal_width(rows: Iterable[list[str]]) -> int:
    """Return the most frequent row length, or 0 if there are no rows."""
    row_counts = Counter(map(len, rows))
    return row_counts.most_common(1)[0][0] if row_counts else 0


def _read_delimited_text(path: Path, location: str) -> NumberedRows:
    try:
        text = path.read_text(encoding="utf-8-sig")
        delimiter = _detect_delimiter(text[:_DELIMITER_SAMPLE_CHARACTERS])
        rows = _parse_delimited_text(text, delimiter)
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{location} cannot be read ({error}). Save it as CSV in UTF-8.") from None
    _check_quotes_closed(rows, delimiter, location)
    return rows


def _parse_delimited_text(text: str, delimiter: str) -> NumberedRows:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    return _normalize_rows((reader.line_num, values) for values in reader)


def _detect_delimiter(sample: str) -> str:
    """Return the delimiter that gives the most rows of one width, preferring wider rows."""

    def rank_delimiter(delimiter: str) -> tuple[int, int]:
        row_counts = Counter(len(values) for _, values in _parse_delimited_text(sample, delimiter))
        ranks = [(row_count, width) for width, row_count in row_counts.items() if width > 1]
        return max(ranks, default=(0, 0))

    return max(_DELIMITERS, key=rank_delimiter)


def _check_quotes_closed(rows: NumberedRows, delimiter: str, location: str) -> None:
    """Reject a multi-line value if most of its continuation lines have the width of a row."""
    delimiters_per_row = _find_modal_width(values for _, values in rows) - 1
    for last_line, values in rows:
        for lines in (value.split("\n")[1:] for value in values if "\n" in value):
            if sum(line.count(delimiter) == delimiters_per_row for line in lines) > len(lines) / 2:
                raise InputError(
                    f"{location}: a quotation mark near line {last_line - len(lines)} is not "
                    "closed, so the following rows are read as one value. Close or remove it."
                )


def _read_workbook(
    path: Path, location: str, is_column_name: Callable[[str], bool]
) -> NumberedRows:
    """Return the rows of the sheet whose header has known column names."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with path.open("rb") as file:
            workbook = CalamineWorkbook.from_filelike(file)
            grids = {
                name: _expand_merged_cells(workbook.get_sheet_by_name(name, load_merged_cells=True))
                for name in workbook.sheet_names
            }
    except (OSError, CalamineError) as error:
        raise InputError(f"{location} cannot be read ({error}). Save it again as .xlsx.") from None
    sheets, name_counts = {}, {}
    for sheet_name, grid in grids.items():
        if rows := _normalize_rows(enumerate(grid, 1)):
            _, header = rows[_find_header_index(rows, is_column_name)]
            sheets[sheet_name], name_counts[sheet_name] = rows, sum(map(is_column_name, header))
    min_name_count = min(2, max(name_counts.values(), default=0))
    candidates = [name for name, count in name_counts.items() if count >= min_name_count]
    if len(candidates) > 1:
        raise InputError(
            f"{location} has several sheets that may contain the labels "
            f"({format_truncated_list(candidates)}). Save all rows as one sheet in a separate "
            "file, with a 'split' column if the sheets are splits."
        )
    return sheets[candidates[0]] if candidates else []


def _expand_merged_cells(sheet: "CalamineSheet") -> list[list[Any]]:
    """Return the sheet's values, repeating a merged cell, such as a patient id, in all its rows."""
    grid: list[list[Any]] = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in grid[top + 1 : bottom + 1]:
            row[left : left + 1] = grid[top][left : left + 1]
    return grid


def _read_parquet(path: Path, location: str) -> NumberedRows:
    import pyarrow
    from pyarrow import parquet

    try:
        table = parquet.read_table(path)
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(
            f"{location} cannot be read ({error}). Write it again as Parquet."
        ) from None
    columns = (column.to_pylist() for column in table.columns)
    return _normalize_rows(enumerate([table.column_names, *zip(*columns, strict=True)]))


def _normalize_rows(rows: Iterable[tuple[int, Iterable[object]]]) -> NumberedRows:
    """Convert the values to strings, and drop empty rows."""
    string_rows = ((line, [_format_value(value) for value in values]) for line, values in rows)
    return [(line, values) for line, values in string_rows if any(values)]


def _format_value(value: object) -> str:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, float):  # spreadsheets store integers as floats
        return "" if math.isnan(value) else str(int(value) if value.is_integer() else value)
    if isinstance(value, list):
        return "|".join(map(_format_value, value))
    return "" if value is None or isinstance(value, bytes | dict) else str(value)
