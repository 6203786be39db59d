"""What a stage is told, and what it reports. Reports are appended to a file at once, so they outlive their process."""

import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

# "once" has the rows of `workloads.py`. An engine that is too slow for "full" is compared on those.
Size = Literal["warm-up", "once", "full"]


@dataclass(frozen=True, kw_only=True)
class Card:
    name: str
    device: str
    versions: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Rates:
    bandwidth: float  # Bytes a second.
    flops: float
    fp8_flops: float | None  # It is measured only for a worker that uses FP8.


@dataclass(frozen=True, kw_only=True)
class Work:
    """What a workload cannot be done without. `roofline.py` counts it."""

    workload: str
    rows: int
    prompt_tokens: int
    distinct_tokens: int
    layer_flops: int
    attention_flops: int
    head_flops: int
    steps: int
    cache_reads: int  # In tokens.


@dataclass(frozen=True, kw_only=True)
class Started:
    engine: str
    description: str
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Timing:
    engine: str
    workload: str
    size: Size
    rows: int
    outcome: Literal["finished", "cut off", "failed"]
    seconds: float | None = None  # None if it failed, or if its process was ended.
    tokens: int = 0  # Generated.
    prompt_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class Note:
    stage: str
    level: Literal["warning", "failure"]
    text: str
    is_from_library: bool = False


@dataclass(frozen=True, kw_only=True)
class Kernel:
    name: str
    calls: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class DeviceTest:
    name: str
    outcome: Literal["passed", "failed", "skipped", "not finished"]


@dataclass(frozen=True, kw_only=True)
class StageTime:
    stage: str
    seconds: float
    is_cut_off: bool


Record = Card | Rates | Work | Started | Timing | Note | Kernel | DeviceTest | StageTime
_KINDS = {kind.__name__: kind for kind in Record.__args__}


@dataclass(frozen=True, kw_only=True)
class Plan:
    folder: str  # For the rows and the reports.
    model_folder: str
    is_tiny: bool
    seed: int
    workloads: list[str]
    settings: dict[str, Any]  # The keywords of `WorkerOptions`.
    max_num_seqs: int
    has_fp8_weights: bool
    has_fp8_cache: bool
    profile: str | None
    tests: list[str]
    device: str
    deadline: float = 0.0  # The stage's, by `time.monotonic`, which all processes share.

    @property
    def dtype(self) -> str:
        """The type in which the baselines compute, and in which the matrix rate is measured."""
        return "bfloat16" if self.device == "cuda" else "float32"

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def rows_file(self, workload: str, size: Size) -> Path:
        return Path(self.folder, f"{workload}-{size}.json")

    def report(self, record: Record) -> None:
        with self._reports.open("a", encoding="utf-8") as file:
            # The line break comes first, so that a line that a killed process left unfinished spoils no other.
            file.write("\n" + json.dumps([type(record).__name__, asdict(record)]))

    def reports(self) -> list[Record]:
        lines = self._reports.read_text(encoding="utf-8").splitlines() if self._reports.exists() else []
        records = []
        for line in lines:
            try:
                kind, values = json.loads(line)
            except ValueError:
                continue
            records.append(_KINDS[kind](**values))
        return records

    @property
    def _reports(self) -> Path:
        return Path(self.folder, "reports.jsonl")
