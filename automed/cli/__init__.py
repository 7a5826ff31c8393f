"""The `automed` command. Each subcommand parses its arguments, calls the API and prints."""

import atexit
import gc
import io
import os
import signal
import sys

import typer

from automed.cli import inference, jobs, queries, training
from automed.core.errors import AutomedError

app = typer.Typer(
    help="AutoML and architecture search for medical image classification.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    training.search,
    training.resume,
    training.train,
    queries.inspect,
    inference.export,
    inference.predict,
    inference.evaluate,
    queries.report,
    queries.runs,
    queries.show,
    queries.spaces,
    queries.cache,
    jobs.submit,
):
    app.command()(command)
app.add_typer(jobs.jobs_app, name="jobs")


def main() -> None:
    """Run the CLI. Invalid input exits with code 2, and other failures with code 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM stops a run like Ctrl-C
    try:
        app(prog_name="automed")
    except (AutomedError, OSError) as error:
        from automed.core.console import logger

        logger.error(f"Error: {error}")
        sys.exit(getattr(error, "exit_code", 1))
    finally:
        gc.freeze()  # avoids a second of garbage collection at exit
        atexit.register(_discard_stderr)


def _discard_stderr() -> None:
    """At shutdown, Triton's bindings report the objects that `gc.freeze` kept as memory leaks."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
