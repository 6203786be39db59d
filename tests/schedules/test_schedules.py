"""Due times, and what is decided about each."""

from datetime import datetime
from itertools import islice, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from warmbatch.fleet.schedules.cron import check_cron, due_times, local_time
from warmbatch.fleet.schedules.policy import decide
from warmbatch.fleet.schedules.records import Launch, Schedule
from warmbatch.fleet.schedules.status import schedule_status
from warmbatch.storage import keys, records
from warmbatch.storage.store.directory import DirectoryStore

HOUR = 3600
CHANGES = [datetime.fromisoformat(f"2026-{day}T00:00Z").timestamp() for day in ("03-28", "10-24")]  # The day before.


def schedule(cron="0 * * * *", since=0, **settings):
    usual = Schedule(1, "s", cron, "Europe/Berlin", "skip", 1, 0, None, 0, {}, None, since=since)
    return replace(usual, **settings)


def settle(schedule, log, now, busy_since=None):
    while trigger := decide(schedule, log[-1] if log else None, busy_since, now):
        log.append(trigger)
        busy_since = now if trigger.decision == "run" and busy_since is not None else busy_since
    return [(each.decision, each.due // HOUR, each.count) for each in log]


@given(st.sampled_from(CHANGES), st.lists(st.integers(0, 48 * HOUR), max_size=30), st.integers(0, 4))
def test_each_due_time_runs_once_across_a_clock_change_whenever_it_is_looked_at(start, looks, quarter):
    """Nothing but the log is kept between looks, as with restarts or two controllers."""
    hourly, daily = [], []
    for now in sorted([*(start + look for look in looks), start + 25 * HOUR + quarter * 900, start + 60 * HOUR]):
        settle(schedule(since=start, catch_up=100), hourly, now)
        settle(schedule("30 2 * * *", since=start, catch_up=100), daily, now)
    assert (len(hourly), {b.due - a.due for a, b in pairwise(hourly)}) == (60, {HOUR})
    assert {each.decision for each in hourly + daily} == {"run"}
    times = [f"{local_time(each.due, 'Europe/Berlin'):%d %H:%M}" for each in daily]
    assert times in (["28 02:30", "29 03:00", "30 02:30"], ["24 02:30", "25 02:30", "26 02:30"])
    contexts = [schedule().run_context(each.due) for each in hourly]
    assert len({each.stamp for each in contexts}) == len({each.seed for each in contexts}) == 60


@given(st.integers(0, 2 * HOUR))
def test_a_schedule_added_in_the_repeated_hour_runs_no_time_in_its_past(offset):
    since, log = CHANGES[1] + 24 * HOUR + offset, []
    settle(schedule("30 2 * * *", since=since), log, since + 3 * HOUR)
    assert len(log) == (offset < HOUR / 2)


@pytest.mark.parametrize(
    ("catch_up", "late", "expected"),
    [
        (1, 1800, [("missed", 4, 4), ("run", 5, 1)]),
        (3, 1800, [("missed", 2, 2), ("run", 3, 1), ("run", 4, 1), ("run", 5, 1)]),
        (0, 1800, [("missed", 5, 5)]),
        (0, 60, [("missed", 4, 4), ("run", 5, 1)]),
    ],
)
def test_catching_up_is_bounded(catch_up, late, expected):
    assert settle(schedule(catch_up=catch_up), log := [], 5 * HOUR + late) == expected
    assert log[-1].missed_at == 5 * HOUR + late


@pytest.mark.parametrize(
    ("overlap", "while_busy", "afterwards"),
    [("skip", ["skipped"], ["skipped"]), ("wait", [], ["run"]), ("allow", ["run"], ["run"])],
)
def test_a_time_that_falls_due_while_the_last_run_is_going(overlap, while_busy, afterwards):
    hourly, log = schedule(overlap=overlap), []
    settle(hourly, log, HOUR)
    assert [decision for decision, *_ in settle(hourly, log, 2 * HOUR, busy_since=HOUR)[1:]] == while_busy
    assert [decision for decision, *_ in settle(hourly, log, 2.5 * HOUR)[1:]] == afterwards


def test_runs_that_are_caught_up_wait_for_each_other():
    first = decide(hourly := schedule(catch_up=2), None, None, 2 * HOUR)
    assert (decide(hourly, first, 2 * HOUR, 2 * HOUR + 5), decide(hourly, first, None, 2 * HOUR + 9).decision) == (
        None,
        "run",
    )


@pytest.mark.parametrize(
    ("file", "flags", "said"),
    [
        ("r.yaml", ["--cron", "0 0 0 * * *"], "five fields"),
        ("r.yaml", ["--cron", "0 25 * * *"], "bad hour"),
        ("r.yaml", ["--timezone", "Europe/Berlim"], "time zone"),
        ("r.yaml", ["--timezone", "../../etc/passwd"], "time zone"),
        ("r.yaml", ["-o", "s3://b/fixed/"], "run.date"),
        ("r.yaml", ["-o", "s3://b/{{ run.date }}/", "--cron", "@hourly"], "more than once a day"),
        ("docs.csv", ["--prompt", "{{ doc }}", "--model", "m", "--reuse", "last", "--temperature", 1], "new seed"),
        ("r.yaml", ["--overlap", "allow"], "one at a time"),
        ("r.yaml", ["--max-tokens", "5"], "for a job"),
        ("bad.yaml", [], "line 3"),
        ("docs.csv", ["--prompt", "{{ dok }}", "--model", "m"], "did you mean 'doc'"),
        ("{{ run.day }}.csv", ["--prompt", "{{ doc }}", "--model", "m"], "run.date"),
    ],
)
def test_a_mistake_is_refused_when_it_is_added(harness, warmbatch, file, flags, said):
    for name, column in (("r.yaml", "doc"), ("bad.yaml", "dok")):
        harness.table(name, "name: r", "source: docs.csv", f"steps: [filter: {column}]")
    store = "--store", harness.store
    done = warmbatch("schedule", "add", "s", harness.folder / file, "--cron", "@daily", *flags, *store)
    assert (done.status, said in done.err, warmbatch("schedule", "list", "--json", *store).out) == (2, True, "[]\n"), (
        done.err
    )


def test_a_failure_still_counts_while_the_next_run_is_going(tmp_path):
    store, log = DirectoryStore(tmp_path), []
    settle(every := schedule(catch_up=2), log, 2 * HOUR)
    for trigger in log:
        records.create_if_absent(store, keys.log_entry(keys.triggers("s"), trigger.number), trigger)
    records.create_if_absent(store, keys.log_entry(keys.launches("s"), 0), Launch(error="No input."))
    seen = schedule_status(store, every)
    assert (seen.last.outcome, seen.last_ended.went_wrong) == ("starting", True)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("@annually", "0 0 1 1 *"),
        ("@midnight", "0 0 * * *"),
        ("0 0 * * FRI-SUN", "0 0 * * 5,6,0"),
        ("0 0 * * tue,sat-sun", "0 0 * * 2,6,0"),
        ("0 0 * * SUN-SUN", "0 0 * * 0"),
    ],
)
def test_other_spellings_of_cron_mean_the_same_times(written, meant):
    assert list(islice(due_times(check_cron(written), "UTC", 0), 9)) == list(islice(due_times(meant, "UTC", 0), 9))
