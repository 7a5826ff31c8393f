"""The exceptions that the CLI reports without a traceback, and helpers for their messages."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


class AutomedError(Exception):
    """An operation failed. The message states the cause."""

    exit_code = 1


class InputError(AutomedError, ValueError):
    """The user's input is invalid. The message states the input, the cause and the remedy."""

    exit_code = 2


class ServiceUnavailableError(AutomedError):
    """The storage or the cluster was unavailable beyond the timeout. The run can be resumed."""


class WorkerDiedError(AutomedError):
    """A worker process or its node was lost. Its task can resume from the last checkpoint."""

    DEFAULT_MESSAGE = "its worker died, perhaps out of memory or with its node"


def format_truncated_list(items: Sequence[object], max_items: int = 5) -> str:
    """Join the first `max_items` of `items`, followed by the count of the rest."""
    text = ", ".join(str(item) for item in items[:max_items])
    return text if len(items) <= max_items else f"{text} and {len(items) - max_items:,} more"


def suggest_name(unknown_name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `valid_names`, or else lists them."""
    names = sorted(valid_names)
    if matches := get_close_matches(unknown_name, names, n=1):
        return f"Did you mean '{matches[0]}'?"
    return f"Choose from: {format_truncated_list(names, 30)}."


def describe_error(error: BaseException) -> str:
    """Return the exception type and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"
