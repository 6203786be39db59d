"""Speculation against none, taking turns on one warm worker: on a job that copies, and on jobs where it cannot pay."""

import argparse
import statistics
import time
from pathlib import Path

from common import workloads
from common.in_process import run, start
from warmbatch_worker.worker import Worker


def jobs(data: Path) -> dict[str, list[dict]]:
    problems = workloads.rows(data / "gsm8k_test_300.jsonl")
    texts = (" ".join(each["question"] for each in problems[at : at + 3]) for at in range(0, 24, 3))
    ask = "Repeat this text word for word, but write numbers as digits.\n\n"
    mixed = list(workloads.mixed(data))
    return {
        "copy": [workloads.chat(ask + text, 128) for text in texts],
        "one": [workloads.chat(problems[0]["question"], 128)],
        "sampled": [body | {"temperature": 1.0, "max_tokens": 96} for body in mixed[:8]],
        "mixed": mixed,
    }


def timed(owner: object, name: str, seconds: list[float]) -> None:
    call = getattr(type(owner), name)

    def wrapper(*arguments: object) -> object:
        began = time.perf_counter()
        result = call(owner, *arguments)
        seconds.append(time.perf_counter() - began)
        return result

    setattr(owner, name, wrapper)


def compare(worker: Worker, name: str, bodies: list[dict], rounds: int) -> None:
    speculator, pairs, deciding = worker.engine.speculator, [], []
    for owner, method in (
        (speculator, "_max_lengths"),
        (speculator, "_choose"),
        (speculator.drafter, "record_accepted"),
    ):
        timed(owner, method, deciding)
    for turn in range(rounds):
        runs = {}
        for each in (None, speculator) if turn % 2 else (speculator, None):
            worker.engine.speculator = each
            runs[each] = run(worker, bodies)
        worker.engine.speculator = speculator
        (without, plain), (seconds, guessed) = runs[None], runs[speculator]
        assert [each.tokens for each in guessed] == [each.tokens for each in plain]
        pairs.append((without, without / seconds))
    drafted, accepted = (sum(getattr(each, kind) for each in guessed) for kind in ("drafted", "accepted"))
    times, gains = zip(*pairs, strict=True)
    print(
        f"{name}, {len(bodies)} rows: {statistics.median(times):.1f} s without; {statistics.median(gains):.2f} times "
        f"as fast with ({min(gains):.2f} to {max(gains):.2f}); {accepted:,} of {drafted:,} guesses accepted; "
        f"deciding took {sum(deciding) / sum(times):.1%}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the public data")
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--speculate", default="ngram")
    parser.add_argument("--jobs", nargs="+", default=["copy", "one", "sampled", "mixed"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dtype", default="auto")
    options = parser.parse_args()
    worker = start(options.model, speculate=options.speculate, dtype=options.dtype)
    print(f"{worker.profile.device}, {worker.profile.dtype}")
    for name in options.jobs:
        compare(worker, name, jobs(options.data)[name], options.rounds)


if __name__ == "__main__":
    main()
