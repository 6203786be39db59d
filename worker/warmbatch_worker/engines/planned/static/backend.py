"""A back end that pads everything to a bucket. The host waits for the device only to get a step's tokens."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmbatch_worker.architectures import planned_support
from warmbatch_worker.engines.device_sampler.sampler import DeviceSampler
from warmbatch_worker.engines.planned.backend import BLOCK_SIZE, LOGIT_ROWS, CacheShape, DeviceBackend
from warmbatch_worker.engines.planned.hf_model import HfModel, activations_of
from warmbatch_worker.engines.planned.layout import StepLayout
from warmbatch_worker.engines.planned.static.buckets import BucketLimits, Buckets, at_least, ladder
from warmbatch_worker.engines.planned.static.passes import PassModule, pack, packed_size
from warmbatch_worker.engines.planned.step import Step
from warmbatch_worker.engines.planned.torch_backend.attention import (
    PagedCache,
    block_bytes,
    storage_dtype,
    work_item_bytes,
)
from warmbatch_worker.engines.planned.torch_backend.work_items import GROUP, PendingCopies

_WORKSPACE = 2**31  # Bytes, for one pass's work items.
_COPIED_SLOTS = 512  # How many slots one copy moves. A fixed number keeps it to one graph.


@dataclass(frozen=True)
class GraphSupport:
    """How a device records and replays graphs. The defaults run every pass eagerly."""

    record: Callable[[torch.nn.Module], Callable[..., object]] = lambda module: module
    warm_up_runs: int = 1
    boundary: Callable[[], object] = lambda: None  # Ends a lazy graph, so that it does not take in what varies.


class StaticBackend(DeviceBackend):
    def __init__(
        self,
        model: Any,
        context: int,
        rows: int,
        tokens: int,
        graphs: GraphSupport,
        ranks: int = 1,
        fp8_cache: bool = False,
    ) -> None:
        """`rows` and `tokens` are the most that a step may have."""
        self._activations = activations_of(model)
        self._graphs = graphs
        self._shape = CacheShape.of(model.config, ranks)
        self._fp8_cache = fp8_cache
        self._model = HfModel(model, context, self._activations)
        self._max_tokens = tokens
        self._max_rows = rows
        self._row_blocks = math.ceil(context / BLOCK_SIZE)
        self._hidden = self._activations.new_zeros(tokens, model.config.hidden_size)
        self._row_counts = ladder(min(LOGIT_ROWS, max(rows, tokens)))
        self._pair_work, self._head_work = _relative_work(model.config)
        self._outputs: list[int] = []
        self._useful_work = self._total_work = 0.0
        self.block_bytes = block_bytes(self._shape, storage_dtype(self._activations.dtype, fp8_cache))
        self.block_count = 0
        self.sampler = DeviceSampler(graphs.boundary)

    @property
    def padded_share(self) -> float | None:
        return 1 - self._useful_work / self._total_work if self._total_work else None

    def allocate(self, block_count: int) -> None:
        self.block_count = block_count
        single, group = (work_item_bytes(self._shape, self._activations.dtype, queries) for queries in (1, GROUP))
        limits = BucketLimits(
            tokens=self._max_tokens,
            rows=self._max_rows,
            row_blocks=self._row_blocks,
            cache_blocks=block_count,
            max_work_items=_WORKSPACE // single,
            group_size=group / single,
            pair_work=self._pair_work,
        )
        self.buckets = Buckets(limits)
        self._cache = PagedCache(self._shape, block_count, self._activations, self._fp8_cache)
        self._module = PassModule(self._model, self._cache, self._hidden)
        self._run: Callable[..., object] | None = None

    def clear(self) -> None:
        """Zero the cache in place, since graphs go on using the tensors that they were recorded with."""
        self._cache.clear()

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Run every shape, largest first, so that the others fit into its memory."""
        self._outputs = [0]
        for _ in range(self._graphs.warm_up_runs):
            for shape in reversed(self.buckets.shapes):
                self._pass(np.zeros(packed_size(shape), np.int32), shape)
            self._copy(np.zeros((2, 1), np.int64))
            for rows in reversed(self._row_counts):
                self.sampler.warm_up(self.logits([0] * rows))
        self._useful_work = self._total_work = 0.0

    @torch.inference_mode()
    def forward(self, step: Step) -> None:
        layout = StepLayout.of(step)
        tokens = np.array(step.tokens)
        copies = PendingCopies(layout)
        self._outputs = step.outputs
        for model_pass in self.buckets.passes(layout):
            self._pass(pack(model_pass, tokens, layout, copies), model_pass.shape)
            self._total_work += self.buckets.work_of(model_pass.shape)
        self._useful_work += self.buckets.work(len(tokens), int(layout.positions.sum()) + len(tokens))
        self._copy(copies.pairs())

    def profile_run(self, step: Step) -> None:
        self._run = self._module
        super().profile_run(step)
        self._run = None

    @torch.inference_mode()
    def logits(self, outputs: list[int]) -> Tensor:
        places = [self._outputs[output] for output in outputs]
        places += places[:1] * (at_least(self._row_counts, len(places)) - len(places))
        self._useful_work += len(outputs) * self._head_work
        self._total_work += len(places) * self._head_work
        logits = self._model.logits(self._hidden.index_select(0, self._upload(np.array(places))))
        self._graphs.boundary()  # On a rank that does not sample, nothing else would run the head's collective.
        return logits

    def prepare_swap(self, model: Any) -> Any:
        return self._model.prepare_swap(model)

    def swap_weights(self, weights: Any) -> None:
        self._model.swap_weights(weights)

    def _pass(self, packed: NDArray[np.int32], shape: tuple[int, int, int]) -> None:
        inputs = self._upload(packed)
        if self._run is None:
            self._module(inputs, *shape)  # Fills the tables that are made on first use, outside of any graph.
            self._graphs.boundary()
            self._run = self._graphs.record(self._module)
        self._run(inputs, *shape)
        self._graphs.boundary()

    def _copy(self, pairs: NDArray[np.int64]) -> None:
        padded = np.pad(pairs, ((0, 0), (0, -pairs.shape[1] % _COPIED_SLOTS)), "edge")
        for start in range(0, padded.shape[1], _COPIED_SLOTS):
            self._cache.copy(*self._upload(padded[:, start : start + _COPIED_SLOTS].copy()))
            self._graphs.boundary()

    def _upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array).to(self._activations.device, non_blocking=True)


def _relative_work(config: Any) -> tuple[float, float]:
    """Return the cost of a query against a key, and of a row of logits, in units of a token's linear layers."""
    shape = CacheShape.of(config)
    width = config.hidden_size
    inner = getattr(config, "intermediate_size", None) or 4 * width
    matrices = 3 if planned_support(config).gated_mlp else 2
    token = shape.layers * width * (2 * (shape.heads + shape.kv_heads) * shape.head_size + matrices * inner)
    return 2 * shape.layers * shape.heads * shape.head_size / token, width * config.vocab_size / token
