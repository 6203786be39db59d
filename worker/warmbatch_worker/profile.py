"""What a worker reports about itself."""

from dataclasses import dataclass, field
from typing import NamedTuple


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
    has_reasoning: bool = False
    adapters: dict[str, str] = field(default_factory=dict)  # The version of each that rows may choose.
    settings: str = ""  # The flags that change its answers.
    context: int | None = None  # In tokens.


class DeviceMemory(NamedTuple):
    """The memory of a device, in bytes."""

    in_use: int
    peak: int
    free: int
    total: int
