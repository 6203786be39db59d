"""A step is one prefill pass, or one token for every running row. Only the sampler waits for the card."""

import time
from collections.abc import Callable

from warmbatch_worker.engines.base import Sequence
from warmbatch_worker.engines.memory import out_of_memory_explained
from warmbatch_worker.engines.padded.slots.model import SlotModel
from warmbatch_worker.engines.padded.slots.scheduler import DecodeStep, PrefillPass, SlotScheduler
from warmbatch_worker.engines.padded.slots.shapes import SlotShapes
from warmbatch_worker.engines.sampler import Sampler
from warmbatch_worker.errors import NotFinite

_WARM_UP_RUNS = 2  # A graph is recorded on one run, and replayed on the next.


class SlotEngine:
    def __init__(
        self,
        model: SlotModel,
        shapes: SlotShapes,
        sampler: Sampler,
        packs_prompts: bool,
        check_row: Callable[[Sequence], None],
    ) -> None:
        self.shapes = shapes
        self._model = model
        self._sampler = sampler
        self._check_row = check_row
        self._scheduler = SlotScheduler(shapes, packs_prompts)
        self._admitted_at: dict[Sequence, float] = {}  # For the sequences that have no token yet.
        self._has_unchecked_keys = False  # A row left the cache before any step could show that it computes NaN.
        self._prefill_tokens = 0
        self._prefill_positions = 0
        model.allocate(shapes.cache_tokens)

    @property
    def has_room(self) -> bool:
        return len(self._scheduler.waiting) < 2 * self.shapes.limits.max_rows

    @property
    def running(self) -> list[Sequence]:
        return list(self._scheduler.running)

    @property
    def padded_share(self) -> float | None:
        """The share of the prefill passes' positions that were padding."""
        return 1 - self._prefill_tokens / self._prefill_positions if self._prefill_positions else None

    def check(self, sequence: Sequence) -> None:
        self._check_row(sequence)

    def add(self, sequences: list[Sequence]) -> None:
        self._scheduler.waiting += sequences

    def abort(self, sequences: list[Sequence]) -> None:
        self._scheduler.abort(sequences)
        for sequence in sequences:
            if self._admitted_at.pop(sequence, None) is not None:
                self._has_unchecked_keys = True

    def reset(self) -> None:
        self.abort([*self._scheduler.waiting, *self._scheduler.running])
        self._clear_cache()
        self._prefill_tokens = self._prefill_positions = 0

    def step(self) -> list[Sequence]:
        for sequence in self._scheduler.admit():
            sequence.prompt_computed += len(sequence.prompt)
            if not sequence.tokens:
                self._admitted_at[sequence] = time.perf_counter()
        with out_of_memory_explained():
            if work := self._scheduler.next_prefill():
                self._prefill(work)
            elif self._scheduler.running:
                self._decode()
        return self._scheduler.release()

    def warm_up(self) -> None:
        """Run every shape, largest first, so that the others fit into its memory. Then zero the cache."""
        shapes = self.shapes
        sampled_rows = set()
        with out_of_memory_explained():
            for _ in range(_WARM_UP_RUNS):
                for length in reversed(shapes.prefill_lengths):
                    self._model.prefill(PrefillPass(length, slot_length=1, prompts={}))
                for shape in reversed(shapes.decode_shapes):
                    logits = self._model.decode(DecodeStep(shape, [0] * shape.rows, [0] * shape.rows))
                    if shape.rows not in sampled_rows:
                        sampled_rows.add(shape.rows)
                        self._sampler.warm_up(logits)
            for layout in shapes.layouts:
                self._model.move(0, 0, layout.length)
        self.reset()

    def _prefill(self, work: PrefillPass) -> None:
        self._model.prefill(work)
        self._prefill_tokens += sum(map(len, work.prompts.values()))
        self._prefill_positions += work.length

    def _decode(self) -> None:
        for source, target in self._scheduler.compact():
            self._model.move(source, target, self._scheduler.layout.length)
        step, sequences = self._scheduler.next_decode()
        try:
            self._sampler.sample(self._model.decode(step), sequences)
        except NotFinite:
            if not self._has_unchecked_keys:
                raise
            self._clear_cache()  # The NaN may be that row's. If it is not, it comes again.
            return
        for sequence, admitted_at in self._admitted_at.items():
            sequence.first_token_seconds = time.perf_counter() - admitted_at
        self._admitted_at.clear()

    def _clear_cache(self) -> None:
        self._scheduler.preempt_all()
        self._model.clear()
        self._has_unchecked_keys = False
