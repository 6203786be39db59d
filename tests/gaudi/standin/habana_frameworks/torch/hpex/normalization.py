"""Fused RMS normalization."""

import torch

from habana_frameworks import card


@card.kernel("rms_norm(Tensor data_in, Tensor gamma, float epsilon) -> (Tensor, Tensor)")
def _normalize(states, weight, epsilon):
    inverse = (states.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return ((states * inverse).to(states.dtype) * weight).contiguous(), inverse


class FusedRMSNorm:
    @staticmethod
    def apply(data_in, gamma, eps, use_stages=True, bwd_mode=0, fast_math=False, /):
        return torch.ops.hpu.rms_norm(data_in, gamma, eps)[0]
