"""One warm worker behind Redis and S3 against `warmbatch run`, taking turns, on the real model."""

import argparse
import json
import math
import time
from pathlib import Path
from statistics import mean, median

import workloads
from rig import Rig, rig
from speed import spread

SEATS = 64


def write_long_tail(path: Path) -> Path:
    """One answer in a hundred is a hundred times longer."""
    with path.open("w") as file:
        for row in range(2000):
            body = workloads.chat(f"Count on from {row:04}.", 400 if row % 100 == 7 else 4)
            line = {"custom_id": str(row), "method": "POST", "url": "/v1/chat/completions", "body": body}
            print(json.dumps(line), file=file)
    return path


def by_run(stage: Rig, batch: Path, shard_rows: int, flags: list) -> tuple[float, int, list[dict]]:
    folder = stage.folder / f"run-{time.time_ns()}"
    folder.mkdir()
    files = ["-o", folder / "out.jsonl", "--stats", folder / "stats.json", "--store", folder / "store"]
    process = stage.start("run", batch, *files, "--shard-rows", shard_rows, *flags)
    assert process.wait() == 0
    figures = json.loads((folder / "stats.json").read_text())
    return figures["seconds"]["run"], figures["tokens"]["completion"], process.readings("step")


def by_fleet(stage: Rig, batch: Path, shard_rows: int, flags: list) -> tuple[float, int, list[dict]]:
    """A new worker each time, so that its prefix cache is as empty as that of `run`."""
    controller, worker = stage.start("controller"), stage.start("worker", "--model", workloads.MODEL, *flags)
    stage.wait_for_workers(1)
    job = stage.client.submit(batch, shard_rows=shard_rows)
    began = time.perf_counter()
    status = job.wait()
    assert job.save(stage.folder / "out.jsonl") == status.rows.succeeded
    seconds = time.perf_counter() - began
    worker.stop()
    controller.stop()
    return seconds, status.tokens.completion, worker.readings("step")


def fullness(steps: list[dict]) -> float:
    """The batch's share of its seats, from the job's first step until its last row has entered."""
    entries = [at for at, step in enumerate(steps) if step["admitted"]]
    return mean(step["running"] for step in steps[entries[1] : entries[-1]]) / SEATS  # The warm-up came first.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the public data")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-long-tail", dest="long_tail", action="store_false")
    options = parser.parse_args()
    with rig() as stage:
        workloads.main(options.data, stage.folder)
        mixed = stage.folder / "mixed.jsonl"
        shard_rows = math.ceil(len(mixed.read_text().splitlines()) / 10)
        seconds, tokens = {by_run: [], by_fleet: []}, set()
        for round in range(options.rounds):
            for way in (by_fleet, by_run) if round % 2 else (by_run, by_fleet):
                took, generated, _ = way(stage, mixed, shard_rows, [])
                seconds[way].append(took)
                tokens.add(generated)
                print(f"{way.__name__}: {took:.1f} s", flush=True)
        assert len(tokens) == 1
        print(f"mixed in 10 shards: run {spread(seconds[by_run])} s, fleet {spread(seconds[by_fleet])} s")
        print(f"The fleet's share of run's tokens/s: {median(seconds[by_run]) / median(seconds[by_fleet]):.1%}")
        for way in seconds if options.long_tail else ():
            took, _, steps = way(stage, write_long_tail(stage.folder / "tail.jsonl"), 100, ["--max-num-seqs", SEATS])
            print(f"Long tail, {way.__name__}: {took:.1f} s, batch {fullness(steps):.1%} full", flush=True)


if __name__ == "__main__":
    main()
