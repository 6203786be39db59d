"""Runs prefill passes and decode steps through optimum-habana's `forward`. Nothing here waits for the card."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.engines.padded.gaudi_options import fused_attention
from warmbatch_worker.engines.padded.gaudi_repairs import keep_fused_attention_unquantized
from warmbatch_worker.engines.padded.slots.cache import SlotCache
from warmbatch_worker.engines.padded.slots.scheduler import DecodeStep, PrefillPass
from warmbatch_worker.engines.padded.slots.shapes import DecodeShape
from warmbatch_worker.engines.planned.backend import CacheShape
from warmbatch_worker.engines.planned.windows import layer_windows
from warmbatch_worker.engines.transfers import upload


class SlotModel:
    """Under tensor parallel every rank has one, and gets the same calls."""

    def __init__(self, model: Any, resolved: ResolvedConfig, is_lazy: bool, boundary: Callable[[], object]) -> None:
        """`boundary` ends a lazy graph."""
        gaudi = resolved.settings.gaudi
        self._model = model
        self._boundary = boundary
        attentions = [layer.self_attn for layer in self.layers]
        self._cache = SlotCache(attentions, CacheShape.of(model.config, resolved.ranks))
        if resolved.settings.fp8 and not gaudi.use_flash_attention:
            keep_fused_attention_unquantized(model)
        fused = fused_attention(model.config, resolved)
        options = {"lazy_mode": is_lazy, "attn_softmax_bf16": gaudi.attn_softmax_bf16}
        window = min(layer_windows(model.config, resolved.context)).size or None  # One mask serves all layers.
        self.prefill_module = _Prefill(model, self._cache, window, options | fused.arguments(fused.in_prefill))
        self.decode_module = _Decode(model, self._cache, window, options | fused.arguments(fused.in_decode))

    @property
    def layers(self) -> Any:
        return self._model.base_model.layers

    def allocate(self, tokens: int) -> None:
        like = self._model.get_input_embeddings().weight
        self._cache.allocate(tokens, like.dtype, like.device)
        self._boundary()

    def clear(self) -> None:
        self._cache.clear()
        self._boundary()

    @torch.no_grad()
    def prefill(self, work: PrefillPass) -> None:
        inputs = np.zeros((4, work.length), np.int64)
        tokens, positions, indices, strides = inputs
        indices[:] = self._cache.padding_index
        start = 0
        for slot, prompt in work.prompts.items():
            own = slice(start, start + len(prompt))
            tokens[own] = prompt
            positions[own] = np.arange(len(prompt))
            indices[own] = self._cache.first_index(slot, work.slot_length) + positions[own]
            strides[own] = work.slot_length
            start = own.stop
        self.prefill_module(self._upload(inputs))
        self._boundary()

    @torch.no_grad()
    def decode(self, step: DecodeStep) -> Tensor:
        """Return the logits of every row. The head is outside the graphs, each of which would keep its logits."""
        hidden = self.decode_module(self._upload(np.array([step.tokens, step.positions])), *step.shape)
        self._boundary()
        logits: Tensor = self._model.lm_head(hidden).squeeze(1)
        self._boundary()
        return logits

    def move(self, source: int, target: int, slot_length: int) -> None:
        """Copy one slot into another."""
        own = np.arange(self._cache.first_index(1, slot_length))
        self._cache.copy(*(self._upload(self._cache.first_index(slot, slot_length) + own) for slot in (source, target)))
        self._boundary()

    def _upload(self, array: NDArray[np.int64]) -> Tensor:
        return upload(array, self._model.get_input_embeddings().weight)


class _Forward(torch.nn.Module):
    """A call of the model's layers that a device can record. It leaves the model's own `forward` as it is."""

    def __init__(self, model: Any, cache: SlotCache, window: int | None, options: dict[str, bool]) -> None:
        super().__init__()
        self._body = model.base_model
        self._cache = cache
        self._options = options
        self._window = window

    def _sees(self, positions: Tensor, distances: Tensor) -> Tensor:
        """Return whether tokens at these positions attend to the keys that are so far before them."""
        farthest = positions.clamp(max=self._window - 1) if self._window else positions
        return ((distances >= 0) & (distances <= farthest)).to(self._body.embed_tokens.weight.dtype)

    def _run(self, **inputs: Any) -> Tensor:
        with self._without_window():
            hidden: Tensor = self._body(**inputs, **self._options, use_cache=True, reuse_cache=True).last_hidden_state
        return hidden

    @contextmanager
    def _without_window(self) -> Iterator[None]:
        """Leave the sliding window to our masks, so that the model does not apply it a second time."""
        config = self._body.config
        own = getattr(config, "sliding_window", None)
        config.sliding_window = None
        try:
            yield
        finally:
            config.sliding_window = own


class _Prefill(_Forward):
    def forward(self, inputs: Tensor) -> Tensor:
        tokens, positions, indices, strides = inputs.unbind()
        columns = torch.arange(len(tokens), device=tokens.device)
        self._cache.decoding = None
        return self._run(
            input_ids=tokens[None],
            position_ids=positions[None],
            attention_mask=self._sees(positions[:, None], columns[:, None] - columns)[None, None],
            token_idx=self._cache.indices(indices[None, None], strides),
        )


class _Decode(_Forward):
    def forward(self, inputs: Tensor, slot_length: int, rows: int, bucket: int) -> Tensor:
        tokens, positions = inputs[:, :, None].unbind()
        starts = self._cache.first_index(torch.arange(rows, device=tokens.device)[:, None], slot_length)
        size = (rows, 1, bucket, 1)  # With a reused cache it takes sizes for the keys and values, and reads the length.
        self._cache.decoding = DecodeShape(slot_length, rows, bucket)
        return self._run(
            input_ids=tokens,
            position_ids=positions,
            attention_mask=self._sees(positions, positions - torch.arange(bucket, device=tokens.device)),
            past_key_values=((size, size),) * len(self._body.layers),
            token_idx=self._cache.indices((starts + positions)[:, None], slot_length),
        )
