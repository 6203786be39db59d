"""Llama 4 on a flat batch.

Transformers' attention takes a token's place in the batch for its position, and its mixture sends every token through
every expert.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from warmbatch_worker.engines.planned.backend import Attend, AttentionParams
from warmbatch_worker.engines.planned.experts import gated, is_mixture, parts_of


class _Positions(NamedTuple):
    """What the layers need to know of each token's position. All are `[tokens, 1, ...]`, in float32."""

    cos: Tensor
    sin: Tensor
    temperatures: Tensor


def adapt_llama4(decoder: Any, context: int) -> None:
    decoder.rotary_emb = _PositionEmbedding(decoder.rotary_emb, decoder.config, context)
    for layer in decoder.layers:
        layer.self_attn.forward = partial(_attention, layer.self_attn)
        if is_mixture(layer.feed_forward):  # The CPU's kernels and static shapes have replaced it already.
            layer.feed_forward.forward = partial(_mixture, layer.feed_forward, decoder.config)


class _PositionEmbedding(nn.Module):
    """The rotations are computed for each step, as a table for ten million positions would take gigabytes."""

    def __init__(self, rotary: Any, config: Any, context: int) -> None:
        super().__init__()
        self._frequencies = rotary.inv_freq.float()
        self._scaling = rotary.attention_scaling
        self._stride = int(config.floor_scale)
        strides = torch.arange(context // self._stride + 1, device=self._frequencies.device)
        self._temperatures = strides.float().log1p() * config.attn_scale + 1

    def forward(self, _: Tensor, position_ids: Tensor) -> _Positions:
        positions = position_ids[0, :, None, None]
        angles = positions * self._frequencies
        temperatures = self._temperatures[(positions + 1) // self._stride]
        return _Positions(angles.cos() * self._scaling, angles.sin() * self._scaling, temperatures)


def _attention(
    module: Any, hidden_states: Tensor, position_embeddings: _Positions, *, attend: Attend, **_: Any
) -> tuple[Tensor, None]:
    query, key, value = (
        project(hidden_states)[0].unflatten(1, (-1, module.head_dim))
        for project in (module.q_proj, module.k_proj, module.v_proj)
    )
    if module.use_rope:
        query = _rotated(query, position_embeddings)
        key = _rotated(key, position_embeddings)
    if hasattr(module, "qk_norm"):
        query = module.qk_norm(query)
        key = module.qk_norm(key)
    if module.attn_temperature_tuning and not module.use_rope:
        query = (query * position_embeddings.temperatures).to(query.dtype)
    out = attend(query, key, value, AttentionParams(module.scaling))
    return module.o_proj(out.flatten(1)[None]), None


def _rotated(states: Tensor, positions: _Positions) -> Tensor:
    """Rotate each pair of neighbouring values, as a complex number."""
    real, imaginary = states.float().unflatten(2, (-1, 2)).unbind(3)
    cos, sin, _ = positions
    return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], 3).flatten(2).to(states.dtype)


def _mixture(module: Any, config: Any, states: Tensor) -> tuple[Tensor, Tensor]:
    """Give each expert only the tokens that chose it. The weights are read anew, as they may have been swapped."""
    parts = parts_of(module, config)
    tokens = states.flatten(0, -2)
    scores = linear(tokens, parts.router)
    highest, chosen = scores.topk(parts.chosen)
    shares = highest.float().sigmoid().to(tokens.dtype).flatten()
    counts = chosen.flatten().bincount(minlength=len(parts.experts)).tolist()
    out = parts.shared(tokens)
    for expert, places in zip(parts.experts, chosen.flatten().argsort().split(counts), strict=True):
        if len(places):
            rows = places // parts.chosen
            inputs = tokens[rows] * shares[places, None]
            inner = gated(linear(inputs, expert.gate), linear(inputs, expert.up), expert.activation, expert.limit)
            out.index_add_(0, rows, linear(inner, expert.down))
    return out, scores
