"""An engine whose host runs a step ahead of its tokens gives what one that waits for them gives."""

import copy
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from warmbatch_worker.engines.base import SamplingParams, Sequence
from warmbatch_worker.engines.device_sampler.sampler import DeviceSampler
from warmbatch_worker.engines.planned.backend import ModelBackend
from warmbatch_worker.engines.planned.engine import PlannedEngine
from warmbatch_worker.engines.transfers import Download
from warmbatch_worker.request import Sampling

pytestmark = pytest.mark.main_environment_only

VOCABULARY = 6
END = 5
PROMPTS = st.lists(st.integers(0, 1), min_size=1, max_size=3) | st.lists(st.just(0), min_size=1, max_size=14)


class HashingBackend(ModelBackend):
    """Its cache holds the tokens themselves, and its logits depend on every one that a position attends to."""

    block_size = 4

    def __init__(self, blocks, runs_ahead):
        self.block_count = blocks
        self.runs_ahead = runs_ahead
        self.sampler = DeviceSampler()
        self.events = []
        self._slots = {}

    def allocate(self, block_count):
        raise NotImplementedError

    def clear(self):
        self._slots.clear()

    def keep_sampled(self, ids):
        self._sampled = torch.cat(ids).tolist()

    def forward(self, step):
        self.events.append(len(step.tokens))
        tokens = [self._sampled[~token] if token < 0 else token for token in step.tokens]
        places = [(span, at) for span in step.spans for at in range(span.start, span.start + span.length)]
        self._slots.update(zip((self._slot(*place) for place in places), tokens, strict=True))
        for source, target, length in step.copies:
            self._slots.update({(target, offset): self._slots[source, offset] for offset in range(length)})
        outputs = (places[output] for output in step.outputs)
        self._seen = [[self._slots[self._slot(span, at)] for at in range(last + 1)] for span, last in outputs]

    def logits(self, outputs):
        return torch.tensor(np.array([np.random.default_rng(self._seen[at]).normal(size=VOCABULARY) for at in outputs]))

    def _slot(self, span, position):
        return span.blocks[position // self.block_size], position % self.block_size


@dataclass
class Phrases:
    """A grammar that forces a 2 and a 3 after each 1, and allows no token twice in a row."""

    last: int = 0
    is_masking = True
    is_complete = False
    failure = None

    @property
    def forced_token(self):
        return {1: 2, 2: 3}.get(self.last)

    def token_mask(self):
        tokens = np.arange(VOCABULARY)
        return tokens != self.last if self.forced_token is None else tokens == self.forced_token

    def accept_token(self, token):
        self.last = token


class Contrary(Sequence):
    """Takes another token than the one that was drawn, as the check of FP8's agreement does."""

    def append(self, token, score=None):
        super().append(token // 2, score)


@st.composite
def sequences(draw):
    sampling = Sampling(temperature=draw(st.sampled_from([0.0, 1.0])), frequency_penalty=draw(st.sampled_from([0, 2])))
    params = SamplingParams(
        sampling,
        max_tokens=draw(st.integers(0, 9)),
        end_tokens=frozenset(draw(st.sampled_from([[], [END]]))),
        logprobs=draw(st.sampled_from([None, None, 2])),
    )
    kind = draw(st.sampled_from(["plain", "plain", "scored", "constrained", "contrary"]))
    return (Contrary if kind == "contrary" else Sequence)(
        prompt=draw(PROMPTS),
        params=params,
        seed=draw(st.integers(0, 9)),
        prompt_logprobs=0 if kind == "scored" else None,
        grammar_state=Phrases() if kind == "constrained" else None,
    )


def outcome(sequence):
    return sequence.tokens, sequence.scores, sequence.prompt_scores, sequence.finish_reason


def drain(engine, count):
    finished = []
    for _ in range(2000):
        if len(finished) < count:
            finished += engine.step()
    return finished


@settings(max_examples=250)
@given(
    batches=st.lists(st.lists(sequences(), min_size=1, max_size=6), min_size=1, max_size=3),
    blocks=st.integers(7, 14),
    max_sequences=st.integers(1, 8),
    budget=st.integers(1, 30),
    seed=st.integers(0, 99),
)
def test_every_sequence_finishes_once_with_the_same_answer(batches, blocks, max_sequences, budget, seed):
    added = [one for batch in batches for one in batch]
    expected = copy.deepcopy(added)
    waiting = PlannedEngine(HashingBackend(200, runs_ahead=False), max_sequences=1, token_budget=99)
    waiting.add(expected)
    drain(waiting, len(expected))

    choices = random.Random(seed)
    engine = PlannedEngine(HashingBackend(blocks, runs_ahead=True), max_sequences, budget)
    finished, aborted = [], []
    for batch in batches:
        engine.add(batch)
        for _ in range(choices.randrange(6)):
            finished += engine.step()
        leaving = [one for one in batch if one not in finished and choices.random() > 0.8]
        engine.abort(leaving)
        aborted += leaving
    finished += drain(engine, len(added) - len(finished) - len(aborted))
    finished += engine.step()

    assert sorted(map(id, finished + aborted)) == sorted(map(id, added))
    pairs = [(one, other) for one, other in zip(added, expected, strict=True) if one in finished]
    assert [outcome(one) for one, _ in pairs] == [outcome(other) for _, other in pairs]
    assert engine.scheduler.cache.make_room(blocks)


def test_a_step_begins_before_the_host_waits_for_the_last_and_none_follows_the_last_token(monkeypatch):
    backend = HashingBackend(20, runs_ahead=True)
    wait = Download.wait
    monkeypatch.setattr(Download, "wait", lambda download: backend.events.append("wait") or wait(download))
    engine = PlannedEngine(backend, max_sequences=1, token_budget=99)
    engine.add([Sequence([token] * 5, SamplingParams(Sampling(), 3), seed=0) for token in (0, 1)])
    drain(engine, 2)
    assert backend.events == [5, 1, "wait", 1, "wait", 5, "wait", 1, "wait", 1, "wait", "wait"]
