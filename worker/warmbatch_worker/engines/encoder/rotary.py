"""Rotary position embeddings, from tables that the model's own modules have filled."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn


class Rotary(nn.Module):
    cos: Tensor  # `[context, 1, head width]`.
    sin: Tensor  # The same, with its first half negated.

    def __init__(self, model: Any, layer: Any, is_sliding: bool, context: int) -> None:
        super().__init__()
        module = _module_of(model, layer, is_sliding)
        arguments: list[Any] = [torch.empty(0), torch.arange(context)[None]]
        if "layer_type" in inspect.signature(module.forward).parameters:
            arguments.append("sliding_attention" if is_sliding else "full_attention")
        cos, sin = (table[0, :, None] for table in module(*arguments))
        first, second = sin.chunk(2, -1)
        self.register_buffer("cos", cos)
        self.register_buffer("sin", torch.cat([-first, second], -1))

    def forward(self, query: Tensor, key: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Rotate queries and keys of the shape `[tokens, heads, width]`."""
        cos, sin = (table.index_select(0, positions) for table in (self.cos, self.sin))

        def rotated(states: Tensor) -> Tensor:
            first, second = states.chunk(2, -1)
            return torch.addcmul(states * cos, torch.cat([second, first], -1), sin).to(states.dtype)

        return rotated(query), rotated(key)


def _module_of(model: Any, layer: Any, is_sliding: bool) -> Any:
    """In transformers 4, ModernBERT has a module in each layer, and Gemma 3 has a second one for its windows."""
    if not hasattr(model, "rotary_emb"):
        return layer.attn.rotary_emb
    return getattr(model, "rotary_emb_local", model.rotary_emb) if is_sliding else model.rotary_emb
