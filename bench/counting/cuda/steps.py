"""The steps that are counted, and the targets for them."""

import math
from dataclasses import dataclass
from typing import Any

from counting.cuda.meter import Counts, Meter
from counting.cuda.workers import start_engine
from counting.hardware import H100
from counting.models import ModelSizes
from counting.records import ROWS, TOKENS, StepCase
from counting.rows import rows_of, skip_prefill
from warmbatch_worker.engines.planned.step import Span, Step

CHUNK_TOKENS = 4096
CACHED_TOKENS = (0, 4096, 12_288, 28_672)


@dataclass(frozen=True, kw_only=True)
class CountedStep:
    counts: Counts
    necessary_bytes: int
    necessary_flops: int

    @property
    def seconds(self) -> float:
        return H100.seconds(self.counts.moved, self.counts.flops, self.counts.fp8_flops)

    @property
    def flops(self) -> int:
        return self.counts.flops + self.counts.fp8_flops

    def missed_in_decoding(self) -> list[str]:
        counts = self.counts
        is_met = {
            "at most 1.2 times the necessary bytes": counts.moved <= 1.2 * self.necessary_bytes,
            "one launch of a graph": counts.graph_launches == 1,
            "one sync": counts.syncs == 1,
            "only ids to the host": counts.bytes_to_host <= 8 * ROWS,
        }
        return [target for target, met in is_met.items() if not met]


class CountedWorker:
    def __init__(self, sizes: ModelSizes, dtype: str, **options: Any) -> None:
        self._sizes = sizes
        self._dtype = dtype
        self._meter = Meter()
        with self._meter.running():
            self._engine = start_engine(sizes, dtype, self._meter.replay, **options)

    def decode(self, case: StepCase) -> CountedStep:
        """Count the call of the engine that launches the step in which all rows have `TOKENS` tokens."""
        engine = self._engine
        engine.add(rows_of(case))
        skip_prefill(engine)
        with self._meter.running():
            engine.step()
            self._meter.counts = counts = Counts()
            engine.step()
            self._meter.counts = Counts()
            assert {state.num_computed_tokens for state in engine.scheduler.running} == {TOKENS}
            engine.reset()
        distinct_tokens = case.shared_tokens + ROWS * (TOKENS - case.shared_tokens)
        return self._with_necessary(counts, distinct_tokens, tokens=ROWS, pairs=ROWS * TOKENS, outputs=ROWS)

    def prefill(self, cached: int) -> CountedStep:
        """Count one chunk of a prompt, of which so many tokens are in the cache already."""
        backend = self._engine.backend
        blocks = list(range(math.ceil((cached + CHUNK_TOKENS) / backend.block_size)))
        self._meter.counts = counts = Counts()
        with self._meter.running():
            backend.forward(Step(tokens=[3] * CHUNK_TOKENS, spans=[Span(cached, CHUNK_TOKENS, blocks)]))
        pairs = CHUNK_TOKENS * cached + CHUNK_TOKENS * (CHUNK_TOKENS + 1) // 2
        return self._with_necessary(counts, cached + CHUNK_TOKENS, tokens=CHUNK_TOKENS, pairs=pairs, outputs=0)

    def _with_necessary(self, counts: Counts, cached: int, *, tokens: int, pairs: int, outputs: int) -> CountedStep:
        """`pairs` counts each query once for each key that it sees."""
        sizes = self._sizes
        products = tokens * sizes.layer_values + outputs * sizes.head_values + 2 * pairs * sizes.layers * sizes.width
        necessary_bytes = sizes.necessary_bytes(cached, self._dtype)
        return CountedStep(counts=counts, necessary_bytes=necessary_bytes, necessary_flops=2 * products)
