"""Parsing and formatting of durations and counts. `flag` names the CLI option in errors."""

import re

from automed.core.errors import InputError

_NUMBER_PATTERN = r"\d+(?:\.\d+)?"
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_MULTIPLIERS = {"": 1, "K": 10**3, "M": 10**6, "G": 10**9, "B": 10**9}


def parse_duration(value: str | float, flag: str) -> float:
    """Return the seconds in `90s`, `5m` or `1h30m`. A string needs a unit; a number is seconds."""
    if isinstance(value, str):
        part_pattern = rf"({_NUMBER_PATTERN})\s*(min|[smhd])\s*"
        text = value.strip().lower()
        parts = re.findall(part_pattern, text) if re.fullmatch(f"(?:{part_pattern})+", text) else []
        seconds = sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in parts)
    else:
        seconds = value
    if not 0 < seconds < float("inf"):
        raise InputError(f"{flag} {value}: not a duration. Expected e.g. 90s, 5m or 1h30m.")
    return float(seconds)


def parse_latency(value: str | float, flag: str) -> float:
    """Return the seconds in `20ms` or `0.5s`. A number is seconds."""
    match = re.fullmatch(rf"({_NUMBER_PATTERN})\s*(m?)s", str(value).strip().lower())
    seconds = float(match[1]) / (1000 if match[2] else 1) if match else value
    if isinstance(seconds, str) or not 0 < seconds < float("inf"):
        raise InputError(f"{flag} {value}: not a latency. Expected e.g. 20ms.")
    return seconds


def parse_count(value: str | float, flag: str) -> int:
    """Return the positive integer in `472K`, `5M` or `2.9G`."""
    match = re.fullmatch(
        rf"({_NUMBER_PATTERN}(?:E\+?\d+)?)\s*([KMGB]?)", str(value).strip().upper()
    )
    count = round(float(match[1]) * _MULTIPLIERS[match[2]]) if match else 0
    if count < 1:
        raise InputError(f"{flag} {value}: not a count. Expected e.g. 500K, 5M or 2.9G.")
    return count


def format_count(count: float) -> str:
    """Format `count` with a decimal suffix, e.g. `5.00M`."""
    for suffix in "GMK":
        if count >= _MULTIPLIERS[suffix]:
            return f"{count / _MULTIPLIERS[suffix]:.2f}{suffix}"
    return f"{count:.0f}"


def format_duration(seconds: float) -> str:
    """Format `seconds` in at most two units, e.g. `1h30m` or `5m07s`."""
    minutes, remaining_seconds = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02d}m"
    return f"{minutes}m{remaining_seconds:02d}s" if minutes else f"{remaining_seconds}s"
