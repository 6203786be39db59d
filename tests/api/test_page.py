"""The status page in headless Chromium: the key, the list of jobs and the schedules. See also test_job_page.py."""

import re
import time

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from support.fleet import gated, plain, rows_of, until, until_rows
from warmbatch.api.job_search import SEARCHED_AT_ONCE
from warmbatch.fleet.schedules.policy import next_trigger
from warmbatch.fleet.schedules.records import latest_definition, trigger_log
from warmbatch.jobs.records import read_job, write_job
from warmbatch.storage import records

pytestmark = pytest.mark.slow

HOSTILE = "<img src=x onerror=\"document.title='hit'\"></td><script>document.title='hit'</script>"
RECIPE = """
name: facts
model: scribe
rows: 3
sample: {topic: [sea, sky]}
steps: [generate: {column: fact, prompt: "{{ topic }}"}]
"""


def log_in(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Open").click()


def test_from_the_key_and_the_empty_page_to_cancel_and_retry(page, local_fleet, serve, warmbatch, tmp_path):
    api, requested = serve(local_fleet), []
    page.on("request", lambda request: requested.append(request.url))
    shown = expect(page.locator("body"))
    assert page.goto(api.url).status == 401
    log_in(page, "wrong")
    shown.to_contain_text("does not know that key")
    log_in(page, "own-key")
    for words in ("There are no jobs yet", f"--url {api.url} --model echo", "No controller is running"):
        shown.to_contain_text(words)
    grounds = set()
    for scheme in ("dark", "light"):
        page.emulate_media(color_scheme=scheme)
        grounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(grounds) == 2

    local_fleet.controller()
    for model in ("echo", "scribe", "slow-to-load"):
        local_fleet.worker(model=model)
    (recipe := tmp_path / "facts.yaml").write_text(RECIPE)
    assert warmbatch("schedule", "add", "nightly", recipe, "--cron", "0 0 29 2 *").status == 0
    assert warmbatch("recipe", "submit", recipe, "--wait").status == 0
    rows = rows_of([HOSTILE, *gated(3)])
    rows += [{**rows[0], "custom_id": HOSTILE, "body": {"prompt": "a", HOSTILE: 1}}]
    job = api.client.submit(rows, labels={"note": HOSTILE}, shard_rows=1)
    until_rows(job, 3)
    page.reload()
    for row, words in (
        (job.id, ["in progress", "3 of 5, 1 failed", "rows/s", HOSTILE]),
        ("slow-to-load", ["starting", "weights"]),
        ("no device", ["ready"]),
        ("nightly", ["0 0 29 2 *"]),
        ("1. generate", ["3"]),
    ):
        for each in words:
            expect(page.get_by_role("row").filter(has_text=row).first).to_contain_text(each)
    shown.to_contain_text("3 of 3 accepted")

    page.get_by_role("link", name=job.id).click()
    expect(page.locator(".rows tbody tr").first.locator(".text")).to_have_text([HOSTILE, HOSTILE])
    shown.to_contain_text("unsupported_parameter")
    shown.to_contain_text("Prefix saving")
    expect(page.locator("svg.chart")).to_be_visible()
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator(".state")).to_have_text("cancelled")
    expect(page.locator("svg.chart")).to_be_visible()
    assert page.locator("main img, main script").count() == 0
    local_fleet.open_gate()
    page.get_by_role("button", name="Retry").click()
    shown.to_contain_text(f"a retry of {job.id}")
    shown.to_contain_text("4 of 5, 1 failed")

    page.get_by_role("button", name="Forget key").click()
    log_in(page, "ads-key")
    shown.to_contain_text("Your team has no batch")
    page.get_by_role("link", name="warmbatch").click()
    shown.to_contain_text("There are no jobs yet")
    assert not {"nightly", "slow-to-load"} & set(page.locator("body").inner_text().split())
    assert (page.title(), [url for url in requested if not url.startswith(api.url)]) == ("warmbatch", [])

    page.get_by_role("button", name="Forget key").click()
    page.goto("about:blank")
    page.goto(f"{api.url}/#key=own-key")
    shown.to_contain_text("nightly")
    assert "own-key" not in page.url


def expect_listed(page, *ids):
    expect(page.locator(".jobs td:first-child > a")).to_have_text(list(ids))


def apply_filter(page, *, label="", model="", state="any"):
    page.get_by_label("Label or id").fill(label)
    page.get_by_label("Model").fill(model)
    page.get_by_label("State").select_option(label=state)
    with page.expect_navigation():
        page.get_by_role("button", name="Filter").click()


