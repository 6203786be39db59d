"""Writes Arrow's times, which are whole numbers of a unit, as ISO 8601 text.

Python's own times end at microseconds and at the year 9999, and Arrow's do not.
"""

from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from warmbatch.formats.table.values.python_values import Unreadable

_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
# DuckDB writes its infinite times as the largest numbers that fit.
_INFINITE_DATES = {2**31 - 1: "infinity", 1 - 2**31: "-infinity"}
_INFINITE_TIMESTAMPS = {2**63 - 1: "infinity", 1 - 2**63: "-infinity"}
_PERIOD_UNITS = {"Y-DEC": "Y", "A-DEC": "Y", "M": "M", "D": "D", "h": "h", "H": "h", "min": "m", "T": "m", "s": "s"}


def date_text(days: int) -> str:
    return _INFINITE_DATES.get(days) or str(np.datetime64(days, "D"))


def time_text(count: int, unit: str) -> str:
    seconds, fraction = _split(count, unit)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{fraction}"


def timestamp_text(count: int, unit: str, zone_name: str | None) -> str:
    """Return the timestamp. One with a zone is given in that zone's time, with its offset."""
    if count in _INFINITE_TIMESTAMPS:
        return _INFINITE_TIMESTAMPS[count]
    seconds, fraction = _split(count, unit)
    if zone_name and zone_name != "UTC":
        with suppress(ValueError, OverflowError, OSError, ZoneInfoNotFoundError):  # UTC names the same moment.
            local = datetime.fromtimestamp(seconds, UTC).astimezone(_zone(zone_name)).isoformat()
            return local[:19] + fraction + local[19:]
    return f"{np.datetime64(seconds, 's')}{fraction}{'Z' if zone_name else ''}"


def duration_text(count: int, unit: str) -> str:
    """Return the duration as in `P1DT2H3.5S`."""
    day = 86_400 * 10 ** _DIGITS[unit]
    days, rest = divmod(abs(count), day)
    return ("-" if count < 0 else "") + interval_text(0, days, rest, unit)


def interval_text(months: int, days: int, count: int, unit: str) -> str:
    seconds, fraction = _split(count, unit)
    date = _parts(Y=months // 12, M=months % 12, D=days)
    time = _parts(H=seconds // 3600, M=seconds // 60 % 60)
    if seconds % 60 or fraction or not (date or time):
        time += f"{seconds % 60}{fraction}S"
    return f"P{date}T{time}" if time else f"P{date}"


def period_text(ordinal: int, frequency: str) -> str:
    """Return a period, which pandas stores as the number of such periods since 1970."""
    if frequency == "Q-DEC":
        return f"{1970 + ordinal // 4}Q{ordinal % 4 + 1}"
    if unit := _PERIOD_UNITS.get(frequency):
        return str(np.datetime64(ordinal, unit))  # type: ignore[call-overload]
    return Unreadable(str(ordinal), f"is a pandas period of the frequency {frequency}; save it with astype(str)")


def _split(count: int, unit: str) -> tuple[int, str]:
    """Return the whole seconds, and the fraction with its point if it is not zero."""
    seconds, rest = divmod(count, 10 ** _DIGITS[unit])
    return seconds, f".{rest:0{_DIGITS[unit]}}".rstrip("0") if rest else ""


def _parts(**counts: int) -> str:
    return "".join(f"{count}{letter}" for letter, count in counts.items() if count)


@lru_cache
def _zone(name: str) -> tzinfo | None:
    """Return the zone, which Arrow names as `Europe/Oslo` or as `+01:00`."""
    return datetime.strptime(name, "%z").tzinfo if name.startswith(("+", "-")) else ZoneInfo(name)
