"""A job's time beside one busy process and on a quiet machine, against OpenMP's own way of waiting.

Each way has a warm worker in a process of its own, which imported torch before warmbatch. They take turns.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import median

WAYS = {"warmbatch": {}, "OpenMP's default": {"GOMP_SPINCOUNT": "300000"}}
JOBS = {"1 row": (1, 48), "16 rows": (16, 24)}  # With the tokens of each answer.


def serve() -> None:
    """Run the job that each line of the input names, and print its seconds."""
    import torch  # noqa: F401

    from common import in_process
    from common.workloads import MODEL, chat

    worker = in_process.start(MODEL)
    for line in sys.stdin:
        rows, tokens = JOBS[line.strip()]
        seconds, _ = in_process.run(worker, [chat(f"Tell me about the number {row}.", tokens) for row in range(rows)])
        print(seconds, flush=True)


def seconds_of(worker: subprocess.Popen, job: str) -> float:
    print(job, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def quiet_seconds(worker: subprocess.Popen, job: str) -> float:
    time.sleep(1.5)  # The other worker's turn was load too.
    return seconds_of(worker, job)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    with ExitStack() as stack:
        workers = []
        for variables in WAYS.values():
            command = [sys.executable, "-c", "from engine import busy; busy.serve()"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            workers.append(
                stack.enter_context(subprocess.Popen(command, cwd=sys.path[0], env=os.environ | variables, **pipes))
            )
            seconds_of(workers[-1], "1 row")
        ours, default = workers
        for job in JOBS:
            pairs = [(quiet_seconds(ours, job), quiet_seconds(default, job)) for _ in range(rounds)]
            quiet, default_quiet = map(median, zip(*pairs, strict=True))
            with busy_process():
                busy = median(seconds_of(ours, job) for _ in range(5))
                default_busy = seconds_of(default, job)
            print(f"{job}, quiet: {quiet:.2f} s, {median(own / other for own, other in pairs):.3f}x the default's")
            print(f"{job}, busy: {busy / quiet:.2f}x the quiet time; the default {default_busy / default_quiet:.2f}x")


if __name__ == "__main__":
    main()
