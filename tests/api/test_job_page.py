"""One job's view of the status page, in headless Chromium."""

import csv
import json
import re

import httpx
import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from support.fleet import TIMEOUT, gated, plain, rows_of, until, until_rows
from warmbatch.fleet.redis import redis_keys
from warmbatch.fleet.redis.state_cache import find_fleet_id
from warmbatch.jobs.counters import Counters
from warmbatch.jobs.progress.timeline import Point, write_point
from warmbatch.jobs.records import Manifest
from warmbatch.storage import keys, records

pytestmark = pytest.mark.slow


@pytest.fixture
def api(local_fleet, serve):
    """Return the API of a fleet that runs jobs."""
    local_fleet.controller()
    local_fleet.worker()
    return serve(local_fleet)


def bad_row(custom_id, **fields):
    (row,) = rows_of(["a"])
    return {**row, "custom_id": custom_id, "body": row["body"] | fields}


def show_job(page, api, job):
    api.show(page, f"#job/{job.id}")
    expect(page.locator("h1")).to_have_text(job.id)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def download(page, button):
    with page.expect_download() as started:
        press(page, button)
    return started.value


def downloaded_lines(page, button):
    return [json.loads(line) for line in download(page, button).path().read_text().splitlines()]


def ids_of(lines):
    return [line["custom_id"] for line in lines]


def test_the_output_and_the_errors_of_a_running_and_of_a_cancelled_job(page, api, local_fleet):
    job = api.client.submit([*rows_of(gated(50)), bad_row("bad", max_tokens=-1)])
    until(lambda: (rows := job.status().rows).succeeded == 25 and rows.failed == 1)
    finished, waiting = ([f"row-{at}" for at in range(first, 50, 2)] for first in (0, 1))
    show_job(page, api, job)
    expect(page.locator(".rows")).to_contain_text("This is a sample: 20 of the job's 51 rows")
    expect(page.locator(".rows tbody tr")).to_have_count(20)
    assert ids_of(downloaded_lines(page, "Download output")) == [*finished, "bad"]
    assert ids_of(downloaded_lines(page, "Download errors")) == ["bad"]

    press(page, "Cancel")
    expect(page.locator(".title .state")).to_have_text("cancelled")
    assert downloaded_lines(page, "Download output") == [result.line for result in job.results()]
    assert ids_of(downloaded_lines(page, "Download errors")) == [*waiting, "bad"]

    # The browser fetched the file itself, from an address that holds no key and is of no use afterwards.
    saved = download(page, "Download errors")
    assert (saved.failure(), saved.suggested_filename) == (None, f"batch_{job.id}_errors.jsonl")
    assert saved.url.startswith(f"{api.url}/downloads/")
    assert "own-key" not in saved.url
    assert httpx.get(saved.url).status_code == 404
    token = api.http.post(f"/batches/{job.id}/results/link").json()["path"].removeprefix("downloads/")
    assert 0 < local_fleet.redis.ttl(redis_keys.download(find_fleet_id(local_fleet.store), token)) <= 60


def test_a_tables_output_comes_in_each_format(page, api):
    job = api.client.submit([{"count": "1"}, {"count": "many"}], prompt="{{ count | int }}", raw=True, max_tokens=2)
    job.wait(TIMEOUT)
    show_job(page, api, job)
    rows = csv.DictReader(download(page, "Download output as CSV").path().read_text("utf-8-sig").splitlines())
    assert [(row["count"], row["output"], bool(row["error"])) for row in rows] == [
        ("1", "1", False),
        ("many", "", True),
    ]
    assert download(page, "Download output as Parquet").path().read_bytes().startswith(b"PAR1")
    assert download(page, "Download output as Excel").path().read_bytes().startswith(b"PK")
    lines = downloaded_lines(page, "Download output as JSON lines")
    assert downloaded_lines(page, "Download errors") == lines[1:]
    assert api.http.post(f"/batches/{job.id}/results/link?format=csv&only_errors=true").status_code == 400


