"""The work of a soak. Each kind returns the answers in the order of its prompts, and None for a row that failed."""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import TypeVar

import httpx
import pyarrow.parquet as pq

from fleet.echo import MODEL
from fleet.soaking.fleet import Fleet
from warmbatch import Client, WarmbatchError

Returned = TypeVar("Returned")
Answers = list[str | None]

HUNG_SECONDS = 1800
_TRIES = 60
_SLOW = "{% for a in text | list %}{% for b in text | list %}{% if a == b %}{% endif %}{% endfor %}{% endfor %}."


def batch(fleet: Fleet, name: str, prompts: list[str], team: str = "search") -> Answers:
    client = fleet.client(team)
    rows = [
        {"custom_id": str(number), "url": "/v1/completions", "body": {"model": MODEL, "prompt": prompt}}
        for number, prompt in enumerate(prompts)
    ]
    return _answers(client, _again(lambda: client.submit(rows, idempotency_key=name)).id)


def table(fleet: Fleet, name: str, prompts: list[str]) -> Answers:
    client = Client()
    path = _write_table(fleet, name, prompts)
    job = _again(lambda: client.submit(path, model=MODEL, prompt="{{ text }}", idempotency_key=name))
    return _answers(client, job.id)


def recipe(fleet: Fleet, name: str, prompts: list[str]) -> Answers:
    steps = [{"generate": {"column": "answer", "prompt": "{{ text }}"}}]
    source = str(_write_table(fleet, name, prompts))
    (file := fleet.folder / f"{name}.yaml").write_text(
        json.dumps({"name": name, "model": MODEL, "source": source, "steps": steps})
    )
    _again(lambda: _command("recipe", "submit", file, "--wait", "-o", fleet.folder / name))
    return pq.read_table(fleet.folder / name / "data")["answer"].to_pylist()


def schedule(fleet: Fleet, name: str, prompts: list[str]) -> Answers:
    """It is due every minute, and takes all its rows in the first run."""
    asking = "--model", MODEL, "--prompt", "{{ text }}", "--limit", len(prompts), "--replace"
    _again(
        lambda: _command("schedule", "add", name, _write_table(fleet, name, prompts), "--cron", "* * * * *", *asking)
    )
    client = Client()

    def jobs_with_rows() -> list[str]:
        """A controller that dies as it creates a job may leave an empty one behind, which fails."""
        return [status.job for status in client.jobs(labels={"schedule": name}) if status.rows.total]

    deadline = time.monotonic() + HUNG_SECONDS
    while not (jobs := _again(jobs_with_rows)):
        assert time.monotonic() < deadline, f"{name} never fired"
        time.sleep(5)
    answers = _answers(client, jobs[0])
    assert _again(jobs_with_rows) == jobs[:1], f"{name} ran its rows again"
    _again(lambda: _command("schedule", "remove", name))
    return answers


def misbehave(fleet: Fleet, started: threading.Event, over: threading.Event) -> None:
    """Keep slow templates, runaway templates, a flood of small batches and a huge constraint in the fleet."""
    client = fleet.client("careless")
    api = httpx.Client(base_url=f"{fleet.url}/v1", headers={"Authorization": "Bearer careless"}, timeout=60)

    def upload(name: str, content: str) -> str:
        return api.post("/files", files={"file": (name, content)}, data={"purpose": "batch"}).json()["id"]

    row = {"custom_id": "a", "url": "/v1/completions", "body": {"model": MODEL, "prompt": "a"}}
    small = upload("small.jsonl", json.dumps(row))
    wide = upload("wide.csv", "text\n" + "word " * 100_000)
    long = upload("long.csv", "text\n" + f"{'x' * 500}\n" * 10_000)
    jobs = [
        (wide, {"prompt": "{{ text }}", "choice": list(map(str, range(100_000)))}),
        (wide, {"prompt": "{% for word in text.split() %}{{ text }}{% endfor %}"}),
        *[(small, {})] * 150,
        *[(long, {"prompt": _SLOW})] * 16,
    ]
    while not over.is_set():
        for file_id, options in jobs:
            with suppress(httpx.HTTPError):
                api.post("/jobs", json={"input_file_ids": [file_id], "options": options})
        started.set()
        over.wait(120)
        with suppress(WarmbatchError):
            for status in takewhile(lambda _: not over.is_set(), islice(client.jobs(), 2 * len(jobs))):
                if not status.is_final:
                    client.job(status.job).cancel()


def _answers(client: Client, job_id: str) -> Answers:
    job = client.job(job_id)
    status = job.wait(HUNG_SECONDS)
    assert status.state == "completed", f"job {job_id} is {status.state}: {status.error}"
    return _again(lambda: [result.text for result in job.results()])


def _write_table(fleet: Fleet, name: str, prompts: list[str]) -> Path:
    (path := fleet.folder / f"{name}.csv").write_text("\n".join(["text", *prompts]))
    return path


def _command(*arguments: object) -> None:
    command = [sys.executable, "-m", "warmbatch", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=HUNG_SECONDS)
    if done.returncode:
        raise WarmbatchError(done.stderr[-500:])


def _again(call: Callable[[], Returned]) -> Returned:
    """Repeat what was refused during an outage, as its user would."""
    for _ in range(_TRIES):
        with suppress(WarmbatchError):
            return call()
        time.sleep(1)
    return call()
