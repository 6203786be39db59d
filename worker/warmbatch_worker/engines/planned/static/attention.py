"""One layer's attention in one pass. No shape depends on a tensor's values, and nothing is read back."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from warmbatch_worker.engines.planned.backend import AttentionParams
from warmbatch_worker.engines.planned.static.cache import LayerCache
from warmbatch_worker.engines.planned.static.kernels import Fp8Kernels, FusedKernels

warnings.filterwarnings("ignore", r"index_reduce\(\) is in beta")


class OwnBlockInputs(NamedTuple):
    """The first blocks of the cache, each of which at most one token of a decode pass attends to."""

    readers: Tensor  # [blocks]: that token. A block without one names any token, and its bias hides it.
    one_hot: Tensor  # [tokens, blocks], in float32.
    one_hot_of_states: Tensor  # The same, in the type of the hidden states.
    originals: Tensor  # [tokens]: a token's own index, or for padding that of the token which it repeats.
    bias: Tensor  # [blocks, 1, 1, STATIC_BLOCK_SIZE].


class AttentionInputs(NamedTuple):
    """What all layers of a pass that have the same window have in common."""

    rows: Tensor  # Where the pass's keys and values go in the cache.
    context: Tensor  # The matrices of the context's blocks.
    bias: Tensor  # [1, 1, tokens, keys].
    own_blocks: OwnBlockInputs | None  # None in a prefill pass.


@dataclass(frozen=True)
class StaticAttention:
    cache: LayerCache
    inputs: AttentionInputs
    fp8: Fp8Kernels
    fused: FusedKernels | None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Write the keys and values, and return attention's output. All are `[tokens, heads, size]`."""
        cache = self.cache
        scales = cache.scales
        key = key.to(query.dtype)
        value = value.to(query.dtype)
        if scales is not None:
            key = self.fp8.encode(self.fp8.saturate(key, scales.key), scales.key)
            value = self.fp8.encode(self.fp8.saturate(value, scales.value), scales.value)
        cache.keys.write(self.inputs.rows, key)
        cache.values.write(self.inputs.rows, value)
        if self.inputs.own_blocks is None:
            return self._prefill(query, key, value, params)
        return self._decode(query, self.inputs.own_blocks, params)

    def _prefill(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Attend to the cached context and to the pass's own tokens, as one masked sequence."""
        keys, values = self._context(query.dtype)
        key, value = self._decoded(key, value, query.dtype)
        keys = torch.cat([keys, _heads_first(key)], 2)
        values = torch.cat([values, _heads_first(value)], 2)
        bias = self.inputs.bias
        if self.fused is not None and not params.softcap and params.sinks is None:
            return _tokens_first(self.fused.attention(_heads_first(query), keys, values, bias, params.scale))
        out, sums = self._partial(_heads_first(query), keys, values, bias, params)
        if params.sinks is not None:
            out = out * (sums - params.sinks[:, None, None]).sigmoid().to(out.dtype)
        return _tokens_first(out)

    def _decode(self, query: Tensor, own: OwnBlockInputs, params: AttentionParams) -> Tensor:
        """Attend to the shared blocks all together and to each own block alone, and merge the parts' softmaxes."""
        keys, values = self._context(query.dtype)
        shared = self._partial(_heads_first(query), keys, values, self.inputs.bias, params)
        shared_out, shared_sums = (_tokens_first(each) for each in shared)
        own_out, own_sums = (each.flatten(1, 2) for each in self._attend_in_place(query, own, params))

        shared_sums = shared_sums.squeeze(2).contiguous()
        own_sums = own_sums.squeeze(2)
        peaks = shared_sums.index_reduce(0, own.readers, own_sums, "amax").index_select(0, own.originals)
        shared_weights = (shared_sums - peaks).exp()
        own_weights = (own_sums - peaks.index_select(0, own.readers)).exp()
        totals = shared_weights + own.one_hot @ own_weights
        if params.sinks is not None:
            totals = totals + (params.sinks - peaks).exp()
        own_shares = (own_weights / totals.index_select(0, own.readers)).to(query.dtype)
        out = (own.one_hot_of_states @ (own_out * own_shares[..., None]).flatten(1)).view(query.shape)
        return out.addcmul(shared_out, (shared_weights / totals).to(query.dtype)[..., None])

    def _attend_in_place(self, query: Tensor, own: OwnBlockInputs, params: AttentionParams) -> tuple[Tensor, Tensor]:
        """Score each own block against its reader's query. The heads that share a key head count as its queries."""
        count = own.readers.shape[0]
        keys = self.cache.keys.first_blocks(count)
        values = self.cache.values.first_blocks(count)
        bias = own.bias
        scales = self.cache.scales
        query = query.unflatten(1, (keys.shape[1], -1))
        if scales is None:
            return self._partial(query.index_select(0, own.readers), keys, values, bias, params)
        queries = self.fp8.saturate(query, scales.query).index_select(0, own.readers)
        scores = self.fp8.matmul(queries, scales.query, keys, scales.key, transposed=True) * params.scale
        return _softmax_and_mix(
            scores,
            bias,
            params.softcap,
            mix=lambda weights: self.fp8.matmul(weights, scales.weight, values, scales.value, transposed=False),
        )

    def _context(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        matrices = self.inputs.context
        return self._decoded(self.cache.keys.gather(matrices), self.cache.values.gather(matrices), dtype)

    def _decoded(self, keys: Tensor, values: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        scales = self.cache.scales
        if scales is None:
            return keys, values
        return self.fp8.decode(keys, scales.key, dtype), self.fp8.decode(values, scales.value, dtype)

    def _partial(
        self, query: Tensor, keys: Tensor, values: Tensor, bias: Tensor, params: AttentionParams
    ) -> tuple[Tensor, Tensor]:
        """Do what `FusedKernels.partial_attention` does. No such kernel has soft caps."""
        if self.fused is not None and not params.softcap:
            return self.fused.partial_attention(query, keys, values, bias, params.scale)
        batch, heads, tokens, size = query.shape
        grouped = batch, keys.shape[1], heads // keys.shape[1] * tokens
        scores = ((query * params.scale).reshape(*grouped, size) @ keys.mT).view(batch, heads, tokens, -1)
        return _softmax_and_mix(
            scores, bias, params.softcap, mix=lambda weights: (weights.view(*grouped, -1) @ values).view(query.shape)
        )


def _softmax_and_mix(
    scores: Tensor, bias: Tensor, softcap: float, mix: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Return the weighted values, and the scores' log-sum-exp. Only the sums are in float32: the scores are many."""
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    scores = scores + bias
    peaks = scores.amax(-1, keepdim=True)
    weights = (scores - peaks).exp()
    totals = weights.sum(-1, keepdim=True, dtype=torch.float32)
    return mix(weights) / totals.to(weights.dtype), peaks.float() + totals.log()


def _heads_first(states: Tensor) -> Tensor:
    return states.transpose(0, 1)[None]


def _tokens_first(states: Tensor) -> Tensor:
    return states[0].transpose(0, 1)
