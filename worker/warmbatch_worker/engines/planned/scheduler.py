"""Decides what each step computes.

One rule covers prefill, decoding and shared prefixes: a sequence's computed tokens catch up with its known tokens,
oldest sequence first, under a budget of tokens per step.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice, pairwise

from warmbatch_worker.engines.base import Sequence
from warmbatch_worker.engines.planned.cache import BlockCache, CachedPrompt, Match
from warmbatch_worker.engines.planned.queue_order import in_queue_order, shared_by
from warmbatch_worker.engines.planned.step import BlockCopy, Span, Step

_LOOKAHEAD = 1024  # How many waiting sequences are searched for forks.


@dataclass(eq=False, slots=True)
class SequenceState:
    """The scheduler's record of a sequence: how much of it is computed, and in which blocks."""

    sequence: Sequence
    num_computed_tokens: int = 0
    blocks: list[int] = field(default_factory=list)
    passed_blocks: int = 0  # So many first blocks are another sequence's, or have left its window.
    fork: int | None = None  # How much it can take from the sequence before it in the queue, once that is known.
    cached_prompt: CachedPrompt | None = None
    placeholder: int | None = None  # For a last token that the device is still sampling, as `Step.tokens` has it.
    first_sample: Sequence | None = None  # Its prompt's first sample, while another has drawn the same tokens.

    @property
    def num_tokens(self) -> int:
        return len(self.sequence.prompt) + len(self.sequence.tokens) + (self.placeholder is not None)

    @property
    def tokens_to_limit(self) -> int:
        return self.sequence.params.max_tokens - len(self.sequence.tokens)

    @property
    def unscored(self) -> range:
        """The prompt positions whose successor still needs a score, so that the cache cannot stand in for them."""
        sequence = self.sequence
        if sequence.prompt_logprobs is None:
            return range(0)
        return range(sequence.next_to_score - 1, len(sequence.prompt) - 1)

    @property
    def shareable(self) -> int:
        """How many of its first tokens may come from the cache."""
        return self.unscored.start if self.unscored else self.num_tokens

    def tokens(self, start: int, end: int) -> list[int]:
        prompt = self.sequence.prompt
        return prompt[start:end] + self.sequence.tokens[max(0, start - len(prompt)) : max(0, end - len(prompt))]


@dataclass
class SchedulerOutput:
    """A step, and the sequences that its outputs are for. Each number is an index into `step.outputs`."""

    step: Step = field(default_factory=Step)
    span_owners: list[Sequence] = field(default_factory=list)
    is_full: bool = False  # The next tokens must be computed together, and are more than the budget has left.
    admitted: list[Sequence] = field(default_factory=list)
    to_sample: list[tuple[Sequence, int]] = field(default_factory=list)
    to_score: list[tuple[Sequence, int]] = field(default_factory=list)  # In order of position.
    borrowed: list[int] = field(default_factory=list)  # Blocks that copies read, held until the step has run.
    # By their prompt's first sample and their tokens: the samples that are alike, of which only the first is computed.
    alike: dict[tuple[Sequence, tuple[int, ...]], list[tuple[SequenceState, int]]] = field(default_factory=dict)


