"""One warm worker behind Redis and S3 against `warmbatch run`, on the real model.

By default the two take turns, and the fleet's services take time from its worker. With `--side-by-side` they run at
once with a core each, so that the services and the host's drift weigh on both alike.
"""

import argparse
import json
import math
import os
import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from common import workloads
from comparisons.speed import spread
from fleet.rig import Metered, Rig, rig, until

SEATS = 64
SHARDS = 10


def write_long_tail(path: Path, rows: int) -> Path:
    """One answer in a hundred is a hundred times longer."""
    with path.open("w") as file:
        for row in range(rows):
            body = workloads.chat(f"Count on from {row:04}.", 400 if row % 100 == 7 else 4)
            line = {"custom_id": str(row), "method": "POST", "url": "/v1/chat/completions", "body": body}
            print(json.dumps(line), file=file)
    return path


class Timing(NamedTuple):
    seconds: float
    tokens: int
    steps: list[dict]


class Race:
    """One job, for both `run` and a new worker, whose prefix cache is as empty as that of `run`."""

    def __init__(self, stage: Rig, batch: Path, flags: list) -> None:
        self._stage = stage
        self._batch = batch
        self._flags = flags
        self._shard_rows = math.ceil(len(batch.read_text().splitlines()) / SHARDS)

    def in_turn(self, round: int) -> tuple[Timing, Timing]:
        """Return the timings of `run` and of the fleet. Which of them begins changes from round to round."""
        if round % 2:
            fleet = self._submit(*self._start_fleet())
            return self._finish_run(self._start_run()), fleet
        return self._finish_run(self._start_run()), self._submit(*self._start_fleet())

    def side_by_side(self, round: int) -> tuple[Timing, Timing]:
        cores = sorted(os.sched_getaffinity(0))
        fleet = self._start_fleet(cores[round % 2])
        run = self._start_run(cores[1 - round % 2])
        until(lambda: run.meter.exists() and any(step["running"] > 1 for step in run.readings("step")))
        timing = self._submit(*fleet)
        return self._finish_run(run), timing

    def _start(self, core: int | None, *arguments: object) -> Metered:
        process = self._stage.start(*arguments, *self._flags)
        if core is not None:
            os.sched_setaffinity(process.pid, {core})
        return process

    def _start_run(self, core: int | None = None) -> Metered:
        self._folder = Path(tempfile.mkdtemp(dir=self._stage.folder))
        files = "-o", self._folder / "out.jsonl", "--stats", self._folder / "stats.json"
        options = "--store", self._folder / "store", "--shard-rows", self._shard_rows
        return self._start(core, "run", self._batch, *files, *options)

    def _finish_run(self, process: Metered) -> Timing:
        assert process.wait() == 0
        figures = json.loads((self._folder / "stats.json").read_text())
        return Timing(figures["seconds"]["run"], figures["tokens"]["completion"], process.readings("step"))

    def _start_fleet(self, core: int | None = None) -> tuple[Metered, Metered]:
        processes = self._stage.start("controller"), self._start(core, "worker", "--model", workloads.MODEL)
        self._stage.wait_for_workers(1)
        return processes

    def _submit(self, controller: Metered, worker: Metered) -> Timing:
        job = self._stage.client.submit(self._batch, shard_rows=self._shard_rows)
        began = time.perf_counter()
        status = job.wait()
        assert job.save(self._stage.folder / "out.jsonl") == status.rows.succeeded
        seconds = time.perf_counter() - began
        worker.stop()
        controller.stop()
        return Timing(seconds, status.tokens.completion, worker.readings("step"))


def fullness(steps: list[dict]) -> float:
    """The batch's share of its seats, from the job's first step until its last row has entered."""
    entries = [at for at, step in enumerate(steps) if step["admitted"]]
    return mean(step["running"] for step in steps[entries[1] : entries[-1]]) / SEATS  # The warm-up came first.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the public data")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--share", type=float, default=1.0, help="take only this share of each job's rows")
    parser.add_argument("--side-by-side", action="store_true")
    options = parser.parse_args()
    with rig() as stage:
        bodies = list(workloads.mixed(options.data))
        mixed = workloads.write(stage.folder / "mixed.jsonl", bodies[: int(options.share * len(bodies))])
        tail = write_long_tail(stage.folder / "tail.jsonl", int(options.share * 2000))
        for batch, flags in ((mixed, []), (tail, ["--max-num-seqs", SEATS])):
            race = Race(stage, batch, flags)
            rounds = list(map(race.side_by_side if options.side_by_side else race.in_turn, range(options.rounds)))
            assert len({timing.tokens for pair in rounds for timing in pair}) == 1
            run, fleet = (spread([timing.seconds for timing in side]) for side in zip(*rounds, strict=True))
            shares = spread([100 * by_run.seconds / by_fleet.seconds for by_run, by_fleet in rounds])
            print(f"{batch.stem}: run {run} s, the fleet {fleet} s, and so {shares}% of run's tokens/s", flush=True)
        print(f"In the long tail, the fleet's batch was {fullness(rounds[-1][1].steps):.1%} full.")


if __name__ == "__main__":
    main()
