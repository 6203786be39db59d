"""What the planned engine needs from a device: the cache's tensors and the kernels over them."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from warmbatch_worker.engines.planned.step import Step
from warmbatch_worker.engines.sampler import Draw

BLOCK_SIZE = 64  # Tokens. Sharing is exact whatever the size; this one is a whole number of vectors on every CPU.


@dataclass(frozen=True)
class CacheShape:
    layers: int
    heads: int
    kv_heads: int
    head_size: int

    @classmethod
    def of(cls, config: Any) -> "CacheShape":
        heads = config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        return cls(config.num_hidden_layers, heads, kv_heads, head_size)


class Scoring(NamedTuple):
    """How one layer's attention scores a key."""

    scale: float
    window: int = 0  # How many of the latest positions a token sees, itself included; 0 for all.
    softcap: float = 0.0


class Backend(Protocol):
    block_bytes: int
    block_count: int

    def allocate(self, block_count: int) -> None:
        """Make an empty cache of that many blocks, and forget all earlier steps."""

    def forward(self, step: Step) -> torch.Tensor:
        """Run a step and update the cache. Returns the hidden states of its outputs, `[outputs, width]`."""

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """`[rows, vocabulary]` in float32, the caller's to change until the next call."""

    def draw(self, logits: torch.Tensor, draws: list[Draw]) -> list[int]:
        """A token for each row, or -1 where all are ruled out. It may overwrite `logits`.

        `top_k`, `top_p` and `min_p` apply in that order, after the temperature, and keep tokens that tie at the edge.
        """
