"""Escaping of untrusted text for terminals, CSV files, Markdown and LaTeX."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import TextIO

_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_FORMULA_PATTERN = re.compile(r"(?!-\d+(\.\d+)?$)[=+\-@\t\r]")
_LATEX_ESCAPES = str.maketrans(
    {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}", "±": r"$\pm$"}
    | {character: f"${character}$" for character in "<>|"}
    | {character: f"\\{character}" for character in "&%$#_{}"}
)


def escape_control_characters(text: str) -> str:
    """Replace control characters other than newline, which a terminal would interpret."""
    return _CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_markdown(text: str) -> str:
    """Return `text` on one line, with Markdown and HTML syntax escaped."""
    return re.sub(r"([\\`*_\[\]<>|&#!~$])", r"\\\1", _join_lines(text))


def escape_latex(text: str) -> str:
    """Return `text` on one line, with LaTeX special characters escaped."""
    return _join_lines(text).translate(_LATEX_ESCAPES)


def _join_lines(text: str) -> str:
    return " ".join(escape_control_characters(text).splitlines())


def read_csv(text: str) -> list[dict[str, str]]:
    """Parse CSV `text` into rows keyed by column name. Escaped values stay escaped."""
    return list(csv.DictReader(io.StringIO(text, newline="")))


def write_csv(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write `header` and `rows` to `file`, with `escape_csv_value` applied to every value."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(escape_csv_value, header))
    writer.writerows(map(escape_csv_value, row) for row in rows)


def escape_csv_value(value: object) -> object:
    """Prefix an apostrophe to a string that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and _FORMULA_PATTERN.match(value) else value
