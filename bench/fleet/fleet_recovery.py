"""How soon a shard runs again after `kill -9` and after SIGTERM, with the default leases and the model faked."""

import signal
import time

from comparisons.speed import spread
from fleet.rig import Rig, rig, until
from jobs.job_layer import write_tickets

ROUNDS = 3
ROWS = 5000  # One shard, of 20 seconds.


def measure(stage: Rig, signal_number: int) -> float:
    """The signal comes just after a renewal, which is the worst moment for a lease."""
    first = stage.start("worker", "--model", "fake", FAKE_STEP_SECONDS=1)
    job = stage.client.submit(stage.folder / "batch.jsonl", shard_rows=ROWS)
    until(lambda: job.status().rows.succeeded)
    second = stage.start("worker", "--model", "fake", FAKE_STEP_SECONDS=1)
    stage.wait_for_workers(2)
    stored = job.status().rows.succeeded
    until(lambda: job.status().rows.succeeded > stored)
    log = second.meter.with_suffix(".log")
    assert "started" not in log.read_text()
    first.send_signal(signal_number)
    struck = time.perf_counter()
    until(lambda: "started" in log.read_text())
    seconds = time.perf_counter() - struck
    job.delete()
    second.stop()
    stage.wait_for_workers(0)
    return seconds


if __name__ == "__main__":
    with rig() as stage:
        write_tickets(stage.folder / "batch.jsonl", ROWS)
        stage.start("controller")
        for number in (signal.SIGKILL, signal.SIGTERM):
            print(f"{number.name}: {spread([measure(stage, number) for _ in range(ROUNDS)])} s", flush=True)
