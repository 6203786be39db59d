"""What the planned engine needs from a device: the cache's tensors and the kernels over them."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from warmbatch_worker.engines.planned.step import Step
from warmbatch_worker.engines.sampler import SamplingArgs
from warmbatch_worker.errors import not_finite

BLOCK_SIZE = 64  # Tokens. Sharing is exact whatever the size; this one is a whole number of vectors on every CPU.
LOGIT_ROWS = 256  # A row of logits is as wide as the vocabulary, so only so many exist at once.
_COSTLIEST_SAMPLING = SamplingArgs(1.0, 0, 0.5, 0.0, 0.0)


@dataclass(frozen=True)
class CacheShape:
    layers: int
    heads: int
    kv_heads: int
    head_size: int

    @classmethod
    def of(cls, config: Any, ranks: int = 1) -> "CacheShape":
        """One rank's share."""
        heads = config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        return cls(config.num_hidden_layers, heads // ranks, kv_heads // ranks, head_size)


class AttentionParams(NamedTuple):
    """How one layer's attention scores a key."""

    scale: float
    window: int = 0  # How many of the latest positions a token sees, itself included; 0 for all.
    softcap: float = 0.0


class ModelBackend:
    """An output is named by its place in the last step's `outputs`. A NaN in one raises `NotFinite`."""

    block_bytes: int
    block_count: int

    @property
    def padded_share(self) -> float | None:
        """Of the arithmetic since the warm-up, where there is padding."""
        return None

    def allocate(self, block_count: int) -> None:
        """Make an empty cache of that many blocks."""
        raise NotImplementedError

    def clear(self) -> None:
        """Forget all earlier steps."""
        raise NotImplementedError

    def warm_up(self) -> None:
        """Meet every shape, where they are fixed."""

    def forward(self, step: Step) -> None:
        """Run a step and update the cache."""
        raise NotImplementedError

    def profile_run(self, step: Step) -> None:
        """Take as much memory as the step can need, and record no graph."""
        self.forward(step)
        self.sample_outputs(list(range(len(step.outputs))), [_COSTLIEST_SAMPLING] * len(step.outputs))

    def prepare_swap(self, model: Any) -> Any:
        """A model's weights as `swap_weights` takes them. It may take the model apart."""
        raise NotImplementedError

    def swap_weights(self, weights: Any) -> None:
        """Serve those weights, and leave the old ones in their place."""
        raise NotImplementedError

    def logits(self, outputs: list[int]) -> torch.Tensor:
        """`[outputs, vocabulary]` in float32, the caller's to change until the next call."""
        raise NotImplementedError

    def sample_tokens(self, logits: torch.Tensor, row_args: list[SamplingArgs]) -> list[int]:
        """A token for each row, or -1 where all are ruled out. It may overwrite `logits`.

        `top_k`, `top_p` and `min_p` apply in that order, after the temperature, and keep tokens that tie at the edge.
        """
        raise NotImplementedError

    def sample_outputs(self, outputs: list[int], row_args: list[SamplingArgs]) -> list[int]:
        """For rows that need nothing of their logits but a token."""
        return self.sample_tokens(self.logits(outputs), row_args)


def finite(values: torch.Tensor) -> torch.Tensor:
    if not values.sum(dtype=torch.float32).isfinite():
        raise not_finite()
    return values
