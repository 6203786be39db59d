"""Fused attention. Without recomputation, the kernel also writes out the probabilities of every query and key."""

import torch

from habana_frameworks import card, note
from habana_frameworks.torch import hpu

_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? attention_mask, float p, float scale, bool is_causal"
_OPTIONS = "str softmax_mode, Tensor? valid_seq_len, str seq_padding_type"


def _flops(result, q, k, v, *_):
    return 2 * q.shape[:-1].numel() * k.shape[-2] * (q.shape[-1] + v.shape[-1])


def _scores(q, k, mask, scale, is_causal, valid_lengths, padding_side):
    scores = q.float() @ k.float().mT * scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype is torch.bool else scores + mask
    if not is_causal:
        return scores
    queries, keys = torch.arange(q.shape[-2], device=q.device)[:, None], torch.arange(k.shape[-2], device=q.device)
    is_seen = keys <= queries
    if valid_lengths is not None:
        lengths = valid_lengths.view(-1, *[1] * (q.dim() - 1))
        is_valid = keys >= k.shape[-2] - lengths if padding_side == "left" else keys < lengths
        is_seen = (is_seen & is_valid) | (keys == queries)
    return scores.masked_fill(~is_seen, -torch.inf)


def _note(q, is_causal, softmax_mode, *, recomputes):
    if q.is_cpu and q.shape[-2] > 1:
        note("FusedSDPA", is_causal=is_causal, softmax_mode=softmax_mode, recompute_mode=recomputes)


@card.kernel(f"sdpa_fwd({_INPUTS}, {_OPTIONS}) -> (Tensor, Tensor, Tensor)", flops=_flops)
def _attend(q, k, v, mask, dropout, scale, is_causal, softmax_mode, valid_lengths, padding_side):
    _note(q, is_causal, softmax_mode, recomputes=False)
    probabilities = _scores(q, k, mask, scale, is_causal, valid_lengths, padding_side).softmax(-1)
    return (probabilities @ v.float()).to(q.dtype), probabilities.to(q.dtype), q.new_zeros(1, dtype=torch.int8)


@card.kernel(
    f"sdpa_recomp_fwd({_INPUTS}, bool requires_backward, {_OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor)", flops=_flops
)
def _attend_in_tiles(q, k, v, mask, dropout, scale, is_causal, has_backward, softmax_mode, valid_lengths, padding_side):
    """Return the output, each query's largest score, the inverse of its sum of exponentials, and a seed."""
    _note(q, is_causal, softmax_mode, recomputes=True)
    scores = _scores(q, k, mask, scale, is_causal, valid_lengths, padding_side)
    largest = scores.amax(-1, keepdim=True)
    weights = (scores - largest).exp()
    inverse = 1 / weights.sum(-1, keepdim=True)
    return (weights @ v.float() * inverse).to(q.dtype), largest, inverse, q.new_zeros(1, dtype=torch.int32)


class FusedSDPA:
    @staticmethod
    def apply(
        q,
        k,
        v,
        attn_mask=None,
        dropout_p=0.0,
        is_causal=False,
        scale=None,
        softmax_mode="None",
        recompute_mode=None,
        valid_seq_len=None,
        seq_padding_type="left",
        return_dropout_mask=False,
        return_attn_probs=False,
        /,  # The real one is an autograd function, which takes no keywords.
    ):
        assert q.device.type == "hpu", "The bridge has no kernel for another device."
        assert q.dtype == k.dtype == v.dtype, "The kernel has one dtype."
        assert not (dropout_p or return_dropout_mask), "The stand-in has no dropout."
        assert valid_seq_len is None or (is_causal and attn_mask is None), "Lengths need is_causal, and no mask."
        assert softmax_mode.lower() in ("none", "fast", "fp32")
        assert valid_seq_len is None or seq_padding_type.lower() in ("left", "right")
        is_grouped = q.dim() == 4 and k.shape[1] not in (1, q.shape[1])
        if is_grouped:
            groups = k.shape[1]
            if attn_mask is not None:
                assert attn_mask.dim() == 4, "With grouped queries, a mask needs four dimensions."
                is_by_head = attn_mask.shape[1] == q.shape[1]
                attn_mask = attn_mask.unflatten(1, (groups, -1)) if is_by_head else attn_mask[:, None]
            q, k, v = q.unflatten(1, (groups, -1)), k[:, :, None], v[:, :, None]
        inputs = q, k, v, attn_mask, dropout_p, q.shape[-1] ** -0.5 if scale is None else scale, is_causal
        options = softmax_mode, valid_seq_len, seq_padding_type.lower()
        recomputes = hpu.recompute_sdp_enabled() if recompute_mode is None else recompute_mode
        if recomputes and not return_attn_probs:
            results = torch.ops.hpu.sdpa_recomp_fwd(*inputs, False, *options)[:1]
        else:
            results = torch.ops.hpu.sdpa_fwd(*inputs, *options)[:2]
        results = tuple(each.flatten(1, 2) if is_grouped else each for each in results)
        return results if return_attn_probs else results[0]