def test_jobs_are_filtered_in_the_address_and_back_keeps_the_filter(page, local_fleet, serve):
    api = serve(local_fleet)
    long_label = "quarterly-report-for-the-northern-region & #" + "x" * 60 + "-END"
    cancelled = local_fleet.submit(plain(1), labels={"project": long_label})
    cancelled.cancel()
    paused = local_fleet.submit(plain(1), labels={"project": "search"})
    paused.pause()
    other = local_fleet.submit(plain(1), model="org/Other-7B", labels={"project": "search-2"})
    api.show(page)
    expect_listed(page, other.id, paused.id, cancelled.id)
    cell = page.get_by_role("cell").filter(has_text=long_label)
    assert cell.evaluate("cell => [cell, ...cell.querySelectorAll('*')].every(e => e.scrollWidth <= e.clientWidth)")

    for wanted, jobs in (
        ({"state": "cancelled"}, [cancelled]),
        ({"state": "paused"}, [paused]),
        ({"model": "other-7b"}, [other]),
        ({"label": "project=search"}, [paused]),
        ({"label": f"batch_{cancelled.id}"}, [cancelled]),
        ({"label": "SEARCH", "state": "in progress"}, [other, paused]),
        ({"label": "search", "state": "in progress", "model": "echo"}, [paused]),
    ):
        apply_filter(page, **wanted)
        expect_listed(page, *(job.id for job in jobs))
    assert page.url == f"{api.url}/#jobs?state=in_progress&label=search&model=echo"
    for come_back in (page.go_back, page.get_by_role("link", name="← Jobs").click):
        page.get_by_role("link", name=paused.id).click()
        expect(page.locator("h1")).to_have_text(paused.id)
        come_back()
        expect_listed(page, paused.id)
        expect(page.get_by_label("Model")).to_have_value("echo")
        expect(page.get_by_label("State")).to_have_value("in_progress")

    apply_filter(page, label="nothing")
    expect(page.locator("main")).to_contain_text("No job matches.")
    page.get_by_role("link", name="Clear").click()
    page.get_by_role("link", name=long_label).click()
    expect_listed(page, cancelled.id)
    for address, job in ((f"#job/batch_{paused.id}", paused), (f"#batch_{other.id}", other)):
        page.goto(f"{api.url}/{address}")
        expect(page.locator("h1")).to_have_text(job.id)


def test_a_search_goes_through_a_thousand_jobs_a_few_hundred_at_a_time(page, local_fleet, serve):
    api = serve(local_fleet)
    oldest = local_fleet.submit(plain(1), labels={"kind": "rare"})
    record = read_job(local_fleet.store, oldest.id)
    common = replace(record.options, labels={"kind": "common"})
    newest_first = [records.new_id(record.created_at + at) for at in range(2 * SEARCHED_AT_ONCE, 0, -1)]
    for job_id in newest_first:
        write_job(local_fleet.store, replace(record, id=job_id, options=common))
    first = api.http.get("/jobs?label=rare").json()
    last_id = newest_first[SEARCHED_AT_ONCE - 1]
    assert first == {"data": [], "has_more": True, "last_id": last_id, "searched": SEARCHED_AT_ONCE}
    assert api.other("ads-key").http.get(f"/jobs?label={oldest.id}").json()["data"] == []

    api.show(page, "#jobs?label=rare")
    expect_listed(page, oldest.id)
    oldest.cancel()
    expect(page.locator(".jobs .state")).to_have_text("cancelled")
    apply_filter(page, label="common")
    expect_listed(page, *newest_first[:20])
    page.get_by_role("link", name="Older").click()
    expect_listed(page, *newest_first[20:40])
    assert "label=common" in page.url


def test_a_schedule_shows_its_missed_runs_and_leads_to_a_failed_one(page, local_fleet, serve, warmbatch, tmp_path):
    api = serve(local_fleet)
    (table := tmp_path / "counts.csv").write_text("count\nmany\n")
    (recipe := tmp_path / "facts.yaml").write_text(RECIPE)
    leap_day = ("--cron", "0 0 29 2 *")
    job_options = ("--model", "echo", "--prompt", "{{ count | int }}", "--raw")
    assert warmbatch("schedule", "add", "counting", table, *leap_day, *job_options).status == 0
    assert warmbatch("schedule", "add", "nightly", recipe, *leap_day).status == 0
    schedule = latest_definition(local_fleet.store, "counting")
    missed = next_trigger(schedule, None, "missed", due=1_709_164_800, count=3, now=time.time())  # 2024-02-29, 0:00 UTC
    assert trigger_log(local_fleet.store, "counting").try_append(0, missed)
    local_fleet.controller()
    local_fleet.worker()
    assert warmbatch("schedule", "run", "counting").status == 0
    (status,) = local_fleet.client.jobs()
    until(lambda: local_fleet.client.job(status.job).status().is_final)
    assert warmbatch("schedule", "run", "nightly").status == 0
    step = until(lambda: next(iter(local_fleet.client.jobs(labels={"recipe": "facts"})), None))
    local_fleet.client.job(step.job).cancel()
    until(lambda: api.http.get("/datasets").json()["schedules"][1]["last"]["outcome"] == "failed")

    api.show(page)
    schedules = page.locator("section", has=page.get_by_role("heading", name="Schedules")).locator("tbody tr")
    expect(schedules.first).to_contain_text("3 runs missed, the last due Feb 29, 09:00 GMT+9")
    expect(schedules.locator(".state")).to_have_text(["failed", "failed"])
    assert not re.findall(r"\d\d:\d\d(?! GMT\+9)", page.locator("main").inner_text())
    schedules.first.get_by_role("link", name="Its job").click()
    expect(page.locator("h1")).to_have_text(status.job)
    page.go_back()
    schedules.last.get_by_role("link", name="Its jobs").click()
    expect_listed(page, step.job)
