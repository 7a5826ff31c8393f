"""The progress display: a live leaderboard on a terminal, and plain lines elsewhere."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from automed.core.console import is_progress_enabled, logger, stderr
from automed.core.units import format_duration
from automed.reporting.terminal_tables import build_trial_table, describe_trial
from automed.run_store.schema import TrialRecord
from automed.run_store.summary import TrialRow
from automed.tuning.registry import TrialRegistry

_LEADERBOARD_SIZE = 5


@dataclass(frozen=True)
class ProgressMessage:
    """A job's event that carries one line for the user."""

    text: str


@dataclass(frozen=True)
class ProgressReporter:
    """`get_remaining_seconds` returns infinity if the search has no time limit."""

    registry: TrialRegistry
    get_remaining_seconds: Callable[[], float]

    def log_trial_change(self, trial: TrialRecord) -> None:
        """Log a restart, a failure, or a result that no leaderboard shows."""
        if trial.state == "running":
            self.log_progress(f"trial {trial.trial} lost its worker and will restart")
        elif trial.error or not is_progress_enabled():
            self.log_progress(describe_trial(TrialRow.from_record(trial), self.registry.metric))

    def log_progress(self, message: str) -> None:
        """Log `message` after the remaining time."""
        remaining = self._format_remaining_time()
        logger.info(f"[{remaining}] {message}" if remaining else message)

    @contextmanager
    def show_leaderboard(self) -> Iterator[None]:
        """Show the best and the running trials during the block, if live displays are enabled."""
        if not is_progress_enabled():
            yield
            return
        with Live(
            get_renderable=self._render_leaderboard,
            console=stderr,
            refresh_per_second=1,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        ):
            yield

    def _render_leaderboard(self) -> RenderableType:
        trials = self.registry.rank_trials()
        running = [trial for trial in trials if trial.state == "running"]
        best = [trial for trial in trials if trial.state == "complete"][:_LEADERBOARD_SIZE]
        status = f"{len(trials) - len(running)} trials done, {len(running)} running"
        if remaining := self._format_remaining_time():
            status += f", {remaining}"
        table = build_trial_table(
            [*map(TrialRow.from_record, best + running)], self.registry.metric
        )
        return Group(Text(), table, Text(status, style="bold"))

    def _format_remaining_time(self) -> str:
        seconds = self.get_remaining_seconds()
        return f"{format_duration(seconds)} left" if math.isfinite(seconds) else ""
