"""The padded engine's step: one token of one batch.

`generate()` does not return between tokens, so it runs in a greenlet, on this same thread, and each step resumes it.
Finished rows leave at once, and a stop or a cancellation does not wait for a batch.
"""

import time
from collections.abc import Callable

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from warmbatch_worker.engines.base import SamplingParams, Sequence
from warmbatch_worker.engines.memory import out_of_memory_explained
from warmbatch_worker.engines.padded import decode_loops
from warmbatch_worker.engines.padded.batching import Batcher, PaddedBatch
from warmbatch_worker.engines.padded.generator import HfGenerator
from warmbatch_worker.engines.padded.shapes import ShapeLimits, fixed_shapes
from warmbatch_worker.engines.sampler import Sampler
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Sampling

_WARM_UP_RUNS = 3  # A graph is recorded on one run, and replayed from the next.
_WARM_UP_TOKENS = 3


class PaddedEngine:
    def __init__(
        self,
        generator: HfGenerator,
        limits: ShapeLimits,
        sampler: Sampler,
        forced_words: list[list[int]],
        check_row: Callable[[Sequence], None],
    ) -> None:
        self._check_row = check_row
        self.generator = generator
        self._sampler = sampler
        self.forced_words = forced_words
        self._limits = limits
        self._decoding = generator.decoding
        self.shapes = fixed_shapes(limits) if generator.is_padded else []
        self._batcher = Batcher(self.shapes, limits.is_resumable, same_ending=self._decoding.num_beams > 1)
        self._loop_kind = _loop_kind(generator)
        self._siblings: dict[Sequence, list[Sequence]] = {}
        self._running: dict[Sequence, float] = {}  # The value is when the sequence entered the batch.
        self._loop: greenlet | None = None
        self._is_warming_up = False
        self._warm_rows: set[int] = set()  # The numbers of rows for which the sampler is warm.

    @property
    def has_room(self) -> bool:
        return len(self._batcher.waiting) < 2 * self._limits.max_rows  # The more to choose from, the less padding.

    def check(self, sequence: Sequence) -> None:
        self._check_row(sequence)
        params = sequence.params
        if self.forced_words and params.max_tokens < sum(map(len, self.forced_words)):
            message = "`max_tokens` leaves no room for the worker's --force-words; raise it."
            raise BadRequest(message, "max_tokens", "unsupported_value")
        if not self._batcher.shapes_for(sequence):
            message = (
                f"No batch shape holds a prompt of {len(sequence.prompt):,} tokens with an answer of "
                f"{params.max_tokens:,}; lower `max_tokens`, or shorten the prompt."
            )
            raise BadRequest(message, "max_tokens", "context_length_exceeded")

    def add(self, sequences: list[Sequence]) -> None:
        leaders: list[Sequence] = []
        for sequence in sequences:
            if sequence.sample_index and self._decoding.is_search:
                self._siblings.setdefault(leaders[-1], []).append(sequence)
            else:
                leaders.append(sequence)
        self._batcher.add(leaders)

    def abort(self, sequences: list[Sequence]) -> None:
        aborted = set(sequences)
        self._batcher.waiting = [sequence for sequence in self._batcher.waiting if sequence not in aborted]
        for sequence in sequences:
            self._running.pop(sequence, None)
            self._siblings.pop(sequence, None)

    def reset(self) -> None:
        if self._loop:
            self._loop.throw()
        self.abort([*self._batcher.waiting, *self._running])

    def step(self) -> list[Sequence]:
        if not self._loop and self._batcher.waiting:
            self._begin(self._batcher.next_batch())
        if self._loop is not None and not self._loop.dead:
            with out_of_memory_explained():
                self._loop.switch()
        for sequence, entered in self._running.items():
            if sequence.tokens and not sequence.first_token_seconds:
                sequence.first_token_seconds = time.perf_counter() - entered
        finished = [sequence for sequence in self._running if sequence.finished]
        for sequence in finished:
            del self._running[sequence]
        if not self._loop:
            self._batcher.add(list(self._running))
            self._running.clear()
        return [each for sequence in finished for each in (sequence, *self._siblings.pop(sequence, []))]

    def warm_up(self, whole_answers: bool) -> None:
        """Run every shape, largest first. Set `whole_answers` if shapes change as an answer grows."""
        self._is_warming_up = True
        for shape in reversed(self.shapes):
            for run in range(_WARM_UP_RUNS):
                tokens = shape.answer if whole_answers and not run else min(shape.answer, _WARM_UP_TOKENS)
                sequence = Sequence([0], SamplingParams(Sampling(temperature=0.0), tokens), seed=0)
                self._begin(PaddedBatch(shape, [sequence]))
                while self._running:
                    self.step()
        self._is_warming_up = False

    # What a decode loop asks of its engine.

    def sampler_for(self, logits: Tensor) -> Sampler:
        """Return the sampler. The warm-up first runs all its variants, since only here are the logits real."""
        if self._is_warming_up and len(logits) not in self._warm_rows:
            self._warm_rows.add(len(logits))
            self._sampler.warm_up(logits)
        return self._sampler

    def is_active(self, sequence: Sequence) -> bool:
        return sequence in self._running and not sequence.finished

    def pause(self) -> None:
        parent = getcurrent().parent
        assert parent is not None
        parent.switch()

    def should_regroup(self, batch: PaddedBatch, active: list[Sequence], empty_steps: int) -> bool:
        return not self._is_warming_up and self._batcher.should_regroup(batch.shape, active, empty_steps)

    def siblings(self, sequence: Sequence) -> list[Sequence]:
        return self._siblings.get(sequence, [])

    def _begin(self, batch: PaddedBatch) -> None:
        self._running = dict.fromkeys(batch.sequences, time.perf_counter())
        for sequence in batch.sequences:
            sequence.prompt_computed += len(sequence.prompt)
        self._loop = greenlet(torch.no_grad()(self._loop_kind(self, batch).run))


def _loop_kind(generator: HfGenerator) -> decode_loops.LoopKind:
    if generator.decoding.num_beams > 1:
        return decode_loops.BeamSearchLoop
    if generator.decoding.is_search:
        return decode_loops.ContrastiveLoop
    if generator.assistant is not None:
        return decode_loops.AssistedLoop
    return decode_loops.SamplingLoop
