"""What a worker reports about itself."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(frozen=True)
class SelfCheck:
    """How far the engine's answers were from the model's plain forward pass. It is stored with a profile."""

    positions: int  # The tokens or vectors that were compared.
    difference: float  # In log-probability, or as a share of a vector's length.
    tolerance: float


@dataclass(frozen=True)
class DeviceCounts:
    """What has slowed a card down so far. It is stored with a profile."""

    late_compilations: int = 0  # Graphs that were compiled or recorded after the warm-up.
    cpu_fallbacks: dict[str, int] = field(default_factory=dict)  # Calls that Gaudi ran on the CPU, by operation.


@dataclass(frozen=True)
class WorkerProfile:
    """Describes a worker once it has started. It is stored with a job, so its field names are fixed."""

    model: str
    version: str
    engine: str
    dtype: str
    device: str
    startup: dict[str, float]  # Seconds by phase.
    variant: str = ""  # Names the FP8 calibration, an adapter and other options that change answers too.
    agreement: float | None = None  # How often an FP8 model chooses the same token as its original.
    graphs: int | None = None  # How many were compiled on Gaudi, or recorded on CUDA.
    dimensions: int | None = None  # The length of an embedding model's vectors.
    labels: tuple[str, ...] = ()  # A classifier's.
    has_reasoning: bool = False
    adapters: dict[str, str] = field(default_factory=dict)  # The version of each that rows may choose.
    settings: str = ""  # The flags that change its answers.
    context: int | None = None  # In tokens.
    self_check: SelfCheck | None = None
    device_counts: DeviceCounts = DeviceCounts()  # The worker keeps it up to date.


@dataclass(frozen=True, kw_only=True)
class BatchSize:
    """How many rows of the given lengths run together on a device, if they share no prefix."""

    rows: int
    prompt_tokens: int
    answer_tokens: int
    device: str

    def __str__(self) -> str:
        rows = "1 row" if self.rows == 1 else f"{self.rows:,} rows"
        return f"{rows} of {self.prompt_tokens:,} + {self.answer_tokens:,} tokens"


class DeviceMemory(NamedTuple):
    """The memory of a device, in bytes."""

    in_use: int
    peak: int
    free: int
    total: int
