"""Time and peak memory of a run in which 1% of the rows have changed, against the first run, with the model faked."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import BENCH
from jobs.job_layer import write_tickets


def timed_run(batch: Path) -> tuple[float, float, int]:
    """Return the seconds, the peak in MiB, and the rows that were reused."""
    stats = batch.with_name("stats.json")
    flags = "-o", batch.with_name("out.jsonl"), "--stats", stats
    began = time.perf_counter()
    process = subprocess.Popen([*BENCH, "job_layer", "run", batch, *flags])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return time.perf_counter() - began, peak, json.loads(stats.read_text())["rows"]["reused"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        batch, edited = Path(folder, "batch.jsonl"), Path(folder, "edited.jsonl")
        write_tickets(batch, rows)
        with batch.open() as old, edited.open("w") as new:
            new.writelines(line if at % 100 else line.replace("twice", "thrice") for at, line in enumerate(old))
        first, second = timed_run(batch), timed_run(edited)
    for name, (seconds, peak, reused) in (("First run", first), ("Rerun", second)):
        print(f"{name}: {seconds:.0f} s ({seconds / first[0]:.2f}x), {peak:.0f} MiB at peak, {reused:,} rows reused")


if __name__ == "__main__":
    main()
