"""The CPU back end: a model on our kernels, its output head, and sampling."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warmbatch_worker.engines.planned.backend import CacheShape, DeviceBackend, finite
from warmbatch_worker.engines.planned.cpu.arithmetic import Arithmetic, Buffer, padded, whole_vectors
from warmbatch_worker.engines.planned.cpu.fused import FusedModel, can_fuse
from warmbatch_worker.engines.planned.cpu.kernels.matmul import Array
from warmbatch_worker.engines.planned.cpu.kernels.sampling import sample_tokens
from warmbatch_worker.engines.planned.cpu.kernels.simd import LANES
from warmbatch_worker.engines.planned.cpu.linear import Linear, weight_of
from warmbatch_worker.engines.planned.cpu.paged import PagedAttention
from warmbatch_worker.engines.planned.cpu.patched import PatchedModel
from warmbatch_worker.engines.planned.hf_model import finish_logits
from warmbatch_worker.engines.planned.layout import StepLayout
from warmbatch_worker.engines.planned.step import Step
from warmbatch_worker.engines.planned.windows import LayerGroups, layer_windows
from warmbatch_worker.engines.sampler import HostSampler, SamplingArgs
from warmbatch_worker.errors import Refused

_FULL_SPEED_TOKENS = 64  # For each thread.


@dataclass
class _Weights:
    head: Linear
    body: FusedModel | PatchedModel


class CpuBackend(DeviceBackend):
    merges_samples = True

    def __init__(self, model: Any, context: int, fp8_cache: bool = False, int8: bool = False) -> None:
        """This takes `model` apart. The kernels run on as many threads as torch does."""
        self._arithmetic = replace(Arithmetic.on_torchs_threads(model.dtype), rounds_to_int8=int8)
        self.full_speed_tokens = _FULL_SPEED_TOKENS * max(2, self._arithmetic.threads)
        self._config = model.config
        self._context = context
        self._vocabulary = len(model.get_output_embeddings().weight)
        self._logits = Buffer()
        self.groups = LayerGroups.of(layer_windows(model.config, context))
        self._attention = PagedAttention(CacheShape.of(model.config), self.groups, self._arithmetic, fp8_cache)
        weights = self._packed(model)
        self._head = weights.head
        self._model = weights.body
        self.block_bytes = self._attention.block_bytes
        self.block_count = 0
        self.sampler = HostSampler(self._sample_tokens)

    def allocate(self, block_count: int) -> None:
        self.block_count = block_count
        self._attention.allocate(block_count)  # It takes no memory until it is written.

    def clear(self) -> None:
        self.allocate(self.block_count)
        # Padding is cancelled by multiplying with zero, so a NaN from a failed step would live on in it.
        for owner in (self, self._attention, self._model):
            for buffer in vars(owner).values():
                if isinstance(buffer, Buffer):
                    buffer.drop()

    def forward(self, step: Step) -> None:
        layout = StepLayout.of(step, self.block_size)
        self._attention.begin(step, layout)
        self._hidden = finite(self._model.forward(step, layout))

    def logits(self, outputs: list[int]) -> Tensor:
        out = self._logits.take(len(outputs), self._head.width)
        distinct = list(dict.fromkeys(outputs))  # Samples that are alike share an output.
        self._head.write(padded(self._hidden[distinct], self._arithmetic.inputs), out[: len(distinct)])
        sources = {output: row for row, output in enumerate(distinct)}
        for row in reversed(range(len(outputs))):
            if sources[outputs[row]] != row:
                out[row] = out[sources[outputs[row]]]
        return finish_logits(torch.from_numpy(out)[:, : self._vocabulary], self._config)

    def prepare_swap(self, model: Any) -> _Weights:
        if (size := len(model.get_output_embeddings().weight)) != self._vocabulary:
            raise Refused(f"The new weights have {size:,} tokens, not {self._vocabulary:,}; start a worker for them.")
        return self._packed(model)

    def swap_weights(self, weights: _Weights) -> None:
        self._head, weights.head = weights.head, self._head
        self._model, weights.body = weights.body, self._model

    def _sample_tokens(self, logits: Tensor, row_args: list[SamplingArgs]) -> list[int]:
        """Work in place if these are the logits that the head wrote. A selection of them must leave the rest intact."""
        rows = self._logits.take(len(logits), self._head.width)
        return sample_with_kernel(logits, row_args, rows if logits.data_ptr() == rows.ctypes.data else None)

    def _packed(self, model: Any) -> _Weights:
        head = model.get_output_embeddings()
        head = Linear(weight_of(head), head.bias, self._arithmetic)
        model.set_output_embeddings(None)
        kind = FusedModel if can_fuse(model) else PatchedModel
        return _Weights(head, kind(model, self._context, self._arithmetic, self._attention))


def sample_with_kernel(logits: Tensor, row_args: list[SamplingArgs], rows: Array | None = None) -> list[int]:
    """Return a token for each row. `rows` is room to work in; if the logits are there already, nothing is copied."""
    vocabulary = logits.shape[1]
    if rows is None:
        rows = Buffer().take(len(logits), whole_vectors(vocabulary))
    torch.from_numpy(rows)[:, :vocabulary].copy_(logits)
    rows[:, vocabulary:] = -np.inf
    tokens = np.empty(len(row_args), np.int64)
    places = np.empty((len(row_args), rows.shape[1] // LANES), np.int64)
    sample_tokens(rows, np.array(row_args, np.float64), places, tokens)
    return [int(token) for token in tokens]
