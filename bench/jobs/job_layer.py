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

from common import BENCH
from common.fake_model import InstantModel, use_for_every_name
from warmbatch.cli import app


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
        process = subprocess.Popen([*BENCH, "job_layer", "run", batch, "-o", output])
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
        use_for_every_name(InstantModel())
        app.main()
    small, large = measure(100_000), measure(1_000_000)
    print(f"Peak memory at ten times the rows: {large / small:.2f}x")
