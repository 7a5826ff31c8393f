"""The "automed" logger and progress bars. By default, both write to stderr.

`logging.getLogger("automed").setLevel(logging.ERROR)` silences both. Replacing the logger's
handlers redirects the messages and disables the progress bars.
"""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

from rich.console import Console
from rich.progress import DownloadColumn, Progress, track

from automed.core.escaping import escape_control_characters

stderr = Console(stderr=True, markup=False, highlight=False, emoji=False)


class _ConsoleHandler(logging.Handler):
    """Prints through the progress bars' console, so that a message does not overwrite a bar."""

    def emit(self, record: logging.LogRecord) -> None:
        style = {logging.WARNING: "yellow", logging.ERROR: "red"}.get(record.levelno)
        stderr.print(escape_control_characters(self.format(record)), style=style, soft_wrap=True)


logger = logging.getLogger("automed")
_console_handler = _ConsoleHandler()
# This module is imported lazily, so the application may have configured the logger already.
if not logger.handlers:
    logger.addHandler(_console_handler)
    logger.propagate = False
logger.setLevel(logger.level or logging.INFO)


def is_progress_enabled() -> bool:
    """Return whether to draw progress bars: only if INFO messages go to a terminal."""
    return (
        stderr.is_terminal
        and logger.isEnabledFor(logging.INFO)
        and _console_handler in logger.handlers
    )


def track_progress[T](items: Iterable[T], total: int, description: str) -> Iterable[T]:
    """Iterate over `items` with a progress bar that is removed at the end."""
    if not is_progress_enabled():
        return items
    return track(items, description, total, console=stderr, transient=True)


class DownloadProgressBar:
    """A progress bar with the interface that pooch expects. `total` is in bytes."""

    def __init__(self, name: str) -> None:
        self.total = 0
        columns = (*Progress.get_default_columns(), DownloadColumn())
        self._bar = Progress(
            *columns, console=stderr, transient=True, disable=not is_progress_enabled()
        )
        self._task = self._bar.add_task(name, total=None)
        self._bar.start()

    def update(self, byte_count: int) -> None:
        """Advance the bar by `byte_count`."""
        self._bar.update(self._task, advance=byte_count, total=self.total or None)

    def reset(self) -> None:
        """Set the completed byte count to 0."""
        self._bar.reset(self._task)

    def close(self) -> None:
        """Remove the bar from the terminal."""
        self._bar.stop()


@contextmanager
def redirect_library_output(log_file: Path) -> Iterator[None]:
    """Append stdout and stderr to `log_file`, except for automed's messages and progress bars."""
    previous_file = stderr._file
    stderr.file = stderr.file  # pins the stream; by default the console follows sys.stderr
    try:
        with (
            log_file.open("a", buffering=1, encoding="utf-8") as log,
            redirect_stdout(log),
            redirect_stderr(log),
        ):
            yield
    finally:
        stderr.file = previous_file  # type: ignore[assignment]
