"""What the planned engine needs from a device: the cache's tensors and the kernels over them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from warmbatch_worker.engines.planned.step import BLOCK_SIZE, Step
from warmbatch_worker.engines.planned.windows import LayerGroups
from warmbatch_worker.engines.sampler import Sampler
from warmbatch_worker.errors import not_finite

STATIC_BLOCK_SIZE = 128  # In static shapes. Gaudi's matrix units are slow on smaller blocks.
LOGIT_ROWS = 256  # A row of logits is as wide as the vocabulary, so only so many exist at once.


@dataclass(frozen=True)
class CacheShape:
    layers: int
    heads: int
    kv_heads: int
    head_size: int

    @classmethod
    def of(cls, config: Any, ranks: int = 1) -> "CacheShape":
        """Return the shape of one rank's share of the cache."""
        heads = config.num_attention_heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
        return cls(
            layers=config.num_hidden_layers, heads=heads // ranks, kv_heads=kv_heads // ranks, head_size=head_size
        )

    @property
    def token_values(self) -> int:
        """How many numbers the cache holds for one token."""
        return self.layers * 2 * self.kv_heads * self.head_size


class AttentionParams(NamedTuple):
    """How one layer's attention scores the keys."""

    scale: float
    softcap: float = 0.0
    sinks: torch.Tensor | None = None  # For each head, the score of one more key, whose value is zero.


# Takes one layer's queries, keys and values, each `[tokens, heads, size]`. Returns the attention's output.
Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, AttentionParams], torch.Tensor]


class ModelBackend(ABC):
    """Runs steps for the engine.

    An output is named by its index in the last step's `outputs`. A NaN in an output raises `NotFinite`, at the latest
    when it is sampled.
    """

    block_size = BLOCK_SIZE
    block_bytes: int
    block_count: int
    groups: LayerGroups | None = None  # None if it takes no pages in a step, and so keeps all layers of a block.
    sampler: Sampler
    runs_ahead = False  # Whether a step may begin before the host has the tokens of the one before it.
    full_speed_tokens: int | None = None  # From this step size on, the time per token is level. None if unknown.
    merges_samples = False  # Whether samples that have drawn the same tokens share a pass, and copy its cache.

    @property
    def padded_share(self) -> float | None:
        """The share of the arithmetic since the warm-up that went into padding, or None if it never pads."""
        return None

    @abstractmethod
    def allocate(self, block_count: int) -> None:
        """Make an empty cache of that many blocks."""

    @abstractmethod
    def clear(self) -> None:
        """Forget all earlier steps."""

    def warm_up(self) -> None:  # noqa: B027 (optional)
        """Run every shape, if the back end has a fixed set of them."""

    def fall_back(self) -> str | None:
        """Give up a fast path after a failed self-check. Return how it goes on, or None if none was left."""
        return None

    @abstractmethod
    def forward(self, step: Step) -> None:
        """Run a step and update the cache."""

    def keep_sampled(self, ids: list[torch.Tensor]) -> None:
        """Keep the tokens that are being sampled, end to end, for the next step of a back end that runs ahead."""
        raise NotImplementedError

    def profile_run(self, step: Step) -> None:
        """Take as much memory as the step can need, and record no graph."""
        self.forward(step)
        self.sampler.warm_up(self.logits(list(range(len(step.outputs)))))

    @abstractmethod
    def logits(self, outputs: list[int]) -> torch.Tensor:
        """Return a row of logits for each output, and perhaps padding rows after them.

        The caller may change them until the next call.
        """


class DeviceBackend(ModelBackend):
    """A back end that holds the weights itself, on this process's device."""

    @abstractmethod
    def prepare_swap(self, model: Any) -> Any:
        """Return a model's weights in the form that `swap_weights` takes. This may take the model apart."""

    @abstractmethod
    def swap_weights(self, weights: Any) -> None:
        """Serve those weights, and leave the old ones in their place."""


def finite(values: torch.Tensor) -> torch.Tensor:
    """Return the values, or raise `NotFinite` if any is a NaN or infinite."""
    if not values.sum(dtype=torch.float32).isfinite():
        raise not_finite()
    return values
