"""The reference workloads with ten times the rows, with a quarter of the cache, and cut up in other ways.

It fails unless every row has the same tokens and log-probabilities, to the bit, however it was run.
"""

import argparse
from pathlib import Path

import numba

from common import workloads
from common.in_process import run, start
from warmbatch_worker.engines.planned.cache import BlockCache
from warmbatch_worker.worker import Worker


def copy_of(body: dict, number: int) -> dict:
    """With its own part made different, so that it shares no more with other rows than the first copy does."""
    shared, mark, own = body["messages"][0]["content"].rpartition("Question: ")
    return body | {"messages": [{"role": "user", "content": f"{shared}{mark}{'ABCDEFGHIJ'[number]} {own}"}]}


def rate(worker: Worker, bodies: list[dict]) -> tuple[float, list]:
    seconds, sequences = run(worker, bodies)
    return sum(len(each.tokens) for each in sequences) / seconds, [(each.tokens, each.scores) for each in sequences]


def watch_blocks(most: list[int]) -> None:
    """Notes the most blocks that were held at once."""
    allocate = BlockCache.allocate

    def watched(cache: BlockCache, count: int) -> list[int]:
        blocks = allocate(cache, count)
        most[0] = max(most[0], cache.block_count - cache.free_blocks)
        return blocks

    BlockCache.allocate = watched


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with the public data")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--workloads", nargs="+", choices=workloads.REFERENCE, default=workloads.REFERENCE)
    parser.add_argument("--times", type=int, choices=range(2, 11), default=10)
    options = parser.parse_args()
    worker, threads = start(workloads.MODEL, dtype=options.dtype), numba.get_num_threads()
    other = start(workloads.MODEL, dtype=options.dtype, max_num_seqs=5, max_num_batched_tokens=77, speculate="ngram")
    backend, all_blocks = worker.engine.backend, worker.engine.backend.block_count
    watch_blocks(most := [0])
    for name in options.workloads:
        bodies = list(workloads.ALL[name](options.data))
        # Every eighth row asks for log-probabilities, since those take time of their own.
        bodies = [body | {"logprobs": at % 8 == 0} for at, body in enumerate(bodies)]
        copies = [copy_of(body, number) for number in range(options.times) for body in bodies]
        first, most[0] = copies[: len(bodies)], 0
        before, answers = rate(worker, first)
        backend.allocate(quarter := most[0] // 4)
        squeezed, same = rate(worker, first)
        preemptions = worker.engine.scheduler.preemptions
        backend.allocate(all_blocks)
        larger, more = rate(worker, copies)
        after, again = rate(worker, first)
        numba.set_num_threads(1)
        _, few = rate(other, first[:2])
        numba.set_num_threads(threads)
        assert answers == same == again == more[: len(answers)] and few == answers[: len(few)]
        usual = (before + after) / 2
        print(
            f"{name}: {before:.0f} and {after:.0f} tokens/s; {larger / usual:.0%} with {options.times} times the rows; "
            f"{squeezed / usual:.0%} in {quarter} blocks, with {preemptions} preemptions; the same bits",
            flush=True,
        )


if __name__ == "__main__":
    main()