def test_a_retry_shows_every_row_is_linked_with_its_parent_and_is_made_once(page, api, local_fleet):
    parent = local_fleet.submit(gated(4))
    until_rows(parent, 2)
    parent.cancel()
    local_fleet.open_gate()
    show_job(page, api, parent)
    second_tab = page.context.new_page()
    second_tab.on("dialog", lambda dialog: dialog.accept())
    second_tab.route(f"**/{parent.id}/retries", lambda route: route.fulfill(json=[]))  # It has not heard of the retry.
    show_job(second_tab, api, parent)

    press(page, "Retry failed rows")
    expect(page.locator(".title .state")).to_have_text("completed")
    assert page.dialogs == [f"Run the 2 failed rows of job {parent.id} again?"]
    retry_id = page.locator("h1").inner_text()
    expect(page.locator(".rows td:last-child .text")).to_have_text(gated(4))
    press(second_tab, "Retry failed rows")
    expect(second_tab.locator("h1")).to_have_text(retry_id)
    assert [status.job for status in api.client.jobs()] == [retry_id, parent.id]

    page.get_by_role("link", name=parent.id).click()
    expect(page.locator("main")).to_contain_text(f"This job was retried as {retry_id} completed")
    expect(page.get_by_role("button", name="Retry")).to_have_count(0)
    page.get_by_role("link", name=retry_id).click()
    expect(page.locator("h1")).to_have_text(retry_id)
    page.get_by_role("link", name="← Jobs").click()
    expect(page.locator(".jobs tbody tr").first).to_contain_text(f"a retry of {parent.id}")


def test_a_button_acts_on_the_job_that_is_shown(page, local_fleet, serve):
    api = serve(local_fleet)
    shown, slow = local_fleet.submit(plain(1)), local_fleet.submit(plain(2))
    page.route(f"**/{slow.id}/statistics", lambda route: None)  # No reply ever comes.
    show_job(page, api, shown)
    page.goto(f"{api.url}/#job/{slow.id}")
    expect(page.locator("main")).to_have_text("Loading…")

    page.go_back()
    expect(page.locator("h1")).to_have_text(shown.id)
    # The page learns of a new address a moment after the browser has it. This makes that moment last.
    page.evaluate("address => history.pushState(null, '', address)", f"#job/{slow.id}")
    with page.expect_response("**/cancel"):
        press(page, "Cancel")
    assert page.dialogs == [f"Cancel job {shown.id}? Its finished rows are kept."]
    assert (shown.status().state, slow.status().state) == ("cancelled", "in_progress")


def test_a_server_that_hangs_is_reported_and_the_time_left_is_hidden(page, api, local_fleet):
    job = local_fleet.submit(gated(4))
    until_rows(job, 2)
    show_job(page, api, job)
    time_left = page.locator(".card", has_text="Time left").locator(".live")
    expect(time_left).to_contain_text(re.compile(r"\d"))
    api.server.freeze()
    expect(page.get_by_role("status")).to_contain_text("The server does not answer. Trying again. What you see is from")
    expect(time_left).to_be_hidden()
    api.server.thaw()
    expect(time_left).to_be_visible()
    expect(page.get_by_role("status")).to_be_empty()


def test_rows_that_end_together_are_charted_at_the_rate_at_which_they_ran(page, api, local_fleet):
    job = local_fleet.submit(plain(1))
    status = job.wait(TIMEOUT)
    store = local_fleet.store
    # It ran for 90 seconds at 127 tokens a second, and all its rows ended in the last of them.
    # The timeline also counts the 5,000 tokens of the rows that it took from another job.
    manifest = records.require(store, keys.manifest(job.id), Manifest)
    store.delete(keys.manifest(job.id))
    records.write(store, keys.manifest(job.id), replace(manifest, reused=Counters(prompt_tokens=5000)))
    seconds, rates = replace(status.seconds, run=90.0), replace(status.per_second, tokens=127.0)
    store.delete(keys.statistics(job.id))
    records.write(store, keys.statistics(job.id), replace(status, seconds=seconds, per_second=rates))
    store.delete_all(keys.timeline(job.id))
    write_point(store, job.id, Point(at=status.ended_at - 1, rows=1, prompt_tokens=5010, completion_tokens=90))
    show_job(page, api, job)
    expect(page.get_by_role("heading", name="over time")).to_have_text("Tokens a second, over time · up to 127")

    write_point(store, job.id, Point(at=status.ended_at - 60, rows=1, prompt_tokens=5000, completion_tokens=30))
    expect(page.get_by_role("heading", name="over time")).to_contain_text("up to 190")  # 11,400 in the last minute.


