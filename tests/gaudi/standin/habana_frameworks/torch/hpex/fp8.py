"""The FP8 operations that Neural Compressor calls on a card, with the bridge's schemas and Gaudi 2's range.

A cast to FP8 multiplies by its scale, and so does a cast back. A scale is a number or a tensor.
Values beyond the range are taken to saturate.
"""

import torch

from habana_frameworks import card

_LARGEST = {torch.float8_e4m3fn: 240.0, torch.float8_e5m2: 57344.0}  # Torch's own E4M3 goes up to 448.


def _operation(*schemas, flops=None):
    """Define an operator that has several overloads."""

    def define(function):
        for schema in schemas:
            card.kernel(schema, flops)(function)
        return function

    return define


def _scaled(values, scale):
    if isinstance(scale, torch.Tensor):
        scale = scale.to(values.device, torch.float32)
    return values.float() if scale is None else values.float() * scale


def _to_fp8(values, scale, dtype=torch.float8_e4m3fn):
    return _scaled(values, scale).clamp(-_LARGEST[dtype], _LARGEST[dtype]).to(dtype).contiguous()


def _check_fp8(*tensors):
    for tensor in tensors:
        if tensor.dtype not in _LARGEST:
            raise RuntimeError(f"This operation takes FP8 tensors, not {tensor.dtype}.")


_CAST = "bool stochastic_rounding=False, bool is_amax=False, ScalarType? dtype=None, int[]? scale_shape=None"


@_operation(
    f"cast_to_fp8_v2(Tensor input, Tensor? scale=None, {_CAST}) -> (Tensor, Tensor)",
    f"cast_to_fp8_v2.scalar(Tensor input, float scale, {_CAST}) -> (Tensor, Tensor)",
)
def _cast_to_fp8(input, scale=None, stochastic_rounding=False, is_amax=False, dtype=None, scale_shape=None):
    assert not stochastic_rounding and scale_shape is None, "The stand-in lacks these options."
    if input.dtype not in (torch.float32, torch.bfloat16):
        raise RuntimeError(f"Only float32 and bfloat16 can be cast to FP8, not {input.dtype}.")
    largest = input.float().abs().max() if is_amax else input.new_empty(0, dtype=torch.float32)
    return _to_fp8(input, scale, dtype), largest


@_operation(
    "cast_from_fp8(Tensor input, Tensor? scale, ScalarType out_dtype, int[]? scale_shape=None) -> Tensor",
    "cast_from_fp8.scalar(Tensor input, float scale, ScalarType out_dtype, int[]? scale_shape=None) -> Tensor",
)
def _cast_from_fp8(input, scale, out_dtype, scale_shape=None):
    assert scale_shape is None, "The stand-in lacks this option."
    _check_fp8(input)
    return _scaled(input, scale).to(out_dtype).contiguous()


_OPERANDS = "Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype"
_ADDED = "Tensor? bias=None, bool accumulate=False, int[]? B_scale_shape=None"


@_operation(
    f"fp8_gemm_v2({_OPERANDS}, Tensor? A_scale_inv=None, Tensor? B_scale_inv=None, {_ADDED}) -> Tensor",
    f"fp8_gemm_v2.scalar({_OPERANDS}, float A_scale_inv, float B_scale_inv, {_ADDED}) -> Tensor",
    flops=lambda result, a, trans_a, *_: 2 * result.numel() * a.shape[-2 if trans_a else -1],
)
def _gemm(a, trans_a, b, trans_b, d, out_dtype, a_scale=None, b_scale=None, bias=None, accumulate=False, shape=None):
    assert not accumulate and shape is None, "The stand-in lacks these options."
    _check_fp8(a, b)
    product = (a.mT if trans_a else a).float() @ (b.mT if trans_b else b).float()
    product = _scaled(_scaled(product, a_scale), b_scale)
    return (product if bias is None else product + bias).to(out_dtype)


_SOFTMAX = "Tensor? inv_attn_heads=None, Tensor? fused_add=None"


