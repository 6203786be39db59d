"""The plain forward pass of an encoder. It runs on the host, since a card may hold only some of the layers."""

import torch
from torch import Tensor, nn

from warmbatch_worker.checkpoints.model import load_encoder
from warmbatch_worker.config.resolved import ResolvedConfig
from warmbatch_worker.engines.encoder.pooling import later_layers, pool
from warmbatch_worker.selfcheck.plain_model import nudged


class PlainEncoder:
    def __init__(self, resolved: ResolvedConfig) -> None:
        assert resolved.embedding
        self._model = load_encoder(resolved.models.main, getattr(torch, resolved.dtype))
        self._layout = resolved.embedding
        self._later = later_layers(resolved.embedding)
        self._nudge = 0.0
        for module in self._model.modules():
            if isinstance(module, nn.Embedding):
                module.register_forward_hook(lambda _module, _inputs, out: nudged(out, self._nudge))

    @torch.no_grad()
    def vector(self, tokens: list[int], unpooled: int, nudge: float) -> Tensor:
        """Return the vector or the logits of one text, without any padding."""
        self._nudge = nudge
        output = self._model(input_ids=torch.tensor([tokens]), attention_mask=self._mask(len(tokens)))
        if self._layout.has_head:
            logits: Tensor = output.logits[0].float()
            return logits
        states = output.last_hidden_state.float()
        spans = torch.tensor([[len(tokens)]]), torch.tensor([[unpooled]])
        vectors: Tensor = self._later(torch.cat([pool(mode, states, *spans) for mode in self._layout.poolings], 1))
        return vectors[0]

    def distances(self, vectors: Tensor, expected: Tensor) -> Tensor:
        """Return each vector's distance as a share of the expected one's length, or its largest error in a logit."""
        if self._layout.classifier:
            return (vectors - expected).abs().amax(1)
        distances: Tensor = (vectors - expected).norm(dim=1) / expected.norm()
        return distances

    def _mask(self, length: int) -> dict[str, Tensor] | None:
        """Return EmbeddingGemma's masks, since transformers 4.55 would take it for a causal model."""
        config = self._model.config
        if not getattr(config, "use_bidirectional_attention", False):
            return None
        distances = (torch.arange(length)[:, None] - torch.arange(length)).abs()[None, None]
        layers = zip(config.layer_types, self._layout.visibility, strict=True)
        return {kind: distances <= (visibility.reach or length) for kind, visibility in layers}
