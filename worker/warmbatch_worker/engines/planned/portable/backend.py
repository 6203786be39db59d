"""A back end for any device that torch has."""

from typing import Any

import torch
from torch import Tensor

from warmbatch_worker.engines.planned.backend import CacheShape
from warmbatch_worker.engines.planned.layout import Layout
from warmbatch_worker.engines.planned.portable.attention import PagedCache, StepAttention
from warmbatch_worker.engines.planned.step import Step
from warmbatch_worker.engines.planned.stock import StockModel, cap_logits
from warmbatch_worker.engines.sampler import Draw


class PortableBackend:
    def __init__(self, model: Any, context: int) -> None:
        self._like = torch.empty(0, dtype=model.dtype, device=model.device)
        self._shape = CacheShape.of(model.config)
        self._model = StockModel(model, context, self._like)
        self._head, self._config = model.get_output_embeddings(), model.config
        self.block_bytes = PagedCache.block_bytes(self._shape, model.dtype)
        self.allocate(0)

    def allocate(self, block_count: int) -> None:
        self.block_count = block_count
        self._cache = PagedCache(self._shape, block_count, self._like)

    def forward(self, step: Step) -> Tensor:
        layout, device = Layout.of(step), self._like.device
        tokens, positions = torch.tensor(step.tokens, device=device), torch.from_numpy(layout.positions).to(device)
        return self._model.forward(tokens, positions, StepAttention(self._cache, layout))[step.outputs]

    def logits(self, hidden: Tensor) -> Tensor:
        return cap_logits(self._head(hidden).float(), self._config)

    def draw(self, logits: Tensor, draws: list[Draw]) -> list[int]:
        return draw_with_torch(logits, draws)


def draw_with_torch(logits: Tensor, draws: list[Draw]) -> list[int]:
    largest, tokens = logits.max(-1)
    if rows := [row for row, draw in enumerate(draws) if draw.temperature]:
        shifted = (logits[rows] - largest[rows, None]).nan_to_num(nan=0.0, neginf=-torch.inf)
        tokens[rows] = _draw_at_random(shifted, [draws[row] for row in rows])
    return tokens.masked_fill(largest == -torch.inf, -1).tolist()


def _draw_at_random(logits: Tensor, draws: list[Draw]) -> Tensor:
    """Each row's largest logit is 0."""
    temperature, top_k, top_p, floor, uniform = logits.new_tensor(draws).T[..., None]
    weights = (logits / temperature).exp()
    if any(draw.top_k or draw.top_p < 1 for draw in draws):
        last = weights.shape[1] - 1
        ordered = weights.sort(descending=True).values
        kth = ordered.gather(1, torch.where(top_k > 0, top_k - 1, last).clamp(max=last).long())
        mass = (ordered * (ordered >= kth)).cumsum(-1)
        edge = torch.where(top_p < 1, torch.searchsorted(mass, top_p * mass[:, -1:]), last)
        floor = floor.maximum(kth).maximum(ordered.gather(1, edge))
    mass = (weights * (weights >= floor)).cumsum(-1, dtype=torch.float64)  # A parallel sum in float32 can dip.
    total = mass[:, -1:]
    target = (uniform * total).minimum(total.nextafter(torch.zeros_like(total)))
    return torch.searchsorted(mass, target, right=True)[:, 0]
