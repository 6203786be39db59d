"""Properties of the scheduler, on a cache whose slots hold the very tokens that they were computed from."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from warmbatch_worker.engines.base import SamplingParams, Score, Sequence
from warmbatch_worker.engines.planned.cache import BlockCache
from warmbatch_worker.engines.planned.scheduler import Scheduler
from warmbatch_worker.engines.planned.window_cache import WindowCache
from warmbatch_worker.engines.planned.windows import LayerGroups, Window
from warmbatch_worker.request import Sampling

pytestmark = pytest.mark.main_environment_only

BLOCK = 4
prompts = st.lists(st.integers(0, 1), min_size=1, max_size=14)
rows = st.tuples(prompts, st.integers(0, 9), st.booleans(), st.sampled_from(["", "", "salt"]))


def make(prompt, max_tokens, scored=False, salt=""):
    return Sequence(prompt, SamplingParams(Sampling(), max_tokens, cache_salt=salt), 0, 0 if scored else None)


def groups_of(*windows):
    return LayerGroups.of(tuple(Window(*each) for each in windows))


NO_WINDOWS = groups_of([0])
layer_groups = st.sampled_from(
    [NO_WINDOWS, groups_of([5]), groups_of([1], [0]), groups_of([3], [3], [6], [0]), groups_of([6, True], [0])]
)


class Simulation:
    def __init__(self, blocks, max_sequences, budget, groups=NO_WINDOWS, **options):
        cache = WindowCache(blocks, BLOCK, groups) if groups.has_windows else BlockCache(blocks, BLOCK)
        self.scheduler = Scheduler(cache, max_sequences, budget, **options)
        self.groups = groups
        self.page_count = blocks * groups.count
        self.slots = {}
        self.steps = 0
        self.step_tokens = []
        self.choices = random.Random(0)

    def step(self):
        self.steps += 1
        schedule = self.scheduler.schedule()
        step = schedule.step
        self.step_tokens.append(len(step.tokens))
        assert len(step.tokens) <= self.scheduler.token_budget
        assert len(self.scheduler.running) <= self.scheduler.max_sequences
        places = [(span, at) for span in step.spans for at in range(span.start, span.start + span.length)]

        def slot(layer, block, position):
            group, tensor = self.groups.places[layer]
            page = step.pages[group][block] if step.pages else block
            assert 0 <= page < self.page_count
            return tensor, page, position % BLOCK

        texts = {id(state.blocks): state.tokens(0, state.num_tokens) for state in self.scheduler.running}
        for layer, window in enumerate(self.groups.windows):
            written = [slot(layer, span.blocks[at // BLOCK], at) for span, at in places]
            assert len(set(written)) == len(written)
            for where, (span, at), token in zip(written, places, step.tokens, strict=True):
                self.slots[where] = layer, [*texts[id(span.blocks)][:at], token]
            for source, target, length in step.copies:
                self.slots |= {slot(layer, target, at): self.slots[slot(layer, source, at)] for at in range(length)}
            for span, last in places:
                for at in range(max(0, window.oldest_seen(last)), last + 1):
                    expected = layer, texts[id(span.blocks)][: at + 1]
                    assert self.slots[slot(layer, span.blocks[at // BLOCK], at)] == expected

        def seen_by(output):
            span, last = places[step.outputs[output]]
            return texts[id(span.blocks)][: last + 1]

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


@settings(max_examples=300)
@given(
    batches=st.lists(st.lists(rows, min_size=1, max_size=8), min_size=1, max_size=3),
    blocks=st.integers(7, 16),
    max_sequences=st.integers(1, 8),
    budget=st.integers(1, 30),
    choices=st.randoms(use_true_random=False),
    groups=layer_groups,
    samples=st.sampled_from([1, 1, 4]),
    options=st.sampled_from([{}, {"full_speed_tokens": 3, "merges_samples": True}]),
)
def test_every_sequence_sees_its_own_tokens_finishes_once_and_returns_its_blocks(
    batches, blocks, max_sequences, budget, choices, groups, samples, options
):
    simulation = Simulation(blocks, max_sequences, budget, groups, **options)
    added, finished, aborted = [], [], []
    for batch in batches:
        added += (sequences := [make(*row) for row in batch for _ in range(samples)])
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


@given(prompts=st.lists(prompts, min_size=1, max_size=20), budget=st.integers(1, 40), groups=layer_groups)
def test_with_room_each_prefix_is_computed_once(prompts, budget, groups):
    simulation = Simulation(500, 64, budget, groups, full_speed_tokens=budget)
    simulation.scheduler.add(sequences := [make(prompt, 3 + sum(prompt) % 4) for prompt in prompts])
    simulation.drain()
    distinct = {tuple(prompt[:end]) for prompt in prompts for end in range(1, len(prompt) + 1)}
    assert sum(sequence.prompt_computed for sequence in sequences) == len(distinct)


def test_samples_share_their_passes_until_they_part():
    simulation = Simulation(50, 8, 100, merges_samples=True)
    simulation.scheduler.add(sequences := [make([1] * 5, 9) for _ in range(8)])
    simulation.drain()
    distinct = {tuple(sequence.tokens[:end]) for sequence in sequences for end in range(1, 9)}
    assert sum(simulation.step_tokens) == 5 + len(distinct) < 5 + 8 * 8


def test_a_sample_follows_its_own_prompt_past_a_row_that_lies_between():
    simulation = Simulation(50, 8, 5, merges_samples=True)
    simulation.choices.randrange = lambda _: 2
    for prompt in ([1, 1, 1], [0, 0, 0], [1, 1, 1]):
        simulation.scheduler.add([make(prompt, 5)])
    simulation.drain()
    assert sum(simulation.step_tokens) == 2 * (3 + 4)


def ragged_rows():
    return [make([number, 1], 30 if number == 19 else 2) for number in range(20)]


def test_the_longest_answer_starts_first():
    simulation = Simulation(500, 4, 100, full_speed_tokens=100)
    simulation.scheduler.add(ragged_rows())
    simulation.drain()
    assert simulation.steps == 30


def test_short_rows_fill_the_steps_that_a_long_one_needs_anyway():
    simulation = Simulation(500, 64, 100, full_speed_tokens=4)
    simulation.scheduler.add(ragged_rows())
    simulation.drain()
    assert (simulation.steps, max(simulation.step_tokens)) == (30, 4)


def test_a_new_batch_does_not_wait_for_an_earlier_ones_long_row():
    simulation = Simulation(500, 64, 100, full_speed_tokens=4)
    simulation.scheduler.add(ragged_rows())
    simulation.step()
    simulation.scheduler.add([late := make([50], 1)])
    simulation.step()
    assert late.finished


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


GEMMA_LIKE = groups_of(*[[8]] * 5, [0])


@pytest.mark.parametrize(("groups", "rows"), [(NO_WINDOWS, 3), (GEMMA_LIKE, 9), (groups_of([8]), 10)])
def test_windows_let_more_long_rows_run_in_the_same_memory(groups, rows):
    simulation = Simulation(100, 10, 100, groups)
    simulation.scheduler.add([make([first] * 100, 20) for first in range(10)])
    most = 0
    while simulation.scheduler.waiting or simulation.scheduler.running:
        simulation.step()
        most = max(most, len(simulation.scheduler.running))
    assert most == rows


@settings(max_examples=60)
@given(
    shapes=st.lists(st.tuples(st.integers(0, 2), st.floats(0, 1), st.floats(0, 1)), min_size=1, max_size=4),
    blocks=st.integers(5, 9),
    budget=st.integers(1, 12),
    groups=layer_groups,
)
def test_any_row_up_to_the_longest_finishes_though_it_would_not_fit_whole(shapes, blocks, budget, groups):
    simulation = Simulation(blocks, 3, budget, groups)
    longest = min(60, simulation.scheduler.longest_sequence)
    sequences = []
    for last, prompt_share, answer_share in shapes:
        prompt = [1] * int(prompt_share * (longest - 2)) + [last]
        sequences.append(make(prompt, max(1, round(answer_share * (longest - len(prompt))))))
    simulation.scheduler.add(sequences)
    assert len(simulation.drain()) == len(sequences)
    assert simulation.scheduler.cache.make_room(blocks)


def test_a_long_answer_takes_no_more_than_its_window():
    simulation = Simulation(100, 1, 40, groups_of([8]))
    simulation.scheduler.add([sequence := make([1], 200)])
    while not sequence.finished:
        simulation.step()
        assert simulation.scheduler.cache.free_blocks >= 100 - 4  # Three for the window, and the prompt's.


def test_prefixes_that_have_left_the_window_are_shared_even_by_rows_that_run_one_at_a_time():
    documents = [[0] * 40 + [document] * 40 for document in (1, 2, 3)]
    simulation = Simulation(40, 1, 16, GEMMA_LIKE)
    simulation.scheduler.add(
        sequences := [make(each + [question] * 30, 20) for each in documents for question in (4, 5)]
    )
    simulation.drain()
    assert [sequence.prompt_computed for sequence in sequences] == [110, 30, 70, 30, 70, 30]


def test_a_fork_that_nobody_foresaw_is_computed_once_more_and_then_kept():
    simulation = Simulation(200, 1, 16, GEMMA_LIKE)
    for last, computed in ((1, 80), (2, 80), (3, 40), (0, 40)):
        simulation.scheduler.add([sequence := make([7] * 40 + [last] * 40, 2)])
        simulation.drain()
        assert sequence.prompt_computed == computed


@settings(max_examples=40)
@given(full=st.integers(0, 70), windowed=st.integers(1, 70), choices=st.randoms(use_true_random=False))
def test_each_layer_has_a_place_among_its_kind_and_little_room_is_unused(full, windowed, choices):
    windows = [[0]] * full + [[8]] * windowed
    choices.shuffle(windows)
    groups = groups_of(*windows)
    assert len(set(groups.places)) == len(windows) >= groups.layers / 1.04
    for (size,), place in zip(windows, groups.places, strict=True):
        assert (place.group >= groups.full_count) == bool(size)
        assert place.group < groups.count and place.tensor < groups.size