class Scheduler:
    def __init__(
        self,
        cache: BlockCache,
        max_sequences: int,
        token_budget: int,
        *,
        full_speed_tokens: int | None = None,
        merges_samples: bool = False,
    ) -> None:
        """`full_speed_tokens` and `merges_samples` are the attributes of `ModelBackend` with those names."""
        self._full_speed_tokens = full_speed_tokens or token_budget
        self._longest_first = full_speed_tokens is not None  # In static shapes, that order pads more.
        self._merges_samples = merges_samples
        self._longest: SequenceState | None = None  # Of the last batch that was added, by `max_tokens`.
        self.cache = cache
        self.max_sequences = max_sequences
        self.token_budget = token_budget
        self.waiting: deque[SequenceState] = deque()
        self.running: list[SequenceState] = []
        self.preemptions = 0
        self._awaited: dict[Sequence, tuple[SequenceState, int]] = {}  # With the placeholder's index in the answer.

    @property
    def longest_sequence(self) -> int:
        return self.cache.longest_sequence(self.token_budget)

    def add(self, sequences: list[Sequence]) -> None:
        states = list(map(SequenceState, in_queue_order(sequences, self._longest_first)))
        self.waiting.extend(states)
        self._longest = max(states, key=lambda state: state.tokens_to_limit, default=self._longest)

    def abort(self, sequences: list[Sequence]) -> None:
        if aborted := set(sequences):
            self.waiting = deque(state for state in self.waiting if state.sequence not in aborted)
            self._remove(aborted)

    def schedule(self) -> SchedulerOutput:
        scheduled = SchedulerOutput(Step(pages=self.cache.pages))
        preemptions = self.preemptions
        at = 0
        while at < len(self.running) and self._budget_left(scheduled):
            if self._grow(self.running[at]):
                self._advance_or_follow(self.running[at], scheduled)
                at += 1
            else:
                self._preempt_youngest()
        for (state, _), *followers in scheduled.alike.values():
            if not followers:
                state.first_sample = None
        if preemptions == self.preemptions:
            while self.waiting and len(self.running) < self.max_sequences and self._admit(self.waiting[0], scheduled):
                self.running.append(self.waiting.popleft())
                scheduled.admitted.append(self.running[-1].sequence)
        return scheduled

    def complete(self, scheduled: SchedulerOutput) -> list[Sequence]:
        """Return the finished sequences. Call it once the step has run and its tokens are appended."""
        self.cache.release(scheduled.borrowed)
        finished = [sequence for sequence, _ in scheduled.to_sample if sequence.finished]
        if finished:
            self._remove(set(finished))
        return finished

    def run_ahead(self, scheduled: SchedulerOutput) -> list[tuple[Sequence | None, int]]:
        """Complete a step whose tokens are not yet known, and return its rows to sample. Call `catch_up` first.

        A row has no sequence if that has ended since the step was scheduled, or has tokens that the step did not see.
        """
        self.cache.release(scheduled.borrowed)
        ready = {state.sequence: state for state in self.running if state.num_computed_tokens == state.num_tokens}
        rows = [(sequence if sequence in ready else None, output) for sequence, output in scheduled.to_sample]
        ending = set()
        for row, (sequence, _) in enumerate(rows):
            if sequence is None:
                continue
            if len(sequence.tokens) + 1 >= sequence.params.max_tokens:
                ending.add(sequence)
            else:
                state = ready[sequence]
                state.placeholder = ~row
                self._awaited[sequence] = state, len(sequence.tokens)
        if ending:
            self._remove(ending)
        return rows

    def catch_up(self, drawn: dict[Sequence, int]) -> list[Sequence]:
        """Drop the placeholders, now that the tokens `drawn` for them are appended. Return the finished sequences."""
        for sequence, (state, index) in self._awaited.items():
            state.placeholder = None
            # The check of FP8's agreement appends the original's token, whatever was drawn.
            if sequence.tokens[index : index + 1] != [drawn.get(sequence)]:
                state.num_computed_tokens = len(sequence.prompt) + index
        self._awaited.clear()
        finished = [sequence for sequence in drawn if sequence.finished]
        self.abort(finished)  # One may have been preempted meanwhile.
        return finished

    def _budget_left(self, scheduled: SchedulerOutput) -> int:
        return 0 if scheduled.is_full else self.token_budget - len(scheduled.step.tokens)

    def _fits_whole(self, state: SequenceState) -> bool:
        return state.num_tokens <= self.cache.whole_tokens

    def _grow(self, state: SequenceState) -> bool:
        """Give a sequence blocks for its tokens, and return whether there were enough.

        One that fits only because its windows free their pages gets the blocks for one step at a time.
        """
        state.passed_blocks = self.cache.pass_blocks(state.blocks, state.passed_blocks, state.num_computed_tokens)
        tokens = state.num_tokens
        if not self._fits_whole(state):
            tokens = min(tokens, state.num_computed_tokens + self.token_budget)
        if (missing := self.cache.blocks_for(tokens) - len(state.blocks)) > 0:
            if not self.cache.make_room(missing):
                return False
            state.blocks = state.blocks + self.cache.allocate(missing)
        return True

    def _admit(self, state: SequenceState, scheduled: SchedulerOutput) -> bool:
        """Add a waiting sequence to the step, and return whether it fits."""
        if not self._fits_whole(state):
            return self._admit_alone(state, scheduled)
        sequence = state.sequence
        shared_output = self._output_of_duplicate(state, scheduled)
        if shared_output is None and (not self._budget_left(scheduled) or self._should_delay_admission(scheduled)):
            return False
        # Without a duplicate, the last token has to go through the model to score the next one.
        reusable = min(state.shareable, state.num_tokens - 1) if shared_output is None else state.num_tokens
        match = self.cache.longest_match(sequence.params.cache_salt, sequence.prefix_key, reusable)
        if not self._allocate_blocks(state, match.length, match.blocks, scheduled):
            return False
        self.cache.keep_windows(state.blocks, self._forks(state, match))
        if shared_output is None:
            self._advance(state, scheduled)
        else:
            assert state.num_computed_tokens == state.num_tokens
            if self._merges_samples:
                duplicate = next(each for each in reversed(self.running) if each.sequence is scheduled.to_sample[-1][0])
                state.first_sample = duplicate.first_sample = duplicate.first_sample or duplicate.sequence
            scheduled.to_sample.append((sequence, shared_output))
        return True

    def _should_delay_admission(self, scheduled: SchedulerOutput) -> bool:
        """Return whether the last waiting rows should fill the thin steps that the longest answer will need anyway."""
        if len(scheduled.step.tokens) < self._full_speed_tokens or len(self.waiting) >= self.max_sequences:
            return False
        if self._longest is None or self._longest not in self.running:
            return False
        tokens_ahead = steps = 0
        for state in self.waiting:
            tokens_ahead += state.num_tokens
            steps = max(steps, tokens_ahead // self.token_budget + 1 + state.tokens_to_limit)
        return steps < self._longest.tokens_to_limit

    def _admit_alone(self, state: SequenceState, scheduled: SchedulerOutput) -> bool:
        """Start a sequence that needs nearly all of the cache. It has no room to keep or take a prefix."""
        if self.running or not self._grow(state):
            return False
        self._advance(state, scheduled)
        return True

    def _forks(self, state: SequenceState, match: Match) -> Iterator[int]:
        """Yield the positions in the first waiting sequence's prompt from which it or others may go on."""
        shared = len(state.sequence.prompt)
        yield from (match.length, match.fork, shared - 1, shared)
        for earlier, later in pairwise(islice(self.waiting, _LOOKAHEAD)):
            if later.fork is None:
                later.fork = min(later.shareable, shared_by(earlier.sequence, later.sequence))
            if later.fork < shared:
                shared = later.fork
                yield shared
            if not shared:
                return

    def _output_of_duplicate(self, state: SequenceState, scheduled: SchedulerOutput) -> int | None:
        """Return the output that this step already computes for the very same tokens, as it does for `n` samples."""
        if not scheduled.to_sample or state.unscored or state.sequence.tokens:
            return None
        sequence = state.sequence
        other, output = scheduled.to_sample[-1]
        if other.tokens or other in self._awaited:
            return None
        is_same = other.params.cache_salt == sequence.params.cache_salt and other.prefix_key == sequence.prefix_key
        return output if is_same else None

    def _allocate_blocks(
        self, state: SequenceState, shared: int, cached_blocks: list[int], scheduled: SchedulerOutput
    ) -> bool:
        """Find blocks for all known tokens, the first `shared` of which are in `cached_blocks`."""
        whole, rest = divmod(shared, self.cache.block_size)
        held = cached_blocks[: self.cache.blocks_for(shared)]
        own = self.cache.blocks_for(state.num_tokens) - whole
        self.cache.retain(held)
        # Leave the running sequences room to grow, or this one would be preempted right away.
        if not self.cache.make_room(own + len(self.running) // 4):
            self.cache.release(held)
            return False
        state.blocks = held[:whole] + self.cache.allocate(own)
        state.num_computed_tokens = shared
        state.passed_blocks = whole
        if rest:
            scheduled.step.copies.append(BlockCopy(held[whole], state.blocks[whole], rest))
            scheduled.borrowed.append(held[whole])
        return True

    def _advance_or_follow(self, state: SequenceState, scheduled: SchedulerOutput) -> None:
        """Advance a sequence, or copy the keys and values of a sample that has drawn the same tokens."""
        if state.first_sample is None:
            self._advance(state, scheduled)
            return
        key = state.first_sample, tuple(state.sequence.tokens)
        if key not in scheduled.alike:
            self._advance(state, scheduled)
            if state.num_computed_tokens == state.num_tokens:
                scheduled.alike[key] = [(state, scheduled.to_sample[-1][1])]
            return
        leader, output = scheduled.alike[key][0]
        size = self.cache.block_size
        for block in range(state.num_computed_tokens // size, self.cache.blocks_for(state.num_tokens)):
            length = min(size, state.num_tokens - block * size)
            scheduled.step.copies.append(BlockCopy(leader.blocks[block], state.blocks[block], length))
        state.num_computed_tokens = state.num_tokens
        scheduled.alike[key].append((state, output))
        scheduled.to_sample.append((state.sequence, output))

    def _advance(self, state: SequenceState, scheduled: SchedulerOutput) -> None:
        """Add as many of the sequence's uncomputed tokens to the step as the budget allows."""
        sequence = state.sequence
        step = scheduled.step
        start = state.num_computed_tokens
        num_tokens = state.num_tokens
        offset = len(step.tokens) - start
        if state.placeholder is None:
            end = min(num_tokens, start + self._budget_left(scheduled))
            if sequence.images and (earlier := max(start, sequence.images.last_break(end))) < end:
                end = earlier
                scheduled.is_full = True
            if end == start:
                return
            step.tokens.extend(state.tokens(start, end))
        else:  # It is the only token that is left.
            end = num_tokens
            step.tokens.append(state.placeholder)
        step.spans.append(Span(start, end - start, state.blocks, sequence.params.adapter))
        scheduled.span_owners.append(sequence)
        state.num_computed_tokens = end
        if start < len(sequence.prompt):
            sequence.prompt_computed += min(end, len(sequence.prompt)) - start
            for position in range(max(start, state.unscored.start), min(end, state.unscored.stop)):
                scheduled.to_score.append((sequence, len(step.outputs)))
                step.outputs.append(offset + position)
            if end >= len(sequence.prompt):
                state.cached_prompt = self.cache.remember(sequence.params.cache_salt, sequence.prefix_key, state.blocks)
        if end == num_tokens:
            scheduled.to_sample.append((sequence, len(step.outputs)))
            step.outputs.append(offset + end - 1)

    def _preempt_youngest(self) -> None:
        state = self.running.pop()
        self._free_blocks(state)
        self.waiting.appendleft(SequenceState(state.sequence))
        self.preemptions += 1

    def _remove(self, sequences: set[Sequence]) -> None:
        for state in self.running:
            if state.sequence in sequences:
                self._free_blocks(state)
        self.running = [state for state in self.running if state.sequence not in sequences]

    def _free_blocks(self, state: SequenceState) -> None:
        self.cache.release(state.blocks)
        if state.cached_prompt:
            self.cache.retire(state.cached_prompt)
