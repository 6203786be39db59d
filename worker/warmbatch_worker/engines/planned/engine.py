"""The planned engine's step: schedule, run, sample."""

import time
from collections.abc import Iterator
from typing import TypeVar

import torch

from warmbatch_worker.engines.base import Sequence
from warmbatch_worker.engines.device_sampler.results import PendingTokens
from warmbatch_worker.engines.device_sampler.sampler import DeviceSampler
from warmbatch_worker.engines.memory import out_of_memory_explained
from warmbatch_worker.engines.planned.backend import LOGIT_ROWS, ModelBackend
from warmbatch_worker.engines.planned.cache import BlockCache
from warmbatch_worker.engines.planned.images.encoder import ImageEncoder
from warmbatch_worker.engines.planned.scheduler import Scheduler, SchedulerOutput
from warmbatch_worker.engines.planned.speculation.speculator import Speculator
from warmbatch_worker.engines.planned.window_cache import WindowCache
from warmbatch_worker.errors import BadRequest, NotFinite

Row = TypeVar("Row")


class PlannedEngine:
    def __init__(
        self,
        backend: ModelBackend,
        max_sequences: int,
        token_budget: int,
        speculator: Speculator | None = None,
        image_encoder: ImageEncoder | None = None,
    ) -> None:
        self.backend = backend
        self.speculator = speculator
        self._image_encoder = image_encoder or ImageEncoder()
        self.scheduler = self._new_scheduler(max_sequences, token_budget)
        self._entered: dict[Sequence, float] = {}  # When each sequence that has no token yet entered the batch.
        self._finished_early: list[Sequence] = []  # Their grammar forced every token, so they need no step.
        self._pending: list[PendingTokens] = []  # The last step's tokens, if the host has run ahead of them.
        self._has_unchecked_keys = False  # A row has left the cache before any logits could show that it computes NaN.

    @property
    def has_room(self) -> bool:
        return len(self.scheduler.waiting) < self.scheduler.max_sequences

    def check(self, sequence: Sequence) -> None:
        needed = len(sequence.prompt) + sequence.params.max_tokens
        limit = self.scheduler.longest_sequence
        if needed > limit:
            message = (
                f"The row may need {needed:,} tokens and the KV cache holds {limit:,}; lower `max_tokens`, or raise "
                "--kv-cache-memory-bytes and run with --retry failed."
            )
            raise BadRequest(message, "max_tokens", "context_length_exceeded")
        whole = max(map(len, sequence.images.whole_runs), default=0) if sequence.images else 0
        if whole > self.scheduler.token_budget:
            message = f"The {whole:,} tokens of an image must be computed in one step; raise --max-num-batched-tokens."
            raise BadRequest(message, "messages", "context_length_exceeded")

    def add(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            sequence.append_forced()
        self._finished_early += [sequence for sequence in sequences if sequence.finished]
        self.scheduler.add([sequence for sequence in sequences if not sequence.finished])

    def abort(self, sequences: list[Sequence]) -> None:
        self.scheduler.abort(sequences)
        self._finished_early = list(set(self._finished_early).difference(sequences))
        for pending in self._pending:
            pending.drop(set(sequences))
        for sequence in sequences:
            if self._entered.pop(sequence, None) is not None:
                self._has_unchecked_keys = True

    def reset(self) -> None:
        old = self.scheduler
        self.backend.clear()
        if self.speculator:
            self.speculator.drafter.clear()
        self._image_encoder.clear()
        self.scheduler = self._new_scheduler(old.max_sequences, old.token_budget)
        self._entered.clear()
        self._finished_early.clear()
        self._pending.clear()
        self._has_unchecked_keys = False

    @torch.inference_mode()
    def step(self) -> list[Sequence]:
        if self._finished_early:
            finished = self._finished_early
            self._finished_early = []
            return finished
        scheduled = self.scheduler.schedule()
        for sequence in scheduled.admitted:
            if not sequence.first_token_seconds:
                self._entered.setdefault(sequence, time.perf_counter())
        with out_of_memory_explained():
            self._image_encoder.attach(scheduled)
            if self.backend.runs_ahead and not self.speculator:
                return self._run_ahead(scheduled)
            try:
                if self.speculator:
                    self.speculator.run(self.backend, self.scheduler, scheduled, lambda: self._run(scheduled))
                else:
                    self._run(scheduled)
            except NotFinite:
                if not self._has_unchecked_keys:
                    raise
                self._start_over()
                return []
        self._after_sampling([sequence for sequence, _ in scheduled.to_sample])
        return self.scheduler.complete(scheduled)

    def _new_scheduler(self, max_sequences: int, token_budget: int) -> Scheduler:
        return Scheduler(
            self._new_cache(),
            max_sequences,
            token_budget,
            full_speed_tokens=self.backend.full_speed_tokens,
            merges_samples=self.backend.merges_samples and not self.speculator,  # Each sample has drafts of its own.
        )

    def _new_cache(self) -> BlockCache:
        backend = self.backend
        needs_all_blocks = self.speculator is not None and self.speculator.drafter.needs_all_blocks
        if backend.groups is None or not backend.groups.has_windows or needs_all_blocks:
            return BlockCache(backend.block_count, backend.block_size)
        return WindowCache(backend.block_count, backend.block_size, backend.groups)

    def _start_over(self) -> None:
        """Compute all sequences again in a clean cache, since a mask does not hide a NaN that an aborted one left.

        The back end that runs ahead has no need of this, because it reads no slot beyond a row's end.
        """
        sequences = [state.sequence for state in (*self.scheduler.running, *self.scheduler.waiting)]
        self.reset()
        self.add(sequences)

    def _run(self, scheduled: SchedulerOutput) -> None:
        if not scheduled.step.tokens:
            return
        self.backend.forward(scheduled.step)
        self._score_prompts(scheduled)
        for sequences, outputs in _in_chunks(scheduled.to_sample):
            self.backend.sampler.sample(self.backend.logits(outputs), list(sequences))

    def _run_ahead(self, scheduled: SchedulerOutput) -> list[Sequence]:
        """Start this step, and then finish the one before it, so that the device never waits for the host.

        The model needs only the ids of the last tokens, which stay on the device. The sampler needs the tokens on the
        host, for penalties and constraints, and they arrive while the model runs.
        """
        backend = self.backend
        assert isinstance(backend.sampler, DeviceSampler)
        if scheduled.step.tokens:
            backend.forward(scheduled.step)
        drawn = {sequence: token for pending in self._pending for sequence, token in pending.append().items()}
        self._after_sampling(list(drawn))
        finished = self.scheduler.catch_up(drawn)
        self._score_prompts(scheduled)
        self._pending = [
            backend.sampler.start_sampling(backend.logits(outputs), sequences)
            for sequences, outputs in _in_chunks(self.scheduler.run_ahead(scheduled))
        ]
        if self._pending:
            backend.keep_sampled([pending.ids for pending in self._pending])
        return finished

    def _score_prompts(self, scheduled: SchedulerOutput) -> None:
        for sequences, outputs in _in_chunks(scheduled.to_score):
            self.backend.sampler.score_prompts(self.backend.logits(outputs), sequences)

    def _after_sampling(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            sequence.append_forced()  # The next step catches up with them, as with a prompt.
            if sequence in self._entered:
                sequence.first_token_seconds = time.perf_counter() - self._entered.pop(sequence)


def _in_chunks(wanted: list[tuple[Row, int]]) -> Iterator[tuple[list[Row], list[int]]]:
    for start in range(0, len(wanted), LOGIT_ROWS):
        part = wanted[start : start + LOGIT_ROWS]
        yield [row for row, _ in part], [output for _, output in part]
