"""What each team's jobs have used. It outlives the jobs.

A job leaves a small record when it ends. Once a day is well over, its jobs' records become one for the day.
"""

import datetime
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import astuple, dataclass, replace
from typing import NamedTuple

import msgspec

from warmbatch.concurrency import in_parallel
from warmbatch.jobs.progress.status import Status
from warmbatch.jobs.records import JobRecord, Manifest
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store, fetch
from warmbatch_worker.record import Record

KEPT_DAYS = 400  # Earlier days count only in the team's total.

_OPEN_DAYS = 2
_DAY_SECONDS = 86400


@dataclass(frozen=True)
class Usage:
    jobs: int = 0
    rows: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    worker_seconds: float = 0.0

    def __add__(self, other: "Usage") -> "Usage":
        total = Usage(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))
        return replace(total, worker_seconds=round(total.worker_seconds, 3))


@dataclass(frozen=True)
class UsageLine:
    """One line of a report."""

    team: str
    day: str  # In UTC. A job counts on the day that it ends.
    label: str | None  # The value of the label that the report is by, if these jobs have it.
    usage: Usage


class _Share(Record, frozen=True):
    labels: dict[str, str]
    usage: Usage


class _ClosedDay(Record, frozen=True):
    shares: list[_Share]
    total: Usage  # Of this day and all before it.


class _JobNote(NamedTuple):
    """A job's record. Its numbers are in its key's name, so that a listing gives their sum, and its labels within."""

    key: str
    day: str
    usage: Usage


def record_usage(store: Store, job: JobRecord, status: Status, now: float) -> None:
    manifest = records.read(store, keys.manifest(job.id), Manifest) or Manifest([])
    earlier = manifest.kept + manifest.reused
    numbers = (
        status.rows.succeeded - earlier.succeeded,
        status.tokens.prompt - earlier.prompt_tokens,
        status.tokens.completion - earlier.completion_tokens,
        round(1000 * status.worker_seconds),
        int(status.closed_at or now),
    )
    name = "-".join([job.id, *(f"{max(0, each):015}" for each in numbers)])
    store.create(keys.usage(job.options.team) + name, [msgspec.json.encode(job.options.labels)])


def total_usage(store: Store, team: str) -> Usage:
    notes = _job_notes(store, team)  # These are read first, since closing a day removes them last.
    last_day, total = _last_closed(store, team)
    return sum((note.usage for note in notes if note.day > last_day), total)


def usage_report(store: Store, team: str, *, label: str | None, since: str, until: str) -> list[UsageLine]:
    """Return the usage of each day from `since` to `until`, and with a label for each of its values."""
    notes = [note for note in _job_notes(store, team) if since <= note.day <= until]
    shares = _shares_by_day(store, notes) if label else _shares_without_labels(notes)
    days = [day for day in _closed_days(store, team) if since <= day <= until]
    closed = in_parallel(lambda day: records.read(store, keys.usage_day(team, day), _ClosedDay), days)
    shares |= {day: record.shares for day, record in zip(days, closed, strict=True) if record}
    sums: dict[tuple[str, str | None], Usage] = defaultdict(Usage)
    for day, of_day in shares.items():
        for share in of_day:
            sums[day, share.labels.get(label) if label else None] += share.usage
    lines = [UsageLine(team, day, value, usage) for (day, value), usage in sums.items()]
    return sorted(lines, key=lambda line: (line.day, line.label or ""))


def close_days(store: Store, team: str, now: float) -> None:
    """Replace the jobs' records of the days that are well over, and remove the oldest days. It may be repeated."""
    first_open = day_of(now - _OPEN_DAYS * _DAY_SECONDS)
    names = [name for name in store.names(keys.usage(team)) if _note_of(team, name).day < first_open]
    shares = _shares_by_day(store, _distinct(team, names))
    last_day, total = _last_closed(store, team)
    for day in sorted(day for day in shares if day > last_day):
        record = _ClosedDay(shares[day], sum((share.usage for share in shares[day]), total))
        total = records.create_if_absent(store, keys.usage_day(team, day), record).total
    for _ in in_parallel(store.delete, [keys.usage(team) + name for name in names]):
        pass
    for day in _closed_days(store, team)[:-1]:  # The last one has the total.
        if day < day_of(now - KEPT_DAYS * _DAY_SECONDS):
            store.delete(keys.usage_day(team, day))


def day_of(time: float) -> str:
    return datetime.datetime.fromtimestamp(time, datetime.UTC).date().isoformat()


def _job_notes(store: Store, team: str) -> list[_JobNote]:
    return _distinct(team, store.names(keys.usage(team)))


def _distinct(team: str, names: Iterable[str]) -> list[_JobNote]:
    """A job that is deleted as it ends may have two records, and the larger name is the later."""
    return list({name.partition("-")[0]: _note_of(team, name) for name in names}.values())


def _note_of(team: str, name: str) -> _JobNote:
    job_id, *texts = name.split("-")
    rows, input_tokens, output_tokens, *more = map(int, texts)
    milliseconds, time = more or (0, records.time_of(job_id))  # Format 4 has neither.
    usage = Usage(1, rows, input_tokens, output_tokens, milliseconds / 1000)
    return _JobNote(keys.usage(team) + name, day_of(time), usage)


def _shares_by_day(store: Store, notes: list[_JobNote]) -> dict[str, list[_Share]]:
    sums: dict[tuple[str, bytes], Usage] = defaultdict(Usage)
    for note, labels in zip(notes, in_parallel(lambda note: fetch(store, note.key), notes), strict=True):
        sums[note.day, labels or b"{}"] += note.usage
    shares = defaultdict(list)
    for (day, labels), usage in sums.items():
        shares[day].append(_Share(msgspec.json.decode(labels), usage))
    return shares


def _shares_without_labels(notes: list[_JobNote]) -> dict[str, list[_Share]]:
    shares = defaultdict(list)
    for note in notes:
        shares[note.day].append(_Share({}, note.usage))
    return shares


def _closed_days(store: Store, team: str) -> list[str]:
    return [name.removesuffix(".json") for name in store.names(keys.usage_days(team))]


def _last_closed(store: Store, team: str) -> tuple[str, Usage]:
    """Return the last day that is closed, and the total up to its end."""
    if not (days := _closed_days(store, team)):
        return "", Usage()
    return days[-1], records.require(store, keys.usage_day(team, days[-1]), _ClosedDay).total
