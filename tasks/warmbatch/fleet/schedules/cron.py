"""Computes due times from a cron expression.

As in Debian's cron, a fixed time runs once on the days that the clocks change, and `*` goes by the hours that pass.
"""

import re
from collections.abc import Iterator
from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
# The library takes SUN for 0, with which no range can end. It also knows Sunday as 7.
_RANGE_TO_SUNDAY = re.compile(r"\b(MON|TUE|WED|THU|FRI|SAT|[1-6])-SUN\b", re.IGNORECASE)


def check_cron(text: str) -> str:
    rule = "should be five fields, as in '30 2 * * *' (minute, hour, day, month, weekday), or such as @daily"
    try:
        # With a sixth field, for seconds, the library ignores the clock changes.
        if len(_expression(text).split()) != 5 or next(due_times(text, "UTC", 0), None) is None:
            raise ValueError(rule)
    except CronSimError as error:
        raise ValueError(f"{rule} ({str(error).lower()})") from None
    return text


def check_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise ValueError("should name a time zone, such as UTC or Europe/Berlin") from None
    return name


def local_time(moment: float, timezone: str) -> datetime:
    return datetime.fromtimestamp(moment, ZoneInfo(timezone))


def due_times(cron: str, timezone: str, after: float) -> Iterator[int]:
    """Yield the due times after a moment, in seconds since the epoch. Each is later than the one before."""
    for moment in CronSim(_expression(cron), local_time(after, timezone)):
        if moment.timestamp() > after:  # From within a repeated hour, it may name that hour's first pass.
            after = int(moment.timestamp())
            yield after


def _expression(cron: str) -> str:
    return _RANGE_TO_SUNDAY.sub(r"\1-7", _SHORTHANDS.get(cron, cron))
