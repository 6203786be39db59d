"""The operation with which Neural Compressor expands 4-bit weights on a card."""

import torch

from habana_frameworks import card


def _unpacked(words):
    """Each 32-bit word holds eight neighbouring columns, the first in its lowest bits."""
    return (words[..., None] >> torch.arange(0, 32, 4, device=words.device) & 15).flatten(-2)


@card.kernel("convert_from_uint4(Tensor input, Tensor scale, Tensor? zero_point, ScalarType out_dtype) -> Tensor")
def _expand(packed, scale, zero_point, out_dtype):
    """A group of consecutive rows shares a row of scales and one of zero points."""
    groups = _unpacked(packed).unflatten(0, (len(scale), -1))
    if zero_point is not None:
        groups = groups - _unpacked(zero_point)[:, None]
    return (groups * scale[:, None]).flatten(0, 1).to(out_dtype)
