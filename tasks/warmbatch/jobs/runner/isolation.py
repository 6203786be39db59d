"""Finds a poison row, one that kills its worker or fails all that run beside it, so that it fails alone.

Workers die of many things, so a shard simply runs again after its first failed attempt. After the second it runs on an
otherwise empty engine, in small groups. The rows of a group that failed run one by one, and a row that has failed twice
that way is to blame.
"""

import secrets
from collections import Counter
from random import Random

import msgspec

from warmbatch.formats.openai.writer import WORKER_FAILED
from warmbatch.formats.row import Row
from warmbatch.jobs.progress.incidents import WORKER_LOST
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.record import Record
from warmbatch_worker.result import Failure

ISOLATE_AFTER_ATTEMPTS = 2
MAX_ATTEMPTS_WITHOUT_SUCCESS = 20  # After so many since a row of the shard last succeeded, the rest are given up.
GROUP_ROWS = 32
_ATTEMPTS_TO_BLAME = 2
_PART = "-part-"


class Attempt(Record, frozen=True):
    """A run of a shard that ended in a fault, or in the death of its worker."""

    worker: str
    cause: str = WORKER_LOST
    rows: list[int] = msgspec.field(default_factory=list)  # Set if nothing else was on the engine.
    succeeded: int = 0  # How many rows of the shard had succeeded before those ran.
    excused: bool = False  # The worker was alive and could not reach Redis, so the lease's expiry means nothing.
    at: float | None = None  # On the fleet, when it was noticed.


def attempt_token(division: str | None = None) -> str:
    """Return a new token. The attempts at the parts of one division of a shard count as one."""
    own = secrets.token_hex(8)
    return f"{division}{_PART}{own}" if division else own


def record_attempt(store: Store, job_id: str, shard: int, token: str, attempt: Attempt) -> None:
    """Store the attempt under a token that only this run of the shard has."""
    records.write(store, keys.attempt(job_id, shard, token), attempt)


def withdraw_attempt(store: Store, job_id: str, shard: int, token: str) -> None:
    """Remove an attempt that was stored in advance, now that it has not failed."""
    store.delete(keys.attempt(job_id, shard, token))


def read_attempts(store: Store, job_id: str, shard: int) -> list[Attempt]:
    """Return the attempts that count against the shard."""
    prefix = keys.attempts(job_id, shard)
    distinct = {key.removeprefix(prefix).partition(_PART)[0]: key for key in store.list(prefix)}
    found = (records.read(store, key, Attempt) for key in distinct.values())
    return [attempt for attempt in found if attempt and not attempt.excused]


def count_attempts(store: Store, job_id: str) -> Counter[int]:
    """Return the number of stored attempts for each shard that has any."""
    prefix = keys.job_attempts(job_id)
    return Counter(int(key.removeprefix(prefix).partition("/")[0]) for key in store.list(prefix))


def isolation_groups(rows: list[Row], attempts: list[Attempt], succeeded: int) -> list[list[Row]]:
    """Split a shard's remaining rows into groups, in the order to run them. A row to give up comes with its failure.

    `succeeded` is the number of the shard's rows that have succeeded so far.
    """
    failed_alone = Counter(attempt.rows[0] for attempt in attempts if len(attempt.rows) == 1)
    causes = {row: attempt.cause.rstrip(".") for attempt in attempts for row in attempt.rows}
    since_success = Counter(attempt.cause.rstrip(".") for attempt in attempts if attempt.succeeded == succeeded)
    given_up: list[Row] = []
    suspects: list[Row] = []
    untried: list[Row] = []
    for row in rows:
        if row.failure:
            given_up.append(row)
        elif failed_alone[row.index] >= _ATTEMPTS_TO_BLAME:
            given_up.append(_failed(row, f"{causes[row.index]}. That happened twice while this row ran alone."))
        elif since_success.total() >= MAX_ATTEMPTS_WITHOUT_SUCCESS:
            cause = since_success.most_common(1)[0][0]
            message = f"{cause}. The row's shard was given up after {MAX_ATTEMPTS_WITHOUT_SUCCESS} tries in a row."
            given_up.append(_failed(row, message))
        elif row.index in causes:
            suspects.append(row)
        else:
            untried.append(row)
    groups = [[row] for row in suspects]
    groups += [untried[start : start + GROUP_ROWS] for start in range(0, len(untried), GROUP_ROWS)]
    # Poison rows are often alike, and so neighbours. In order, they could use up the attempts of all the others.
    Random(len(attempts)).shuffle(groups)
    groups.sort(key=lambda group: failed_alone[group[0].index])
    return [given_up, *groups] if given_up else groups


def _failed(row: Row, message: str) -> Row:
    return Row(index=row.index, line=row.line, custom_id=row.custom_id, failure=Failure(WORKER_FAILED, message))
