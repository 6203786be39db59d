"""What is counted, and the results. Importing it loads no torch."""

from dataclasses import dataclass
from typing import NamedTuple

from counting.hardware import Card
from counting.models import ModelSizes

ROWS = 256
TOKENS = 1024  # Those of each row in the counted step, the new one included.
FINAL_TOKENS = 1024 + 256  # Those of each row once its answer is complete.

ENGINES = "padded", "planned", "reference"
DTYPES = "bfloat16", "fp8"


class Setup(NamedTuple):
    card: Card
    sizes: ModelSizes
    dtype: str
    engine: str


class StepCase(NamedTuple):
    shared_tokens: int
    temperature: float


UNSHARED = StepCase(shared_tokens=0, temperature=1.0)  # That is the default temperature.
SHARED = StepCase(shared_tokens=896, temperature=1.0)
SHARED_GREEDY = StepCase(shared_tokens=896, temperature=0.0)


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """The bytes that a step's operations read and write. A copy of the weights or of the cache counts as they do."""

    weight_bytes: int
    cache_bytes: int
    other_bytes: int
    stored_bytes: int  # The part that is in the weights and the cache themselves, which no fusion can spare.
    weight_values_read: int
    cache_values_read: int
    cache_values_fetched: int  # Those that are read from the cache itself, and not from a copy.
    cache_value_bytes: int
    passes: int  # How many operations read the weight that is read most often.

    @property
    def moved(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.other_bytes


@dataclass(frozen=True, kw_only=True)
class StepCounts:
    """One decode step on one card."""

    setup: Setup
    case: StepCase
    rows: int
    traffic: Traffic
    flops: int
    fp8_flops: int
    host_syncs: int
    bytes_to_host: int
    compilations: int
    bytes_by_operation: dict[str, int]

    @property
    def distinct_tokens(self) -> int:
        return self.case.shared_tokens + self.rows * (TOKENS - self.case.shared_tokens)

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

    @property
    def prefix_reads(self) -> float:
        """How often the shared prefix is fetched. All beyond the rows' own tokens counts, padding too."""
        tokens = self.traffic.cache_values_fetched / self.setup.sizes.token_values
        return (tokens - self.rows * (TOKENS - self.case.shared_tokens)) / self.case.shared_tokens

    def tokens_per_second(self, moved: int) -> float:
        return self.rows / self.setup.card.seconds(moved, self.flops, self.fp8_flops)


@dataclass(frozen=True, kw_only=True)
class SetupCounts:
    setup: Setup
    model_bytes: int
    held_bytes: int  # Between steps: the model, the cache, and what graphs keep.
    peak_bytes: int
    # The reference has no warm-up here, and None for these two.
    warm_up_bytes: int | None  # What the warm-up added to the held bytes.
    compilations: int | None
    steps: dict[StepCase, StepCounts]  # An engine that shares nothing has only `UNSHARED`.
