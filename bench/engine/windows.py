"""Counts how many long rows run together in one KV cache, with whole blocks and with windows that free their pages.

It runs the real scheduler on the layers of published models, without weights, so the figures are counted and not timed.
"""

import random
from typing import NamedTuple

from warmbatch_worker.engines.base import SamplingParams, Sequence
from warmbatch_worker.engines.planned.cache import BlockCache
from warmbatch_worker.engines.planned.scheduler import Scheduler
from warmbatch_worker.engines.planned.step import BLOCK_SIZE
from warmbatch_worker.engines.planned.window_cache import WindowCache
from warmbatch_worker.engines.planned.windows import LayerGroups, Window
from warmbatch_worker.request import Sampling

CACHE_TOKENS = 2**18
SYSTEM_TOKENS, DOCUMENT_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 2000, 14000, 100, 300
DOCUMENTS, QUESTIONS = 96, 2
MODELS = {
    "Gemma 3 27B": [Window(1024) if (layer + 1) % 6 else Window() for layer in range(62)],
    "gpt-oss-20b": [Window(128), Window()] * 12,
    "Mistral 7B v0.1": [Window(4096)] * 32,
}


class Counts(NamedTuple):
    most_rows: int
    steps: int
    prompt_tokens: int


def rows() -> list[Sequence]:
    """Return some questions about each of many long documents, under one system prompt."""
    chance = random.Random(0)

    def text(length: int) -> list[int]:
        return chance.choices(range(100_000), k=length)

    system = text(SYSTEM_TOKENS)
    documents = [text(DOCUMENT_TOKENS) for _ in range(DOCUMENTS)]
    params = SamplingParams(Sampling(), ANSWER_TOKENS)
    return [Sequence(system + each + text(QUESTION_TOKENS), params, 0) for each in documents for _ in range(QUESTIONS)]


def count(cache: BlockCache) -> Counts:
    scheduler = Scheduler(cache, max_sequences=256, token_budget=4096)
    scheduler.add(sequences := rows())
    most_rows = steps = 0
    while scheduler.waiting or scheduler.running:
        scheduled = scheduler.schedule()
        most_rows = max(most_rows, len(scheduler.running))
        steps += 1
        for sequence, _ in scheduled.to_sample:
            sequence.append(0)
        scheduler.complete(scheduled)
    return Counts(most_rows, steps, sum(sequence.prompt_computed for sequence in sequences))


def main() -> None:
    blocks = CACHE_TOKENS // BLOCK_SIZE
    print("Whole blocks:", count(BlockCache(blocks, BLOCK_SIZE)))
    for name, windows in MODELS.items():
        groups = LayerGroups.of(tuple(windows))
        same_memory = blocks * len(windows) // groups.layers
        print(f"{name}:", count(WindowCache(same_memory, BLOCK_SIZE, groups)))


if __name__ == "__main__":
    main()
