"""Rows a second and peak memory of `warmbatch run` with the model faked, at 100,000 and 1,000,000 rows.

Everything but the engine and the tokenizer is real: reading, checking, sorting, the store, the threads and the export.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from warmbatch.cli import app
from warmbatch.models import resolve
from warmbatch_worker.checkpoints.source import ModelSource
from warmbatch_worker.engines.base import SamplingParams, Sequence
from warmbatch_worker.profile import DeviceMemory, WorkerProfile
from warmbatch_worker.request import Request
from warmbatch_worker.result import Answer, Choice, Success
from warmbatch_worker.worker import Worker


class InstantModel:
    """An engine and a processor in one."""

    has_room = True

    def __init__(self) -> None:
        self.waiting: list[Sequence] = []

    def to_sequences(self, request: Request, today: float) -> list[Sequence]:
        return [Sequence([0], SamplingParams(request.sampling, 1), request.seed)]

    def to_result(self, request: Request, sequences: list[Sequence]) -> Success:
        return Success([Answer([Choice("This ticket is about billing.", "stop", 7)])], 40, 7, 12, 0.0)

    def check(self, sequence: Sequence) -> None:
        pass

    def add(self, sequences: list[Sequence]) -> None:
        self.waiting += sequences

    def step(self) -> list[Sequence]:
        finished, self.waiting = self.waiting[:256], self.waiting[256:]
        return finished

    def abort(self, sequences: list[Sequence]) -> None:
        pass


def run_faked() -> None:
    model, profile = InstantModel(), WorkerProfile("fake", "1", "fake", "none", "none", {}, context=8192)
    resolve.find_model = lambda name, *_: ModelSource(name, "1")
    resolve.start_worker = lambda *_: Worker(model, model, profile, lambda: DeviceMemory(0, 0, 0, 0))
    app.main()


def write_tickets(path: Path, rows: int) -> None:
    with path.open("w") as file:
        for row in range(rows):
            ticket = f"Ticket {row * 7919 % rows}: I was charged twice for my order last week. Could you look into it?"
            messages = [{"role": "system", "content": "Name the ticket's topic."}, {"role": "user", "content": ticket}]
            body = {"model": "fake", "messages": messages, "max_tokens": 16, "temperature": 0}
            line = {"custom_id": f"ticket-{row}", "method": "POST", "url": "/v1/chat/completions", "body": body}
            file.write(json.dumps(line) + "\n")


def measure(rows: int) -> int:
    with tempfile.TemporaryDirectory() as folder:
        batch, output = Path(folder, "batch.jsonl"), Path(folder, "out.jsonl")
        write_tickets(batch, rows)
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, __file__, "run", batch, "-o", output])
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        assert status == 0
        with output.open() as lines:
            assert sum(json.loads(line)["custom_id"] == f"ticket-{at}" for at, line in enumerate(lines)) == rows
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{rows:,} rows: {rows / seconds:,.0f} rows/s, {peak / 2**20:,.0f} MiB at peak", flush=True)
    return peak


if __name__ == "__main__":
    if sys.argv[1:2] == ["run"]:
        run_faked()
    small, large = measure(100_000), measure(1_000_000)
    print(f"Peak memory at ten times the rows: {large / small:.2f}x")
