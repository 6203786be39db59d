"""The status page in headless Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.fleet import TIMEOUT, gated, rows_of, until, until_rows

pytestmark = pytest.mark.slow

HOSTILE = "<img src=x onerror=\"document.title='hit'\"></td><script>document.title='hit'</script>"
RECIPE = """
name: facts
model: scribe
rows: 3
sample: {topic: [sea, sky]}
steps: [generate: {column: fact, prompt: "{{ topic }}"}]
"""


@pytest.fixture
def page():
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not browser:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("This needs chromium on the PATH; see setup.sh.")
    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--no-proxy-server"]
    expect.set_options(timeout=TIMEOUT * 1000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=browser, args=quiet) as opened:
        page = opened.new_page()
        page.set_default_timeout(TIMEOUT * 1000)
        yield page


def log_in(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Open").click()


def test_from_the_key_and_the_empty_page_to_cancel_and_retry(page, local_fleet, serve, warmbatch, tmp_path):
    api, requested, errors = serve(local_fleet), [], []
    page.on("request", lambda request: requested.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("dialog", lambda dialog: dialog.accept())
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
    until(lambda: api.http.get(f"/batches/{job.id}/timeline").json())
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
    assert (page.title(), errors, [url for url in requested if not url.startswith(api.url)]) == ("warmbatch", [], [])

    page.get_by_role("button", name="Forget key").click()
    page.goto("about:blank")
    page.goto(f"{api.url}/#key=own-key")
    shown.to_contain_text("nightly")
    assert "own-key" not in page.url
