"""The CPU back end: a model on our kernels, its output head, and the draw."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from warmbatch_worker.engines.planned.backend import Backend, CacheShape, finite
from warmbatch_worker.engines.planned.cpu.arithmetic import Arithmetic, Buffer, Linear, padded, whole_vectors
from warmbatch_worker.engines.planned.cpu.fused import FusedModel, can_fuse
from warmbatch_worker.engines.planned.cpu.matmul import Array
from warmbatch_worker.engines.planned.cpu.paged import PagedAttention
from warmbatch_worker.engines.planned.cpu.sampling import draw_tokens
from warmbatch_worker.engines.planned.cpu.swapped import SwappedModel
from warmbatch_worker.engines.planned.layout import Layout
from warmbatch_worker.engines.planned.step import Step
from warmbatch_worker.engines.planned.stock import cap_logits
from warmbatch_worker.engines.sampler import Draw


class CpuBackend(Backend):
    def __init__(self, model: Any, context: int) -> None:
        """Takes `model` apart. It runs on as many threads as torch does."""
        self._arithmetic = Arithmetic.on_torchs_threads(model.dtype)
        self._config = model.config
        head = model.get_output_embeddings()
        self._head, self._vocabulary = Linear(head.weight, head.bias, self._arithmetic), len(head.weight)
        model.set_output_embeddings(None)
        self._logits = Buffer()
        self._attention = PagedAttention(CacheShape.of(model.config), self._arithmetic)
        self._model = (FusedModel if can_fuse(model) else SwappedModel)(
            model, context, self._arithmetic, self._attention
        )
        self.block_bytes = self._attention.block_bytes
        self.block_count = 0

    def allocate(self, block_count: int) -> None:
        self.block_count = block_count
        self.clear()

    def clear(self) -> None:
        self._attention.allocate(self.block_count)  # It takes no memory until it is written.
        # Padding is cancelled by multiplying with zero, so a NaN from a failed step would live on in it.
        for owner in (self, self._attention, self._model):
            for buffer in vars(owner).values():
                if isinstance(buffer, Buffer):
                    buffer.drop()

    def forward(self, step: Step) -> None:
        layout = Layout.of(step)
        self._attention.begin(layout)
        self._hidden = finite(self._model.forward(step, layout))

    def logits(self, outputs: list[int]) -> Tensor:
        out = self._logits.take(len(outputs), self._head.width)
        self._head.write(padded(self._hidden[outputs], self._arithmetic.inputs), out)
        return cap_logits(torch.from_numpy(out)[:, : self._vocabulary], self._config)

    def draw(self, logits: Tensor, draws: list[Draw]) -> list[int]:
        return draw_with_kernel(logits, draws, self._logits.take(len(logits), self._head.width))


def draw_with_kernel(logits: Tensor, draws: list[Draw], rows: Array | None = None) -> list[int]:
    """`rows` is room to work in. If the logits are there already, nothing is copied."""
    vocabulary = logits.shape[1]
    if rows is None:
        rows = Buffer().take(len(logits), whole_vectors(vocabulary))
    torch.from_numpy(rows)[:, :vocabulary].copy_(logits)
    rows[:, vocabulary:] = -np.inf
    tokens = np.empty(len(draws), np.int64)
    draw_tokens(rows, np.array(draws, np.float64), tokens)
    return [int(token) for token in tokens]
