"""Decides what each step computes.

One rule covers prefill, decoding and shared prefixes: a sequence's computed tokens catch up with its known tokens,
oldest sequence first, under a budget of tokens per step.
"""

from collections import deque
from dataclasses import dataclass, field

from warmbatch_worker.engines.base import Sample
from warmbatch_worker.engines.planned.cache import BlockCache, CachedPrompt
from warmbatch_worker.engines.planned.step import Copy, Span, Step


@dataclass(eq=False, slots=True)
class Sequence:
    """A sample's place in the cache."""

    sample: Sample
    computed: int = 0
    blocks: list[int] = field(default_factory=list)
    cached_prompt: CachedPrompt | None = None

    @property
    def known(self) -> int:
        return len(self.sample.prompt) + len(self.sample.tokens)

    @property
    def unscored(self) -> range:
        """The prompt positions whose successor still needs a score, so that the cache cannot stand in for them."""
        sample = self.sample
        if sample.prompt_logprobs is None:
            return range(0)
        return range(sample.next_to_score - 1, len(sample.prompt) - 1)

    def tokens(self, start: int, end: int) -> list[int]:
        prompt = self.sample.prompt
        return prompt[start:end] + self.sample.tokens[max(0, start - len(prompt)) : max(0, end - len(prompt))]


@dataclass
class Schedule:
    """A step, and who its outputs are for. Each number is an index into `step.outputs`."""

    step: Step = field(default_factory=Step)
    admitted: list[Sample] = field(default_factory=list)
    to_sample: list[tuple[Sample, int]] = field(default_factory=list)
    to_score: list[tuple[Sample, int]] = field(default_factory=list)  # In order of position.
    borrowed: list[int] = field(default_factory=list)  # Blocks that copies read, held until the step has run.


class Scheduler:
    def __init__(self, cache: BlockCache, max_sequences: int, token_budget: int) -> None:
        self.cache = cache
        self.max_sequences = max_sequences
        self.token_budget = token_budget
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0

    @property
    def longest_sequence(self) -> int:
        # One block is kept back as the source of a copy.
        return (self.cache.block_count - 1) * self.cache.block_size

    def add(self, samples: list[Sample]) -> None:
        """Queue samples in the order of a walk through their prefix tree."""
        ordered = sorted(samples, key=lambda sample: (sample.rules.cache_salt, sample.prompt))
        self.waiting.extend(map(Sequence, ordered))

    def abort(self, samples: list[Sample]) -> None:
        if aborted := set(samples):
            self.waiting = deque(sequence for sequence in self.waiting if sequence.sample not in aborted)
            self._remove(aborted)

    def schedule(self) -> Schedule:
        schedule = Schedule()
        preemptions = self.preemptions
        at = 0
        while at < len(self.running) and self._budget_left(schedule):
            if self._grow(self.running[at]):
                self._advance(self.running[at], schedule)
                at += 1
            else:
                self._preempt_youngest()
        if preemptions == self.preemptions:
            while self.waiting and len(self.running) < self.max_sequences and self._admit(self.waiting[0], schedule):
                self.running.append(self.waiting.popleft())
                schedule.admitted.append(self.running[-1].sample)
        return schedule

    def complete(self, schedule: Schedule) -> list[Sample]:
        """Call once the step has run and its tokens are appended. Returns the finished samples."""
        self.cache.release(schedule.borrowed)
        finished = [sample for sample, _ in schedule.to_sample if sample.finished]
        if finished:
            self._remove(set(finished))
        return finished

    def _budget_left(self, schedule: Schedule) -> int:
        return self.token_budget - len(schedule.step.tokens)

    def _grow(self, sequence: Sequence) -> bool:
        missing = self.cache.blocks_for(sequence.known) - len(sequence.blocks)
        if missing:
            if not self.cache.make_room(missing):
                return False
            sequence.blocks = sequence.blocks + self.cache.allocate(missing)
        return True

    def _admit(self, sequence: Sequence, schedule: Schedule) -> bool:
        sample = sequence.sample
        twin_output = self._output_of_twin(sequence, schedule)
        if twin_output is None and not self._budget_left(schedule):
            return False
        # Without a twin, the last token has to go through the model to score the next one.
        reusable = sequence.known - (twin_output is None)
        if sequence.unscored:
            reusable = sequence.unscored.start
        match = self.cache.longest_match(sample.rules.cache_salt, sample.prompt)
        if not self._place(sequence, min(match.length, reusable), match.blocks, schedule):
            return False
        if twin_output is None:
            self._advance(sequence, schedule)
        else:
            assert sequence.computed == sequence.known
            schedule.to_sample.append((sample, twin_output))
        return True

    def _output_of_twin(self, sequence: Sequence, schedule: Schedule) -> int | None:
        """The output that this step already computes for the very same tokens, as it does for `n` samples."""
        if not schedule.to_sample or sequence.unscored or sequence.sample.tokens:
            return None
        sample, (other, output) = sequence.sample, schedule.to_sample[-1]
        same = not other.tokens and (other.rules.cache_salt, other.prompt) == (sample.rules.cache_salt, sample.prompt)
        return output if same else None

    def _place(self, sequence: Sequence, shared: int, cached_blocks: list[int], schedule: Schedule) -> bool:
        """Find blocks for all known tokens, the first `shared` of which are in `cached_blocks`."""
        whole, rest = divmod(shared, self.cache.block_size)
        held = cached_blocks[: self.cache.blocks_for(shared)]
        own = self.cache.blocks_for(sequence.known) - whole
        self.cache.retain(held)
        # Leave the running sequences room to grow, or this one would be preempted right away.
        if not self.cache.make_room(own + len(self.running) // 4):
            self.cache.release(held)
            return False
        sequence.blocks = held[:whole] + self.cache.allocate(own)
        sequence.computed = shared
        if rest:
            schedule.step.copies.append(Copy(held[whole], sequence.blocks[whole], rest))
            schedule.borrowed.append(held[whole])
        return True

    def _advance(self, sequence: Sequence, schedule: Schedule) -> None:
        sample, step = sequence.sample, schedule.step
        start, end = sequence.computed, min(sequence.known, sequence.computed + self._budget_left(schedule))
        offset = len(step.tokens) - start
        step.tokens.extend(sequence.tokens(start, end))
        step.spans.append(Span(start, end - start, sequence.blocks, sample.rules.adapter))
        sequence.computed = end
        if start < len(sample.prompt):
            sample.prompt_computed += min(end, len(sample.prompt)) - start
            for position in range(max(start, sequence.unscored.start), min(end, sequence.unscored.stop)):
                schedule.to_score.append((sample, len(step.outputs)))
                step.outputs.append(offset + position)
            if end >= len(sample.prompt):
                sequence.cached_prompt = self.cache.remember(sample.rules.cache_salt, sample.prompt, sequence.blocks)
        if end == sequence.known:
            schedule.to_sample.append((sample, len(step.outputs)))
            step.outputs.append(offset + end - 1)

    def _preempt_youngest(self) -> None:
        sequence = self.running.pop()
        self._vacate(sequence)
        self.waiting.appendleft(Sequence(sequence.sample))
        self.preemptions += 1

    def _remove(self, samples: set[Sample]) -> None:
        for sequence in self.running:
            if sequence.sample in samples:
                self._vacate(sequence)
        self.running = [sequence for sequence in self.running if sequence.sample not in samples]

    def _vacate(self, sequence: Sequence) -> None:
        self.cache.release(sequence.blocks)
        if sequence.cached_prompt:
            self.cache.retire(sequence.cached_prompt)
