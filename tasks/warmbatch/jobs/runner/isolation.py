"""Finds the row that kills its workers, so that it fails alone.

Workers die of many things, so a shard simply runs again after the first death. After the second it runs on an
otherwise empty engine, in small groups. The rows of a group that died run one by one, and a row that has died twice
that way is to blame.
"""

from collections import Counter
from random import Random

import msgspec

from warmbatch.formats.openai.writer import WORKER_FAILED
from warmbatch.formats.row import Row
from warmbatch.storage import keys, records
from warmbatch.storage.store.base import Store
from warmbatch_worker.record import Record
from warmbatch_worker.result import Failure

CAREFUL_FROM = 2
MOST_IN_VAIN = 20  # Attempts since a row of the shard last succeeded. Then all that is left is deadly.
GROUP_ROWS = 32


class Attempt(Record, frozen=True):
    """How the holder of one lease came to leave a shard unfinished."""

    worker: str
    cause: str = "The worker died or stopped answering"
    rows: list[int] = msgspec.field(default_factory=list)  # Set if nothing else was on the engine.
    succeeded: int = 0  # The shard's successes before those rows ran.
    excused: bool = False  # The worker was alive and could not reach Redis, so the lease's lapse means nothing.


def record_attempt(store: Store, job_id: str, shard: int, lease_token: str, attempt: Attempt) -> None:
    records.write(store, keys.attempt(job_id, shard, lease_token), attempt)


def read_attempts(store: Store, job_id: str, shard: int) -> list[Attempt]:
    found = (records.require(store, key, Attempt) for key in store.list(keys.attempts(job_id, shard)))
    return [attempt for attempt in found if not attempt.excused]


def careful_groups(rows: list[Row], attempts: list[Attempt], succeeded: int) -> list[list[Row]]:
    """In the order to run them, after that many successes. A row to give up comes with its failure."""
    alone = Counter(attempt.rows[0] for attempt in attempts if len(attempt.rows) == 1)
    causes = {row: attempt.cause.rstrip(".") for attempt in attempts for row in attempt.rows}
    in_vain = Counter(attempt.cause.rstrip(".") for attempt in attempts if attempt.succeeded == succeeded)
    given_up, suspects, untried = [], [], []
    for row in rows:
        if row.failure:
            given_up.append(row)
        elif alone[row.index] >= 2:
            given_up.append(_failed(row, f"{causes[row.index]}. That happened twice while this row ran alone."))
        elif in_vain.total() >= MOST_IN_VAIN:
            cause = in_vain.most_common(1)[0][0]
            given_up.append(_failed(row, f"{cause}. The row's shard was given up after {MOST_IN_VAIN} tries in a row."))
        elif row.index in causes:
            suspects.append([row])
        else:
            untried.append(row)
    groups = suspects + [untried[at : at + GROUP_ROWS] for at in range(0, len(untried), GROUP_ROWS)]
    # Deadly rows are often alike, and so neighbours. In order, they could use up the tries of all the others.
    Random(len(attempts)).shuffle(groups)
    groups.sort(key=lambda group: alone[group[0].index])
    return [given_up, *groups] if given_up else groups


def _failed(row: Row, message: str) -> Row:
    return Row(row.index, row.line, row.custom_id, failure=Failure(WORKER_FAILED, message))
