"""The layers that one device holds. The first stage begins with tokens, and the last one ends with vectors."""

from typing import Any

import torch
from torch import Tensor, nn

from warmbatch_worker.architectures.table import encoder_support
from warmbatch_worker.checkpoints.embedding_layout import EmbeddingLayout
from warmbatch_worker.engines.encoder.attention import PackAttention, places
from warmbatch_worker.engines.encoder.layers import Embeddings, blocks_of, last_norm, position_bias
from warmbatch_worker.engines.encoder.packs import TextGroup
from warmbatch_worker.engines.encoder.pooling import head_of, later_layers, pool


class PipelineStage(nn.Module):
    def __init__(
        self, model: Any, layout: EmbeddingLayout, context: int, number: int, stage_layers: tuple[int, ...]
    ) -> None:
        super().__init__()
        first = sum(stage_layers[:number])
        is_last = number == len(stage_layers) - 1
        body = model.base_model
        self.embeddings = Embeddings(body) if number == 0 else None
        self.layers = nn.ModuleList(
            blocks_of(body, range(first, first + stage_layers[number]), layout.visibility, context)
        )
        self.norm = last_norm(body) if is_last else None
        self.later = nn.Sequential()
        if is_last:
            self.later = head_of(model) if layout.has_head else later_layers(layout)
        self.bias: Tensor | None
        self.register_buffer("bias", position_bias(body, context))
        self.width: int = model.config.hidden_size
        self._poolings = layout.poolings
        self._scale = encoder_support(model.config).attention_scale(model.config)

    def forward(self, inputs: Tensor, spans: Tensor, groups: tuple[TextGroup, ...], is_padded: bool) -> Tensor:
        """Return the hidden states, or on the last stage the vectors.

        `inputs` is the tokens stacked over their positions and types, or the previous stage's states. Each text has a
        row of `spans`: its length, how many of its first tokens the pooling leaves out, and where it starts.
        """
        states = self.embeddings(*inputs.unbind()) if self.embeddings else inputs
        attention = PackAttention(groups, spans[:, :1] if is_padded else None, self.bias, self._scale, like=states)
        *earlier, last = self.layers
        for layer in earlier:
            states = layer(states, attention)
        if self.norm is None:
            out: Tensor = last(states, attention)
            return out
        if (pooled_tokens := self._pooled_tokens(spans)) is None:
            pooled = self._pooled(self.norm(last(states, attention)).float(), spans, groups)
        else:  # Most of the last layer's work is needless for the other tokens.
            pooled = self.norm(last(states, attention, pooled_tokens)).float()
        vectors: Tensor = self.later(pooled)
        return vectors

    def _pooled_tokens(self, spans: Tensor) -> Tensor | None:
        """Return the index of the one token that stands for each text, or None if the pooling reads more."""
        lengths, unpooled, starts = spans.unbind(1)
        if self._poolings == ("cls",):
            return starts + unpooled
        return starts + lengths - 1 if self._poolings == ("lasttoken",) else None

    def _pooled(self, states: Tensor, spans: Tensor, groups: tuple[TextGroup, ...]) -> Tensor:
        pooled = []
        for (tokens, rows), group in zip(places(groups), groups, strict=True):
            own = states[tokens].view(*group, -1)
            lengths, unpooled, _ = spans[rows].split(1, 1)
            pooled.append(torch.cat([pool(mode, own, lengths, unpooled) for mode in self._poolings], 1))
        return torch.cat(pooled)
