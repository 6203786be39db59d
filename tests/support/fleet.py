"""A fleet of real processes around a real Redis. Only the model is faked; see fleet_main.py."""

import json
import os
import signal
import time

import psutil
import redis

from support.batches import completion, line
from support.fork_server import COMMAND, FAKE_MODEL, REAL_MODEL, ForkedProcess
from warmbatch import Client
from warmbatch.fleet.redis import redis_keys
from warmbatch.jobs.runner.isolation import read_attempts
from warmbatch.local.servers import free_port
from warmbatch.storage.addresses import unchecked_store_at

TIMEOUT = 120  # Only a test that is failing ever waits this long.


def until(condition):
    """Return the condition's first true value. It is asked ever more rarely, since asking may cost S3 requests."""
    deadline = time.monotonic() + TIMEOUT
    pause = 0.02
    while not (value := condition()):
        assert time.monotonic() < deadline, f"The condition was still false after {TIMEOUT} seconds."
        time.sleep(pause)
        pause = min(1.25 * pause, 0.25)
    return value


def rows_of(prompts, model="echo"):
    """Return Batch rows for the prompts. Row N has the id row-N and an answer of N % 5 + 1 tokens."""
    bodies = (completion(prompt, model=model, max_tokens=at % 5 + 1) for at, prompt in enumerate(prompts))
    return [json.loads(line(f"row-{at}", body)) for at, body in enumerate(bodies)]


def plain(count):
    return [f"row {at:04}" for at in range(count)]


def gated(count, gate="go"):
    """Return prompts of which every other one waits for the gate, so that each shard gets half-way."""
    return [f"{at:04} gate {gate}" if at % 2 else f"{at:04}" for at in range(count)]


class LoggedProcess:
    """Adds what the tests do with a fleet's process to a class like `Popen`. Its output is in the file `log`."""

    def events(self, name=None):
        """Return the log's entries, or those of one event. Every line must be JSON."""
        entries = [json.loads(text) for text in self.log.read_text().split("\n")[:-1]]
        return [entry for entry in entries if name in (None, entry["event"])]

    def freeze(self):
        self.send_signal(signal.SIGSTOP)
        until(self.is_frozen)

    def is_frozen(self):
        return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED

    def thaw(self):
        self.send_signal(signal.SIGCONT)


class FleetProcess(LoggedProcess, ForkedProcess):
    pass


class Fleet:
    def __init__(self, folder, store, server, broker=None):
        self.folder = folder
        self.server = server
        self.processes = []
        self.variables = {"WARMBATCH_STORE": str(store), "WARMBATCH_BROKER": broker or server.url}
        self.client = Client(*self.variables.values())
        self.store = unchecked_store_at(str(store))
        self.redis = redis.Redis("127.0.0.1", server.port)
        self.lease = 2
        (folder / "gates").mkdir()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()
            print(f"--- {process.args[1:]}\n{process.log.read_text()[-3000:]}")

    def start(self, *arguments, main="support.fleet_main", **variables):
        """Start a command. With `main="warmbatch"` its model is real."""
        variables = {name: str(value) for name, value in variables.items()}
        environment = os.environ | self.variables | variables | {"GATES": str(self.folder / "gates")}
        module, preload = (COMMAND, REAL_MODEL) if main == "warmbatch" else (main, FAKE_MODEL)
        log = self.folder / f"{arguments[0]}-{len(self.processes)}.log"
        process = FleetProcess(module, arguments, stdout=log, stderr=log, env=environment, preload=preload)
        process.log = log
        self.processes.append(process)
        return process

    def controller(self, *flags, **variables):
        return self.start("controller", "--lease-seconds", self.lease, "--log-format", "json", *flags, **variables)

    def worker(self, *flags, model="echo", **variables):
        settings = ["--model", model, "--lease-seconds", self.lease, "--log-format", "json"]
        return self.start("worker", *settings, *flags, **variables)

    def serve(self, *flags, **variables):
        port = free_port()
        server = self.start("serve", "--port", port, "--log-format", "json", *flags, **variables)
        until(lambda: server.poll() is not None or "api_ready" in server.log.read_text())
        server.url = f"http://127.0.0.1:{port}"
        return server

    def ready_worker(self, *flags, **variables):
        worker = self.worker(*flags, **variables)
        until(lambda: worker.events("worker_ready"))
        return worker

    def submit(self, prompts, **options):
        job = self.client.submit(rows_of(prompts), **{"shard_rows": 10} | options)
        job.prompts = prompts
        return job

    def open_gate(self, name="go"):
        (self.folder / "gates" / name).touch()

    def backlog(self, model="echo"):
        return self.redis.llen(redis_keys.backlog(model))

    def keys(self, job):
        return list(self.store.list(f"jobs/{job.id}/"))

    def attempts(self, job):
        return [a for shard in range(job.status().shards.total) for a in read_attempts(self.store, job.id, shard)]

    def stored_rows(self, job):
        """Return the index of every row in every chunk, read without the product's help."""
        headers = []
        for key in self.store.list(f"jobs/{job.id}/chunks/"):
            with self.store.get(key) as stream:
                headers.append(json.loads(stream.readline()))
        return sorted(row for header in headers for row in header["rows"])

    def assert_whole(self, job, failed=(), meanwhile=None):
        """Assert that the job ends with each row stored once and beside its prompt, and with usage counted once."""
        status = job.wait(TIMEOUT, meanwhile)
        good = [at for at in range(len(job.prompts)) if at not in failed]
        assert (status.state, status.error) == ("completed", None)
        assert [(result.custom_id, result.text) for result in job.results()] == [
            (f"row-{at}", None if at in failed else prompt) for at, prompt in enumerate(job.prompts)
        ]
        assert self.stored_rows(job) == list(range(len(job.prompts)))
        assert (status.rows.total, status.rows.succeeded, status.rows.failed) == (
            len(job.prompts),
            len(good),
            len(failed),
        )
        assert (status.tokens.prompt, status.tokens.completion) == (len(good), sum(at % 5 + 1 for at in good))
        assert sum(share.rows for share in status.workers) == len(job.prompts)
        return status


def until_rows(job, count):
    until(lambda: job.status().rows.succeeded == count)
