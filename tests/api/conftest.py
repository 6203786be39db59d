import json
import os
import shutil
from contextlib import closing

import httpx
import openai
import pytest

from support.fleet import TIMEOUT, until
from warmbatch import Client

TEAMS = """
search: {keys: [old-key, new-key], max_priority: 5}
ads: {keys: [ads-key], max_queued_rows: 10}
"""


class Team:
    """The API through one key: by the official client, which checks every reply's types, by ours, and raw."""

    def __init__(self, url, key):
        self.url = url
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, _strict_response_validation=True)
        self.http = httpx.Client(base_url=f"{url}/v1", headers={"Authorization": f"Bearer {key}"}, timeout=TIMEOUT)
        self.client = Client(url=url, api_key=key)

    def show(self, page, address=""):
        """Open the status page with this team's key, at an address such as `#job/ID`."""
        page.goto(f"{self.url}/#key={self.openai.api_key}")
        page.locator("#team", has_text="Team").wait_for(state="attached")
        if address:
            page.goto(f"{self.url}/{address}")

    def upload(self, rows, name="batch.jsonl", **fields):
        content = rows if isinstance(rows, bytes) else "".join(f"{json.dumps(row)}\n" for row in rows).encode()
        return self.openai.files.create(file=(name, content), purpose="batch", **fields)

    def create(self, rows, endpoint="/v1/completions", completion_window="24h", **fields):
        file_id = rows if isinstance(rows, str) else self.upload(rows).id
        create = self.openai.batches.create
        return create(input_file_id=file_id, endpoint=endpoint, completion_window=completion_window, **fields)

    def once(self, batch, condition):
        return until(lambda: condition(now := self.openai.batches.retrieve(batch.id)) and now)

    def ended(self, batch):
        return self.once(batch, lambda now: now.status in ("completed", "failed", "expired", "cancelled"))

    def lines(self, file_id):
        content = self.openai.files.content(file_id).content
        assert len(content) == self.openai.files.retrieve(file_id).bytes
        return [json.loads(line) for line in content.splitlines()]


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Yield a function that starts a fleet's API and returns the default team, whose `other(key)` gives another."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (teams := tmp_path / "teams.yaml").write_text(TEAMS)
    opened = []

    def start(fleet, *flags):
        def team(key):
            opened.append(Team(server.url, key))
            return opened[-1]

        server = fleet.serve("--model", "echo", "--teams", teams, *flags, WARMBATCH_API_KEY="own-key")
        own = team("own-key")
        own.server = server
        own.other = team
        own.teams_file = teams
        return own

    yield start
    for team in opened:
        with closing(team.http), closing(team.openai):
            pass


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("This needs chromium on the PATH; see setup.sh.")
    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--no-proxy-server"]
    from playwright.sync_api import expect, sync_playwright  # The environment of the lowest versions lacks it.

    expect.set_options(timeout=TIMEOUT * 1000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=quiet) as opened:
        yield opened


@pytest.fixture
def page(browser):
    """Yield a tab in Tokyo that accepts every dialog, and keeps their words in `dialogs`. No script in it may fail."""
    with browser.new_context(locale="en-US", timezone_id="Asia/Tokyo") as context:
        context.set_default_timeout(TIMEOUT * 1000)
        page = context.new_page()
        page.dialogs = []
        errors = []

        def accept(dialog):
            page.dialogs.append(dialog.message)
            dialog.accept()

        page.on("dialog", accept)
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        assert errors == []
