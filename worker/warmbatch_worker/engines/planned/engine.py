"""The planned engine's step: schedule, run, sample."""

import time
from collections.abc import Iterator

import torch

from warmbatch_worker.engines.base import Sample
from warmbatch_worker.engines.memory import out_of_memory_explained
from warmbatch_worker.engines.planned.backend import BLOCK_SIZE, LOGIT_ROWS, Backend
from warmbatch_worker.engines.planned.cache import BlockCache
from warmbatch_worker.engines.planned.scheduler import Schedule, Scheduler
from warmbatch_worker.engines.planned.speculation.speculator import Speculator
from warmbatch_worker.engines.sampler import append_tokens, draw_of, needs_logits, sample_next, score_prompts
from warmbatch_worker.errors import BadRequest


class PlannedEngine:
    def __init__(
        self, backend: Backend, max_sequences: int, token_budget: int, speculator: Speculator | None = None
    ) -> None:
        self.backend, self.speculator = backend, speculator
        self.scheduler = Scheduler(BlockCache(backend.block_count, BLOCK_SIZE), max_sequences, token_budget)
        self._entered: dict[Sample, float] = {}  # When each sample that has no token yet entered the batch.
        self._foregone: list[Sample] = []  # Finished without the model, since their grammar left it no choice.

    @property
    def has_room(self) -> bool:
        return len(self.scheduler.waiting) < self.scheduler.max_sequences

    def check(self, sample: Sample) -> None:
        needed, limit = len(sample.prompt) + sample.rules.max_tokens, self.scheduler.longest_sequence
        if needed > limit:
            message = (
                f"The row may need {needed:,} tokens and the KV cache holds {limit:,}; lower `max_tokens`, or raise "
                "--kv-cache-memory-bytes and run with --retry failed."
            )
            raise BadRequest(message, "max_tokens", "context_length_exceeded")

    def add(self, samples: list[Sample]) -> None:
        for sample in samples:
            sample.append_forced()
        self._foregone += [sample for sample in samples if sample.finished]
        self.scheduler.add([sample for sample in samples if not sample.finished])

    def abort(self, samples: list[Sample]) -> None:
        self.scheduler.abort(samples)
        self._foregone = list(set(self._foregone).difference(samples))
        for sample in samples:
            self._entered.pop(sample, None)

    def reset(self) -> None:
        old, blocks = self.scheduler, self.backend.block_count
        self.backend.clear()
        if self.speculator:
            self.speculator.drafter.clear()
        self.scheduler = Scheduler(BlockCache(blocks, BLOCK_SIZE), old.max_sequences, old.token_budget)
        self._entered.clear()
        self._foregone.clear()

    def step(self) -> list[Sample]:
        if self._foregone:
            finished, self._foregone = self._foregone, []
            return finished
        schedule = self.scheduler.schedule()
        for sample in schedule.admitted:
            if not sample.first_token_seconds:
                self._entered.setdefault(sample, time.perf_counter())
        with out_of_memory_explained():
            if self.speculator:
                self.speculator.run(self.backend, self.scheduler, schedule, plainly=lambda: self._run(schedule))
            else:
                self._run(schedule)
        for sample, _ in schedule.to_sample:
            sample.append_forced()  # The next step catches up with them, as with a prompt.
            if sample in self._entered:
                sample.first_token_seconds = time.perf_counter() - self._entered.pop(sample)
        return self.scheduler.complete(schedule)

    @torch.inference_mode()
    def _run(self, schedule: Schedule) -> None:
        if not schedule.step.tokens:
            return
        self.backend.forward(schedule.step)
        for samples, outputs in _in_parts(schedule.to_score):
            score_prompts(self.backend.logits(outputs), samples)
        for samples, outputs in _in_parts(schedule.to_sample):
            if any(map(needs_logits, samples)):
                sample_next(self.backend.draw, self.backend.logits(outputs), samples)
            else:
                append_tokens(samples, self.backend.pick(outputs, list(map(draw_of, samples))))


def _in_parts(wanted: list[tuple[Sample, int]]) -> Iterator[tuple[list[Sample], list[int]]]:
    for start in range(0, len(wanted), LOGIT_ROWS):
        part = wanted[start : start + LOGIT_ROWS]
        yield [sample for sample, _ in part], [output for _, output in part]
