"""Batch jobs, tables, recipes and schedules under seeded faults, with the model faked and one team misbehaving.

It checks every row against its prompt, and exits with 1 if any is lost, doubled or wrong, or if a job hangs.
"""

import argparse
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from statistics import median

from fleet.soaking import loads
from fleet.soaking.fleet import Fleet

KINDS = (loads.batch, loads.table, loads.recipe, loads.schedule)
MAX_JOB_ROWS = 25_000
SMALL_JOBS = 9


def time_small_jobs(fleet: Fleet, name: str) -> list[float]:
    """Return the times that another team waits for ten rows."""
    times = []
    for number in range(SMALL_JOBS):
        began = time.perf_counter()
        loads.batch(fleet, f"{name}-{number}", [f"{name} {number} {row}" for row in range(10)], team="ads")
        times.append(time.perf_counter() - began)
    return times


def check_job(fleet: Fleet, number: int, rows: int) -> Counter[str]:
    kind = KINDS[number % len(KINDS)]
    name = f"{kind.__name__}-{number}"
    prompts = [f"{name} row {row}" for row in range(rows)]
    try:
        answers = kind(fleet, name, prompts)
    except Exception as error:
        print(f"{name} did not finish: {error!r}", flush=True)
        return Counter({"in jobs that did not finish": rows})
    seen = Counter(answers)
    return Counter(
        {
            "right": sum(answer == prompt for answer, prompt in zip(answers, prompts, strict=False)),
            "failed": seen.pop(None, 0),
            "doubled": sum(times - 1 for times in seen.values()),
            "lost": max(0, rows - len(answers)),
        }
    )


def inject(fleet: Fleet, faults: int, seed: int, pause: float) -> Counter[str]:
    chance = random.Random(seed)
    made: Counter[str] = Counter()
    for fault in chance.choices(list(fleet.faults), list(fleet.faults.values()), k=faults):
        time.sleep(chance.uniform(0, 2 * pause))
        assert not fleet.ended_processes(), f"these ended by themselves: {fleet.ended_processes()}"
        fault(chance)
        made[fault.__name__] += 1
    return made


def soak(fleet: Fleet, options: argparse.Namespace) -> tuple[int, Counter[str]]:
    """Return the rows that were run, and what became of them. Jobs go on until the rows and the faults are done."""
    job_rows = max(1, min(MAX_JOB_ROWS, options.rows // (2 * len(KINDS))))
    numbers = count()
    with ThreadPoolExecutor(1 + len(KINDS)) as threads:
        faults = threads.submit(inject, fleet, options.faults, options.seed, options.pause)

        def run_jobs() -> list[Counter[str]]:
            outcomes = []
            while (number := next(numbers)) * job_rows < options.rows or not faults.done():
                outcomes.append(check_job(fleet, number, job_rows))
                print(f"{time.strftime('%X')} job {number}: {dict(+outcomes[-1])}", file=sys.stderr)
            return outcomes

        lanes = [threads.submit(run_jobs) for _ in KINDS]
        outcomes = [outcome for lane in lanes for outcome in lane.result()]
        print("Faults:", dict(faults.result()))
    return len(outcomes) * job_rows, sum(outcomes, Counter())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pause", type=float, default=3.0, help="the mean seconds between two faults")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--folder", type=Path, help="keep the logs and the store in this empty folder")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the fleet's processes are ended.
    with ExitStack() as stack:
        folder = options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        fleet = Fleet(folder, stack, options.workers)
        idle = median(time_small_jobs(fleet, "idle"))
        started, over = threading.Event(), threading.Event()
        threading.Thread(target=loads.misbehave, args=(fleet, started, over), daemon=True).start()
        started.wait()
        beside = time_small_jobs(fleet, "beside")
        slowed = f"{median(beside):.1f} s ({median(beside) / idle:.1f}x), and at worst {max(beside):.1f} s"
        print(f"A small job takes {idle:.1f} s when idle. Beside the careless team it takes {slowed}.", flush=True)
        began = time.monotonic()
        rows, outcomes = soak(fleet, options)
        over.set()
    print(f"{rows:,} rows in {time.monotonic() - began:.0f} s: {dict(outcomes)}")
    return 0 if outcomes == {"right": rows} else 1


if __name__ == "__main__":
    sys.exit(main())
