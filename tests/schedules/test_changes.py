"""Replacing and removing a schedule, in a bucket, where its inputs are copied."""

import pytest

from warmbatch.fleet.connection import Connection
from warmbatch.fleet.schedules.launching import launch
from warmbatch.fleet.schedules.records import Trigger, latest_definition
from warmbatch.jobs.records import read_job
from warmbatch.storage import keys, records
from warmbatch.storage.addresses import file_at, store_at
from warmbatch.storage.store.base import fetch

pytestmark = pytest.mark.slow


@pytest.fixture
def store(s3, monkeypatch):
    monkeypatch.setenv("WARMBATCH_STORE", f"{s3.url}/store")
    return store_at(f"{s3.url}/store")


@pytest.fixture
def add(warmbatch, store, tmp_path):
    def call(word, *flags):
        (tmp_path / "in.csv").write_text(f"text\n{word} cell\n")
        asked = "--cron", "0 0 29 2 *", "--model", "echo", "--prompt", f"{word} prompt {{{{ text }}}}"
        return warmbatch("schedule", "add", "s", tmp_path / "in.csv", *asked, *flags)

    return call


def everything(store):
    return b"".join(fetch(store, key) for key in store.list(""))


def input_of(store):
    with file_at(latest_definition(store, "s").input).open() as stream:
        return stream.read()


@pytest.mark.parametrize("place", ["/schedules/files/", "/schedules/defined/"])
def test_a_replacement_that_fails_leaves_the_old_schedule_whole(add, store, s3, place):
    assert add("old").status == 0
    s3.fault = lambda exchange: (
        exchange.command == "PUT" and place in exchange.path and exchange.refuse(403, "AccessDenied")
    )
    assert add("new", "--replace").status == 1
    assert input_of(store) == b"text\nold cell\n"
    s3.fault = lambda exchange: None
    assert add("newer", "--replace").status == 0
    assert (input_of(store), len(list(store.list("schedules/files/")))) == (b"text\nnewer cell\n", 1)


def test_removal_leaves_no_prompt_and_no_copy(add, store, warmbatch):
    assert [add("first").status, add("second", "--replace").status] == [0, 0]
    assert b"first prompt" in everything(store)
    assert warmbatch("schedule", "remove", "s").status == 0
    assert [word for word in (b"prompt", b"cell", b"in.csv") if word in everything(store)] == []
    assert "removed" in launch(store, None, "s", Trigger(0, 0, "run", 0.0, version=1)).error
    assert add("third").status == 0


def test_a_run_that_is_starting_keeps_its_copy(add, store):
    add("old")
    records.write(store, keys.log_entry(keys.triggers("s"), 0), Trigger(0, 0, "run", 0.0, version=0))
    add("new", "--replace")
    assert b"old cell" in everything(store)


def test_after_a_replacement_the_next_run_takes_the_next_rows(fleet, warmbatch, tmp_path):
    (table := tmp_path / "in.csv").write_text("text\na\nb\nc\n")
    asked = "--cron", "0 0 29 2 *", "--model", "echo", "--prompt", "{{ text }}", "--limit", 2, "--replace"
    offsets = []
    for number in range(2):
        assert warmbatch("schedule", "add", "s", table, *asked).status == 0
        with Connection(*fleet.variables.values()).submitting() as (store, cache):
            trigger = Trigger(number, number, "run", 0.0, version=number, last_run=number - 1 if number else None)
            offsets.append(launch(store, cache, "s", trigger).offset)
    assert offsets == [2, 3]


def test_with_a_store_in_a_bucket_no_output_is_on_this_machine(add, tmp_path):
    assert "give an s3:// address" in add("a", "-o", tmp_path / "out.csv").err


def test_runs_that_take_other_rows_may_not_share_an_output(add, s3):
    assert "would overwrite" in add("a", "--limit", 1, "-o", f"{s3.url}/out.csv").err


def test_a_scheduled_job_has_its_team_and_adapters_and_is_found_again(fleet, warmbatch, tmp_path):
    (table := tmp_path / "in.csv").write_text("text,model\na,legal\n")
    asked = "--cron", "0 0 29 2 *", "--model", "echo", "--prompt", "{{ text }}", "--team", "ads", "--adapter", "legal"
    assert warmbatch("schedule", "add", "s", table, *asked).status == 0
    with Connection(*fleet.variables.values()).submitting() as (store, cache):
        first = launch(store, cache, "s", Trigger(0, 0, "run", 0.0, version=0))
        options = read_job(store, first.job).options
        assert (options.team, options.adapters) == ("ads", ["legal"])
        # A controller that starts the same due time again must find the job, although the input has changed.
        with file_at(latest_definition(store, "s").input).replace_whole("the copy") as stream:
            stream.write(b"text,model\nchanged,legal\n")
        assert launch(store, cache, "s", Trigger(1, 0, "run", 0.0, version=0)).job == first.job
