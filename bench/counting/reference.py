"""A decode step of vllm-gaudi's design, for comparison. It is our code, after that project's documents and source.

Attention is flat: every pair of a row and one of its blocks is scored alone, and one-hot products carry queries to the
blocks and results back to the rows. Where the design leaves a choice, or leaves something to the graph compiler, this
takes the cheapest form: no padding to a bucket, no copy for a transpose or a broadcast, and FP8 keys and values that
go straight into the products.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from habana_frameworks.torch.hpex.kernels import apply_rotary_pos_emb
from habana_frameworks.torch.hpex.normalization import FusedRMSNorm
from torch import Tensor, distributed

from counting.models import ModelSizes

BLOCK_SIZE = 128
_FP8 = torch.float8_e4m3fn
_ROPE_BASE = 10_000.0
_EPSILON = 1e-6
_CONTEXT = 4096


class ReferenceLayer(NamedTuple):
    """One layer's weights. The matrices are `[inputs, outputs]`, and those that share an input are merged."""

    attention_norm: Tensor
    qkv: Tensor
    output: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


@dataclass(frozen=True)
class ReferenceWeights:
    embedding: Tensor
    layers: list[ReferenceLayer]
    norm: Tensor
    head: Tensor

    @classmethod
    def empty(cls, sizes: ModelSizes, dtype: str, device: str) -> "ReferenceWeights":
        """Allocate one rank's share."""

        def tensor(*shape: int, is_quantized: bool = False) -> Tensor:
            return torch.empty(shape, dtype=_FP8 if is_quantized else torch.bfloat16, device=device)

        is_fp8 = dtype == "fp8"
        queries, keys = (heads * sizes.head_size // sizes.ranks for heads in (sizes.heads, sizes.kv_heads))
        inner = sizes.mlp_width // sizes.ranks
        layers = [
            ReferenceLayer(
                attention_norm=tensor(sizes.width),
                qkv=tensor(sizes.width, queries + 2 * keys, is_quantized=is_fp8),
                output=tensor(queries, sizes.width, is_quantized=is_fp8),
                mlp_norm=tensor(sizes.width),
                gate_up=tensor(sizes.width, 2 * inner, is_quantized=is_fp8),
                down=tensor(inner, sizes.width, is_quantized=is_fp8),
            )
            for _ in range(sizes.layers)
        ]
        words = sizes.vocabulary // sizes.ranks
        return cls(tensor(words, sizes.width), layers, tensor(sizes.width), tensor(sizes.width, words))

    def matrices(self) -> list[Tensor]:
        """Return the weights that a step reads whole."""
        return [*(tensor for layer in self.layers for tensor in layer if tensor.dim() == 2), self.head]


class ReferenceRow(NamedTuple):
    token: int
    position: int
    blocks: list[int]


class _BlockPlan(NamedTuple):
    """What all layers of a step share. A visit is a pair of a row and one of its blocks."""

    slots: Tensor  # [rows]: where the new keys and values go.
    blocks: Tensor | None  # [visits], or None if visit i reads block i.
    owners: Tensor  # [visits]: each one's row, or the number of rows for a block that no row has.
    mapping: Tensor  # [visits, rows]: the owners, one-hot.
    bias: Tensor  # [visits, 1, 1, slots]


class ReferenceEngine:
    is_contiguous = True  # Then a slice of the cache replaces the gather, and no two rows may share a block.

    def __init__(self, sizes: ModelSizes, weights: ReferenceWeights, blocks: int) -> None:
        self._sizes = sizes
        self.weights = weights
        self._heads = sizes.heads // sizes.ranks
        self._kv_heads = sizes.kv_heads // sizes.ranks
        like = weights.norm
        shape = blocks, BLOCK_SIZE, self._kv_heads, sizes.head_size
        dtype = weights.layers[0].qkv.dtype
        self._caches = [
            (like.new_zeros(shape, dtype=dtype), like.new_zeros(shape, dtype=dtype)) for _ in weights.layers
        ]
        frequencies = _ROPE_BASE ** -(torch.arange(0, sizes.head_size, 2) / sizes.head_size)
        angles = (torch.arange(_CONTEXT)[:, None] * frequencies).repeat(1, 2)
        self._rotations = torch.stack([angles.cos(), angles.sin()], 1).to(like)

    def sample(self, rows: list[ReferenceRow], temperature: float) -> list[int]:
        """Draw a token for each row, as vLLM does for rows without a seed."""
        logits = self.logits(rows).float()
        if not temperature:
            return logits.argmax(-1).int().tolist()
        temperatures = torch.full((len(rows), 1), temperature).to(logits.device)
        probabilities = logits.div_(temperatures).softmax(-1)
        return probabilities.div_(torch.empty_like(probabilities).exponential_()).argmax(-1).int().tolist()

    def logits(self, rows: list[ReferenceRow]) -> Tensor:
        """Run each row's token, add it to the cache, and return `[rows, vocabulary]`."""
        plan = self._plan(rows)
        weights = self.weights
        cos, sin = self._rotations.index_select(0, self._upload([row.position for row in rows])).unbind(1)
        hidden = self._summed(weights.embedding.index_select(0, self._upload([row.token for row in rows])))
        for layer, caches in zip(weights.layers, self._caches, strict=True):
            merged = _matmul(_norm(hidden, layer.attention_norm), layer.qkv).unflatten(1, (-1, self._sizes.head_size))
            query, key, value = merged.split([self._heads, self._kv_heads, self._kv_heads], 1)
            attended = self._attend(_rotate(query, cos, sin), _rotate(key, cos, sin), value, caches, plan)
            hidden = hidden + self._summed(_matmul(attended, layer.output))
            gate, up = _matmul(_norm(hidden, layer.mlp_norm), layer.gate_up).chunk(2, 1)
            hidden = hidden + self._summed(_matmul(torch.nn.functional.silu(gate) * up, layer.down))
        return self._gathered(_norm(hidden, weights.norm) @ weights.head)

    def _plan(self, rows: list[ReferenceRow]) -> _BlockPlan:
        visits = [
            (block, owner, min(BLOCK_SIZE, row.position + 1 - at * BLOCK_SIZE))
            for owner, row in enumerate(rows)
            for at, block in enumerate(row.blocks[: row.position // BLOCK_SIZE + 1])
        ]
        if self.is_contiguous:
            by_block = {visit[0]: visit for visit in visits}
            assert len(by_block) == len(visits), "Contiguous attention cannot share a block."
            # An unused block counts one slot as filled, since a softmax over none would give NaN.
            visits = [by_block.get(block, (block, len(rows), 1)) for block in range(max(by_block) + 1)]
        blocks, owners, filled = (self._upload(list(column)) for column in zip(*visits, strict=True))
        slots = [row.blocks[row.position // BLOCK_SIZE] * BLOCK_SIZE + row.position % BLOCK_SIZE for row in rows]
        like = self.weights.norm
        is_empty = torch.arange(BLOCK_SIZE, device=like.device) >= filled[:, None]
        return _BlockPlan(
            slots=self._upload(slots),
            blocks=None if self.is_contiguous else blocks,
            owners=owners,
            mapping=(owners[:, None] == torch.arange(len(rows), device=like.device)).to(like.dtype),
            bias=like.new_zeros(is_empty.shape).masked_fill_(is_empty, -math.inf)[:, None, None],
        )

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, caches: tuple[Tensor, Tensor], plan: _BlockPlan
    ) -> Tensor:
        rows, _, size = query.shape
        visits = len(plan.owners)
        for cache, new in zip(caches, (key, value), strict=True):
            cache.flatten(0, 1).index_copy_(0, plan.slots, _to_fp8(new) if cache.dtype == _FP8 else new)
        fetched = (cache[:visits] if plan.blocks is None else cache.index_select(0, plan.blocks) for cache in caches)
        keys, values = (blocks.transpose(1, 2) for blocks in fetched)
        queries = (plan.mapping @ (query * size**-0.5).flatten(1)).view(visits, self._kv_heads, -1, size)
        scores = _matmul(queries, keys.mT).add_(plan.bias)
        maxima = scores.amax(-1, keepdim=True)
        exponentials = (scores - maxima).exp()
        shares = _block_shares(maxima.flatten(1), exponentials.sum(-1).flatten(1), plan)
        outputs = _matmul(exponentials, values) * shares.view_as(maxima)
        return (plan.mapping.T @ outputs.flatten(1)).view(rows, -1)

    def _summed(self, part: Tensor) -> Tensor:
        if self._sizes.ranks > 1:
            distributed.all_reduce(part)
        return part

    def _gathered(self, part: Tensor) -> Tensor:
        if self._sizes.ranks == 1:
            return part
        parts = part.new_empty(self._sizes.ranks * len(part), part.shape[1])
        distributed.all_gather_into_tensor(parts, part)
        return parts.unflatten(0, (self._sizes.ranks, -1)).transpose(0, 1).flatten(1)

    def _upload(self, numbers: list[int]) -> Tensor:
        return torch.tensor(numbers).to(self.weights.norm.device)


def _block_shares(maxima: Tensor, sums: Tensor, plan: _BlockPlan) -> Tensor:
    """Return the factor that turns each visit's own softmax into its part of the row's, `[visits, heads]`."""
    rows = plan.mapping.shape[1]
    row_maxima = maxima.new_full((rows + 1, maxima.shape[1]), -math.inf).index_reduce_(0, plan.owners, maxima, "amax")
    factors = (maxima - row_maxima.index_select(0, plan.owners)).exp()
    sums = sums * factors
    return factors / torch.maximum(plan.mapping @ (plan.mapping.T @ sums), sums)


def _to_fp8(values: Tensor) -> Tensor:
    return torch.ops.hpu.cast_to_fp8_v2(values, 1.0, False, False, _FP8)[0]


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """Multiply in the type of `right`. The scales are 1, since their values change no count."""
    if right.dtype != _FP8:
        return left @ right
    return torch.ops.hpu.fp8_gemm_v2(_to_fp8(left), False, right, False, None, left.dtype, 1.0, 1.0)


def _norm(hidden: Tensor, weight: Tensor) -> Tensor:
    return FusedRMSNorm.apply(hidden, weight, _EPSILON)


def _rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return apply_rotary_pos_emb(states[None], cos[None, :, None], sin[None, :, None])[0]
