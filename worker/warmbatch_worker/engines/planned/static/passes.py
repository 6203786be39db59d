"""One pass through the model: its integers packed on the host, and the module that unpacks and runs them."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmbatch_worker.engines.planned.backend import STATIC_BLOCK_SIZE
from warmbatch_worker.engines.planned.hf_model import HfModel
from warmbatch_worker.engines.planned.images.inputs import ImageBuffers
from warmbatch_worker.engines.planned.layout import Integers, StepLayout
from warmbatch_worker.engines.planned.static.attention import AttentionInputs, OwnBlockInputs, StaticAttention
from warmbatch_worker.engines.planned.static.buckets import PassShape
from warmbatch_worker.engines.planned.static.cache import StaticCache
from warmbatch_worker.engines.planned.static.defragmenter import Defragmenter
from warmbatch_worker.engines.planned.static.kernels import Fp8Kernels, FusedKernels
from warmbatch_worker.engines.planned.static.plan import OwnBlocks, Pass
from warmbatch_worker.engines.planned.windows import Window

_PER_TOKEN = 6


def packed_size(shape: PassShape, kv_heads: int) -> int:
    return sum(_sizes(shape, kv_heads))


def pack(
    model_pass: Pass, own: OwnBlocks, tokens: Integers, layout: StepLayout, cache: StaticCache, places: Defragmenter
) -> NDArray[np.int32]:
    """Return all the integers of a pass in one array, in the order of `_sizes`.

    Padding repeats the first token. So it is finite, writes what that token writes, and misleads no calibration.
    """
    shape, indices, context = model_pass
    originals = _padded(np.arange(len(indices)), shape.tokens)
    taken = indices[originals]
    keys = [_padded(context.cached_keys, shape.context_blocks * STATIC_BLOCK_SIZE)]
    readers = np.zeros(shape.own_blocks, np.int64)
    newest = np.full(shape.own_blocks, -1)
    if shape.own_blocks:
        is_read = np.isin(own.readers, indices)
        at = places.places[own.blocks[is_read]]
        readers[at] = np.searchsorted(indices, own.readers[is_read])
        newest[at] = own.newest[is_read]
    else:
        keys.append(_padded(context.new_keys, shape.tokens))
    parts = [
        *(taken, originals, tokens[taken], layout.positions[taken], layout.adapters[taken], context.ranks[originals]),
        cache.rows_of(places.slots(layout.slots[taken])),
        cache.matrices_of(_padded(places.places[context.blocks], shape.context_blocks)),
        np.concatenate(keys, 1).ravel(),
        readers,
        newest,
    ]
    return np.concatenate(parts, dtype=np.int32)


class PassModule(torch.nn.Module):
    """Runs one pass, and writes each token's hidden state to its row of `hidden`."""

    def __init__(
        self,
        model: HfModel,
        windows: tuple[Window, ...],
        cache: StaticCache,
        hidden: Tensor,
        fp8: Fp8Kernels,
        fused: FusedKernels | None,
        images: ImageBuffers | None,
    ) -> None:
        super().__init__()
        self._model = model
        self._cache = cache
        self._hidden = hidden
        self._fp8 = fp8
        self._fused = fused
        self._windows = windows
        self._images = images

    def forward(self, packed: Tensor, length: int, own_blocks: int, context_blocks: int) -> Tensor:
        sizes = _sizes(PassShape(length, own_blocks, context_blocks), self._cache.layers[0].keys.kv_heads)
        per_token, rows, context, keys, readers, newest = packed.split(sizes)
        indices, originals, tokens, positions, adapters, ranks = per_token.view(_PER_TOKEN, length).unbind()
        first, last, key_positions = keys.view(3, -1).unbind()
        is_on_path = (first <= ranks[:, None]) & (ranks[:, None] <= last)
        own = self._own_blocks(readers, newest, originals, positions) if own_blocks else {}
        rows = rows.long()
        context = context.long()
        inputs = {
            window: AttentionInputs(rows=rows, context=context, bias=bias[None, None], own_blocks=own.get(window))
            for window, bias in self._biases(positions[:, None], key_positions, is_on_path).items()
        }

        def attention_of(layer: int) -> StaticAttention:
            return StaticAttention(self._cache.layers[layer], inputs[self._windows[layer]], self._fp8, self._fused)

        images = self._images.images.rows(indices.long()) if self._images else None
        hidden = self._model.forward(tokens.long(), positions.long(), adapters.long(), attention_of, images)
        self._hidden.index_copy_(0, indices.long(), hidden.to(self._hidden.dtype))
        return hidden

    def _own_blocks(
        self, readers: Tensor, newest: Tensor, originals: Tensor, positions: Tensor
    ) -> dict[Window, OwnBlockInputs]:
        one_hot = originals[:, None] == readers
        readers = readers.long()
        common = readers, one_hot.float(), one_hot.to(self._hidden.dtype), originals.long()
        key_positions = torch.arange(STATIC_BLOCK_SIZE, dtype=newest.dtype, device=newest.device)
        reader_positions = newest[:, None]  # Counted from the block's start, which is enough for a sliding window.
        if any(window.is_chunked for window in self._windows):
            reader_positions = positions.index_select(0, readers)[:, None]
            key_positions = key_positions + (reader_positions - newest[:, None])
        biases = self._biases(reader_positions, key_positions, newest[:, None] >= 0)
        return {window: OwnBlockInputs(*common, bias=bias[:, None, None]) for window, bias in biases.items()}

    def _biases(self, positions: Tensor, key_positions: Tensor, is_on_path: Tensor) -> dict[Window, Tensor]:
        """Return, for each window that the model has, what is added to a score to hide the keys it must not see."""
        dtype = self._hidden.dtype
        hidden = torch.finfo(dtype).min / 4  # Finite, so that a query that sees nothing in one part gives no NaN.
        is_past = is_on_path & (key_positions <= positions)
        masks = {
            window: is_past & (key_positions >= window.oldest_seen(positions)) if window.size else is_past
            for window in dict.fromkeys(self._windows)
        }
        return {window: (~is_visible).to(dtype) * hidden for window, is_visible in masks.items()}


def _sizes(shape: PassShape, kv_heads: int) -> list[int]:
    """Return the length of each packed array."""
    of_cache = [shape.tokens * kv_heads, shape.context_blocks * kv_heads]
    return [_PER_TOKEN * shape.tokens, *of_cache, 3 * shape.keys, shape.own_blocks, shape.own_blocks]


def _padded(array: Integers, length: int) -> Integers:
    """Return the array with zeros after its last axis, up to that length."""
    padded = np.zeros((*array.shape[:-1], length), np.int64)
    padded[..., : array.shape[-1]] = array
    return padded
