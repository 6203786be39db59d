"""The plain forward pass of an embedding model. It runs on the host, since a card may hold only some of the layers."""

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
        self._poolings = resolved.embedding.poolings
        self._later = later_layers(resolved.embedding)
        self._nudge = 0.0
        for module in self._model.modules():
            if isinstance(module, nn.Embedding):
                module.register_forward_hook(lambda _module, _inputs, out: nudged(out, self._nudge))

    @torch.no_grad()
    def vector(self, tokens: list[int], unpooled: int, nudge: float) -> Tensor:
        """Return the vector of one text, without any padding."""
        self._nudge = nudge
        states = self._model(input_ids=torch.tensor([tokens])).last_hidden_state.float()
        spans = torch.tensor([[len(tokens)]]), torch.tensor([[unpooled]])
        vectors: Tensor = self._later(torch.cat([pool(mode, states, *spans) for mode in self._poolings], 1))
        return vectors[0]
