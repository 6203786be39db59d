"""The records that outlive jobs do not grow for ever."""

import json

import pytest

from warmbatch.jobs import deletion, usage
from warmbatch.jobs.create.idempotency import IdempotencyKey, KeySweeper, find_job_by_key, open_job
from warmbatch.jobs.create.new_job import new_job
from warmbatch.jobs.records import StoredOptions
from warmbatch.storage import keys, records
from warmbatch.storage.store.directory import DirectoryStore

DAY = 86400
START = 20_000 * DAY


@pytest.fixture
def store(tmp_path):
    return DirectoryStore(tmp_path)


def used(store, day, rows, **labels):
    numbers = "-".join(f"{each:015}" for each in (rows, 10 * rows, rows, 1500, START + day * DAY))
    store.create(f"{keys.usage('t')}{records.new_id(START)}-{numbers}", [json.dumps(labels).encode()])


def report(store):
    lines = usage.usage_report(store, "t", label="app", since="", until="9999")
    return [(line.day, line.label, line.usage.rows) for line in lines]


def test_closing_days_changes_no_figure_and_old_ones_stay_in_the_total(store):
    store.create(f"{keys.usage('t')}{records.new_id(START)}-{7:015}-{70:015}-{7:015}", [])  # As format 4 wrote it.
    for day, rows, app in [(0, 1, "a"), (0, 2, "a"), (1, 4, "b"), (9, 8, "a")]:
        used(store, day, rows, app=app)
    expected = [("2024-10-04", None, 7), ("2024-10-04", "a", 3), ("2024-10-05", "b", 4), ("2024-10-13", "a", 8)]
    total = usage.Usage(jobs=5, rows=22, input_tokens=220, output_tokens=22, worker_seconds=6.0)
    for now, records_left in [(0, 5), (9, 3), (9, 3), (20, 3)]:
        usage.close_days(store, "t", START + now * DAY)
        assert (report(store), usage.total_usage(store, "t")) == (expected, total)
        assert len(list(store.list("teams/"))) == records_left
    usage.close_days(store, "t", START + 999 * DAY)
    assert (report(store), usage.total_usage(store, "t")) == (expected[-1:], total)


@pytest.mark.parametrize("team", ["default", "ads"])
def test_a_deleted_job_leaves_no_key_and_in_the_end_no_tombstone(store, team):
    for key in ("kept", "deleted"):
        job = new_job(now=START, input_name="in", model="m", options=StoredOptions(team=team))
        open_job(store, job, IdempotencyKey(key))
    deletion.delete_job(store, job.id, START)
    KeySweeper(store).sweep_some()
    assert (len(list(store.list(keys.idempotency_logs(team)))), bool(find_job_by_key(store, "kept", team))) == (1, True)
    assert len(list(store.folders(keys.idempotency_logs(team)))) == 1
    for days, tombstones in [(1, 1), (3, 0)]:
        deletion.remove_old_tombstones(store, START + days * DAY)
        assert len(list(store.list(keys.TOMBSTONES))) == tombstones