def test_failed_rows_are_not_green_and_a_message_is_only_its_own_rows(page, api):
    bad_rows = [bad_row(f"bad-{at}", max_tokens=value) for at, value in enumerate((-1, "many", -3))]
    jobs = [api.client.submit(rows) for rows in (bad_rows, [*bad_rows, *rows_of(["a"])], rows_of(["a"]))]
    (cause,) = jobs[0].wait(TIMEOUT).failures
    assert [job.wait(TIMEOUT).state for job in jobs] == ["completed"] * 3
    api.show(page)
    badges = page.locator(".jobs .state")
    expect(badges).to_have_text(["completed", "completed with errors", "every row failed"])
    assert len(set(badges.evaluate_all("badges => badges.map(badge => getComputedStyle(badge).color)"))) == 3
    page.goto(f"{api.url}/#jobs?state=failed")
    expect(badges).to_have_text(["every row failed"])

    page.get_by_role("link", name=jobs[0].id).click()
    expect(page.locator(".title .state.bad")).to_have_text("every row failed")
    expect(page.locator(".errors .text")).to_have_text(f"Line 1: {cause.message}")
    expect(page.locator(".errors")).to_contain_text("The other rows may have other messages.")


def test_a_job_is_paused_and_resumed(page, api, local_fleet):
    job = local_fleet.submit(gated(4))
    show_job(page, api, job)
    press(page, "Pause")
    expect(page.locator(".title .state")).to_have_text("paused")
    assert job.status().paused
    local_fleet.open_gate()
    press(page, "Resume")
    expect(page.locator(".title .state")).to_have_text("completed")


def test_a_lost_worker_is_shown(page, local_fleet, serve):
    local_fleet.controller()
    lost = local_fleet.worker()
    api = serve(local_fleet)
    job = local_fleet.submit(gated(4))
    until_rows(job, 2)
    lost.kill()
    lost.wait()
    local_fleet.open_gate()
    local_fleet.worker()
    status = job.wait(TIMEOUT)
    incident = status.incidents[0]
    show_job(page, api, job)
    expect(page.locator(".card", has_text="Worker time")).to_contain_text(f"{status.shards.repeated} repeated shard")
    expect(page.get_by_role("row").filter(has_text=incident.worker).first).to_contain_text(incident.cause)


def test_a_job_opens_at_its_header_and_fits_a_phone(page, api):
    rows = [bad_row("bad", **{"a_field_that_no_endpoint_has_" * 3: 1}), *rows_of(plain(20))]
    jobs = [api.client.submit(rows, labels={"note": "x" * 100}) for _ in range(5)]
    for job in jobs:
        job.wait(TIMEOUT)
    page.set_viewport_size({"width": 390, "height": 600})
    beyond_the_edge = """() => [...document.querySelectorAll("body *")]
        .filter((node) => node.getBoundingClientRect().right > 390).map((node) => node.outerHTML.slice(0, 80))"""
    api.show(page)
    expect(page.locator(".jobs .bar")).to_have_count(5)
    assert page.evaluate(beyond_the_edge) == []
    assert page.locator(".jobs .bar").first.bounding_box()["width"] > 300

    oldest = page.get_by_role("link", name=jobs[0].id)
    oldest.scroll_into_view_if_needed()
    assert page.evaluate("scrollY") > 0
    oldest.click()
    expect(page.locator("h1")).to_have_text(jobs[0].id)
    assert page.evaluate("scrollY") == 0
    assert page.evaluate(beyond_the_edge) == []
    for error in (".errors .text", ".rows .text.bad"):
        assert page.locator(error).bounding_box()["width"] > 300
