"""What the kernels need to know of a card, and the size of attention's tiles on it."""

from dataclasses import dataclass

import torch

from warmbatch_worker.engines.planned.backend import CacheShape

# A wide tile's lines, the keys that are taken at a time, and the stages of their loads. The fastest come first.
_CHOICES = ((128, 64, 3), (128, 64, 2), (64, 64, 2), (64, 32, 2), (32, 32, 1))
_SPARE_BYTES = 8192  # Of shared memory, for the compiler's own use.


@dataclass(frozen=True, kw_only=True)
class Card:
    capability: tuple[int, int]
    processors: int
    shared_memory: int  # The bytes that one program can have.

    @property
    def has_fp8(self) -> bool:
        return self.capability >= (8, 9)


@dataclass(frozen=True, kw_only=True)
class TileSizes:
    """A tile has a line for each of its tokens and each query head that shares one KV head."""

    wide_lines: int
    narrow_lines: int
    keys: int
    stages: int
    width: int  # The head's size, padded.
    group: int  # The lines of one token.
    is_float32: bool  # The matrix units would round it, so it goes without them.

    @property
    def wide_tokens(self) -> int:
        return self.wide_lines // self.group

    def warps(self, lines: int) -> int:
        return 8 if lines >= 128 or self.is_float32 else 4

    @classmethod
    def on(cls, card: Card, shape: CacheShape, dtype: torch.dtype, fp8_cache: bool) -> "TileSizes":
        width = max(16, power_of_two(shape.head_size))
        group = shape.heads // shape.kv_heads
        fitting = (
            (lines, keys, stages)
            for lines, keys, stages in _CHOICES
            if (lines + 2 * keys * stages) * width * dtype.itemsize + _SPARE_BYTES <= card.shared_memory
        )
        lines, keys, stages = next(fitting, _CHOICES[-1])
        # In these cases a larger tile does not fit into the registers.
        if width > 128 or (fp8_cache and not card.has_fp8):
            keys = 32
        if dtype == torch.float32:
            lines, keys, stages = _CHOICES[-1]
        # Both kinds of tile must use the same matrix instruction, which on some cards takes 64 lines or more.
        narrow_lines = min(lines, 64) if card.capability[0] in (9, 10) else 16
        return cls(
            wide_lines=max(lines, power_of_two(group)),
            narrow_lines=max(narrow_lines, power_of_two(group)),
            keys=keys,
            stages=stages,
            width=width,
            group=group,
            is_float32=dtype == torch.float32,
        )


def power_of_two(least: int) -> int:
    """Return the smallest power of two that is at least so large. Triton's tensors have such sizes."""
    return 1 << (least - 1).bit_length()
