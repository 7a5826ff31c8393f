"""The options that several commands share, and the printing of results."""

import json
import sys
import time
from typing import TYPE_CHECKING, Annotated, cast

from typer import Argument, Context, Option

from automed.api.types import SourceKeywords

if TYPE_CHECKING:
    from rich.console import RenderableType

    from automed.run_store.summary import RunSummary

PROCESS_START_TIME = time.time()
_MAX_SUMMARY_TRIALS = 12
_PIPE_WIDTH = 200  # columns, if stdout is not a terminal

JsonOption = Annotated[bool, Option("--json", help="Print the result as one JSON document.")]
StorageOption = Annotated[
    str | None,
    Option(
        metavar="DIR|s3://..",
        help="Location of the runs. [default: $AUTOMED_STORAGE or ./automed-runs]",
    ),
]
OverwriteOption = Annotated[
    bool,
    Option("--overwrite", help="Replace --out even if it is not this command's unedited output."),
]
RunArgument = Annotated[str | None, Argument(help="Run name. [default: the newest run]")]
SPACE_OPTION = Option(
    metavar="NAME|FILE", help="Search space. `automed spaces` lists the built-in spaces."
)
SOURCE_HELP = (
    "A directory of class directories, a label table, an .npz file, medmnist:NAME, s3://.., or "
    "demo (synthetic images)."
)
DATA_OPTION = Option(metavar="SOURCE", help=SOURCE_HELP)
ImagesOption = Annotated[
    str | None,
    Option(metavar="DIR", help="Directory of a label table's images. [default: the table's]"),
]
ImageColumnOption = Annotated[
    str | None, Option(metavar="COL", help="Label table column with image paths or names.")
]
LabelOption = Annotated[
    str | None,
    Option(metavar="COL", help="Label table column with classes, or one-hot columns as A,B,C."),
]
GroupOption = Annotated[
    str | None, Option(metavar="COL|none", help="Label table column with patient ids.")
]
GroupPatternOption = Annotated[
    str | None,
    Option(metavar="REGEX", help="Pattern that extracts the patient id from a file name."),
]
WindowOption = Annotated[
    str | None, Option(metavar="CENTRE,WIDTH", help="Intensity window for CT and 16-bit images.")
]
SkipBadOption = Annotated[
    bool, Option("--skip-bad", help="Skip missing, unlabelled and unreadable images.")
]
RunNameOption = Annotated[
    str | None, Option(metavar="RUN", help="Run name. [default: the space name and the time]")
]
OverridesOption = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Fix the value of a setting. Repeatable."),
]
RepeatsOption = Annotated[int, Option(metavar="N", help="Train each configuration with N seeds.")]
FoldsOption = Annotated[
    int | None,
    Option(metavar="K", help="Cross-validate each configuration on K folds of the non-test data."),
]
PositiveOption = Annotated[
    str | None, Option(metavar="CLASS", help="Positive (disease) class. It is never inferred.")
]
SensitivityOption = Annotated[
    float | None,
    Option(metavar="0.95", help="Target sensitivity for the threshold. Requires --positive."),
]
WorkersOption = Annotated[int | None, Option(metavar="N", help="Distributed workers per training.")]
GpusOption = Annotated[
    float | None,
    Option(metavar="N|0.25", help="GPUs per training; 0 for CPU only. [default: automatic]"),
]
AddressOption = Annotated[
    str | None, Option(metavar="auto|HOST:PORT", help="Connect to a running Ray cluster.")
]


def get_source_keywords(context: Context) -> SourceKeywords:
    """Return the command's parsed source options as API keywords."""
    return cast(
        SourceKeywords, {key: context.params.get(key) for key in SourceKeywords.__annotations__}
    )


def print_run_summary(as_json: bool, run: "RunSummary") -> None:
    """Print the result of a training command. `automed show` prints the full trial table."""
    from automed.reporting.terminal_tables import render_run_summary

    document = run.model_dump(mode="json", exclude={"table"})
    print_result(as_json, document, render_run_summary(run, _MAX_SUMMARY_TRIALS))


def print_result(as_json: bool, document: object, renderable: "RenderableType") -> None:
    """Print `document` as JSON if `as_json`, and otherwise `renderable`, to stdout."""
    from rich.console import Console

    from automed.core.escaping import escape_control_characters

    if as_json:
        print(json.dumps(document, indent=2))
    elif isinstance(renderable, str):
        print(escape_control_characters(renderable))
    else:
        console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH, highlight=False)
        console.print(renderable, crop=False)
