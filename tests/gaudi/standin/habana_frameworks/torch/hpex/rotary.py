"""Fused rotary position embeddings."""

from enum import Enum

import torch

from habana_frameworks import card


class RotaryPosEmbeddingMode(Enum):
    BLOCKWISE = 0
    PAIRWISE = 1


@card.kernel(
    "rotary_pos_embedding(Tensor input, Tensor sin, Tensor cos, Tensor? position_ids, int offset, int mode) -> Tensor"
)
def _rotate(states, sin, cos, position_ids, offset, mode):
    if position_ids is not None:  # The states are [rows, heads, tokens, size], and the tables have a row per position.
        sin, cos = (table.flatten(0, -2)[position_ids].unsqueeze(1) for table in (sin, cos))
    elif offset:
        sin, cos = (table[offset : offset + states.shape[0]] for table in (sin, cos))
    if mode == RotaryPosEmbeddingMode.PAIRWISE.value:
        turned = torch.stack((-states[..., 1::2], states[..., ::2]), -1).flatten(-2)
    else:
        first, second = states.chunk(2, -1)
        turned = torch.cat((-second, first), -1)
    return (states * cos + turned * sin).contiguous()


def apply_rotary_pos_emb(p, cos, sin, position_ids=None, offset=0, mode=RotaryPosEmbeddingMode.BLOCKWISE, /):
    """If any of the three is float32, so is the result."""
    dtype = torch.float32 if torch.float32 in (p.dtype, cos.dtype, sin.dtype) else p.dtype
    return torch.ops.hpu.rotary_pos_embedding(
        p.to(dtype), sin.to(dtype), cos.to(dtype), position_ids, offset, mode.value
    )


class RotaryPosEmbeddingHelperV1:
    @staticmethod
    def apply(p, cos, sin, offset, /):
        return apply_rotary_pos_emb(p, cos, sin, None, offset)


class RotaryPosEmbeddingHelperV2:
    @staticmethod
    def apply(p, cos, sin, position_ids, /):
        return apply_rotary_pos_emb(p, cos, sin, position_ids)
