"""The padded engine's step: one token of one batch.

`generate()` does not return between tokens, so it runs in a greenlet, on this same thread, and each step resumes it.
Finished rows leave at once, and a stop or a cancellation does not wait for a batch.
"""

import time
from collections.abc import Callable

import torch
from greenlet import getcurrent, greenlet

from warmbatch_worker.engines.base import Rules, Sample
from warmbatch_worker.engines.memory import out_of_memory_explained
from warmbatch_worker.engines.padded import rounds
from warmbatch_worker.engines.padded.batching import Batch, Batcher
from warmbatch_worker.engines.padded.generator import Generator
from warmbatch_worker.engines.padded.shapes import Bounds, fixed_shapes
from warmbatch_worker.engines.sampler import DrawTokens
from warmbatch_worker.errors import BadRequest
from warmbatch_worker.request import Sampling

_WARM_UP_RUNS = 3  # A graph is recorded on one run, and replayed from the next.
_WARM_UP_TOKENS = 3


class PaddedEngine:
    def __init__(
        self,
        generator: Generator,
        bounds: Bounds,
        draw: DrawTokens,
        forced_words: list[list[int]],
        check_row: Callable[[Sample], None],
    ) -> None:
        self._check_row = check_row
        self.generator, self.draw, self.forced_words, self._bounds = generator, draw, forced_words, bounds
        self._decoding = decoding = generator.decoding
        self.shapes = fixed_shapes(bounds) if generator.is_padded else []
        self._batcher = Batcher(self.shapes, bounds.is_resumable, same_ending=decoding.num_beams > 1)
        self._kind: rounds.RoundKind = rounds.Assisted if generator.assistant is not None else rounds.Sampling
        if decoding.is_search:
            self._kind = rounds.Beams if decoding.num_beams > 1 else rounds.Contrastive
        self._followers: dict[Sample, list[Sample]] = {}
        self._running: dict[Sample, float] = {}  # With when each entered the batch.
        self._round: greenlet | None = None
        self._may_regroup = True

    @property
    def has_room(self) -> bool:
        return len(self._batcher.waiting) < 2 * self._bounds.most_rows  # The more to choose from, the less padding.

    def check(self, sample: Sample) -> None:
        self._check_row(sample)
        rules = sample.rules
        if len(self.forced_words) and rules.max_tokens < sum(map(len, self.forced_words)):
            message = "`max_tokens` leaves no room for the worker's --force-words; raise it."
            raise BadRequest(message, "max_tokens", "unsupported_value")
        if not self._batcher.shapes_for(sample):
            message = (
                f"No batch shape holds a prompt of {len(sample.prompt):,} tokens with an answer of "
                f"{rules.max_tokens:,}; lower `max_tokens`, or shorten the prompt."
            )
            raise BadRequest(message, "max_tokens", "context_length_exceeded")

    def add(self, samples: list[Sample]) -> None:
        leaders: list[Sample] = []
        for sample in samples:
            if sample.turn and self._decoding.is_search:
                self._followers.setdefault(leaders[-1], []).append(sample)
            else:
                leaders.append(sample)
        self._batcher.add(leaders)

    def abort(self, samples: list[Sample]) -> None:
        aborted = set(samples)
        self._batcher.waiting = [sample for sample in self._batcher.waiting if sample not in aborted]
        for sample in samples:
            self._running.pop(sample, None)
            self._followers.pop(sample, None)

    def reset(self) -> None:
        if self._round:
            self._round.throw()
        self.abort([*self._batcher.waiting, *self._running])

    def step(self) -> list[Sample]:
        if not self._round and self._batcher.waiting:
            self._begin(self._batcher.next_batch())
        if self._round is not None and not self._round.dead:
            with out_of_memory_explained():
                self._round.switch()
        for sample, entered in self._running.items():
            if sample.tokens and not sample.first_token_seconds:
                sample.first_token_seconds = time.perf_counter() - entered
        finished = [sample for sample in self._running if sample.finished]
        for sample in finished:
            del self._running[sample]
        if not self._round:
            self._batcher.add(list(self._running))
            self._running.clear()
        return [each for sample in finished for each in (sample, *self._followers.pop(sample, []))]

    def warm_up(self, whole_answers: bool) -> None:
        """Meet every shape, largest first. `whole_answers` is for where shapes change as an answer grows."""
        for shape in reversed(self.shapes):
            for run in range(_WARM_UP_RUNS):
                tokens = shape.answer if whole_answers and not run else min(shape.answer, _WARM_UP_TOKENS)
                sample = Sample([0], Rules(Sampling(temperature=0.0), tokens), seed=0)
                self._begin(Batch(shape, [sample]), may_regroup=False)
                while self._running:
                    self.step()

    # What a round asks of its engine.

    def is_live(self, sample: Sample) -> bool:
        return sample in self._running and not sample.finished

    def pause(self) -> None:
        parent = getcurrent().parent
        assert parent is not None
        parent.switch()

    def should_regroup(self, batch: Batch, live: list[Sample], empty_steps: int) -> bool:
        return self._may_regroup and self._batcher.should_regroup(batch.shape, live, empty_steps)

    def followers(self, sample: Sample) -> list[Sample]:
        return self._followers.get(sample, [])

    def _begin(self, batch: Batch, may_regroup: bool = True) -> None:
        self._may_regroup = may_regroup
        self._running = dict.fromkeys(batch.samples, time.perf_counter())
        for sample in batch.samples:
            sample.prompt_computed += len(sample.prompt)
        self._round = greenlet(torch.no_grad()(self._kind(self, batch).run))
