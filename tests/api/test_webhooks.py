"""Webhooks, as OpenAI's client verifies them, and usage."""

import base64
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
import pytest

from support.fleet import TIMEOUT, plain, rows_of, until

pytestmark = pytest.mark.slow

SECRET = "whsec_" + base64.b64encode(b"thirty-two bytes for the hook...").decode()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        status = self.server.status
        self.server.calls.append((status, body, dict(self.headers)))
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver(tmp_path):
    """A receiver for the default team. That of `search` takes connections and never answers."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server, socket.create_server(("127.0.0.1", 0)) as dead:
        server.calls, server.status, server.file = [], 200, tmp_path / "webhooks.yaml"
        ports = {"default": server.server_port, "search": dead.getsockname()[1]}
        teams = {team: {"url": f"http://127.0.0.1:{port}/hook", "secret": SECRET} for team, port in ports.items()}
        server.file.write_text(json.dumps(teams))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_an_event_comes_through_failures_and_a_restart(local_fleet, serve, receiver):
    own = serve(local_fleet)
    search = own.other("new-key")
    receiver.status = 500
    controller = local_fleet.controller("--webhooks", receiver.file)
    local_fleet.worker()
    search.ended(search.create(rows_of(plain(1))))
    batch = own.create(rows_of(plain(2)))
    until(lambda: len(receiver.calls) >= 2)
    controller.kill()
    receiver.status = 204
    local_fleet.controller("--webhooks", receiver.file)
    until(lambda: not list(local_fleet.store.list("webhooks/events/default/")))

    status, body, headers = receiver.calls[-1]
    event = own.openai.webhooks.unwrap(body, headers, secret=SECRET)
    assert (status, event.type, event.data.id) == (204, "batch.completed", batch.id)
    assert {headers["webhook-id"] for _, _, headers in receiver.calls} == {event.id}
    with pytest.raises(openai.InvalidWebhookSignatureError):
        own.openai.webhooks.unwrap(body + b" ", headers, secret=SECRET)
    assert SECRET not in controller.log.read_text()


def test_the_runs_of_recipes_and_schedules_are_announced(local_fleet, serve, receiver, warmbatch, tmp_path):
    own = serve(local_fleet)
    controller = local_fleet.controller("--webhooks", receiver.file)
    local_fleet.worker(model="scribe")
    until(lambda: list(local_fleet.store.list("webhooks/teams/")))
    (table := tmp_path / "in.csv").write_text("text\na\n")
    recipe = "name: r\nmodel: scribe\nsource: in.csv\nsteps: [generate: {column: a, prompt: '{{ text }}'}]"
    (tmp_path / "r.yaml").write_text(recipe)
    assert warmbatch("schedule", "add", "s", tmp_path / "r.yaml", "--cron", "0 0 29 2 *").status == 0
    run = warmbatch("schedule", "run", "s").out.strip()
    until(lambda: controller.events("run_ended"))
    table.unlink()
    assert warmbatch("schedule", "run", "s").status == 2
    (job := local_fleet.submit(plain(1))).cancel()
    until(lambda: len(receiver.calls) >= 4 and not list(local_fleet.store.list("webhooks/events/")))
    events = [own.openai.webhooks.unwrap(body, headers, secret=SECRET) for _, body, headers in receiver.calls]
    assert {(event.type, event.data.id) for event in events} == {
        ("recipe_run.completed", run),
        ("schedule_run.completed", run),
        ("schedule_run.failed", None),
        ("batch.cancelled", f"batch_{job.id}"),
    }


@pytest.mark.parametrize("entry", ["{url: 'ftp://h/private', secret: private-private-private}", "{url: 'http://h'}"])
def test_a_wrong_file_is_refused_without_quoting_it(local_fleet, tmp_path, entry):
    (file := tmp_path / "hooks.yaml").write_text(f"ads: {entry}")
    controller = local_fleet.controller("--webhooks", file)
    assert controller.wait(TIMEOUT) == 2
    log = controller.log.read_text().replace(str(tmp_path), "")
    assert ("line 1: Write each team as" in log, "private" in log) == (True, False)


def test_usage_is_by_team_label_and_day(local_fleet, serve, warmbatch):
    local_fleet.controller()
    local_fleet.worker()
    own = serve(local_fleet)
    search = own.other("new-key")
    for team, rows, labels in [(search, 2, {"app": "a"}), (search, 3, {"app": "a"}), (search, 1, {}), (own, 4, {})]:
        team.ended(team.create(rows_of(plain(rows)), metadata=labels))
    until(lambda: not list(local_fleet.store.list("active/")))
    lines = search.client.usage(label="app")
    by_label = {label: sum(line.usage.rows for line in lines if line.label == label) for label in ("a", None)}
    assert (by_label, all(line.usage.worker_seconds > 0 for line in lines)) == ({"a": 5, None: 1}, True)
    assert search.client.usage(until="2020-01-01") == []
    everyone = json.loads(warmbatch("usage", "--json").out)
    assert ({line["team"] for line in everyone}, sum(line["usage"]["rows"] for line in everyone)) == (
        {"default", "search"},
        10,
    )
    assert "WORKER-SECONDS" in warmbatch("usage", "--label", "app").out
