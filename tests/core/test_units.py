import pytest

from automed import InputError
from automed.core.units import parse_count, parse_duration


@pytest.mark.parametrize(
    ("value", "expected"), [("90s", 90), ("1.5m", 90), ("1h 30m", 5400), (7, 7)]
)
def test_parse_duration_returns_seconds(value, expected):
    assert parse_duration(value, "--time") == expected


@pytest.mark.parametrize("value", ["5ms", "0s", "-1m", "m"])
def test_parse_duration_rejects_invalid_text(value):
    with pytest.raises(InputError, match="not a duration"):
        parse_duration(value, "--time")


@pytest.mark.parametrize(("value", "expected"), [("472k", 472_000), ("2.9G", 2.9e9), ("1e6", 1e6)])
def test_parse_count_applies_suffix(value, expected):
    assert parse_count(value, "--max") == expected
