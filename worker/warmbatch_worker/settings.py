"""What the operator chooses about a worker. None means that the model or the device decides."""

from dataclasses import dataclass
from typing import Literal

DeviceName = Literal["auto", "cpu", "cuda"]
DtypeName = Literal["auto", "float32", "bfloat16", "float16"]
EngineName = Literal["auto", "planned"]


@dataclass(frozen=True)
class WorkerSettings:
    device: DeviceName = "auto"
    dtype: DtypeName = "auto"
    engine: EngineName = "auto"
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    kv_cache_memory_bytes: int | None = None
    threads: int | None = None
