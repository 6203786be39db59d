"""Random trees of prompts, and the steps that the real scheduler makes of them."""

from hypothesis import strategies as st

from warmbatch_worker.engines.base import SamplingParams, Sequence
from warmbatch_worker.engines.planned.cache import BlockCache
from warmbatch_worker.engines.planned.scheduler import Scheduler
from warmbatch_worker.engines.planned.step import BLOCK_SIZE
from warmbatch_worker.request import Sampling


@st.composite
def prompt_trees(draw, most=6, longest=200):
    """Each prompt begins like an earlier one, and parts from it before, at or after the edge of a block."""
    lengths = st.builds(lambda blocks, rest: max(0, blocks * BLOCK_SIZE + rest), st.integers(0, 2), st.integers(-2, 9))
    prompts = [[1] * max(1, draw(lengths) + BLOCK_SIZE)]
    for token in range(2, draw(st.integers(2, most)) + 1):
        parent = draw(st.sampled_from(prompts))
        shared = parent[: draw(lengths | st.just(len(parent)))]
        prompts.append((shared + [token] * draw(st.sampled_from([0, 1, 3, 62, 70])))[:longest] or [token])
    return prompts


def steps_for(prompts, blocks, answer=3, budget=512, rows=16):
    """Yield each step, with the tokens up to and including each of its own. Every answer is a run of zeros."""
    scheduler = Scheduler(BlockCache(blocks, BLOCK_SIZE), rows, budget)
    scheduler.add([Sequence(prompt, SamplingParams(Sampling(), answer), seed=0) for prompt in prompts])
    while scheduler.waiting or scheduler.running:
        scheduled = scheduler.schedule()
        texts = {id(state.blocks): state.tokens(0, state.num_tokens) for state in scheduler.running}
        prefixes = [
            tuple(texts[id(span.blocks)][: position + 1])
            for span in scheduled.step.spans
            for position in range(span.start, span.start + span.length)
        ]
        yield scheduled.step, prefixes
        for sequence, _ in scheduled.to_sample:
            sequence.append(0)
        scheduler.complete(scheduled)
