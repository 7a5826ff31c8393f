"""Atomic writes of local files, with retries, and validation of `--out` paths."""

import hashlib
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from automed.core.errors import InputError, ServiceUnavailableError
from automed.core.escaping import write_csv

RETRY_DELAYS_SECONDS = (1, 2, 4, 8, 15)


def retry_with_backoff[T](action: Callable[[], T], location: object) -> T:
    """Call `action`, retrying after each of `RETRY_DELAYS_SECONDS` on a transient I/O failure.

    Examples are a full disk and an S3 outage. `location` is named in the final error.
    """
    delays = list(RETRY_DELAYS_SECONDS)
    while True:
        try:
            return action()
        except (OSError, InputError) as error:
            if not delays:
                cause = getattr(error, "strerror", None) or error.__cause__ or error
                attempt_count = len(RETRY_DELAYS_SECONDS) + 1
                raise ServiceUnavailableError(
                    f"{location} could not be written in {attempt_count} attempts: {cause}."
                ) from error
            time.sleep(delays.pop(0))


def write_bytes(path: Path, content: bytes) -> None:
    """Replace `path` with `content` atomically and durably, with retries."""

    def write_file() -> None:
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # otherwise a power failure could leave an empty file

    retry_with_backoff(write_file, path)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `path` if the block succeeds."""
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def validate_output_path(path: str | os.PathLike[str], suffix: str) -> Path:
    """Return the absolute `--out` path. Requiring `suffix` protects other files from a typo."""
    file = Path(path).expanduser().absolute()
    if file.is_dir() or not file.parent.is_dir() or file.suffix.lower() != suffix:
        raise InputError(f"--out {path}: expected a {suffix} file in an existing directory.")
    return file


def check_replaceable(path: Path, is_own_output: Callable[[Path], bool]) -> None:
    """Raise `InputError` if `path` exists, unless it is empty or `is_own_output` accepts it.

    A symbolic link is rejected: `write_atomically` would replace the link, not its target.
    """
    try:
        if path.is_symlink():
            cause = "is a symbolic link"
        elif not path.exists() or (
            path.is_file() and (path.stat().st_size == 0 or is_own_output(path))
        ):
            return
        else:
            cause = "exists, and is not this command's unedited output"
    except OSError as error:
        cause = f"cannot be read: {error.strerror}"
    raise InputError(f"--out {path} {cause}. Choose another file, or add --overwrite.")


def save_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file atomically. Values are escaped as in `write_csv`."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        write_csv(file, header, rows)


def compute_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
