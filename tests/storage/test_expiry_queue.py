"""An entry of an expiry queue is due once its time has passed, and never before."""

import pytest

from warmbatch.storage.expiry_queue import FILE_EXPIRIES, JOB_DELETIONS
from warmbatch.storage.store.directory import DirectoryStore


@pytest.mark.parametrize("queue", [JOB_DELETIONS, FILE_EXPIRIES])
def test_entries_come_due_in_order_and_never_early(tmp_path, queue):
    store = DirectoryStore(tmp_path)
    for time, name in [(1000.5, "a-b.late"), (99.0, "early")]:
        queue.add(store, time, name)
    due = {now: [name for _, name in queue.due(store, now)] for now in (99, 100, 1000.9, 1001)}
    assert due == {99: [], 100: ["early"], 1000.9: ["early"], 1001: ["early", "a-b.late"]}


def test_the_keys_are_those_that_stores_already_hold(tmp_path):
    store = DirectoryStore(tmp_path)
    JOB_DELETIONS.add(store, 41.5, "job")
    FILE_EXPIRIES.add(store, 41.5, "team.file")
    assert list(JOB_DELETIONS.due(store, 42)) == [("due/000000000042-job", "job")]
    assert list(FILE_EXPIRIES.due(store, 42)) == [("expiring/000000000042.team.file", "team.file")]
