"""Properties of the scheduler, on a cache whose slots hold the very tokens that they were computed from."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmbatch_worker.engines.base import SamplingParams, Score, Sequence
from warmbatch_worker.engines.planned.cache import BlockCache
from warmbatch_worker.engines.planned.scheduler import Scheduler
from warmbatch_worker.request import Sampling

pytestmark = pytest.mark.main_environment_only

BLOCK = 4
prompts = st.lists(st.integers(0, 1), min_size=1, max_size=14)
rows = st.tuples(prompts, st.integers(0, 9), st.booleans(), st.sampled_from(["", "", "salt"]))


def make(prompt, max_tokens, scored=False, salt=""):
    return Sequence(prompt, SamplingParams(Sampling(), max_tokens, cache_salt=salt), 0, 0 if scored else None)


class Simulation:
    def __init__(self, blocks, max_sequences, budget):
        self.scheduler = Scheduler(BlockCache(blocks, BLOCK), max_sequences, budget)
        self.slots = {}
        self.steps = 0
        self.choices = random.Random(0)

    def step(self):
        self.steps += 1
        schedule = self.scheduler.schedule()
        step = schedule.step
        assert len(step.tokens) <= self.scheduler.token_budget
        assert len(self.scheduler.running) <= self.scheduler.max_sequences
        places = [(span, at) for span in step.spans for at in range(span.start, span.start + span.length)]
        written = [(span.blocks[at // BLOCK], at % BLOCK) for span, at in places]
        assert len(set(written)) == len(written)
        self.slots.update(zip(written, step.tokens, strict=True))
        for source, target, length in step.copies:
            self.slots.update({(target, offset): self.slots[source, offset] for offset in range(length)})

        def seen_by(output):
            span, last = places[step.outputs[output]]
            return [self.slots[span.blocks[at // BLOCK], at % BLOCK] for at in range(last + 1)]

        for sequence, output in schedule.to_score:
            assert seen_by(output) == sequence.prompt[: len(sequence.prompt_scores) + 1]
            sequence.prompt_scores.append(Score(0.0, 1, []))
        for sequence, output in schedule.to_sample:
            assert seen_by(output) == sequence.prompt + sequence.tokens
            sequence.append(self.choices.randrange(3))
        return self.scheduler.complete(schedule)

    def drain(self):
        finished = []
        while self.scheduler.waiting or self.scheduler.running:
            finished += self.step()
            assert self.steps < 5000
        return finished


@settings(max_examples=400)
@given(
    batches=st.lists(st.lists(rows, min_size=1, max_size=8), min_size=1, max_size=3),
    blocks=st.integers(7, 16),
    max_sequences=st.integers(1, 8),
    budget=st.integers(1, 30),
    choices=st.randoms(use_true_random=False),
)
def test_every_sequence_sees_its_own_tokens_finishes_once_and_returns_its_blocks(
    batches, blocks, max_sequences, budget, choices
):
    simulation = Simulation(blocks, max_sequences, budget)
    added, finished, aborted = [], [], []
    for batch in batches:
        added += (sequences := [make(*row) for row in batch])
        simulation.scheduler.add(sequences)
        for _ in range(choices.randrange(6)):
            finished += simulation.step()
        leaving = [one for one in added if not one.finished and one not in aborted and choices.random() > 0.9]
        simulation.scheduler.abort(leaving)
        aborted += leaving
    finished += simulation.drain()

    assert sorted(map(id, finished + aborted)) == sorted(map(id, added))
    for sequence in finished:
        assert len(sequence.tokens) == sequence.params.max_tokens
        assert len(sequence.prompt_scores) == (0 if sequence.prompt_logprobs is None else len(sequence.prompt) - 1)
    assert simulation.scheduler.cache.make_room(blocks)


@given(prompts=st.lists(prompts, min_size=1, max_size=20), budget=st.integers(1, 40))
def test_with_room_each_prefix_is_computed_once(prompts, budget):
    simulation = Simulation(500, 64, budget)
    simulation.scheduler.add(sequences := [make(prompt, 3) for prompt in prompts])
    simulation.drain()
    distinct = {tuple(prompt[:end]) for prompt in prompts for end in range(1, len(prompt) + 1)}
    assert sum(sequence.prompt_computed for sequence in sequences) == len(distinct)


def test_a_salt_keeps_prefixes_apart():
    simulation = Simulation(50, 8, 100)
    simulation.scheduler.add(sequences := [make([1] * 9, 2, salt=salt) for salt in "aba"])
    simulation.drain()
    assert [sequence.prompt_computed for sequence in sequences] == [9, 9, 0]


def test_a_prefix_outlives_the_batch_that_computed_it():
    simulation = Simulation(50, 8, 100)
    for last, computed in ((0, 11), (1, 1)):
        simulation.scheduler.add([sequence := make([1] * 10 + [last], 2)])
        simulation.drain()
        assert sequence.prompt_computed == computed
