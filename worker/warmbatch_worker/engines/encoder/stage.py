"""The layers that one device holds. The first stage begins with tokens, and the last one ends with vectors."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from warmbatch_worker.architectures.table import encoder_support
from warmbatch_worker.checkpoints.embedding_layout import EmbeddingLayout
from warmbatch_worker.engines.encoder.layers import Embeddings, last_norm, layers_of, position_bias
from warmbatch_worker.engines.encoder.packs import TextGroup
from warmbatch_worker.engines.encoder.pooling import later_layers, pool

_MASKED = -1e30


class PipelineStage(nn.Module):
    def __init__(
        self, model: Any, layout: EmbeddingLayout, context: int, number: int, stage_layers: tuple[int, ...]
    ) -> None:
        super().__init__()
        first = sum(stage_layers[:number])
        is_last = number == len(stage_layers) - 1
        config = model.config
        self.embeddings = Embeddings(model) if number == 0 else None
        self.layers = nn.ModuleList(layers_of(model)[first : first + stage_layers[number]])
        self.norm = last_norm(model) if is_last else None
        self.later = later_layers(layout) if is_last else nn.Sequential()
        self.bias: Tensor | None
        self.register_buffer("bias", position_bias(model, context))
        self.width: int = config.hidden_size
        self._heads = config.num_attention_heads
        self._poolings = layout.poolings
        self._scale = None if encoder_support(config).scales_attention else 1.0

    def forward(self, inputs: Tensor, spans: Tensor, groups: tuple[TextGroup, ...], is_padded: bool) -> Tensor:
        """Return the hidden states, or on the last stage the vectors.

        `inputs` is the tokens stacked over their positions, or the previous stage's states. Each text has a row of
        `spans`: its length, and how many of its first tokens the pooling leaves out.
        """
        states = self.embeddings(*inputs.unbind()) if self.embeddings else inputs
        masks = [self._mask(group, spans[:, :1] if is_padded else None, states) for group in groups]

        def attend(*projected: Tensor) -> Tensor:
            outs = []
            for (tokens, _), group, mask in zip(_places(groups), groups, masks, strict=True):
                query, key, value = (each[tokens].view(*group, self._heads, -1).transpose(1, 2) for each in projected)
                out = nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=self._scale)
                outs.append(out.transpose(1, 2).reshape(group.rows * group.length, -1))
            return torch.cat(outs) if len(outs) > 1 else outs[0]

        for layer in self.layers:
            states = layer(states, attend)
        return states if self.norm is None else self._vectors(self.norm(states).float(), spans, groups)

    def _mask(self, group: TextGroup, lengths: Tensor | None, like: Tensor) -> Tensor | None:
        bias = None if self.bias is None else self.bias[..., : group.length, : group.length].to(like.dtype)
        if lengths is None:
            return bias
        is_padding = (torch.arange(group.length, device=like.device) >= lengths)[:, None, None]
        hidden = like.new_zeros(is_padding.shape).masked_fill(is_padding, max(_MASKED, torch.finfo(like.dtype).min))
        return hidden if bias is None else hidden + bias

    def _vectors(self, states: Tensor, spans: Tensor, groups: tuple[TextGroup, ...]) -> Tensor:
        pooled = []
        for (tokens, rows), group in zip(_places(groups), groups, strict=True):
            own = states[tokens].view(*group, -1)
            lengths, unpooled = spans[rows].split(1, 1)
            pooled.append(torch.cat([pool(mode, own, lengths, unpooled) for mode in self._poolings], 1))
        vectors: Tensor = self.later(torch.cat(pooled))
        return vectors


def _places(groups: tuple[TextGroup, ...]) -> Iterator[tuple[slice, slice]]:
    """Yield the slice of each group's tokens, and that of its rows."""
    token = row = 0
    for rows, length in groups:
        yield slice(token, token + rows * length), slice(row, row + rows)
        token += rows * length
        row += rows
