"""What is counted, and the results. Importing it loads no torch."""

from dataclasses import dataclass
from typing import NamedTuple

from counting.hardware import Card
from counting.models import ModelSizes

ROWS = 256
TOKENS = 1024  # Those of each row in the counted step, the new one included.
SHARED_TOKENS = 896
FINAL_TOKENS = 1024 + 256  # Those of each row once its answer is complete.

ENGINES = "padded", "planned", "reference"
DTYPES = "bfloat16", "fp8"


class Setup(NamedTuple):
    card: Card
    sizes: ModelSizes
    dtype: str
    engine: str


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """The bytes that a step's operations read and write. A copy of the weights or of the cache counts as they do."""

    weight_bytes: int
    cache_bytes: int
    other_bytes: int
    stored_bytes: int  # The part that is in the weights and the cache themselves, which no fusion can spare.
    weight_values_read: int
    cache_values_read: int
    passes: int  # How many operations read the weight that is read most often.

    @property
    def moved(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.other_bytes


@dataclass(frozen=True, kw_only=True)
class StepCounts:
    """One decode step on one card."""

    setup: Setup
    rows: int
    shared_tokens: int
    traffic: Traffic
    flops: int
    fp8_flops: int
    host_syncs: int
    bytes_to_host: int
    compilations: int
    bytes_by_operation: dict[str, int]

    @property
    def distinct_tokens(self) -> int:
        return self.shared_tokens + self.rows * (TOKENS - self.shared_tokens)

    @property
    def necessary_bytes(self) -> int:
        return self.setup.sizes.necessary_bytes(self.distinct_tokens, self.setup.dtype)

    @property
    def necessary_bytes_without_sharing(self) -> int:
        return self.setup.sizes.necessary_bytes(self.rows * TOKENS, self.setup.dtype)

    @property
    def weight_reads(self) -> float:
        return self.traffic.weight_values_read / (self.setup.sizes.layer_values + self.setup.sizes.head_values)

    @property
    def cache_reads(self) -> float:
        """How often the rows' keys and values are read. A prefix that they share is there once."""
        return self.traffic.cache_values_read / (self.distinct_tokens * self.setup.sizes.token_values)

    def tokens_per_second(self, moved: int) -> float:
        return self.rows / self.setup.card.seconds(moved, self.flops, self.fp8_flops)


@dataclass(frozen=True, kw_only=True)
class SetupCounts:
    setup: Setup
    weight_bytes: int
    held_bytes: int  # Between steps: the weights, the cache, and what graphs keep.
    warm_up_bytes: int  # The part of that which the warm-up added.
    peak_bytes: int
    compilations: int | None  # At the start. None for an engine that is not compiled here.
    unshared: StepCounts
    shared: StepCounts | None  # None for an engine that shares nothing.