@_operation(
    f"softmax_fp8(Tensor input, int dim, Tensor? input_scale=None, Tensor? output_scale=None, {_SOFTMAX}) -> Tensor",
    f"softmax_fp8.Scalar_scales(Tensor input, int dim, float input_scale, float output_scale, {_SOFTMAX}) -> Tensor",
)
def _softmax(input, dim, input_scale=None, output_scale=None, inv_attn_heads=None, fused_add=None):
    scores = _scaled(_scaled(input, input_scale), inv_attn_heads)
    weights = (scores if fused_add is None else scores + fused_add).softmax(dim)
    return weights.bfloat16() if output_scale is None else _to_fp8(weights, output_scale)


_SDPA = (
    "fp8_sdpa_recomp_fwd{0}(Tensor q, Tensor k, Tensor v, Tensor? attention_mask, float scale, bool is_causal, "
    "{1} d_scale_q, {1} d_scale_k, {1} d_scale_v, {1} q_scale_s, {1} q_scale_o, {1} d_scale_s, "
    "Tensor? valid_seq_len, str seq_padding_type) -> (Tensor, Tensor)"
)


@_operation(
    _SDPA.format("", "Tensor?"),
    _SDPA.format(".scalar", "float?"),
    flops=lambda _, q, k, v, *__: 2 * q.shape[:-1].numel() * k.shape[-2] * (q.shape[-1] + v.shape[-1]),
)
def _attention(q, k, v, mask, scale, is_causal, d_q, d_k, d_v, q_s, q_o, d_s, lengths, padding):
    """Return the attention's output and its largest weight. The real one has more arguments, for training."""
    group = q.shape[1] // k.shape[1]
    keys, values = (_scaled(each, by).repeat_interleave(group, 1) for each, by in ((k, d_k), (v, d_v)))
    scores = _scaled(q, d_q) @ keys.mT * scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    if is_causal:
        scores = scores.masked_fill(~_causal_mask(q, k, lengths, padding), -torch.inf)
    weights = scores.softmax(-1)
    largest = weights.max().reshape(1)
    if q.dtype not in _LARGEST:  # Neural Compressor measures with it too.
        return (weights @ values).to(q.dtype), largest
    _check_fp8(k, v)
    output = _scaled(_to_fp8(weights, q_s), d_s) @ values
    return output.bfloat16() if q_o is None else _to_fp8(output, q_o), largest


def _causal_mask(q, k, lengths, padding):
    assert q.shape[2] == k.shape[2], "The stand-in has the causal form only for as many queries as keys."
    at = torch.arange(q.shape[2], device=q.device)
    is_visible = at <= at[:, None]
    if lengths is not None and padding == "left":  # Padding on the right is behind every token anyway.
        is_visible = is_visible & (at >= (len(at) - lengths)[:, None, None, None]) | (at == at[:, None])
    return is_visible


def fp8_fused_sdpa(
    q,
    k,
    v,
    attn_mask=None,
    dropout_p=0.0,
    is_causal=False,
    scale=None,
    softmax_mode="None",
    d_scale_q=None,
    d_scale_k=None,
    d_scale_v=None,
    q_scale_s=None,
    q_scale_o=None,
    d_scale_s=None,
    is_amax_s=False,
    is_amax_o=False,
    valid_seq_len=None,
    seq_padding_type="left",
    recompute=None,
):
    assert not dropout_p and not is_amax_o, "The stand-in lacks these options."
    assert valid_seq_len is None or (is_causal and attn_mask is None), "Lengths go only with the causal form."
    scales = d_scale_q, d_scale_k, d_scale_v, q_scale_s, q_scale_o, d_scale_s
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    output, largest = torch.ops.hpu.fp8_sdpa_recomp_fwd(
        q, k, v, attn_mask, scale, is_causal, *scales, valid_seq_len, seq_padding_type.lower()
    )
    return output, largest if is_amax_s else None, None
